//! Looks for the fastest way to lay the model over some GPUs.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use varve_device::{Backend, PAGE_TOKENS, Program, StageSpec};

use crate::cost::{
    CpuCost, GpuStageCost, PipelineCost, Predicted, StageCost, Workload, attended_cells, draft_window,
};
use crate::needs::{Estimate, Estimator};
use crate::ram::{place_experts, usable_ram};
use crate::sequences::{SequenceLimits, sequence_limits};
use crate::split::{VramBudget, borders, budgets, gpu_sets, is_free_to_choose, orders};
use crate::{Gpu, Hardware, PlanError, PlanOptions, cpu_stage};

/// The tokens of streamed KV that each layer keeps in VRAM. It is 16 times what a token attends to.
const RESIDENT_CELLS: usize = 32768;
/// The sizes of a prefill chunk to try, the usual one first.
const CHUNKS: [usize; 6] = [8192, 16384, 4096, 2048, 1024, 512];
/// These are tried only if no larger one fits.
const TINY_CHUNKS: [usize; 2] = [128, 32];
/// By how many layers one step of the search moves a cut between two stages.
const MOVES: [isize; 6] = [-4, 4, -2, 2, -1, 1];
/// An unusual chunk size, or streamed KV, is chosen only if it saves this share of `Predicted::turn_seconds`.
const MIN_GAIN: f64 = 0.01;
/// The cost model cannot tell turns apart that differ by less.
const NOISE: f64 = 0.05;

/// Everything that the search chooses.
#[derive(Clone)]
pub struct Layout<'a> {
    pub budgets: Vec<VramBudget<'a>>,
    pub limits: SequenceLimits,
    /// The first layer of each GPU's stage, and then the end. The layers before them run on the CPU.
    pub borders: Vec<usize>,
    pub prefill_rows: usize,
    pub resident_cells: Option<usize>,
}

impl Layout<'_> {
    pub fn cpu_layers(&self) -> usize {
        self.borders[0]
    }

    pub fn layers(&self, stage: usize) -> Range<usize> {
        self.borders[stage]..self.borders[stage + 1]
    }

    pub fn spec(&self, stage: usize) -> StageSpec {
        self.limits.spec(self.layers(stage), self.prefill_rows)
    }

    /// The value of `--gpu` that names its GPUs in their order.
    pub fn gpus(&self) -> String {
        self.budgets.iter().map(|budget| budget.gpu.index.to_string()).collect::<Vec<_>>().join(",")
    }

    /// The value of `--layer-split` that makes its cuts; empty for one stage.
    pub fn cuts(&self) -> String {
        self.borders[1..self.budgets.len()].iter().map(usize::to_string).collect::<Vec<_>>().join(",")
    }

    pub fn uses(&self, gpu: &Gpu) -> bool {
        self.budgets.iter().any(|budget| budget.gpu.index == gpu.index)
    }
}

/// A layout with the estimates for it.
#[derive(Clone)]
pub struct RatedLayout<'a> {
    pub layout: Layout<'a>,
    /// How much VRAM and RAM is lacking; 0 if the layout fits.
    pub short_bytes: u64,
    pub slots: usize,
    pub predicted: Predicted,
    /// The faster cuts that were given up for more slots.
    pub given_up: Option<Box<RatedLayout<'a>>>,
}

impl RatedLayout<'_> {
    /// Whether it comes closer to fitting, or fits as well and is faster by more than `gain`.
    fn beats(&self, other: &RatedLayout, gain: f64) -> bool {
        (self.short_bytes, self.predicted.turn_seconds * (1.0 + gain))
            < (other.short_bytes, other.predicted.turn_seconds)
    }
}

/// The best of `candidates`. A later one must beat an earlier one by more than `gain`.
fn best<'a>(candidates: impl IntoIterator<Item = RatedLayout<'a>>, gain: f64) -> Option<RatedLayout<'a>> {
    candidates.into_iter().reduce(|best, next| if next.beats(&best, gain) { next } else { best })
}

/// The fastest, the first on a tie. A split is ruled out if it decodes more slowly than one of its GPUs alone.
pub fn choose<'a>(candidates: &[RatedLayout<'a>]) -> Option<RatedLayout<'a>> {
    let slows_a_gpu = |split: &RatedLayout| {
        let mut alone =
            candidates.iter().filter(|other| other.layout.budgets.len() == 1 && other.short_bytes == 0);
        alone.any(|alone| {
            split.layout.uses(alone.layout.budgets[0].gpu)
                && alone.predicted.decode_tok_s > split.predicted.decode_tok_s
        })
    };
    best(candidates.iter().filter(|candidate| !slows_a_gpu(candidate)).cloned(), 0.0)
}

/// Keyed by the number of sequences and the resident cells of streamed KV.
type Estimators = HashMap<(usize, Option<usize>), Rc<Estimator>>;

/// What the cost model expects of a stage's cache, and chooses for it.
pub struct CacheForecast {
    pub hit_rate: f64,
    pub prefetch: usize,
}

/// All that the cost model predicts for the chosen layout.
pub struct Forecast {
    pub predicted: Predicted,
    pub batch_groups: usize,
    /// One for each stage.
    pub caches: Vec<CacheForecast>,
}

/// The inputs of the search: a model, a PC and the options.
pub struct Search<'a> {
    pub program: &'a Arc<Program>,
    pub backend: &'a Arc<dyn Backend>,
    pub hardware: &'a Hardware,
    pub options: &'a PlanOptions,
    workload: Workload,
    estimators: RefCell<Estimators>,
}

impl<'a> Search<'a> {
    pub fn new(
        program: &'a Arc<Program>,
        backend: &'a Arc<dyn Backend>,
        hardware: &'a Hardware,
        options: &'a PlanOptions,
    ) -> Self {
        Search {
            program,
            backend,
            hardware,
            options,
            workload: Workload::new(program, &**backend, &hardware.cpu),
            estimators: RefCell::default(),
        }
    }

    /// The same search with other GPUs or cuts. The `options` must not differ otherwise.
    pub fn with<'b>(&self, options: &'b PlanOptions) -> Search<'b>
    where
        'a: 'b,
    {
        Search {
            estimators: self.estimators.clone(),
            ..Search::new(self.program, self.backend, self.hardware, options)
        }
    }

    /// The layers that the GPUs share.
    fn gpu_layers(&self) -> Range<usize> {
        self.options.cpu_layers.unwrap_or(0)..self.program.layers.len()
    }

    /// The weights of the layers on the CPU.
    pub fn cpu_weight_bytes(&self, layout: &Layout) -> u64 {
        self.workload.weight_bytes(&(0..layout.cpu_layers()))
    }

    /// The best layout on each set of the GPUs that the options allow.
    pub fn candidates(&self, allowed_gpus: &[&'a Gpu]) -> Result<Vec<RatedLayout<'a>>, PlanError> {
        gpu_sets(allowed_gpus, self.options, self.gpu_layers().len())
            .iter()
            .map(|set| self.best_on(set))
            .collect()
    }

    /// The best layout on exactly these GPUs. It may not fit.
    fn best_on(&self, gpus: &[&'a Gpu]) -> Result<RatedLayout<'a>, PlanError> {
        let mut found = Vec::new();
        for order in orders(gpus, self.options) {
            let budgets = budgets(&order, self.hardware, self.options);
            let weights: Vec<_> = budgets.iter().map(|budget| budget.bytes).collect();
            let borders = borders(self.gpu_layers(), &weights, &self.options.layer_split)?;
            let limits = sequence_limits(self.program, &budgets, self.options)?;
            let start = Layout { budgets, limits, borders, prefill_rows: 0, resident_cells: None };
            let mut rated = Vec::new();
            for resident_cells in self.residencies(limits)? {
                rated
                    .push(self.best_chunk(Layout { resident_cells, ..start.clone() }, self.options.prefill)?);
            }
            found.extend(best(rated, MIN_GAIN));
        }
        let fastest = best(found, 0.0).expect("a set of GPUs has an order");
        if is_free_to_choose(self.options) {
            return Ok(fastest);
        }
        // The user named these GPUs. Among the cuts that are about as fast, take those that cache the most experts, in
        // case the routing is flatter than the cost model assumes.
        let estimator = self.estimator(&fastest.layout)?;
        let slowest = (1.0 + NOISE) * fastest.predicted.turn_seconds;
        let fullest = self.move_cuts(&estimator, fastest.layout.clone(), |new, old| {
            new.short_bytes == 0 && new.slots > old.slots && new.predicted.turn_seconds <= slowest
        });
        Ok(RatedLayout { given_up: fastest.beats(&fullest, 0.0).then(|| Box::new(fastest)), ..fullest })
    }

    /// The numbers of resident cells to try; `None` keeps all KV in VRAM.
    fn residencies(&self, limits: SequenceLimits) -> Result<Vec<Option<usize>>, PlanError> {
        let cells = limits.pages * PAGE_TOKENS;
        let least = attended_cells(self.program).map_or(usize::MAX, |attended| 2 * attended);
        Ok(match self.options.kv_resident {
            _ if cells <= least => vec![None],
            Some(resident) if resident == 0 || resident >= cells => vec![None],
            Some(resident) if resident < least => {
                let reason = format!("expected at least {least} cells, twice what a token attends to");
                return Err(PlanError::refused("--kv-resident", reason));
            }
            Some(resident) => vec![Some(resident)],
            None if cells < 2 * RESIDENT_CELLS.max(least) => vec![None],
            None => vec![None, Some(RESIDENT_CELLS.max(least))],
        })
    }

    /// Tries the `given` chunk or else all, each with its best cuts.
    pub fn best_chunk(
        &self,
        mut layout: Layout<'a>,
        given: Option<usize>,
    ) -> Result<RatedLayout<'a>, PlanError> {
        let estimator = self.estimator(&layout)?;
        let given = given.or((layout.cpu_layers() > 0).then(|| cpu_stage::prefill_rows(self.options)));
        let mut sizes: Vec<_> = given.map_or([&CHUNKS[..], &TINY_CHUNKS].concat(), |rows| vec![rows]);
        sizes.iter_mut().for_each(|rows| *rows = layout.limits.max_prefill_rows().min(*rows));
        sizes.dedup();
        let mut found: Option<RatedLayout> = None;
        for rows in sizes {
            if TINY_CHUNKS.contains(&rows) && found.as_ref().is_some_and(|found| found.short_bytes == 0) {
                break;
            }
            let rated = self.move_cuts(&estimator, Layout { prefill_rows: rows, ..layout }, |new, old| {
                new.beats(old, 0.0)
            });
            layout = rated.layout.clone();
            found = best(found.into_iter().chain([rated]), MIN_GAIN);
        }
        Ok(found.expect("there is a chunk to try"))
    }

    /// Moves layers from one stage to another for as long as the new layout `is_better` than the old.
    fn move_cuts(
        &self,
        estimator: &Estimator,
        layout: Layout<'a>,
        is_better: impl Fn(&RatedLayout, &RatedLayout) -> bool,
    ) -> RatedLayout<'a> {
        let stages = if self.options.layer_split.is_empty() { layout.budgets.len() } else { 1 };
        let mut found = self.rate(estimator, layout);
        let mut has_moved = true;
        while has_moved {
            has_moved = false;
            // Shifting a range of neighbouring cuts moves layers between the two stages at its ends.
            for cuts in (1..stages).flat_map(|first| (first..stages).map(move |last| first..=last)) {
                for layers in MOVES {
                    let mut moved = found.layout.clone();
                    moved.borders[cuts.clone()]
                        .iter_mut()
                        .for_each(|cut| *cut = cut.saturating_add_signed(layers));
                    if !moved.borders.is_sorted_by(|a, b| a < b) {
                        continue;
                    }
                    let rated = self.rate(estimator, moved);
                    if is_better(&rated, &found) {
                        found = rated;
                        has_moved = true;
                    }
                }
            }
        }
        found
    }

    fn estimator(&self, layout: &Layout) -> Result<Rc<Estimator>, PlanError> {
        let mut estimators = self.estimators.borrow_mut();
        let key = (layout.limits.sequences, layout.resident_cells);
        if let Some(estimator) = estimators.get(&key) {
            return Ok(Rc::clone(estimator));
        }
        let estimator = Estimator::new(self.backend, self.program, &layout.spec(0), layout.resident_cells)?;
        Ok(Rc::clone(estimators.entry(key).or_insert(Rc::new(estimator))))
    }

    fn rate(&self, estimator: &Estimator, layout: Layout<'a>) -> RatedLayout<'a> {
        self.with_cost_model(estimator, &layout, |pipeline, on_gpus, short_bytes| RatedLayout {
            layout: layout.clone(),
            short_bytes,
            slots: on_gpus.iter().map(|stage| stage.placement.all_slots()).sum(),
            predicted: pipeline.predict(),
            given_up: None,
        })
    }

    pub fn forecast(&self, layout: &Layout) -> Result<Forecast, PlanError> {
        let estimator = self.estimator(layout)?;
        Ok(self.with_cost_model(&estimator, layout, |pipeline, on_gpus, _| {
            let (predicted, batch_groups) =
                pipeline.predict_all(layout.limits.sequences, self.options.batch_groups);
            let caches = on_gpus
                .iter()
                .map(|stage| CacheForecast { hit_rate: stage.hit_rate(), prefetch: stage.prefetch });
            Forecast { predicted, batch_groups, caches: caches.collect() }
        }))
    }

    /// Builds the cost model of a layout. Calls `ask` with it, its stages on GPUs, and the bytes of memory that it lacks.
    fn with_cost_model<T>(
        &self,
        estimator: &Estimator,
        layout: &Layout,
        ask: impl FnOnce(PipelineCost, &[GpuStageCost<Estimate>], u64) -> T,
    ) -> T {
        let Search { hardware, options, workload, .. } = self;
        let estimate = |stage| estimator.estimate(&layout.layers(stage), layout.prefill_rows);
        let (placements, ram) = place_experts(
            (0..layout.budgets.len()).map(estimate).collect(),
            &layout.budgets,
            self.cpu_weight_bytes(layout),
            hardware,
            options,
        );
        let short_bytes = placements.iter().map(|placement| placement.short_bytes).sum::<u64>()
            + ram.bytes().saturating_sub(ram.free_bytes)
            + ram.unpinned_kv_bytes;

        let mut cpu = CpuCost::new(hardware, options.threads.unwrap_or(hardware.cores));
        // Reads bypass the page cache, unless RAM holds no experts.
        if ram.expert_bytes == 0 {
            let file_bytes = placements.iter().map(|placement| placement.file_bytes).sum();
            cpu = cpu.with_page_cache(file_bytes, usable_ram(hardware.ram_bytes).saturating_sub(ram.bytes()));
        }
        let stage = |stage: usize| GpuStageCost {
            gpu: layout.budgets[stage].gpu,
            capabilities: self.backend.capabilities(),
            placement: &placements[stage],
            cpu,
            workload,
            work: workload.of(&layout.layers(stage)),
            launches: estimator.launches_per_layer() * layout.layers(stage).len() as f64,
            neighbours: f64::from(
                u8::from(layout.borders[stage] > 0) + u8::from(stage + 1 < placements.len()),
            ),
            prefill_rows: layout.prefill_rows as f64,
            kv_tokens: (layout.limits.pages * PAGE_TOKENS) as f64,
            resident_cells: layout.resident_cells,
            pcie_frac: options.pcie_frac,
            prefetch: 0,
        };
        let on_gpus: Vec<_> =
            (0..placements.len()).map(|index| stage(index).prefetching(options.prefetch)).collect();
        let on_cpu = (layout.cpu_layers() > 0)
            .then(|| cpu_stage::cost(workload, layout.cpu_layers(), 0, hardware, options));
        let mut stages: Vec<&dyn StageCost> = on_cpu.iter().map(|stage| stage as _).collect();
        stages.extend(on_gpus.iter().map(|stage| stage as &dyn StageCost));
        let prefill_rows = layout.prefill_rows;
        let max_context = layout.limits.max_context;
        let window = draft_window(self.program, layout.limits.window);
        ask(PipelineCost { stages: &stages, prefill_rows, max_context, window }, &on_gpus, short_bytes)
    }
}

//! A stage that runs on the CPU.

use std::sync::Arc;

use varve_device::{
    Counters, Device, DeviceError, DraftVocabulary, Image, KernelTime, LayerLayout, LogitsResult, NgramTable,
    OpenDrafts, Phase, Program, StageSpec, Step, StepOutput, Stored,
};

use crate::Pool;
use crate::arena::{Arena, StateMemory};
use crate::layer::{LayerState, StepBuffers};
use crate::ops::{Context, Residuals, head, merge, norm_for_draft_head};
use crate::profile::Profile;
use crate::supported::check_stage;
use crate::vision_encoder::Encoding;

/// Runs a range of a program's layers on a [`Pool`], reading the weights where they lie.
///
/// A row's result does not depend on the number of threads, on the other rows of its step or on its phase.
pub struct CpuDevice {
    program: Arc<Program>,
    spec: StageSpec,
    /// One for each of the stage's layers, and then for the draft head's.
    states: Vec<LayerState>,
    saved_layout: Vec<LayerLayout>,
    drafts: OpenDrafts,
    /// The inputs of the draft head, if the stage has one.
    residuals: Option<Residuals>,
    context: Context,
    /// The residual, and what passes between the parts of a block.
    rows: Arena,
    profile: Profile,
}

/// The state of a stage's layers and of its draft head.
pub(crate) struct StageState {
    layers: Vec<LayerState>,
    residuals: Option<Residuals>,
}

impl StageState {
    pub fn new(program: &Program, memory: &mut StateMemory) -> Result<Self, DeviceError> {
        let range = &memory.spec.layers;
        check_stage(program, range)?;
        let layers =
            program.with_draft_layer(range).map(|layer| LayerState::new(program.layer(layer), memory));
        Ok(StageState {
            layers: layers.collect::<Result<_, _>>()?,
            residuals: program.draft_of(range).map(|_| Residuals::new(program, memory)).transpose()?,
        })
    }
}

impl CpuDevice {
    /// Reserves the stage's recurrent state and KV pages, which take up RAM only once they are written.
    pub fn new(program: Arc<Program>, spec: StageSpec, pool: Arc<Pool>) -> Result<Self, DeviceError> {
        let StageState { mut layers, residuals } =
            StageState::new(&program, &mut StateMemory::reserving(&spec))?;
        Ok(CpuDevice {
            saved_layout: layers.iter_mut().map(LayerState::saved_layout).collect(),
            states: layers,
            drafts: OpenDrafts::new(spec.sequences),
            residuals,
            context: Context::new(&program, pool),
            rows: Arena::default(),
            profile: Profile::default(),
            program,
            spec,
        })
    }

    /// Applies the logged updates of a slot's first `accepted` draft tokens to each DeltaNet state.
    fn accept_drafts(&mut self, slot: usize, accepted: usize) {
        if accepted == 0 {
            return;
        }
        for (layer, state) in self.program.layers[self.spec.layers.clone()].iter().zip(&mut self.states) {
            if let Some((op, state)) = layer.delta_net().zip(state.delta_net.as_mut()) {
                state.accept(&self.context.pool, op, slot, accepted);
            }
        }
    }

    /// The memory that holds `stored`, in the order of its copy.
    fn parts(&mut self, stored: Stored) -> Vec<&mut [u8]> {
        let arrays = self.states.iter_mut().flat_map(|state| state.saved(stored));
        arrays.flat_map(|(_, pieces)| pieces).collect()
    }
}

/// The runs and positions of a step's prefill rows.
fn prefill_part(step: &Step) -> Step {
    let runs: Vec<_> = step.runs.iter().filter(|run| run.phase == Phase::Prefill).cloned().collect();
    let rows: usize = runs.iter().map(|run| run.rows).sum();
    Step { runs, positions: step.positions[step.rows() - rows..].to_vec(), ..Step::default() }
}

impl Device for CpuDevice {
    fn run(&mut self, step: &Step) -> Result<StepOutput, DeviceError> {
        let CpuDevice { program, spec, states, .. } = self;
        let hidden = program.hidden;
        let width = program.residual_width();
        let input_width = if spec.layers.start == 0 { hidden } else { width };
        let ngram_width = match states.iter().any(|state| state.ngram.is_some()) {
            true => program.ngram_table.as_ref().map_or(0, NgramTable::width),
            false => 0,
        };
        spec.check(step, input_width, ngram_width)?;
        spec.check_next_embeddings(program, step)?;
        let pool = self.context.pool.clone();
        let _hot = pool.keep_hot();
        for run in &step.runs {
            let accepted = self.drafts.begin(run);
            self.accept_drafts(run.slot, accepted);
        }
        let CpuDevice { program, spec, states, residuals, context, rows, profile, .. } = self;
        let layers = &program.layers[spec.layers.clone()];
        context.begin_step();

        let [residual, x, y, weights] =
            rows.take([width, hidden, hidden, program.streams].map(|row| step.rows() * row));
        pool.for_each_chunk(residual, width, |row, residual| {
            let input = &step.input[row * input_width..][..input_width];
            residual.chunks_exact_mut(input_width).for_each(|stream| stream.copy_from_slice(input));
        });

        let mut routing = Vec::new();
        for (layer, state) in layers.iter().zip(states.iter_mut()) {
            context.routing.clear();
            if let Some(ngram) = &layer.ngram {
                profile.time("n-gram", || state.run_ngram(context, ngram, step, residual));
            }
            let mut rows = StepBuffers { residual, x, y, stream_weights: weights };
            state.run_blocks(context, profile, &layer.blocks, step, &mut rows);
            routing.push(std::mem::take(&mut context.routing));
        }

        let uses_per_row: usize =
            layers.iter().filter_map(|layer| layer.moe()).map(|moe| moe.experts_used).sum();
        let mut output = StepOutput {
            counters: vec![Counters::default(); step.runs.len()],
            routing,
            ..StepOutput::default()
        };
        for (counters, run) in output.counters.iter_mut().zip(&step.runs) {
            counters.experts.cpu = (run.rows * uses_per_row) as u64;
        }
        if spec.layers.end == program.layers.len() {
            output.logits_results =
                profile.time("head", || head(context, &program.head, &step.logits_requests, residual));
        } else {
            output.residual = residual.to_vec();
        }
        if let (Some(draft), Some(residuals)) = (&program.draft, residuals) {
            norm_for_draft_head(context, draft, &program.head.norm, residual);
            residuals.keep(step, residual);
            // Prefill also fills the draft head's KV cache, which needs only the blocks up to its attention.
            let prefill = prefill_part(step);
            if prefill.rows() > 0 {
                let residual = &mut residual[(step.rows() - prefill.rows()) * width..];
                context.begin_step();
                merge(context, draft, &step.next_embeddings, residual);
                let values = prefill.rows() * hidden;
                let streams = prefill.rows() * program.streams;
                let stream_weights = &mut weights[..streams];
                let mut rows =
                    StepBuffers { residual, x: &mut x[..values], y: &mut y[..values], stream_weights };
                states[layers.len()].run_blocks(context, profile, draft.kv_blocks(), &prefill, &mut rows);
            }
        }
        Ok(output)
    }

    fn draft(&mut self, step: &Step, vocabulary: DraftVocabulary) -> Result<Vec<LogitsResult>, DeviceError> {
        let CpuDevice { program, spec, states, residuals, context, rows, profile, .. } = self;
        let draft = spec.check_draft(program, step)?;
        let residuals = residuals.as_mut().expect("a draft head is built with its residuals");
        let pool = context.pool.clone();
        let _hot = pool.keep_hot();
        context.begin_step();
        let widths = [program.residual_width(), program.hidden, program.hidden, program.streams];
        let [residual, x, y, weights] = rows.take(widths.map(|row| step.rows() * row));
        residuals.load(step, residual);
        merge(context, draft, &step.input, residual);
        let blocks = if step.logits_requests.is_empty() { draft.kv_blocks() } else { &draft.layer.blocks };
        let mut rows = StepBuffers { residual, x, y, stream_weights: weights };
        states[spec.layers.len()].run_blocks(context, profile, blocks, step, &mut rows);
        let own_head = vocabulary.head(program, draft);
        let logits_results =
            profile.time("draft head", || head(context, &own_head, &step.logits_requests, residual));
        norm_for_draft_head(context, draft, &draft.head_norm, residual);
        residuals.keep_drafted(step, residual);
        Ok(logits_results)
    }

    fn encode(&mut self, image: &Image) -> Result<Vec<f32>, DeviceError> {
        let encoder = self.program.check_image(&self.spec.layers, image)?;
        let Context { pool, runner, .. } = &mut self.context;
        let _hot = pool.keep_hot();
        let encoding = Encoding { pool, multiplier: &mut runner.multiplier, encoder, image };
        Ok(self.profile.time("vision encoder", || encoding.run()))
    }

    fn saved_layout(&self) -> &[LayerLayout] {
        &self.saved_layout
    }

    fn save(&mut self, copies: &mut [(Stored, &mut [u8])]) -> Result<(), DeviceError> {
        for (stored, copy) in copies {
            if let Stored::State { slot, tokens } = *stored {
                let accepted = self.drafts.settle(slot, tokens);
                self.accept_drafts(slot, accepted);
            }
            let mut at = 0;
            for part in self.parts(*stored) {
                copy[at..][..part.len()].copy_from_slice(part);
                at += part.len();
            }
        }
        Ok(())
    }

    fn restore(&mut self, copies: &[(Stored, &[u8])]) -> Result<(), DeviceError> {
        for &(stored, copy) in copies {
            if let Stored::State { slot, .. } = stored {
                self.drafts.settle(slot, 0);
            }
            let mut at = 0;
            for part in self.parts(stored) {
                part.copy_from_slice(&copy[at..][..part.len()]);
                at += part.len();
            }
        }
        Ok(())
    }

    fn set_profiling(&mut self, enabled: bool) {
        self.profile.is_enabled = enabled;
    }

    fn take_profile(&mut self) -> Vec<KernelTime> {
        self.profile.take()
    }
}

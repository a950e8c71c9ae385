//! Steps of generated rows: one graph for each number of rows, replayed with no host work between layers.

use std::collections::HashMap;
use std::convert::Infallible;

use bytemuck::{Pod, Zeroable};
use varve_device::{
    Counters, DraftVocabulary, KvReads, MAX_GENERATED_ROWS, Reading, Readout, Role, StepOutput,
};

use crate::Result;
use crate::args::{Address, Row, word};
use crate::cache::{Admission, NOWHERE};
use crate::candidates::{Picked, Picker, Request};
use crate::card::{Card, Part};
use crate::driver::{Buffer, Graph};
use crate::lower::{Call, StepInputs};
use crate::memory::{ALIGNMENT, Mapped};
use crate::placement::Route;
use crate::stage::Stage;

/// Below this share the link would get too few misses to keep the cache current, so it copies in the background.
const BACKGROUND_BELOW_SHARE: f32 = 0.25;

/// The twin of `Policy` in `route.cu`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
struct Policy {
    step: u32,
    link_share: f32,
    admit_reachable: u32,
    admit_unreachable: u32,
}

/// Offsets in the mapped buffer that describes a step. The graph's first kernel copies all before `picked` to
/// VRAM; its last one copies all before `policy` back.
#[derive(Clone, Copy, Debug)]
struct Letter {
    routing: usize,
    admissions: usize,
    policy: usize,
    requests: usize,
    rows: usize,
    ngram: usize,
    input: usize,
    picked: usize,
    residual: usize,
    bytes: usize,
}

impl Letter {
    /// Where each row's KV reads are counted.
    const COUNTS: usize = 0;

    fn new(stage: &Stage, rows: usize) -> Self {
        // One more for the draft head.
        let layers = stage.spec.layers.len() + 1;
        let mut bytes = Self::COUNTS;
        let mut take = |length: usize| {
            bytes += length.next_multiple_of(16);
            bytes
        };
        Letter {
            routing: take(rows * size_of::<[u32; 3]>()),
            admissions: take(2 * layers * rows * stage.experts_used()),
            policy: take(layers * size_of::<Admission>()),
            requests: take(size_of::<Policy>()),
            rows: take(rows * size_of::<Request>()),
            ngram: take(rows * size_of::<Row>()),
            input: take(4 * rows * stage.ngram_width()),
            picked: take(4 * rows * stage.input_width()),
            residual: take(rows * size_of::<Picked>()),
            bytes: take(if stage.has_head() { 0 } else { 4 * rows * stage.program.residual_width() }),
        }
    }
}

impl Letter {
    /// Reads a finished step's routing and counters.
    fn count(&self, card: &Card, mapped: &mut Mapped, part: &Part, output: &mut StepOutput) {
        let (stage, rows) = (&card.stage, part.rows.len());
        let of_row = |&[block_reads, vram_hits, ram_bytes]: &[u32; 3]| {
            let [block_reads, vram_hits, ram_bytes] = [block_reads, vram_hits, ram_bytes].map(u64::from);
            Counters { kv: KvReads { block_reads, vram_hits, ram_bytes }, ..Counters::default() }
        };
        let mut counters: Vec<_> = mapped.slice(Self::COUNTS, rows).iter().map(of_row).collect();
        for (layer, moe) in stage.moes().filter(|(layer, _)| stage.spec.layers.contains(layer)) {
            let (index, experts) =
                (layer - stage.spec.layers.start, &card.cache.experts[stage.tables.pools[layer][0]..]);
            let uses = mapped.slice::<u16>(
                self.routing + 2 * index * rows * stage.tables.most_used,
                rows * moe.experts_used,
            );
            for (at, &record) in uses.iter().enumerate() {
                let (route, expert) = (Route::ALL[usize::from(record >> 14)], record & 0x3fff);
                route.count(&experts[usize::from(expert)], &mut counters[at / moe.experts_used].experts);
                output.routing[index].push(expert);
            }
        }
        let mut counters = counters.into_iter();
        for run in part.runs {
            let mut sum = Counters::default();
            counters.by_ref().take(run.rows).for_each(|row| sum += row);
            output.counters.push(sum);
        }
    }
}

/// What generated rows go through.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Purpose {
    Model,
    /// With no vocabulary, only as far as the head's KV cache.
    Draft(Option<DraftVocabulary>),
}

impl Purpose {
    pub fn all(stage: &Stage) -> Vec<Purpose> {
        let drafts = [None, Some(DraftVocabulary::Common), Some(DraftVocabulary::Whole)].map(Purpose::Draft);
        let drafts = stage.program.draft_of(&stage.spec.layers).into_iter().flat_map(|_| drafts);
        [Purpose::Model].into_iter().chain(drafts).collect()
    }
}

/// The calls of a whole step.
pub struct StepPass {
    pub calls: Vec<Call>,
    pub work_bytes: usize,
    picker: Picker,
}

impl StepPass {
    pub fn lower(
        stage: &mut Stage,
        (purpose, rows): (Purpose, usize),
        work: Address,
        mapped: Address,
    ) -> Self {
        let (letter, has_head, input_width) =
            (Letter::new(stage, rows), stage.has_head(), stage.input_width());
        let mut lowering = stage.lowering(Role::Generated, rows, work);
        let draft = lowering.program.draft.as_ref().filter(|_| purpose != Purpose::Model);
        if let (Some(draft), Purpose::Draft(Some(vocabulary))) = (draft, purpose) {
            lowering.use_draft_head(draft, vocabulary);
        }
        let mut picker = Picker::reserve(&mut lowering);
        let copy = lowering.keep(letter.picked);
        let at = |offset: usize| copy + offset as u64;
        lowering.inputs = StepInputs {
            rows: at(letter.rows),
            input: at(letter.input),
            ngram: at(letter.ngram),
            policy: at(letter.policy),
            kv_counts: at(Letter::COUNTS),
            routing: at(letter.routing),
            admissions: at(letter.admissions),
            ..StepInputs::default()
        };
        lowering.copy("step in", copy, mapped, letter.picked);
        if let (Some(draft), Purpose::Draft(None)) = (draft, purpose) {
            lowering.fill_draft_cache(draft, lowering.inputs.input, 0);
            return StepPass { work_bytes: lowering.work.peak(), calls: lowering.calls, picker };
        }
        if let Some(draft) = draft {
            lowering.draft_layer(draft);
        } else {
            lowering.allow_prefetch();
            lowering.load_residual(input_width);
            for layer in lowering.spec.layers.clone() {
                let Ok(()) = lowering.layer::<Infallible>(layer, |_, _| Ok(()));
            }
            lowering.feed_draft_head();
        }
        if has_head {
            picker.lower(&mut lowering, at(letter.requests), mapped + letter.picked as u64);
        } else {
            lowering.copy(
                "residual out",
                mapped + letter.residual as u64,
                lowering.residual,
                letter.bytes - letter.residual,
            );
        }
        lowering.copy("counts out", mapped, copy, letter.policy);
        StepPass { work_bytes: lowering.work.peak(), calls: lowering.calls, picker }
    }
}

/// The calls of the head alone, for rows of a prompt.
pub struct HeadPass {
    pub calls: Vec<Call>,
    pub work_bytes: usize,
    residual: Address,
    picker: Picker,
}

impl HeadPass {
    /// The most rows in a pass.
    pub const ROWS: usize = 8;

    pub fn lower(stage: &mut Stage, rows: usize, work: Address, mapped: Address) -> Self {
        let letter = Letter::new(stage, rows);
        let mut lowering = stage.lowering(Role::Generated, rows, work);
        let mut picker = Picker::reserve(&mut lowering);
        picker.lower(&mut lowering, mapped + letter.requests as u64, mapped + letter.picked as u64);
        HeadPass {
            work_bytes: lowering.work.peak(),
            residual: lowering.residual,
            calls: lowering.calls,
            picker,
        }
    }
}

/// The graphs of a stage, and the memory that they are bound to.
pub struct Generated {
    /// For each number of rows.
    graphs: HashMap<(Purpose, usize), (Graph, Picker)>,
    work: Buffer,
    mapped: Mapped,
    steps: u32,
}

impl Generated {
    pub fn new(card: &mut Card, work_bytes: usize) -> Result<Self> {
        let context = card.queue.stream.context();
        let work = Buffer::new(context, work_bytes.max(ALIGNMENT))?;
        let mapped = Mapped::new(context, Letter::new(&card.stage, MAX_GENERATED_ROWS).bytes)?;
        let mut generated = Generated { graphs: HashMap::new(), work, mapped, steps: 0 };
        for purpose in Purpose::all(&card.stage) {
            for rows in 1..=card.stage.generated_rows() {
                generated.graphs.insert((purpose, rows), generated.capture(card, (purpose, rows))?);
            }
        }
        Ok(generated)
    }

    fn capture(&self, card: &mut Card, shape: (Purpose, usize)) -> Result<(Graph, Picker)> {
        let mut pass = StepPass::lower(&mut card.stage, shape, self.work.address(), self.mapped.address(0));
        card.queue.stamp(&mut pass.calls);
        Ok((card.queue.capture(&pass.calls)?, pass.picker))
    }

    /// Runs the generated rows of a step, and appends their results to `output`.
    pub fn run(
        &mut self,
        card: &mut Card,
        purpose: Purpose,
        part: &Part,
        output: &mut StepOutput,
    ) -> Result<()> {
        let rows = part.rows.len();
        let (letter, layers) = (Letter::new(&card.stage, rows), card.stage.spec.layers.len() + 1);
        let profiled = if card.queue.profiling { Some(self.capture(card, (purpose, rows))?) } else { None };
        let (graph, picker) = profiled.as_ref().unwrap_or(&self.graphs[&(purpose, rows)]);

        self.steps = self.steps.wrapping_add(u32::from(purpose == Purpose::Model));
        let link_share = card.sharing.link_share();
        let can_admit = card.server.is_some() && card.cache.can_admit()?;
        let policy = Policy {
            step: self.steps,
            link_share,
            admit_reachable: (can_admit && link_share < BACKGROUND_BELOW_SHARE).into(),
            admit_unreachable: can_admit.into(),
        };
        let mapped = &mut self.mapped;
        mapped.slice(Letter::COUNTS, 3 * rows).fill(0u32);
        mapped.slice(letter.admissions, 2 * layers).fill(NOWHERE);
        mapped.write(letter.policy, &[policy]);
        mapped.write(letter.rows, part.rows);
        mapped.write(letter.ngram, part.ngram);
        mapped.write(letter.input, part.input);
        let requests = mapped.slice(letter.requests, rows);
        requests.fill(Request::default());
        for readout in part.readouts {
            let row = readout.row - part.first_row;
            requests[row] = picker.request(&card.queue.stream, row, &readout.want)?;
        }

        let Card { server, queue, cache, stage, .. } = card;
        let mut step = || {
            graph.launch(&queue.stream)?;
            let started = cache.start_admissions(stage, queue);
            queue.finish().and(started)
        };
        match server {
            Some(server) => server.during(step)?,
            None => step()?,
        }
        card.check_mailbox()?;

        card.cache.admit(mapped.slice(letter.admissions, layers));
        if purpose == Purpose::Model {
            letter.count(card, mapped, part, output);
        }
        for readout in part.readouts {
            let row = readout.row - part.first_row;
            output.readings.push(picker.read(
                &card.queue.stream,
                row,
                &readout.want,
                &mapped.slice(letter.picked, rows)[row],
            )?);
        }
        output
            .residual
            .extend_from_slice(mapped.slice(letter.residual, (letter.bytes - letter.residual) / 4));
        Ok(())
    }

    /// Runs the head on some rows of a prompt, whose row `first_row` is at `residual`.
    pub fn read_out(
        &mut self,
        card: &mut Card,
        residual: Address,
        first_row: usize,
        readouts: &[Readout],
    ) -> Result<Vec<Reading>> {
        let width = card.stage.program.residual_width();
        let mut readings = Vec::new();
        for readouts in readouts.chunks(HeadPass::ROWS) {
            let (rows, letter) = (readouts.len(), Letter::new(&card.stage, readouts.len()));
            let mut pass =
                HeadPass::lower(&mut card.stage, rows, self.work.address(), self.mapped.address(0));
            for (row, readout) in readouts.iter().enumerate() {
                let from = word(residual, (readout.row - first_row) * width);
                card.queue.stream.copy(word(pass.residual, row * width), from, 4 * width)?;
                self.mapped.slice(letter.requests, rows)[row] =
                    pass.picker.request(&card.queue.stream, row, &readout.want)?;
            }
            card.queue.submit(&mut pass.calls)?;
            card.queue.finish()?;
            for (row, (readout, picked)) in
                readouts.iter().zip(self.mapped.slice(letter.picked, rows)).enumerate()
            {
                readings.push(pass.picker.read(&card.queue.stream, row, &readout.want, picked)?);
            }
        }
        Ok(readings)
    }
}

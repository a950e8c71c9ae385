//! Chunks of prompts. The host reads each layer's routing and groups the rows by expert, while the experts
//! that the cache lacks stream in behind it.

use std::collections::HashMap;
use std::convert::Infallible;

use bytemuck::{cast_slice, cast_slice_mut};
use varve_device::mailbox::Mailbox;
use varve_device::{Counters, ExpertUses, Phase, StepOutput};

use crate::Result;
use crate::args::{Address, Row};
use crate::bounce::read_failed;
use crate::cache::ExpertCache;
use crate::driver::Event;
use crate::gpu::{Gpu, Part};
use crate::lower::{Call, Lowering, PrefillExperts, StepInputs};
use crate::memory::{Bump, Mapped};
use crate::placement::{Placement, Route, SHORT_PREFILL_ROWS, Sharing};
use crate::queue::Queue;
use crate::stage::Stage;
use crate::streamer::{Ring, Streamer};

/// Starts the lowering of a chunk, with room for its inputs.
fn begin(stage: &mut Stage, (rows, context): (usize, usize), work: Address) -> Lowering<'_> {
    let (input_width, ngram_width) = (stage.input_width(), stage.ngram_width());
    let draft_width = stage.program.draft_of(&stage.spec.layers).map_or(0, |_| stage.program.hidden);
    let mut lowering = stage.lowering(Phase::Prefill, rows, work);
    lowering.inputs = StepInputs {
        rows: lowering.keep(rows * size_of::<Row>()),
        run_starts: lowering.keep(4 * lowering.spec.sequences),
        ngram: lowering.keep(4 * rows * ngram_width),
        next_embeddings: lowering.keep(4 * rows * draft_width),
        // The first op may overwrite the input.
        input: lowering.work.words(rows * input_width),
        context,
        ..StepInputs::default()
    };
    lowering.load_residual(input_width);
    lowering
}

/// Every call that a chunk of `rows` rows within `context` tokens can make, and the most scratch that it can need.
pub fn dry_run(stage: &mut Stage, (rows, context): (usize, usize)) -> (Vec<Call>, usize) {
    let mut lowering = begin(stage, (rows, context), Bump::NO_GPU);
    let last = rows.min(context);
    lowering.inputs.runs = vec![(0..last, context - last)];
    for layer in lowering.spec.layers.clone() {
        let Ok(()) = lowering.layer::<Infallible>(layer, |lowering, experts| {
            lowering.shared_expert(experts);
            lowering.prefill_jobs(experts, 0..1, 0..1);
            lowering.finish_prefill_moe(experts);
            Ok(())
        });
    }
    lowering.settle();
    lowering.feed_draft_head();
    (lowering.calls, lowering.work.peak())
}

/// What prompts keep between steps.
pub struct Prompts {
    streamer: Streamer,
    chosen: Mapped,
    placement: Mapped,
    routed: Event,
    /// Scratch by rows and context, which are rounded up.
    work_bytes: HashMap<(usize, usize), usize>,
}

impl Prompts {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let context = gpu.queue.stream.context();
        let uses = gpu.stage.spec.prefill_rows * gpu.stage.experts_used();
        let experts = gpu.stage.moes().map(|(_, moe)| moe.experts()).max().unwrap_or(0);
        Ok(Prompts {
            streamer: Streamer::new(context, &gpu.cache, gpu.server.is_some())?,
            chosen: Mapped::new(context, 4 * uses)?,
            placement: Mapped::new(context, PrefillExperts::placement_bytes(uses, experts))?,
            routed: Event::new(context)?,
            work_bytes: HashMap::new(),
        })
    }

    /// Borrows the end of the cache. Returns the scratch, and each expert's address in the cache or 0.
    fn borrow(&mut self, gpu: &mut Gpu, rows: usize, context: usize) -> Result<(Address, Vec<Address>)> {
        gpu.cache.finish_admissions(&mut gpu.stage, &gpu.queue)?;
        let rounded = (rows.next_multiple_of(128).min(gpu.stage.spec.prefill_rows), context);
        let work_bytes =
            *self.work_bytes.entry(rounded).or_insert_with(|| dry_run(&mut gpu.stage, rounded).1);
        let ring = Ring::for_prefill(&gpu.stage, rows);
        let ring_bytes = if gpu.server.is_some() { ring.bytes() } else { 0 };
        let (work, cached) = gpu.cache.lend(&gpu.queue.stream, work_bytes + ring_bytes)?;
        self.streamer.begin(ring, work + work_bytes as u64)?;
        Ok((work, cached))
    }

    /// Runs the prefill rows of a step and appends their counters. Returns where their residual is.
    pub fn run(&mut self, gpu: &mut Gpu, part: &Part, output: &mut StepOutput) -> Result<Address> {
        let rows = part.rows.len();
        let longest = part.runs.iter().map(|run| run.start + run.rows).max().unwrap_or(0);
        let context = longest.next_power_of_two().min(gpu.stage.spec.max_context);
        let (work, cached) = self.borrow(gpu, rows, context)?;
        let gathered: Vec<_> = part.runs.iter().map(|run| gpu.stage.gathered(run.start + run.rows)).collect();
        let has_head = gpu.stage.has_head();
        let mut lowering = begin(&mut gpu.stage, (rows, context), work);
        let mut starts: Vec<u32> = Vec::new();
        for run in part.runs {
            let first = lowering.inputs.runs.last().map_or(0, |(rows, _)| rows.end);
            lowering.inputs.runs.push((first..first + run.rows, run.start));
            starts.push(first as u32);
        }
        let (stream, inputs) = (&gpu.queue.stream, &lowering.inputs);
        stream.upload(inputs.rows, cast_slice(part.rows))?;
        stream.upload(inputs.run_starts, cast_slice(&starts))?;
        // Those uploads have waited for the stream, as the copier needs.
        let arrays = [
            (inputs.input, part.input),
            (inputs.ngram, part.ngram),
            (inputs.next_embeddings, part.next_embeddings),
        ];
        gpu.copier
            .restore(&arrays.map(|(to, values)| (vec![(to, size_of_val(values))], cast_slice(values))))?;

        if rows > SHORT_PREFILL_ROWS {
            // A prompt does not use the draft head's experts.
            let is_missing = |&number: &usize| {
                cached[number] == 0 && gpu.cache.experts[number].layer < lowering.spec.layers.end
            };
            let missing: Vec<_> = (0..cached.len()).filter(is_missing).collect();
            for experts in missing.chunk_by(|&a, &b| gpu.cache.experts[a].layer == gpu.cache.experts[b].layer)
            {
                self.streamer.plan(&gpu.cache, experts)?;
            }
        }
        let mut chunk = Chunk {
            prompts: self,
            queue: &mut gpu.queue,
            cache: &gpu.cache,
            mailbox: gpu.mailbox,
            sharing: gpu.sharing,
            cached,
            counts: vec![ExpertUses::default(); rows],
            routing: &mut output.routing,
        };
        for layer in lowering.spec.layers.clone() {
            lowering.layer(layer, |lowering, experts| chunk.run_experts(lowering, experts))?;
        }
        lowering.settle();
        lowering.feed_draft_head();
        chunk.queue.submit(&mut lowering.calls)?;
        chunk.queue.finish()?;

        for ((rows, _), kv) in lowering.inputs.runs.iter().zip(gathered) {
            let mut counters = Counters { kv, ..Counters::default() };
            chunk.counts[rows.clone()]
                .iter()
                .for_each(|&experts| counters += Counters { experts, ..Counters::default() });
            output.counters.push(counters);
        }
        if !has_head {
            // Fresh zeros, so that the copier's lanes are the first to touch their pages.
            let values = output.residual.len() + rows * lowering.program.residual_width();
            let generated = std::mem::replace(&mut output.residual, vec![0.0; values]);
            let (first, own) = output.residual.split_at_mut(generated.len());
            first.copy_from_slice(&generated);
            gpu.copier.save(&mut [(vec![(lowering.residual, size_of_val(own))], cast_slice_mut(own))])?;
        }
        Ok(lowering.residual)
    }
}

/// One chunk on its way through the layers.
struct Chunk<'a> {
    prompts: &'a mut Prompts,
    queue: &'a mut Queue,
    cache: &'a ExpertCache,
    mailbox: Mailbox,
    sharing: Sharing,
    /// Each expert's address in the cache, or 0.
    cached: Vec<Address>,
    /// Each row's routes so far.
    counts: Vec<ExpertUses>,
    routing: &'a mut [Vec<u16>],
}

impl Chunk<'_> {
    fn run_experts(&mut self, lowering: &mut Lowering, experts: &PrefillExperts) -> Result<()> {
        let Prompts { streamer, chosen, placement: tables, routed, .. } = &mut *self.prompts;
        let (moe, rows, layer) = (lowering.moe_of(experts), lowering.rows, experts.layer);
        let (uses, first) = (rows * moe.experts_used, lowering.tables.pools[layer][0]);
        let cached = &self.cached[first..first + moe.experts()];
        let waits_for_routing = rows <= SHORT_PREFILL_ROWS && cached.contains(&0);

        lowering.copy("routing out", chosen.address(0), experts.chosen, 4 * uses);
        if waits_for_routing {
            lowering.copy(
                "inputs out",
                lowering.tables.mailbox.inputs,
                experts.x_values,
                4 * rows * lowering.program.hidden,
            );
        }
        self.queue.submit(&mut lowering.calls)?;
        self.queue.stream.record(routed)?;
        lowering.shared_expert(experts);
        self.queue.submit(&mut lowering.calls)?;
        routed.synchronize()?;

        let chosen = chosen.slice::<u32>(0, uses);
        let mut placement = Placement::new(chosen, moe.experts());
        if waits_for_routing {
            let mut missed: Vec<_> =
                (0..moe.experts()).filter(|&at| cached[at] == 0 && placement.uses[at] > 0).collect();
            missed.sort_by_key(|&expert| placement.uses[expert]);
            let counts: Vec<_> = missed.iter().map(|&expert| placement.uses[expert]).collect();
            missed
                .drain(..self.sharing.cpu_experts(rows, &counts))
                .for_each(|expert| placement.on_cpu(expert));
            missed.sort_unstable();
            streamer.plan(self.cache, &missed.iter().map(|expert| first + expert).collect::<Vec<_>>())?;
        }
        let hits = placement
            .on_gpu(Route::Vram, cached.iter().copied().enumerate().filter(|(_, address)| *address != 0));
        let mut batches = Vec::new();
        for batch in streamer.batches(layer) {
            let addresses = (batch.address..).step_by(self.cache.experts[first].bytes);
            batches.push(
                placement
                    .on_gpu(Route::Pcie, batch.experts.iter().map(|number| number - first).zip(addresses)),
            );
        }
        let misses = placement.write(chosen, moe.experts_used, tables.slice(0, 2 * uses));
        tables.write(8 * uses, &placement.jobs);
        lowering.copy(
            "placement in",
            experts.placement,
            tables.address(0),
            8 * uses + size_of_val(&*placement.jobs),
        );

        if !hits.0.is_empty() {
            lowering.prefill_jobs(experts, hits.0, hits.1);
        }
        for (jobs, outputs) in batches {
            if self.queue.profiling {
                lowering.copy("waiting for the link", 0, 0, 0);
            }
            self.queue.submit(&mut lowering.calls)?;
            streamer.acquire(&self.queue.stream)?;
            if !jobs.is_empty() {
                lowering.prefill_jobs(experts, jobs, outputs);
            }
            self.queue.submit(&mut lowering.calls)?;
            streamer.release(&self.queue.stream, self.cache)?;
        }
        self.queue.submit(&mut lowering.calls)?;
        if !misses.is_empty() {
            // SAFETY: the GPU wrote the inputs and last read the outputs before `routed`, and touches neither
            // until the calls below; no generated step is running.
            unsafe { self.mailbox.compute(&*self.cache.host, layer, &misses) }.map_err(read_failed)?;
        }
        lowering.finish_prefill_moe(experts);
        // The GPU is busy by now.
        placement.count(chosen, &self.cache.experts[first..], &mut self.counts);
        self.routing[layer - lowering.spec.layers.start].extend(chosen.iter().map(|&expert| expert as u16));
        Ok(())
    }
}

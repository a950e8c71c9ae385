//! Runs decode rows. There is one CUDA graph for each number of rows, and no host work between its layers.

mod counters;
mod logits;

use std::collections::HashMap;

use bytemuck::Zeroable;
use varve_device::{ALLOCATION_ALIGNMENT, LogitsRequest, LogitsResult, MAX_DECODE_ROWS, StepOutput};

use crate::Result;
use crate::driver::{Buffer, Graph, Mapped, Stream};
use crate::kernels::candidates::{CandidateRequest, PickedCandidates};
use crate::kernels::expert_cache::{Admission, NOWHERE};
use crate::kernels::route::Policy;
use crate::kernels::{Address, word};
use crate::lower::{DecodeBuffers, DecodePass, HeadPass, LogitsBuffers, PassKind, StepIo};
use crate::stage::{LoadedStage, PhaseRows};

/// Misses that cross PCIe also enter the cache. Below this share they are too few to keep it current, so the host also
/// copies experts in the background.
const BACKGROUND_BELOW_SHARE: f32 = 0.25;

struct DecodeGraph {
    graph: Graph,
    logits: LogitsBuffers,
}

/// The graphs of a stage, and the memory that they are bound to.
pub struct DecodeRunner {
    /// By the kind of pass and the number of rows.
    graphs: HashMap<(PassKind, usize), DecodeGraph>,
    scratch: Buffer,
    /// Laid out by [`StepIo`].
    step_io: Mapped,
    /// The model's steps so far, which is the clock by which the expert cache ages its counts.
    steps: u32,
}

impl DecodeRunner {
    pub fn new(stage: &mut LoadedStage, scratch_bytes: usize) -> Result<Self> {
        let context = stage.queue.stream.context();
        let mut runner = DecodeRunner {
            graphs: HashMap::new(),
            scratch: Buffer::new(context, scratch_bytes.max(ALLOCATION_ALIGNMENT))?,
            step_io: Mapped::new(context, StepIo::new(&stage.layout, MAX_DECODE_ROWS).bytes)?,
            steps: 0,
        };
        for kind in PassKind::all(&stage.layout) {
            for rows in 1..=stage.layout.decode_rows() {
                runner.graphs.insert((kind, rows), runner.capture(stage, kind, rows)?);
            }
        }
        Ok(runner)
    }

    fn buffers(&self) -> DecodeBuffers {
        DecodeBuffers { scratch: self.scratch.address(), step_io: self.step_io.address(0) }
    }

    fn capture(&self, stage: &mut LoadedStage, kind: PassKind, rows: usize) -> Result<DecodeGraph> {
        let mut pass = DecodePass::lower(&mut stage.layout, kind, rows, self.buffers());
        stage.queue.stamp(&mut pass.calls);
        Ok(DecodeGraph { graph: stage.queue.capture(&pass.calls)?, logits: pass.logits })
    }

    /// Runs the decode rows of a step, and appends their results to `output`.
    pub fn run(
        &mut self,
        stage: &mut LoadedStage,
        kind: PassKind,
        decode: &PhaseRows,
        output: &mut StepOutput,
    ) -> Result<()> {
        let rows = decode.rows.len();
        let io = StepIo::new(&stage.layout, rows);
        let layers = StepIo::layers(&stage.layout);
        // Time stamps are kernel arguments, so a profiled step needs a graph of its own.
        let profiled = if stage.queue.profiling { Some(self.capture(stage, kind, rows)?) } else { None };
        let DecodeGraph { graph, logits } = profiled.as_ref().unwrap_or(&self.graphs[&(kind, rows)]);
        if kind == PassKind::Model {
            self.steps = self.steps.wrapping_add(1);
        }
        let row_of = |request: &LogitsRequest| request.row - decode.first_row;

        let buffer = &mut self.step_io;
        buffer.write(io.kv_counts, &vec![[0u32; 3]; rows]);
        buffer.write(io.admissions, &vec![Admission { expert: NOWHERE, slot: NOWHERE }; layers]);
        buffer.write(io.policy, &[policy(stage, self.steps)?]);
        buffer.write(io.rows, decode.rows);
        buffer.write(io.ngram, decode.ngram);
        buffer.write(io.input, decode.input);
        let mut requests = vec![CandidateRequest::zeroed(); rows];
        for request in decode.logits_requests {
            let row = row_of(request);
            requests[row] = logits::prepare_request(&stage.queue.stream, logits, row, &request.selection)?;
        }
        buffer.write(io.requests, &requests);

        launch_and_wait(stage, graph)?;

        stage.cache.admit(&buffer.read(io.admissions, layers));
        if kind == PassKind::Model {
            counters::collect(stage, buffer, &io, decode, output);
        }
        for request in decode.logits_requests {
            output.logits_results.push(read_row(
                &stage.queue.stream,
                buffer,
                &io,
                logits,
                row_of(request),
                request,
            )?);
        }
        output.residual.extend(buffer.read::<f32>(io.residual, (io.bytes - io.residual) / 4));
        Ok(())
    }

    /// Runs the head on the rows of a prefill chunk whose logits are wanted. The chunk's residual is at `residual`.
    pub fn prefill_logits(
        &mut self,
        stage: &mut LoadedStage,
        prefill: &PhaseRows,
        residual: Address,
    ) -> Result<Vec<LogitsResult>> {
        let width = stage.layout.program.residual_width();
        let mut results = Vec::new();
        for batch in prefill.logits_requests.chunks(HeadPass::MAX_ROWS) {
            let io = StepIo::new(&stage.layout, batch.len());
            let pass = HeadPass::lower(&mut stage.layout, batch.len(), self.buffers());
            let mut requests = Vec::new();
            for (row, request) in batch.iter().enumerate() {
                let from = word(residual, (request.row - prefill.first_row) * width);
                stage.queue.stream.copy(word(pass.residual, row * width), from, 4 * width)?;
                requests.push(logits::prepare_request(
                    &stage.queue.stream,
                    &pass.logits,
                    row,
                    &request.selection,
                )?);
            }
            self.step_io.write(io.requests, &requests);
            stage.queue.submit(pass.calls)?;
            stage.queue.finish()?;
            for (row, request) in batch.iter().enumerate() {
                results.push(read_row(&stage.queue.stream, &self.step_io, &io, &pass.logits, row, request)?);
            }
        }
        Ok(results)
    }
}

/// What the routing kernels are to do about this step's misses.
fn policy(stage: &LoadedStage, step: u32) -> Result<Policy> {
    let pcie_share = stage.miss_policy.pcie_share();
    let can_admit = stage.can_miss() && stage.cache.can_admit()?;
    Ok(Policy {
        step,
        pcie_share,
        admit_reachable: (can_admit && pcie_share < BACKGROUND_BELOW_SHARE).into(),
        admit_unreachable: can_admit.into(),
    })
}

/// While the graph runs, the miss server answers its requests, and the last step's background copies start.
fn launch_and_wait(stage: &mut LoadedStage, graph: &Graph) -> Result<()> {
    let LoadedStage { miss_server, queue, cache, layout, .. } = stage;
    let mut step = || {
        graph.launch(&queue.stream)?;
        let started = cache.start_admissions(layout, queue);
        queue.finish().and(started)
    };
    match miss_server {
        Some(server) => server.during(step)?,
        None => step()?,
    }
    stage.check_mailbox()
}

fn read_row(
    stream: &Stream,
    buffer: &Mapped,
    io: &StepIo,
    logits: &LogitsBuffers,
    row: usize,
    request: &LogitsRequest,
) -> Result<LogitsResult> {
    let mut picked = [PickedCandidates::zeroed()];
    buffer.read_into(io.picked + row * size_of::<PickedCandidates>(), &mut picked);
    logits::read_result(stream, logits, row, &request.selection, &picked[0])
}

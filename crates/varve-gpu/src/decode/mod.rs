//! Runs decode rows. For each number of rows there is one CUDA graph, or a chain of them where a miss may need the disk.

mod counters;
mod logits;
mod replay;

use std::collections::HashMap;

use bytemuck::Zeroable;
use varve_device::{ALLOCATION_ALIGNMENT, LogitsRequest, LogitsResult, MAX_DECODE_ROWS, StepOutput};

use crate::Result;
use crate::driver::{Buffer, Graph, Mapped, Stream};
use crate::expert_cache::MissPolicy;
use crate::kernels::candidates::{CandidateRequest, PickedCandidates};
use crate::kernels::expert_cache::{MAX_ADMISSIONS, NOWHERE, SlotEntry};
use crate::kernels::mailbox::LinkTiming;
use crate::kernels::route::Policy;
use crate::kernels::{Address, word};
use crate::lower::{DecodeBuffers, DecodePass, HeadPass, LogitsBuffers, PassKind, StepIo};
use crate::stage::{LoadedStage, PhaseRows};

/// Misses that cross PCIe also enter the cache. Below this share they are too few to keep it current, so the host also
/// copies experts in the background.
const BACKGROUND_BELOW_SHARE: f32 = 0.25;

struct DecodeGraph {
    /// See [`MissPath`](crate::lower::MissPath).
    segments: Vec<Graph>,
    logits: LogitsBuffers,
}

/// The graphs of a stage, and the memory that they are bound to.
pub struct DecodeRunner {
    /// By the kind of pass and the number of rows.
    graphs: HashMap<(PassKind, usize), DecodeGraph>,
    scratch: Buffer,
    /// Laid out by [`StepIo`].
    step_io: Mapped,
}

impl DecodeRunner {
    pub fn new(stage: &mut LoadedStage, scratch_bytes: usize) -> Result<Self> {
        let context = stage.queue.stream.context();
        let mut runner = DecodeRunner {
            graphs: HashMap::new(),
            scratch: Buffer::new(context, scratch_bytes.max(ALLOCATION_ALIGNMENT))?,
            step_io: Mapped::new(context, StepIo::new(&stage.layout, MAX_DECODE_ROWS).bytes)?,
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
        let starts = [0].into_iter().chain(pass.segment_ends.iter().copied());
        let segments =
            starts.zip(&pass.segment_ends).map(|(start, &end)| stage.queue.capture(&pass.calls[start..end]));
        Ok(DecodeGraph { segments: segments.collect::<Result<_>>()?, logits: pass.logits })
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
        let admissions = StepIo::layers(&stage.layout) * MAX_ADMISSIONS;
        // Time stamps are kernel arguments, so a profiled step needs a graph of its own.
        let profiled = if stage.queue.profiling { Some(self.capture(stage, kind, rows)?) } else { None };
        let DecodeGraph { segments, logits } = profiled.as_ref().unwrap_or(&self.graphs[&(kind, rows)]);
        if kind == PassKind::Model {
            stage.cache.steps = stage.cache.steps.wrapping_add(1);
        }
        let can_admit = stage.cache.begin_step(&stage.queue)?;
        let row_of = |request: &LogitsRequest| request.row - decode.first_row;

        let buffer = &mut self.step_io;
        buffer.write(io.kv_counts, &vec![[0u32; 3]; rows]);
        buffer.write(io.admissions, &vec![SlotEntry { expert: NOWHERE, slot: NOWHERE }; admissions]);
        buffer.write(io.link_timing, &[LinkTiming::zeroed()]);
        buffer.write(io.policy, &[policy(stage, can_admit)]);
        buffer.write(io.rows, decode.rows);
        buffer.write(io.ngram, decode.ngram);
        buffer.write(io.input, decode.input);
        let mut requests = vec![CandidateRequest::zeroed(); rows];
        for request in decode.logits_requests {
            let row = row_of(request);
            requests[row] = logits::prepare_request(&stage.queue.stream, logits, row, &request.selection)?;
        }
        buffer.write(io.requests, &requests);

        replay::replay(stage, segments)?;

        let uses = (kind == PassKind::Model).then(|| counters::collect(stage, buffer, &io, decode, output));
        let misses = uses.map_or(0, |uses| uses.total() - uses.vram);
        stage.cache.end_step(&buffer.read(io.admissions, admissions), misses as usize);
        let cpu_work = stage.take_cpu_work()?;
        let timing = buffer.read(io.link_timing, 1)[0];
        counters::record_tiers(stage, timing, cpu_work);
        if kind == PassKind::Model {
            stage.miss_policy.observe_step(timing, cpu_work);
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
fn policy(stage: &LoadedStage, can_admit: bool) -> Policy {
    let MissPolicy { rates, fixed_share, .. } = stage.miss_policy;
    let admits_reachable = can_admit && stage.miss_policy.pcie_share() < BACKGROUND_BELOW_SHARE;
    Policy {
        step: stage.cache.steps,
        pcie_share: fixed_share.unwrap_or(-1.0),
        pcie_seconds: rates.pcie as f32,
        cpu_seconds: rates.cpu as f32,
        cpu_use_seconds: rates.cpu_row as f32,
        admit_reachable: if admits_reachable { MAX_ADMISSIONS as u32 - 1 } else { 0 },
        admit_unreachable: can_admit.into(),
    }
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

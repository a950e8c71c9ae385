//! Steps of decode rows: one graph for each number of rows, replayed with no host work between layers.

use std::collections::HashMap;

use varve_device::{LogitsRequest, LogitsResult, MAX_DECODE_ROWS, StepOutput};

use crate::Result;
use crate::args::{Address, word};
use crate::cache::NOWHERE;
use crate::candidates::{Picker, Request};
use crate::driver::{Buffer, Graph};
use crate::gpu::{Gpu, Part};
use crate::memory::{ALIGNMENT, Mapped};
use crate::passes::{HeadPass, Purpose, StepPass};
use crate::step_io::{Policy, StepIo};

/// Below this share the PCIe link would get too few misses to keep the cache current, so it copies in the background.
const BACKGROUND_BELOW_SHARE: f32 = 0.25;

/// The graphs of a stage, and the memory that they are bound to.
pub struct Generated {
    /// For each number of rows.
    graphs: HashMap<(Purpose, usize), (Graph, Picker)>,
    work: Buffer,
    mapped: Mapped,
    steps: u32,
}

impl Generated {
    pub fn new(gpu: &mut Gpu, work_bytes: usize) -> Result<Self> {
        let context = gpu.queue.stream.context();
        let work = Buffer::new(context, work_bytes.max(ALIGNMENT))?;
        let mapped = Mapped::new(context, StepIo::new(&gpu.stage, MAX_DECODE_ROWS).bytes)?;
        let mut generated = Generated { graphs: HashMap::new(), work, mapped, steps: 0 };
        for purpose in Purpose::all(&gpu.stage) {
            for rows in 1..=gpu.stage.decode_rows() {
                generated.graphs.insert((purpose, rows), generated.capture(gpu, (purpose, rows))?);
            }
        }
        Ok(generated)
    }

    fn capture(&self, gpu: &mut Gpu, shape: (Purpose, usize)) -> Result<(Graph, Picker)> {
        let mut pass = StepPass::lower(&mut gpu.stage, shape, self.work.address(), self.mapped.address(0));
        gpu.queue.stamp(&mut pass.calls);
        Ok((gpu.queue.capture(&pass.calls)?, pass.picker))
    }

    /// Runs the decode rows of a step, and appends their results to `output`.
    pub fn run(
        &mut self,
        gpu: &mut Gpu,
        purpose: Purpose,
        part: &Part,
        output: &mut StepOutput,
    ) -> Result<()> {
        let rows = part.rows.len();
        let (step_io, layers) = (StepIo::new(&gpu.stage, rows), gpu.stage.spec.layers.len() + 1);
        let profiled = if gpu.queue.profiling { Some(self.capture(gpu, (purpose, rows))?) } else { None };
        let (graph, picker) = profiled.as_ref().unwrap_or(&self.graphs[&(purpose, rows)]);

        self.steps = self.steps.wrapping_add(u32::from(purpose == Purpose::Model));
        let pcie_share = gpu.sharing.pcie_share();
        let can_admit = gpu.server.is_some() && gpu.cache.can_admit()?;
        let policy = Policy {
            step: self.steps,
            pcie_share,
            admit_reachable: (can_admit && pcie_share < BACKGROUND_BELOW_SHARE).into(),
            admit_unreachable: can_admit.into(),
        };
        let mapped = &mut self.mapped;
        mapped.slice(StepIo::COUNTS, 3 * rows).fill(0u32);
        mapped.slice(step_io.admissions, 2 * layers).fill(NOWHERE);
        mapped.write(step_io.policy, &[policy]);
        mapped.write(step_io.rows, part.rows);
        mapped.write(step_io.ngram, part.ngram);
        mapped.write(step_io.input, part.input);
        let requests = mapped.slice(step_io.requests, rows);
        requests.fill(Request::default());
        for logits_request in part.logits_requests {
            let row = logits_request.row - part.first_row;
            requests[row] = picker.request(&gpu.queue.stream, row, &logits_request.selection)?;
        }

        let Gpu { server, queue, cache, stage, .. } = gpu;
        let mut step = || {
            graph.launch(&queue.stream)?;
            let started = cache.start_admissions(stage, queue);
            queue.finish().and(started)
        };
        match server {
            Some(server) => server.during(step)?,
            None => step()?,
        }
        gpu.check_mailbox()?;

        gpu.cache.admit(mapped.slice(step_io.admissions, layers));
        if purpose == Purpose::Model {
            step_io.count(gpu, mapped, part, output);
        }
        for logits_request in part.logits_requests {
            let row = logits_request.row - part.first_row;
            output.logits_results.push(picker.read(
                &gpu.queue.stream,
                row,
                &logits_request.selection,
                &mapped.slice(step_io.picked, rows)[row],
            )?);
        }
        output
            .residual
            .extend_from_slice(mapped.slice(step_io.residual, (step_io.bytes - step_io.residual) / 4));
        Ok(())
    }

    /// Runs the head on some rows of a prompt, whose row `first_row` is at `residual`.
    pub fn read_out(
        &mut self,
        gpu: &mut Gpu,
        residual: Address,
        first_row: usize,
        logits_requests: &[LogitsRequest],
    ) -> Result<Vec<LogitsResult>> {
        let width = gpu.stage.program.residual_width();
        let mut logits_results = Vec::new();
        for logits_requests in logits_requests.chunks(HeadPass::ROWS) {
            let (rows, step_io) = (logits_requests.len(), StepIo::new(&gpu.stage, logits_requests.len()));
            let mut pass = HeadPass::lower(&mut gpu.stage, rows, self.work.address(), self.mapped.address(0));
            for (row, logits_request) in logits_requests.iter().enumerate() {
                let from = word(residual, (logits_request.row - first_row) * width);
                gpu.queue.stream.copy(word(pass.residual, row * width), from, 4 * width)?;
                self.mapped.slice(step_io.requests, rows)[row] =
                    pass.picker.request(&gpu.queue.stream, row, &logits_request.selection)?;
            }
            gpu.queue.submit(&mut pass.calls)?;
            gpu.queue.finish()?;
            for (row, (logits_request, picked)) in
                logits_requests.iter().zip(self.mapped.slice(step_io.picked, rows)).enumerate()
            {
                logits_results.push(pass.picker.read(
                    &gpu.queue.stream,
                    row,
                    &logits_request.selection,
                    picked,
                )?);
            }
        }
        Ok(logits_results)
    }
}

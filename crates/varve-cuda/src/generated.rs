//! Steps of generated rows: one graph for each number of rows, replayed with no host work between layers.

use std::collections::HashMap;

use varve_device::{MAX_GENERATED_ROWS, Reading, Readout, StepOutput};

use crate::Result;
use crate::args::{Address, word};
use crate::cache::NOWHERE;
use crate::candidates::{Picker, Request};
use crate::card::{Card, Part};
use crate::driver::{Buffer, Graph};
use crate::letter::{Letter, Policy};
use crate::memory::{ALIGNMENT, Mapped};
use crate::passes::{HeadPass, Purpose, StepPass};

/// Below this share the link would get too few misses to keep the cache current, so it copies in the background.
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

//! Decides what each step holds: continuous batching, with prompt pieces riding beside generated rows.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError};

use varve_device::{MAX_GENERATED_ROWS, Program, Readout, Role, Run, StageSpec, Step};

use crate::inputs::{Excerpt, InputReader};
use crate::pipeline::{Pass, Pipeline};
use crate::sequence::Sequence;
use crate::slots::{Seat, Slots};
use crate::{Error, Result};

/// Rows that one of the running sequences brings to a step.
struct Piece {
    /// Index into [`Scheduler::running`].
    seat: usize,
    role: Role,
    rows: Range<usize>,
}

pub struct Scheduler {
    /// First come, first served.
    waiting: VecDeque<Sequence>,
    /// In the order of admission.
    running: Vec<Seat>,
    /// The seat at which the search for generated rows starts, so that all get their turn.
    next_turn: usize,
    prompt_rows: usize,
    slots: Slots,
    inputs: InputReader,
    pipeline: Pipeline,
}

impl Scheduler {
    pub fn new(program: Arc<Program>, spec: &StageSpec, pipeline: Pipeline) -> Self {
        Scheduler {
            waiting: VecDeque::new(),
            running: Vec::new(),
            next_turn: 0,
            prompt_rows: spec.prompt_rows,
            slots: Slots::new(spec.sequences, spec.pages),
            inputs: InputReader::new(program),
            pipeline,
        }
    }

    /// Serves requests until the engine is dropped or a stage dies. Open responses then see [`Error::Stopped`].
    pub fn run(mut self, arrivals: &Receiver<Vec<Sequence>>) {
        while self.turn(arrivals).is_ok() {}
    }

    fn turn(&mut self, arrivals: &Receiver<Vec<Sequence>>) -> Result<()> {
        self.receive(arrivals)?;
        self.admit();
        while self.pipeline.has_room()
            && let Some(step) = self.next_step()
        {
            self.pipeline.push(step)?;
        }
        if !self.pipeline.is_empty() {
            let pass = self.pipeline.pop()?;
            self.complete(pass);
        }
        self.retire();
        Ok(())
    }

    /// Takes in new requests, and sleeps until there is one if there is nothing else to do.
    fn receive(&mut self, arrivals: &Receiver<Vec<Sequence>>) -> Result<()> {
        if self.running.is_empty() && self.waiting.is_empty() {
            self.waiting.extend(arrivals.recv().map_err(|_| Error::Stopped)?);
        }
        loop {
            match arrivals.try_recv() {
                Ok(sequences) => self.waiting.extend(sequences),
                Err(TryRecvError::Empty) => return Ok(()),
                Err(TryRecvError::Disconnected) => return Err(Error::Stopped),
            }
        }
    }

    fn admit(&mut self) {
        for _ in 0..self.waiting.len() {
            match self.waiting.pop_front_if(Sequence::poll_over) {
                Some(cancelled) => drop(cancelled.close()),
                None => self.waiting.rotate_left(1),
            }
        }
        while let Some(sequence) = self.waiting.pop_front_if(|sequence| self.slots.has_room_for(sequence)) {
            self.running.push(self.slots.admit(sequence));
        }
    }

    fn retire(&mut self) {
        for seat in self.running.extract_if(.., |seat| seat.sequence.poll_over()) {
            self.slots.vacate(seat);
        }
    }

    fn next_step(&mut self) -> Option<Step> {
        let (generated, prompt) = (self.generated_pieces(), self.prompt_pieces());
        if generated.is_empty() && prompt.is_empty() {
            return None;
        }
        let pieces = generated.iter().chain(&prompt);
        let inputs = match self.inputs.read(&self.excerpts(&generated), &self.excerpts(&prompt)) {
            Ok(inputs) => inputs,
            Err(error) => {
                pieces.for_each(|piece| self.running[piece.seat].sequence.fail(error.clone()));
                return None;
            }
        };
        let mut step = Step { input: inputs.embeddings, ngram: inputs.ngram, ..Step::default() };
        for &Piece { seat, role, ref rows } in pieces {
            let Seat { slot, pages, sequence } = &mut self.running[seat];
            step.runs.push(Run {
                slot: *slot,
                role,
                start: rows.start,
                rows: rows.len(),
                pages: Arc::clone(pages),
            });
            for position in rows.clone() {
                let row = step.rows();
                step.readouts.extend(sequence.want(position).map(|want| Readout { row, want }));
                step.positions.push([position as u32; 3]);
            }
            sequence.issued = rows.end;
        }
        self.inputs.read_ahead(self.excerpts(&self.prompt_pieces()));
        Some(step)
    }

    fn ready(&self, seat: usize, wanted: Role) -> Option<Piece> {
        let (role, rows) = self.running[seat].sequence.ready_rows()?;
        (role == wanted).then_some(Piece { seat, role, rows })
    }

    /// With several stages the sequences form as many groups, which keep all the stages busy.
    fn generated_pieces(&mut self) -> Vec<Piece> {
        let generating = self.running.iter().filter(|seat| seat.sequence.is_past_prompt()).count();
        let seats = (0..self.running.len()).map(|offset| (self.next_turn + offset) % self.running.len());
        let mut rows = 0;
        let fits = |piece: &Piece| {
            rows += piece.rows.len();
            rows <= MAX_GENERATED_ROWS
        };
        let ready = seats.filter_map(|seat| self.ready(seat, Role::Generated));
        let pieces: Vec<_> =
            ready.take(generating.div_ceil(self.pipeline.stages())).take_while(fits).collect();
        self.next_turn = pieces.last().map_or(self.next_turn, |last| last.seat + 1);
        pieces
    }

    /// Cuts all waiting prompt rows into equal chunks: a short last one would cost almost as much as a full one.
    fn prompt_pieces(&self) -> Vec<Piece> {
        let mut pieces: Vec<_> =
            (0..self.running.len()).filter_map(|seat| self.ready(seat, Role::Prompt)).collect();
        let total: usize = pieces.iter().map(|piece| piece.rows.len()).sum();
        let mut room = total.div_ceil(total.div_ceil(self.prompt_rows).max(1));
        pieces.retain_mut(|Piece { rows, .. }| {
            rows.end = rows.end.min(rows.start + room);
            room -= rows.len();
            rows.start < rows.end
        });
        pieces
    }

    fn excerpts(&self, pieces: &[Piece]) -> Vec<Excerpt> {
        let excerpt = |piece: &Piece| {
            self.inputs.excerpt(&self.running[piece.seat].sequence.tokens, piece.rows.clone())
        };
        pieces.iter().map(excerpt).collect()
    }

    /// Hands each sequence its part of a finished step.
    fn complete(&mut self, Pass { step, readings, counters, failure }: Pass) {
        let mut readings = step.readouts.iter().map(|readout| readout.row).zip(readings).peekable();
        for (index, (run, rows)) in step.spans().enumerate() {
            let seat = self.running.iter_mut().find(|seat| seat.slot == run.slot);
            let sequence = &mut seat.expect("a sequence keeps its seat while it has rows in flight").sequence;
            if let Some(failure) = &failure {
                sequence.fail(failure.clone().into());
            }
            for (stage, counters) in counters.iter().enumerate() {
                sequence.stats.add(stage, counters[index]);
            }
            sequence.advance(run.rows);
            while let Some((row, reading)) = readings.next_if(|&(row, _)| row < rows.end) {
                sequence.accept(run.start + row - rows.start, reading);
            }
        }
    }
}

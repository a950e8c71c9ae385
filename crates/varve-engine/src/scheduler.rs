//! The engine's thread: takes in requests, keeps the stages fed, and hands out what they return.

use std::sync::mpsc::{Receiver, RecvTimeoutError, TryRecvError};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use varve_device::{DeviceError, LogitsRequest, Phase, Program, Run, StageSpec, Step};

use crate::batching::{Batcher, Piece};
use crate::cache::{Cache, SaveStatus};
use crate::drafts::{Controller, DraftHead};
use crate::guard::{Alarm, catch_panic};
use crate::images::Encoder;
use crate::inputs::{Excerpt, InputReader, Inputs};
use crate::pipeline::{Pass, Pipeline};
use crate::seats::{Seat, Seats};
use crate::sequence::Sequence;
use crate::threads::lock;
use crate::{Error, Result, Status};

/// How long the engine must have had no request before the cache's background work starts.
const QUIET: Duration = Duration::from_millis(50);

pub struct Scheduler {
    seats: Seats,
    batcher: Batcher,
    controller: Controller,
    draft_head: Option<DraftHead>,
    inputs: InputReader,
    encoder: Encoder,
    pipeline: Pipeline,
    pub status: Arc<Mutex<Status>>,
    /// Raised by a panic.
    pub crash: Arc<Alarm>,
}

impl Scheduler {
    pub fn new(
        program: Arc<Program>,
        spec: &StageSpec,
        groups: usize,
        pipeline: Pipeline,
        cache: Cache,
        draft_head: Option<DraftHead>,
        encoder: Encoder,
    ) -> Self {
        let seats = Seats::new(spec, cache);
        Scheduler {
            status: Arc::new(Mutex::new(seats.status())),
            crash: Arc::new(Alarm::new()),
            seats,
            batcher: Batcher::new(groups, spec.prefill_rows),
            controller: Controller::new(),
            draft_head,
            inputs: InputReader::new(program),
            encoder,
            pipeline,
        }
    }

    /// Serves requests until the engine is dropped. After a panic or the loss of a device, all fail with that cause.
    pub fn run(mut self, arrivals: &Receiver<Vec<Sequence>>) {
        let outcome = catch_panic(|| self.serve(arrivals)).unwrap_or_else(|panic| {
            self.crash.raise();
            Err(Error::Crashed(panic))
        });
        let Err(cause) = outcome else { return };
        for mut sequence in self.seats.take_all().chain(arrivals.iter().flatten()) {
            sequence.fail(cause.clone());
            sequence.close();
        }
    }

    fn serve(&mut self, arrivals: &Receiver<Vec<Sequence>>) -> Result<()> {
        while self.receive(arrivals)? {
            self.turn()?;
        }
        if self.seats.cache.has_folder() {
            self.save_all()?;
        }
        Ok(())
    }

    /// Ends the requests that are still open, and waits until the folder has every checkpoint that it can take.
    fn save_all(&mut self) -> Result<()> {
        self.drain()?;
        self.seats.started().for_each(|sequence| sequence.fail(Error::Stopped));
        self.retire();
        self.seats.cache.retry_saving_now();
        loop {
            match self.save_next_batch()? {
                SaveStatus::Ready => {}
                SaveStatus::Writing(wait) => thread::sleep(wait),
                SaveStatus::Postponed(_) | SaveStatus::Done => return Ok(()),
            }
        }
    }

    fn turn(&mut self) -> Result<()> {
        self.retire();
        self.save_next_batch()?;
        while !(self.seats.grow() && self.seats.admit_passed()) {
            if self.pipeline.is_empty() {
                self.catch_up(self.seats.running.len() - 1);
                self.seats.pause_youngest();
            }
            self.drain()?;
        }
        self.seats.admit();
        while self.pipeline.has_room()
            && let Some(step) = self.next_step()
        {
            self.pipeline.push(self.seats.cache.take_transfers(), step)?;
        }
        self.publish();
        if !self.pipeline.is_empty() {
            self.finish_oldest()?;
        }
        Ok(())
    }

    fn drain(&mut self) -> Result<()> {
        while !self.pipeline.is_empty() {
            self.finish_oldest()?;
        }
        Ok(())
    }

    /// Takes in new requests, and does the prefix cache's background work for as long as there is none. Returns false
    /// once the engine has been dropped.
    fn receive(&mut self, arrivals: &Receiver<Vec<Sequence>>) -> Result<bool> {
        let mut wait = QUIET;
        while self.seats.is_empty() {
            match arrivals.recv_timeout(wait) {
                Ok(sequences) => self.seats.enqueue(sequences),
                Err(RecvTimeoutError::Timeout) => wait = self.work_while_idle()?,
                Err(RecvTimeoutError::Disconnected) => return Ok(false),
            }
        }
        self.seats.cache.set_engine_busy(true);
        loop {
            match arrivals.try_recv() {
                Ok(sequences) => self.seats.enqueue(sequences),
                Err(TryRecvError::Empty) => return Ok(true),
                Err(TryRecvError::Disconnected) => return Ok(false),
            }
        }
    }

    /// Does a small part of writing the prefix cache back to the folder and to RAM. Returns how long to wait for a
    /// request before the next part.
    fn work_while_idle(&mut self) -> Result<Duration> {
        self.seats.cache.set_engine_busy(false);
        let wait = match self.save_next_batch()? {
            SaveStatus::Ready => Duration::ZERO,
            SaveStatus::Writing(wait) => wait,
            SaveStatus::Postponed(_) | SaveStatus::Done if self.seats.cache.copy_next_to_ram() => {
                self.run_transfers()?;
                Duration::ZERO
            }
            SaveStatus::Postponed(wait) => wait,
            SaveStatus::Done => Duration::MAX,
        };
        self.publish();
        Ok(wait)
    }

    /// Hands the next batch of the prefix cache to the thread that writes the folder, if that is ready for one.
    fn save_next_batch(&mut self) -> Result<SaveStatus> {
        let status = self.seats.cache.poll_folder();
        if status == SaveStatus::Ready {
            self.drain()?;
            if let Some(batch) = self.seats.cache.start_batch() {
                if self.run_transfers()? {
                    self.seats.cache.write_batch(batch);
                } else {
                    self.seats.cache.abandon_batch(batch);
                }
            }
        }
        Ok(status)
    }

    /// Runs the prefix cache's transfers by themselves, in an empty pipeline. Returns whether they succeeded.
    fn run_transfers(&mut self) -> Result<bool> {
        self.pipeline.push(self.seats.cache.take_transfers(), Step::default())?;
        let Some(failure) = self.pipeline.pop()?.failure else { return Ok(true) };
        tracing::warn!("cannot copy a conversation: {failure}");
        self.discard_state(&failure);
        self.retire();
        Ok(false)
    }

    /// Fails every started sequence, and drops what the prefix cache has on the devices or took from them. A failed
    /// pass leaves its transfers in doubt too, and any sequence or checkpoint may rest on those.
    fn discard_state(&mut self, failure: &DeviceError) {
        self.seats.started().for_each(|sequence| sequence.fail(failure.clone().into()));
        self.seats.cache.forget_unfiled();
    }

    fn publish(&self) {
        *lock(&self.status) = self.seats.status();
    }

    fn retire(&mut self) {
        for seat in 0..self.seats.running.len() {
            if self.seats.running[seat].sequence.poll_over() {
                self.catch_up(seat);
            }
        }
        let over = self.seats.retire();
        if !over.is_empty() {
            // Whoever sees a request end also sees that in the status.
            self.publish();
            over.into_iter().for_each(Sequence::close);
        }
    }

    /// Leaves no gap in the draft head's cache of a sequence that stops.
    fn catch_up(&mut self, seat: usize) {
        if let Some(head) = &self.draft_head {
            head.catch_up(&mut self.seats.running[seat]);
        }
    }

    fn next_step(&mut self) -> Option<Step> {
        let (generated, prompt) =
            self.batcher.next(&mut self.seats.running, &self.controller, self.pipeline.groups_in_flight());
        if generated.is_empty() && prompt.is_empty() {
            return None;
        }
        let pieces = generated.iter().chain(&prompt);
        let inputs = match self.read_inputs(&generated, &prompt) {
            Ok(inputs) => inputs,
            Err(error) => {
                pieces.for_each(|piece| self.seats.running[piece.seat].sequence.fail(error.clone()));
                return None;
            }
        };
        let mut step = Step {
            input: inputs.embeddings,
            ngram: inputs.ngram,
            next_embeddings: inputs.next_embeddings,
            ..Step::default()
        };
        for &Piece { seat, phase, ref rows } in pieces {
            let Seat { tenancy, marks, sequence } = &mut self.seats.running[seat];
            if marks.take(rows.start) {
                self.seats.cache.checkpoint(tenancy, sequence.cache_salt, &sequence.identity(rows.start));
            }
            let (start, drafts) = (rows.start, sequence.drafts.len());
            let pages = Arc::clone(&tenancy.table);
            step.runs.push(Run {
                slot: tenancy.slot,
                phase,
                start,
                rows: rows.len() + drafts,
                drafts,
                pages,
            });
            sequence.issued = rows.end + drafts;
            step.positions.extend((start..sequence.issued).map(|index| sequence.images.position(index)));
            let wants = sequence.wants(rows);
            step.logits_requests.extend(
                (step.rows() - wants.len()..)
                    .zip(wants)
                    .map(|(row, selection)| LogitsRequest { row, selection }),
            );
        }
        if !prompt.is_empty() {
            self.inputs.read_ahead(self.excerpts(&self.batcher.later_prompts(&self.seats.running)));
        }
        Some(step)
    }

    /// The rows' embeddings, with those of images in place of their placeholders'.
    fn read_inputs(&mut self, generated: &[Piece], prompt: &[Piece]) -> Result<Inputs> {
        let mut inputs = self.inputs.read(&self.excerpts(generated), &self.excerpts(prompt))?;
        let (mut own, mut next) = (&mut inputs.embeddings[..], &mut inputs.next_embeddings[..]);
        for Piece { seat, phase, rows } in generated.iter().chain(prompt) {
            let Sequence { images, drafts, .. } = &mut self.seats.running[*seat].sequence;
            self.encoder.overlay(images, rows.start, rows.len() + drafts.len(), &mut own)?;
            if *phase == Phase::Prefill && self.draft_head.is_some() {
                self.encoder.overlay(images, rows.start + 1, rows.len(), &mut next)?;
            }
        }
        Ok(inputs)
    }

    fn excerpts(&self, pieces: &[Piece]) -> Vec<Excerpt> {
        let excerpt = |piece: &Piece| {
            let Sequence { tokens, drafts, .. } = &self.seats.running[piece.seat].sequence;
            let feeds_head = self.draft_head.is_some() && piece.phase == Phase::Prefill;
            self.inputs.excerpt(tokens, piece.rows.clone(), drafts, feeds_head)
        };
        pieces.iter().map(excerpt).collect()
    }

    /// Hands each sequence its part of the oldest step in flight.
    fn finish_oldest(&mut self) -> Result<()> {
        let Pass { step, logits_results, counters, failure, busy, .. } = self.pipeline.pop()?;
        if let Some(failure) = &failure {
            self.discard_state(failure);
        } else if step.runs.iter().all(|run| run.phase == Phase::Decode) {
            self.controller.observe_step(step.runs.len(), step.rows(), busy);
        }
        let mut logits_results = step
            .logits_requests
            .iter()
            .map(|logits_request| logits_request.row)
            .zip(logits_results)
            .peekable();
        let mut stepped = Vec::new();
        for (index, (run, rows)) in step.spans().enumerate() {
            let seat = self.seats.running.iter().position(|seat| seat.tenancy.slot == run.slot);
            let seat = seat.expect("a sequence keeps its seat while it has rows in flight");
            let sequence = &mut self.seats.running[seat].sequence;
            for (stage, counters) in counters.iter().enumerate() {
                sequence.stats.add(stage, counters[index]);
            }
            let own = std::iter::from_fn(|| logits_results.next_if(|&(row, _)| row < rows.end));
            let drafts = sequence.complete(run, own.map(|(_, reading)| reading).collect());
            sequence.stats.add(self.pipeline.stages() - 1, drafts);
            stepped.push((seat, run));
        }
        if let Some(head) = &self.draft_head {
            head.after_step(&mut self.seats.running, &stepped, &mut self.controller);
        }
        self.retire();
        match failure {
            Some(lost @ DeviceError::Lost(_)) => {
                tracing::error!("{lost}");
                Err(lost.into())
            }
            _ => Ok(()),
        }
    }
}

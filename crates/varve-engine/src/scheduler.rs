//! The engine's thread. Each turn of its loop is [`Scheduler::step`]: schedule, run, post-process.
//!
//! `queues.rs` decides which requests run, and `batching.rs` which of their rows go into a step. With several stages,
//! several steps are in flight, and a turn finishes only the oldest.
//!
//! A *row* is one token of a step, and a *run* is the consecutive rows of one request. A *transfer* is a copy of a KV
//! page or a recurrent state between a device and RAM, and the *folder* is where the prefix cache lies on disk.

use std::sync::mpsc::{Receiver, RecvTimeoutError, TryRecvError};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use varve_device::{DeviceError, LogitsRequest, Phase, Run, StageSpec, Stats, Step};

use crate::batching::{Batch, Batcher, ScheduledRows};
use crate::draft_head::DraftHead;
use crate::drafts::DraftController;
use crate::guard::{CrashSignal, catch_panic};
use crate::image_encoder::ImageEncoder;
use crate::inputs::{Excerpt, InputReader, Inputs};
use crate::monitor::History;
use crate::pipeline::{Pipeline, StepInFlight};
use crate::prefix_cache::{CacheHandle, SaveStatus};
use crate::queues::{Queues, Running};
use crate::sequence::Sequence;
use crate::status::StatusBoard;
use crate::threads::lock;
use crate::{Error, Result};

/// How long the engine must have had no request before the cache's background work starts.
const IDLE_DELAY: Duration = Duration::from_millis(50);
/// How often an engine with nothing to run looks whether a request's blocks have come from the folder.
const READ_POLL_INTERVAL: Duration = Duration::from_millis(1);

pub struct Scheduler {
    queues: Queues,
    batcher: Batcher,
    draft_controller: DraftController,
    /// The model's MTP head, if it has one.
    draft_head: Option<DraftHead>,
    inputs: InputReader,
    image_encoder: ImageEncoder,
    pipeline: Pipeline,
    pub status: Arc<StatusBoard>,
    pub history: Arc<Mutex<History>>,
    /// Tells the listeners of [`Engine::on_crash`](crate::Engine::on_crash) that this thread has panicked.
    pub crash: Arc<CrashSignal>,
}

impl Scheduler {
    pub fn new(
        inputs: InputReader,
        spec: &StageSpec,
        decode_groups: usize,
        pipeline: Pipeline,
        cache: CacheHandle,
        draft_head: Option<DraftHead>,
        image_encoder: ImageEncoder,
    ) -> Self {
        let queues = Queues::new(spec, cache);
        Scheduler {
            status: Arc::new(StatusBoard::new(queues.status())),
            history: Arc::new(Mutex::new(History::new())),
            crash: Arc::new(CrashSignal::new()),
            queues,
            batcher: Batcher::new(decode_groups, spec.prefill_rows),
            draft_controller: DraftController::new(),
            draft_head,
            inputs,
            image_encoder,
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
        for mut sequence in self.queues.take_all().chain(arrivals.iter().flatten()) {
            sequence.fail(cause.clone());
            sequence.close();
        }
    }

    fn serve(&mut self, arrivals: &Receiver<Vec<Sequence>>) -> Result<()> {
        while self.receive(arrivals)? {
            self.step()?;
        }
        let has_folder = self.queues.cache.lock().has_folder();
        let outlives_engine = self.queues.cache.lock().outlives_engine;
        if has_folder || outlives_engine {
            self.drain()?;
            self.queues.started().for_each(|sequence| sequence.fail(Error::Stopped));
            self.close_finished();
            self.save_all()?;
        }
        if outlives_engine {
            self.suspend_cache()?;
        }
        Ok(())
    }

    /// Moves the checkpoints off the devices, and leaves them to the model's next engine.
    fn suspend_cache(&mut self) -> Result<()> {
        self.queues.cache.lock().swap_out_all();
        self.run_transfers()?;
        let threads = self.queues.cache.lock().suspend();
        drop(threads);
        Ok(())
    }

    /// Waits until the folder, if there is one, has every checkpoint that it can take.
    fn save_all(&mut self) -> Result<()> {
        self.queues.cache.lock().retry_saving_now();
        loop {
            match self.save_next_batch()? {
                SaveStatus::Ready => {}
                SaveStatus::Writing(wait) => thread::sleep(wait),
                SaveStatus::Postponed(_) | SaveStatus::Done => return Ok(()),
            }
        }
    }

    /// Fills the pipeline with new steps, and then finishes the oldest one.
    fn step(&mut self) -> Result<()> {
        self.close_finished();
        self.save_next_batch()?;

        self.schedule_requests()?;
        self.publish_status();
        while self.pipeline.has_room()
            && let Some(step) = self.schedule_rows()
        {
            let transfers = self.queues.cache.lock().take_transfers();
            self.pipeline.push(transfers, step)?;
        }

        if !self.pipeline.is_empty() {
            let finished = self.pipeline.pop()?;
            self.postprocess(finished)?;
        } else if self.queues.waits_only_for_folder() {
            thread::sleep(READ_POLL_INTERVAL);
        }
        Ok(())
    }

    /// Gives the running requests the pages for their next step, preempts some if there are too few, and admits waiting
    /// requests to what is left.
    fn schedule_requests(&mut self) -> Result<()> {
        loop {
            let has_enough_room = self.queues.allocate_for_running() && self.queues.admit_overtaken();
            if has_enough_room {
                break;
            }
            if self.pipeline.is_empty() {
                let youngest = self.queues.running.len() - 1;
                self.catch_up_draft_head(youngest);
                self.queues.preempt_youngest();
            } else {
                // A request with rows in flight cannot be preempted, and those rows may finish it and free its pages.
                self.drain()?;
            }
        }
        self.queues.admit_waiting();
        Ok(())
    }

    /// Finishes every step in flight.
    fn drain(&mut self) -> Result<()> {
        while !self.pipeline.is_empty() {
            let finished = self.pipeline.pop()?;
            self.postprocess(finished)?;
        }
        Ok(())
    }

    /// Takes in new requests, and does the prefix cache's background work for as long as there is none. Returns false
    /// once the engine has been dropped.
    fn receive(&mut self, arrivals: &Receiver<Vec<Sequence>>) -> Result<bool> {
        let mut wait = IDLE_DELAY;
        while self.queues.is_empty() {
            match arrivals.recv_timeout(wait) {
                Ok(sequences) => {
                    lock(&self.history).wake_up();
                    self.queues.enqueue(sequences);
                }
                Err(RecvTimeoutError::Timeout) => wait = self.work_while_idle()?,
                Err(RecvTimeoutError::Disconnected) => return Ok(false),
            }
        }
        self.queues.cache.lock().set_engine_busy(true);
        loop {
            match arrivals.try_recv() {
                Ok(sequences) => self.queues.enqueue(sequences),
                Err(TryRecvError::Empty) => return Ok(true),
                Err(TryRecvError::Disconnected) => return Ok(false),
            }
        }
    }

    /// Does a small part of writing the prefix cache back to the folder and to RAM. Returns how long to wait for a
    /// request before the next part.
    fn work_while_idle(&mut self) -> Result<Duration> {
        self.queues.cache.lock().set_engine_busy(false);
        let wait = match self.save_next_batch()? {
            SaveStatus::Ready => Duration::ZERO,
            SaveStatus::Writing(wait) => wait,
            SaveStatus::Postponed(_) | SaveStatus::Done if self.queues.cache.lock().copy_next_to_ram() => {
                self.run_transfers()?;
                Duration::ZERO
            }
            SaveStatus::Postponed(wait) => wait,
            SaveStatus::Done => self.pipeline.check_slots().map(|()| Duration::MAX)?,
        };
        self.publish_status();
        Ok(wait)
    }

    /// Hands the next batch of the prefix cache to the thread that writes the folder, if that is ready for one.
    fn save_next_batch(&mut self) -> Result<SaveStatus> {
        let status = self.queues.cache.lock().poll_folder();
        if status == SaveStatus::Ready {
            // The blocks are copied from the devices, so no step may be writing to them.
            self.drain()?;
            let batch = self.queues.cache.lock().start_batch();
            if let Some(batch) = batch {
                if self.run_transfers()? {
                    self.queues.cache.lock().write_batch(batch);
                } else {
                    self.queues.cache.lock().abandon_batch(batch);
                }
            }
        }
        Ok(status)
    }

    /// Runs the prefix cache's transfers by themselves, in an empty pipeline. Returns whether they succeeded.
    fn run_transfers(&mut self) -> Result<bool> {
        let transfers = self.queues.cache.lock().take_transfers();
        self.pipeline.push(transfers, Step::default())?;
        let Some(failure) = self.pipeline.pop()?.failure else { return Ok(true) };
        tracing::warn!("cannot copy the prefix cache's blocks: {failure}");
        self.discard_state(&failure);
        self.close_finished();
        Ok(false)
    }

    /// Fails every started sequence, and drops what the prefix cache has on the devices or took from them. A failed
    /// step may have done only some of its copies, and any sequence or checkpoint may depend on those.
    fn discard_state(&mut self, failure: &DeviceError) {
        self.queues.started().for_each(|sequence| sequence.fail(failure.clone().into()));
        self.queues.cache.lock().forget_unsaved();
    }

    fn publish_status(&self) {
        self.status.publish(self.queues.status(), self.queues.arrivals);
    }

    /// Sends each finished request its last event, and frees its blocks.
    fn close_finished(&mut self) {
        for index in 0..self.queues.running.len() {
            if self.queues.running[index].sequence.poll_finished() {
                self.catch_up_draft_head(index);
            }
        }
        let finished = self.queues.remove_finished();
        if !finished.is_empty() {
            let running = self.queues.running.iter().map(|request| &request.sequence);
            lock(&self.history)
                .time_ending(Instant::now(), running.chain(&finished).filter_map(Sequence::phase));
            // A client that sees its request end must not find it in the status afterwards.
            self.publish_status();
            finished.into_iter().for_each(Sequence::close);
        }
    }

    /// Completes the draft head's KV cache for a running request that is about to stop.
    fn catch_up_draft_head(&mut self, index: usize) {
        if let Some(head) = &self.draft_head {
            head.catch_up(&mut self.queues.running[index]);
        }
    }

    /// Chooses the rows of the next step and prepares its inputs. Returns `None` if there is nothing to run.
    fn schedule_rows(&mut self) -> Option<Step> {
        let batch = self.batcher.next_batch(
            &mut self.queues.running,
            &self.draft_controller,
            self.pipeline.groups_in_flight(),
        );
        if batch.is_empty() {
            return None;
        }
        let inputs = match self.read_inputs(&batch) {
            Ok(inputs) => inputs,
            Err(error) => {
                for scheduled in batch.iter() {
                    self.queues.running[scheduled.request].sequence.fail(error.clone());
                }
                return None;
            }
        };
        let mut step = Step {
            input: inputs.embeddings,
            ngram: inputs.ngram,
            next_embeddings: inputs.next_embeddings,
            ..Step::default()
        };
        for scheduled in batch.iter() {
            self.add_run(&mut step, scheduled);
        }
        if !batch.prefill.is_empty() {
            let next_chunk = self.batcher.peek_chunk(&self.queues.running);
            self.inputs.read_ahead(self.excerpts(&next_chunk));
        }
        Some(step)
    }

    /// Appends one request's rows and drafts to the step. If the prefix cache is due a checkpoint of the tokens
    /// before them, that is made first.
    fn add_run(&mut self, step: &mut Step, scheduled: &ScheduledRows) {
        let Running { sequence, block_table, checkpoints } = &mut self.queues.running[scheduled.request];
        let start = scheduled.rows.start;
        if checkpoints.take_if_due(start) {
            self.queues.cache.lock().checkpoint(block_table, sequence.cache_salt, &sequence.cache_key(start));
        }
        let drafts = sequence.drafts.len();
        step.runs.push(Run {
            slot: block_table.slot,
            phase: scheduled.phase,
            start,
            rows: scheduled.rows.len() + drafts,
            drafts,
            pages: Arc::clone(&block_table.page_numbers),
        });
        sequence.issued = scheduled.rows.end + drafts;
        step.positions.extend((start..sequence.issued).map(|index| sequence.images.position(index)));

        // The rows whose logits are needed are always the run's last ones.
        let selections = sequence.logits_selections(&scheduled.rows);
        let first_row = step.rows() - selections.len();
        for (row, selection) in (first_row..).zip(selections) {
            step.logits_requests.push(LogitsRequest { row, selection });
        }
    }

    /// Looks up the rows' embeddings. Those of image placeholders are replaced by the vision encoder's.
    fn read_inputs(&mut self, batch: &Batch) -> Result<Inputs> {
        let mut inputs = self.inputs.read(&self.excerpts(&batch.decode), &self.excerpts(&batch.prefill))?;
        let mut embeddings = &mut inputs.embeddings[..];
        let mut next_embeddings = &mut inputs.next_embeddings[..];
        for ScheduledRows { request, phase, rows } in batch.iter() {
            let Sequence { images, drafts, .. } = &mut self.queues.running[*request].sequence;
            self.image_encoder.overlay(images, rows.start, rows.len() + drafts.len(), &mut embeddings)?;
            if *phase == Phase::Prefill && self.draft_head.is_some() {
                // The draft head reads each row together with the embedding of the next token.
                self.image_encoder.overlay(images, rows.start + 1, rows.len(), &mut next_embeddings)?;
            }
        }
        Ok(inputs)
    }

    /// For each run, the tokens whose embeddings and n-gram rows must be read.
    fn excerpts(&self, scheduled: &[ScheduledRows]) -> Vec<Excerpt> {
        let excerpt = |scheduled: &ScheduledRows| {
            let Sequence { tokens, drafts, .. } = &self.queues.running[scheduled.request].sequence;
            let excerpt = self.inputs.excerpt(tokens, scheduled.rows.clone(), drafts);
            if self.draft_head.is_some() && scheduled.phase == Phase::Prefill {
                // At the prompt's end the next token is not known yet, so the last one stands in for it.
                excerpt.followed_by(tokens[scheduled.rows.end.min(tokens.len() - 1)])
            } else {
                excerpt
            }
        };
        scheduled.iter().map(excerpt).collect()
    }

    /// Samples from a finished step's logits, verifies its drafts, makes the next ones, and closes the requests that
    /// have ended. Only a lost device is an error: any other failure ends just the requests that have started.
    fn postprocess(&mut self, finished: StepInFlight) -> Result<()> {
        let StepInFlight { step, logits_results, counters, failure, busy, work, .. } = finished;
        let is_decode = step.runs.iter().all(|run| run.phase == Phase::Decode);
        let phases = self.queues.running.iter().filter_map(|request| request.sequence.phase());
        let phase = if is_decode { Phase::Decode } else { Phase::Prefill };
        // The history and the requests share this moment, so that a monitor's rates are the replies'.
        let ended_at = Instant::now();
        let mut record = lock(&self.history).time_step(ended_at, phases, phase, work);
        if let Some(failure) = &failure {
            self.discard_state(failure);
        } else if is_decode {
            self.draft_controller.observe_step(step.runs.len(), step.rows(), busy);
        }

        let mut logits_results = logits_results.into_iter();
        let mut completed_runs = Vec::new();
        for (run_index, (run, rows)) in step.spans().enumerate() {
            let request = self.queues.running.iter().position(|request| request.block_table.slot == run.slot);
            let request = request.expect("a request keeps its slot while it has rows in flight");
            let sequence = &mut self.queues.running[request].sequence;
            let mut stats = Stats::default();
            for (stage, counters) in counters.iter().enumerate() {
                stats.add(stage, counters[run_index]);
            }
            let requested = step.logits_requests.iter().filter(|logits| rows.contains(&logits.row)).count();
            let draft_counters =
                sequence.complete(run, logits_results.by_ref().take(requested).collect(), ended_at);
            stats.add(self.pipeline.stages() - 1, draft_counters);
            sequence.stats += &stats;
            record.count(run, &stats, sequence.prefill_tokens());
            completed_runs.push((request, run));
        }
        if failure.is_none() {
            lock(&self.history).add(record);
        }
        if let Some(head) = &self.draft_head {
            head.after_step(&mut self.queues.running, &completed_runs, &mut self.draft_controller);
        }
        self.close_finished();
        match failure {
            Some(lost @ DeviceError::Lost(_)) => {
                tracing::error!("{lost}");
                Err(lost.into())
            }
            _ => Ok(()),
        }
    }
}

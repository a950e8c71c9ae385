//! Passes steps through the stages in order, with up to one step in flight per stage.
//!
//! Every stage but the last has a thread. The last runs on the scheduler's own, when it asks for the next
//! result, so a single stage costs no hand-over between threads.

use std::collections::VecDeque;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use varve_device::{Counters, Device, DeviceError, LogitsResult, Phase, Step};

use crate::monitor::StageWork;
use crate::reads::ReadCounter;
use crate::routing::RoutingLog;
use crate::snapshot::Transfer;
use crate::stage_runner::{SharedStage, StageRunner};
use crate::threads::{JoinOnDrop, lock};
use crate::{Error, Result};

/// A step with what the stages so far have made of it.
#[derive(Default)]
pub struct StepInFlight {
    pub step: Step,
    /// One per logits request, once the last stage has run.
    pub logits_results: Vec<LogitsResult>,
    /// `[stage][run]`.
    pub counters: Vec<Vec<Counters>>,
    /// Later stages leave a failed step alone.
    pub failure: Option<DeviceError>,
    /// The time that the stages have spent on its rows.
    pub busy: Duration,
    /// One for each stage, for the monitor.
    pub work: Vec<StageWork>,
    transfers: Vec<Transfer>,
    /// For each layer so far, the experts of each row.
    routing: Vec<Vec<u16>>,
}

impl StepInFlight {
    /// Runs the transfers and the rows on the stage with this `index`, unless an earlier stage has failed.
    fn through(mut self, index: usize, stage: &SharedStage) -> Self {
        if self.failure.is_none() {
            self.failure = self.run(index, &mut lock(stage)).err();
        }
        self
    }

    fn run(&mut self, index: usize, stage: &mut StageRunner) -> std::result::Result<(), DeviceError> {
        let copy = |device: &mut dyn Device| Transfer::run_all(&self.transfers, index, device);
        if self.step.runs.is_empty() {
            return stage.guarded(copy);
        }
        if !self.transfers.is_empty() {
            stage.timed(copy)?;
        }
        let started = Instant::now();
        let output = stage.run(&self.step)?;
        self.busy += started.elapsed();
        self.work.push(stage.take_work());
        self.step.input = output.residual;
        self.logits_results = output.logits_results;
        self.counters.push(output.counters);
        self.routing.extend(output.routing);
        Ok(())
    }
}

pub struct Pipeline {
    // Fields drop in order: closing the entry ends each thread in turn.
    entry: Sender<StepInFlight>,
    threads: Vec<JoinOnDrop>,
    before_last: Receiver<StepInFlight>,
    last: SharedStage,
    all: Vec<SharedStage>,
    /// For each step in flight, oldest first, whether it has decode rows.
    in_flight: VecDeque<bool>,
    log: Arc<Mutex<RoutingLog>>,
    reads: Arc<Mutex<ReadCounter>>,
}

impl Pipeline {
    pub fn new(
        stages: &[SharedStage],
        log: Arc<Mutex<RoutingLog>>,
        reads: Arc<Mutex<ReadCounter>>,
    ) -> Result<Self> {
        let (last, earlier) = stages.split_last().ok_or(Error::Stopped)?;
        let (entry, before_last) = mpsc::channel();
        let mut pipeline = Pipeline {
            entry,
            threads: Vec::new(),
            before_last,
            last: Arc::clone(last),
            all: stages.to_vec(),
            in_flight: VecDeque::new(),
            log,
            reads,
        };
        for (index, stage) in earlier.iter().enumerate() {
            let stage = Arc::clone(stage);
            let (output, next_input) = mpsc::channel();
            let input = std::mem::replace(&mut pipeline.before_last, next_input);
            pipeline.threads.push(JoinOnDrop::spawn("varve-stage", move || {
                for in_flight in input {
                    if output.send(in_flight.through(index, &stage)).is_err() {
                        return;
                    }
                }
            })?);
        }
        Ok(pipeline)
    }

    pub fn stages(&self) -> usize {
        self.all.len()
    }

    pub fn is_empty(&self) -> bool {
        self.in_flight.is_empty()
    }

    pub fn has_room(&self) -> bool {
        self.in_flight.len() < self.stages()
    }

    /// The number of steps in flight that have decode rows.
    pub fn groups_in_flight(&self) -> usize {
        self.in_flight.iter().filter(|&&has_decode_rows| has_decode_rows).count()
    }

    /// Checks that every slot of every stage's caches is accounted for. No step may be in flight. A stage that fails
    /// could give wrong answers, so it counts as lost.
    pub fn check_slots(&self) -> Result<()> {
        let check = |stage: &SharedStage| lock(stage).guarded(|device| device.check_slots());
        self.all.iter().try_for_each(check).map_err(|error| DeviceError::Lost(error.to_string()).into())
    }

    /// A step with no runs only carries its transfers.
    pub fn push(&mut self, transfers: Vec<Transfer>, step: Step) -> Result<()> {
        self.in_flight.push_back(step.runs.iter().any(|run| run.phase == Phase::Decode));
        let in_flight = StepInFlight { step, transfers, ..StepInFlight::default() };
        self.entry.send(in_flight).map_err(|_| Error::Stopped)
    }

    /// Waits until the oldest step in flight reaches the last stage, and runs that.
    pub fn pop(&mut self) -> Result<StepInFlight> {
        self.in_flight.pop_front();
        let in_flight =
            self.before_last.recv().map_err(|_| Error::Stopped)?.through(self.threads.len(), &self.last);
        lock(&self.log).record(&in_flight.step, &in_flight.routing);
        if in_flight.failure.is_none() {
            lock(&self.reads).record(&in_flight.step, &in_flight.routing, &in_flight.counters);
        }
        Ok(in_flight)
    }
}

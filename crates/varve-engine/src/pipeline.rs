//! Passes steps through the stages in order, with up to one step in flight per stage.
//!
//! Every stage but the last has a thread. The last runs on the scheduler's own, when it asks for the next
//! result, so a single stage costs no hand-over between threads.

use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use varve_device::{Counters, Device, DeviceError, Reading, Step};

use crate::engine::JoinOnDrop;
use crate::{Error, Result};

/// The engine's handle reaches a device too, for profiling.
pub type SharedDevice = Arc<Mutex<Box<dyn Device>>>;

pub fn lock(device: &SharedDevice) -> MutexGuard<'_, Box<dyn Device>> {
    // A panic in a device ends its stage's thread and with it the engine, so no later step sees the damage.
    device.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A step with what the stages so far have made of it.
pub struct Pass {
    pub step: Step,
    /// One per readout, once the last stage has run.
    pub readings: Vec<Reading>,
    /// `[stage][run]`.
    pub counters: Vec<Vec<Counters>>,
    /// Later stages leave a failed step alone.
    pub failure: Option<DeviceError>,
}

impl Pass {
    fn through(mut self, device: &SharedDevice) -> Self {
        if self.failure.is_none() {
            match lock(device).run(&self.step) {
                Ok(output) => {
                    self.step.input = output.residual;
                    self.readings = output.readings;
                    self.counters.push(output.counters);
                }
                Err(failure) => self.failure = Some(failure),
            }
        }
        self
    }
}

pub struct Pipeline {
    // Fields drop in order: closing the entry ends each thread in turn.
    entry: Sender<Pass>,
    threads: Vec<JoinOnDrop>,
    before_last: Receiver<Pass>,
    last: SharedDevice,
    in_flight: usize,
}

impl Pipeline {
    pub fn new(devices: &[SharedDevice]) -> Result<Self> {
        let (last, earlier) = devices.split_last().ok_or(Error::Stopped)?;
        let (entry, before_last) = mpsc::channel();
        let mut pipeline =
            Pipeline { entry, threads: Vec::new(), before_last, last: Arc::clone(last), in_flight: 0 };
        for device in earlier {
            let device = Arc::clone(device);
            let (output, next_input) = mpsc::channel();
            let input = std::mem::replace(&mut pipeline.before_last, next_input);
            pipeline.threads.push(JoinOnDrop::spawn("varve-stage", move || {
                while let Ok(pass) = input.recv()
                    && output.send(pass.through(&device)).is_ok()
                {}
            })?);
        }
        Ok(pipeline)
    }

    pub fn stages(&self) -> usize {
        self.threads.len() + 1
    }

    pub fn is_empty(&self) -> bool {
        self.in_flight == 0
    }

    pub fn has_room(&self) -> bool {
        self.in_flight < self.stages()
    }

    pub fn push(&mut self, step: Step) -> Result<()> {
        self.in_flight += 1;
        let pass = Pass { step, readings: Vec::new(), counters: Vec::new(), failure: None };
        self.entry.send(pass).map_err(|_| Error::Stopped)
    }

    /// Finishes the oldest step in flight.
    pub fn pop(&mut self) -> Result<Pass> {
        self.in_flight -= 1;
        Ok(self.before_last.recv().map_err(|_| Error::Stopped)?.through(&self.last))
    }
}

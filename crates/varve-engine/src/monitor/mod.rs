//! What a monitor can see of a running engine.
//!
//! Each stage has a meter, which records its steps as they end. So the recent past is there when somebody
//! starts to look, and an idle engine does nothing. Nobody who looks ever waits for a step.

mod gpus;
mod heat;
mod history;
mod meter;

use std::sync::{Arc, Mutex};
use std::time::Instant;

use varve_device::{Backend, Program, Residency};
use varve_plan::Plan;

use crate::threads::lock;
pub use gpus::GpuReading;
use gpus::GpuSensors;
use history::History;
pub use history::{Interval, Work};
use meter::Gauges;
pub use meter::Meter;

/// The engine's recent past and the present state of its memory.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Observation {
    /// The second that is running, counted from the engine's start.
    pub second: u64,
    /// The last seconds in which a step ended, oldest first.
    pub intervals: Vec<Interval>,
    /// One per stage.
    pub stages: Vec<StageReading>,
    /// The GPUs in use, each once.
    pub gpus: Vec<GpuReading>,
}

/// The experts of one stage.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct StageReading {
    /// `None` on the CPU, which reads the mapped file. While steps run, it is as of just after the last observation.
    pub residency: Option<Residency>,
    /// `[layer of the stage][expert]`: uses by decode rows, of which older ones count less.
    pub heat: Vec<Vec<f32>>,
}

pub(crate) struct Monitor {
    history: Arc<Mutex<History>>,
    stages: Vec<Arc<Mutex<Gauges>>>,
    gpus: Mutex<GpuSensors>,
}

impl Monitor {
    /// Also gives each stage's meter.
    pub fn new(gpu: Arc<dyn Backend>, program: &Program, plan: &Plan) -> (Self, Vec<Meter>) {
        let history = Arc::new(Mutex::new(History::new(Instant::now(), plan.stages.len())));
        let meter = |stage| Meter::new(program, plan, stage, Arc::clone(&history));
        let meters: Vec<_> = (0..plan.stages.len()).map(meter).collect();
        let stages = meters.iter().map(|meter| Arc::clone(&meter.gauges)).collect();
        (Monitor { history, stages, gpus: Mutex::new(GpuSensors::new(gpu, plan)) }, meters)
    }

    /// `refresh` is called with the number of each stage, and has it publish its residency unless it is busy.
    pub fn observe(&self, refresh: impl Fn(usize)) -> Observation {
        let mut stages = Vec::new();
        for (stage, gauges) in self.stages.iter().enumerate() {
            // A busy stage leaves its residency in the gauges once its step is over.
            lock(gauges).is_wanted = true;
            refresh(stage);
            let gauges = lock(gauges);
            stages
                .push(StageReading { residency: gauges.residency.clone(), heat: gauges.heat.layers.clone() });
        }
        let gpus = lock(&self.gpus).read();
        let history = lock(&self.history);
        let intervals = history.intervals.iter().cloned().collect();
        Observation { second: history.second_of(Instant::now()), intervals, stages, gpus }
    }
}

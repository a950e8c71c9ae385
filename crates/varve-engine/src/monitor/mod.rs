//! What a monitor can see of a running engine.
//!
//! The scheduler records each step as it ends, and each stage has a meter for its experts. So the recent past is there when somebody
//! starts to look, and an idle engine does nothing. Nobody who looks ever waits for a step.

mod gpus;
mod heat;
mod history;
mod meter;

use std::sync::{Arc, Mutex};

use varve_device::{Backend, Program, Residency};
use varve_plan::{Plan, StagePlan};

use crate::threads::lock;
pub use gpus::GpuReading;
use gpus::GpuSensors;
pub use history::{History, Interval, KEPT_INTERVALS, StageWork, Work};
use meter::Gauges;
pub use meter::Meter;

/// The engine's recent past and the present state of its memory.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Observation {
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
    stages: Vec<Arc<Mutex<Gauges>>>,
    gpus: Mutex<GpuSensors>,
}

impl Monitor {
    /// Also gives each stage's meter.
    pub fn new(gpu: Arc<dyn Backend>, program: &Program, plan: &Plan) -> (Self, Vec<Meter>) {
        let meter = |stage: &StagePlan| Meter::new(&program.layers[stage.spec.layers.clone()]);
        let meters: Vec<_> = plan.stages.iter().map(meter).collect();
        let stages = meters.iter().map(|meter| Arc::clone(&meter.gauges)).collect();
        (Monitor { stages, gpus: Mutex::new(GpuSensors::new(gpu, plan)) }, meters)
    }

    /// `refresh` is called with the number of each stage, and has it publish its residency unless it is busy.
    pub fn observe(&self, intervals: Vec<Interval>, refresh: impl Fn(usize)) -> Observation {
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
        Observation { intervals, stages, gpus }
    }
}

//! Publishes the state of a stage's experts.

use std::sync::{Arc, Mutex};

use varve_device::{Layer, Residency, Step, StepOutput};

use super::heat::Heat;
use crate::threads::lock;

/// What can be read of a stage while its device is busy.
pub struct Gauges {
    pub heat: Heat,
    pub residency: Option<Residency>,
    /// Asks for a fresh residency after the step under way.
    pub is_wanted: bool,
}

pub struct Meter {
    pub(super) gauges: Arc<Mutex<Gauges>>,
}

impl Meter {
    pub(super) fn new(layers: &[Layer]) -> Self {
        let gauges = Gauges { heat: Heat::new(layers), residency: None, is_wanted: false };
        Meter { gauges: Arc::new(Mutex::new(gauges)) }
    }

    pub fn record_step(&self, step: &Step, output: &StepOutput) {
        lock(&self.gauges).heat.record(step, &output.routing);
    }

    pub fn wants_residency(&self) -> bool {
        lock(&self.gauges).is_wanted
    }

    pub fn show(&self, residency: Option<Residency>) {
        let mut gauges = lock(&self.gauges);
        gauges.residency = residency;
        gauges.is_wanted = false;
    }
}

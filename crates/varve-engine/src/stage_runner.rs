//! The engine's one way to a device: it turns panics and failed reads into errors, and records the time of each call.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use varve_device::{Device, DeviceError, DraftVocabulary, Image, KernelTime, LogitsResult, Step, StepOutput};
use varve_os::MappedFile;

use crate::guard::{catch_panic, with_mapped_files};
use crate::monitor::{Meter, StageWork};

type Result<T> = std::result::Result<T, DeviceError>;

/// The engine's handle reaches a stage too, for profiles and observations.
pub type SharedStage = Arc<Mutex<StageRunner>>;

pub struct StageRunner {
    device: Box<dyn Device>,
    /// The model's files. A call during which one of them changes or cannot be read fails.
    files: Vec<Arc<MappedFile>>,
    meter: Meter,
    /// The time in the device since [`Self::take_work`].
    busy: Duration,
}

impl StageRunner {
    pub fn shared(device: Box<dyn Device>, files: Vec<Arc<MappedFile>>, meter: Meter) -> SharedStage {
        let mut stage = StageRunner { device, files, meter, busy: Duration::ZERO };
        // Filling the cache at start is no step's traffic.
        stage.take_work();
        stage.publish_residency();
        Arc::new(Mutex::new(stage))
    }

    /// Runs `work` on the device. After a panic or a failed read the device can go on, but its sequences' state is
    /// undefined.
    pub fn guarded<T>(&mut self, work: impl FnOnce(&mut dyn Device) -> Result<T>) -> Result<T> {
        with_mapped_files(&self.files, || catch_panic(|| work(&mut *self.device)))?
            .map_err(|panic| DeviceError::Failed(format!("a stage failed: {panic}")))?
    }

    /// As [`guarded`](Self::guarded), for work that a request waits for.
    pub fn timed<T>(&mut self, work: impl FnOnce(&mut dyn Device) -> Result<T>) -> Result<T> {
        let start = Instant::now();
        let result = self.guarded(work);
        self.busy += start.elapsed();
        result
    }

    pub fn run(&mut self, step: &Step) -> Result<StepOutput> {
        let output = self.timed(|device| device.run(step))?;
        self.meter.record_step(step, &output);
        if self.meter.wants_residency() {
            self.publish_residency();
        }
        Ok(output)
    }

    pub fn draft(&mut self, step: &Step, vocabulary: DraftVocabulary) -> Result<Vec<LogitsResult>> {
        self.timed(|device| device.draft(step, vocabulary))
    }

    pub fn encode(&mut self, image: &Image) -> Result<Vec<f32>> {
        self.timed(|device| device.encode(image))
    }

    /// What the stage has done for requests since the last call.
    pub fn take_work(&mut self) -> StageWork {
        StageWork { busy: std::mem::take(&mut self.busy), tiers: self.device.take_tier_activity() }
    }

    pub fn publish_residency(&mut self) {
        self.meter.show(self.device.residency());
    }

    pub fn set_profiling(&mut self, enabled: bool) {
        self.device.set_profiling(enabled);
    }

    pub fn take_profile(&mut self) -> Vec<KernelTime> {
        self.device.take_profile()
    }
}

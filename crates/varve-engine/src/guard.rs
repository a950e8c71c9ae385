//! Makes a panic in a device, or a model file that vanishes under it, a failure of that one call.
//!
//! The device is then as after a failed read: only the running sequences' state is in doubt.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use varve_device::{
    Device, DeviceError, DraftVocabulary, KernelTime, Picture, Reading, Residency, Step, StepOutput, Stored,
};
use varve_os::MappedFile;

type Result<T> = std::result::Result<T, DeviceError>;

/// The result of `work`, or the message of its panic.
pub fn catch_panic<T>(work: impl FnOnce() -> T) -> std::result::Result<T, String> {
    let message = |panic: Box<dyn Any + Send>| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
        format!("{}; this is a bug in varve", text.unwrap_or("a panic"))
    };
    catch_unwind(AssertUnwindSafe(work)).map_err(message)
}

/// The result of `work`, which reads `files` through their mappings.
pub fn reading<T>(files: &[Arc<MappedFile>], work: impl FnOnce() -> T) -> Result<T> {
    MappedFile::checked(files, work)
        .map_err(|error| DeviceError::Failed(format!("cannot read the model: {error}")))
}

pub struct Guarded {
    pub device: Box<dyn Device>,
    /// Those that the device reads through their mappings.
    pub files: Vec<Arc<MappedFile>>,
}

impl Guarded {
    fn call<T>(&mut self, work: impl FnOnce(&mut dyn Device) -> Result<T>) -> Result<T> {
        reading(&self.files, || catch_panic(|| work(&mut *self.device)))?
            .map_err(|panic| DeviceError::Failed(format!("a stage failed: {panic}")))?
    }
}

impl Device for Guarded {
    fn run(&mut self, step: &Step) -> Result<StepOutput> {
        self.call(|device| device.run(step))
    }

    fn draft(&mut self, step: &Step, vocabulary: DraftVocabulary) -> Result<Vec<Reading>> {
        self.call(|device| device.draft(step, vocabulary))
    }

    fn encode(&mut self, picture: &Picture) -> Result<Vec<f32>> {
        self.call(|device| device.encode(picture))
    }

    fn stored_bytes(&mut self, stored: Stored) -> usize {
        self.device.stored_bytes(stored)
    }

    fn save(&mut self, copies: &mut [(Stored, &mut [u8])]) -> Result<()> {
        self.call(|device| device.save(copies))
    }

    fn restore(&mut self, copies: &[(Stored, &[u8])]) -> Result<()> {
        self.call(|device| device.restore(copies))
    }

    fn residency(&mut self) -> Option<Residency> {
        self.device.residency()
    }

    fn set_profiling(&mut self, enabled: bool) {
        self.device.set_profiling(enabled);
    }

    fn take_profile(&mut self) -> Vec<KernelTime> {
        self.device.take_profile()
    }
}

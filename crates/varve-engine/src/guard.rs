//! Makes a panic, or a model file that vanishes under a reader, a failure of that one call.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use varve_device::DeviceError;
use varve_os::MappedFile;

/// The result of `work`, or the message of its panic.
pub fn catch_panic<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    let message = |panic: Box<dyn Any + Send>| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
        format!("{}; this is a bug in varve", text.unwrap_or("a panic"))
    };
    catch_unwind(AssertUnwindSafe(work)).map_err(message)
}

/// The result of `work`, which reads `files` through their mappings.
pub fn reading<T>(files: &[Arc<MappedFile>], work: impl FnOnce() -> T) -> Result<T, DeviceError> {
    MappedFile::checked(files, work)
        .map_err(|error| DeviceError::Failed(format!("cannot read the model: {error}")))
}

//! Turns a panic, or a model file that vanishes while it is mapped, into an error of that one call.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};

use varve_device::DeviceError;
use varve_os::MappedFile;

use crate::threads::lock;

/// The result of `work`, or the message of its panic.
pub fn catch_panic<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    let message = |panic: Box<dyn Any + Send>| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
        format!("{}; this is a bug in varve", text.unwrap_or("a panic"))
    };
    catch_unwind(AssertUnwindSafe(work)).map_err(message)
}

/// The result of `work`, which reads `files` through their mappings.
pub fn with_mapped_files<T>(files: &[Arc<MappedFile>], work: impl FnOnce() -> T) -> Result<T, DeviceError> {
    MappedFile::checked(files, work)
        .map_err(|error| DeviceError::Failed(format!("cannot read the model: {error}")))
}

type Listener = Box<dyn FnOnce() + Send>;

/// Calls each listener once, whether it came before the signal was raised or after.
pub struct CrashSignal {
    /// `None` once it has been raised.
    listeners: Mutex<Option<Vec<Listener>>>,
}

impl CrashSignal {
    pub fn new() -> Self {
        CrashSignal { listeners: Mutex::new(Some(Vec::new())) }
    }

    pub fn listen(&self, listener: Listener) {
        if let Some(listeners) = lock(&self.listeners).as_mut() {
            return listeners.push(listener);
        }
        listener();
    }

    pub fn raise(&self) {
        let listeners = lock(&self.listeners).take();
        listeners.into_iter().flatten().for_each(|listener| listener());
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn a_crash_reaches_early_and_late_listeners() {
        let alarm = CrashSignal::new();
        let (early, heard) = mpsc::channel();
        let late = early.clone();
        alarm.listen(Box::new(move || early.send("early").unwrap()));
        assert!(heard.try_recv().is_err());
        alarm.raise();
        alarm.listen(Box::new(move || late.send("late").unwrap()));
        assert_eq!(heard.try_iter().collect::<Vec<_>>(), ["early", "late"]);
    }
}

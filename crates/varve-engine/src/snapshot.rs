//! Copies in RAM of what the stages keep, and the orders that make and use them.

use std::sync::{Arc, OnceLock};

use varve_device::{Device, DeviceError, Stored};

/// A state or a page, with a part for each stage. Orders run in turn on every stage, so a snapshot may be
/// restored as soon as its saving has been ordered.
pub struct Snapshot(Vec<OnceLock<Vec<u8>>>);

impl Snapshot {
    pub fn empty(stages: usize) -> Arc<Self> {
        Arc::new(Snapshot(vec![OnceLock::new(); stages]))
    }

    pub fn of(parts: Vec<Vec<u8>>) -> Arc<Self> {
        Arc::new(Snapshot(parts.into_iter().map(OnceLock::from).collect()))
    }

    /// `None` until every stage has saved its part.
    pub fn parts(&self) -> Option<Vec<&[u8]>> {
        self.0.iter().map(|part| part.get().map(Vec::as_slice)).collect()
    }
}

/// Done by each stage before its part of a step.
pub enum Transfer {
    Save(Stored, Arc<Snapshot>),
    Restore(Stored, Arc<Snapshot>),
}

impl Transfer {
    pub fn run(&self, stage: usize, device: &mut dyn Device) -> Result<(), DeviceError> {
        match self {
            // The cache has let go of it in the meantime.
            Transfer::Save(_, snapshot) if Arc::strong_count(snapshot) == 1 => Ok(()),
            Transfer::Save(stored, snapshot) => {
                let mut part = vec![0; device.stored_bytes(*stored)];
                device.save(*stored, &mut part)?;
                snapshot.0[stage].get_or_init(|| part);
                Ok(())
            }
            Transfer::Restore(stored, snapshot) => match snapshot.0[stage].get() {
                Some(part) => device.restore(*stored, part),
                None => {
                    Err(DeviceError::Failed("a conversation's state was lost in a failed step".to_owned()))
                }
            },
        }
    }
}

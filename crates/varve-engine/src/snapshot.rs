//! Copies in RAM of what the stages keep, and the orders that make and use them.

use std::collections::HashSet;
use std::mem::discriminant;
use std::sync::{Arc, OnceLock};

use varve_device::{Device, DeviceError, LayerLayout, Stored};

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
    /// Hands the device neighbours of one direction together, so that it can copy them side by side.
    pub fn run_all(
        mut transfers: &[Transfer],
        stage: usize,
        device: &mut dyn Device,
    ) -> Result<(), DeviceError> {
        while let Some(first) = transfers.first() {
            let mut places = HashSet::new();
            let joins = |other: &&Transfer| {
                let (stored, _) = other.parts();
                discriminant(*other) == discriminant(first)
                    && places.insert((discriminant(&stored), stored.number()))
            };
            let batch;
            (batch, transfers) = transfers.split_at(transfers.iter().take_while(joins).count());
            let batch = batch.iter().map(Transfer::parts);
            match first {
                Transfer::Save(..) => save(batch, stage, device)?,
                Transfer::Restore(..) => restore(batch, stage, device)?,
            }
        }
        Ok(())
    }

    fn parts(&self) -> Order<'_> {
        let (Transfer::Save(stored, snapshot) | Transfer::Restore(stored, snapshot)) = self;
        (*stored, snapshot)
    }
}

type Order<'a> = (Stored, &'a Arc<Snapshot>);

fn save<'a>(
    batch: impl Iterator<Item = Order<'a>>,
    stage: usize,
    device: &mut dyn Device,
) -> Result<(), DeviceError> {
    // The cache may have let go of some in the meantime.
    let wanted: Vec<_> = batch.filter(|(_, snapshot)| Arc::strong_count(snapshot) > 1).collect();
    let mut parts: Vec<_> = wanted
        .iter()
        .map(|&(stored, _)| vec![0; LayerLayout::copy_bytes(device.saved_layout(), stored)])
        .collect();
    let copies = wanted.iter().zip(&mut parts).map(|(&(stored, _), part)| (stored, &mut part[..]));
    device.save(&mut copies.collect::<Vec<_>>())?;
    for ((_, snapshot), part) in wanted.into_iter().zip(parts) {
        snapshot.0[stage].get_or_init(|| part);
    }
    Ok(())
}

fn restore<'a>(
    batch: impl Iterator<Item = Order<'a>>,
    stage: usize,
    device: &mut dyn Device,
) -> Result<(), DeviceError> {
    let copies = batch.map(|(stored, snapshot)| Some((stored, &snapshot.0[stage].get()?[..])));
    let lost = || DeviceError::Failed("a conversation's state was lost in a failed step".to_owned());
    device.restore(&copies.collect::<Option<Vec<_>>>().ok_or_else(lost)?)
}

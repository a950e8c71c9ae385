//! Where on the GPU a sequence's state and a KV page lie.

use std::collections::BTreeMap;

use varve_device::Stored;

use crate::args::Address;
use crate::copier::Parts;
use crate::memory::{Keeping, Resident};

/// The pieces of memory that hold `stored`, in the order of its copy: a section for each layer of a state, and one
/// for a whole page. A page's streamed layers lie one after the other from `on_host` on.
pub fn sections(resident: &Resident, stored: Stored, mut on_host: Address) -> Vec<Parts> {
    let mut layers = BTreeMap::<usize, Parts>::new();
    for &(layer, offset, keeping) in &resident.states {
        let parts = layers.entry(layer).or_default();
        let item = |index: usize, bytes: usize| (resident.base + offset + (index * bytes) as u64, bytes);
        match (stored, keeping) {
            (Stored::Page(page), Keeping::Pages(bytes)) => parts.push(item(page as usize, bytes)),
            (Stored::Page(_), Keeping::Streamed { bytes, .. }) => {
                parts.push((on_host, bytes));
                on_host += bytes as u64;
            }
            (Stored::State { slot, .. }, Keeping::Slots(bytes)) => parts.push(item(slot, bytes)),
            (Stored::State { slot, tokens }, Keeping::Rings { row_bytes, length, reach }) => {
                let row = |back| slot * length + (tokens + length - back) % length;
                parts.extend((1..=reach).map(|back| item(row(back), row_bytes)));
            }
            _ => {}
        }
    }
    match stored {
        Stored::State { .. } => layers.into_values().collect(),
        Stored::Page(_) => vec![layers.into_values().flatten().collect()],
    }
}

pub fn length(parts: &Parts) -> usize {
    parts.iter().map(|(_, bytes)| bytes).sum()
}

/// The length of a copy that has `header_bytes` before each section.
pub fn stored_bytes(resident: &Resident, stored: Stored, header_bytes: usize) -> usize {
    sections(resident, stored, 0).iter().map(|parts| header_bytes + length(parts)).sum()
}

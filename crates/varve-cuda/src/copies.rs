//! Where on the card a sequence's state and a KV page lie.

use varve_device::Stored;

use crate::args::Address;
use crate::copier::Parts;
use crate::memory::{Keeping, Resident};

/// The address and length of each piece of memory that holds `stored`, in the order of its copy. A page's streamed
/// layers lie one after the other from `on_host` on.
pub fn parts(resident: &Resident, stored: Stored, mut on_host: Address) -> Parts {
    let mut parts = Vec::new();
    for &(offset, keeping) in &resident.states {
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
    parts
}

/// The length of a copy.
pub fn stored_bytes(resident: &Resident, stored: Stored) -> usize {
    parts(resident, stored, 0).iter().map(|(_, bytes)| bytes).sum()
}

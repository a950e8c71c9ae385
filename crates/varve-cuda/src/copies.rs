//! Copies of a sequence's state and of KV pages, between the card and ordinary memory.

use std::sync::Arc;

use varve_device::Stored;

use crate::Result;
use crate::args::Address;
use crate::driver::{Context, Stream};
use crate::memory::{Keeping, Mapped, Resident};

/// Few enough to stay in the CPU's cache between the link's copy and its own.
const BOUNCE_BYTES: usize = 4 << 20;

/// The address and length of each piece of VRAM that holds `stored`, in the order of its copy.
fn parts(resident: &Resident, stored: Stored) -> Vec<(Address, usize)> {
    let mut parts = Vec::new();
    for &(offset, keeping) in &resident.states {
        let item = |index: usize, bytes: usize| (resident.base + offset + (index * bytes) as u64, bytes);
        match (stored, keeping) {
            (Stored::Page(page), Keeping::Pages(bytes)) => parts.push(item(page as usize, bytes)),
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
    parts(resident, stored).iter().map(|(_, bytes)| bytes).sum()
}

/// Gathers the many small parts in pinned memory, so that they share one wait.
pub struct Copier(Mapped);

impl Copier {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        Mapped::new(context, BOUNCE_BYTES).map(Copier)
    }

    pub fn save(
        &mut self,
        stream: &Stream,
        resident: &Resident,
        stored: Stored,
        copy: &mut [u8],
    ) -> Result<()> {
        let parts = parts(resident, stored);
        for (index, piece) in copy.chunks_mut(BOUNCE_BYTES).enumerate() {
            self.each_overlap(&parts, index, |card, bounce, bytes| Ok(stream.copy(bounce, card, bytes)?))?;
            stream.synchronize()?;
            piece.copy_from_slice(self.0.slice(0, piece.len()));
        }
        Ok(())
    }

    pub fn restore(
        &mut self,
        stream: &Stream,
        resident: &Resident,
        stored: Stored,
        copy: &[u8],
    ) -> Result<()> {
        let parts = parts(resident, stored);
        for (index, piece) in copy.chunks(BOUNCE_BYTES).enumerate() {
            self.0.write(0, piece);
            self.each_overlap(&parts, index, |card, bounce, bytes| Ok(stream.copy(card, bounce, bytes)?))?;
            stream.synchronize()?;
        }
        Ok(())
    }

    /// Gives the two addresses and the length of what each part has in piece `index` of the copy.
    fn each_overlap(
        &self,
        parts: &[(Address, usize)],
        index: usize,
        mut transfer: impl FnMut(Address, Address, usize) -> Result<()>,
    ) -> Result<()> {
        let (first, mut at) = (index * BOUNCE_BYTES, 0);
        for &(address, bytes) in parts {
            let (start, end) = (at.max(first), (at + bytes).min(first + BOUNCE_BYTES));
            if start < end {
                transfer(address + (start - at) as u64, self.0.address(start - first), end - start)?;
            }
            at += bytes;
        }
        Ok(())
    }
}

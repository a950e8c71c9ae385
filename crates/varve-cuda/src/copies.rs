//! Copies of a sequence's state and of KV pages, between the card and ordinary memory.

use std::sync::Arc;

use varve_device::Stored;

use crate::Result;
use crate::args::Address;
use crate::driver::{Context, Stream};
use crate::memory::{Keeping, Mapped, Resident};

/// Few enough to stay in the CPU's cache between the link's copy and its own.
const BOUNCE_BYTES: usize = 4 << 20;

/// The address and length of each piece of memory that holds `stored`, in the order of its copy. A page's streamed
/// layers lie one after the other from `on_host` on.
pub fn parts(resident: &Resident, stored: Stored, mut on_host: Address) -> Vec<(Address, usize)> {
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

/// Gathers the many small parts in pinned memory, so that they share one wait.
pub struct Copier(Mapped);

impl Copier {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        Mapped::new(context, BOUNCE_BYTES).map(Copier)
    }

    pub fn save(&mut self, stream: &Stream, parts: &[(Address, usize)], copy: &mut [u8]) -> Result<()> {
        for (index, piece) in copy.chunks_mut(BOUNCE_BYTES).enumerate() {
            for (card, at, bytes) in overlaps(parts, index) {
                stream.copy(self.0.address(at), card, bytes)?;
            }
            stream.synchronize()?;
            piece.copy_from_slice(self.0.slice(0, piece.len()));
        }
        Ok(())
    }

    pub fn restore(&mut self, stream: &Stream, parts: &[(Address, usize)], copy: &[u8]) -> Result<()> {
        for (index, piece) in copy.chunks(BOUNCE_BYTES).enumerate() {
            self.0.write(0, piece);
            for (card, at, bytes) in overlaps(parts, index) {
                stream.copy(card, self.0.address(at), bytes)?;
            }
            stream.synchronize()?;
        }
        Ok(())
    }
}

/// What the parts have in piece `index` of the copy: the address, the offset in the piece, and the length.
fn overlaps(parts: &[(Address, usize)], index: usize) -> impl Iterator<Item = (Address, usize, usize)> {
    let (first, mut next) = (index * BOUNCE_BYTES, 0);
    parts.iter().filter_map(move |&(address, bytes)| {
        let at = next;
        next += bytes;
        let (start, end) = (at.max(first), next.min(first + BOUNCE_BYTES));
        (start < end).then(|| (address + (start - at) as u64, start - first, end - start))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_part_may_span_several_pieces() {
        let parts = [(100, 8), (1 << 30, 2 * BOUNCE_BYTES), (500, 4)];
        let piece = |index| overlaps(&parts, index).collect::<Vec<_>>();
        let within = |offset: usize| (1 << 30) + offset as Address;
        assert_eq!(piece(0), [(100, 0, 8), (within(0), 8, BOUNCE_BYTES - 8)]);
        assert_eq!(piece(1), [(within(BOUNCE_BYTES - 8), 0, BOUNCE_BYTES)]);
        assert_eq!(piece(2), [(within(2 * BOUNCE_BYTES - 8), 0, 8), (500, 8, 4)]);
    }
}

//! Which sequence has which slot and KV pages.
//!
//! A sequence gets all the pages that it can ever need when it is admitted, so none has to stop halfway. When it
//! ends, its slot keeps its state until another sequence needs the room.

use std::sync::Arc;

use varve_device::PAGE_TOKENS;

use crate::pages::PagePool;
use crate::sequence::{History, Sequence};

/// A sequence that is running.
pub struct Seat {
    pub slot: usize,
    pub pages: Arc<[u32]>,
    pub sequence: Sequence,
}

/// The state that a finished sequence left in its slot.
struct Kept {
    slot: usize,
    pages: Arc<[u32]>,
    history: History,
}

/// The slots that no sequence is running in, and the pages.
pub struct Slots {
    empty: Vec<usize>,
    /// Longest unused first.
    kept: Vec<Kept>,
    pages: PagePool,
}

impl Slots {
    pub fn new(sequences: usize, pages: usize) -> Self {
        Slots { empty: (0..sequences).rev().collect(), kept: Vec::new(), pages: PagePool::new(pages) }
    }

    /// Whether there is a slot and enough pages, counting those that finished sequences keep.
    pub fn has_room_for(&self, sequence: &Sequence) -> bool {
        let kept_pages: usize = self.kept.iter().map(|kept| kept.pages.len()).sum();
        self.empty.len() + self.kept.len() > 0
            && self.pages.free_pages() + kept_pages >= sequence.capacity.div_ceil(PAGE_TOKENS)
    }

    /// Starts a sequence that there [is room for](Self::has_room_for), on the longest state that it continues.
    pub fn admit(&mut self, mut sequence: Sequence) -> Seat {
        let usable = (0..self.kept.len()).filter(|&index| sequence.can_continue(&self.kept[index].history));
        let earlier =
            usable.max_by_key(|&index| self.kept[index].history.read).map(|index| self.kept.remove(index));
        let slot = loop {
            match earlier.as_ref().map(|kept| kept.slot).or_else(|| self.empty.pop()) {
                Some(slot) => break slot,
                None => self.evict(),
            }
        };
        let shared = earlier.as_ref().map_or(&[][..], |kept| &kept.pages);
        let pages = loop {
            match self.pages.table(shared, sequence.capacity.div_ceil(PAGE_TOKENS)) {
                Some(pages) => break pages,
                None => self.evict(),
            }
        };
        self.pages.release(shared);
        sequence.start(earlier.as_ref().map(|kept| &kept.history));
        Seat { slot, pages, sequence }
    }

    /// Ends a sequence, keeping its state and the pages that it filled.
    pub fn vacate(&mut self, Seat { slot, pages, sequence }: Seat) {
        let kept = sequence.close().and_then(|history| {
            let pages = self.pages.table(&pages, history.read.div_ceil(PAGE_TOKENS))?;
            Some(Kept { slot, pages, history })
        });
        self.pages.release(&pages);
        match kept {
            Some(kept) => self.kept.push(kept),
            None => self.empty.push(slot),
        }
    }

    fn evict(&mut self) {
        let oldest = self.kept.remove(0);
        self.pages.release(&oldest.pages);
        self.empty.push(oldest.slot);
    }
}

//! The RAM tier: the experts that the host keeps in memory, for a GPU to copy or the CPU to compute.

use std::io;

use varve_device::{ExpertLayout, ExpertSetId, Moe};

use crate::pages::HugePages;

/// Those experts of one set that are in RAM.
struct StoredSet {
    /// The experts back to back, in rising order, each in its [`ExpertLayout`].
    pages: HugePages,
    expert_bytes: usize,
    /// For each expert of the set, its slot in `pages`.
    slots: Vec<Option<usize>>,
}

#[derive(Default)]
pub struct ExpertStore {
    /// By the number of each [`ExpertSetId`].
    sets: Vec<Option<StoredSet>>,
}

impl ExpertStore {
    /// Allocates room for some experts of a set, which `fill` writes back to back.
    pub fn insert(
        &mut self,
        moe: &Moe,
        experts: &[usize],
        fill: impl FnOnce(&mut [u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let expert_bytes = ExpertLayout::of(moe).bytes;
        let bytes = experts.len() * expert_bytes;
        let mut pages = HugePages::new(bytes)?;
        fill(&mut pages[..bytes])?;
        let mut slots = vec![None; moe.experts()];
        for (slot, &expert) in experts.iter().enumerate() {
            slots[expert] = Some(slot);
        }
        if self.sets.len() <= moe.set.0 {
            self.sets.resize_with(moe.set.0 + 1, || None);
        }
        self.sets[moe.set.0] = Some(StoredSet { pages, expert_bytes, slots });
        Ok(())
    }

    pub fn get(&self, set: ExpertSetId, expert: usize) -> Option<&[u8]> {
        let stored = self.sets.get(set.0)?.as_ref()?;
        let slot = stored.slots[expert]?;
        Some(&stored.pages[slot * stored.expert_bytes..][..stored.expert_bytes])
    }

    /// All its memory, in page-aligned regions.
    pub fn regions(&self) -> Vec<&[u8]> {
        self.sets.iter().flatten().map(|stored| &*stored.pages).collect()
    }
}

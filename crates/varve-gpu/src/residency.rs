//! Reads the GPU's slot table, for those who watch the cache.

use bytemuck::cast_slice_mut;
use varve_device::{MissCosts, Residency, Tier};

use crate::Result;
use crate::cache::NOWHERE;
use crate::gpu::Gpu;

/// The twin of `FILLING` in `expert_cache.cuh`: a background copy is under way.
const FILLING: u32 = NOWHERE - 1;

impl Gpu {
    /// Only between steps. It copies a word per expert, and changes nothing.
    pub fn residency(&self) -> Result<Residency> {
        let (experts, layers) = (&self.cache.experts, &self.stage.spec.layers);
        let mut slots = vec![NOWHERE; experts.len()];
        self.queue.stream.download(self.stage.tables.cache.slot_of, cast_slice_mut(&mut slots))?;
        let mut tiers = vec![Vec::new(); layers.len()];
        for (expert, slot) in experts.iter().zip(slots).filter(|(expert, _)| layers.contains(&expert.layer)) {
            tiers[expert.layer - layers.start].push(match slot {
                NOWHERE | FILLING if expert.is_in_ram => Tier::Ram,
                NOWHERE | FILLING => Tier::File,
                _ => Tier::Vram,
            });
        }
        let (rates, is_measured) =
            (self.sharing.rates, experts.iter().any(|expert| expert.host_address != 0));
        Ok(Residency { tiers, costs: is_measured.then_some(MissCosts { pcie: rates.pcie, cpu: rates.cpu }) })
    }
}

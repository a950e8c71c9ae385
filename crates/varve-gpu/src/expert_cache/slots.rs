//! Lays the cache's slots out in its arena.
//!
//! Slots lie in the order of [`slot_order`], which takes turns among the layers. So when prefill borrows the arena's
//! end, every layer loses the same number of its coldest experts.

use std::collections::HashMap;

use varve_device::{ExpertCacheSpec, ExpertHost, ExpertLayout, ExpertSetId, slot_order};

use crate::kernels::Address;
use crate::kernels::expert_cache::SlotPool;
use crate::lower::{SetEntry, StageLayout};

#[derive(Clone, Copy, Debug)]
pub struct Slot {
    pub address: Address,
    /// The number of the expert that it starts with.
    pub first_owner: u32,
    /// The size of the experts that may replace it. It is 0 for a fixed slot, which none may.
    pool_bytes: usize,
}

pub struct SlotLayout {
    /// By their number. Those of one size are numbered consecutively, and form a pool.
    pub slots: Vec<Slot>,
    pub sets: HashMap<ExpertSetId, SetEntry>,
}

impl SlotLayout {
    /// Each slot starts with the hottest expert that has none yet.
    pub fn new(stage: &StageLayout, host: &dyn ExpertHost, spec: ExpertCacheSpec, arena: Address) -> Self {
        let program = &stage.program;
        let expert_bytes = |set| ExpertLayout::of(program.expert_set(set)).bytes;
        let mut sets = HashMap::new();
        let mut hottest_first = HashMap::new();
        let mut first_expert = 0;
        for set in program.expert_sets(&stage.spec.layers) {
            sets.insert(set, SetEntry { first_expert, pool: SlotPool::default() });
            hottest_first.insert(set, host.hottest_first(set));
            first_expert += program.expert_set(set).experts();
        }

        let mut slots = Vec::new();
        let mut address = arena;
        for (set, rank) in slot_order(program, &stage.spec.layers).into_iter().take(spec.slots) {
            let first_owner = (sets[&set].first_expert + hottest_first[&set][rank]) as u32;
            let is_fixed = slots.len() < spec.fixed_slots;
            slots.push(Slot {
                address,
                first_owner,
                pool_bytes: if is_fixed { 0 } else { expert_bytes(set) },
            });
            address += expert_bytes(set) as u64;
        }
        slots.sort_by_key(|slot| slot.pool_bytes);

        for (&set, entry) in &mut sets {
            let first = slots.partition_point(|slot| slot.pool_bytes < expert_bytes(set));
            let end = slots.partition_point(|slot| slot.pool_bytes <= expert_bytes(set));
            entry.pool = SlotPool { first, slots: end - first };
        }
        SlotLayout { slots, sets }
    }
}

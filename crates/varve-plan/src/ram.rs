//! Shares the one RAM budget among the stages.

use crate::needs::{MemoryNeeds, first_where};
use crate::placement::ExpertPlacement;
use crate::{GIB, PlanOptions, RamBudget};

/// Left to the system, the page cache and the engine's own buffers.
const HEADROOM_BYTES: u64 = 4 << 30;

/// What all stages together take of RAM.
#[derive(Clone, Copy)]
pub struct RamUse {
    /// Streamed KV, and a vision encoder.
    pub fixed_bytes: u64,
    pub conversation_bytes: u64,
    pub expert_bytes: u64,
}

impl RamUse {
    pub fn bytes(self) -> u64 {
        self.pinned_bytes() + self.conversation_bytes
    }

    pub fn pinned_bytes(self) -> u64 {
        self.fixed_bytes + self.expert_bytes
    }
}

/// The prefix cache, if its size is given. An automatic one takes part of what the plan leaves.
pub fn conversation_bytes(options: &PlanOptions) -> u64 {
    // More than any PC has, and still safe to add to.
    options.conversation_cache_mib.map_or(0, |mib| mib.min(1 << 40) << 20)
}

/// What may be filled of `free` bytes without being asked to.
pub fn usable_ram(free: u64) -> u64 {
    free - HEADROOM_BYTES.min(free / 2)
}

/// Decides what RAM and the file hold of each stage's experts. The use exceeds `ram_bytes` if the options demand it.
pub fn share_ram<N: MemoryNeeds>(
    placements: &mut [ExpertPlacement<N>],
    ram_bytes: u64,
    options: &PlanOptions,
) -> RamUse {
    let all =
        |placement: &ExpertPlacement<N>| if placement.holds_all() { 0 } else { placement.needs.all_bytes() };
    let uncached = |placement: &ExpertPlacement<N>| {
        all(placement).saturating_sub(placement.needs.bytes_of(placement.permanent_slots))
    };
    let (most, least) =
        (placements.iter().map(all).sum::<u64>(), placements.iter().map(uncached).sum::<u64>());
    let fixed_bytes: u64 = placements.iter().map(|placement| placement.needs.fixed_ram()).sum();
    let conversation_bytes = conversation_bytes(options);
    let bytes = most.min(match options.ram_budget {
        RamBudget::Auto => usable_ram(ram_bytes).saturating_sub(fixed_bytes + conversation_bytes),
        RamBudget::Uncached => least,
        RamBudget::Gib(gib) => (gib * GIB) as u64,
    });

    let part = |amount: u64, own: u64, whole: u64| {
        (u128::from(amount) * u128::from(own) / u128::from(whole.max(1))) as u64
    };
    for placement in placements {
        let (all, uncached) = (all(placement), uncached(placement));
        if bytes < least || placement.holds_all() {
            let share = part(bytes, uncached, least);
            (placement.ram_bytes, placement.file_bytes, placement.gpu_only) =
                (share, uncached - share, placement.permanent_slots);
            continue;
        }
        // Beyond the least, RAM takes copies of cached experts, whose slots can then follow the routing.
        let share = uncached + part(bytes - least, all - uncached, most - least);
        let rest = |count: usize| all - placement.needs.bytes_of(count);
        let gpu_only = first_where(placement.permanent_slots, |count| rest(count) <= share);
        (placement.ram_bytes, placement.gpu_only) = (rest(gpu_only), gpu_only);
    }
    RamUse { fixed_bytes, conversation_bytes, expert_bytes: bytes }
}

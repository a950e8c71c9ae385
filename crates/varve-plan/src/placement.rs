//! Shares a GPU's memory between a stage's fixed needs, its expert cache and its prompts.

use crate::PlanOptions;
use crate::needs::MemoryNeeds;
use crate::ram::{RamUse, share_ram};
use crate::routing::{hit_rate, skew};
use crate::split::VramBudget;

/// Every GPU maps all pinned RAM, with page tables in its own memory: 2.3 MiB for a GiB on an H100.
const PINNED_PER_TABLE_BYTE: u64 = 400;

/// Where a stage's experts lie.
pub struct ExpertPlacement<N> {
    pub needs: N,
    pub page_table_bytes: u64,
    pub slots: usize,
    /// The cache's first slots, which no prompt borrows.
    pub permanent_slots: usize,
    pub arena_bytes: u64,
    /// VRAM that is missing for a prompt, plus that which is missing for the slots that were asked for.
    pub short_bytes: u64,
    /// The rest is [`share_ram`]'s to fill in.
    pub ram_bytes: u64,
    pub gpu_only: usize,
    pub file_bytes: u64,
}

/// Fills the stages' grants, and then the RAM.
pub fn place_experts<N: MemoryNeeds>(
    mut needs: Vec<N>,
    budgets: &[VramBudget],
    ram_bytes: u64,
    options: &PlanOptions,
) -> (Vec<ExpertPlacement<N>>, RamUse) {
    let mut tables = 0;
    // What is pinned takes VRAM, and less VRAM may pin more. This settles in a round or two.
    loop {
        let placement = |(needs, budget): (N, &VramBudget)| {
            ExpertPlacement::new(needs, budget.bytes, tables / budget.sharers, options.expert_cache)
        };
        let mut placements: Vec<_> = needs.into_iter().zip(budgets).map(placement).collect();
        let ram = share_ram(&mut placements, ram_bytes, options);
        if ram.pinned_bytes() / PINNED_PER_TABLE_BYTE <= tables {
            return (placements, ram);
        }
        tables = (ram.pinned_bytes() / PINNED_PER_TABLE_BYTE).next_multiple_of(1 << 20);
        needs = placements.into_iter().map(|placement| placement.needs).collect();
    }
}

impl<N: MemoryNeeds> ExpertPlacement<N> {
    /// Fills `vram_bytes` with as many slots as fit, or with the `wanted` number.
    fn new(needs: N, vram_bytes: u64, page_table_bytes: u64, wanted: Option<usize>) -> Self {
        let (experts, prefill_scratch, fixed) =
            (needs.experts(), needs.prefill_scratch().with_streaming(), needs.fixed() + page_table_bytes);
        let (room, most) = (vram_bytes.saturating_sub(fixed), wanted.unwrap_or(experts).min(experts));
        let all_resident = needs.cache_bytes(experts) + needs.prefill_scratch().without_streaming();

        let (slots, permanent_slots, arena_bytes, short_bytes) = if most == experts && all_resident <= room {
            (experts, experts, all_resident, 0)
        } else {
            let slots = if wanted.is_some() { most } else { needs.slots_in(room) };
            let cache = needs.cache_bytes(slots);
            let arena_bytes = room.clamp(prefill_scratch.max(cache), cache + prefill_scratch);
            let short_bytes =
                (fixed + prefill_scratch).saturating_sub(vram_bytes) + cache.saturating_sub(room);
            (slots, slots.min(needs.slots_in(arena_bytes - prefill_scratch)), arena_bytes, short_bytes)
        };
        let (ram_bytes, gpu_only, file_bytes) = (0, 0, 0);
        ExpertPlacement {
            needs,
            page_table_bytes,
            slots,
            permanent_slots,
            arena_bytes,
            short_bytes,
            ram_bytes,
            gpu_only,
            file_bytes,
        }
    }

    /// All VRAM besides the arena.
    pub fn fixed_bytes(&self) -> u64 {
        self.needs.fixed() + self.page_table_bytes
    }

    /// Slots that keep their experts, because RAM has no copy and an eviction would drop them to the file. When much
    /// is in the file anyway, a cache that follows the routing reads less of it.
    pub fn fixed_slots(&self) -> usize {
        let cached = self.slots as f64 / self.needs.experts().max(1) as f64;
        let outside_ram = self.needs.bytes_of(self.gpu_only) + self.file_bytes;
        let read_if_following = (1.0 - hit_rate(cached, skew(1.0, 1.0))) * outside_ram as f64;
        if self.file_bytes as f64 <= read_if_following { self.gpu_only } else { 0 }
    }

    /// Whether there are experts in RAM, slots that can take them, and a layer whose input can guess the next one's.
    pub fn can_prefetch(&self, expert_layers: usize) -> bool {
        self.ram_bytes > 0 && self.fixed_slots() < self.slots && expert_layers > 1
    }

    pub fn holds_all(&self) -> bool {
        self.permanent_slots == self.needs.experts()
    }
}

//! Shares the one RAM budget among the stages, which completes the placement of their experts.

use varve_device::clean_slots;

use crate::needs::{MemoryNeeds, first_where};
use crate::pinning::{pin_budget, share_pinned};
use crate::placement::ExpertPlacement;
use crate::split::VramBudget;
use crate::{GIB, Hardware, PlanOptions, RamBudget};

/// Left to the system, the page cache and the engine's own buffers.
const HEADROOM_BYTES: u64 = 4 << 30;
/// Every GPU maps all pinned RAM, with page tables in its own memory: 2.3 MiB for a GiB on an H100.
const PINNED_PER_TABLE_BYTE: u64 = 400;

/// What all stages together take of RAM.
#[derive(Clone, Copy)]
pub struct RamUse {
    /// Streamed KV, and a vision encoder.
    pub fixed_bytes: u64,
    pub conversation_bytes: u64,
    pub expert_bytes: u64,
    /// The RAM that is free for all of that, once the stages have their VRAM.
    pub free_bytes: u64,
    /// Streamed KV that cannot be pinned; 0 if it fits.
    pub unpinned_kv_bytes: u64,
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
    // The cap is more than any PC has, and keeps sums from overflowing.
    options.conversation_cache_mib.map_or(0, |mib| mib.min(1 << 40) << 20)
}

/// How much of `free` bytes the planner takes by default.
pub fn usable_ram(free: u64) -> u64 {
    free - HEADROOM_BYTES.min(free / 2)
}

/// Fills each stage's VRAM budget with experts, and then the RAM, of which a stage on the CPU takes `cpu_stage_bytes`.
pub fn place_experts<N: MemoryNeeds>(
    mut needs: Vec<N>,
    budgets: &[VramBudget],
    cpu_stage_bytes: u64,
    hardware: &Hardware,
    options: &PlanOptions,
) -> (Vec<ExpertPlacement<N>>, RamUse) {
    let mut page_table_bytes = 0;
    // Pinned RAM takes VRAM for page tables, and with less VRAM more may be pinned. This settles in a round or two.
    loop {
        let mut placements = Vec::new();
        for (needs, budget) in needs.into_iter().zip(budgets) {
            placements.push(place_in_vram(
                needs,
                budget,
                page_table_bytes / budget.sharers,
                hardware,
                options,
            ));
        }
        let vram_of = |placement: &ExpertPlacement<N>| placement.fixed_bytes() + placement.arena_bytes;
        let vram_bytes = placements.iter().map(vram_of).sum();
        let in_ram = placements.iter().zip(budgets).filter(|(_, budget)| budget.gpu.shares_ram);
        let vram_in_ram = in_ram.map(|(placement, _)| vram_of(placement)).sum();
        let uncommitted = hardware.commit_bytes.map_or(u64::MAX, |bytes| bytes.saturating_sub(vram_bytes));
        let ram = share_ram(
            &mut placements,
            hardware.ram_bytes.min(uncommitted.saturating_add(vram_in_ram)),
            vram_in_ram,
            cpu_stage_bytes,
            options,
        );
        let needed_bytes = ram.pinned_bytes() / PINNED_PER_TABLE_BYTE;
        if needed_bytes <= page_table_bytes {
            let unpinned_kv_bytes = share_pinned(&mut placements, pin_budget(budgets, options));
            return (placements, RamUse { unpinned_kv_bytes, ..ram });
        }
        page_table_bytes = needed_bytes.next_multiple_of(1 << 20);
        needs = placements.into_iter().map(|placement| placement.needs).collect();
    }
}

/// Where VRAM is taken from the RAM and cannot hold every expert, it leaves a quarter to the RAM tier. The cache can
/// only evict through that, and it keeps what is read from the file.
fn place_in_vram<N: MemoryNeeds>(
    needs: N,
    budget: &VramBudget,
    page_table_bytes: u64,
    hardware: &Hardware,
    options: &PlanOptions,
) -> ExpertPlacement<N> {
    let place = |needs, bytes| ExpertPlacement::new(needs, bytes, page_table_bytes, options.expert_cache);
    let whole = place(needs, budget.bytes);
    if !budget.gpu.shares_ram || whole.holds_all() || whole.short_bytes > 0 {
        return whole;
    }
    let smaller =
        place(whole.needs, budget.bytes.min(usable_ram(hardware.ram_bytes) / 4 * 3 / budget.sharers));
    if smaller.short_bytes == 0 { smaller } else { place(smaller.needs, budget.bytes) }
}

/// The RAM for a copy of all of a stage's experts. A stage that holds them all in VRAM needs none.
fn all_bytes<N: MemoryNeeds>(placement: &ExpertPlacement<N>) -> u64 {
    if placement.holds_all() { 0 } else { placement.needs.all_bytes() }
}

/// The experts of a cache with `slots` slots that need no room in RAM. Its next victims have a copy there, and as many
/// are on their way in or out.
fn held_alone(slots: usize) -> usize {
    slots.saturating_sub(2 * clean_slots(slots))
}

/// The least RAM with which the file is never read, even during prefill and with all KV in use.
fn uncached_bytes<N: MemoryNeeds>(placement: &ExpertPlacement<N>) -> u64 {
    let in_vram = placement.permanent_slots.min(held_alone(placement.slots));
    all_bytes(placement).saturating_sub(placement.needs.bytes_of(in_vram))
}

/// `amount * part / whole`, without overflow.
pub fn proportion(amount: u64, part: u64, whole: u64) -> u64 {
    (u128::from(amount) * u128::from(part) / u128::from(whole.max(1))) as u64
}

/// Decides what RAM and the file hold of each stage's experts. The use exceeds `ram_bytes` if the options demand it.
///
/// `vram_in_ram` of those bytes serve as VRAM. A second copy of an expert in the same memory would save no transfer.
fn share_ram<N: MemoryNeeds>(
    placements: &mut [ExpertPlacement<N>],
    ram_bytes: u64,
    vram_in_ram: u64,
    cpu_stage_bytes: u64,
    options: &PlanOptions,
) -> RamUse {
    let total_all: u64 = placements.iter().map(all_bytes).sum();
    let total_uncached: u64 = placements.iter().map(uncached_bytes).sum();
    let fixed_bytes: u64 = placements.iter().map(|placement| placement.needs.fixed_ram()).sum();
    let conversation_bytes = conversation_bytes(options);
    let spare_bytes = usable_ram(ram_bytes)
        .saturating_sub(vram_in_ram + cpu_stage_bytes + fixed_bytes + conversation_bytes);
    let budget = match options.ram_budget {
        RamBudget::Auto if vram_in_ram > 0 => spare_bytes.min(total_uncached),
        RamBudget::Auto => spare_bytes,
        RamBudget::Uncached => total_uncached,
        RamBudget::Gib(gib) => (gib * GIB) as u64,
    };
    let expert_bytes = budget.min(total_all);

    for placement in placements {
        let all = all_bytes(placement);
        let uncached = uncached_bytes(placement);
        // What is left after the uncached experts takes copies of cached ones, which then need no write-back.
        let spare = expert_bytes.saturating_sub(total_uncached);
        placement.ram_bytes = proportion(expert_bytes - spare, uncached, total_uncached)
            + proportion(spare, all - uncached, total_all - total_uncached);
        let slots = placement.all_slots();
        let bytes_without = |gpu_only: usize| all.saturating_sub(placement.needs.bytes_of(gpu_only));
        placement.file_bytes = bytes_without(held_alone(slots)).saturating_sub(placement.ram_bytes);
        placement.gpu_only =
            first_where(slots - clean_slots(slots), |count| bytes_without(count) <= placement.ram_bytes);
    }
    let free_bytes = ram_bytes.saturating_sub(vram_in_ram);
    RamUse { fixed_bytes, conversation_bytes, expert_bytes, free_bytes, unpinned_kv_bytes: 0 }
}

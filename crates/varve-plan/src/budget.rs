//! Shares the one RAM budget among the stages.

use crate::gpu::Fit;
use crate::needs::{Needs, first_where};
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
pub fn spare(free: u64) -> u64 {
    free - HEADROOM_BYTES.min(free / 2)
}

/// Decides what RAM and the file hold of each stage's experts. The use exceeds `ram_bytes` if the options demand it.
pub fn share_ram<N: Needs>(fits: &mut [Fit<N>], ram_bytes: u64, options: &PlanOptions) -> RamUse {
    let all = |fit: &Fit<N>| if fit.holds_all() { 0 } else { fit.needs.all_bytes() };
    let uncached = |fit: &Fit<N>| all(fit).saturating_sub(fit.needs.bytes_of(fit.permanent_slots));
    let (most, least) = (fits.iter().map(all).sum::<u64>(), fits.iter().map(uncached).sum::<u64>());
    let fixed_bytes: u64 = fits.iter().map(|fit| fit.needs.fixed_ram()).sum();
    let conversation_bytes = conversation_bytes(options);
    let bytes = most.min(match options.ram_budget {
        RamBudget::Auto => spare(ram_bytes).saturating_sub(fixed_bytes + conversation_bytes),
        RamBudget::Uncached => least,
        RamBudget::Gib(gib) => (gib * GIB) as u64,
    });

    let part = |amount: u64, own: u64, whole: u64| {
        (u128::from(amount) * u128::from(own) / u128::from(whole.max(1))) as u64
    };
    for fit in fits {
        let (all, uncached) = (all(fit), uncached(fit));
        if bytes < least || fit.holds_all() {
            let share = part(bytes, uncached, least);
            (fit.ram_bytes, fit.file_bytes, fit.gpu_only) = (share, uncached - share, fit.permanent_slots);
            continue;
        }
        // Beyond the least, RAM takes copies of cached experts, whose slots can then follow the routing.
        let share = uncached + part(bytes - least, all - uncached, most - least);
        let rest = |count: usize| all - fit.needs.bytes_of(count);
        let gpu_only = first_where(fit.permanent_slots, |count| rest(count) <= share);
        (fit.ram_bytes, fit.gpu_only) = (rest(gpu_only), gpu_only);
    }
    RamUse { fixed_bytes, conversation_bytes, expert_bytes: bytes }
}

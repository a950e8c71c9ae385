//! Shares the one RAM budget among the stages.

use crate::card::Fit;
use crate::{CardPlan, Hardware, PlanError, RamBudget, StagePlan};

const GIB: f64 = (1u64 << 30) as f64;
/// Left to the system, the page cache and the engine's own buffers.
const HEADROOM_BYTES: u64 = 4 << 30;

/// Decides what RAM and the file hold of each stage's experts.
pub fn share_ram(fits: &mut [Fit], hardware: &Hardware, budget: RamBudget) -> Result<(), PlanError> {
    let all = |fit: &Fit| if fit.holds_all() { 0 } else { fit.footprint.expert_bytes(usize::MAX) };
    let uncached = |fit: &Fit| all(fit).saturating_sub(fit.footprint.expert_bytes(fit.permanent_slots));
    let (most, least) = (fits.iter().map(all).sum::<u64>(), fits.iter().map(uncached).sum::<u64>());
    let kv: u64 = fits.iter().map(|fit| fit.plan.host_kv_bytes).sum();
    let free = hardware.ram_bytes.checked_sub(kv).ok_or_else(|| {
        PlanError::DoesNotFit(format!(
            "streamed KV needs {:.1} GiB of RAM, but {:.1} GiB are free; lower --max-context or choose a smaller --kv",
            kv as f64 / GIB, hardware.ram_bytes as f64 / GIB,
        ))
    })?;
    let free = free.saturating_sub(fits.iter().map(|fit| fit.footprint.host_tower_bytes()).sum());
    let (option, bytes) = match budget {
        RamBudget::Auto => ("", free - HEADROOM_BYTES.min(free / 2)),
        RamBudget::Uncached => ("--resident-experts", least),
        RamBudget::Gib(gib) => ("--resident-budget-gib", (gib * GIB) as u64),
    };
    let bytes = bytes.min(most);
    if bytes > free {
        let reason = format!(
            "the experts would take {:.1} GiB of RAM, but {:.1} GiB are free",
            bytes as f64 / GIB,
            free as f64 / GIB
        );
        return Err(PlanError::refused(option, reason));
    }

    let part = |amount: u64, own: u64, whole: u64| {
        (u128::from(amount) * u128::from(own) / u128::from(whole.max(1))) as u64
    };
    for fit in fits {
        let (all, uncached) = (all(fit), uncached(fit));
        if bytes < least || fit.holds_all() {
            let share = part(bytes, uncached, least);
            (fit.plan.ram_bytes, fit.plan.file_bytes, fit.plan.card_only_experts) =
                (share, uncached - share, fit.permanent_slots);
            continue;
        }
        // Beyond the least, RAM takes copies of cached experts, whose slots can then follow the routing.
        let share = uncached + part(bytes - least, all - uncached, most - least);
        let rest = |count: usize| all - fit.footprint.expert_bytes(count);
        let card_only =
            (0..fit.permanent_slots).find(|&count| rest(count) <= share).unwrap_or(fit.permanent_slots);
        (fit.plan.ram_bytes, fit.plan.card_only_experts) = (rest(card_only), card_only);
    }
    Ok(())
}

/// What the user should know about streamed KV and about experts that are left to the file.
pub fn tier_notes(stages: &[StagePlan]) -> Vec<String> {
    let cards = || stages.iter().filter_map(|stage| stage.card.as_ref());
    let sum = |bytes: fn(&CardPlan) -> u64| cards().map(bytes).sum::<u64>() as f64;
    let mut notes = Vec::new();
    if let Some(cells) = cards().find_map(|card| card.resident_cells) {
        let mib = |bytes: f64| format!("{:.2} MiB", 1024.0 * bytes / GIB);
        let of_stages: Vec<_> = cards().map(|card| mib(card.host_kv_bytes as f64)).collect();
        notes.push(format!(
            "KV is streamed: {cells} cells of each sparse-attention layer in VRAM, up to {} of pinned RAM (by stage: {})",
            mib(sum(|card| card.host_kv_bytes)),
            of_stages.join(", "),
        ));
    }
    if cards().any(|card| card.file_bytes > 0) {
        let [ram, file] = [sum(|card| card.ram_bytes), sum(|card| card.file_bytes)].map(|bytes| bytes / GIB);
        notes.push(format!(
            "RAM holds {ram:.1} GiB of experts, and {file:.1} GiB are read from the file as needed"
        ));
    }
    notes
}

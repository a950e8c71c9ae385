//! Shares a card's memory between a stage's fixed needs, its expert cache and its prompts.

use std::sync::Arc;

use varve_cuda::Footprint;
use varve_device::{Program, StageSpec};

use crate::split::Seat;
use crate::{CardPlan, Options, PlanError};

/// A stage's card plan, with how well it suits the prompt chunk that it was made for.
pub struct Fit {
    pub plan: CardPlan,
    /// Whether a whole chunk leaves a good part of the cache alone.
    pub is_roomy: bool,
    pub footprint: Footprint,
    /// The cache's first slots, which no prompt borrows.
    pub permanent_slots: usize,
}

impl Fit {
    pub fn holds_all(&self) -> bool {
        self.permanent_slots == self.footprint.experts()
    }
}

fn mib(bytes: u64) -> u64 {
    bytes.div_ceil(1 << 20)
}

pub fn fit(
    program: &Arc<Program>,
    spec: &StageSpec,
    seat: Seat,
    options: &Options,
    resident_cells: Option<usize>,
) -> Result<Fit, PlanError> {
    let footprint = Footprint::streaming(program, spec, resident_cells)
        .map_err(|error| PlanError::Unsupported(error.to_string()))?;
    let (experts, fixed) = (footprint.experts(), footprint.fixed_bytes() + footprint.driver_bytes());
    let room = seat.bytes.saturating_sub(fixed);
    let wanted = options.expert_cache.unwrap_or(experts).min(experts);
    let all_resident = footprint.cache_bytes(experts) + footprint.loan_bytes(false);
    let loan = footprint.loan_bytes(true);

    let (expert_slots, arena_bytes) = if wanted == experts && all_resident <= room {
        (experts, all_resident)
    } else if loan > room {
        return Err(PlanError::DoesNotFit(format!(
            "layers {} to {} need {} MiB on card {} before any expert is cached, but {} MiB are available; lower \
             --max-context, --batch or --prefill, or allow more VRAM",
            spec.layers.start,
            spec.layers.end - 1,
            mib(fixed + loan),
            seat.card.index,
            seat.bytes >> 20,
        )));
    } else {
        let slots = wanted.min(footprint.slots_in(room));
        if slots < wanted && options.expert_cache.is_some() {
            let reason = format!("card {} has room for {slots} experts, not {wanted}", seat.card.index);
            return Err(PlanError::refused("--expert-cache", reason));
        }
        (slots, room.min(footprint.cache_bytes(slots) + loan))
    };
    let holds_all = footprint.holds_all(expert_slots, arena_bytes);
    let plan = CardPlan {
        index: seat.card.index,
        name: seat.card.name.clone(),
        expert_slots,
        arena_bytes,
        vram_bytes: fixed + arena_bytes,
        ram_bytes: 0,
        card_only_experts: 0,
        file_bytes: 0,
        resident_cells,
        host_kv_bytes: footprint.host_kv_bytes(),
        pcie_frac: options.pcie_frac,
    };
    let permanent_slots =
        if holds_all { experts } else { expert_slots.min(footprint.slots_in(arena_bytes - loan)) };
    Ok(Fit { plan, footprint, permanent_slots, is_roomy: holds_all || 2 * loan <= room })
}

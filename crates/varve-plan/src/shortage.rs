//! Says what a plan is short of, by how much, and which option helps.

use std::ops::Range;

use varve_device::KvFormat;

use crate::needs::MemoryNeeds;
use crate::placement::ExpertPlacement;
use crate::ram::{RamUse, usable_ram};
use crate::split::VramBudget;
use crate::{GpuSelection, PlanError, PlanOptions, RamBudget, gib};

/// The contexts that are suggested, in this order.
const SHORTER_CONTEXTS: [usize; 4] = [131072, 32768, 8192, 2048];

pub fn check_vram(
    placement: &ExpertPlacement<impl MemoryNeeds>,
    budget: &VramBudget,
    layers: &Range<usize>,
) -> Result<(), PlanError> {
    if placement.short_bytes == 0 {
        return Ok(());
    }
    let needs = &placement.needs;
    let gpu = budget.gpu;
    let available = budget.bytes >> 20;
    let least = placement.fixed_bytes() + needs.prefill_scratch().with_streaming();
    if least <= budget.bytes {
        let slots = needs.slots_in(budget.bytes - placement.fixed_bytes());
        let asked = if placement.slots == needs.experts() { "all " } else { "" };
        let reason =
            format!("GPU {} has room for {slots} experts, not {asked}{}", gpu.index, placement.slots);
        return Err(PlanError::refused("--expert-cache", reason));
    }
    let needed = least.div_ceil(1 << 20);
    Err(PlanError::DoesNotFit(format!(
        "VRAM is {} MiB short: layers {} to {} need {needed} MiB on {gpu} before any expert is cached, but \
         {available} MiB are available",
        needed - available,
        layers.start,
        layers.end - 1,
    )))
}

pub fn check_pinned(wanted: RamUse) -> Result<(), PlanError> {
    match wanted.unpinned_kv_bytes.div_ceil(1 << 20) {
        0 => Ok(()),
        mib => Err(PlanError::DoesNotFit(format!(
            "pinned RAM is {mib} MiB short: streamed KV needs more than the system, or --pin-limit-mib, allows"
        ))),
    }
}

pub fn check_ram(wanted: RamUse, budget: RamBudget) -> Result<(), PlanError> {
    let free = wanted.free_bytes;
    if wanted.bytes() <= free {
        return Ok(());
    }
    let fixed = wanted.bytes() - wanted.expert_bytes;
    if fixed > free {
        let short = gib(fixed - free);
        let kv = gib(wanted.fixed_bytes);
        let conversations = gib(wanted.conversation_bytes);
        let free = gib(free);
        return Err(PlanError::DoesNotFit(format!(
            "RAM is {short:.1} GiB short: streamed KV and any vision encoder need {kv:.1} GiB and the prefix \
             cache {conversations:.1} GiB, but {free:.1} GiB are free"
        )));
    }
    let option = if budget == RamBudget::Uncached { "--resident-experts" } else { "--resident-budget-gib" };
    let short = gib(wanted.bytes() - free);
    let experts = gib(wanted.expert_bytes);
    let left = gib(free - fixed);
    let reason = format!(
        "RAM is {short:.1} GiB short: the experts would take {experts:.1} GiB, but {left:.1} GiB are free for them; \
         --resident-budget-gib {} fits and leaves room for the system",
        gib(usable_ram(free).saturating_sub(fixed)).floor()
    );
    Err(PlanError::refused(option, reason))
}

/// Adds to a shortage each change of one option with which the model `fits`.
pub fn with_remedies(
    error: PlanError,
    options: &PlanOptions,
    fits: impl Fn(&PlanOptions) -> bool,
) -> PlanError {
    let PlanError::DoesNotFit(shortage) = error else { return error };
    let mut remedies = remedies(options, &fits);
    if options.cpu_layers.is_some() && fits(&PlanOptions { cpu_layers: None, ..options.clone() }) {
        remedies.push("--cpu-layers auto".to_owned());
    }
    PlanError::DoesNotFit(if remedies.is_empty() {
        format!("{shortage}; no single option makes it fit, but --gpu none runs on the CPU")
    } else {
        format!("{shortage}; it fits with {}", remedies.join(", or with "))
    })
}

/// Each change of one option with which the model `fits`.
pub fn remedies(options: &PlanOptions, fits: impl Fn(&PlanOptions) -> bool) -> Vec<String> {
    let helps = |change: &dyn Fn(&mut PlanOptions)| {
        let mut changed = options.clone();
        change(&mut changed);
        changed != *options && fits(&changed)
    };
    type Change = fn(&mut PlanOptions);
    let changes: [(&str, Change); 12] = [
        ("a higher --vram-limit-mib", |options| options.vram_limit_mib.clear()),
        ("--vram-reserve-mib 0", |options| options.vram_reserve_mib = Some(0)),
        ("--gpu auto", |options| options.gpus = GpuSelection::Auto),
        ("--layer-split auto", |options| options.layer_split.clear()),
        ("--prefill auto", |options| options.prefill = None),
        ("--kv-resident auto", |options| options.kv_resident = None),
        ("--kv-resident 0", |options| options.kv_resident = Some(0)),
        ("--kv-tokens auto", |options| options.kv_tokens = None),
        ("--kv int8", |options| options.kv = KvFormat::Int8),
        ("--conversation-cache-mib auto", |options| options.conversation_cache_mib = None),
        ("--batch 1", |options| options.batch = Some(1)),
        ("--spec 2", |options| options.window = Some(2)),
    ];
    let mut remedies: Vec<_> =
        changes.iter().filter(|(_, change)| helps(change)).map(|&(name, _)| name.to_owned()).collect();
    let context =
        SHORTER_CONTEXTS.into_iter().find(|&tokens| helps(&|options| options.max_context = Some(tokens)));
    remedies.extend(context.map(|tokens| format!("--max-context {tokens}")));
    remedies
}

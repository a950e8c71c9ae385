//! Puts a plan's choices into words: a reason for each, and notes on what the user may want to change.

use crate::alternatives::{self, speeds};
use crate::cost::attended_cells;
use crate::ram::usable_ram;
use crate::search::{RatedLayout, Search};
use crate::split::{VramBudget, is_free_to_choose, is_order_given, limit, unreserved};
use crate::{GpuPlan, GpuRates, GpuSelection, Hardware, Plan, PlanOptions, RamBudget, clamped, gib};

pub fn on_cpu(plan: &mut Plan, hardware: &Hardware, options: &PlanOptions) {
    if options.gpus == GpuSelection::Auto {
        plan.notes.push("no usable GPU was found, so the model runs on the CPU".into());
    }
    if !options.vram_limit_mib.is_empty()
        || options.expert_cache.is_some()
        || options.pcie_frac.is_some()
        || options.prefetch.is_some()
        || options.kv_resident.is_some()
        || options.ram_budget != RamBudget::Auto
    {
        plan.notes
            .push("options for VRAM, the expert cache and the RAM budget have no effect on the CPU".into());
    }
    plan.notes.extend(clamped::prefill(plan, options));
    plan.notes.extend(crowded_ram(plan, hardware));
    plan.notes.extend(weights_on_disk(plan, hardware));
    plan.reasons.push(workers(plan, hardware, options));
}

pub fn on_gpus(plan: &mut Plan, search: &Search, chosen: &RatedLayout, candidates: &[RatedLayout]) {
    let Search { hardware, options, .. } = *search;
    let is_sparse = attended_cells(search.program).is_some();
    let mut notes = loose_limits(chosen, options);
    notes.extend(clamped::prefill(plan, options));
    notes.extend(clamped::expert_cache(plan, options));
    notes.extend(clamped::prefetch(plan, options));
    notes.extend(clamped::kv_resident(plan, options, is_sparse));
    notes.extend(alternatives::notes(search, chosen, candidates));
    notes.extend(crowded_ram(plan, hardware));
    notes.extend(weights_on_disk(plan, hardware));
    notes.extend(tiers(plan, hardware));
    notes.extend(unpinned(plan));
    notes.extend(unusual_gpus(chosen));
    plan.notes = notes;

    let reasons = [
        Some(gpus(chosen, candidates, options)),
        cuts(chosen, options),
        slots(plan, options),
        prefetch(plan, options),
        Some(kv(plan, options, is_sparse)),
        ram(plan, options),
        Some(chunk(plan, options)),
        groups(plan, options),
        Some(workers(plan, hardware, options)),
    ];
    plan.reasons = reasons.into_iter().flatten().collect();
}

/// Explains the layers that the planner has left to the CPU. With any of the `remedies` the GPUs would hold all.
pub fn automatic_cpu_layers(plan: &mut Plan, remedies: &[String]) {
    let on_cpu = plan.cpu_layers();
    let layers: usize = plan.stages.iter().map(|stage| stage.spec.layers.len()).sum();
    let mut note = format!("VRAM does not hold the model, so {on_cpu} of its {layers} layers run on the CPU");
    if !remedies.is_empty() {
        note += &format!("; all fit with {}", remedies.join(", or with "));
    }
    plan.notes.insert(0, note);
    plan.reasons.insert(0, format!("--cpu-layers {on_cpu}: the fewest with which the others fit the VRAM"));
}

/// A note if RAM does not hold the weights of the layers on the CPU.
fn weights_on_disk(plan: &Plan, hardware: &Hardware) -> Option<String> {
    let weights = gib(plan.cpu_weight_bytes);
    let room = gib(usable_ram(hardware.ram_bytes).saturating_sub(plan.held_ram_bytes()));
    (weights > room).then(|| {
        format!(
            "the weights take {weights:.1} GiB and RAM has room for {room:.1}, so the rest is read from the disk as needed"
        )
    })
}

fn sum(plan: &Plan, of: fn(&GpuPlan) -> u64) -> u64 {
    plan.gpus().map(of).sum()
}

/// "As given" if the user set the option, or else the planner's reason.
fn because(is_given: bool, reason: &str) -> &str {
    if is_given { "as given" } else { reason }
}

/// A note for each `--vram-limit-mib` that is above the free VRAM.
fn loose_limits(chosen: &RatedLayout, options: &PlanOptions) -> Vec<String> {
    let note = |(stage, budget): (usize, &VramBudget)| {
        let limit = limit(stage, options)?;
        (limit > unreserved(budget.gpu, options) + budget.gpu.context_bytes).then(|| {
            format!("--vram-limit-mib {} is more than GPU {} has free", limit >> 20, budget.gpu.index)
        })
    };
    let mut notes: Vec<_> = chosen.layout.budgets.iter().enumerate().filter_map(note).collect();
    notes.dedup();
    notes
}

/// A note if the plan leaves the system too little RAM.
fn crowded_ram(plan: &Plan, hardware: &Hardware) -> Option<String> {
    let held = gib(plan.held_ram_bytes());
    let free = gib(hardware.ram_bytes);
    let usable = gib(usable_ram(hardware.ram_bytes));
    (held > usable).then(|| {
        format!("the plan takes up to {held:.1} of the {free:.1} GiB of free RAM; above {usable:.1} the PC may swap")
    })
}

/// Streamed KV, and experts that are left to the file.
fn tiers(plan: &Plan, hardware: &Hardware) -> Vec<String> {
    let mut notes = Vec::new();
    if let Some(cells) = plan.gpus().find_map(|gpu| gpu.resident_cells) {
        let mib = |bytes: u64| format!("{:.2} MiB", 1024.0 * gib(bytes));
        let of_stages: Vec<_> = plan.gpus().map(|gpu| mib(gpu.host_kv_bytes)).collect();
        notes.push(format!(
            "KV is streamed: {cells} cells of each sparse-attention layer in VRAM, up to {} of pinned RAM (by stage: {})",
            mib(sum(plan, |gpu| gpu.host_kv_bytes)),
            of_stages.join(", "),
        ));
    }
    if plan.gpus().any(|gpu| gpu.file_bytes > 0) {
        let ram = gib(sum(plan, |gpu| gpu.ram_bytes));
        let file = gib(sum(plan, |gpu| gpu.file_bytes));
        let rate =
            hardware.disk_bytes_per_s.map(|rate| format!(", at {:.1} GB/s", rate / 1e9)).unwrap_or_default();
        notes.push(format!(
            "RAM holds {ram:.1} GiB of experts, and {file:.1} GiB are read from the file as needed{rate}"
        ));
    }
    notes
}

/// A note for each GPU whose memory is the RAM, and for each of a kind that the cost model was never compared with.
fn unusual_gpus(chosen: &RatedLayout) -> Vec<String> {
    let mut notes = Vec::new();
    let mut gpus: Vec<_> = chosen.layout.budgets.iter().map(|budget| budget.gpu).collect();
    gpus.dedup_by_key(|gpu| gpu.index);
    for gpu in gpus {
        if gpu.shares_ram {
            notes.push(format!(
                "{gpu} takes its VRAM from the RAM, so each expert lies in only one of the two"
            ));
        }
        if gpu.shares_ram || gpu.rates.capability == GpuRates::AMD || gpu.rates.capability < 70 {
            notes.push(format!(
                "the speeds for {gpu} are uncalibrated: varve has not been measured on such a GPU"
            ));
        }
    }
    notes
}

/// A note if the pin budget leaves experts unpinned.
fn unpinned(plan: &Plan) -> Option<String> {
    let in_ram = gib(sum(plan, |gpu| gpu.ram_bytes));
    let pinned = gib(sum(plan, |gpu| gpu.ram_bytes.min(gpu.pin_limit.unwrap_or(u64::MAX))));
    (pinned < in_ram).then(|| {
        format!(
            "{pinned:.1} of the {in_ram:.1} GiB of experts in RAM can be pinned; the CPU computes the misses of the others"
        )
    })
}

fn gpus(chosen: &RatedLayout, candidates: &[RatedLayout], options: &PlanOptions) -> String {
    let is_split = chosen.layout.budgets.len() > 1;
    let alone = candidates.iter().filter(|other| other.layout.budgets.len() == 1 && other.short_bytes == 0);
    let reason = match alone.min_by(|a, b| a.predicted.turn_seconds.total_cmp(&b.predicted.turn_seconds)) {
        _ if !is_free_to_choose(options) && is_split && !is_order_given(options) => {
            "the GPUs that were named, in the faster order".to_owned()
        }
        _ if !is_free_to_choose(options) => "as given".to_owned(),
        _ if !options.layer_split.is_empty() => "one GPU for each stage of --layer-split".to_owned(),
        _ if candidates.len() == 1 => "there is no other choice".to_owned(),
        Some(alone) if is_split => {
            format!("{} alone would give {}", alone.layout.budgets[0].gpu, speeds(&alone.predicted))
        }
        Some(_) => "the fastest choice".to_owned(),
        None => "no GPU holds the dense weights alone".to_owned(),
    };
    format!("--gpu {}: {reason}", chosen.layout.gpus())
}

fn cuts(chosen: &RatedLayout, options: &PlanOptions) -> Option<String> {
    let reason = match &chosen.given_up {
        _ if !options.layer_split.is_empty() => "as given".to_owned(),
        Some(fastest) => format!(
            "about {} more slots than the fastest split, in case routing is flatter than assumed; \
             --gpu {} --layer-split {} would give {}",
            chosen.slots - fastest.slots,
            fastest.layout.gpus(),
            fastest.layout.cuts(),
            speeds(&fastest.predicted)
        ),
        None => "the best balance of the GPUs' speeds, their PCIe bandwidths and their hit rates".to_owned(),
    };
    (chosen.layout.budgets.len() > 1).then(|| format!("--layer-split {}: {reason}", chosen.layout.cuts()))
}

fn slots(plan: &Plan, options: &PlanOptions) -> Option<String> {
    let slots = sum(plan, |gpu| gpu.expert_slots as u64);
    let experts = sum(plan, |gpu| gpu.experts as u64);
    let reason = match options.expert_cache {
        Some(_) if clamped::expert_cache(plan, options).is_none() => "as given",
        _ if slots == experts => "there is room for all",
        Some(_) => "the given number in each stage that has so many",
        None => "they fill the VRAM that is left",
    };
    let shared = match sum(plan, |gpu| gpu.shared_slots as u64) {
        0 => String::new(),
        shared => format!("; {shared} of them give way as KV and state fill"),
    };
    (experts > 0).then(|| format!("{slots} of {experts} experts in VRAM: {reason}{shared}"))
}

fn prefetch(plan: &Plan, options: &PlanOptions) -> Option<String> {
    let mut counts: Vec<_> = plan.gpus().map(|gpu| gpu.prefetch).collect();
    counts.dedup();
    let choice = match counts[..] {
        [0] => return no_prefetch(plan, options).map(|reason| format!("--prefetch 0: {reason}")),
        [count] => count.to_string(),
        _ => {
            let fetching = plan.gpus().filter(|gpu| gpu.prefetch > 0);
            fetching
                .map(|gpu| format!("{} on GPU {}", gpu.prefetch, gpu.index))
                .collect::<Vec<_>>()
                .join(", ")
        }
    };
    let reason = "PCIe brings as many of them as it can while a layer's dense weights are read";
    let reason = because(options.prefetch.is_some(), reason);
    Some(format!("--prefetch {choice}: {reason}"))
}

/// Why the planner did not consider prefetching, though experts lie in RAM.
fn no_prefetch(plan: &Plan, options: &PlanOptions) -> Option<&'static str> {
    let is_open = options.prefetch.is_none() && plan.gpus().any(|gpu| gpu.ram_bytes > 0);
    (is_open && options.pcie_frac.is_some_and(|share| share < 1.0))
        .then_some("it would exceed the given share of PCIe")
}

fn kv(plan: &Plan, options: &PlanOptions, is_sparse: bool) -> String {
    let tokens = plan.kv_tokens();
    let is_given = options.kv_resident.is_some() && clamped::kv_resident(plan, options, is_sparse).is_none();
    match plan.gpus().find_map(|gpu| gpu.resident_cells) {
        Some(cells) => {
            let reason = because(is_given, "the VRAM is worth more as expert slots");
            format!("KV for {tokens} tokens in RAM, {cells} of them in VRAM: {reason}")
        }
        None if !is_sparse => {
            format!("KV for {tokens} tokens in VRAM: dense attention reads all of it at every step")
        }
        None => {
            let reason = because(is_given, "streaming it from RAM would gain nothing");
            format!("KV for {tokens} tokens in VRAM: {reason}")
        }
    }
}

fn ram(plan: &Plan, options: &PlanOptions) -> Option<String> {
    let bytes = sum(plan, |gpu| gpu.ram_bytes);
    let has_all = plan.gpus().all(|gpu| gpu.gpu_only_experts == 0 || gpu.ram_bytes == 0);
    let reason = match options.ram_budget {
        RamBudget::Gib(budget) => format!("within the budget of {budget} GiB for all GPUs"),
        RamBudget::Uncached => "just those that no GPU holds, as given".into(),
        RamBudget::Auto if has_all => "cached ones too, so that none has to be written back".into(),
        RamBudget::Auto => "all that RAM can spare".into(),
    };
    (bytes > 0).then(|| format!("{:.1} GiB of experts in RAM: {reason}", gib(bytes)))
}

fn chunk(plan: &Plan, options: &PlanOptions) -> String {
    let spec = &plan.stages[0].spec;
    let reason = if spec.prefill_rows == spec.sequences * spec.max_context {
        "all that the contexts hold"
    } else if plan.cpu_layers() > 0 {
        "the CPU gains nothing from larger chunks"
    } else if plan.stages.len() > 1 {
        "larger chunks overlap less across the GPUs, and smaller ones cost more for each token"
    } else {
        "larger chunks borrow more of the cache, and smaller ones cost more for each token"
    };
    format!(
        "--prefill {}: {}",
        spec.prefill_rows,
        because(options.prefill == Some(spec.prefill_rows), reason)
    )
}

fn groups(plan: &Plan, options: &PlanOptions) -> Option<String> {
    let groups = plan.batch_groups;
    let clients = plan.predicted.clients;
    let reason = if groups > 1 {
        "groups of clients keep the GPUs busy at once"
    } else {
        "one step for all clients is faster than groups"
    };
    let reason = because(options.batch_groups.is_some(), reason);
    (clients > 1 && (plan.stages.len() > 1 || groups > 1))
        .then(|| format!("--batch-groups {groups}: {reason}"))
}

fn workers(plan: &Plan, hardware: &Hardware, options: &PlanOptions) -> String {
    let reason =
        format!("--threads {}: {}", plan.threads, because(options.threads.is_some(), "one for each core"));
    match hardware.numa_nodes {
        ..2 => reason,
        nodes => format!("{reason}; workers and experts are spread over {nodes} NUMA nodes"),
    }
}

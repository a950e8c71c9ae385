//! Puts a plan's choices into words: a reason for each, and notes on what the user may want to change.

use varve_device::PAGE_TOKENS;

use crate::budget::spare;
use crate::cost::attended_cells;
use crate::search::{Rated, Search};
use crate::split::{Seat, is_free_to_choose, is_order_given, limit, unreserved};
use crate::{CardPlan, Gpus, Hardware, Options, Plan, Predicted, RamBudget, gib};

/// An option that costs this much of a speed gets a note.
const NOTABLE_LOSS: f64 = 0.05;

pub fn on_cpu(plan: &mut Plan, hardware: &Hardware, options: &Options) {
    if options.gpus == Gpus::Auto {
        plan.notes.push("no NVIDIA card was found, so the model runs on the CPU".into());
    }
    if !options.vram_limit_mib.is_empty()
        || options.expert_cache.is_some()
        || options.pcie_frac.is_some()
        || options.kv_resident.is_some()
        || options.ram_budget != RamBudget::Auto
    {
        plan.notes
            .push("options for VRAM, the expert cache and the RAM budget have no effect on the CPU".into());
    }
    if plan.cpu_weight_bytes > spare(hardware.ram_bytes) {
        let [weights, room] = [plan.cpu_weight_bytes, spare(hardware.ram_bytes)].map(gib);
        plan.notes.push(format!(
            "the weights take {weights:.1} GiB and RAM has room for {room:.1}, so the rest is read from the disk as needed"
        ));
    }
    plan.reasons.push(workers(plan, hardware, options));
}

pub fn on_cards(plan: &mut Plan, search: &Search, chosen: &Rated, candidates: &[Rated]) {
    let Search { hardware, options, .. } = *search;
    let mut notes = loose_limits(chosen, options);
    notes.extend(left_out(search, chosen, candidates));
    notes.extend(slowing_cards(search, chosen));
    notes.extend(slow_chunk(search, chosen));
    notes.extend(tiers(plan));
    plan.notes = notes;

    let reasons = [
        Some(cards(chosen, candidates, options)),
        cuts(chosen, options),
        slots(plan, options),
        Some(kv(plan, options, attended_cells(search.program).is_some())),
        ram(plan, options),
        Some(chunk(plan, options)),
        groups(plan, options),
        Some(workers(plan, hardware, options)),
    ];
    plan.reasons = reasons.into_iter().flatten().collect();
}

fn speeds(predicted: &Predicted) -> String {
    format!("{:.0} tok/s generating and {:.0} reading", predicted.decode_tok_s, predicted.prompt_tok_s)
}

fn sum(plan: &Plan, of: fn(&CardPlan) -> u64) -> u64 {
    plan.cards().map(of).sum()
}

/// "As given" if the user set the option, or else the planner's reason.
fn because(is_given: bool, reason: &str) -> &str {
    if is_given { "as given" } else { reason }
}

fn loose_limits(chosen: &Rated, options: &Options) -> Vec<String> {
    let note = |(stage, seat): (usize, &Seat)| {
        let limit = limit(stage, options)?;
        (limit > unreserved(seat.card, options) + seat.card.context_bytes).then(|| {
            format!("--vram-limit-mib {} is more than card {} has free", limit >> 20, seat.card.index)
        })
    };
    let mut notes: Vec<_> = chosen.layout.seats.iter().enumerate().filter_map(note).collect();
    notes.dedup();
    notes
}

fn left_out(search: &Search, chosen: &Rated, candidates: &[Rated]) -> Vec<String> {
    let unused = search.hardware.cards.iter().filter(|card| !chosen.layout.uses(card));
    let note = |card| {
        let with = candidates.iter().filter(|other| other.layout.uses(card) && other.short_bytes == 0);
        match with.min_by(|a, b| a.predicted.turn_seconds.total_cmp(&b.predicted.turn_seconds)) {
            None => format!("{card} is left out: it has too little free memory"),
            Some(with) => format!(
                "{card} is left out: with it the estimate is {}, without it {}; --gpu all uses it anyway",
                speeds(&with.predicted),
                speeds(&chosen.predicted)
            ),
        }
    };
    unused.filter(|_| is_free_to_choose(search.options)).map(note).collect()
}

/// Named cards are used even if one of them would do better alone.
fn slowing_cards(search: &Search, chosen: &Rated) -> Option<String> {
    let (options, seats) = (search.options, &chosen.layout.seats);
    let is_one_card = seats.iter().all(|seat| seat.card.index == seats[0].card.index);
    if is_free_to_choose(options) || is_one_card || options.vram_limit_mib.len() > 1 {
        return None;
    }
    let alone =
        seats.iter().filter_map(|seat| search.on(&[seat.card]).ok()).filter(|alone| alone.short_bytes == 0);
    let alone = alone.min_by(|a, b| a.predicted.turn_seconds.total_cmp(&b.predicted.turn_seconds))?;
    (alone.predicted.turn_seconds < chosen.predicted.turn_seconds).then(|| {
        let (card, alone, all) =
            (alone.layout.seats[0].card, speeds(&alone.predicted), speeds(&chosen.predicted));
        format!("{card} alone is estimated at {alone}, the cards that were named at {all}")
    })
}

fn slow_chunk(search: &Search, chosen: &Rated) -> Option<String> {
    let given = search.options.prefill?;
    let own = search.best_chunk(chosen.layout.clone(), None).ok().filter(|own| own.short_bytes == 0)?;
    let loss = 1.0 - chosen.predicted.long_prompt_tok_s / own.predicted.long_prompt_tok_s;
    (loss > NOTABLE_LOSS).then(|| {
        let (percent, rows) = (100.0 * loss, own.layout.prompt_rows);
        format!(
            "--prefill {given} is estimated to read long prompts {percent:.0}% slower than chunks of {rows}"
        )
    })
}

/// Streamed KV, and experts that are left to the file.
fn tiers(plan: &Plan) -> Vec<String> {
    let mut notes = Vec::new();
    if let Some(cells) = plan.cards().find_map(|card| card.resident_cells) {
        let mib = |bytes: u64| format!("{:.2} MiB", 1024.0 * gib(bytes));
        let of_stages: Vec<_> = plan.cards().map(|card| mib(card.host_kv_bytes)).collect();
        notes.push(format!(
            "KV is streamed: {cells} cells of each sparse-attention layer in VRAM, up to {} of pinned RAM (by stage: {})",
            mib(sum(plan, |card| card.host_kv_bytes)),
            of_stages.join(", "),
        ));
    }
    if plan.cards().any(|card| card.file_bytes > 0) {
        let [ram, file] = [sum(plan, |card| card.ram_bytes), sum(plan, |card| card.file_bytes)].map(gib);
        notes.push(format!(
            "RAM holds {ram:.1} GiB of experts, and {file:.1} GiB are read from the file as needed"
        ));
    }
    notes
}

fn cards(chosen: &Rated, candidates: &[Rated], options: &Options) -> String {
    let numbers: Vec<_> = chosen.layout.seats.iter().map(|seat| seat.card.index.to_string()).collect();
    let alone = candidates.iter().filter(|other| other.layout.seats.len() == 1 && other.short_bytes == 0);
    let reason = match alone.min_by(|a, b| a.predicted.turn_seconds.total_cmp(&b.predicted.turn_seconds)) {
        _ if !is_free_to_choose(options) && numbers.len() > 1 && !is_order_given(options) => {
            "the cards that were named, in the faster order".to_owned()
        }
        _ if !is_free_to_choose(options) => "as given".to_owned(),
        _ if candidates.len() == 1 => "there is no other choice".to_owned(),
        Some(alone) if numbers.len() > 1 => {
            format!("{} alone would give {}", alone.layout.seats[0].card, speeds(&alone.predicted))
        }
        Some(_) => "the fastest choice".to_owned(),
        None => "no card holds the dense weights alone".to_owned(),
    };
    format!("--gpu {}: {reason}", numbers.join(","))
}

fn cuts(chosen: &Rated, options: &Options) -> Option<String> {
    let borders = &chosen.layout.borders;
    let cuts: Vec<_> = borders[1..borders.len() - 1].iter().map(usize::to_string).collect();
    let reason = "the best balance of the cards' speeds, their links and their hit rates";
    let reason = because(!options.layer_split.is_empty(), reason);
    (!cuts.is_empty()).then(|| format!("--layer-split {}: {reason}", cuts.join(",")))
}

fn slots(plan: &Plan, options: &Options) -> Option<String> {
    let (slots, experts) =
        (sum(plan, |card| card.expert_slots as u64), sum(plan, |card| card.experts as u64));
    let reason = if slots == experts { "there is room for all" } else { "they fill the VRAM that is left" };
    let reason = because(options.expert_cache.is_some(), reason);
    (experts > 0).then(|| format!("{slots} of {experts} experts in VRAM: {reason}"))
}

fn kv(plan: &Plan, options: &Options, is_sparse: bool) -> String {
    let (tokens, is_given) = (plan.stages[0].spec.pages * PAGE_TOKENS, options.kv_resident.is_some());
    match plan.cards().find_map(|card| card.resident_cells) {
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

fn ram(plan: &Plan, options: &Options) -> Option<String> {
    let (bytes, has_all) = (
        sum(plan, |card| card.ram_bytes),
        plan.cards().all(|card| card.card_only_experts == 0 || card.ram_bytes == 0),
    );
    let reason = match options.ram_budget {
        RamBudget::Gib(budget) => format!("within the budget of {budget} GiB for all cards"),
        RamBudget::Uncached => "just those that no card holds, as given".into(),
        RamBudget::Auto if has_all => "cached ones too, so that the cache can follow the conversation".into(),
        RamBudget::Auto => "all that RAM can spare".into(),
    };
    (bytes > 0).then(|| format!("{:.1} GiB of experts in RAM: {reason}", gib(bytes)))
}

fn chunk(plan: &Plan, options: &Options) -> String {
    let reason = if plan.stages.len() > 1 {
        "larger chunks overlap less across the cards, and smaller ones cost more for each token"
    } else {
        "larger chunks borrow more of the cache, and smaller ones cost more for each token"
    };
    format!("--prefill {}: {}", plan.stages[0].spec.prompt_rows, because(options.prefill.is_some(), reason))
}

fn groups(plan: &Plan, options: &Options) -> Option<String> {
    let (groups, clients) = (plan.batch_groups, plan.predicted.clients);
    let reason = if groups > 1 {
        "groups of clients keep the cards busy at once"
    } else {
        "one step for all clients is faster than groups"
    };
    let reason = because(options.batch_groups.is_some(), reason);
    (clients > 1 && (plan.stages.len() > 1 || groups > 1))
        .then(|| format!("--batch-groups {groups}: {reason}"))
}

fn workers(plan: &Plan, hardware: &Hardware, options: &Options) -> String {
    let reason =
        format!("--threads {}: {}", plan.threads, because(options.threads.is_some(), "one for each core"));
    match hardware.numa_nodes {
        ..2 => reason,
        nodes => format!("{reason}; workers and experts are spread over {nodes} NUMA nodes"),
    }
}

//! Notes that compare a plan with the one that other options would make.

use crate::search::{RatedLayout, Search, choose};
use crate::split::{allowed_gpus, is_free_to_choose};
use crate::{Gpu, GpuSelection, PlanOptions, Predicted};

/// An option that costs this much of a speed gets a note.
const NOTABLE_LOSS: f64 = 0.05;

pub fn notes(search: &Search, chosen: &RatedLayout, candidates: &[RatedLayout]) -> Vec<String> {
    let mut notes = left_out(search, chosen, candidates);
    notes.extend(slowing_gpus(search, chosen));
    notes.extend(slow_cuts(search, chosen));
    notes.extend(slow_chunk(search, chosen));
    notes
}

pub fn speeds(predicted: &Predicted) -> String {
    format!("{:.0} tok/s in decode and {:.0} in prefill", predicted.decode_tok_s, predicted.prompt_tok_s)
}

/// Plans again with other GPUs and cuts, and applies `ask` to the result if that fits.
fn planned_with<T>(
    search: &Search,
    gpus: GpuSelection,
    cuts: &[usize],
    ask: impl FnOnce(RatedLayout) -> T,
) -> Option<T> {
    let options = PlanOptions { gpus, layer_split: cuts.to_vec(), ..search.options.clone() };
    let candidates = search.with(&options).candidates(&allowed_gpus(search.hardware, &options).ok()?).ok()?;
    choose(&candidates).filter(|other| other.short_bytes == 0).map(ask)
}

/// A note for each GPU that the planner chose not to use.
fn left_out(search: &Search, chosen: &RatedLayout, candidates: &[RatedLayout]) -> Vec<String> {
    let unused: Vec<_> = search.hardware.gpus.iter().filter(|gpu| !chosen.layout.uses(gpu)).collect();
    if unused.is_empty() || !is_free_to_choose(search.options) {
        return Vec::new();
    }
    let all =
        planned_with(search, GpuSelection::All, &search.options.layer_split, |all| speeds(&all.predicted));
    let without = speeds(&chosen.predicted);
    let note = |gpu: &Gpu| {
        let with = candidates.iter().filter(|other| other.layout.uses(gpu) && other.short_bytes == 0);
        let with = with.min_by(|a, b| a.predicted.turn_seconds.total_cmp(&b.predicted.turn_seconds));
        match (&all, with.map(|with| speeds(&with.predicted))) {
            (Some(all), _) => {
                format!(
                    "{gpu} is left out: without it the estimate is {without}; --gpu all uses it, at {all}"
                )
            }
            (None, Some(with)) => {
                format!("{gpu} is left out: without it the estimate is {without}, with it {with}")
            }
            (None, None) => format!("{gpu} is left out: it has too little free memory"),
        }
    };
    unused.into_iter().map(note).collect()
}

/// Notes that one GPU alone would be faster than the split that the user has asked for.
fn slowing_gpus(search: &Search, chosen: &RatedLayout) -> Option<String> {
    let options = search.options;
    let budgets = &chosen.layout.budgets;
    let is_own_choice = is_free_to_choose(options) && options.layer_split.is_empty();
    let is_one_gpu = budgets.iter().all(|budget| budget.gpu.index == budgets[0].gpu.index);
    if is_own_choice || is_one_gpu || options.vram_limit_mib.len() > 1 {
        return None;
    }
    let alone = budgets.iter().filter_map(|budget| {
        planned_with(search, GpuSelection::List(vec![budget.gpu.index]), &[], |alone| {
            (budget.gpu, alone.predicted)
        })
    });
    let (gpu, alone) = alone.min_by(|a, b| a.1.turn_seconds.total_cmp(&b.1.turn_seconds))?;
    (alone.turn_seconds < chosen.predicted.turn_seconds).then(|| {
        format!("{gpu} alone is estimated at {}, this split at {}", speeds(&alone), speeds(&chosen.predicted))
    })
}

/// Notes that the planner's own cuts would be faster than the user's. They may have another order of the GPUs too.
fn slow_cuts(search: &Search, chosen: &RatedLayout) -> Option<String> {
    if search.options.layer_split.is_empty() {
        return None;
    }
    let same_gpus = GpuSelection::List(chosen.layout.budgets.iter().map(|budget| budget.gpu.index).collect());
    planned_with(search, same_gpus, &[], |own| {
        let loss = 1.0 - own.predicted.turn_seconds / chosen.predicted.turn_seconds;
        (loss > NOTABLE_LOSS).then(|| {
            format!(
                "--layer-split {} is estimated at {}, and --gpu {} --layer-split {} at {}",
                chosen.layout.cuts(),
                speeds(&chosen.predicted),
                own.layout.gpus(),
                own.layout.cuts(),
                speeds(&own.predicted)
            )
        })
    })?
}

fn slow_chunk(search: &Search, chosen: &RatedLayout) -> Option<String> {
    let given = search.options.prefill?;
    let own = search.best_chunk(chosen.layout.clone(), None).ok().filter(|own| own.short_bytes == 0)?;
    let loss = 1.0 - chosen.predicted.long_prompt_tok_s / own.predicted.long_prompt_tok_s;
    (loss > NOTABLE_LOSS).then(|| {
let percent = 100.0 * loss;
let rows = own.layout.prefill_rows;
        format!(
            "--prefill {given} is estimated to prefill long prompts {percent:.0}% slower than chunks of {rows}"
        )
    })
}

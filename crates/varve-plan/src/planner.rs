//! Turns options into a plan.

use std::sync::Arc;

use varve_device::{MAX_GENERATED_ROWS, PAGE_TOKENS, Program, StageSpec};

use crate::budget::{share_ram, tier_notes};
use crate::card::{Fit, fit};
use crate::sequences::{Room, room};
use crate::split::{Seat, layer_ranges, seats};
use crate::{Gpus, Hardware, Options, Plan, PlanError, RamBudget, StagePlan};

const DEFAULT_CONTEXT: usize = 32768;
/// Of streamed KV, per layer: 16 times what a token attends to.
const RESIDENT_CELLS: usize = 32768;
const MOST_PROMPT_ROWS: usize = 32768;
const MOST_THREADS: usize = 1024;
const CPU_PROMPT_ROWS: usize = 512;
/// Other clients wait for a whole step.
const SHARED_CPU_PROMPT_ROWS: usize = 192;
/// Chunks to try on a card, best first. Streaming the experts costs a chunk the same whatever its size.
const CARD_PROMPT_ROWS: [usize; 7] = [8192, 4096, 2048, 1024, 512, 128, 32];

/// Decides where every byte of the model lives.
pub fn plan(program: &Arc<Program>, hardware: &Hardware, options: &Options) -> Result<Plan, PlanError> {
    check(program, options)?;
    let mut notes = Vec::new();
    let seats = seats(hardware, options, &mut notes)?;
    let max_context = options.max_context.unwrap_or(program.context_length.min(DEFAULT_CONTEXT));
    let Room { sequences, pages, window } = room(program, &seats, options, max_context)?;
    let weights: Vec<_> = if seats.is_empty() {
        vec![1; options.layer_split.len() + 1]
    } else {
        seats.iter().map(|seat| seat.bytes).collect()
    };
    let ranges = layer_ranges(program.layers.len(), &weights, &options.layer_split)?;
    let specs = |prompt_rows: usize| -> Vec<_> {
        let prompt_rows = prompt_rows.min(sequences * max_context);
        ranges
            .iter()
            .map(|layers| StageSpec {
                layers: layers.clone(),
                sequences,
                max_context,
                pages,
                prompt_rows,
                window,
            })
            .collect()
    };

    let stages: Vec<_> = if seats.is_empty() {
        if options.gpus == Gpus::Auto {
            notes.push("no NVIDIA card was found, so the model runs on the CPU".into());
        }
        if !options.vram_limit_mib.is_empty()
            || options.expert_cache.is_some()
            || options.pcie_frac.is_some()
            || options.kv_resident.is_some()
            || options.ram_budget != RamBudget::Auto
        {
            notes.push(
                "options for VRAM, the expert cache and the RAM budget have no effect on the CPU".into(),
            );
        }
        let specs = specs(options.prefill.unwrap_or(if options.concurrent {
            SHARED_CPU_PROMPT_ROWS
        } else {
            CPU_PROMPT_ROWS
        }));
        specs.into_iter().map(|spec| StagePlan { spec, card: None }).collect()
    } else {
        on_cards(program, hardware, &seats, options, specs)?
    };
    notes.extend(tier_notes(&stages));
    Ok(Plan { stages, threads: options.threads.unwrap_or(hardware.cores), notes })
}

/// Streams KV if the user says so, or if a long context would otherwise push experts out of VRAM.
fn on_cards(
    program: &Arc<Program>,
    hardware: &Hardware,
    seats: &[Seat],
    options: &Options,
    specs: impl Fn(usize) -> Vec<StageSpec>,
) -> Result<Vec<StagePlan>, PlanError> {
    let attempt = |rows: usize, resident_cells: Option<usize>| {
        let fits = specs(rows)
            .into_iter()
            .zip(seats)
            .map(|(spec, &seat)| fit(program, &spec, seat, options, resident_cells));
        let mut fits = fits.collect::<Result<Vec<_>, _>>()?;
        share_ram(&mut fits, hardware, options.ram_budget)?;
        Ok((rows, fits))
    };
    let cells = specs(1)[0].pages * PAGE_TOKENS;
    let mut indexers = program.layers.iter().filter_map(|layer| layer.attention()?.indexer.as_ref());
    let least =
        indexers.next().map_or(usize::MAX, |indexer| 2 * indexer.budget_blocks * indexer.block_tokens);
    let with = |resident_cells| best_chunk(options, |rows| attempt(rows, resident_cells));
    let (rows, fits) = match options.kv_resident {
        _ if cells <= least => with(None),
        Some(resident) if resident == 0 || resident >= cells => with(None),
        Some(resident) if resident < least => Err(PlanError::refused(
            "--kv-resident",
            format!("expected at least {least} cells, twice what a token attends to"),
        )),
        Some(resident) => with(Some(resident)),
        None => match with(None) {
            Ok(whole) if whole.1.iter().all(Fit::holds_all) => Ok(whole),
            whole if cells < 2 * RESIDENT_CELLS.max(least) => whole,
            whole => with(Some(RESIDENT_CELLS.max(least))).or_else(|error| whole.map_err(|_| error)),
        },
    }?;
    Ok(specs(rows)
        .into_iter()
        .zip(fits)
        .map(|(spec, fit)| StagePlan { spec, card: Some(fit.plan) })
        .collect())
}

type Attempt = Result<(usize, Vec<Fit>), PlanError>;

/// The largest prompt chunk that leaves every cache room, or else the largest that fits at all. A chunk whose loan
/// alone sends experts to the file is too large.
fn best_chunk(options: &Options, attempt: impl Fn(usize) -> Attempt) -> Attempt {
    let sizes = options.prefill.as_ref().map_or(&CARD_PROMPT_ROWS[..], std::slice::from_ref);
    let needs_file = |fits: &[Fit]| fits.iter().any(|fit| fit.plan.file_bytes > 0);
    let mut best = attempt(sizes[0]);
    for &rows in &sizes[1..] {
        // Below 2,048 rows a prompt loses more than the cache gains.
        if best.as_ref().is_ok_and(|(_, fits)| rows < 2048 || fits.iter().all(|fit| fit.is_roomy)) {
            break;
        }
        best = attempt(rows);
    }
    if best.as_ref().is_ok_and(|(_, fits)| needs_file(fits)) {
        let mut smaller = sizes[1..].iter().filter(|&&rows| rows >= 512).map(|&rows| attempt(rows));
        return smaller
            .find(|attempt| attempt.as_ref().is_ok_and(|(_, fits)| !needs_file(fits)))
            .unwrap_or(best);
    }
    best
}

fn check(program: &Program, options: &Options) -> Result<(), PlanError> {
    let counts = [
        ("--threads", options.threads, MOST_THREADS),
        ("--prefill", options.prefill, MOST_PROMPT_ROWS),
        ("--batch", options.batch, MAX_GENERATED_ROWS),
        ("--spec or --step", options.window, MAX_GENERATED_ROWS),
        ("--max-context", options.max_context, program.context_length),
    ];
    for (option, value, most) in counts {
        if let Some(value) = value.filter(|value| !(1..=most).contains(value)) {
            return Err(PlanError::refused(option, format!("expected 1 to {most}, got {value}")));
        }
    }
    match options.pcie_frac {
        Some(share) if !(0.0..=1.0).contains(&share) => {
            Err(PlanError::refused("--pcie-frac", format!("expected 0 to 1, got {share}")))
        }
        _ => Ok(()),
    }
}

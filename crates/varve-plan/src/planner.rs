//! Turns options into a plan.

use std::sync::Arc;

use varve_device::{MAX_GENERATED_ROWS, Program, StageSpec};

use crate::card::{Fit, fit};
use crate::sequences::{Room, room};
use crate::split::{Seat, layer_ranges, seats};
use crate::{Gpus, Hardware, Options, Plan, PlanError, StagePlan};

const DEFAULT_CONTEXT: usize = 32768;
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

    let stages = if seats.is_empty() {
        if options.gpus == Gpus::Auto {
            notes.push("no NVIDIA card was found, so the model runs on the CPU".into());
        }
        if !options.vram_limit_mib.is_empty() || options.expert_cache.is_some() || options.pcie_frac.is_some()
        {
            notes.push("options for VRAM and the expert cache have no effect on the CPU".into());
        }
        let specs = specs(options.prefill.unwrap_or(if options.concurrent {
            SHARED_CPU_PROMPT_ROWS
        } else {
            CPU_PROMPT_ROWS
        }));
        specs.into_iter().map(|spec| StagePlan { spec, card: None }).collect()
    } else {
        on_cards(program, &seats, options, specs)?
    };
    Ok(Plan { stages, threads: options.threads.unwrap_or(hardware.cores), notes })
}

/// Takes the largest prompt chunk that leaves every cache room, or else the largest that fits at all.
fn on_cards(
    program: &Arc<Program>,
    seats: &[Seat],
    options: &Options,
    specs: impl Fn(usize) -> Vec<StageSpec>,
) -> Result<Vec<StagePlan>, PlanError> {
    let attempt = |rows: usize| -> Result<(bool, Vec<StagePlan>), PlanError> {
        let (mut all_roomy, mut stages) = (true, Vec::new());
        for (spec, &seat) in specs(rows).into_iter().zip(seats) {
            let Fit { plan, is_roomy } = fit(program, &spec, seat, options)?;
            all_roomy &= is_roomy;
            stages.push(StagePlan { spec, card: Some(plan) });
        }
        Ok((all_roomy, stages))
    };
    let sizes = options.prefill.as_ref().map_or(&CARD_PROMPT_ROWS[..], std::slice::from_ref);
    let mut best = attempt(sizes[0]);
    for &rows in &sizes[1..] {
        // Below 2,048 rows a prompt loses more than the cache gains.
        if best.as_ref().is_ok_and(|(is_roomy, _)| *is_roomy || rows < 2048) {
            break;
        }
        best = attempt(rows);
    }
    Ok(best?.1)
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

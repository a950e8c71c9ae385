//! Turns options into a plan.

use varve_device::{PAGE_TOKENS, Program, StageSpec};

use crate::{Hardware, Options, Plan, PlanError, StagePlan};

/// Decides where every byte of the model lives.
pub fn plan(program: &Program, hardware: &Hardware, options: &Options) -> Result<Plan, PlanError> {
    let sequences = options.batch.unwrap_or(1);
    let max_context = options.max_context.unwrap_or(program.context_length.min(32768));
    let spec = StageSpec {
        layers: 0..program.layers.len(),
        sequences,
        max_context,
        pages: sequences * max_context.div_ceil(PAGE_TOKENS),
        prompt_rows: options.prefill.unwrap_or(512),
        window: options.window.unwrap_or(1),
    };
    let threads = options.threads.unwrap_or(hardware.cores);
    Ok(Plan { stages: vec![StagePlan { spec, card: None }], threads, notes: Vec::new() })
}

//! A row's logits do not depend on how steps, slots, pages and stages are arranged.

use std::ops::Range;
use std::sync::Arc;

use varve_cpu::{CpuDevice, Pool};
use varve_device::{
    Device, DeviceError, LogitsRequest, LogitsResult, LogitsSelection, Phase, Program, Run, StageSpec, Step,
};
use varve_model::testing::Blueprint;
use varve_quant::random_values;

/// More than two pages, and far more than the indexer's budget.
const TOKENS: usize = 140;

/// Heads that are no multiple of any vector length, and counts that divide nothing.
fn programs() -> [Arc<Program>; 2] {
    let odd = Blueprint {
        hidden: 48,
        heads: 10,
        head_size: 24,
        state_size: 75,
        indexer_heads: 5,
        indexer_size: 20,
        streams: 3,
        ..Blueprint::qwen4exp()
    };
    [odd.model().program, Blueprint::granitemoe().model().program]
}

fn stage(program: &Arc<Program>, layers: Range<usize>, threads: usize) -> CpuDevice {
    let spec =
        StageSpec { layers, sequences: 2, max_context: TOKENS, pages: 6, prefill_rows: TOKENS, window: 4 };
    CpuDevice::new(program.clone(), spec, Arc::new(Pool::new(threads).unwrap())).unwrap()
}

/// Each run comes with the seed that stands for its sequence's tokens.
fn step(program: &Program, runs: &[(u64, Run)]) -> Step {
    let mut step = Step::default();
    for (seed, run) in runs {
        for token in run.start..run.start + run.rows {
            let values = |count| random_values(count, seed << 32 | token as u64, 1.0);
            step.logits_requests.push(LogitsRequest { row: step.rows(), selection: LogitsSelection::Logits });
            step.positions.push([token as u32; 3]);
            step.input.extend(values(program.hidden));
            step.ngram.extend(values(program.ngram_table.as_ref().map_or(0, |table| table.width())));
        }
        step.runs.push(run.clone());
    }
    step
}

fn through(stages: &mut [CpuDevice], mut step: Step) -> Vec<LogitsResult> {
    let mut logits_results = Vec::new();
    for stage in stages {
        let output = stage.run(&step).unwrap();
        step.input = output.residual;
        logits_results = output.logits_results;
    }
    logits_results
}

fn run(slot: usize, phase: Phase, tokens: Range<usize>, pages: [u32; 3]) -> Run {
    Run { slot, phase, start: tokens.start, rows: tokens.len(), drafts: 0, pages: pages.into() }
}

#[test]
fn sequences_that_share_steps_on_two_stages_equal_each_alone() {
    for program in programs() {
        let whole =
            |seed, slot, pages| step(&program, &[(seed, run(slot, Phase::Prefill, 0..TOKENS, pages))]);
        let alone = |seed| through(&mut [stage(&program, 0..4, 1)], whole(seed, 0, [0, 1, 2]));
        let expected = [alone(1), alone(2)];
        assert_ne!(expected[0], expected[1]);

        let mut stages = [stage(&program, 0..1, 2), stage(&program, 1..4, 3)];
        // Other sequences leave their state in both slots and in every page.
        through(&mut stages, whole(3, 0, [0, 1, 2]));
        through(&mut stages, whole(4, 1, [3, 4, 5]));
        let mut got = [Vec::new(), Vec::new()];
        while got[0].len() < TOKENS {
            let next = |sequence: usize, rows| got[sequence].len()..TOKENS.min(got[sequence].len() + rows);
            let first = run(1, Phase::Decode, next(0, 3), [5, 0, 3]);
            let second = run(0, Phase::Prefill, next(1, 11), [2, 4, 1]);
            let runs: Vec<_> =
                [(1, first), (2, second)].into_iter().filter(|(_, run)| run.rows > 0).collect();
            let mut logits_results = through(&mut stages, step(&program, &runs));
            got[1].extend(logits_results.split_off(runs[0].1.rows));
            got[0].extend(logits_results);
        }
        assert!(got == expected);
    }
}

#[test]
fn a_value_that_is_not_finite_reaches_the_logits() {
    for (program, bad) in programs().into_iter().zip([f32::NAN, 1e30]) {
        let mut step = step(&program, &[(1, run(0, Phase::Prefill, 0..1, [0, 1, 2]))]);
        step.input[5] = bad;
        let logits_results = through(&mut [stage(&program, 0..4, 1)], step);
        assert!(
            matches!(&logits_results[..], [LogitsResult::Logits(logits)] if logits.iter().all(|logit| logit.is_nan()))
        );
    }
}

#[test]
fn a_step_outside_the_stage_is_an_error() {
    let program = Blueprint::granitemoe().model().program;
    let step = step(&program, &[(1, run(0, Phase::Prefill, 0..1, [6, 1, 2]))]);
    assert!(matches!(stage(&program, 0..4, 1).run(&step), Err(DeviceError::InvalidStep(_))));
}

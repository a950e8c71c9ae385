//! Runs small random models on a GPU and on the CPU.

use anyhow::{Result, ensure};
use varve_engine::{Engine, Event, Feed, GpuSelection, Options, ScoreRequest};
use varve_model::testing::Blueprint;
use varve_quant::Format;

use crate::home;

const TOKENS: u32 = 40;
/// Dense layers round differently on the two. A wrong kernel is off by about 1.
const TOLERANCE: f32 = 0.05;

type Logits = Vec<Vec<f32>>;

/// A cache that is too small, and the routes of its misses.
struct Misses {
    slots: usize,
    pcie_frac: f32,
    prefetch: usize,
}

const SHARED: Misses = Misses { slots: 3, pcie_frac: 0.5, prefetch: 0 };
const FETCHED_AHEAD: Misses = Misses { slots: 9, pcie_frac: 0.0, prefetch: 2 };

/// Describes the agreement, or fails with the first disagreement.
pub fn run(gpu: usize) -> Result<String> {
    let gate_up_formats = vec![Format::Iq2S, Format::Q4K];
    let flash_next = Blueprint { hidden: 256, layers: 2, gate_up_formats, ..Blueprint::qwen4exp() };
    let mut worst = 0.0f32;
    for blueprint in [flash_next, Blueprint { layers: 2, ..Blueprint::granitemoe() }] {
        let name = blueprint.architecture;
        let on_gpu = || GpuSelection::List(vec![gpu]);
        let all_cached = logits(&blueprint, on_gpu(), None)?;
        ensure!(
            logits(&blueprint, on_gpu(), Some(SHARED))? == all_cached,
            "{name:?}: the GPU and the CPU compute experts differently"
        );
        ensure!(
            logits(&blueprint, on_gpu(), Some(FETCHED_AHEAD))? == all_cached,
            "{name:?}: experts that are fetched ahead arrive wrong; --prefetch 0 avoids that"
        );
        for (got, expected) in all_cached.iter().zip(&logits(&blueprint, GpuSelection::None, None)?) {
            let error = median_error(got, expected);
            ensure!(error <= TOLERANCE, "{name:?}: the GPU's logits are {:.1}% off the CPU's", 100.0 * error);
            worst = worst.max(error);
        }
    }
    Ok(format!("experts equal the CPU's bit for bit, and logits are within {:.1}%", 100.0 * worst))
}

/// Returns the logits of the same tokens, first through prefill and then through decode.
fn logits(blueprint: &Blueprint, gpus: GpuSelection, misses: Option<Misses>) -> Result<[Logits; 2]> {
    let mut options = Options::default();
    options.plan.gpus = gpus;
    if let Some(Misses { slots, pcie_frac, prefetch }) = misses {
        options.plan.expert_cache = Some(slots);
        options.plan.pcie_frac = Some(pcie_frac);
        options.plan.prefetch = Some(prefetch);
    }
    options.plan.max_context = Some(TOKENS as usize);
    options.plan.window = Some(1);
    options.machine.kernel_cache = home::folder().map(|home| home.join("kernels"));
    let engine = Engine::start(blueprint.model(), &options, &|_| {})?;
    let run = |feed| -> Result<Logits> {
        let tokens = (0..TOKENS).map(|index| index * index % 251).collect();
        let mut rows = Vec::new();
        for event in engine.logits(ScoreRequest::new(tokens, feed))? {
            if let Event::Logits(row) = event? {
                rows.push(row);
            }
        }
        Ok(rows)
    };
    Ok([run(Feed::Prefill)?, run(Feed::Decode(1))?])
}

/// The median over the rows, because a rounding now and then changes a row's choice of experts.
fn median_error(got: &Logits, expected: &Logits) -> f32 {
    let error = |(got, expected): (&Vec<f32>, &Vec<f32>)| {
        let difference: f32 = got.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
        (difference / expected.iter().map(|logit| logit * logit).sum::<f32>()).sqrt()
    };
    let mut errors: Vec<f32> = got.iter().zip(expected).map(error).collect();
    errors.sort_by(f32::total_cmp);
    errors.get(errors.len() / 2).copied().unwrap_or(f32::NAN)
}

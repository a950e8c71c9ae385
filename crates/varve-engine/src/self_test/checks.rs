//! What the self-test compares. Each op of two small random models runs as a stage of its own, so that a difference
//! points at few kernels.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use varve_device::{Body, Device, Phase, Program};
use varve_gpu::GpuBackend;
use varve_model::testing::Blueprint;
use varve_quant::Format;

use super::rig::{Feed, Misses, Rig, Rows, WINDOW};
use crate::Result;
use crate::guard::catch_panic;

/// Dense products round differently on the two, by about a tenth of this. A wrong kernel is off by about 1.
const TOLERANCE: f32 = 0.05;

/// Each power of two of decode rows has kernels of its own, and is judged by itself, since a check forgives a few rows.
const FEEDS: [Feed; 7] = [
    Feed { name: "long prefill", phase: Phase::Prefill, steps: &[100] },
    Feed { name: "short prefill", phase: Phase::Prefill, steps: &[13, 7] },
    Feed { name: "decode", phase: Phase::Decode, steps: &[1; 20] },
    Feed { name: "decode of 2 rows", phase: Phase::Decode, steps: &[2; 10] },
    Feed { name: "decode of 4 rows", phase: Phase::Decode, steps: &[4; 5] },
    Feed { name: "decode of 7 rows", phase: Phase::Decode, steps: &[7; 3] },
    Feed { name: "decode of 10 rows", phase: Phase::Decode, steps: &[WINDOW; 2] },
];

/// The outcome of one comparison.
pub struct Check {
    pub name: String,
    /// Relative. It is infinite for results that are no numbers, and NaN if there are none.
    pub error: f32,
    tolerance: f32,
    /// The kernels that it ran.
    pub kernels: BTreeSet<String>,
}

impl Check {
    pub fn has_passed(&self) -> bool {
        self.error <= self.tolerance
    }

    /// Whether it ended without results. The GPU may then be lost, and would fail every later check too.
    fn is_fault(&self) -> bool {
        self.error.is_nan()
    }
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Check { name, error, tolerance, kernels } = self;
        let mark = if self.has_passed() { "ok" } else { "WRONG" };
        let kernels = Vec::from_iter(kernels.iter().map(String::as_str)).join(" ");
        write!(f, "{mark:6}{name}: off by {error:.1e}, of {tolerance} allowed; {kernels}")
    }
}

pub fn run_all(backend: &GpuBackend, gpu: usize) -> Result<Vec<Check>> {
    // Layer 1 has attention and the n-gram table, layer 2 has DeltaNet, and layer 3 ends with the head.
    let flash_next = Blueprint {
        hidden: 256,
        experts: 4,
        experts_used: 2,
        gate_up_formats: vec![Format::Iq2S, Format::Q4K],
        ..Blueprint::qwen4exp()
    };
    let flash_next = flash_next.model().program;
    let granite = Blueprint { layers: 3, ..Blueprint::granitemoe() }.model().program;

    // This stage comes first, because it has most of the kernels and compiles them side by side.
    let whole_layers = Rig::new(Arc::clone(&flash_next), 1..3)?;
    let placements = guard("two whole layers", || check_placements(backend, gpu, &whole_layers))?;
    if placements.iter().any(Check::is_fault) {
        return Ok(placements);
    }
    let is_attention = |body: &Body| matches!(body, Body::Attention(_));
    let ops = [
        ("the head", isolate(&flash_next, 3, false, |_| false)?),
        ("the n-gram table", isolate(&flash_next, 1, true, |_| false)?),
        ("DeltaNet", isolate(&flash_next, 2, false, |body| matches!(body, Body::DeltaNet(_)))?),
        ("dense attention", isolate(&granite, 1, false, is_attention)?),
        ("sparse attention", isolate(&flash_next, 1, false, is_attention)?),
        ("routing", isolate(&flash_next, 2, false, |body| matches!(body, Body::Moe(_)))?),
    ];
    let mut checks = Vec::new();
    for (op, rig) in ops {
        checks.extend(guard(op, || check_op(backend, gpu, op, &rig))?);
        if checks.iter().any(Check::is_fault) {
            break;
        }
    }
    // The error names the first check that has failed, and a single op says more than the layers that it is part of.
    checks.extend(placements);
    Ok(checks)
}

/// A wrong kernel may also fault, or hand the host an index that is out of range. Either is a failed check.
fn guard(what: &str, run: impl FnOnce() -> Result<Vec<Check>>) -> Result<Vec<Check>> {
    let cause = match catch_panic(run) {
        Ok(Err(error)) if error.is_lost_device() => error.to_string(),
        Ok(outcome) => return outcome,
        Err(panic) => panic,
    };
    Ok(vec![Check {
        name: format!("{what} ({cause})"),
        error: f32::NAN,
        tolerance: 0.0,
        kernels: BTreeSet::new(),
    }])
}

fn check_op(backend: &GpuBackend, gpu: usize, op: &str, rig: &Rig) -> Result<Vec<Check>> {
    let mut on_gpu = rig.gpu(backend, gpu, None)?;
    let mut on_cpu = rig.cpu()?;
    let check = |feed: Feed| {
        let (got, launches) = run_profiled(rig, &mut *on_gpu, feed)?;
        Ok(Check {
            name: format!("{op} in {}", feed.name),
            error: usual_error(&got, &rig.run(&mut *on_cpu, feed)?),
            tolerance: TOLERANCE,
            kernels: launches.iter().map(|launch| kernel_of(launch)).collect(),
        })
    };
    FEEDS.into_iter().map(check).collect()
}

/// One layer with only some of its parts.
fn isolate(model: &Program, layer: usize, keeps_ngram: bool, keeps: fn(&Body) -> bool) -> Result<Rig> {
    let mut program = model.clone();
    program.layers[layer].ngram.take_if(|_| !keeps_ngram);
    program.layers[layer].blocks.retain(|block| keeps(&block.body));
    Rig::new(Arc::new(program), layer..layer + 1)
}

/// Experts must give the same bits from VRAM, over PCIe and on the CPU.
fn check_placements(backend: &GpuBackend, gpu: usize, rig: &Rig) -> Result<Vec<Check>> {
    let mut all_cached = rig.gpu(backend, gpu, None)?;
    let expected = FEEDS.iter().map(|&feed| run_profiled(rig, &mut *all_cached, feed));
    let expected = expected.collect::<Result<Vec<_>>>()?;
    drop(all_cached);
    let mut checks = Vec::new();
    for (route, misses) in [
        ("experts on the CPU", Misses { slots: 0, pcie_frac: 0.0, prefetch: 0 }),
        ("experts over PCIe", Misses { slots: 4, pcie_frac: 0.5, prefetch: 2 }),
    ] {
        let mut device = rig.gpu(backend, gpu, Some(misses))?;
        for (feed, (expected, launches)) in FEEDS.into_iter().zip(&expected) {
            let error = row_errors(&rig.run(&mut *device, feed)?, expected).last().copied();
            // All else has run alike on both sides, so only the experts can be at fault.
            let of_experts = launches.iter().filter(|launch| launch.contains("experts"));
            checks.push(Check {
                name: format!("{route} in {}", feed.name),
                error: error.unwrap_or(f32::INFINITY),
                tolerance: 0.0,
                kernels: of_experts.map(|launch| kernel_of(launch)).collect(),
            });
        }
    }
    Ok(checks)
}

/// A profile names a launch by its kernel, which a colon and what it works on may follow.
fn kernel_of(launch: &str) -> String {
    launch.split(':').next().unwrap_or(launch).to_owned()
}

fn run_profiled(rig: &Rig, device: &mut dyn Device, feed: Feed) -> Result<(Rows, Vec<String>)> {
    device.set_profiling(true);
    let rows = rig.run(device, feed)?;
    Ok((rows, device.take_profile().into_iter().map(|time| time.name).collect()))
}

/// The error that three quarters of the rows stay within. In the others a rounding may have changed the choice of an
/// expert, or of the tokens to attend to. No row may be NaN or infinite.
fn usual_error(got: &Rows, expected: &Rows) -> f32 {
    let errors = row_errors(got, expected);
    if errors.last().is_some_and(|worst| worst.is_finite()) {
        errors[errors.len() * 3 / 4]
    } else {
        f32::INFINITY
    }
}

/// The length of each row's difference over the length of what is expected, in rising order.
fn row_errors(got: &Rows, expected: &Rows) -> Vec<f32> {
    let error = |(got, expected): (&Vec<f32>, &Vec<f32>)| {
        let difference: f32 = got.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
        let error = (difference / expected.iter().map(|value| value * value).sum::<f32>()).sqrt();
        if error.is_nan() { f32::INFINITY } else { error }
    };
    let mut errors: Vec<f32> = got.iter().zip(expected).map(error).collect();
    errors.sort_by(f32::total_cmp);
    errors
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_few_rows_may_differ_but_none_may_be_nan() {
        let error_of =
            |values: [f32; 8]| usual_error(&values.map(|value| vec![value]).to_vec(), &vec![vec![1.0]; 8]);
        assert_eq!(error_of([1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.25, 9.0]), 0.25);
        assert_eq!(error_of([1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 3.0, 3.0]), 2.0);
        assert_eq!(error_of([1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, -f32::NAN]), f32::INFINITY);
    }
}

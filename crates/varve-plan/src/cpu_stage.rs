//! Layers on the CPU: all of a model's, or the first of a dense model that does not fit its GPUs.

use std::sync::Arc;

use varve_device::{Backend, Program, StageShape, StageSpec};

use crate::cost::{CpuCost, CpuStageCost, Workload};
use crate::needs::first_where;
use crate::ram::{conversation_bytes, usable_ram};
use crate::split::usual_reserve;
use crate::{Gpu, Hardware, PlanError, PlanOptions};

const PREFILL_ROWS: usize = 512;
/// A server takes smaller chunks on the CPU, because its other clients wait for the whole step.
const SHARED_PREFILL_ROWS: usize = 192;

/// The usual prefill chunk of a plan that has layers on the CPU.
pub fn prefill_rows(options: &PlanOptions) -> usize {
    if options.concurrent { SHARED_PREFILL_ROWS } else { PREFILL_ROWS }
}

/// The KV and recurrent state of the layers of `spec`.
pub fn state_bytes(
    program: &Arc<Program>,
    backend: &dyn Backend,
    spec: &StageSpec,
) -> Result<u64, PlanError> {
    Ok(backend.footprint(StageShape::new(program, spec))?.state_bytes)
}

/// The cost of the first `layers` layers, whose `state_bytes` leave less RAM to their weights.
pub fn cost<'a>(
    workload: &'a Workload,
    layers: usize,
    state_bytes: u64,
    hardware: &'a Hardware,
    options: &PlanOptions,
) -> CpuStageCost<'a> {
    let work = workload.of(&(0..layers));
    let page_cache = usable_ram(hardware.ram_bytes).saturating_sub(state_bytes + conversation_bytes(options));
    let absent = ((workload.weight_bytes(&(0..layers)) as f64 - page_cache as f64)
        / work.routed.bytes.max(1.0))
    .clamp(0.0, 1.0);
    CpuStageCost {
        cpu: CpuCost::new(hardware, options.threads.unwrap_or(hardware.cores)),
        workload,
        work,
        absent,
    }
}

/// The PC that an automatic number of CPU layers is chosen for.
///
/// A layer rounds differently on the CPU, so the number should not follow every window that is opened or closed. What
/// other programs hold of a GPU therefore counts in whole steps of its usual reserve, and as one step at least.
pub fn steady(hardware: &Hardware) -> Hardware {
    let mut steady = hardware.clone();
    for gpu in &mut steady.gpus {
        let context_bytes = Gpu::usual_context_bytes(gpu.rates.sm_count);
        let idle_bytes = gpu.total_bytes.saturating_sub(context_bytes);
        let held_bytes =
            idle_bytes.saturating_sub(gpu.free_bytes).max(1).next_multiple_of(usual_reserve(gpu));
        gpu.free_bytes = idle_bytes.saturating_sub(held_bytes);
        gpu.context_bytes = gpu.context_bytes.max(context_bytes);
    }
    steady
}

/// The fewest CPU layers, from 1 on, with which `try_plan` succeeds. At least one of the `layers` stays on a GPU.
pub fn fewest_layers<T>(
    layers: usize,
    try_plan: impl Fn(usize) -> Result<T, PlanError>,
) -> Option<(usize, T)> {
    let mut found = None;
    // A refusal means too many, since each GPU and each given cut needs a layer.
    first_where(layers - 1, |below| match try_plan(below + 1) {
        Ok(plan) => {
            found = Some((below + 1, plan));
            true
        }
        Err(error) => !matches!(error, PlanError::DoesNotFit(_)),
    });
    found
}

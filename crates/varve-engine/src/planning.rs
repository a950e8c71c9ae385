//! Runs the planner, and measures the disk if the plan turns out to depend on it. Also plans again for a running engine.

use std::sync::{Arc, Mutex};

use varve_cpu::CpuBackend;
use varve_device::{Backend, Program};
use varve_plan::{Backends, Hardware, Plan, PlanOptions};

use crate::Result;
use crate::threads::lock;

/// Enters the disk's speed in `hardware` if it had to be measured.
pub fn plan(
    program: &Arc<Program>,
    backends: Backends,
    hardware: &mut Hardware,
    options: &PlanOptions,
) -> Result<Plan> {
    let plan = varve_plan::plan(program, backends, hardware, options)?;
    if hardware.disk_bytes_per_s.is_none() && plan.gpus().any(|gpu| gpu.file_bytes > 0) {
        hardware.disk_bytes_per_s = varve_memory::measure_disk(program);
        if hardware.disk_bytes_per_s.is_some() {
            return Ok(varve_plan::plan(program, backends, hardware, options)?);
        }
    }
    Ok(plan)
}

/// Tells what a running engine's plan would be with other options, on the hardware as it was at that engine's start.
pub struct Replanner {
    /// What the engine was planned for.
    pub hardware: Hardware,
    /// What it was planned with.
    pub options: PlanOptions,
    program: Arc<Program>,
    gpu: Arc<dyn Backend>,
    /// A plan takes some tenths of a second, and a monitor asks the same every second.
    answers: Mutex<Vec<(PlanOptions, Option<Arc<Plan>>)>>,
}

impl Replanner {
    pub(crate) fn new(
        program: &Arc<Program>,
        gpu: &Arc<dyn Backend>,
        hardware: Hardware,
        options: PlanOptions,
    ) -> Self {
        Replanner {
            hardware,
            options,
            program: Arc::clone(program),
            gpu: Arc::clone(gpu),
            answers: Mutex::default(),
        }
    }

    /// `None` if the planner refuses the options. The KV format must be the engine's own.
    pub fn plan(&self, options: &PlanOptions) -> Option<Arc<Plan>> {
        let mut answers = lock(&self.answers);
        if let Some((_, answer)) = answers.iter().find(|(asked, _)| asked == options) {
            return answer.clone();
        }
        let backends = Backends { cpu: &CpuBackend::default(), gpu: &self.gpu };
        let answer = varve_plan::plan(&self.program, backends, &self.hardware, options).ok().map(Arc::new);
        answers.push((options.clone(), answer.clone()));
        answer
    }
}

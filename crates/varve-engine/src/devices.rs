//! Surveys the machine, asks the planner, and builds one device per stage.

use std::sync::Arc;

use varve_cpu::{CpuDevice, Pool};
use varve_device::{Device, Program};
use varve_plan::{Hardware, Options, Plan};

use crate::{Error, Loading, Result};

/// The plan, and a device for each of its stages.
pub fn build(
    program: &Arc<Program>,
    options: &Options,
    progress: &(dyn Fn(Loading) + Sync),
) -> Result<(Plan, Vec<Box<dyn Device>>)> {
    let hardware = Hardware { cores: varve_cpu::physical_cores(), cards: Vec::new() };
    let plan = varve_plan::plan(program, &hardware, options)?;
    let pool = Arc::new(Pool::new(plan.threads).map_err(Error::system("start the CPU workers"))?);
    let mut devices: Vec<Box<dyn Device>> = Vec::new();
    for stage in &plan.stages {
        devices.push(Box::new(CpuDevice::new(Arc::clone(program), stage.spec.clone(), Arc::clone(&pool))?));
        progress(Loading {
            task: "starting stages",
            done: devices.len() as u64,
            total: plan.stages.len() as u64,
        });
    }
    Ok((plan, devices))
}

/// The most VRAM that the process holds, over all its cards.
pub fn peak_vram_bytes(plan: &Plan) -> u64 {
    plan.stages.iter().filter_map(|stage| stage.card.as_ref()).map(|card| card.vram_bytes).sum()
}

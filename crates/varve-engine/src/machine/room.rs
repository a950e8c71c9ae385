//! Keeps account of what the running engines hold, and decides whether another model fits beside them.

use std::cell::LazyCell;
use std::sync::{Arc, Mutex, Weak};

use varve_model::Model;
use varve_plan::{GpuPlan, Hardware, Plan};

use super::Machine;
use crate::threads::lock;
use crate::{Engine, Options, Result, engine};

/// A model fits beside others only if the planner expects its turns to take at most this much longer than alone.
const MAX_SLOWDOWN: f64 = 1.05;

/// The memory that an engine holds. It counts as taken for as long as this exists.
pub type Grant = Arc<Plan>;

#[derive(Default)]
pub struct Grants(Mutex<Vec<Weak<Plan>>>);

impl Grants {
    pub fn all(&self) -> Vec<Grant> {
        lock(&self.0).iter().filter_map(Weak::upgrade).collect()
    }
}

impl Machine {
    /// Records what a new engine holds.
    pub(crate) fn grant(&self, mut plan: Plan) -> Grant {
        // The planner has counted the other engines' VRAM as a part of the context; see `set_aside`.
        let others = self.grants.all();
        for gpu in plan.stages.iter_mut().flat_map(|stage| &mut stage.gpu) {
            let others_bytes = others.iter().map(|other| vram_bytes(other, gpu.index)).sum();
            gpu.context_bytes = gpu.context_bytes.saturating_sub(others_bytes);
        }
        let grant = Arc::new(plan);
        *lock(&self.grants.0) = others.iter().chain([&grant]).map(Arc::downgrade).collect();
        grant
    }

    /// The plan that a model would get with no other engine running.
    pub fn plan_alone(&self, model: &Model, options: &Options) -> Result<Plan> {
        let (mut hardware, _) = self.survey(&options.plan.gpus)?;
        self.grants.all().iter().for_each(|plan| give_back(&mut hardware, plan));
        engine::plan(model.clone(), &hardware, options)
    }

    /// Which of the running `engines` must stop so that a model gets the context, the slots and nearly the speed that
    /// it would get alone. They are given up in their order, and the result has their indices. It is an error if the
    /// model could not run alone either.
    pub fn engines_in_the_way(
        &self,
        model: &Model,
        options: &Options,
        engines: &[&Engine],
    ) -> Result<Vec<usize>> {
        let (hardware, _) = self.survey(&options.plan.gpus)?;
        let mut model = model.clone();
        engine::prepare(&mut model, options)?;
        let hardware_without = |stopped: &[usize]| {
            let mut hardware = hardware.clone();
            let is_stopped =
                |plan: &&Grant| stopped.iter().any(|&index| Arc::ptr_eq(plan, &engines[index].plan));
            let grants = self.grants.all();
            grants.iter().filter(is_stopped).for_each(|plan| give_back(&mut hardware, plan));
            grants.iter().filter(|plan| !is_stopped(plan)).for_each(|plan| set_aside(&mut hardware, plan));
            hardware
        };
        let fits = |stopped: &[usize]| {
            varve_plan::fits(&model.program, self.backends(), &hardware_without(stopped), &options.plan)
        };
        let plan_without = |stopped: &[usize]| {
            varve_plan::plan(&model.program, self.backends(), &hardware_without(stopped), &options.plan)
        };
        let all: Vec<usize> = (0..engines.len()).collect();
        // A whole plan takes some tenths of a second, which a swap would feel. So one is made only where it is needed.
        if !fits(&all) {
            plan_without(&all)?;
        }
        let alone = LazyCell::new(|| plan_without(&all));
        let mut stopped = all.clone();
        // Each engine is spared if it can be, the dearest first.
        for index in (0..engines.len()).rev() {
            let fewer: Vec<usize> = stopped.iter().copied().filter(|&other| other != index).collect();
            if fits(&fewer)
                && let (Ok(beside), Ok(alone)) = (plan_without(&fewer), &*alone)
                && is_as_good(&beside, alone)
                && (beside.fits_ram(&hardware_without(&fewer)) || !alone.fits_ram(&hardware_without(&all)))
            {
                stopped = fewer;
            }
        }
        Ok(stopped)
    }
}

fn is_as_good(plan: &Plan, best: &Plan) -> bool {
    plan.max_context() >= best.max_context()
        && plan.cpu_layers() == best.cpu_layers()
        && plan.stages[0].spec.sequences >= best.stages[0].spec.sequences
        && plan.predicted.turn_seconds <= MAX_SLOWDOWN * best.predicted.turn_seconds
}

fn vram_bytes(plan: &Plan, gpu_index: usize) -> u64 {
    plan.gpus().filter(|stage| stage.index == gpu_index).map(|stage| stage.vram_bytes).sum()
}

/// RAM that an engine needs and that the system reports as free: weights in the page cache, and KV that is yet to be
/// written.
pub fn untouched_ram_bytes(plan: &Plan) -> u64 {
    plan.cpu_weight_bytes + plan.cpu_state_bytes
}

/// Turns a survey into what the engine of `plan` leaves to another one.
pub fn set_aside(hardware: &mut Hardware, plan: &Plan) {
    hardware.ram_bytes = hardware.ram_bytes.saturating_sub(untouched_ram_bytes(plan));
    for gpu in &mut hardware.gpus {
        // `--vram-limit-mib` is for the whole process, so this VRAM counts against it as the context does.
        gpu.context_bytes += vram_bytes(plan, gpu.index);
    }
}

/// Turns a survey into what it would be once the engine of `plan` has stopped.
fn give_back(hardware: &mut Hardware, plan: &Plan) {
    let held = |stage: &GpuPlan| stage.ram_bytes + stage.host_kv_bytes + stage.host_vision_encoder_bytes;
    let ram_bytes: u64 = plan.gpus().map(held).sum();
    let pinned = |stage: &GpuPlan| {
        let weight_bytes = held(stage) - stage.host_kv_bytes;
        stage.host_kv_bytes + weight_bytes.min(stage.pin_limit.unwrap_or(u64::MAX))
    };
    let pinned_bytes: u64 = plan.gpus().map(pinned).sum();
    let committed_bytes = ram_bytes + plan.gpus().map(|stage| stage.vram_bytes).sum::<u64>();
    hardware.ram_bytes = hardware.ram_bytes.saturating_add(ram_bytes);
    hardware.commit_bytes = hardware.commit_bytes.map(|bytes| bytes + committed_bytes);
    for gpu in &mut hardware.gpus {
        gpu.free_bytes += vram_bytes(plan, gpu.index);
        if gpu.shares_ram {
            hardware.ram_bytes = hardware.ram_bytes.saturating_add(vram_bytes(plan, gpu.index));
        }
        gpu.pinnable_bytes = gpu.pinnable_bytes.map(|bytes| bytes + pinned_bytes);
    }
}

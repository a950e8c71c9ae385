//! Surveys the machine, asks the planner, and builds one device per stage.

use std::sync::Arc;

use varve_cpu::{CpuDevice, Pool};
use varve_device::{Device, DeviceError, Program, StageSpec};
use varve_gpu::driver::{Capability, CompilerChain, Context, Target};
use varve_gpu::{Footprint, GpuDevice, GpuSpec};
use varve_memory::{ExpertStore, Holding, Ranking};
use varve_plan::{GpuPlan, Options, Plan, StagePlan};

use crate::{Error, Loading, Result, survey};

/// A model on this machine.
pub struct Placed {
    pub plan: Plan,
    /// One for each stage.
    pub devices: Vec<Box<dyn Device>>,
    pub vram: VramGauge,
}

pub fn build(
    program: &Arc<Program>,
    options: &Options,
    ranking: &Ranking,
    progress: &(dyn Fn(Loading) + Sync),
) -> Result<Placed> {
    let mut contexts = survey::open_gpus(&options.gpus)?;
    // Without a GPU no choice depends on the CPU's rates.
    let hardware = survey::describe(&contexts, options, !contexts.is_empty())?;
    let mut plan = varve_plan::plan(program, &hardware, options)?;
    share_ram(&mut plan, program, ranking);
    let is_used = |index| plan.gpus().any(|gpu| gpu.index == index);
    contexts.retain(|context| is_used(context.info().index));

    let pool = Arc::new(Pool::new(plan.threads).map_err(Error::system("start the CPU workers"))?);
    let mut devices: Vec<Box<dyn Device>> = Vec::new();
    for stage in &plan.stages {
        let seat = stage
            .gpu
            .as_ref()
            .and_then(|gpu| Some((gpu, contexts.iter().find(|context| context.info().index == gpu.index)?)));
        devices.push(match seat {
            Some(seat) => Box::new(on_gpu(
                program,
                &stage.spec,
                seat,
                options,
                ExpertStore::new(Arc::clone(program), Arc::clone(&pool), ranking.clone()),
                progress,
            )?),
            None => Box::new(CpuDevice::new(Arc::clone(program), stage.spec.clone(), Arc::clone(&pool))?),
        });
    }
    let room = |context: Arc<Context>| {
        let gpu = hardware.gpus.iter().find(|gpu| gpu.index == context.info().index)?;
        Some((context, gpu.free_bytes + gpu.context_bytes))
    };
    Ok(Placed { plan, devices, vram: VramGauge(contexts.into_iter().filter_map(room).collect()) })
}

fn holding(gpu: &GpuPlan) -> Holding {
    Holding { gpu_only: gpu.gpu_only_experts, bytes: gpu.ram_bytes }
}

/// The planner knows no ranking, so it shares a budget that is too small by the stages' sizes. The total stays.
fn share_ram(plan: &mut Plan, program: &Program, ranking: &Ranking) {
    if plan.gpus().all(|gpu| gpu.file_bytes == 0) {
        return;
    }
    let of_stage = |stage: &StagePlan| Some((stage.spec.layers.clone(), holding(stage.gpu.as_ref()?)));
    let mut holdings: Vec<_> = plan.stages.iter().filter_map(of_stage).collect();
    Holding::share(&mut holdings, program, ranking);
    for (gpu, (_, Holding { bytes, .. })) in
        plan.stages.iter_mut().flat_map(|stage| &mut stage.gpu).zip(holdings)
    {
        (gpu.ram_bytes, gpu.file_bytes) = (bytes, (gpu.ram_bytes + gpu.file_bytes).saturating_sub(bytes));
    }
}

fn on_gpu(
    program: &Arc<Program>,
    spec: &StageSpec,
    (gpu, context): (&GpuPlan, &Arc<Context>),
    options: &Options,
    mut store: ExpertStore,
    progress: &(dyn Fn(Loading) + Sync),
) -> Result<GpuDevice> {
    let report = |task, done, total| progress(Loading { task, done, total });
    let own = context.info().capability;
    let target = match options.kernel_generation.map(Capability) {
        None => Target::Cubin(own),
        Some(asked) if (Capability::OLDEST..=own).contains(&asked) => Target::Ptx(asked),
        Some(asked) => {
            let (asked, oldest, own) = (asked.0, Capability::OLDEST.0, own.0);
            let cause = format!("--kernel-generation {asked}: this GPU runs those from {oldest} to {own}");
            return Err(DeviceError::Unsupported(cause).into());
        }
    };
    let compilers = CompilerChain::new(target, options.kernel_cache.as_deref());
    // Loading the experts can take minutes, so a machine with no compiler at all is told first.
    compilers.try_each(|_| Ok(())).map_err(DeviceError::from)?;
    let loaded =
        store.load(&spec.layers, holding(gpu), &|done, total| report("loading experts", done, total));
    loaded.map_err(Error::system("load the experts into RAM"))?;
    let gpu_spec = GpuSpec {
        expert_slots: gpu.expert_slots,
        fixed_slots: gpu.fixed_slots,
        arena_bytes: gpu.arena_bytes,
        pcie_frac: gpu.pcie_frac,
        prefetch: gpu.prefetch,
    };
    Ok(GpuDevice::new(
        context,
        &compilers,
        &Footprint::streaming(program, spec, gpu.resident_cells)?,
        gpu_spec,
        Arc::new(store),
        &report,
    )?)
}

/// Each GPU in use, with the VRAM that was free before this process opened it.
#[derive(Default)]
pub struct VramGauge(Vec<(Arc<Context>, u64)>);

impl VramGauge {
    pub fn taken_bytes(&self) -> Result<u64> {
        let taken = self.0.iter().map(|(context, before)| Ok(before.saturating_sub(context.memory()?.0)));
        Ok(taken.sum::<std::result::Result<_, DeviceError>>()?)
    }
}

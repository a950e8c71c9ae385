//! Surveys the machine, asks the planner, and builds one device per stage.

use std::sync::Arc;

use varve_cpu::{CpuDevice, Pool};
use varve_cuda::driver::{Compiler, Context, Target};
use varve_cuda::{CardSpec, CudaDevice, Footprint};
use varve_device::{Device, DeviceError, Program, StageSpec};
use varve_memory::{ExpertStore, Holding, Ranking};
use varve_plan::{CardPlan, Options, Plan};

use crate::{Error, Loading, Result, survey};

/// The plan, and a device for each of its stages.
pub fn build(
    program: &Arc<Program>,
    options: &Options,
    ranking: &Ranking,
    progress: &(dyn Fn(Loading) + Sync),
) -> Result<(Plan, Vec<Box<dyn Device>>)> {
    let mut contexts = survey::open_cards(&options.gpus)?;
    // Without a card no choice depends on the CPU's rates.
    let hardware = survey::describe(&contexts, options, !contexts.is_empty())?;
    let plan = varve_plan::plan(program, &hardware, options)?;
    let is_used = |index| plan.cards().any(|card| card.index == index);
    contexts.retain(|context| is_used(context.info().index));

    let pool = Arc::new(Pool::new(plan.threads).map_err(Error::system("start the CPU workers"))?);
    let mut devices: Vec<Box<dyn Device>> = Vec::new();
    for stage in &plan.stages {
        let seat = stage.card.as_ref().and_then(|card| {
            Some((card, contexts.iter().find(|context| context.info().index == card.index)?))
        });
        devices.push(match seat {
            Some(seat) => Box::new(on_card(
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
    Ok((plan, devices))
}

fn on_card(
    program: &Arc<Program>,
    spec: &StageSpec,
    (card, context): (&CardPlan, &Arc<Context>),
    options: &Options,
    mut store: ExpertStore,
    progress: &(dyn Fn(Loading) + Sync),
) -> Result<CudaDevice> {
    let report = |task, done, total| progress(Loading { task, done, total });
    let target = Target::Cubin(context.info().capability);
    let compiler = Compiler::new(target, None, options.kernel_cache.as_deref()).map_err(DeviceError::from)?;
    let holding = Holding { card_only: card.card_only_experts, bytes: card.ram_bytes };
    let loaded = store.load(&spec.layers, holding, &|done, total| report("loading experts", done, total));
    loaded.map_err(Error::system("load the experts into RAM"))?;
    let card_spec = CardSpec {
        expert_slots: card.expert_slots,
        fixed_slots: card.fixed_slots,
        arena_bytes: card.arena_bytes,
        pcie_frac: card.pcie_frac,
    };
    Ok(CudaDevice::new(
        context,
        &compiler,
        &Footprint::streaming(program, spec, card.resident_cells)?,
        card_spec,
        Arc::new(store),
        &report,
    )?)
}

/// What the plan takes of VRAM over all its cards, their contexts included.
pub fn peak_vram_bytes(plan: &Plan) -> u64 {
    plan.cards().map(|card| card.vram_bytes + card.context_bytes).sum()
}

//! Surveys the machine, asks the planner, and builds one device per stage.

use std::sync::Arc;

use varve_cpu::{CpuDevice, Pool};
use varve_cuda::driver::{self, Compiler, Context, Target};
use varve_cuda::{CardSpec, CudaDevice, Footprint};
use varve_device::{Device, DeviceError, Program, StageSpec};
use varve_memory::{ExpertStore, Holding, Ranking};
use varve_plan::{Card, CardPlan, Gpus, Hardware, Options, Plan};

use crate::{Error, Loading, Result};

/// The plan, and a device for each of its stages.
pub fn build(
    program: &Arc<Program>,
    options: &Options,
    ranking: &Ranking,
    progress: &(dyn Fn(Loading) + Sync),
) -> Result<(Plan, Vec<Box<dyn Device>>)> {
    let (cards, mut contexts) = open_cards(&options.gpus).map_err(DeviceError::from)?;
    let hardware = Hardware {
        cores: varve_cpu::physical_cores(),
        ram_bytes: crate::ram::available_bytes().unwrap_or(u64::MAX),
        cards,
    };
    let plan = varve_plan::plan(program, &hardware, options)?;
    let is_used = |index| plan.stages.iter().flat_map(|stage| &stage.card).any(|card| card.index == index);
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

/// Opens the cards that the options may use: only a context shows how much of a card is left beside it.
fn open_cards(gpus: &Gpus) -> driver::Result<(Vec<Card>, Vec<Arc<Context>>)> {
    let (mut cards, mut contexts) = (Vec::new(), Vec::new());
    for info in if *gpus == Gpus::None { Vec::new() } else { driver::cards()? } {
        if matches!(gpus, Gpus::List(indices) if !indices.contains(&info.index)) {
            continue;
        }
        let context = Context::open(info.index)?;
        let (free_bytes, total_bytes) = context.memory()?;
        // What other programs hold cannot be told from the context, which takes up to about 5 MiB per SM.
        let context_bytes =
            (total_bytes - free_bytes).min((192 << 20) + u64::from(info.sm_count) * (3 << 20));
        cards.push(Card { index: info.index, name: info.name, free_bytes, context_bytes });
        contexts.push(context);
    }
    Ok((cards, contexts))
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

/// What the plan allocates in VRAM, over all its cards.
pub fn peak_vram_bytes(plan: &Plan) -> u64 {
    plan.stages.iter().filter_map(|stage| stage.card.as_ref()).map(|card| card.vram_bytes).sum()
}

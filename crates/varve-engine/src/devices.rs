//! Surveys the machine, asks the planner, and builds one device per stage.

use std::sync::Arc;

use varve_cpu::{CpuDevice, Pool};
use varve_cuda::driver::{Capability, CompilerChain, Context, Target};
use varve_cuda::{CardSpec, CudaDevice, Footprint};
use varve_device::{Device, DeviceError, Program, StageSpec};
use varve_memory::{ExpertStore, Holding, Ranking};
use varve_plan::{CardPlan, Options, Plan, StagePlan};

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
    let mut contexts = survey::open_cards(&options.gpus)?;
    // Without a card no choice depends on the CPU's rates.
    let hardware = survey::describe(&contexts, options, !contexts.is_empty())?;
    let mut plan = varve_plan::plan(program, &hardware, options)?;
    share_ram(&mut plan, program, ranking);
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
    let room = |context: Arc<Context>| {
        let card = hardware.cards.iter().find(|card| card.index == context.info().index)?;
        Some((context, card.free_bytes + card.context_bytes))
    };
    Ok(Placed { plan, devices, vram: VramGauge(contexts.into_iter().filter_map(room).collect()) })
}

fn holding(card: &CardPlan) -> Holding {
    Holding { card_only: card.card_only_experts, bytes: card.ram_bytes }
}

/// The planner knows no ranking, so it shares a budget that is too small by the stages' sizes. The total stays.
fn share_ram(plan: &mut Plan, program: &Program, ranking: &Ranking) {
    if plan.cards().all(|card| card.file_bytes == 0) {
        return;
    }
    let of_stage = |stage: &StagePlan| Some((stage.spec.layers.clone(), holding(stage.card.as_ref()?)));
    let mut holdings: Vec<_> = plan.stages.iter().filter_map(of_stage).collect();
    Holding::share(&mut holdings, program, ranking);
    for (card, (_, Holding { bytes, .. })) in
        plan.stages.iter_mut().flat_map(|stage| &mut stage.card).zip(holdings)
    {
        (card.ram_bytes, card.file_bytes) = (bytes, (card.ram_bytes + card.file_bytes).saturating_sub(bytes));
    }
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
    let own = context.info().capability;
    let target = match options.kernel_generation.map(Capability) {
        None => Target::Cubin(own),
        Some(asked) if (Capability::OLDEST..=own).contains(&asked) => Target::Ptx(asked),
        Some(asked) => {
            let (asked, oldest, own) = (asked.0, Capability::OLDEST.0, own.0);
            let cause = format!("--kernel-generation {asked}: this card runs those from {oldest} to {own}");
            return Err(DeviceError::Unsupported(cause).into());
        }
    };
    let compilers = CompilerChain::new(target, options.kernel_cache.as_deref());
    // Loading the experts can take minutes, so a machine with no compiler at all is told first.
    compilers.try_each(|_| Ok(())).map_err(DeviceError::from)?;
    let loaded =
        store.load(&spec.layers, holding(card), &|done, total| report("loading experts", done, total));
    loaded.map_err(Error::system("load the experts into RAM"))?;
    let card_spec = CardSpec {
        expert_slots: card.expert_slots,
        fixed_slots: card.fixed_slots,
        arena_bytes: card.arena_bytes,
        pcie_frac: card.pcie_frac,
        prefetch: card.prefetch,
    };
    Ok(CudaDevice::new(
        context,
        &compilers,
        &Footprint::streaming(program, spec, card.resident_cells)?,
        card_spec,
        Arc::new(store),
        &report,
    )?)
}

/// Each card in use, with the VRAM that was free before this process opened it.
#[derive(Default)]
pub struct VramGauge(Vec<(Arc<Context>, u64)>);

impl VramGauge {
    pub fn taken_bytes(&self) -> Result<u64> {
        let taken = self.0.iter().map(|(context, before)| Ok(before.saturating_sub(context.memory()?.0)));
        Ok(taken.sum::<std::result::Result<_, DeviceError>>()?)
    }
}

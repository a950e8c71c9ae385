//! Plans a model for the free memory of the machine, and opens one device for each stage.

use std::collections::HashSet;
use std::sync::Arc;

use varve_device::{
    Backend, Device, DeviceError, ExpertCacheSpec, ExpertHost, Program, StageSetup, StageShape,
};
use varve_gguf::Bytes;
use varve_gpu::driver::{self, Context};
use varve_memory::{HostExperts, HostThreads, RamShare, Ranking};
use varve_plan::{GpuPlan, Hardware, Plan, StagePlan};

use crate::options::Options;
use crate::planning::Replanner;
use crate::reads::dense_matrices;
use crate::{Error, Machine, Result, planning, self_test, survey};

/// How often a start whose memory is refused is tried again with a smaller plan.
const MAX_RETRIES: usize = 4;

/// How far one part of starting up has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Loading {
    /// What is going on, for display.
    pub task: &'static str,
    /// Units finished: bytes, or things.
    pub done: u64,
    /// Units in the whole task.
    pub total: u64,
}

/// A model that has been loaded on this machine.
pub struct OpenedDevices {
    pub plan: Plan,
    /// One for each stage.
    pub devices: Vec<Box<dyn Device>>,
    pub vram: VramGauge,
    pub replanner: Replanner,
}

/// `converted` has the bytes of the program's matrices that are computed from the file's.
///
/// If the driver refuses memory that the plan counted on, the model is planned again with less, and loaded again.
pub fn open(
    machine: &Machine,
    program: &Arc<Program>,
    converted: &[Bytes],
    options: &Options,
    ranking: &Ranking,
    progress: &(dyn Fn(Loading) + Sync),
) -> Result<OpenedDevices> {
    let (mut hardware, mut contexts) = machine.open_gpus(&options.plan.gpus)?;
    let mut options = options.plan.clone();
    let mut plan = planning::plan(program, machine.backends(), &mut hardware, &options)?;
    let mut retries = 0;
    loop {
        share_ram(&mut plan, program, ranking);
        // The contexts of the GPUs that the plan leaves out are closed here.
        let vram = VramGauge::new(contexts, &hardware, &plan)?;
        let opened = open_stages(machine, program, converted, &plan, ranking, progress);
        let pinned_at_refusal = driver::take_pin_refusal();
        // A stage does without a pin that is refused, but a driver that has a budget then refuses later calls too.
        let is_spoiled =
            pinned_at_refusal.is_some() && hardware.gpus.iter().any(|gpu| gpu.pinnable_bytes.is_some());
        let refusal = match opened {
            Ok(devices) if !is_spoiled => {
                let replanner = Replanner::new(program, &machine.gpu, hardware, options);
                return Ok(OpenedDevices { devices, plan, vram, replanner });
            }
            Ok(devices) => {
                drop(devices);
                Error::Device(DeviceError::OutOfMemory("the driver is out of memory for pinning".to_owned()))
            }
            Err(refusal @ Error::Device(DeviceError::OutOfMemory(_))) => refusal,
            Err(other) => return Err(other),
        };
        retries += 1;
        if retries > MAX_RETRIES {
            return Err(refusal);
        }
        match pinned_at_refusal {
            Some(granted_bytes) => {
                let refused_mib = options.pin_limit_mib.unwrap_or(u64::MAX).min(granted_bytes >> 20);
                options.pin_limit_mib = Some(refused_mib * 3 / 4);
            }
            None => hardware.shrink_vram(&plan, &options),
        }
        let Ok(smaller) = varve_plan::plan(program, machine.backends(), &hardware, &options) else {
            return Err(refusal);
        };
        tracing::warn!(
            "the driver refused memory that seemed free, so the model is loaded with less: {refusal}"
        );
        plan = smaller;
        // A refused pin can spoil a context, so each is closed and opened anew.
        drop(vram);
        contexts = survey::open_gpus(&options.gpus)?;
    }
}

fn open_stages(
    machine: &Machine,
    program: &Arc<Program>,
    converted: &[Bytes],
    plan: &Plan,
    ranking: &Ranking,
    progress: &(dyn Fn(Loading) + Sync),
) -> Result<Vec<Box<dyn Device>>> {
    let report = |task, done, total| progress(Loading { task, done, total });
    for gpu in plan.gpus() {
        self_test::ensure_passed(gpu.index, &machine.options, || report("testing the GPU", 0, 1))?;
    }
    // The CPU reads its weights where they lie. A GPU's are converted on their way to VRAM, and take no RAM.
    let converted = read_by_cpu(converted, program, plan);
    for (done, bytes) in (1..).zip(&converted) {
        let failed = |error| DeviceError::Failed(format!("cannot convert the dense weights: {error}"));
        bytes.load().map_err(failed)?;
        report("converting dense weights", done, converted.len() as u64);
    }
    let mut devices = Vec::new();
    for StagePlan { spec, gpu } in &plan.stages {
        let load_experts = || -> std::result::Result<Arc<dyn ExpertHost>, DeviceError> {
            let threads = HostThreads {
                workers: machine.cpu.pool(plan.threads)?,
                readers: machine.expert_readers.clone(),
            };
            let share = gpu.as_ref().map(ram_share).unwrap_or_default();
            let loaded = |done, total| report("loading experts", done, total);
            match HostExperts::load(program, &spec.layers, share, ranking.clone(), threads, &loaded) {
                Ok(experts) => Ok(Arc::new(experts)),
                Err(error) => Err(DeviceError::Failed(format!("cannot load the experts into RAM: {error}"))),
            }
        };
        let shape =
            StageShape { program, spec, resident_cells: gpu.as_ref().and_then(|gpu| gpu.resident_cells) };
        let setup = StageSetup {
            device: gpu.as_ref().map_or(0, |gpu| gpu.index),
            threads: plan.threads,
            expert_cache: gpu.as_ref().map(expert_cache).unwrap_or_default(),
            load_experts: &load_experts,
            progress: &report,
        };
        let backend: &dyn Backend = if gpu.is_some() { &*machine.gpu } else { &machine.cpu };
        devices.push(backend.open(shape, setup)?);
    }
    Ok(devices)
}

/// Those of the `converted` matrices that a stage on the CPU multiplies with.
fn read_by_cpu<'a>(converted: &'a [Bytes], program: &Program, plan: &Plan) -> Vec<&'a Bytes> {
    let has_all = plan.cpu_layers() == program.layers.len();
    let matrices = program.layers[..plan.cpu_layers()].iter().flat_map(dense_matrices);
    let of_layers: HashSet<_> = matrices.map(|matrix| matrix.bytes.identity()).collect();
    converted.iter().filter(|bytes| has_all || of_layers.contains(&bytes.identity())).collect()
}

fn expert_cache(gpu: &GpuPlan) -> ExpertCacheSpec {
    ExpertCacheSpec {
        slots: gpu.expert_slots - gpu.shared_slots,
        shared_slots: gpu.shared_slots,
        arena_bytes: gpu.arena_bytes,
        pcie_frac: gpu.pcie_frac,
        prefetch: gpu.prefetch,
        pin_limit: gpu.pin_limit,
    }
}

fn ram_share(gpu: &GpuPlan) -> RamShare {
    RamShare { gpu_only: gpu.gpu_only_experts, bytes: gpu.ram_bytes }
}

/// The planner knows no ranking, so it splits a RAM budget that is too small by the stages' sizes. This moves it to the
/// stages whose experts are used most. The total stays.
fn share_ram(plan: &mut Plan, program: &Program, ranking: &Ranking) {
    if plan.gpus().all(|gpu| gpu.file_bytes == 0) {
        return;
    }
    let of_stage = |stage: &StagePlan| Some((stage.spec.layers.clone(), ram_share(stage.gpu.as_ref()?)));
    let mut shares: Vec<_> = plan.stages.iter().filter_map(of_stage).collect();
    RamShare::rebalance(&mut shares, program, ranking);
    for (gpu, (_, share)) in plan.stages.iter_mut().flat_map(|stage| &mut stage.gpu).zip(shares) {
        gpu.file_bytes = (gpu.ram_bytes + gpu.file_bytes).saturating_sub(share.bytes);
        gpu.ram_bytes = share.bytes;
    }
}

/// Tells how much VRAM has been taken since the start.
#[derive(Default)]
pub struct VramGauge {
    /// Each GPU in use, with the VRAM that was free before this process opened it.
    gpus: Vec<(Arc<Context>, u64)>,
}

impl VramGauge {
    fn new(contexts: Vec<Arc<Context>>, hardware: &Hardware, plan: &Plan) -> Result<Self> {
        let mut gpus = Vec::new();
        for context in contexts {
            let index = context.info().index;
            let gpu = hardware.gpus.iter().find(|gpu| gpu.index == index);
            if let Some(gpu) = gpu.filter(|_| plan.gpus().any(|used| used.index == index)) {
                let (free_bytes, _) = context.memory().map_err(DeviceError::from)?;
                gpus.push((context, free_bytes + gpu.context_bytes));
            }
        }
        Ok(VramGauge { gpus })
    }

    pub fn contexts(&self) -> impl Iterator<Item = Arc<Context>> {
        self.gpus.iter().map(|(context, _)| Arc::clone(context))
    }

    pub fn taken_bytes(&self) -> Result<u64> {
        let mut taken = 0;
        for (context, free_before) in &self.gpus {
            let (free_now, _) = context.memory().map_err(DeviceError::from)?;
            taken += free_before.saturating_sub(free_now);
        }
        Ok(taken)
    }
}

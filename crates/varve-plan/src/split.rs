//! Which GPUs the stages may run on, and where the search for their layers starts.

use crate::ram::{conversation_bytes, usable_ram};
use std::ops::Range;

use crate::{Gpu, GpuRates, GpuSelection, Hardware, PlanError, PlanOptions};

const MIB: u64 = 1 << 20;
/// Left free on a GPU unless the user says otherwise.
const RESERVE_MIB: u64 = 512;
/// The same on a GPU that drives a display, since a desktop's needs come and go.
const DISPLAY_RESERVE_MIB: u64 = 1536;
/// Every subset of so many GPUs is tried. Further ones join in the order of their free memory.
const MAX_COMBINED: usize = 6;

/// A stage's GPU, and the VRAM that it may allocate there.
#[derive(Clone, Copy, Debug)]
pub struct VramBudget<'a> {
    pub gpu: &'a Gpu,
    pub bytes: u64,
    /// The number of stages on that GPU.
    pub sharers: u64,
}

/// Whether the planner may leave GPUs out.
pub fn is_free_to_choose(options: &PlanOptions) -> bool {
    options.gpus == GpuSelection::Auto && options.vram_limit_mib.len() <= 1
}

/// Cuts, and limits for each stage, go by the order in which the GPUs are named.
pub fn is_order_given(options: &PlanOptions) -> bool {
    options.vram_limit_mib.len() > 1 || !options.layer_split.is_empty()
}

/// The GPUs that the options name or offer; none for the CPU.
pub fn allowed_gpus<'a>(hardware: &'a Hardware, options: &PlanOptions) -> Result<Vec<&'a Gpu>, PlanError> {
    let find = |&index: &usize| {
        hardware.gpus.iter().find(|gpu| gpu.index == index).ok_or_else(|| {
            PlanError::refused("--gpu", format!("there is no GPU {index}; --gpu none runs on the CPU"))
        })
    };
    let gpus: Vec<_> = match &options.gpus {
        GpuSelection::None => Vec::new(),
        GpuSelection::All if hardware.gpus.is_empty() => {
            return Err(PlanError::refused("--gpu", "no GPU was found"));
        }
        GpuSelection::Auto | GpuSelection::All | GpuSelection::Spread => hardware.gpus.iter().collect(),
        GpuSelection::List(indices) => indices.iter().map(find).collect::<Result<_, _>>()?,
    };
    let (radeons, others): (Vec<&Gpu>, Vec<&Gpu>) =
        gpus.iter().partition(|gpu| gpu.rates.capability == GpuRates::AMD);
    if let (Some(radeon), Some(other)) = (radeons.first(), others.first()) {
        let reason = format!(
            "{other} and {radeon} are of different vendors, whose drivers do not share pinned memory and whose kernels \
             round differently; name the GPUs of one"
        );
        return Err(PlanError::refused("--gpu", reason));
    }
    let limits = options.vram_limit_mib.len();
    if !gpus.is_empty() && limits > 1 && limits != gpus.len() {
        let reason = format!("{limits} values for {} stages; give one, or one per stage", gpus.len());
        return Err(PlanError::refused("--vram-limit-mib", reason));
    }
    Ok(gpus)
}

/// The sets of GPUs to choose from, the small ones first.
pub fn gpu_sets<'a>(allowed_gpus: &[&'a Gpu], options: &PlanOptions, layers: usize) -> Vec<Vec<&'a Gpu>> {
    if !is_free_to_choose(options) {
        return vec![allowed_gpus.to_vec()];
    }
    let mut gpus = allowed_gpus.to_vec();
    gpus.sort_by_key(|gpu| std::cmp::Reverse(gpu.free_bytes));
    let combined = gpus.len().min(MAX_COMBINED);
    let subset = |mask: usize| (0..combined).filter(|at| mask >> at & 1 == 1).map(|at| gpus[at]).collect();
    let mut sets: Vec<Vec<_>> = (1..1 << combined).map(subset).collect();
    sets.extend((combined..gpus.len()).map(|last| gpus[..=last].to_vec()));
    sets.iter_mut().for_each(|set| set.sort_by_key(|gpu| gpu.index));
    sets.sort_by_key(Vec::len);
    let cuts = options.layer_split.len();
    sets.retain(|set| set.len() <= layers && (cuts == 0 || set.len() == cuts + 1));
    // If no set suits the given cuts, `borders` refuses them with the reason.
    if sets.is_empty() { vec![allowed_gpus.to_vec()] } else { sets }
}

/// The orders to try a set in. Only the last place is special: it has the head, and any draft head.
pub fn orders<'a>(set: &[&'a Gpu], options: &PlanOptions) -> Vec<Vec<&'a Gpu>> {
    if set.len() == 1 || is_order_given(options) {
        return vec![set.to_vec()];
    }
    let mut fastest_last = set.to_vec();
    fastest_last.sort_by(|a, b| a.rates.vram_bytes_per_s.total_cmp(&b.rates.vram_bytes_per_s));
    let fastest_first = fastest_last.iter().copied().rev().collect();
    vec![fastest_last, fastest_first]
}

/// One budget per stage. Stages that share a GPU share its limit equally.
pub fn budgets<'a>(gpus: &[&'a Gpu], hardware: &Hardware, options: &PlanOptions) -> Vec<VramBudget<'a>> {
    let budget = |(stage, &gpu): (usize, &&'a Gpu)| {
        let sharers = gpus.iter().filter(|other| other.index == gpu.index).count() as u64;
        let bytes = limit(stage, options).map_or(u64::MAX, |limit| limit.saturating_sub(gpu.context_bytes));
        let of_ram = usable_ram(hardware.ram_bytes).saturating_sub(conversation_bytes(options));
        let bytes = if gpu.shares_ram { bytes.min(of_ram) } else { bytes };
        VramBudget { gpu, bytes: bytes.min(unreserved(gpu, options)) / sharers, sharers }
    };
    gpus.iter().enumerate().map(budget).collect()
}

/// A stage's `--vram-limit-mib` in bytes.
pub fn limit(stage: usize, options: &PlanOptions) -> Option<u64> {
    let limits = &options.vram_limit_mib;
    limits.get(stage).or(limits.first()).map(|mib| mib.saturating_mul(MIB))
}

/// The bytes that are left to other programs.
pub fn reserve(gpu: &Gpu, options: &PlanOptions) -> u64 {
    options.vram_reserve_mib.map_or(usual_reserve(gpu), |mib| mib.saturating_mul(MIB))
}

pub fn usual_reserve(gpu: &Gpu) -> u64 {
    MIB * if gpu.drives_display { DISPLAY_RESERVE_MIB } else { RESERVE_MIB }
}

pub fn unreserved(gpu: &Gpu, options: &PlanOptions) -> u64 {
    gpu.free_bytes.saturating_sub(reserve(gpu, options))
}

/// Each stage's first layer and then the end: as the user split them, or in proportion to `weights`.
pub fn borders(layers: Range<usize>, weights: &[u64], given: &[usize]) -> Result<Vec<usize>, PlanError> {
    let Range { start, end } = layers;
    let stages = weights.len();
    if stages > layers.len() {
        return Err(match start {
            0 => PlanError::refused("--gpu", format!("{stages} stages for a model of {end} layers")),
            _ => PlanError::refused(
                "--cpu-layers",
                format!("each GPU needs one of the model's {end} layers; --gpu none runs all on the CPU"),
            ),
        });
    }
    let mut borders = vec![start];
    if given.is_empty() {
        let total = weights.iter().sum::<u64>().max(1) as f64;
        for stage in 1..stages {
            let share = weights[..stage].iter().sum::<u64>() as f64 / total;
            let fair = start + (share * layers.len() as f64).round() as usize;
            borders.push(fair.clamp(borders[stage - 1] + 1, end - (stages - stage)));
        }
    } else if given.len() + 1 == stages {
        borders.extend(given);
    } else {
        let reason = format!("it makes {} stages, but --gpu names {stages}", given.len() + 1);
        return Err(PlanError::refused("--layer-split", reason));
    }
    borders.push(end);
    if !borders.is_sorted_by(|a, b| a < b) {
        let reason =
            format!("expected rising layer numbers from {} to {}, got {given:?}", start + 1, end - 1);
        return Err(PlanError::refused("--layer-split", reason));
    }
    Ok(borders)
}

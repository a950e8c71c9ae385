//! Turns options into a plan.

use std::sync::Arc;

use varve_device::{Backend, Footprint, MAX_DECODE_ROWS, Program, StageShape};

use crate::cost::{PipelineCost, Workload, draft_window};
use crate::needs::MemoryNeeds;
use crate::placement::ExpertPlacement;
use crate::ram::{conversation_bytes, place_experts};
use crate::search::{CacheForecast, Forecast, Layout, Search, choose};
use crate::sequences::sequence_limits;
use crate::split::{allowed_gpus, borders};
use crate::{
    Gpu, GpuPlan, Hardware, Plan, PlanError, PlanOptions, StagePlan, context, cpu_stage, reasons, shortage,
};

const MAX_PREFILL_ROWS: usize = 32768;
const MAX_THREADS: usize = 1024;

/// The back ends that state what a stage needs. The planner never has them probe or open a device.
#[derive(Clone, Copy)]
pub struct Backends<'a> {
    /// For stages on the CPU.
    pub cpu: &'a dyn Backend,
    /// For stages on any of the GPUs.
    pub gpu: &'a Arc<dyn Backend>,
}

/// Decides where every byte of the model lives.
pub fn plan(
    program: &Arc<Program>,
    backends: Backends,
    hardware: &Hardware,
    options: &PlanOptions,
) -> Result<Plan, PlanError> {
    let options = &PlanOptions { gpus: options.gpus.resolve(hardware.gpus.len()), ..options.clone() };
    // If memory is short, the error names the changes of one option that would help. This tries one of them.
    let helps = |changed: &PlanOptions| {
        let mut program = Program::clone(program);
        program.set_kv_format(changed.kv).is_ok() && fits(&Arc::new(program), backends, hardware, changed)
    };
    let enlarge = |plan, hardware: &Hardware, options: &PlanOptions| {
        context::enlarge(plan, program, hardware, options, |larger| {
            try_plan(program, backends, hardware, larger).ok()
        })
    };
    let error = match try_plan(program, backends, hardware, options) {
        Ok(plan) => return Ok(enlarge(plan, hardware, options)),
        Err(error) => error,
    };
    let steady = cpu_stage::steady(hardware);
    let Some((cpu_layers, plan)) = with_cpu_layers(&error, program, backends, &steady, options) else {
        return Err(shortage::with_remedies(error, options, helps));
    };
    let mut plan = enlarge(plan, &steady, &PlanOptions { cpu_layers: Some(cpu_layers), ..options.clone() });
    let on_gpus_alone = PlanOptions { cpu_layers: Some(0), ..options.clone() };
    reasons::automatic_cpu_layers(&mut plan, &shortage::remedies(&on_gpus_alone, helps));
    Ok(plan)
}

/// Answers a shortage by leaving the fewest layers to the CPU, unless the options say how many.
///
/// A model with experts gets none: what it keeps in VRAM is small, and serves all of its layers.
fn with_cpu_layers(
    error: &PlanError,
    program: &Arc<Program>,
    backends: Backends,
    steady: &Hardware,
    options: &PlanOptions,
) -> Option<(usize, Plan)> {
    let is_dense = program.layers.iter().all(|layer| layer.moe().is_none());
    // Where VRAM is taken from the RAM, the CPU has no more room than the GPU.
    let can_help = is_dense && !steady.gpus.iter().any(|gpu| gpu.shares_ram);
    if !matches!(error, PlanError::DoesNotFit(_)) || !can_help || options.cpu_layers.is_some() {
        return None;
    }
    cpu_stage::fewest_layers(program.layers.len(), |layers| {
        try_plan(program, backends, steady, &PlanOptions { cpu_layers: Some(layers), ..options.clone() })
    })
}

/// Whether [`plan`] would succeed. It is quicker, since it looks neither for a longer context nor for remedies.
pub fn fits(program: &Arc<Program>, backends: Backends, hardware: &Hardware, options: &PlanOptions) -> bool {
    let options = PlanOptions { gpus: options.gpus.resolve(hardware.gpus.len()), ..options.clone() };
    try_plan(program, backends, hardware, &options).err().is_none_or(|error| {
        with_cpu_layers(&error, program, backends, &cpu_stage::steady(hardware), &options).is_some()
    })
}

fn try_plan(
    program: &Arc<Program>,
    backends: Backends,
    hardware: &Hardware,
    options: &PlanOptions,
) -> Result<Plan, PlanError> {
    check(program, backends, options)?;
    match &allowed_gpus(hardware, options)?[..] {
        [] => on_cpu(program, backends.cpu, hardware, options),
        gpus => on_gpus(&Search::new(program, backends.gpu, hardware, options), backends.cpu, gpus),
    }
}

fn on_gpus<'a>(search: &Search<'a>, cpu: &dyn Backend, gpus: &[&'a Gpu]) -> Result<Plan, PlanError> {
    let Search { program, hardware, options, .. } = *search;
    let candidates = search.candidates(gpus)?;
    let chosen = choose(&candidates).expect("a GPU alone is never ruled out");
    let Forecast { predicted, batch_groups, caches } = search.forecast(&chosen.layout)?;
    let layout = &chosen.layout;
    let on_cpu =
        (layout.cpu_layers() > 0).then(|| layout.limits.spec(0..layout.cpu_layers(), layout.prefill_rows));
    let cpu_weight_bytes = search.cpu_weight_bytes(layout);
    let cpu_state_bytes = on_cpu.as_ref().map_or(Ok(0), |spec| cpu_stage::state_bytes(program, cpu, spec))?;
    let on_gpus = place(search, layout, &caches, cpu_weight_bytes + cpu_state_bytes)?;
    let mut plan = Plan {
        stages: on_cpu.map(|spec| StagePlan { spec, gpu: None }).into_iter().chain(on_gpus).collect(),
        threads: options.threads.unwrap_or(hardware.cores),
        batch_groups,
        cpu_weight_bytes,
        cpu_state_bytes,
        conversation_bytes: conversation_bytes(options),
        table_bytes: table_bytes(program),
        predicted,
        notes: Vec::new(),
        reasons: Vec::new(),
    };
    reasons::on_gpus(&mut plan, search, &chosen, &candidates);
    Ok(plan)
}

/// Replaces the search's estimates by each stage's exact needs.
fn place(
    search: &Search,
    layout: &Layout,
    caches: &[CacheForecast],
    cpu_stage_bytes: u64,
) -> Result<Vec<StagePlan>, PlanError> {
    let Search { program, hardware, options, .. } = *search;
    let lower = |stage| {
        let spec = &layout.spec(stage);
        search.backend.footprint(StageShape { program, spec, resident_cells: layout.resident_cells })
    };
    let footprints = (0..layout.budgets.len()).map(lower).collect::<Result<_, _>>()?;
    let (placements, ram) = place_experts(footprints, &layout.budgets, cpu_stage_bytes, hardware, options);
    for (stage, placement) in placements.iter().enumerate() {
        shortage::check_vram(placement, &layout.budgets[stage], &layout.layers(stage))?;
    }
    shortage::check_ram(ram, options.ram_budget)?;
    shortage::check_pinned(ram)?;

    let stage_plan = |(stage, placement): (usize, &ExpertPlacement<Footprint>)| {
        let gpu = layout.budgets[stage].gpu;
        let needs = &placement.needs;
        let is_first_on_gpu = layout.budgets[..stage].iter().all(|budget| budget.gpu.index != gpu.index);
        let can_prefetch = placement.can_prefetch(
            program.layers[layout.layers(stage)].iter().filter_map(|layer| layer.moe()).count(),
        );
        let gpu = GpuPlan {
            index: gpu.index,
            name: gpu.name.clone(),
            experts: needs.experts(),
            expert_slots: placement.all_slots(),
            shared_slots: placement.shared_slots,
            hit_rate: caches[stage].hit_rate,
            arena_bytes: placement.arena_bytes,
            vram_bytes: placement.fixed_bytes() + placement.arena_bytes,
            context_bytes: if is_first_on_gpu { gpu.context_bytes } else { 0 },
            dense_bytes: needs.weight_bytes,
            state_bytes: needs.state_bytes,
            slot_bytes: needs.bytes_of(placement.slots),
            ram_bytes: placement.ram_bytes,
            gpu_only_experts: placement.gpu_only,
            file_bytes: placement.file_bytes,
            pin_limit: placement.pin_limit,
            resident_cells: layout.resident_cells,
            host_kv_bytes: needs.host_kv_bytes,
            host_vision_encoder_bytes: needs.host_vision_encoder_bytes,
            pcie_frac: options.pcie_frac,
            prefetch: if can_prefetch { caches[stage].prefetch } else { 0 },
        };
        StagePlan { spec: layout.spec(stage), gpu: Some(gpu) }
    };
    Ok(placements.iter().enumerate().map(stage_plan).collect())
}

fn on_cpu(
    program: &Arc<Program>,
    backend: &dyn Backend,
    hardware: &Hardware,
    options: &PlanOptions,
) -> Result<Plan, PlanError> {
    let limits = sequence_limits(program, &[], options)?;
    let layers = program.layers.len();
    let borders = borders(0..layers, &vec![1; options.layer_split.len() + 1], &options.layer_split)?;
    let prefill_rows =
        options.prefill.unwrap_or(cpu_stage::prefill_rows(options)).min(limits.max_prefill_rows());
    let stage = |pair: &[usize]| StagePlan { spec: limits.spec(pair[0]..pair[1], prefill_rows), gpu: None };

    let threads = options.threads.unwrap_or(hardware.cores);
    let workload = Workload::new(program, backend, &hardware.cpu);
    let cpu_state_bytes = cpu_stage::state_bytes(program, backend, &limits.spec(0..layers, prefill_rows))?;
    let cost = cpu_stage::cost(&workload, layers, cpu_state_bytes, hardware, options);
    let (predicted, batch_groups) = PipelineCost {
        stages: &[&cost],
        prefill_rows,
        max_context: limits.max_context,
        window: draft_window(program, limits.window),
    }
    .predict_all(limits.sequences, options.batch_groups);
    let mut plan = Plan {
        stages: borders.windows(2).map(stage).collect(),
        threads,
        batch_groups,
        cpu_weight_bytes: workload.weight_bytes(&(0..layers)),
        cpu_state_bytes,
        conversation_bytes: conversation_bytes(options),
        table_bytes: table_bytes(program),
        predicted,
        notes: Vec::new(),
        reasons: Vec::new(),
    };
    reasons::on_cpu(&mut plan, hardware, options);
    Ok(plan)
}

fn table_bytes(program: &Program) -> u64 {
    let tables = program.ngram_table.iter().map(|ngrams| &ngrams.table).chain([&program.embedding.table]);
    tables.map(|table| table.bytes.len() as u64).sum()
}

/// Refuses options that are out of range on any hardware.
fn check(program: &Program, backends: Backends, options: &PlanOptions) -> Result<(), PlanError> {
    let counts = [
        ("--threads", options.threads, MAX_THREADS),
        ("--prefill", options.prefill, MAX_PREFILL_ROWS),
        ("--batch", options.batch, MAX_DECODE_ROWS),
        ("--batch-groups", options.batch_groups, MAX_DECODE_ROWS),
        ("--spec or --step", options.window, MAX_DECODE_ROWS),
    ];
    for (option, value, most) in counts {
        if let Some(value) = value.filter(|value| !(1..=most).contains(value)) {
            return Err(PlanError::refused(option, format!("expected 1 to {most}, got {value}")));
        }
    }
    let max_prefetches = backends.gpu.capabilities().max_prefetches;
    if let Some(experts) = options.prefetch.filter(|&experts| experts > max_prefetches) {
        return Err(PlanError::refused(
            "--prefetch",
            format!("expected 0 to {max_prefetches}, got {experts}"),
        ));
    }
    let most = program.context_length;
    if let Some(tokens) = options.max_context.filter(|tokens| !(1..=most).contains(tokens)) {
        let reason = format!("expected 1 to {most}, got {tokens}; a higher --rope-scale reaches further");
        return Err(PlanError::refused("--max-context", reason));
    }
    match options.pcie_frac {
        Some(share) if !(0.0..=1.0).contains(&share) => {
            Err(PlanError::refused("--pcie-frac", format!("expected 0 to 1, got {share}")))
        }
        _ => Ok(()),
    }
}

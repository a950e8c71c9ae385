//! `varve plan`: where a model would lie on this PC or on another, and how fast it would run.

mod dense_gain;
mod map;

use std::io::{self, Write};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use varve_engine::{CpuRates, Gpu, GpuSelection, Hardware, Model, Options, Plan};
use varve_hub::Addition;

use crate::model_arg::{self, ModelArg};
use crate::options::{EngineArgs, positive};
use crate::system_info::GIB;
use dense_gain::DenseGain;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,
    /// Plan for these GPUs in place of this PC's, such as rtx3090,rtx3060@x4
    #[arg(long, value_name = "GPU[@PCIE][,..]", value_delimiter = ',')]
    assume_gpu: Vec<Gpu>,
    /// Plan for this much free RAM
    #[arg(long, value_name = "N", value_parser = gibibytes)]
    assume_ram_gib: Option<f64>,
    /// Plan for this many typical cores
    #[arg(long, value_name = "N", value_parser = positive)]
    assume_cores: Option<usize>,
    /// Forget the rates that were measured on this PC, and measure them again
    #[arg(long)]
    measure: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    engine: EngineArgs,
}

/// The plan is the one that `varve serve` would make.
pub fn run(args: &Args) -> Result<()> {
    let mut options = args.engine.to_unfetched_options()?;
    options.plan.concurrent = true;
    let gguf = args.model.header()?;
    let mut model = Model::load(&gguf)?;
    if let Some(head) = options.model.mtp.take_if(|head| !head.exists()) {
        let loaded = model_arg::header_of_addition(&head, Addition::DraftHead)
            .and_then(|gguf| Ok(model.load_draft_head(&gguf)?));
        loaded.with_context(|| format!("--mtp {}", head.display()))?;
    }
    if let Some(vision_encoder) =
        options.model.mmproj.clone().or_else(|| args.model.own_vision_encoder(&model, &options))
    {
        let tokens = varve_engine::image_tokens(&options)?;
        let loaded = model_arg::header_of_addition(&vision_encoder, Addition::VisionEncoder)
            .and_then(|gguf| Ok(model.load_vision_encoder(&gguf, tokens)?));
        loaded.with_context(|| format!("--mmproj {}", vision_encoder.display()))?;
    }
    let name = model.name.clone();
    let is_estimate = gguf.paths().is_empty();
    let hardware = hardware(args, &options)?;
    let mut plan = varve_engine::plan(model.clone(), &hardware, &options)?;
    let dense_gain = DenseGain::of(&plan, model, &hardware, &options);
    if let Some(gain) = &dense_gain {
        plan.notes.push(gain.note(&plan));
    }
    let text = match args.json {
        true => format!("{:#}\n", to_json(&name, is_estimate, &hardware, &plan, dense_gain)),
        false => map::Map { name: &name, is_estimate, hardware: &hardware, plan: &plan }.to_string(),
    };
    Ok(io::stdout().write_all(text.as_bytes())?)
}

/// This PC, with what is assumed in place of its own parts.
fn hardware(args: &Args, options: &Options) -> Result<Hardware> {
    if let Some(file) = options.machine.rates_file.as_ref().filter(|file| args.measure && file.exists()) {
        varve_os::remove_file(file).with_context(|| format!("cannot remove {}", file.display()))?;
    }
    let mut own = options.clone();
    if !args.assume_gpu.is_empty() {
        own.plan.gpus = GpuSelection::None;
    }
    let mut hardware = varve_engine::survey(&own)?;
    hardware.gpus.extend(args.assume_gpu.iter().enumerate().map(|(index, gpu)| Gpu { index, ..gpu.clone() }));
    if let Some(gib) = args.assume_ram_gib {
        hardware.ram_bytes = (gib * GIB) as u64;
        hardware.commit_bytes = None;
    }
    if let Some(cores) = args.assume_cores {
        hardware.cores = cores;
        hardware.numa_nodes = 1;
        hardware.cpu = CpuRates::typical();
    }
    Ok(hardware)
}

fn gibibytes(text: &str) -> Result<f64, String> {
    let gib = text.parse().ok().filter(|gib| (0.0..=1e6).contains(gib));
    gib.ok_or_else(|| "expected a number of GiB from 0 to 1000000".to_owned())
}

fn to_json(
    name: &str,
    is_estimate: bool,
    hardware: &Hardware,
    plan: &Plan,
    dense_gain: Option<DenseGain>,
) -> Value {
    let mib = |bytes: u64| bytes.div_ceil(1 << 20);
    let gib = |bytes: u64| (100.0 * bytes as f64 / GIB).round() / 100.0;
    let stages = plan.stages.iter().map(|stage| {
        let gpu = stage.gpu.as_ref();
        json!({
            "device": gpu.map_or("CPU", |gpu| &gpu.name),
            "gpu": gpu.map(|gpu| gpu.index),
            "first_layer": stage.spec.layers.start,
            "last_layer": stage.spec.layers.end - 1,
            "expert_slots": gpu.map_or(0, |gpu| gpu.expert_slots),
            "vram_mib": gpu.map_or(0, |gpu| mib(gpu.vram_bytes + gpu.context_bytes)),
            "context_mib": gpu.map_or(0, |gpu| mib(gpu.context_bytes)),
            "prefetch": gpu.map_or(0, |gpu| gpu.prefetch),
            "hit_rate": gpu.map(|gpu| gpu.hit_rate),
        })
    });
    let spec = &plan.stages[0].spec;
    json!({
        "model": name,
        "sizes_are_estimates": is_estimate,
        "stages": stages.collect::<Vec<_>>(),
        "resident_gib": gib(plan.cpu_weight_bytes + plan.gpus().map(|gpu| gpu.ram_bytes).sum::<u64>()),
        "file_gib": gib(plan.gpus().map(|gpu| gpu.file_bytes).sum()),
        "kv_ram_gib": gib(plan.kv_ram_bytes()),
        "kv_tokens": plan.kv_tokens(),
        "kv_resident": plan.gpus().find_map(|gpu| gpu.resident_cells),
        "max_context": spec.max_context,
        "prefill_chunk": spec.prefill_rows,
        "batch": spec.sequences,
        "batch_groups": plan.batch_groups,
        "threads": plan.threads,
        "dense_quant": dense_gain,
        "predicted": plan.predicted,
        "reasons": plan.reasons,
        "notes": plan.notes,
        "hardware": hardware,
    })
}

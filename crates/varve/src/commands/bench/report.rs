//! The results of a measurement, as JSON or as text.

use std::fmt;
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;
use varve_engine::{DenseQuant, Engine, Options, Stats};

use super::profile::Profile;
use super::step_reads::StepReads;
use super::workload::{BenchCase, Measurement, PhaseResult};
use crate::console::expert_routes;

const MIB: u64 = 1 << 20;

/// What all measurements of one run have in common.
#[derive(Serialize)]
pub struct RunInfo {
    version: &'static str,
    system: &'static str,
    /// The name in the file's metadata, never its path.
    pub model: String,
    cpu: String,
    threads: usize,
    /// One per stage; empty on the CPU.
    #[serde(rename = "cards")]
    gpus: Vec<String>,
    vram_limit_mib: Vec<u64>,
    expert_slots: usize,
    pcie_frac: Option<f32>,
    /// For each stage.
    prefetch: Vec<usize>,
    prefill_chunk: usize,
    kv: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    dense_quant: Option<String>,
    load_s: f64,
}

impl RunInfo {
    pub fn of(engine: &Engine, options: &Options, load_time: Duration) -> Self {
        let gpus = engine.plan().gpus().collect::<Vec<_>>();
        let dense_quant = options.model.dense_quant;
        RunInfo {
            version: env!("CARGO_PKG_VERSION"),
            system: std::env::consts::OS,
            model: engine.model().name.clone(),
            cpu: varve_cpu::cpu_model(),
            threads: engine.plan().threads,
            gpus: gpus.iter().map(|gpu| gpu.name.clone()).collect(),
            vram_limit_mib: options.plan.vram_limit_mib.clone(),
            pcie_frac: options.plan.pcie_frac,
            prefetch: gpus.iter().map(|gpu| gpu.prefetch).collect(),
            kv: options.plan.kv.to_string(),
            dense_quant: (dense_quant != DenseQuant::None).then(|| dense_quant.to_string()),
            expert_slots: gpus.iter().map(|gpu| gpu.expert_slots).sum(),
            prefill_chunk: engine.spec().prefill_rows,
            load_s: load_time.as_secs_f64(),
        }
    }
}

impl fmt::Display for RunInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "varve   {} on {}", self.version, self.system)?;
        writeln!(f, "model   {}, loaded in {:.1} s", self.model, self.load_s)?;
        writeln!(f, "cpu     {}, {} threads", self.cpu, self.threads)?;
        if self.gpus.is_empty() {
            writeln!(f, "GPU     none")?;
        } else {
            let ahead: Vec<_> = self.prefetch.iter().map(usize::to_string).collect();
            let gpus = self.gpus.join(" + ");
            let slots = self.expert_slots;
            let ahead = ahead.join(" + ");
            writeln!(f, "GPU     {gpus}, {slots} experts cached, {ahead} fetched ahead of a layer")?;
        }
        write!(f, "options --kv {} --prefill {}", self.kv, self.prefill_chunk)?;
        if let Some(format) = &self.dense_quant {
            write!(f, " --dense-quant {format}")?;
        }
        if !self.vram_limit_mib.is_empty() {
            let limits: Vec<_> = self.vram_limit_mib.iter().map(u64::to_string).collect();
            write!(f, " --vram-limit-mib {}", limits.join(","))?;
        }
        self.pcie_frac.map_or(Ok(()), |share| write!(f, " --pcie-frac {share}"))
    }
}

/// What the windows of a measurement with `--accept` held. A window is one client's rows in one step.
#[derive(Clone, Copy, Serialize)]
pub struct ForcedAcceptance {
    /// Always true. It marks the speeds beside it as not those of a real text.
    forced_acceptance: bool,
    pub tokens_per_window: f64,
    rows_per_window: f64,
}

impl ForcedAcceptance {
    fn of(case: BenchCase, decode: &Stats) -> Option<Self> {
        let tokens = (case.generate * case.clients) as f64;
        let drafts = decode.total.drafts;
        // A window gives one token, and one more for each draft that is accepted.
        let windows = tokens - drafts.accepted as f64;
        (case.accept.is_some() && case.generate > 0).then(|| ForcedAcceptance {
            forced_acceptance: true,
            tokens_per_window: tokens / windows,
            rows_per_window: 1.0 + drafts.proposed as f64 / windows,
        })
    }
}

/// One measurement. Speeds are totals over all clients.
#[derive(Serialize)]
pub struct Report<'a> {
    #[serde(flatten)]
    pub case: BenchCase,
    pub prompt_tok_s: Option<f64>,
    pub decode_tok_s: Option<f64>,
    /// The time of a step with its draft passes, if the window is fixed.
    #[serde(skip_serializing_if = "Option::is_none")]
    window_ms: Option<f64>,
    #[serde(flatten)]
    pub forced: Option<ForcedAcceptance>,
    #[serde(skip_serializing_if = "Option::is_none")]
    step_reads: Option<StepReads>,
    pub peak_vram_mib: u64,
    planned_vram_mib: u64,
    pub peak_ram_mib: Option<u64>,
    #[serde(flatten)]
    run_info: &'a RunInfo,
    /// The sum of the two below.
    stats: Stats,
    prompt_stats: Stats,
    pub decode_stats: Stats,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub profile: Option<Profile>,
}

impl<'a> Report<'a> {
    pub fn new(
        engine: &Engine,
        run_info: &'a RunInfo,
        case: BenchCase,
        Measurement { prompt, decode }: Measurement,
    ) -> Result<Self> {
        let speed = |tokens: usize, phase: &PhaseResult| {
            (tokens > 0).then(|| (tokens * case.clients) as f64 / phase.time.as_secs_f64())
        };
        let mut stats = prompt.stats.clone();
        stats += &decode.stats;
        let planned: u64 = engine.plan().gpus().map(|gpu| gpu.vram_bytes + gpu.context_bytes).sum();
        Ok(Report {
            case,
            prompt_tok_s: speed(case.prompt, &prompt),
            decode_tok_s: speed(case.generate, &decode),
            window_ms: (case.window.filter(|_| case.generate > 0))
                .map(|_| 1e3 * decode.time.as_secs_f64() / case.generate as f64),
            forced: ForcedAcceptance::of(case, &decode.stats),
            step_reads: StepReads::mean_of(&decode.reads, engine.plan()),
            peak_vram_mib: engine.vram_bytes()?.div_ceil(MIB),
            planned_vram_mib: planned.div_ceil(MIB),
            peak_ram_mib: varve_os::peak_resident_bytes().map(|bytes| bytes.div_ceil(MIB)),
            run_info,
            stats,
            prompt_stats: prompt.stats,
            decode_stats: decode.stats,
            profile: None,
        })
    }
}

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let BenchCase { prompt, generate, clients, window, accept } = self.case;
        let or_unknown = |text: Option<String>| text.unwrap_or_else(|| "n/a".to_owned());
        writeln!(f, "\n{clients} × ({prompt} prompt tokens + {generate} generated)")?;
        let phases = [
            ("prompt", self.prompt_tok_s, &self.prompt_stats),
            ("decode", self.decode_tok_s, &self.decode_stats),
        ];
        for (phase, speed, stats) in phases {
            let speed = or_unknown(speed.map(|speed| format!("{speed:.1}")));
            writeln!(f, "{phase}  {speed:>9} tok/s   experts: {}", expert_routes(stats))?;
            if stats.total.kv.block_reads > 0 {
                writeln!(f, "{phase} KV: {}", stats.total.kv)?;
            }
        }
        if let Some((rows, ms)) = window.zip(self.window_ms) {
            writeln!(f, "window  {ms:>9.2} ms      {rows} rows, every draft rejected")?;
        }
        if let Some((chance, forced)) = accept.zip(self.forced) {
            let ForcedAcceptance { tokens_per_window, rows_per_window, .. } = forced;
            writeln!(
                f,
                "window  {tokens_per_window:>9.2} tokens  of {rows_per_window:.2} rows, with acceptance forced to {chance}"
            )?;
        }
        if let Some(reads) = &self.step_reads {
            writeln!(f, "{reads}")?;
        }
        let ram = or_unknown(self.peak_ram_mib.map(|mib| mib.to_string()));
        let vram = self.peak_vram_mib;
        let planned = self.planned_vram_mib;
        write!(f, "peak    {vram} MiB of VRAM ({planned} planned), {ram} MiB of RAM")?;
        if let Some(profile) = &self.profile {
            write!(f, "\n\n{profile}")?;
        }
        Ok(())
    }
}

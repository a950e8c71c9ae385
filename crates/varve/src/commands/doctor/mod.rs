//! `varve doctor`: checks the PC, and says what to do about each finding.

mod disk;
mod gpus;
mod model;
mod spill;

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use varve_cpu::Isa;
use varve_engine::{GpuSelection, Model};
use varve_gguf::Gguf;

use crate::model_arg::ModelArg;
use crate::options::EngineArgs;
use crate::server_client::ServerArgs;
use crate::system_info::{GIB, SystemInfo};
use crate::{nvrtc, store};

#[derive(clap::Args)]
#[command(mut_group("EngineArgs", |group| group.requires("model")))]
pub struct Args {
    /// The model for --self-test, as for `varve run`
    #[arg(requires = "self_test")]
    model: Option<PathBuf>,
    /// Also run the kernels on each GPU, and compare with the CPU. With a MODEL, test only that: how well it predicts a
    /// text and copies a list, and how many drafts are accepted
    #[arg(long)]
    self_test: bool,
    /// First fetch NVIDIA's compiler NVRTC from PyPI, for each GPU that lacks it
    #[arg(long)]
    fetch_nvrtc: bool,
    #[command(flatten, next_help_heading = "The server that is checked for a spill of VRAM, on Windows")]
    server: ServerArgs,
    #[command(flatten)]
    engine: EngineArgs,
}

enum Verdict {
    Fine,
    /// varve runs, but could run better.
    Advice(&'static str),
    /// Something cannot run.
    Fault(String),
}

/// Prints findings as they come, since some take a while.
#[derive(Default)]
struct Findings {
    faults: usize,
}

impl Findings {
    fn add(&mut self, topic: &str, fact: impl std::fmt::Display, verdict: Verdict) -> Result<()> {
        let (mark, remedy) = match &verdict {
            Verdict::Fine => ("ok", None),
            Verdict::Advice(advice) => ("note", Some(*advice)),
            Verdict::Fault(remedy) => ("FAULT", Some(remedy.as_str())),
        };
        self.faults += usize::from(matches!(verdict, Verdict::Fault(_)));
        let remedy = remedy.map_or(String::new(), |remedy| format!("\n{:18}-> {remedy}", ""));
        Ok(writeln!(io::stdout(), "{mark:6}{topic:12}{fact:#}{remedy}")?)
    }
}

fn advise_if(applies: bool, advice: &'static str) -> Verdict {
    if applies { Verdict::Advice(advice) } else { Verdict::Fine }
}

pub fn run(args: &Args, command: &clap::Command) -> Result<()> {
    let mut findings = Findings::default();
    if let Some(path) = &args.model {
        let options = args.engine.to_options()?;
        nvrtc::provide(&options.plan.gpus, args.fetch_nvrtc)?;
        return model::check(&ModelArg::new(path.clone()), options, &mut findings);
    }
    nvrtc::use_fetched();
    if args.fetch_nvrtc {
        nvrtc::provide(&GpuSelection::Auto, true)?;
    }
    let system = SystemInfo::probe()?;
    check_host(&system, &mut findings)?;
    gpus::check(&system, args.self_test, &mut findings)?;
    spill::check(&system, &args.server, command, &mut findings)?;
    disk::check(&mut findings)?;
    check_models(&mut findings)?;
    ensure!(findings.faults == 0, "faults found: {}", findings.faults);
    Ok(())
}

fn check_host(system: &SystemInfo, findings: &mut Findings) -> Result<()> {
    let cpu = format!("{}, {} cores, {}", varve_cpu::cpu_model(), varve_cpu::physical_cores(), Isa::best());
    let slow = "without AVX2 or Arm's sdot the CPU's experts are slow: use --pcie-frac 1, and in a virtual machine pass the host's CPU through";
    findings.add("cpu", cpu, advise_if(Isa::supported().len() == 1, slow))?;
    let total = system.ram_bytes as f64 / GIB;
    let available = system.available_ram_bytes as f64 / GIB;
    let crowded = "other programs hold over half of it: close them before a large model starts";
    findings.add(
        "ram",
        format!("{total:.0} GiB, {available:.0} available"),
        advise_if(available < total / 2.0, crowded),
    )
}

fn check_models(findings: &mut Findings) -> Result<()> {
    let models = store::open()?.list();
    if models.is_empty() {
        findings.add(
            "models",
            "none has been pulled",
            Verdict::Advice("`varve list` shows which fit this PC"),
        )?;
    }
    for held in models {
        let name = &held.entry.name;
        let Some(path) = &held.path else {
            findings.add(
                "model",
                format!("{name} is incomplete"),
                Verdict::Advice("`varve pull` resumes it, `varve rm` removes it"),
            )?;
            continue;
        };
        let open = || -> Result<()> {
            let gguf = Gguf::open(path)?;
            if !held.entry.is_extra {
                Model::load(&gguf)?;
            }
            Ok(())
        };
        match open() {
            Ok(()) => findings.add("model", format!("{name} opens"), Verdict::Fine)?,
            Err(error) => findings.add(
                "model",
                format!("{name}: {error}"),
                Verdict::Fault(format!("`varve rm {name}`, then pull it again")),
            )?,
        }
    }
    Ok(())
}

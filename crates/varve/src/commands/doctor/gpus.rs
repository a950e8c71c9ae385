//! The driver, and each GPU with its compiler and its PCIe link.

use std::sync::Arc;

use anyhow::Result;
use varve_engine::MachineOptions;
use varve_gpu::driver::{self, Budget, Capability, CompilerChain, Context, GpuInfo, HostBuffer, Target};

use super::{Findings, Verdict, advise_if};
use crate::home;
use crate::system_info::{GIB, SystemInfo};

const CHUNK_BYTES: usize = 64 << 20;
/// Where the system states no budget, a trial of pinning stops here, short of troubling it.
const PROBED_BYTES: u64 = 2 << 30;
/// Below PCIe 3.0 x16 and 4.0 x8, in GB/s.
const SLOW_PCIE: f64 = 9.0;

pub fn check(system: &SystemInfo, with_self_test: bool, findings: &mut Findings) -> Result<()> {
    let no_gpu = || match with_self_test {
        true => Verdict::Fault("--self-test needs a GPU".into()),
        false => Verdict::Advice("models run on the CPU; if the PC has an NVIDIA GPU, install its driver"),
    };
    match (driver::driver_version(), &system.gpus) {
        (_, Err(error)) => {
            return findings.add(
                "driver",
                error,
                Verdict::Fault("update the driver and restart the PC".into()),
            );
        }
        (None, _) => return findings.add("driver", driver::Error::NoDriver, no_gpu()),
        (_, Ok(gpus)) if gpus.is_empty() => return findings.add("driver", "it finds no GPU", no_gpu()),
        (Some((major, minor)), _) => {
            findings.add("driver", format!("CUDA {major}.{minor}"), Verdict::Fine)?
        }
    }
    for gpu in system.gpus() {
        let topic = format!("GPU {}", gpu.index);
        if gpu.capability < Capability::OLDEST {
            let remedy = "the kernels need a GTX 10 or a P100 at least: use --gpu none";
            findings.add(
                &topic,
                format!("{}, capability {}", gpu.name, gpu.capability),
                Verdict::Fault(remedy.into()),
            )?;
        } else if let Err(error) = check_gpu(system, gpu, &topic, with_self_test, findings) {
            findings.add(
                &topic,
                error,
                Verdict::Fault("close other programs that use the GPU, and see what nvidia-smi says".into()),
            )?;
        }
    }
    Ok(())
}

fn check_gpu(
    system: &SystemInfo,
    gpu: &GpuInfo,
    topic: &str,
    with_self_test: bool,
    findings: &mut Findings,
) -> Result<()> {
    let context = Context::open(gpu.index)?;
    let Budget { free_bytes, pinnable_bytes, drives_display } = context.budget()?;
    let [free, total] = [free_bytes, gpu.total_bytes].map(|bytes| bytes as f64 / GIB);
    let display = if drives_display { ", drives a display" } else { "" };
    let fact =
        format!("{}, capability {}, {free:.1} of {total:.1} GiB free{display}", gpu.name, gpu.capability);
    findings.add(
        topic,
        fact,
        advise_if(total - free > 2.0, "what other programs hold is lost to the expert cache: close them"),
    )?;

    let rate = varve_gpu::pcie_rate(&context)? / 1e9;
    let slow = "a narrow PCIe link slows long prompts: put the GPU in the x16 slot next to the CPU";
    findings.add("  pcie", format!("{rate:.1} GB/s from RAM"), advise_if(rate < SLOW_PCIE, slow))?;

    let (fact, verdict) = match pinnable_bytes {
        Some(bytes) => pin_budget(bytes),
        None => pin_trial(&context, system),
    };
    findings.add("  pinnable", fact, verdict)?;

    // There is no cache here, so the compiler really runs.
    let compilers = CompilerChain::new(Target::Cubin(gpu.capability), None);
    let working = compilers.try_each(|compiler| {
        varve_gpu::check_compiler(compiler, Some(&context))?;
        Ok(compiler.clone())
    });
    let compiler = match working {
        Ok(compiler) => compiler,
        Err(driver::Error::NoCompiler { reasons, .. }) => {
            return findings.add(
                "  nvrtc",
                reasons,
                Verdict::Fault("run `varve doctor --fetch-nvrtc`".into()),
            );
        }
        Err(error) => return Err(error.into()),
    };
    let is_ptx = matches!(compiler.target(), Target::Ptx(_));
    let older =
        "this NVRTC is older than the GPU, so the driver translates PTX; a newer one may give faster kernels";
    findings.add("  nvrtc", format!("{compiler} compiles a kernel"), advise_if(is_ptx, older))?;
    let mut options = MachineOptions::default();
    options.kernel_cache = home::folder().map(|home| home.join("kernels"));
    match with_self_test.then(|| varve_engine::self_test(gpu.index, &options)) {
        None => Ok(()),
        Some(Ok(fact)) => findings.add("  self-test", fact, Verdict::Fine),
        Some(Err(error)) => findings.add(
            "  self-test",
            error,
            Verdict::Fault("varve uses this GPU only once it passes; --gpu none runs on the CPU".into()),
        ),
    }
}

/// A driver that states a budget is not tried, since one refused pin makes it refuse all later allocations.
fn pin_budget(bytes: u64) -> (String, Verdict) {
    let raise =
        "the CPU computes the misses that are not pinned; many WSL systems allow more: try --pin-limit-mib";
    (format!("{:.1} GiB, by the system's budget", bytes as f64 / GIB), advise_if(varve_os::is_wsl(), raise))
}

fn pin_trial(context: &Arc<Context>, system: &SystemInfo) -> (String, Verdict) {
    let wanted = (PROBED_BYTES.min(system.available_ram_bytes / 2) as usize).div_ceil(CHUNK_BYTES);
    let pinned =
        (0..wanted).map_while(|_| HostBuffer::new(context, CHUNK_BYTES).ok()).collect::<Vec<_>>().len();
    // The refusal is the trial's own, and says nothing about a model that is loaded later.
    driver::take_pin_refusal();
    let bound = if pinned == wanted { "at least" } else { "only" };
    let limited = "the GPU cannot fetch experts from the rest of RAM by itself";
    (format!("{bound} {:.1} GiB", (pinned * CHUNK_BYTES) as f64 / GIB), advise_if(pinned < wanted, limited))
}

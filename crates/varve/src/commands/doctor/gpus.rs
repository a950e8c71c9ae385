//! The driver, and each GPU with its compiler and its PCIe link.

use std::sync::Arc;

use anyhow::Result;
use varve_engine::MachineOptions;
use varve_gpu::driver::{self, Budget, CompilerChain, Context, GpuInfo, HostBuffer, Target, Vendor};

use super::{Findings, Verdict, advise_if};
use crate::home;
use crate::system_info::{GIB, SystemInfo};

const CHUNK_BYTES: usize = 64 << 20;
/// Where the system states no budget, a trial of pinning stops here, short of troubling it.
const PROBED_BYTES: u64 = 2 << 30;
/// Below PCIe 3.0 x16 and 4.0 x8, in GB/s.
const SLOW_PCIE: f64 = 9.0;
const HIP_FAILS: &str =
    "no Radeon is used; update its driver, and on Linux join the groups `render` and `video`";
const LEFT_OUT: &str = "models run on the other GPUs, or else on the CPU";

pub fn check(system: &SystemInfo, with_self_test: bool, findings: &mut Findings) -> Result<()> {
    let no_gpu = || match with_self_test {
        true => Verdict::Fault("--self-test needs a GPU".into()),
        false => Verdict::Advice(
            "models run on the CPU; an NVIDIA GPU needs its driver, and a Radeon needs ROCm or the HIP SDK",
        ),
    };
    let mut has_driver = false;
    for vendor in [Vendor::Nvidia, Vendor::Amd] {
        let (fact, verdict) = match (driver::gpus_of(vendor), driver::driver_version(vendor)) {
            // HIP's failure stops no start.
            (Err(error), _) if vendor == Vendor::Amd => (error.to_string(), Verdict::Advice(HIP_FAILS)),
            (Err(error), _) => {
                (error.to_string(), Verdict::Fault("update the driver and restart the PC".into()))
            }
            (Ok(gpus), Some((major, minor))) if !gpus.is_empty() => {
                (format!("{} {major}.{minor}", vendor.runtime()), Verdict::Fine)
            }
            (Ok(_), Some(_)) if system.gpus().is_empty() => {
                (format!("{} finds no GPU", vendor.runtime()), no_gpu())
            }
            (Ok(_), _) => continue,
        };
        has_driver = true;
        findings.add("driver", fact, verdict)?;
    }
    if !has_driver {
        return findings.add("driver", driver::Error::NoDriver, no_gpu());
    }
    for gpu in system.gpus() {
        let topic = format!("GPU {}", gpu.index);
        if let Some(reason) = gpu.reason_to_leave_out(system.gpus()) {
            findings.add(&topic, format!("{} is left out: {reason}", gpu.name), Verdict::Advice(LEFT_OUT))?;
        } else if let Err(error) = check_gpu(system, gpu, &topic, with_self_test, findings) {
            let remedy = "close other programs that use the GPU, and see what nvidia-smi or rocm-smi says";
            findings.add(&topic, error, Verdict::Fault(remedy.into()))?;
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
    let fact = format!("{}, {}, {free:.1} of {total:.1} GiB free{display}", gpu.name, gpu.architecture);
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

    let topic = format!("  {}", gpu.vendor().compiler().to_lowercase());
    // There is no cache here, so the compiler really runs.
    let compilers = CompilerChain::new(gpu.architecture.target(), None);
    let working = compilers.try_each(|compiler| {
        varve_gpu::check_compiler(compiler, Some(&context))?;
        Ok(compiler.clone())
    });
    let compiler = match working {
        Ok(compiler) => compiler,
        Err(driver::Error::NoCompiler { reasons, .. }) => {
            let remedy = match gpu.vendor() {
                Vendor::Nvidia => "run `varve doctor --fetch-nvrtc`",
                Vendor::Amd => Vendor::Amd.compiler_advice(),
            };
            return findings.add(&topic, reasons, Verdict::Fault(remedy.into()));
        }
        Err(error) => return Err(error.into()),
    };
    let is_ptx = matches!(compiler.target(), Target::Ptx(_));
    let older =
        "this NVRTC is older than the GPU, so the driver translates PTX; a newer one may give faster kernels";
    findings.add(&topic, format!("{compiler} compiles a kernel"), advise_if(is_ptx, older))?;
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

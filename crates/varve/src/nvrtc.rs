//! Makes a driver enough: fetches NVIDIA's run-time compiler where a GPU has none.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use varve_engine::GpuSelection;
use varve_gpu::driver::{self, Compiler, CompilerChain, GpuInfo, Target, Vendor};
use varve_hub::NvrtcWheel;

use crate::console::Progress;
use crate::{home, questions};

fn folder() -> Option<PathBuf> {
    Some(home::folder()?.join("nvrtc"))
}

/// The first compiler, the system's or a fetched one, that compiles a real kernel for a GPU. The kernel is cached, so
/// only the first start pays for it.
fn find(gpu: &GpuInfo) -> driver::Result<Compiler> {
    let cache = home::folder().map(|home| home.join("kernels"));
    let compilers = CompilerChain::new(gpu.architecture.target(), cache.as_deref());
    compilers.try_each(|compiler| varve_gpu::check_compiler(compiler, None).map(|()| compiler.clone()))
}

/// Lets the engine, and all else in this process, use the NVRTC that varve has fetched.
pub fn use_fetched() {
    if let Some(folder) = folder() {
        driver::add_nvrtc_folder(folder);
    }
}

/// Loads a compiler for each GPU that `gpus` may use. NVRTC is fetched if the user agrees.
pub fn provide(gpus: &GpuSelection, says_yes: bool) -> Result<()> {
    use_fetched();
    // A driver that fails, and a GPU that the kernels cannot run on, are the engine's to report.
    let all = if *gpus == GpuSelection::None { Vec::new() } else { driver::gpus().unwrap_or_default() };
    let is_used = |gpu: &&GpuInfo| match gpus {
        GpuSelection::List(indices) => indices.contains(&gpu.index) && gpu.architecture.refusal().is_none(),
        _ => gpu.reason_to_leave_out(&all).is_none(),
    };
    for gpu in all.iter().filter(is_used) {
        let compiler = match find(gpu) {
            Err(missing @ driver::Error::NoCompiler { .. }) => fetch(gpu, says_yes, missing)?,
            found => found?,
        };
        if let Target::Ptx(_) = compiler.target() {
            tracing::info!("{} is newer than its compiler, so it runs PTX from {compiler}", gpu.name);
        }
    }
    Ok(())
}

fn fetch(gpu: &GpuInfo, says_yes: bool, missing: driver::Error) -> Result<Compiler> {
    let versions = driver::driver_version(Vendor::Nvidia).zip(gpu.architecture.target().capability());
    let wheel = versions.and_then(|((major, _), capability)| NvrtcWheel::for_driver(major, capability.0));
    let wheel = wheel.ok_or_else(|| missing.clone())?;
    if let driver::Error::NoCompiler { reasons, .. } = missing {
        tracing::info!("no usable NVRTC is installed: {reasons}");
    }
    let name = &gpu.name;
    let megabytes = wheel.file.size / 1_000_000;
    let need =
        format!("{name} needs NVIDIA's compiler NVRTC {}, which does not come with the driver", wheel.major);
    let question = format!("{need}.\nFetch it from PyPI ({megabytes} MB, under NVIDIA's licence)?");
    ensure!(
        says_yes || questions::can_ask() && questions::confirm(&question)?,
        "{need}: `varve doctor --fetch-nvrtc` fetches it ({megabytes} MB), and --gpu none runs on the CPU"
    );
    let folder = folder().context("there is no folder for NVRTC; set VARVE_HOME")?;
    let progress = Progress::of_bytes();
    tracing::info!("fetching NVRTC {} into {}", wheel.major, folder.display());
    wheel.install(&folder, &|task, done, total| progress.show(task, done, total))?;
    Ok(find(gpu)?)
}

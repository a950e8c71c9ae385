//! Makes a driver enough: fetches NVIDIA's run-time compiler where a card has none.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use varve_cuda::driver::{self, Capability, CardInfo, Compiler, CompilerChain, Target};
use varve_engine::Gpus;
use varve_hub::NvrtcWheel;

use crate::console::Progress;
use crate::{guide, home};

fn folder() -> Option<PathBuf> {
    Some(home::folder()?.join("nvrtc"))
}

/// The first NVRTC, the system's or a fetched one, that compiles a real kernel for a GPU. The kernel is cached, so
/// only the first start pays for it.
fn find(card: &CardInfo) -> driver::Result<Compiler> {
    let cache = home::folder().map(|home| home.join("kernels"));
    let compilers = CompilerChain::new(Target::Cubin(card.capability), cache.as_deref());
    compilers.try_each(|compiler| varve_cuda::check_compiler(compiler, None).map(|()| compiler.clone()))
}

/// Lets the engine, and all else in this process, use the NVRTC that varve has fetched.
pub fn use_fetched() {
    if let Some(folder) = folder() {
        driver::add_nvrtc_folder(folder);
    }
}

/// Loads an NVRTC for each card that `gpus` may use, fetching it if the user agrees.
pub fn provide(gpus: &Gpus, says_yes: bool) -> Result<()> {
    use_fetched();
    let is_used = |card: &&CardInfo| match gpus {
        Gpus::List(indices) => indices.contains(&card.index),
        Gpus::Auto => card.capability >= Capability::OLDEST,
        _ => true,
    };
    // A driver that fails is the engine's to report.
    let cards = if *gpus == Gpus::None { Vec::new() } else { driver::cards().unwrap_or_default() };
    for card in cards.iter().filter(is_used) {
        let compiler = match find(card) {
            Err(missing @ driver::Error::NoCompiler { .. }) => fetch(card, says_yes, missing)?,
            found => found?,
        };
        if let Target::Ptx(_) = compiler.target() {
            tracing::info!("{} is newer than its compiler, so it runs PTX from {compiler}", card.name);
        }
    }
    Ok(())
}

fn fetch(card: &CardInfo, says_yes: bool, missing: driver::Error) -> Result<Compiler> {
    let wheel = driver::driver_version().and_then(|(major, _)| NvrtcWheel::suiting(major, card.capability.0));
    let wheel = wheel.ok_or_else(|| missing.clone())?;
    if let driver::Error::NoCompiler { reasons, .. } = missing {
        tracing::info!("no usable NVRTC is installed: {reasons}");
    }
    let (name, megabytes) = (&card.name, wheel.file.size / 1_000_000);
    let need =
        format!("{name} needs NVIDIA's compiler NVRTC {}, which does not come with the driver", wheel.major);
    let question = format!("{need}.\nFetch it from PyPI ({megabytes} MB, under NVIDIA's licence)?");
    ensure!(
        says_yes || guide::can_ask() && guide::confirm(&question)?,
        "{need}: `varve doctor --fetch-nvrtc` fetches it ({megabytes} MB), and --gpu none runs on the CPU"
    );
    let (folder, progress) =
        (folder().context("there is no folder for NVRTC; set VARVE_HOME")?, Progress::of_bytes());
    tracing::info!("fetching NVRTC {} into {}", wheel.major, folder.display());
    wheel.install(&folder, &|task, done, total| progress.show(task, done, total))?;
    Ok(find(card)?)
}

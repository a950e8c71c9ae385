//! The driver, and each card with its compiler and its link.

use anyhow::Result;
use varve_cuda::driver::{self, Capability, CardInfo, CompilerChain, Context, HostBuffer, Target};

use super::{Report, Verdict, advise_if, self_test};
use crate::machine::{GIB, Machine};

const CHUNK_BYTES: usize = 64 << 20;
/// Pinning stops here: past WSL's limit of 1 GiB, and short of troubling the system.
const PROBED_BYTES: u64 = 2 << 30;
/// Below PCIe 3.0 x16 and 4.0 x8, in GB/s.
const SLOW_LINK: f64 = 9.0;

pub fn check(machine: &Machine, with_self_test: bool, report: &mut Report) -> Result<()> {
    let no_card = || match with_self_test {
        true => Verdict::Fault("--self-test needs a card".into()),
        false => Verdict::Advice("models run on the CPU; if the PC has an NVIDIA card, install its driver"),
    };
    match (driver::driver_version(), &machine.cards) {
        (_, Err(error)) => {
            return report.add(
                "driver",
                error,
                Verdict::Fault("update the driver and restart the PC".into()),
            );
        }
        (None, _) => return report.add("driver", driver::Error::NoDriver, no_card()),
        (_, Ok(cards)) if cards.is_empty() => return report.add("driver", "it finds no card", no_card()),
        (Some((major, minor)), _) => report.add("driver", format!("CUDA {major}.{minor}"), Verdict::Fine)?,
    }
    for card in machine.cards() {
        let topic = format!("card {}", card.index);
        if card.capability < Capability::OLDEST {
            let remedy = "the kernels need a V100 or an RTX 20 at least: use --gpu none";
            report.add(
                &topic,
                format!("{}, capability {}", card.name, card.capability),
                Verdict::Fault(remedy.into()),
            )?;
        } else if let Err(error) = check_card(machine, card, &topic, with_self_test, report) {
            report.add(
                &topic,
                error,
                Verdict::Fault("close other programs that use the card, and see what nvidia-smi says".into()),
            )?;
        }
    }
    Ok(())
}

fn check_card(
    machine: &Machine,
    card: &CardInfo,
    topic: &str,
    with_self_test: bool,
    report: &mut Report,
) -> Result<()> {
    let context = Context::open(card.index)?;
    let [free, total] = <[u64; 2]>::from(context.memory()?).map(|bytes| bytes as f64 / GIB);
    let fact = format!("{}, capability {}, {free:.1} of {total:.1} GiB free", card.name, card.capability);
    report.add(
        topic,
        fact,
        advise_if(total - free > 2.0, "what other programs hold is lost to the expert cache: close them"),
    )?;

    let rate = varve_cuda::link_rate(&context)? / 1e9;
    let slow = "a narrow link slows long prompts: put the card in the x16 slot next to the CPU";
    report.add("  link", format!("{rate:.1} GB/s from RAM"), advise_if(rate < SLOW_LINK, slow))?;

    let wanted = (PROBED_BYTES.min(machine.available_ram_bytes / 2) as usize).div_ceil(CHUNK_BYTES);
    let pinned =
        (0..wanted).map_while(|_| HostBuffer::new(&context, CHUNK_BYTES).ok()).collect::<Vec<_>>().len();
    let fact = format!(
        "{} {:.1} GiB",
        if pinned == wanted { "at least" } else { "only" },
        (pinned * CHUNK_BYTES) as f64 / GIB
    );
    let limited =
        "the card cannot fetch experts from the rest of RAM by itself; WSL has this limit, Linux does not";
    report.add("  pinnable", fact, advise_if(pinned < wanted, limited))?;

    // There is no cache here, so the compiler really runs.
    let compilers = CompilerChain::new(Target::Cubin(card.capability), None);
    let working = compilers.try_each(|compiler| {
        varve_cuda::check_compiler(compiler, Some(&context))?;
        Ok(compiler.clone())
    });
    let compiler = match working {
        Ok(compiler) => compiler,
        Err(driver::Error::NoCompiler { reasons, .. }) => {
            return report.add("  nvrtc", reasons, Verdict::Fault("run `varve doctor --fetch-nvrtc`".into()));
        }
        Err(error) => return Err(error.into()),
    };
    let is_ptx = matches!(compiler.target(), Target::Ptx(_));
    let older =
        "this NVRTC is older than the GPU, so the driver translates PTX; a newer one may give faster kernels";
    report.add("  nvrtc", format!("{compiler} compiles a kernel"), advise_if(is_ptx, older))?;
    match with_self_test.then(|| self_test::run(card.index)) {
        None => Ok(()),
        Some(Ok(fact)) => report.add("  self-test", fact, Verdict::Fine),
        Some(Err(error)) => report.add(
            "  self-test",
            error,
            Verdict::Fault("undo any overclocking; if it stays, report it with this output".into()),
        ),
    }
}

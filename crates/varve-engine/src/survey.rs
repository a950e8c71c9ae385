//! Describes this PC to the planner.

mod kept_rates;
mod load;

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use varve_cpu::Probe;
use varve_device::DeviceError;
use varve_gpu::driver::{self, Budget, Context, GpuInfo, Vendor};
use varve_plan::{CpuRates, Gpu, GpuRates, GpuSelection, Hardware};
use varve_quant::Format;

use self::kept_rates::{Kept, Measurement, RatesFile};
use crate::options::Options;
use crate::{Error, Result};

/// The batch size at which a core's rate of multiply-adds is measured.
const MANY_ROWS: usize = 32;
/// When this much more VRAM is free than at the last measurement, a program that used the GPU then has ended.
const FREED_VRAM_BYTES: u64 = 1 << 30;

/// This PC as it is now, with the GPUs that the options may use.
pub fn survey(options: &Options) -> Result<Hardware> {
    describe(&open_gpus(&options.plan.gpus)?, options.machine.rates_file.as_deref(), Rates::MeasureIfDue)
}

/// Opens the GPUs that the options may use: free VRAM can only be measured with a context open.
pub(crate) fn open_gpus(selection: &GpuSelection) -> Result<Vec<Arc<Context>>> {
    let mut gpus = if *selection == GpuSelection::None {
        Vec::new()
    } else {
        driver::gpus().map_err(DeviceError::from)?
    };
    let has_nvidia_driver = || driver::driver_version(Vendor::Nvidia).is_some();
    if matches!(selection, GpuSelection::Auto | GpuSelection::Spread)
        && gpus.is_empty()
        && has_nvidia_driver()
    {
        tracing::warn!(
            "the NVIDIA driver is installed but finds no GPU, so the model runs on the CPU; see what nvidia-smi says"
        );
    }
    let all = gpus.clone();
    gpus.retain(|gpu| match selection {
        GpuSelection::List(indices) => indices.contains(&gpu.index),
        _ => {
            let reason = gpu.reason_to_leave_out(&all);
            reason
                .inspect(|reason| tracing::info!("GPU {} ({}) is left out: {reason}", gpu.index, gpu.name))
                .is_none()
        }
    });
    gpus.iter().try_for_each(varve_gpu::check_architecture)?;
    let may_skip_gpus = selection.resolve(gpus.len()) == GpuSelection::Auto;
    let mut contexts = Vec::new();
    let mut failure = None;
    for GpuInfo { index, name, .. } in gpus {
        match Context::open(index) {
            Ok(context) => contexts.push(context),
            Err(error) => {
                tracing::warn!("GPU {index} ({name}) cannot be used: {error}");
                failure = Some(error);
            }
        }
    }
    match failure {
        Some(error) if !may_skip_gpus || contexts.is_empty() => Err(DeviceError::from(error).into()),
        _ => Ok(contexts),
    }
}

/// Where the rates of the CPU and the GPUs come from.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Rates {
    MeasureIfDue,
    /// A CPU that has never been measured counts as a typical one, and only such a GPU is measured.
    Stored,
}

/// The free memory and the rates of this PC, with the GPUs of `contexts`.
pub(crate) fn describe(
    contexts: &[Arc<Context>],
    rates_file: Option<&Path>,
    rates: Rates,
) -> Result<Hardware> {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let mut file = RatesFile::open(rates_file);
    let gpus = contexts.iter().map(|context| describe_gpu(context, &mut file.rates.gpus, rates, now));
    let mut gpus: Vec<_> = gpus.collect::<driver::Result<_>>().map_err(DeviceError::from)?;
    let commit_bytes = varve_os::available_commit_bytes();
    for gpu in &mut gpus {
        gpu.free_bytes = gpu.free_bytes.min(commit_bytes.unwrap_or(u64::MAX));
    }

    let cores = varve_cpu::physical_cores();
    let ram_bytes = varve_os::available_ram_bytes().unwrap_or(u64::MAX);
    let key = format!("{}, {cores} cores", varve_cpu::cpu_model());
    if rates == Rates::MeasureIfDue {
        refresh_cpu(&mut file.rates.cpus, &key, now, load::is_cpu_busy, || measure_cpu(cores))
            .map_err(Error::system("measure the CPU"))?;
    }
    file.save();
    let cpu = file.rates.cpus.get(&key).map_or_else(CpuRates::typical, |kept| kept.rates.clone());
    Ok(Hardware {
        cores,
        numa_nodes: varve_cpu::numa_nodes(),
        ram_bytes,
        commit_bytes,
        disk_bytes_per_s: None,
        cpu,
        gpus,
    })
}

/// Measures the CPU if it has no rates, or if they are in doubt and no other program is in the way.
fn refresh_cpu(
    cpus: &mut BTreeMap<String, Kept<CpuRates>>,
    key: &str,
    now: u64,
    is_busy: impl FnOnce() -> io::Result<bool>,
    measure: impl FnOnce() -> io::Result<CpuRates>,
) -> io::Result<()> {
    let kept = cpus.get(key);
    let was_busy = kept.and_then(|kept| kept.last.as_ref()).is_some_and(|last| last.cpu_was_busy);
    if kept.is_some_and(|kept| !was_busy && !kept.is_due(now)) {
        return Ok(());
    }
    let cpu_was_busy = is_busy()?;
    if cpu_was_busy && kept.is_some() {
        return Ok(());
    }
    let measurement = Measurement { rates: measure()?, unix_seconds: now, cpu_was_busy, free_vram_bytes: 0 };
    cpus.insert(key.to_owned(), Kept::after(kept, measurement));
    Ok(())
}

fn is_gpu_due(kept: &Kept<GpuRates>, now: u64, free_bytes: u64) -> bool {
    let freed_bytes = kept.last.as_ref().map_or(0, |last| free_bytes.saturating_sub(last.free_vram_bytes));
    kept.is_due(now) || freed_bytes >= FREED_VRAM_BYTES
}

fn describe_gpu(
    context: &Arc<Context>,
    gpus: &mut BTreeMap<String, Kept<GpuRates>>,
    rates: Rates,
    now: u64,
) -> driver::Result<Gpu> {
    let info = context.info();
    let Budget { free_bytes, pinnable_bytes, drives_display } = context.budget()?;
    let [domain, bus, device] = info.pci_address;
    let key = format!("{} at {domain:04x}:{bus:02x}:{device:02x}", info.name);
    let kept = gpus.get(&key);
    if kept.is_none_or(|kept| rates == Rates::MeasureIfDue && is_gpu_due(kept, now, free_bytes)) {
        let rates = GpuRates {
            vram_bytes_per_s: varve_gpu::vram_rate(context)?,
            pcie_bytes_per_s: varve_gpu::pcie_rate(context)?,
            sm_count: info.sm_count,
            clock_hz: 1e3 * f64::from(info.clock_khz),
            capability: info
                .architecture
                .target()
                .capability()
                .map_or(GpuRates::AMD, |capability| capability.0),
        };
        let measurement =
            Measurement { rates, unix_seconds: now, cpu_was_busy: false, free_vram_bytes: free_bytes };
        gpus.insert(key.clone(), Kept::after(kept, measurement));
    }
    // A part of the RAM that the firmware has set aside for the GPU is VRAM like any other.
    let is_set_aside = varve_os::installed_ram_bytes().is_some_and(|ram_bytes| info.total_bytes > ram_bytes);
    let shares_ram = info.is_integrated && (info.vendor() == Vendor::Nvidia || !is_set_aside);
    // What other programs hold cannot be told from the context.
    let context_bytes =
        info.total_bytes.saturating_sub(free_bytes).min(Gpu::usual_context_bytes(info.sm_count));
    Ok(Gpu {
        index: info.index,
        name: info.name.clone(),
        total_bytes: info.total_bytes,
        // There, CUDA counts the page cache as taken, although it gives way.
        free_bytes: match varve_os::available_ram_bytes() {
            Some(ram_bytes) if shares_ram && info.vendor() == Vendor::Nvidia => {
                ram_bytes.min(info.total_bytes)
            }
            _ => free_bytes,
        },
        context_bytes,
        pinnable_bytes,
        drives_display,
        shares_ram,
        rates: gpus[&key].rates,
    })
}

fn measure_cpu(cores: usize) -> io::Result<CpuRates> {
    let mut probe = Probe::new(cores)?;
    let formats = Format::ALL.into_iter().filter(|&format| format != Format::F8E4m3);
    Ok(CpuRates {
        ram_bytes_per_s: probe.ram_rate(),
        core_macs_per_s: probe.core_rate(Format::Iq4Nl, MANY_ROWS),
        core_weights_per_s: formats
            .map(|format| (format.name().to_owned(), probe.core_rate(format, 1)))
            .collect(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: u64 = 3600;

    #[derive(Clone, Copy, PartialEq)]
    enum Load {
        Busy,
        Idle,
    }

    /// The RAM rate that a start uses, if measuring would give `measured`.
    fn start(cpus: &mut BTreeMap<String, Kept<CpuRates>>, now: u64, load: Load, measured: f64) -> f64 {
        let measure = || Ok(CpuRates { ram_bytes_per_s: measured, ..CpuRates::typical() });
        refresh_cpu(cpus, "cpu", now, || Ok(load == Load::Busy), measure).unwrap();
        cpus["cpu"].rates.ram_bytes_per_s
    }

    #[test]
    fn a_busy_cpu_is_measured_again_as_soon_as_it_is_idle() {
        let cpus = &mut BTreeMap::new();
        assert_eq!(start(cpus, 0, Load::Busy, 10.0), 10.0);
        assert_eq!(start(cpus, 1, Load::Busy, 20.0), 10.0);
        assert_eq!(start(cpus, 2, Load::Idle, 50.0), 50.0);
        let unwanted = || Err(io::Error::other("a second start must not measure"));
        refresh_cpu(cpus, "cpu", 3, unwanted, || unreachable!()).unwrap();
    }

    #[test]
    fn rates_are_confirmed_after_an_hour_and_then_follow_the_hardware_weekly() {
        let cpus = &mut BTreeMap::new();
        assert_eq!(start(cpus, 0, Load::Idle, 48.0), 48.0);
        assert_eq!(start(cpus, HOUR - 1, Load::Idle, 50.0), 48.0);
        assert_eq!(start(cpus, HOUR, Load::Idle, 50.0), 50.0);
        assert_eq!(start(cpus, 100 * HOUR, Load::Idle, 99.0), 50.0);
        // One slow measurement is not believed, and two are.
        assert_eq!(start(cpus, 200 * HOUR, Load::Idle, 25.0), 50.0);
        assert_eq!(start(cpus, 201 * HOUR, Load::Idle, 24.0), 25.0);
        // A clock that was set back does not freeze the rates.
        assert_eq!(start(cpus, 0, Load::Idle, 60.0), 60.0);
    }

    #[test]
    fn a_gpu_is_measured_again_when_another_program_has_left_it() {
        let rates = GpuRates {
            vram_bytes_per_s: 9.0,
            pcie_bytes_per_s: 2.0,
            sm_count: 2,
            clock_hz: 1e9,
            capability: 86,
        };
        let measurement =
            Measurement { rates, unix_seconds: 0, cpu_was_busy: false, free_vram_bytes: 4 << 30 };
        let kept = Kept::after(None, measurement);
        assert!(!is_gpu_due(&kept, 1, 1 << 30));
        assert!(!is_gpu_due(&kept, 1, 4 << 30));
        assert!(is_gpu_due(&kept, 1, 5 << 30));
        assert!(is_gpu_due(&kept, HOUR, 4 << 30));
    }

    #[test]
    fn a_survey_keeps_what_it_measures() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("home/rates.json");
        let mut options = Options::default();
        options.plan.gpus = GpuSelection::None;
        options.machine.rates_file = Some(path.clone());
        let measured = survey(&options).unwrap().cpu;
        assert!(measured.core_weights_per_s.contains_key("IQ2_S"));
        // A start with no GPU never measures, so this comes from the file.
        let kept = describe(&[], Some(&path), Rates::Stored).unwrap().cpu;
        assert_eq!(kept.ram_bytes_per_s as f32, measured.ram_bytes_per_s as f32);
    }
}

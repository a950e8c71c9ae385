//! Describes this PC to the planner. Its rates are measured once, and kept in a file.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use varve_cpu::Probe;
use varve_cuda::driver::{self, Capability, CardInfo, Context};
use varve_device::DeviceError;
use varve_plan::{Card, CardRates, CpuRates, Gpus, Hardware, Options};
use varve_quant::Format;

use crate::{Error, Result};

/// Rises when the file's layout or the way of measuring changes.
const RATES_VERSION: u32 = 1;
/// Rows in the measurement of a core with many.
const MANY_ROWS: usize = 32;

/// What has been measured, by a description of the part, so that a new or moved part is measured anew.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Measured {
    version: u32,
    cpus: BTreeMap<String, CpuRates>,
    cards: BTreeMap<String, CardRates>,
}

impl Measured {
    /// Nothing, if the file is absent, damaged or of another version.
    fn read(file: Option<&Path>) -> Self {
        let found = file.and_then(|file| serde_json::from_slice::<Measured>(&fs::read(file).ok()?).ok());
        found.filter(Self::is_sound).unwrap_or(Measured { version: RATES_VERSION, ..Measured::default() })
    }

    fn is_sound(&self) -> bool {
        let of_cpus = self.cpus.values().flat_map(|cpu| {
            cpu.core_weights_per_s.values().copied().chain([cpu.ram_bytes_per_s, cpu.core_macs_per_s])
        });
        let of_cards = (self.cards.values()).flat_map(|card| {
            [card.vram_bytes_per_s, card.link_bytes_per_s, card.clock_hz, card.sm_count.into()]
        });
        self.version == RATES_VERSION && of_cpus.chain(of_cards).all(|rate| rate >= 1.0)
    }

    fn write(&self, file: &Path) -> std::io::Result<()> {
        fs::create_dir_all(file.parent().unwrap_or(file))?;
        varve_os::WholeFile::save(file, serde_json::to_vec_pretty(self)?)
    }
}

/// This PC as it is now, with the cards that the options may use.
pub fn survey(options: &Options) -> Result<Hardware> {
    describe(&open_cards(&options.gpus)?, options, true)
}

/// Opens the cards that the options may use: only a context shows how much of a card is left beside it.
pub(crate) fn open_cards(gpus: &Gpus) -> Result<Vec<Arc<Context>>> {
    let mut cards =
        if *gpus == Gpus::None { Vec::new() } else { driver::cards().map_err(DeviceError::from)? };
    cards.retain(|card| !matches!(gpus, Gpus::List(indices) if !indices.contains(&card.index)));
    let is_choosing = *gpus == Gpus::Auto && cards.iter().any(|card| card.capability >= Capability::OLDEST);
    let (mut contexts, mut failure) = (Vec::new(), None);
    for CardInfo { index, name, capability, .. } in cards {
        if is_choosing && capability < Capability::OLDEST {
            tracing::info!(
                "card {index} ({name}) is left out: the kernels need a V100 or an RTX 20 at least"
            );
            continue;
        }
        match Context::open(index) {
            Ok(context) => contexts.push(context),
            Err(error) => {
                tracing::warn!("card {index} ({name}) cannot be used: {error}");
                failure = Some(error);
            }
        }
    }
    match failure {
        Some(error) if !is_choosing || contexts.is_empty() => Err(DeviceError::from(error).into()),
        _ => Ok(contexts),
    }
}

/// Unless `measures_cpu`, a CPU that has never been measured counts as a typical one.
pub(crate) fn describe(contexts: &[Arc<Context>], options: &Options, measures_cpu: bool) -> Result<Hardware> {
    let known = Measured::read(options.rates_file.as_deref());
    let mut measured = known.clone();
    let cards = contexts.iter().map(|context| describe_card(context, &mut measured));
    let cards = cards.collect::<driver::Result<_>>().map_err(DeviceError::from)?;

    let (cores, ram_bytes) =
        (varve_cpu::physical_cores(), varve_os::available_ram_bytes().unwrap_or(u64::MAX));
    let key = format!("{}, {cores} cores", varve_cpu::cpu_model());
    if measures_cpu && !measured.cpus.contains_key(&key) {
        measured.cpus.insert(key.clone(), measure_cpu(cores).map_err(Error::system("measure the CPU"))?);
    }
    if let Some(file) = options.rates_file.as_deref().filter(|_| measured != known)
        && let Err(error) = measured.write(file)
    {
        tracing::warn!("cannot keep the measured rates in {}: {error}", file.display());
    }
    let cpu = measured.cpus.remove(&key).unwrap_or_else(CpuRates::typical);
    Ok(Hardware { cores, numa_nodes: varve_cpu::numa_nodes(), ram_bytes, cpu, cards })
}

fn describe_card(context: &Arc<Context>, measured: &mut Measured) -> driver::Result<Card> {
    let (info, (free_bytes, total_bytes)) = (context.info(), context.memory()?);
    let [domain, bus, device] = info.pci_address;
    let key = format!("{} at {domain:04x}:{bus:02x}:{device:02x}", info.name);
    let rates = match measured.cards.get(&key) {
        Some(&rates) => rates,
        None => CardRates {
            vram_bytes_per_s: varve_cuda::vram_rate(context)?,
            link_bytes_per_s: varve_cuda::link_rate(context)?,
            sm_count: info.sm_count,
            clock_hz: 1e3 * f64::from(info.clock_khz),
            capability: info.capability.0,
        },
    };
    measured.cards.insert(key, rates);
    // What other programs hold cannot be told from the context.
    let context_bytes = (total_bytes - free_bytes).min(Card::usual_context_bytes(info.sm_count));
    Ok(Card { index: info.index, name: info.name.clone(), free_bytes, context_bytes, rates })
}

fn measure_cpu(cores: usize) -> std::io::Result<CpuRates> {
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

    #[test]
    fn rates_are_measured_once_and_again_if_their_file_is_damaged() {
        let folder = tempfile::tempdir().unwrap();
        let (file, mut options) = (folder.path().join("home/rates.json"), Options::default());
        (options.gpus, options.rates_file) = (Gpus::None, Some(file.clone()));
        let first = survey(&options).unwrap().cpu;
        assert!(first.core_weights_per_s.contains_key("IQ2_S"));

        let mut edited = Measured::read(Some(&file));
        let mut with_ram_rate = |rate| {
            edited.cpus.values_mut().for_each(|cpu| cpu.ram_bytes_per_s = rate);
            edited.write(&file).unwrap();
            survey(&options).unwrap().cpu.ram_bytes_per_s
        };
        assert_eq!(with_ram_rate(7.0), 7.0);
        assert!(with_ram_rate(0.0) > 7.0);
    }
}

//! `rates.json`: the measured rates of this PC's CPU and GPUs, and when each is due to be measured again.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use serde::{Deserialize, Serialize};
use varve_plan::{CpuRates, GpuRates};

/// Rises when a field changes its meaning, or the way of measuring changes.
const VERSION: u32 = 1;
/// Seconds for which rates are trusted, when the last two measurements do not agree and when they do.
const UNCONFIRMED_LIFETIME: u64 = 3600;
const CONFIRMED_LIFETIME: u64 = 7 * 24 * 3600;
/// Two measurements agree if the slower one reaches this share of the faster.
const AGREEMENT: f64 = 0.8;

/// The measured speeds of one part of the PC.
pub(super) trait Rates: Clone {
    /// Raises each rate to that of `other` where that is higher.
    fn raise_to(&mut self, other: &Self);
    /// The memory bandwidths, which are what other programs disturb most.
    fn bandwidths(&self) -> Vec<f64>;
}

impl Rates for CpuRates {
    fn raise_to(&mut self, other: &Self) {
        self.ram_bytes_per_s = self.ram_bytes_per_s.max(other.ram_bytes_per_s);
        self.core_macs_per_s = self.core_macs_per_s.max(other.core_macs_per_s);
        for (format, rate) in &mut self.core_weights_per_s {
            *rate = other.core_weights_per_s.get(format).map_or(*rate, |other| other.max(*rate));
        }
    }

    fn bandwidths(&self) -> Vec<f64> {
        vec![self.ram_bytes_per_s]
    }
}

impl Rates for GpuRates {
    fn raise_to(&mut self, other: &Self) {
        self.vram_bytes_per_s = self.vram_bytes_per_s.max(other.vram_bytes_per_s);
        self.pcie_bytes_per_s = self.pcie_bytes_per_s.max(other.pcie_bytes_per_s);
    }

    fn bandwidths(&self) -> Vec<f64> {
        vec![self.vram_bytes_per_s, self.pcie_bytes_per_s]
    }
}

/// One measurement and its circumstances.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Measurement<R> {
    pub rates: R,
    pub unix_seconds: u64,
    /// Only checked when a CPU is measured.
    pub cpu_was_busy: bool,
    /// Zero for a CPU.
    pub free_vram_bytes: u64,
}

/// What is known of one part of the PC.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Kept<R> {
    /// The better of the last two measurements, since other programs can only slow one down.
    #[serde(flatten)]
    pub rates: R,
    /// Absent in the files of the first release.
    pub last: Option<Measurement<R>>,
    /// Whether the last two measurements agree.
    #[serde(default)]
    is_confirmed: bool,
}

impl<R: Rates> Kept<R> {
    /// What is known once `measurement` is added to what was known `before`.
    pub fn after(before: Option<&Self>, measurement: Measurement<R>) -> Self {
        let previous = before.map(|kept| kept.last.as_ref().map_or(&kept.rates, |last| &last.rates));
        let mut rates = measurement.rates.clone();
        let mut is_confirmed = false;
        if let Some(previous) = previous {
            let mut pairs = rates.bandwidths().into_iter().zip(previous.bandwidths());
            is_confirmed = pairs.all(|(new, old)| new.min(old) >= AGREEMENT * new.max(old));
            rates.raise_to(previous);
        }
        Self { rates, last: Some(measurement), is_confirmed }
    }

    /// Whether the rates are too old at `now`, in seconds since 1970.
    pub fn is_due(&self, now: u64) -> bool {
        let lifetime = if self.is_confirmed { CONFIRMED_LIFETIME } else { UNCONFIRMED_LIFETIME };
        self.last.as_ref().is_none_or(|last| now.abs_diff(last.unix_seconds) >= lifetime)
    }
}

/// The file's content. Each key describes a part, so a new or moved part has no entry.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct KeptRates {
    version: u32,
    pub cpus: BTreeMap<String, Kept<CpuRates>>,
    #[serde(rename = "cards")]
    pub gpus: BTreeMap<String, Kept<GpuRates>>,
}

impl Default for KeptRates {
    fn default() -> Self {
        Self { version: VERSION, cpus: BTreeMap::new(), gpus: BTreeMap::new() }
    }
}

impl KeptRates {
    /// An absent or damaged file has no rates. It is an error if the file may be sound but cannot be used.
    fn read(path: &Path) -> io::Result<Self> {
        #[derive(Deserialize)]
        struct Header {
            version: serde_json::Value,
        }

        let bytes = match fs::read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Self::default()),
            bytes => bytes?,
        };
        if let Ok(Header { version }) = serde_json::from_slice(&bytes)
            && version != VERSION
        {
            return Err(io::Error::other(format!("its version, {version}, is unknown to this release")));
        }
        Ok(serde_json::from_slice(&bytes).ok().filter(Self::is_sound).unwrap_or_default())
    }

    fn is_sound(&self) -> bool {
        let of_cpus = self.cpus.values().flat_map(|Kept { rates, .. }| {
            rates.core_weights_per_s.values().copied().chain([rates.ram_bytes_per_s, rates.core_macs_per_s])
        });
        let of_gpus = self.gpus.values().flat_map(|Kept { rates, .. }| {
            [rates.vram_bytes_per_s, rates.pcie_bytes_per_s, rates.clock_hz, rates.sm_count.into()]
        });
        of_cpus.chain(of_gpus).all(|rate| rate >= 1.0)
    }

    fn write(&self, path: &Path) -> io::Result<()> {
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        varve_os::WholeFile::save(path, serde_json::to_vec_pretty(self)?)
    }
}

/// The rates, and the way back to their file.
pub(super) struct RatesFile<'a> {
    pub rates: KeptRates,
    as_read: KeptRates,
    /// `None` if there is no file that may be written.
    path: Option<&'a Path>,
}

impl<'a> RatesFile<'a> {
    /// A file that cannot be read, or that another release wrote, gives no rates and is never replaced.
    pub fn open(mut path: Option<&'a Path>) -> Self {
        let mut rates = KeptRates::default();
        if let Some(file) = path {
            match KeptRates::read(file) {
                Ok(read) => rates = read,
                Err(error) => {
                    tracing::warn!("{} is ignored and left as it is: {error}", file.display());
                    path = None;
                }
            }
        }
        Self { as_read: rates.clone(), rates, path }
    }

    /// Writes the rates if they have changed. A failure only costs the next start some time.
    pub fn save(&self) {
        if let Some(path) = self.path.filter(|_| self.rates != self.as_read)
            && let Err(error) = self.rates.write(path)
        {
            tracing::warn!("cannot keep the measured rates in {}: {error}", path.display());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In the first release's layout.
    const FIRST_RELEASE: &str = r#"{
        "version": 1,
        "cpus": {"cpu": {"ram_bytes_per_s": 7.0, "core_weights_per_s": {"Q4_K": 3.0}, "core_macs_per_s": 5.0}},
        "cards": {"gpu": {
            "vram_bytes_per_s": 9.0, "link_bytes_per_s": 2.0, "sm_count": 2, "clock_hz": 1e9, "capability": 86
        }}
    }"#;

    fn add_a_cpu(path: &Path) {
        let mut file = RatesFile::open(Some(path));
        let rates = CpuRates::typical();
        let measurement = Measurement { rates, unix_seconds: 0, cpu_was_busy: false, free_vram_bytes: 0 };
        file.rates.cpus.insert("new".into(), Kept::after(None, measurement));
        file.save();
    }

    #[test]
    fn rates_of_the_first_release_are_kept_and_due() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("rates.json");
        fs::write(&path, FIRST_RELEASE).unwrap();
        add_a_cpu(&path);
        let KeptRates { cpus, gpus, .. } = KeptRates::read(&path).unwrap();
        assert_eq!(cpus["cpu"].rates.core_weights_per_s["Q4_K"], 3.0);
        assert_eq!(gpus["gpu"].rates.pcie_bytes_per_s, 2.0);
        assert!(cpus["cpu"].is_due(0) && gpus["gpu"].is_due(0));
        assert!(!cpus["new"].is_due(0));
    }

    #[test]
    fn a_damaged_file_is_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("rates.json");
        for damaged in [&FIRST_RELEASE[..40], &FIRST_RELEASE.replace("7.0", "0.0")] {
            fs::write(&path, damaged).unwrap();
            add_a_cpu(&path);
            assert_eq!(Vec::from_iter(KeptRates::read(&path).unwrap().cpus.into_keys()), ["new"]);
        }
    }

    #[test]
    fn a_file_of_an_unknown_version_is_left_alone() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("rates.json");
        let newer = r#"{"version": 2, "devices": []}"#;
        fs::write(&path, newer).unwrap();
        add_a_cpu(&path);
        assert_eq!(fs::read_to_string(&path).unwrap(), newer);
    }

    #[test]
    #[cfg(unix)]
    fn a_file_that_cannot_be_read_is_left_alone() {
        let folder = tempfile::tempdir().unwrap();
        // A symbolic link to itself cannot be read, even by root.
        let path = folder.path().join("rates.json");
        std::os::unix::fs::symlink(&path, &path).unwrap();
        add_a_cpu(&path);
        assert!(path.is_symlink());
    }
}

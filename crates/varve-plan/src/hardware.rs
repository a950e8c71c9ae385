//! The description of a PC that the planner works from.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use varve_quant::Format;

/// A PC.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Hardware {
    /// Physical cores that the process may use.
    pub cores: usize,
    /// NUMA nodes among them.
    pub numa_nodes: usize,
    /// RAM that the process can take without swapping.
    pub ram_bytes: u64,
    /// What is left of Windows' commit limit, which VRAM is charged to as well as RAM.
    pub commit_bytes: Option<u64>,
    /// What the disk with the model reads; `None` if that has not been measured.
    pub disk_bytes_per_s: Option<f64>,
    /// How fast the cores and the RAM are.
    pub cpu: CpuRates,
    /// The GPUs that the options may use.
    #[serde(rename = "cards")]
    pub gpus: Vec<Gpu>,
}

impl Hardware {
    /// A PC with no GPU, one socket and typical cores.
    pub fn typical(cores: usize, ram_bytes: u64) -> Self {
        Hardware {
            cores,
            numa_nodes: 1,
            ram_bytes,
            commit_bytes: None,
            disk_bytes_per_s: None,
            cpu: CpuRates::typical(),
            gpus: Vec::new(),
        }
    }
}

/// How fast a CPU computes experts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CpuRates {
    /// What all cores together read from RAM.
    pub ram_bytes_per_s: f64,
    /// Weights that one core multiplies with one row, by the name of their format.
    pub core_weights_per_s: BTreeMap<String, f64>,
    /// One core's multiply-adds when many rows share the weights.
    pub core_macs_per_s: f64,
}

impl CpuRates {
    /// A core of about 2023 with two channels of DDR5, for a PC that has not been measured.
    pub fn typical() -> Self {
        CpuRates { ram_bytes_per_s: 52e9, core_weights_per_s: BTreeMap::new(), core_macs_per_s: 60e9 }
    }

    /// The time in which one core multiplies `weights` weights with one row.
    pub(crate) fn core_seconds(&self, format: Format, weights: f64) -> f64 {
        // Narrow formats are bound by unpacking, and wide ones by what one core can read.
        let typical = || 11e9_f64.min(10e9 * format.block_values() as f64 / format.block_bytes() as f64);
        weights / self.core_weights_per_s.get(format.name()).copied().unwrap_or_else(typical)
    }
}

/// A GPU.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Gpu {
    /// Its number, as `varve doctor` shows it. For an NVIDIA GPU that is the one in nvidia-smi.
    pub index: usize,
    /// Its product name.
    pub name: String,
    /// All of its VRAM.
    pub total_bytes: u64,
    /// VRAM that is free once this process has its context there.
    pub free_bytes: u64,
    /// VRAM that this process's context takes.
    pub context_bytes: u64,
    /// RAM that the process may still pin for it; `None` if there is no limit.
    pub pinnable_bytes: Option<u64>,
    /// Whether a desktop runs on it.
    pub drives_display: bool,
    /// Whether its VRAM is taken from the RAM, as on Strix Halo and DGX Spark.
    pub shares_ram: bool,
    /// How fast it is.
    pub rates: GpuRates,
}

impl Gpu {
    /// About what a context takes on a GPU with so many SMs, most of which is room for their threads' stacks.
    pub fn usual_context_bytes(sm_count: u32) -> u64 {
        (192 << 20) + u64::from(sm_count) * (3 << 20)
    }
}

impl std::fmt::Display for Gpu {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "GPU {} ({})", self.index, self.name)
    }
}

/// How fast a GPU and its PCIe link are.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct GpuRates {
    /// Read and written in a copy within VRAM.
    pub vram_bytes_per_s: f64,
    /// From pinned RAM.
    #[serde(rename = "link_bytes_per_s")]
    pub pcie_bytes_per_s: f64,
    /// Streaming multiprocessors, or AMD's workgroup processors.
    pub sm_count: u32,
    /// Their clock.
    pub clock_hz: f64,
    /// The compute capability, as in `sm_86`, or [`AMD`](Self::AMD).
    pub capability: u32,
}

impl GpuRates {
    /// Stands for the capability of an AMD GPU, which has none.
    pub const AMD: u32 = 0;
}

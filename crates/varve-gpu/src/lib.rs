//! The CUDA device: driver, run-time compilation, graphs and kernels.
//!
//! A program is *lowered* to kernel calls by a pure function. Run without a GPU, the same function gives
//! the stage's [`Footprint`] and the list of kernels to compile; run with one, it fills the graphs that
//! decode rows replay, and the stream that prompts go through.

mod args;
mod audit;
mod bounce;
mod cache;
mod candidates;
mod copier;
mod copies;
mod device;
pub mod driver;
mod footprint;
mod generated;
mod gpu;
mod host_pages;
mod images;
mod lower;
mod memory;
mod modules;
mod nvml;
mod passes;
mod pinning;
mod placement;
mod probe;
mod prompt;
mod queue;
mod rates;
mod residency;
mod stage;
mod step_io;
mod streamer;
mod supported;

pub use audit::Occupancy;
pub use device::{GpuDevice, GpuSpec};
pub use footprint::{Footprint, PrefillScratch};
pub use lower::{MAX_PREFETCH_ROWS, MAX_PREFETCHES, cell_bytes};
pub use modules::{check_compiler, compile_kernels};
pub use nvml::{Nvml, Sensors};
pub use placement::SHORT_PREFILL_ROWS;
pub use probe::{pcie_rate, vram_rate};

use varve_device::DeviceError;

type Result<T> = std::result::Result<T, DeviceError>;

impl From<driver::Error> for DeviceError {
    fn from(error: driver::Error) -> Self {
        let kind = if error.is_permanent() { DeviceError::Lost } else { DeviceError::Failed };
        kind(error.to_string())
    }
}

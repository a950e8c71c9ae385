//! The CUDA device: driver, run-time compilation, graphs and kernels.
//!
//! A program is *lowered* to kernel calls by a pure function. Run without a card, the same function gives
//! the stage's [`Footprint`] and the list of kernels to compile; run with one, it fills the graphs that
//! generated rows replay, and the stream that prompts go through.

mod args;
mod audit;
mod bounce;
mod cache;
mod candidates;
mod card;
mod copier;
mod copies;
mod device;
pub mod driver;
mod footprint;
mod generated;
mod host_pages;
mod letter;
mod lower;
mod memory;
mod modules;
mod nvml;
mod passes;
mod pictures;
mod pinning;
mod placement;
mod probe;
mod prompt;
mod queue;
mod rates;
mod residency;
mod stage;
mod streamer;
mod supported;

pub use audit::Occupancy;
pub use device::{CardSpec, CudaDevice};
pub use footprint::{Footprint, Loan};
pub use lower::{MOST_PREFETCH_ROWS, MOST_PREFETCHES, cell_bytes};
pub use modules::{check_compiler, compile_kernels};
pub use nvml::{Nvml, Sensors};
pub use placement::SHORT_PROMPT_ROWS;
pub use probe::{link_rate, vram_rate};

use varve_device::DeviceError;

type Result<T> = std::result::Result<T, DeviceError>;

impl From<driver::Error> for DeviceError {
    fn from(error: driver::Error) -> Self {
        let kind = if error.is_permanent() { DeviceError::Lost } else { DeviceError::Failed };
        kind(error.to_string())
    }
}

//! The GPU back end.
//!
//! A program is *lowered* to kernel calls by pure functions. Run without a GPU, they give the memory that a stage needs
//! and the kernels to compile. Run with one, the same functions fill the CUDA graphs that decode replays, and the
//! stream that prefill runs on, so the plan and the launches cannot disagree.
//!
//! Each module uses only those above it:
//!
//! | Module | Job |
//! |---|---|
//! | [`driver`] | handles over CUDA and HIP, their compilers and sensors |
//! | `kernels` | the kernels' argument structs, and their compilation |
//! | `lower` | from a program's ops to kernel calls and addresses |
//! | `queue` | launches and times calls |
//! | `mailbox_probe` | finds out whether a kernel can wait for the CPU |
//! | `expert_cache`, `kv` | the host's side of the two caches in VRAM |
//! | `stage` | all that is loaded for one stage |
//! | `decode`, `prefill`, `vision` | run the three kinds of work on a stage |
//! | `device`, `backend` | the [`Device`](varve_device::Device) and [`Backend`](varve_device::Backend) traits |

mod audit;
mod backend;
mod decode;
mod device;
pub mod driver;
mod expert_cache;
mod kernels;
mod kv;
mod lower;
mod mailbox_probe;
mod prefill;
mod queue;
mod stage;
mod vision;

pub use audit::Occupancy;
pub use backend::{
    CompiledFile, GpuBackend, KernelOptions, check_architecture, compile_kernels, footprint_for,
};
pub use device::GpuDevice;
pub use driver::{pcie_rate, vram_rate};
pub use kernels::check_compiler;

use varve_device::DeviceError;

type Result<T> = std::result::Result<T, DeviceError>;

impl From<driver::Error> for DeviceError {
    fn from(error: driver::Error) -> Self {
        let kind = match &error {
            error if error.is_out_of_memory() => DeviceError::OutOfMemory,
            error if error.is_permanent() => DeviceError::Lost,
            _ => DeviceError::Failed,
        };
        kind(error.to_string())
    }
}

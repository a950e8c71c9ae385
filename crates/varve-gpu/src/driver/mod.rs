//! Owned handles over the CUDA driver, run-time compilation with NVRTC, and sensors from NVML.
//!
//! The libraries are loaded on first use, so a machine without them gets an error or an empty list of GPUs. Every call
//! binds its own context to the calling thread.
//!
//! Device addresses are plain `u64`, and launching a kernel is a safe call. That is sound because safe code cannot get
//! a Rust reference to host memory that a GPU may write. A [`HostBuffer`] gives a reference only through an `unsafe`
//! method, and registering other memory is `unsafe` too. The callers of both promise that the GPU writes nothing which
//! a reference covers.

/// Calls a driver function and gives its status. It is an error if there is no such function.
macro_rules! status {
    ($function:ident($($argument:expr),* $(,)?)) => {
        match $crate::driver::api::api().map(|api| api.$function) {
            Ok(Some(function)) => Ok(function($($argument),*)),
            Ok(None) => {
                Err($crate::driver::Error::UnusableDriver(concat!("it has no ", stringify!($function)).into()))
            }
            Err(error) => Err(error),
        }
    };
}

/// Calls a driver function and turns its status into a `Result` that names it.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        status!($function($($argument),*))
            .and_then(|status| $crate::driver::error::check(stringify!($function), status))
    };
}

mod api;
mod bandwidth;
mod binary_cache;
mod budget;
mod compiler;
mod context;
mod error;
mod mapped;
mod memory;
mod module;
mod nvml;
mod nvrtc;
mod nvrtc_search;
#[cfg(test)]
mod on_gpu;
mod staged_copy;
mod stream;
mod wddm;

pub use bandwidth::{pcie_rate, vram_rate};
pub(crate) use binary_cache::key as hash_of;
pub use budget::{Budget, take_pin_refusal};
pub(crate) use compiler::Source;
pub use compiler::{Compiler, CompilerChain, Target};
pub(crate) use context::describe_driver;
pub use context::{Capability, Context, GpuInfo, driver_version, gpus};
pub use error::{Error, Result};
pub(crate) use mapped::Mapped;
pub use memory::HostBuffer;
pub(crate) use memory::{Buffer, Registration};
pub(crate) use module::{Function, Module};
pub(crate) use nvml::Nvml;
pub use nvrtc_search::add_nvrtc_folder;
pub(crate) use staged_copy::{Copier, Extent};
pub(crate) use stream::{Event, Graph, Launch, Stream};

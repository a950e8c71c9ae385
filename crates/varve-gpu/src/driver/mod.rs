//! Owned handles over CUDA and HIP, run-time compilation with NVRTC and hiprtc, and the GPUs' sensors.
//!
//! The libraries are loaded on first use, so a machine without them gets an error or an empty list of GPUs. Every call
//! binds its own context to the calling thread.
//!
//! Device addresses are plain `u64`, and launching a kernel is a safe call. That is sound because safe code cannot get
//! a Rust reference to host memory that a GPU may write. A [`HostBuffer`] gives a reference only through an `unsafe`
//! method, and registering other memory is `unsafe` too. The callers of both promise that the GPU writes nothing which
//! a reference covers.

/// Calls a function of a vendor's library, and gives its name there with its status. It is an error if there is no
/// such function.
macro_rules! status {
    ($vendor:expr, $function:ident($($argument:expr),* $(,)?)) => {
        match $crate::driver::api::api($vendor).map(|api| api.$function) {
            Ok($crate::driver::api::Symbol { name, function: Some(function) }) => Ok((name, function($($argument),*))),
            Ok(absent) => Err($crate::driver::Error::UnusableDriver($vendor, format!("it has no {}", absent.name))),
            Err(error) => Err(error),
        }
    };
}

/// Calls such a function, and turns its status into a `Result` that names it.
macro_rules! call {
    ($vendor:expr, $function:ident($($argument:expr),* $(,)?)) => {
        status!($vendor, $function($($argument),*)).and_then(|outcome| $crate::driver::error::check($vendor, outcome))
    };
}

mod amdgpu;
mod api;
mod architecture;
mod bandwidth;
mod binary_cache;
mod budget;
mod compiler;
mod context;
mod cuda;
mod error;
mod gpus;
mod hip;
mod mapped;
mod memory;
mod module;
mod nvml;
mod nvrtc_search;
#[cfg(test)]
mod on_gpu;
mod preference;
#[cfg(test)]
mod real_hip;
mod rocm_search;
mod rtc;
mod staged_copy;
mod stream;
mod wddm;

pub(crate) use amdgpu::Amdgpu;
pub use architecture::{Architecture, Capability, Gfx, Target, Vendor};
pub use bandwidth::{pcie_rate, vram_rate};
pub(crate) use binary_cache::key as hash_of;
pub use budget::{Budget, take_pin_refusal};
pub(crate) use compiler::Source;
pub use compiler::{Compiler, CompilerChain};
pub use context::Context;
pub use error::{Error, Result};
pub(crate) use gpus::describe_driver;
pub use gpus::{GpuInfo, driver_version, gpus, gpus_of};
pub(crate) use mapped::Mapped;
pub use memory::HostBuffer;
pub(crate) use memory::{Buffer, Registration};
pub(crate) use module::{Function, Module};
pub(crate) use nvml::Nvml;
pub use nvrtc_search::add_nvrtc_folder;
pub(crate) use staged_copy::{Copier, Extent};
pub(crate) use stream::{Event, Graph, Launch, Stream};

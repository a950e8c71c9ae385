//! Owned handles over the CUDA driver, and run-time compilation with NVRTC.
//!
//! Both libraries are loaded on first use, so a machine without them gets an error or an empty list of
//! GPUs. Every call binds its own context to the calling thread. Device addresses are plain `u64`: no Rust
//! reference points into memory that a GPU can reach, which is why launches are safe to call.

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
mod cache;
mod compiler;
mod context;
mod error;
mod memory;
mod module;
mod nvrtc;
mod nvrtc_search;
#[cfg(test)]
mod on_gpu;
mod stream;

pub(crate) use api::open_driver_library;
pub(crate) use compiler::Source;
pub use compiler::{Compiler, CompilerChain, Target};
pub use context::{Capability, Context, GpuInfo, driver_version, gpus};
pub use error::{Error, Result};
pub use memory::HostBuffer;
pub(crate) use memory::{Buffer, Registration};
pub(crate) use module::{Kernel, Module};
pub use nvrtc_search::add_nvrtc_folder;
pub(crate) use stream::{Event, Graph, Launch, Stream};

/// The header that every kernel includes, as a (name, text) pair for [`Compiler::compile_all`].
pub(crate) const INTRINSICS: (&str, &str) = ("intrinsics.cuh", include_str!("../../kernels/intrinsics.cuh"));

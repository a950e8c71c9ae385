//! The CPU back end.
//!
//! A [`Pool`] of pinned threads serves both an [`ExpertRunner`], which computes the experts that a GPU lacks,
//! and a [`CpuDevice`], which runs whole layers. All matrix products follow [`varve_quant::exact`] bit for bit,
//! with the kernels of the best [`Isa`] that the processor has. Nothing here knows CUDA.

mod arena;
mod backend;
mod benchmark;
mod device;
mod disjoint;
mod experts;
mod kernels;
mod layer;
mod multiply;
mod ops;
mod pool;
mod profile;
mod supported;
mod topology;
mod vision_encoder;

pub use backend::CpuBackend;
pub use benchmark::Probe;
pub use device::CpuDevice;
pub use experts::{ExpertJob, ExpertRunner, ExpertUse};
pub use kernels::Isa;
pub use multiply::Multiplier;
pub use pool::{HotGuard, Pool};
pub use topology::{cpu_model, numa_nodes, physical_cores, spread_over_nodes};
pub use varve_quant::MatrixView;

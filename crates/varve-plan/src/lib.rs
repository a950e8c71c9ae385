//! The hardware description and the planner that places every byte.
//!
//! [`plan`] is a pure function of the model's header, the hardware and the options. It searches the ways to lay the
//! model over the GPUs for the one that its cost model finds fastest. The engine allocates exactly what the [`Plan`]
//! says, once, at start.

mod alternatives;
mod clamped;
mod context;
mod cost;
mod cpu_stage;
mod error;
mod hardware;
mod known_gpus;
mod needs;
mod options;
mod output;
mod pinning;
mod placement;
mod planner;
mod ram;
mod reasons;
mod refusal;
mod routing;
mod search;
mod sequences;
mod shortage;
mod split;

pub use cost::Predicted;
pub use error::PlanError;
pub use hardware::{CpuRates, Gpu, GpuRates, Hardware};
pub use options::{GpuSelection, PlanOptions, RamBudget};
pub use output::{GpuPlan, Plan, StagePlan};
pub use planner::{Backends, fits, plan};

const GIB: f64 = (1u64 << 30) as f64;

fn gib(bytes: u64) -> f64 {
    bytes as f64 / GIB
}

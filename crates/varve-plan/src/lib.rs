//! The hardware description and the planner that places every byte.
//!
//! [`plan`] is a pure function of the model's header, the hardware and the options. The engine allocates
//! exactly what the [`Plan`] says, once, at start.

mod budget;
mod card;
mod hardware;
mod options;
mod plan;
mod planner;
mod sequences;
mod split;

pub use hardware::{Card, Hardware};
pub use options::{Gpus, Options, RamBudget};
pub use plan::{CardPlan, Plan, PlanError, StagePlan};
pub use planner::plan;

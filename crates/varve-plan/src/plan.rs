//! The planner's answer.

use serde::Serialize;
use varve_device::StageSpec;

/// Where everything lives.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Plan {
    /// In the order of their layers. They differ only in `spec.layers` and `card`.
    pub stages: Vec<StagePlan>,
    /// CPU workers, shared by all stages.
    pub threads: usize,
    /// What the user should know, such as a limit that does not bind.
    pub notes: Vec<String>,
}

/// One stage.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct StagePlan {
    /// Its layers and room.
    pub spec: StageSpec,
    /// `None` for the CPU.
    pub card: Option<CardPlan>,
}

/// A stage's use of its card.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct CardPlan {
    /// The card's number in nvidia-smi.
    pub index: usize,
    /// The card's product name.
    pub name: String,
    /// Experts that the cache holds.
    pub expert_slots: usize,
    /// VRAM for the cache, whose end prompts borrow.
    pub arena_bytes: u64,
    /// All that the stage allocates on the card.
    pub vram_bytes: u64,
    /// Experts held in RAM for this stage.
    pub ram_bytes: u64,
    /// The first experts in the cache, of which RAM has no copy.
    pub card_only_experts: usize,
    /// Experts that are read from the file when they are needed.
    pub file_bytes: u64,
    /// Cells that each sparse-attention layer keeps in VRAM, if KV is streamed.
    pub resident_cells: Option<usize>,
    /// Pinned RAM for streamed KV, once every page is in use.
    pub host_kv_bytes: u64,
    /// The share of misses that crosses the link; measured at start if `None`.
    pub pcie_frac: Option<f32>,
}

/// Why there is no plan.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PlanError {
    /// An option cannot be honoured.
    #[error("{option}: {reason}")]
    Refused {
        /// The option as it is spelled on the command line.
        option: &'static str,
        /// Why not, and what would work.
        reason: String,
    },
    /// The model does not fit the machine.
    #[error("{0}")]
    DoesNotFit(String),
    /// The card's kernels cannot run the model.
    #[error("{0}")]
    Unsupported(String),
}

impl PlanError {
    pub(crate) fn refused(option: &'static str, reason: impl Into<String>) -> Self {
        PlanError::Refused { option, reason: reason.into() }
    }
}

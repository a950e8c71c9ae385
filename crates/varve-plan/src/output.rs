//! The planner's answer.

use serde::Serialize;
use varve_device::{PAGE_TOKENS, StageSpec};

use crate::ram::usable_ram;
use crate::{Hardware, Predicted};

/// Where everything lives.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Plan {
    /// In the order of their layers. They differ only in `spec.layers` and `gpu`.
    pub stages: Vec<StagePlan>,
    /// CPU workers, shared by all stages.
    pub threads: usize,
    /// What the user should know, such as a limit that does not bind.
    pub notes: Vec<String>,
    /// The most steps with decode rows that are in flight at once.
    pub batch_groups: usize,
    /// Weights that stages on the CPU read through the page cache.
    pub cpu_weight_bytes: u64,
    /// KV and recurrent state of stages on the CPU, once every page and slot is in use.
    pub cpu_state_bytes: u64,
    /// RAM for the prefix cache, if its size was given.
    pub conversation_bytes: u64,
    /// The embeddings and the n-gram table, which stay in the file.
    pub table_bytes: u64,
    /// What the cost model expects.
    pub predicted: Predicted,
    /// A sentence on each choice.
    pub reasons: Vec<String>,
}

impl Plan {
    /// The stages that are on GPUs.
    pub fn gpus(&self) -> impl Iterator<Item = &GpuPlan> {
        self.stages.iter().filter_map(|stage| stage.gpu.as_ref())
    }

    /// The number of layers that run on the CPU. They are the first.
    pub fn cpu_layers(&self) -> usize {
        self.stages.iter().filter(|stage| stage.gpu.is_none()).map(|stage| stage.spec.layers.len()).sum()
    }

    /// The most tokens in one sequence, prompt and answer together.
    pub fn max_context(&self) -> usize {
        self.stages[0].spec.max_context.min(self.kv_tokens())
    }

    /// Tokens in the pool of KV pages that all sequences share.
    pub fn kv_tokens(&self) -> usize {
        self.stages[0].spec.pages * PAGE_TOKENS
    }

    /// RAM for KV and state.
    pub fn kv_ram_bytes(&self) -> u64 {
        self.cpu_state_bytes + self.gpus().map(|gpu| gpu.host_kv_bytes).sum::<u64>()
    }

    /// Whether the plan, with the weights that the CPU reads through the page cache, leaves the system its share of RAM.
    pub fn fits_ram(&self, hardware: &Hardware) -> bool {
        self.held_ram_bytes() + self.cpu_weight_bytes <= usable_ram(hardware.ram_bytes)
    }

    /// All RAM that the plan holds, which leaves out the page cache.
    pub(crate) fn held_ram_bytes(&self) -> u64 {
        let weights: u64 = self.gpus().map(|gpu| gpu.ram_bytes + gpu.host_vision_encoder_bytes).sum();
        weights + self.kv_ram_bytes() + self.conversation_bytes
    }
}

/// One stage.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct StagePlan {
    /// Its layers, and its limits on sequences and rows.
    pub spec: StageSpec,
    /// `None` for the CPU.
    #[serde(rename = "card")]
    pub gpu: Option<GpuPlan>,
}

/// A stage's use of its GPU.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct GpuPlan {
    /// The GPU's number.
    pub index: usize,
    /// The GPU's product name.
    pub name: String,
    /// Experts that the cache holds while no KV is in use.
    pub expert_slots: usize,
    /// Those of them that lie in the memory of KV pages and sequence slots, and give way as that is needed.
    pub shared_slots: usize,
    /// Experts in the stage's layers.
    pub experts: usize,
    /// The predicted share of one client's uses that the cache serves.
    pub hit_rate: f64,
    /// VRAM for the expert cache. Prefill borrows its scratch from the end of this arena.
    pub arena_bytes: u64,
    /// All that the stage takes on the GPU, with what the driver needs for its code and for pinned RAM.
    pub vram_bytes: u64,
    /// The process's context, which comes on top. It counts for the first stage on a GPU.
    pub context_bytes: u64,
    /// The part of `vram_bytes` for dense weights.
    pub dense_bytes: u64,
    /// The part for KV and recurrent state.
    pub state_bytes: u64,
    /// The part for the cache's slots, without the shared ones.
    pub slot_bytes: u64,
    /// Experts held in RAM for this stage.
    pub ram_bytes: u64,
    /// This many of the first experts in the cache have no copy in RAM at start.
    #[serde(rename = "card_only_experts")]
    pub gpu_only_experts: usize,
    /// Experts that are read from the file when they are needed.
    pub file_bytes: u64,
    /// The RAM that its experts, and then a vision encoder, may pin; `None` if there is no limit.
    pub pin_limit: Option<u64>,
    /// Cells that each sparse-attention layer keeps in VRAM, if KV is streamed.
    pub resident_cells: Option<usize>,
    /// Pinned RAM for streamed KV.
    pub host_kv_bytes: u64,
    /// RAM for the vision encoder's weights.
    #[serde(rename = "host_tower_bytes")]
    pub host_vision_encoder_bytes: u64,
    /// The share of misses that crosses PCIe; measured at start if `None`.
    pub pcie_frac: Option<f32>,
    /// The most experts that are prefetched for each layer, on a prediction of its routing.
    pub prefetch: usize,
}

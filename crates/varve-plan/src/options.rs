//! The options that the planner reads. `None` leaves a choice to the planner.

use std::str::FromStr;

use varve_device::KvFormat;

/// Which GPUs to use. The planner orders them, unless cuts or limits are given for each stage.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum GpuSelection {
    /// The GPUs that are predicted to be fastest, or the CPU if there is none.
    #[default]
    Auto,
    /// The CPU alone.
    None,
    /// One stage on every GPU that [`Auto`](Self::Auto) may choose from.
    All,
    /// As [`All`](Self::All) on a PC with several GPUs, and as [`Auto`](Self::Auto) on any other.
    Spread,
    /// One stage per entry, by the numbers that `varve doctor` shows; a GPU may appear more than once.
    List(Vec<usize>),
}

impl GpuSelection {
    /// What this selection means on a PC with `gpu_count` GPUs. The result is never [`Spread`](Self::Spread).
    #[must_use]
    pub fn resolve(&self, gpu_count: usize) -> Self {
        match self {
            GpuSelection::Spread if gpu_count > 1 => GpuSelection::All,
            GpuSelection::Spread => GpuSelection::Auto,
            other => other.clone(),
        }
    }
}

impl FromStr for GpuSelection {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "auto" => Ok(GpuSelection::Auto),
            "none" => Ok(GpuSelection::None),
            "all" => Ok(GpuSelection::All),
            "spread" => Ok(GpuSelection::Spread),
            list => list
                .split(',')
                .map(|index| index.trim().parse())
                .collect::<Result<_, _>>()
                .map(GpuSelection::List)
                .map_err(|_| format!("expected auto, none, all or GPU numbers such as 0,1, got {text:?}")),
        }
    }
}

/// How much RAM the experts of stages on GPUs may take; the others are read from the file.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum RamBudget {
    /// As much as the machine has to spare.
    #[default]
    Auto,
    /// Just enough for those that no GPU holds.
    Uncached,
    /// At most this many GiB.
    Gib(f64),
}

/// Where the model may lie, and how much work it must have room for. An option that is set is
/// honoured, or refused with the reason.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct PlanOptions {
    /// Which GPUs to use.
    pub gpus: GpuSelection,
    /// All that the process may hold on a GPU, in MiB: one value for all GPUs, or one per stage.
    pub vram_limit_mib: Vec<u64>,
    /// VRAM to leave free for other programs, in MiB.
    pub vram_reserve_mib: Option<u64>,
    /// The most RAM to pin, in MiB, in place of the system's budget.
    pub pin_limit_mib: Option<u64>,
    /// CPU workers.
    pub threads: Option<usize>,
    /// Experts that each stage keeps in VRAM.
    pub expert_cache: Option<usize>,
    /// The share of cache misses that crosses PCIe, from 0 to 1; the CPU computes the others.
    pub pcie_frac: Option<f32>,
    /// The most experts that are prefetched for each layer, on a prediction of its routing; 0 turns that off.
    pub prefetch: Option<usize>,
    /// RAM for experts.
    pub ram_budget: RamBudget,
    /// How keys and values are stored.
    pub kv: KvFormat,
    /// Cells that each sparse-attention layer keeps in VRAM, the others being streamed from RAM; 0 keeps all.
    pub kv_resident: Option<usize>,
    /// The most tokens in one sequence.
    pub max_context: Option<usize>,
    /// Prefill rows in one step.
    pub prefill: Option<usize>,
    /// So many of the first layers run on the CPU, in a stage before those on GPUs.
    pub cpu_layers: Option<usize>,
    /// The first layer of each GPU's stage after the first; empty for an automatic split.
    pub layer_split: Vec<usize>,
    /// Sequences that run at once; 1 by default, or the planner's choice if `concurrent`.
    pub batch: Option<usize>,
    /// Groups of sequences that decode in different steps, and so on different GPUs at once.
    pub batch_groups: Option<usize>,
    /// Whether requests are expected to overlap, as in a server.
    pub concurrent: bool,
    /// Tokens in the pool of KV pages that all sequences share.
    pub kv_tokens: Option<usize>,
    /// Decode rows that one sequence may bring to a step: its last token and its drafts.
    pub window: Option<usize>,
    /// RAM for the prefix cache, in MiB.
    pub conversation_cache_mib: Option<u64>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spreading_forces_a_split_only_over_several_gpus() {
        let spread: GpuSelection = "spread".parse().unwrap();
        assert_eq!(spread.resolve(0), GpuSelection::Auto);
        assert_eq!(spread.resolve(1), GpuSelection::Auto);
        assert_eq!(spread.resolve(2), GpuSelection::All);
    }
}

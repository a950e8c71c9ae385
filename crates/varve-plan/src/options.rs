//! What the user may set. `None` leaves a choice to the planner.

use std::path::PathBuf;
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
    /// One stage on every GPU.
    All,
    /// One stage per entry, in nvidia-smi's numbering; a GPU may appear more than once.
    List(Vec<usize>),
}

impl FromStr for GpuSelection {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "auto" => Ok(GpuSelection::Auto),
            "none" => Ok(GpuSelection::None),
            "all" => Ok(GpuSelection::All),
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

/// Engine options. One that is set is honoured, or refused with the reason.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Options {
    /// Which GPUs to use.
    pub gpus: GpuSelection,
    /// All that the process may hold on a GPU, in MiB: one value for all GPUs, or one per stage.
    pub vram_limit_mib: Vec<u64>,
    /// VRAM to leave free for other programs, in MiB.
    pub vram_reserve_mib: Option<u64>,
    /// CPU workers.
    pub threads: Option<usize>,
    /// Experts that each stage keeps in VRAM.
    pub expert_cache: Option<usize>,
    /// The share of cache misses that crosses PCIe, from 0 to 1; the CPU computes the others.
    pub pcie_frac: Option<f32>,
    /// The most experts that are fetched ahead of each layer, on a guess of its routing; 0 turns that off.
    pub prefetch: Option<usize>,
    /// RAM for experts.
    pub ram_budget: RamBudget,
    /// A ranking of the experts to start from, which is only read.
    pub expert_profile: Option<PathBuf>,
    /// Where the ranking that the engine learns is kept between runs.
    pub ranking_folder: Option<PathBuf>,
    /// A file that records every row's experts.
    pub dump_routing: Option<PathBuf>,
    /// How keys and values are stored.
    pub kv: KvFormat,
    /// Cells that each sparse-attention layer keeps in VRAM, the others being streamed from RAM; 0 keeps all.
    pub kv_resident: Option<usize>,
    /// The factor of YaRN; 1 turns off the file's scaling. Chosen from `max_context` if `None`.
    pub rope_scale: Option<f64>,
    /// The most tokens in one sequence.
    pub max_context: Option<usize>,
    /// Prefill rows in one step.
    pub prefill: Option<usize>,
    /// The first layer of each stage after the first; empty for an automatic split.
    pub layer_split: Vec<usize>,
    /// Sequences that run at once; 1 by default, or the planner's choice if `concurrent`.
    pub batch: Option<usize>,
    /// Groups of sequences that generate in different steps, and so on different GPUs at once.
    pub batch_groups: Option<usize>,
    /// Whether requests are expected to overlap, as in a server.
    pub concurrent: bool,
    /// Tokens in the pool of KV pages that all sequences share.
    pub kv_tokens: Option<usize>,
    /// Decode rows that one sequence may bring to a step: its last token and its drafts.
    pub window: Option<usize>,
    /// The draft head stops before a draft that it finds less likely than this.
    pub spec_min_p: Option<f32>,
    /// A GGUF with a draft head, in place of the model's own.
    pub mtp: Option<PathBuf>,
    /// Whether the model reads images, with the vision encoder that lies beside its file.
    pub vision: bool,
    /// A GGUF with the vision encoder, in place of that one. It implies `vision`.
    pub mmproj: Option<PathBuf>,
    /// Smaller images are enlarged to this many tokens.
    pub image_min_tokens: Option<usize>,
    /// Larger images are shrunk to this many tokens.
    pub image_max_tokens: Option<usize>,
    /// RAM for the states and pages of earlier requests, in MiB.
    pub conversation_cache_mib: Option<u64>,
    /// Where those are kept between runs.
    pub conversation_dir: Option<PathBuf>,
    /// The most that this folder holds, in MiB.
    pub conversation_dir_mib: Option<u64>,
    /// The compute capability, such as 75, whose kernels a later GPU is to run in place of its own.
    pub kernel_generation: Option<u32>,
    /// Where compiled kernels are kept between runs.
    pub kernel_cache: Option<PathBuf>,
    /// Where the measured rates of the CPU and the GPUs are kept between runs.
    pub rates_file: Option<PathBuf>,
}

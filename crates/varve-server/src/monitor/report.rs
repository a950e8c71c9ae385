//! The body of `/monitor`. The web page and `varve monitor` only draw it.

use serde::{Deserialize, Serialize};
use varve_engine::Stats;

use crate::recent_requests::FinishedRequest;

/// Seconds in a chart.
pub const HISTORY_SECONDS: usize = 120;

/// Everything that a monitor shows. A share is from 0 to 1, and a rate over nothing is `None`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    /// The model whose speed, stages and queue these are. Absent until the first load is over.
    pub model: Option<String>,
    /// Every model that the server offers.
    pub models: Vec<ModelReport>,
    /// What limits the speed.
    pub bottleneck: Bottleneck,
    /// Decode rows.
    pub decode: Throughput,
    /// Prefill rows.
    pub prompt: Throughput,
    /// What moved between the tiers in the last busy seconds. Absent if the model has not run since it was loaded.
    pub traffic: Option<Traffic>,
    /// What the prefix cache holds, and has saved.
    pub prefix_cache: PrefixCacheReport,
    /// The sum over all finished requests of all models, as in the log and `/metrics`.
    pub stats: Stats,
    /// Empty while the model is not loaded.
    pub stages: Vec<StageReport>,
    /// Each GPU, then RAM and the disk.
    pub memory: Vec<MemoryTier>,
    /// The GPUs in use.
    #[serde(rename = "cards")]
    pub gpus: Vec<GpuSensors>,
    /// Requests that run or wait.
    pub queue: QueueReport,
    /// The last finished requests, newest first.
    pub recent: Vec<FinishedRequest>,
}

/// One of the server's models.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ModelReport {
    /// As in `/v1/models`.
    pub name: String,
    /// Whether it has an engine.
    pub state: ModelState,
    /// How far it has come, while it is being loaded.
    pub progress: Option<LoadProgress>,
    /// Why the last attempt to load it failed.
    pub failure: Option<String>,
    /// The most tokens in one sequence, once that is known.
    pub context: Option<usize>,
    /// What it holds on all GPUs, without their contexts.
    pub vram_bytes: u64,
    /// Its weights and KV in RAM, with the weights that the CPU reads through the page cache.
    pub ram_bytes: u64,
    /// Requests in a slot.
    pub running: usize,
    /// Requests that wait for a slot, for KV pages, or for the model to be loaded.
    pub waiting: usize,
    /// Seconds since its last request; `None` while it has one or is not loaded.
    pub idle_s: Option<u64>,
    /// The sum over its finished requests.
    pub stats: Stats,
}

/// The part of a load that is under way.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LoadProgress {
    /// For display.
    pub task: String,
    /// Units finished: bytes, or things.
    pub done: u64,
    /// Units in the task; 0 if that is not known.
    pub total: u64,
}

/// Whether a model has an engine.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ModelState {
    /// The next request loads it.
    #[default]
    Unloaded,
    /// It is being downloaded or loaded.
    Loading,
    /// It answers requests.
    Loaded,
    /// Its engine is stopping.
    Unloading,
}

impl ModelReport {
    /// Its state in a word, for people.
    pub fn state_label(&self) -> &'static str {
        match self.state {
            ModelState::Unloaded if self.failure.is_some() => "failed",
            ModelState::Unloaded => "unloaded",
            ModelState::Loading => "loading",
            ModelState::Loaded => "loaded",
            ModelState::Unloading => "unloading",
        }
    }
}

/// Why it is not faster.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Bottleneck {
    /// For programs.
    pub kind: BottleneckKind,
    /// For people: the cause, and an option from which the planner expects a gain.
    pub sentence: String,
}

/// The kinds of [`Bottleneck`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BottleneckKind {
    /// Nothing has run, or the model is not loaded.
    #[default]
    Idle,
    /// Requests wait.
    Queue,
    /// Windows keeps a part of the VRAM in RAM.
    Spill,
    /// A GPU is too hot.
    Heat,
    /// Prefill takes most of the time.
    #[serde(rename = "prompt")]
    Prefill,
    /// Steps wait for experts from the file.
    File,
    /// Experts are computed by the CPU.
    Cpu,
    /// Experts cross PCIe.
    #[serde(rename = "link")]
    Pcie,
    /// KV blocks cross PCIe.
    Kv,
    /// The work between steps.
    Host,
    /// The GPUs' own speed.
    #[serde(rename = "card")]
    Gpu,
}

/// The speed of one phase.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Throughput {
    /// Over its last busy seconds, and all clients together.
    pub tok_s: Option<f64>,
    /// The counters of those seconds.
    pub stats: Stats,
    /// The rate in each of the last [`HISTORY_SECONDS`], oldest first.
    pub history: Vec<Option<f64>>,
}

/// Bytes a second between the tiers, summed over the stages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Traffic {
    /// Experts and streamed KV, over PCIe.
    pub ram_to_vram: f64,
    /// Experts that are written back.
    pub vram_to_ram: f64,
    /// Experts from the model's file, whether the SSD or the page cache had them.
    pub file_to_ram: f64,
    /// All that the server read from a disk. Absent on a system that does not tell.
    pub ssd_to_ram: Option<f64>,
}

/// The prefix cache of all models.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PrefixCacheReport {
    /// Tokens in the prompts of all finished requests.
    pub prompt_tokens: u64,
    /// Those that came from the cache.
    pub cached_tokens: u64,
    /// The conversations that it holds now.
    pub conversations: usize,
}

/// A range of layers on one device.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StageReport {
    /// `GPU 0` or `CPU`.
    pub device: String,
    /// The number of `layers[0]` in the model.
    pub first_layer: usize,
    /// The share of the last seconds of decode in which it ran.
    pub busy: Option<f64>,
    /// The same for prefill.
    pub prompt_busy: Option<f64>,
    /// Its rows of the heat map.
    pub layers: Vec<LayerHeat>,
}

/// A layer's experts, with one character for each.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LayerHeat {
    /// `v` for VRAM, `r` for RAM and `f` for the file.
    pub tiers: String,
    /// `0` for no recent use, `5` for the layer's mean, and one more or less for each factor of two, up to `9`.
    pub heat: String,
}

/// A kind of memory, and what the plan keeps there.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemoryTier {
    /// `GPU 0`, `RAM` or `SSD`.
    pub name: String,
    /// All of it, where that is known.
    pub capacity_bytes: Option<u64>,
    /// What it holds. Uses of zero bytes are left out.
    pub parts: Vec<MemoryUse>,
}

/// One use of a [`MemoryTier`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemoryUse {
    /// For display.
    pub name: String,
    /// Its size.
    pub bytes: u64,
}

/// A GPU's sensors. Without NVML they are all `None`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GpuSensors {
    /// Its number in `--gpu`.
    pub index: usize,
    /// Its product name.
    pub name: String,
    /// The share of time in which a kernel ran.
    pub load: Option<f64>,
    /// The power that it draws.
    pub watts: Option<f64>,
    /// The most that it may draw.
    pub watts_limit: Option<f64>,
    /// The core's temperature.
    pub celsius: Option<u32>,
    /// What Windows keeps in RAM of the server's VRAM. Other systems never do that, and have `None`.
    pub spilled_bytes: Option<u64>,
}

/// The requests that are open.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueReport {
    /// The most that can run.
    pub slots: usize,
    /// Those in a slot.
    pub running: Vec<RunningRequest>,
    /// Those that wait: for a slot, for KV pages, for the end of a step, or for the model to be loaded.
    pub waiting: usize,
    /// KV pages that running requests use.
    pub pages_in_use: usize,
    /// All KV pages.
    pub pages: usize,
}

/// A request in a slot.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunningRequest {
    /// Tokens in its prompt.
    pub prompt_tokens: usize,
    /// Those that have been prefilled or came from the prefix cache.
    pub read_tokens: usize,
    /// Tokens sampled.
    pub generated_tokens: usize,
}

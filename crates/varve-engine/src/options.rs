//! The engine's options, grouped by the part that reads them.

use std::path::PathBuf;

use varve_gpu::KernelOptions;
use varve_memory::Ranking;
use varve_model::DenseQuant;
use varve_plan::PlanOptions;

/// Everything that the user may set. An option that is set is honoured, or refused with the reason.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Options {
    /// Read by the planner.
    pub plan: PlanOptions,
    /// Applied to the model before it is planned.
    pub model: ModelOptions,
    /// Read by the code that records which experts are used.
    pub routing: RoutingOptions,
    /// Read by the [`Machine`](crate::Machine).
    pub machine: MachineOptions,
    /// The draft head stops before a draft that it finds less likely than this.
    pub spec_min_p: Option<f32>,
}

/// What is added to the model, or changed in it.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ModelOptions {
    /// The factor of YaRN; 1 turns off the file's scaling. If `None`, it follows from the planner's `max_context`.
    pub rope_scale: Option<f64>,
    /// How the dense matrices that the file stores as BF16 or F16 are held.
    pub dense_quant: DenseQuant,
    /// A GGUF with a draft (MTP) head, which replaces the model's own.
    pub mtp: Option<PathBuf>,
    /// Whether the model takes images, with the vision encoder that lies beside its file.
    pub vision: bool,
    /// A GGUF with another vision encoder. It implies `vision`.
    pub mmproj: Option<PathBuf>,
    /// Smaller images are enlarged to this many tokens.
    pub image_min_tokens: Option<usize>,
    /// Larger images are shrunk to this many tokens.
    pub image_max_tokens: Option<usize>,
}

/// Where the ranking of the experts comes from, and where the routing is recorded.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct RoutingOptions {
    /// A ranking to start from, in place of the learned one.
    pub expert_profile: Option<ExpertProfile>,
    /// Where the ranking that the engine learns is kept between runs.
    pub ranking_folder: Option<PathBuf>,
    /// A file that records every row's experts.
    pub dump_routing: Option<PathBuf>,
}

/// A ranking of the experts that the user brings. One that is of another model is ignored with a warning.
#[derive(Clone, Debug, PartialEq)]
pub enum ExpertProfile {
    /// A file that [`Ranking::write`] made. It is only read.
    File(PathBuf),
    /// A ranking that the caller has converted from another format.
    Imported {
        /// The file that it came from, for messages.
        path: PathBuf,
        /// Its contents.
        ranking: Ranking,
    },
}

/// The files and folders that outlive an engine, and how the GPU's kernels are compiled.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct MachineOptions {
    /// Where the prefix cache is kept between runs.
    pub conversation_dir: Option<PathBuf>,
    /// The size limit of that folder, in MiB.
    pub conversation_dir_mib: Option<u64>,
    /// The compute capability, such as 75, whose kernels a later GPU is to run in place of its own.
    pub kernel_generation: Option<u32>,
    /// Whether the host waits for the CPU's experts even where a kernel could, which is slower.
    pub wait_on_host: bool,
    /// Whether a GPU is used without the [self-test](crate::self_test) that a new GPU, driver or compiler otherwise gets.
    pub no_self_test: bool,
    /// Where compiled kernels, and the results of self-tests, are kept between runs.
    pub kernel_cache: Option<PathBuf>,
    /// Where the measured rates of the CPU and the GPUs are kept between runs.
    pub rates_file: Option<PathBuf>,
}

impl MachineOptions {
    pub(crate) fn kernel_options(&self) -> KernelOptions {
        KernelOptions {
            cache: self.kernel_cache.clone(),
            generation: self.kernel_generation,
            waits_on_host: self.wait_on_host,
        }
    }
}

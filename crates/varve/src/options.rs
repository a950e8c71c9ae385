//! The engine's options, which every verb that runs a model takes in the same spelling.

use std::fmt::Display;
use std::path::PathBuf;
use std::str::FromStr;

use varve_engine::{DenseQuant, GpuSelection, KvFormat, Options, RamBudget};
use varve_hub::Addition;

use crate::console::Progress;
use crate::{home, model_arg, strata_files};

/// The engine's options as the command line gives them.
#[derive(clap::Args)]
#[command(next_help_heading = "Engine options")]
pub struct EngineArgs {
    /// GPUs to use: auto, none, all, spread (all if there are several, else auto), or numbers such as 0,1 with a stage on each
    #[arg(long, visible_alias = "gpus", value_name = "GPUS", default_value = "auto")]
    gpu: GpuSelection,
    /// All that varve may hold on a GPU: one value, or one per stage
    #[arg(long, value_name = "N[,N]", value_delimiter = ',')]
    vram_limit_mib: Vec<u64>,
    /// VRAM to leave free for other programs
    #[arg(long, value_name = "N")]
    vram_reserve_mib: Option<u64>,
    /// The most RAM to pin for the GPUs, in place of the budget of Windows or WSL
    #[arg(long, value_name = "N")]
    pin_limit_mib: Option<u64>,
    /// CPU workers
    #[arg(long, value_name = "auto|N", default_value = "auto", value_parser = auto_or_positive)]
    threads: Auto<usize>,
    /// Experts that each stage keeps in VRAM
    #[arg(long, value_name = "auto|N", default_value = "auto")]
    expert_cache: Auto<usize>,
    /// Share of cache misses that crosses to the GPU, from 0 to 1; the CPU computes the others
    #[arg(long, value_name = "auto|F", default_value = "auto", value_parser = auto_or_share)]
    pcie_frac: Auto<f32>,
    /// The most experts that cross to the GPU ahead of each layer, on a guess of its routing; 0 turns that off
    #[arg(long, value_name = "auto|N", default_value = "auto")]
    prefetch: Auto<usize>,
    /// The most tokens in one sequence, such as 32768 or 32K
    #[arg(long, value_name = "auto|N", default_value = "auto", value_parser = auto_or_positive_tokens)]
    max_context: Auto<usize>,
    /// Prompt tokens in one step
    #[arg(long, value_name = "auto|N", default_value = "auto", value_parser = auto_or_positive_tokens)]
    prefill: Auto<usize>,
    /// How many of the first layers run on the CPU, beside the GPUs
    #[arg(long, value_name = "auto|N", default_value = "auto")]
    cpu_layers: Auto<usize>,
    /// The first layer of each stage after the first
    #[arg(long, value_name = "auto|K[,K]", default_value = "auto", value_delimiter = ',')]
    layer_split: Vec<Auto<usize>>,
    /// Sequences that run at once
    #[arg(long, value_name = "auto|N", default_value = "auto", value_parser = auto_or_positive)]
    batch: Auto<usize>,
    /// Groups of sequences that generate on different GPUs at once
    #[arg(long, value_name = "auto|G", default_value = "auto", value_parser = auto_or_positive)]
    batch_groups: Auto<usize>,
    /// Tokens in the pool of KV pages that all sequences share
    #[arg(long, value_name = "auto|N", default_value = "auto", value_parser = auto_or_positive_tokens)]
    kv_tokens: Auto<usize>,
    /// The most rows in a step of one sequence: its last token and its drafts; 0 turns drafts off
    #[arg(long, value_name = "auto|N", default_value = "auto")]
    spec: Auto<usize>,
    /// The draft head stops before a draft that it finds less likely than P
    #[arg(long, value_name = "auto|P", default_value = "auto", value_parser = auto_or_share)]
    spec_min_p: Auto<f32>,
    /// The model's draft (MTP) head, if its own file has none: a GGUF, a name from `varve list`, or owner/repo
    #[arg(long, value_name = "FILE")]
    mtp: Option<PathBuf>,
    /// Read images, with the vision encoder that lies beside the model or in its repository
    #[arg(long)]
    vision: bool,
    /// The model's vision encoder: a GGUF, a name from `varve list`, or owner/repo; implies --vision
    #[arg(long, value_name = "FILE")]
    mmproj: Option<PathBuf>,
    /// Enlarge smaller images to N tokens of 32 × 32 pixels [default: 64]
    #[arg(long, value_name = "N", value_parser = positive_tokens)]
    image_min_tokens: Option<usize>,
    /// Shrink larger images to N tokens [default: 1024]
    #[arg(long, value_name = "N", value_parser = positive_tokens)]
    image_max_tokens: Option<usize>,
    /// RAM for the states and KV pages of earlier requests
    #[arg(long, value_name = "auto|N", default_value = "auto")]
    conversation_cache_mib: Auto<u64>,
    /// Keep conversations in this folder, so that they survive a restart
    #[arg(long, value_name = "FOLDER")]
    conversation_dir: Option<PathBuf>,
    /// The most that this folder holds [default: 32768]
    #[arg(long, value_name = "N", requires = "conversation_dir")]
    conversation_dir_mib: Option<u64>,
    /// Hold the dense matrices that the file stores as BF16 or F16 in this format, which is lossy: none or q8_0
    #[arg(long, value_name = "FORMAT", default_value = "none")]
    dense_quant: DenseQuant,
    /// Format of keys and values: fp16, int8, k8v4 or q4_0
    #[arg(long, value_name = "FORMAT", default_value = "fp16")]
    kv: KvFormat,
    /// Cells that each sparse-attention layer keeps in VRAM, the rest being streamed from RAM; 0 keeps all
    #[arg(long, value_name = "auto|N", default_value = "auto", value_parser = tokens::<Auto<usize>>)]
    kv_resident: Auto<usize>,
    /// Stretch the rope for a longer context, or turn off the file's scaling [default: as the context needs]
    #[arg(long, value_name = "yarn|none", value_parser = ["yarn", "none"], hide_possible_values = true)]
    rope_scaling: Option<String>,
    /// The factor of YaRN
    #[arg(long, value_name = "F", required_if_eq("rope_scaling", "yarn"))]
    rope_scale: Option<f64>,
    /// RAM for experts; the others are read from the file
    #[arg(long, value_name = "auto|N", default_value = "auto")]
    resident_budget_gib: Auto<f64>,
    /// Keep just the experts that no GPU holds in RAM
    #[arg(long)]
    resident_experts: bool,
    /// Keep no experts in RAM unless one of the two options above asks for it, and rely on the page cache
    #[arg(long)]
    mmap_experts: bool,
    /// Start from this ranking of the experts, varve's or Strata's
    #[arg(long, value_name = "FILE")]
    expert_profile: Option<PathBuf>,
    /// Record every row's experts
    #[arg(long, value_name = "FILE")]
    dump_routing: Option<PathBuf>,
    /// Run the kernels of an older generation of GPUs, such as 75 for Turing, to test them
    #[arg(long, value_name = "N")]
    kernel_generation: Option<u32>,
    /// Wait for the CPU's experts on the host and never in a kernel, as varve does by itself where a driver needs it
    #[arg(long)]
    wait_on_host: bool,
    /// Use a new GPU, driver or compiler without first comparing its kernels with the CPU, and a new model of the
    /// catalogue without testing it
    #[arg(long)]
    no_self_test: bool,
}

impl EngineArgs {
    /// The options of a verb that serves real text, and so learns a ranking of the experts for the next start.
    pub fn to_learning_options(&self) -> anyhow::Result<Options> {
        let mut options = self.to_options()?;
        options.routing.ranking_folder = home::folder().map(|home| home.join("rankings"));
        Ok(options)
    }

    /// The options for the planner; a verb fills in what its job implies and the user left open. A draft head or a
    /// vision encoder that is given by name is downloaded if it is absent.
    pub fn to_options(&self) -> anyhow::Result<Options> {
        let mut options = self.to_unfetched_options()?;
        let progress = Progress::of_bytes();
        let model = &mut options.model;
        for (path, kind) in
            [(&mut model.mtp, Addition::DraftHead), (&mut model.mmproj, Addition::VisionEncoder)]
        {
            if let Some(path) = path {
                *path = model_arg::fetch_addition(path, kind, &|task, done, total| {
                    progress.show(task, done, total)
                })?;
            }
        }
        Ok(options)
    }

    /// As [`to_options`](Self::to_options), with such names left as they are.
    pub fn to_unfetched_options(&self) -> anyhow::Result<Options> {
        let mut options = Options::default();
        options.plan.gpus = self.gpu.clone();
        options.plan.vram_limit_mib = self.vram_limit_mib.clone();
        options.plan.vram_reserve_mib = self.vram_reserve_mib;
        options.plan.pin_limit_mib = self.pin_limit_mib;
        options.plan.kv = self.kv;
        options.plan.kv_resident = self.kv_resident.0;
        options.model.rope_scale = match (self.rope_scaling.as_deref(), self.rope_scale) {
            (Some("none"), Some(factor)) if factor != 1.0 => {
                anyhow::bail!("--rope-scale {factor} contradicts --rope-scaling none")
            }
            (Some("none"), _) => Some(1.0),
            (_, factor) => factor,
        };
        options.plan.ram_budget = match self.resident_budget_gib.0 {
            Some(gib) if gib >= 0.0 => RamBudget::Gib(gib),
            Some(gib) => anyhow::bail!("--resident-budget-gib: expected 0 or more, got {gib}"),
            None if self.resident_experts => RamBudget::Uncached,
            None if self.mmap_experts => RamBudget::Gib(0.0),
            None => RamBudget::Auto,
        };
        options.routing.expert_profile =
            self.expert_profile.as_deref().and_then(strata_files::expert_profile);
        options.routing.dump_routing = self.dump_routing.clone();
        options.plan.threads = self.threads.0;
        options.plan.expert_cache = self.expert_cache.0;
        options.plan.pcie_frac = self.pcie_frac.0;
        options.plan.prefetch = self.prefetch.0;
        options.plan.max_context = self.max_context.0;
        options.plan.prefill = self.prefill.0;
        options.plan.cpu_layers = self.cpu_layers.0;
        options.plan.layer_split = self.layer_split.iter().filter_map(|layer| layer.0).collect();
        options.plan.batch = self.batch.0;
        options.plan.batch_groups = self.batch_groups.0;
        options.plan.kv_tokens = self.kv_tokens.0;
        options.plan.window = self.spec.0.map(|rows| rows.max(1));
        options.spec_min_p = self.spec_min_p.0;
        match &self.mtp {
            Some(path) if strata_files::is_packed_draft_head(path) => {
                tracing::warn!("--mtp {}: {}", path.display(), strata_files::PACKED_HEAD_ADVICE);
            }
            head => options.model.mtp = head.clone(),
        }
        options.model.dense_quant = self.dense_quant;
        options.model.vision = self.vision;
        options.model.mmproj = self.mmproj.clone();
        options.model.image_min_tokens = self.image_min_tokens;
        options.model.image_max_tokens = self.image_max_tokens;
        options.plan.conversation_cache_mib = self.conversation_cache_mib.0;
        options.machine.conversation_dir = self.conversation_dir.clone();
        options.machine.conversation_dir_mib = self.conversation_dir_mib;
        options.machine.kernel_cache = home::folder().map(|home| home.join("kernels"));
        options.machine.kernel_generation = self.kernel_generation;
        options.machine.wait_on_host = self.wait_on_host;
        options.machine.no_self_test = self.no_self_test;
        options.machine.rates_file = home::rates_file();
        let is_mixed = self.layer_split.len() > options.plan.layer_split.len().max(1);
        anyhow::ensure!(!is_mixed, "--layer-split: give either auto or a layer for every split");
        Ok(options)
    }
}

/// A value, or `None` for `auto`.
#[derive(Clone, Copy)]
struct Auto<T>(Option<T>);

impl<T: FromStr<Err: Display>> FromStr for Auto<T> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let value = (text != "auto").then(|| text.parse()).transpose();
        value.map(Auto).map_err(|error| format!("expected auto or a number ({error})"))
    }
}

fn auto_or_positive(text: &str) -> Result<Auto<usize>, String> {
    (text != "auto").then(|| positive(text)).transpose().map(Auto)
}

fn auto_or_positive_tokens(text: &str) -> Result<Auto<usize>, String> {
    auto_or_positive(&in_digits(text))
}

fn auto_or_share(text: &str) -> Result<Auto<f32>, String> {
    match text.parse()? {
        Auto(Some(share)) if !(0.0..=1.0).contains(&share) => {
            Err("expected auto or a share from 0 to 1".to_owned())
        }
        share => Ok(share),
    }
}

/// A whole number, of which `k` is 1024 and `m` is 1024².
pub fn token_count(text: &str) -> Option<u64> {
    let text = text.to_lowercase();
    let scaled =
        |(suffix, factor)| text.strip_suffix(suffix)?.trim().parse::<u64>().ok()?.checked_mul(factor);
    [("", 1), ("k", 1 << 10), ("m", 1 << 20)].into_iter().find_map(scaled)
}

/// A count of tokens written out, and any other text as it is.
fn in_digits(text: &str) -> String {
    token_count(text).map_or(text.to_owned(), |tokens| tokens.to_string())
}

/// Parses a count of tokens, such as 4096 or 4K.
pub fn tokens<T: FromStr>(text: &str) -> Result<T, T::Err> {
    in_digits(text).parse()
}

/// Parses a count of tokens that cannot be 0.
pub fn positive_tokens(text: &str) -> Result<usize, String> {
    positive(&in_digits(text))
}

/// Parses a count that cannot be 0. It fits 32 bits, so sums of a few cannot overflow.
pub fn positive(text: &str) -> Result<usize, String> {
    match text.parse::<u32>() {
        Ok(count @ 1..) => Ok(count as usize),
        _ => Err(format!("expected a whole number from 1 to {}", u32::MAX)),
    }
}

#[cfg(test)]
mod tests {
    use clap::{Args, Command, FromArgMatches};

    use super::*;

    #[test]
    fn tokens_may_be_counted_in_thousands_and_millions() {
        let words = "varve --max-context 1M --kv-tokens 2m --prefill 8K --kv-resident 32k".split(' ');
        let matches = EngineArgs::augment_args(Command::new("")).get_matches_from(words);
        let options = EngineArgs::from_arg_matches(&matches).unwrap().to_options().unwrap();
        let counts = [
            options.plan.max_context,
            options.plan.kv_tokens,
            options.plan.prefill,
            options.plan.kv_resident,
        ];
        assert_eq!(counts, [1 << 20, 2 << 20, 8192, 32768].map(Some));
    }

    #[test]
    fn every_verb_counts_tokens_in_thousands() {
        let verbs = [
            ("run m", "max-tokens top-k image-min-tokens image-max-tokens"),
            ("serve m", "reasoning-budget"),
            ("bench m", "prompt generate warmup picture-tokens"),
            ("perplexity m --file f", "window"),
            ("logits m --tokens t --out o", "last"),
        ];
        for (verb, flags) in verbs {
            for flag in flags.split(' ') {
                let parse = |count| {
                    crate::command().try_get_matches_from(format!("varve {verb} --{flag} {count}").split(' '))
                };
                let matches = parse("2K").unwrap();
                let id = flag.replace('-', "_").replace("picture", "image");
                let (_, matches) = matches.subcommand().unwrap();
                let count = match matches.try_get_one::<u32>(&id) {
                    Ok(count) => count.map(|&count| count as usize),
                    Err(_) => matches.get_one(&id).copied(),
                };
                assert_eq!(count, Some(2048), "--{flag}");
                assert!(parse("2G").is_err(), "--{flag}");
            }
        }
    }
}

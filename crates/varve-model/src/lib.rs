//! Builds the [`Program`] of each supported architecture from a GGUF.
//!
//! Every metadata value and tensor shape is checked here, so a back end can trust a program. Matrices
//! stay where they are in the file. Nothing here knows a back end or a memory tier.

mod defaults;
mod dense_quant;
mod error;
mod gpt_oss;
mod granitemoe;
mod inkling2;
mod layers;
mod llama;
mod overrides;
mod qwen;
mod qwen3;
mod qwen35;
mod qwen4exp;
mod rope;
mod source;
#[cfg(feature = "testing")]
pub mod testing;
mod unsupported;
mod vision_encoder;
mod weight_sources;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use varve_device::Program;
use varve_gguf::Gguf;
use varve_os::MappedFile;

pub use defaults::{PartialSampling, SamplingDefaults};
pub use dense_quant::DenseQuant;
pub use error::{Error, Result};
use source::Source;
pub use weight_sources::WeightSources;

type BuildProgram = fn(&Source) -> Result<Program>;

/// Each value of `general.architecture` that runs, and the function that builds its program.
const ARCHITECTURES: &[(&str, BuildProgram)] = &[
    ("qwen4exp", qwen4exp::program),
    ("qwen35moe", qwen35::program),
    ("qwen35", qwen35::program),
    ("qwen3next", qwen35::program),
    ("qwen3moe", qwen3::program),
    ("qwen3", qwen3::program),
    ("gpt-oss", gpt_oss::program),
    // Ollama's name.
    ("gptoss", gpt_oss::program),
    ("inkling2_loop", inkling2::program),
    ("inkling2", inkling2::program),
    ("llama", llama::program),
    ("granitemoe", granitemoe::program),
];

/// A model that is ready to be placed on devices.
#[derive(Clone, Debug)]
pub struct Model {
    /// `general.architecture`.
    pub architecture: String,
    /// `general.name`, or the architecture if the file has none.
    pub name: String,
    /// A hash of the header and of samples of the weights. Files that differ only elsewhere share it.
    pub fingerprint: u64,
    /// What to compute.
    pub program: Arc<Program>,
    /// The sampling settings that the file recommends.
    pub sampling: SamplingDefaults,
    /// Tokens that end an answer, in rising order.
    pub stop_tokens: Vec<u32>,
    /// The folder of its file.
    pub folder: Option<PathBuf>,
    /// Where the weights of the language model and its draft head come from.
    pub weights: WeightSources,
    /// Where the vision encoder's weights come from.
    pub vision_weights: WeightSources,
    /// The token that stands for a cell of an image.
    placeholder: Option<u32>,
    unscaled_rope: rope::Unscaled,
    dense_quant: DenseQuant,
}

impl Model {
    /// Checks the file and builds its program. Only the header, the small weights and samples are read.
    pub fn load(gguf: &Gguf) -> Result<Self> {
        let metadata = gguf.metadata();
        let architecture: &str = metadata.get("general.architecture")?;
        let source = Source::new(gguf, architecture);
        let known = ARCHITECTURES.iter().find(|&&(name, _)| name == architecture);
        let (_, build) = known.ok_or_else(|| Error::Architecture(architecture.to_owned()))?;
        let program = build(&source)?;
        unsupported::check_keys(&source)?;
        let running_blocks = program.layers.len() + usize::from(program.draft.is_some());
        let unused = unsupported::check_tensors(&source, |name| match unsupported::block_of(name) {
            Some(block) => block < running_blocks,
            None => unsupported::GLOBAL_TENSORS.iter().any(|start| name.starts_with(start)),
        })?;
        gguf.check_weights()?;
        unsupported::warn_of_unused(&unused);
        Ok(Model {
            architecture: architecture.to_owned(),
            name: metadata.optional("general.name")?.unwrap_or(architecture).to_owned(),
            fingerprint: source.fingerprint()?,
            sampling: SamplingDefaults::read(metadata)?,
            stop_tokens: defaults::stop_tokens(metadata, program.vocabulary())?,
            folder: gguf.paths().first().and_then(|path| path.parent()).map(Path::to_owned),
            weights: WeightSources { gathered: source.gathered(), ..WeightSources::of(gguf) },
            vision_weights: WeightSources::default(),
            placeholder: defaults::token_named(metadata, vision_encoder::PLACEHOLDER)?,
            unscaled_rope: source.rope(),
            program: Arc::new(program),
            dense_quant: DenseQuant::None,
        })
    }

    /// Every file that the program's matrices lie in.
    pub fn files(&self) -> Vec<Arc<MappedFile>> {
        [&self.weights.files[..], &self.vision_weights.files[..]].concat()
    }

    /// Fails if one of those files has been written to since it was opened.
    pub fn check_unchanged(&self) -> io::Result<()> {
        self.weights
            .files
            .iter()
            .chain(&self.vision_weights.files)
            .try_for_each(|file| file.check_unchanged())
    }

    /// The sampling settings that the model's maker recommends when thinking is off. They override the file's.
    pub fn plain_chat_sampling(&self) -> PartialSampling {
        PartialSampling::for_plain_chat(&self.architecture)
    }

    /// Takes the draft head from another file, in place of the model's own.
    pub fn load_draft_head(&mut self, gguf: &Gguf) -> Result<()> {
        let architecture: &str = gguf.metadata().get("general.architecture")?;
        let source = Source::new(gguf, architecture);
        let own = &self.architecture;
        let draft = match architecture {
            "qwen4exp" if own == architecture => qwen4exp::draft_head(&source, &self.program)?,
            "qwen35moe" | "qwen35" | "qwen3next" if own == architecture => {
                qwen35::draft_head(&source, &self.program)?
            }
            _ => {
                let problem = format!("a `{architecture}` file has no draft head for a `{own}` model");
                return Err(Error::Unsupported(problem));
            }
        };
        unsupported::check_keys(&source)?;
        let draft_block = qwen::separate_draft_block_number(&source)?;
        unsupported::check_tensors(&source, |name| unsupported::block_of(name) == Some(draft_block))?;
        gguf.check_weights()?;
        self.fingerprint ^= source.fingerprint()?.rotate_left(1);
        self.weights.add(gguf);
        Arc::make_mut(&mut self.program).draft = Some(draft);
        Ok(())
    }

    /// Leaves the draft head out, so that it takes no memory.
    pub fn remove_draft_head(&mut self) {
        if self.program.draft.is_some() {
            Arc::make_mut(&mut self.program).draft = None;
        }
    }
}

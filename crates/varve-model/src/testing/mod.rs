//! Small random models for tests, in memory or on disk. Functions here panic on a blueprint that is no model.
//!
//! ```
//! use varve_model::testing::Blueprint;
//!
//! let model = Blueprint { layers: 2, experts: 5, ..Blueprint::qwen4exp() }.model();
//! assert_eq!(model.program.layers.len(), 2);
//! ```

mod file;
mod inkling2;
mod tensors;
mod vision_encoder;
mod vocabulary;

use varve_quant::Format;

use crate::Model;
pub use file::ModelFile;

/// The architectures that a [`Blueprint`] can describe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Architecture {
    /// Qwen3.8-Flash-Next.
    Qwen4Exp,
    /// Qwen3.5 or 3.6 with experts. It and those below ignore the fields for what they do not have.
    Qwen35Moe,
    /// Qwen3.5 or 3.6 with a dense block, as wide as the shared expert.
    Qwen35,
    /// Qwen3 with experts.
    Qwen3Moe,
    /// gpt-oss, with a sliding window of 20 tokens.
    GptOss,
    /// Inkling 2, with a sliding window of 20 tokens, and a second layer that runs twice.
    Inkling2Loop,
    /// Llama, with a dense block as wide as the shared expert.
    Llama,
    /// Granite MoE.
    GraniteMoe,
}

/// The shapes and formats of a random model. A matrix whose rows are not whole blocks of its format is
/// stored as `Q8_0`, or failing that as `F16`.
#[derive(Clone, Debug)]
pub struct Blueprint {
    /// Which model.
    pub architecture: Architecture,
    /// A tensor's values depend on this and on its name.
    pub seed: u64,
    /// Whether matrices with one input share a tensor. The weights are the same either way.
    pub merged: bool,
    /// Whether it has a draft head. The last token then decides so much that the head is often right.
    pub draft_head: bool,
    /// Whether the matrices of the attention, the feed-forward blocks and the experts have scales and biases.
    pub affine: bool,
    /// Whether it reads images. The last token is then the placeholder.
    pub images: bool,
    /// Tokens, at least 259: one per byte, three for ChatML, then fillers.
    pub vocabulary: usize,
    /// Positions.
    pub context_length: usize,
    /// Width of one stream.
    pub hidden: usize,
    /// Blocks.
    pub layers: usize,
    /// Attention's query heads.
    pub heads: usize,
    /// Attention's key and value heads.
    pub kv_heads: usize,
    /// Values in an attention head.
    pub head_size: usize,
    /// Values of a head that RoPE rotates.
    pub rope_dimensions: usize,
    /// Routed experts in a layer.
    pub experts: usize,
    /// Experts that a token uses.
    pub experts_used: usize,
    /// Inner width of a routed expert.
    pub expert_width: usize,
    /// Inner width of the shared expert.
    pub shared_width: usize,
    /// Every nth layer has attention, and the others have DeltaNet.
    pub attention_interval: usize,
    /// Streams of the residual.
    pub streams: usize,
    /// Rank of the hyper-connections.
    pub low_rank: usize,
    /// DeltaNet's query and key heads.
    pub key_heads: usize,
    /// DeltaNet's value heads.
    pub value_heads: usize,
    /// Values in a DeltaNet head.
    pub state_size: usize,
    /// The indexer's query heads.
    pub indexer_heads: usize,
    /// Values in an indexer head.
    pub indexer_size: usize,
    /// Tokens that the indexer selects, in blocks of 4.
    pub indexer_budget: usize,
    /// The layer that reads the n-gram table, if there is one.
    pub ngram_layer: Option<usize>,
    /// Heads for pairs, and as many for triples.
    pub heads_per_ngram: usize,
    /// Values in a row of the n-gram table.
    pub ngram_row: usize,
    /// Format of the projections, embedding and head.
    pub dense_format: Format,
    /// Format of the hyper-connections, routers, indexer, alpha and beta.
    pub mixing_format: Format,
    /// Formats of the experts' gate and up; the layers take them in turn.
    pub gate_up_formats: Vec<Format>,
    /// Formats of the experts' down; the layers take them in turn.
    pub down_formats: Vec<Format>,
    /// Format of the n-gram table.
    pub table_format: Format,
}

impl Blueprint {
    /// A `qwen4exp` of about a megabyte.
    pub fn qwen4exp() -> Self {
        Blueprint {
            architecture: Architecture::Qwen4Exp,
            seed: 1,
            merged: false,
            draft_head: false,
            affine: false,
            images: false,
            vocabulary: 300,
            context_length: 1024,
            hidden: 128,
            layers: 4,
            heads: 4,
            kv_heads: 2,
            head_size: 32,
            rope_dimensions: 16,
            experts: 8,
            experts_used: 3,
            expert_width: 64,
            shared_width: 32,
            attention_interval: 2,
            streams: 4,
            low_rank: 32,
            key_heads: 2,
            value_heads: 4,
            state_size: 32,
            indexer_heads: 2,
            indexer_size: 32,
            indexer_budget: 16,
            ngram_layer: Some(1),
            heads_per_ngram: 2,
            ngram_row: 32,
            dense_format: Format::Q8_0,
            mixing_format: Format::Bf16,
            gate_up_formats: vec![Format::Iq4Nl, Format::Q5_1],
            down_formats: vec![Format::Q2_0],
            table_format: Format::Iq4Nl,
        }
    }

    /// A `qwen35moe` of the same sizes.
    pub fn qwen35moe() -> Self {
        Blueprint { architecture: Architecture::Qwen35Moe, streams: 1, ..Self::qwen4exp() }
    }

    /// A `qwen35` of the same sizes.
    pub fn qwen35() -> Self {
        Blueprint { architecture: Architecture::Qwen35, ..Self::qwen35moe() }
    }

    /// A `granitemoe` of the same sizes.
    pub fn granitemoe() -> Self {
        Blueprint { architecture: Architecture::GraniteMoe, rope_dimensions: 32, ..Self::qwen4exp() }
    }

    /// A `qwen3moe` of the same sizes.
    pub fn qwen3moe() -> Self {
        Blueprint { architecture: Architecture::Qwen3Moe, ..Self::granitemoe() }
    }

    /// A `gpt-oss` of the same sizes.
    pub fn gpt_oss() -> Self {
        let formats = vec![Format::Mxfp4];
        let plain =
            Blueprint { gate_up_formats: formats.clone(), down_formats: formats, ..Self::granitemoe() };
        Blueprint { architecture: Architecture::GptOss, affine: true, ..plain }
    }

    /// An `inkling2_loop` of the same sizes.
    pub fn inkling2_loop() -> Self {
        Blueprint { architecture: Architecture::Inkling2Loop, layers: 3, ..Self::granitemoe() }
    }

    /// A `llama` of the same sizes.
    pub fn llama() -> Self {
        Blueprint { architecture: Architecture::Llama, ..Self::granitemoe() }
    }

    /// The metadata and tensors, to be altered or written.
    pub fn file(&self) -> ModelFile {
        let mut file = tensors::build(self);
        vocabulary::add(&mut file.metadata, self.vocabulary, self.images);
        file
    }

    /// The model, held in memory, with its vision encoder for images of up to 64 tokens if it has one.
    pub fn model(&self) -> Model {
        let mut model = self.file().load().expect("the blueprint describes a valid model");
        if self.images {
            model
                .load_vision_encoder(&self.vision_encoder_file().to_gguf(), 1..=64)
                .expect("the vision encoder suits its model");
        }
        model
    }
}

//! A model as a list of layers, each made of blocks.
//!
//! Each row of a step carries a residual `R` of `streams` vectors of `hidden` values. A [`Block`] has three parts: its
//! pre-norm reads `R` into an input `x`, its body computes `y` from `x`, and its post-step adds `y` back to `R`.
//!
//! The formulas use the notation of the ops, such as [`Attention`]. Whoever builds a program has checked that all
//! shapes agree.

use std::ops::Range;
use std::sync::Arc;

use crate::{
    Attention, ConvolvedAdd, DeltaNet, DepthInput, DeviceError, ExpertSetId, FeedForward, KV_GROUP, KvFormat,
    Matrix, Moe, Ngram, StateId, Vector, VisionEncoder,
};

/// A whole model.
#[derive(Clone, Debug)]
pub struct Program {
    /// Values in one stream of the residual.
    pub hidden: usize,
    /// Streams in the residual: 1 without hyper-connections or attention over depth.
    pub streams: usize,
    /// The ε of every `rms`.
    pub epsilon: f32,
    /// Positions that the model was trained or scaled for.
    pub context_length: usize,
    /// Looked up on the host; every stream starts as the token's row.
    pub embedding: Embedding,
    /// Read on the host, for the layers with an [`Ngram`] op.
    pub ngram_table: Option<NgramTable>,
    /// A stage is a range of these.
    pub layers: Vec<Layer>,
    /// Run by the last stage.
    pub head: Head,
    /// Run by the last stage, to draft tokens for speculative decoding.
    pub draft: Option<DraftHead>,
    /// Run by the first stage, to turn images into embeddings.
    pub vision_encoder: Option<Arc<VisionEncoder>>,
}

impl Program {
    /// One of the layers, or the draft head's, which is numbered after them.
    pub fn layer(&self, index: usize) -> &Layer {
        match &self.draft {
            Some(draft) if index == self.layers.len() => &draft.layer,
            _ => &self.layers[index],
        }
    }

    /// The numbers of a stage's layers, and of the draft head's if the stage has it.
    pub fn with_draft_layer(&self, layers: &Range<usize>) -> Range<usize> {
        layers.start..layers.end + usize::from(self.draft_of(layers).is_some())
    }

    /// The draft head, if the stage with these layers has it.
    pub fn draft_of(&self, layers: &Range<usize>) -> Option<&DraftHead> {
        self.draft.as_ref().filter(|_| layers.end == self.layers.len())
    }

    /// The MoE of the first layer that uses these experts.
    ///
    /// # Panics
    /// If the id is not one of this program's.
    pub fn expert_set(&self, id: ExpertSetId) -> &Moe {
        self.layer(id.0).moe().expect("an expert set is numbered after a layer that has it")
    }

    /// The distinct expert sets of a stage's layers and of its draft head, in rising order.
    pub fn expert_sets(&self, layers: &Range<usize>) -> Vec<ExpertSetId> {
        let moes = self.with_draft_layer(layers).filter_map(|layer| self.layer(layer).moe());
        let mut sets: Vec<_> = moes.map(|moe| moe.set).collect();
        sets.sort_unstable();
        sets.dedup();
        sets
    }

    /// The layers whose experts an earlier layer has used too, each as `[latest such layer, layer]`.
    pub fn repeats(&self) -> Vec<[usize; 2]> {
        let set_of = |layer: usize| self.layers[layer].moe().map(|moe| moe.set);
        let repeat = |layer: usize| {
            let set = set_of(layer)?;
            Some([(set.0..layer).rfind(|&earlier| set_of(earlier) == Some(set))?, layer])
        };
        (0..self.layers.len()).filter_map(repeat).collect()
    }

    /// Every attention, also the draft head's.
    pub fn attentions_mut(&mut self) -> impl Iterator<Item = &mut Attention> {
        let layers = self.layers.iter_mut().chain(self.draft.as_mut().map(|draft| &mut draft.layer));
        layers.flat_map(|layer| &mut layer.blocks).filter_map(|block| match &mut block.body {
            Body::Attention(attention) => Some(&mut **attention),
            Body::DeltaNet(_) | Body::Moe(_) | Body::FeedForward(_) => None,
        })
    }

    /// Stores keys and values in `format`. The error is a head size that the format does not allow.
    pub fn set_kv_format(&mut self, format: KvFormat) -> Result<(), usize> {
        for attention in self.attentions_mut() {
            if format != KvFormat::Fp16 && !attention.head_size.is_multiple_of(KV_GROUP) {
                return Err(attention.head_size);
            }
            attention.kv_format = format;
        }
        Ok(())
    }

    /// Logits in a row.
    pub fn vocabulary(&self) -> usize {
        self.head.output.rows
    }

    /// Values in one row of the residual.
    pub fn residual_width(&self) -> usize {
        self.streams * self.hidden
    }
}

/// `table[token] * scale`, and then any `rms` with `norm`.
#[derive(Clone, Debug)]
pub struct Embedding {
    /// One row per token.
    pub table: Matrix,
    /// Factor on the row.
    pub scale: f32,
    /// `[hidden]`.
    pub norm: Option<Vector>,
}

/// Hashed embeddings of the last few tokens. A token's value is its rows of all heads, joined.
#[derive(Clone, Debug)]
pub struct NgramTable {
    /// Far too large to load: read it with `Bytes::read_at`.
    pub table: Matrix,
    /// Factor on every value: 1 unless the table is FP8.
    pub scale: f32,
    /// Hash multiplier of the present token, the one before it, and so on.
    pub multipliers: Vec<u64>,
    /// Heads that share one n-gram length, starting with the pairs.
    pub heads_per_ngram: usize,
    /// Each head's first row.
    pub head_offsets: Vec<u64>,
    /// Each head's number of rows.
    pub head_sizes: Vec<u64>,
    /// Stands in for the tokens before the start of a sequence. An n-gram never reaches back past this token.
    pub boundary_token: u32,
}

impl NgramTable {
    /// Values for one token.
    pub fn width(&self) -> usize {
        self.head_sizes.len() * self.table.columns
    }
}

/// One layer. It has at most one block of each kind of body.
#[derive(Clone, Debug)]
pub struct Layer {
    /// Names its KV cache and its recurrent state.
    pub state: StateId,
    /// Adds to the residual before the first block.
    pub ngram: Option<Ngram>,
    /// In the order in which they run.
    pub blocks: Vec<Block>,
}

impl Layer {
    /// The layer's mixture of experts.
    pub fn moe(&self) -> Option<&Moe> {
        self.bodies().find_map(|body| if let Body::Moe(moe) = body { Some(&**moe) } else { None })
    }

    /// The layer's DeltaNet, whose state cannot be rewound.
    pub fn delta_net(&self) -> Option<&DeltaNet> {
        self.bodies().find_map(|body| if let Body::DeltaNet(net) = body { Some(&**net) } else { None })
    }

    /// The layer's attention, which owns KV pages unless it has a sliding window.
    pub fn attention(&self) -> Option<&Attention> {
        self.bodies()
            .find_map(|body| if let Body::Attention(attention) = body { Some(&**attention) } else { None })
    }

    /// Refuses an arrangement of blocks that no back end runs yet.
    pub fn check_blocks(&self) -> Result<(), DeviceError> {
        if self.attention().is_some_and(|op| op.sliding_window.is_some() && op.indexer.is_some()) {
            return Err(DeviceError::Unsupported(
                "an attention has both a sliding window and an indexer".to_owned(),
            ));
        }
        for (index, block) in self.blocks.iter().enumerate() {
            let name = block.body.name();
            if self.bodies().take(index).any(|earlier| earlier.name() == name) {
                return Err(DeviceError::Unsupported(format!("a layer has two {name} blocks")));
            }
            let has_three_inputs = matches!(&block.body, Body::Attention(op) if op.relative.is_some());
            let goes_together = match (&block.pre_norm, &block.post_step) {
                (PreNorm::Rms(_), PostStep::Add { .. }) | (PreNorm::Hyper(_), PostStep::Inject(_)) => true,
                (PreNorm::Depth(inputs), PostStep::Convolve(_)) => {
                    inputs.len() == 1 || inputs.len() == 3 && has_three_inputs
                }
                (PreNorm::Rms(_) | PreNorm::Hyper(_) | PreNorm::Depth(_), _) => false,
            };
            if !goes_together {
                let cause = format!("the post-step of a {name} block does not go with its pre-norm");
                return Err(DeviceError::Unsupported(cause));
            }
        }
        Ok(())
    }

    fn bodies(&self) -> impl Iterator<Item = &Body> {
        self.blocks.iter().map(|block| &block.body)
    }
}

/// One read of the residual, one computation, and one write back.
#[derive(Clone, Debug)]
pub struct Block {
    /// Gives `x` from `R`.
    pub pre_norm: PreNorm,
    /// Gives `y` from `x`.
    pub body: Body,
    /// Adds `y` to `R`.
    pub post_step: PostStep,
}

/// How a block, or the head, reads the residual.
#[derive(Clone, Debug)]
pub enum PreNorm {
    /// RMSNorm of a single stream: `x = rms(R, weight)`. The weight is `[hidden]`.
    Rms(Vector),
    /// A blend of several streams.
    Hyper(HyperConnection),
    /// Attention over depth. It gives one input, or three for an attention with relative positions: those of its query,
    /// its key and its value.
    Depth(Vec<DepthInput>),
}

impl PreNorm {
    /// All its matrices.
    pub fn matrices(&self) -> Vec<&Matrix> {
        match self {
            PreNorm::Rms(_) => Vec::new(),
            PreNorm::Hyper(hyper) => vec![&hyper.down, &hyper.up],
            PreNorm::Depth(inputs) => {
                let messages = inputs.iter().filter_map(|input| input.message.as_ref());
                messages.flat_map(|message| [&message.down, &message.gain, &message.forget]).collect()
            }
        }
    }

    /// The inputs of an attention's key and value, if they are not the query's.
    pub fn key_value_inputs(&self) -> Option<&[DepthInput; 2]> {
        if let PreNorm::Depth(inputs) = self { inputs.get(1..)?.try_into().ok() } else { None }
    }
}

/// With `n = rms_streams(R, norm)` and `C` streams: `x = mean over c of σ(up · silu(down · n / C))[c] ⊙ n[c]`.
#[derive(Clone, Debug)]
pub struct HyperConnection {
    /// `[streams * hidden]`.
    pub norm: Vector,
    /// Residual to low rank.
    pub down: Matrix,
    /// Low rank to residual.
    pub up: Matrix,
}

/// What a block computes.
#[derive(Clone, Debug)]
pub enum Body {
    /// Linear attention.
    DeltaNet(Box<DeltaNet>),
    /// Softmax attention.
    Attention(Box<Attention>),
    /// A mixture of experts.
    Moe(Box<Moe>),
    /// A dense MLP.
    FeedForward(Box<FeedForward>),
}

impl Body {
    /// What profiles and messages call it.
    pub fn name(&self) -> &'static str {
        match self {
            Body::DeltaNet(_) => "DeltaNet",
            Body::Attention(_) => "attention",
            Body::Moe(_) => "MoE",
            Body::FeedForward(_) => "feed-forward",
        }
    }
}

/// How a block's result `y` goes back into the residual. The first two kinds do `R[c] += w[c] · y`, with one weight for
/// each stream.
#[derive(Clone, Debug)]
pub enum PostStep {
    /// After an RMSNorm: `w = scale`.
    Add {
        /// 1 in most models.
        scale: f32,
    },
    /// After a hyper-connection, with its `n` and `C`: `w = 2 σ(matrix · n / C)`. The matrix has a row for each stream.
    Inject(Matrix),
    /// After attention over depth.
    Convolve(ConvolvedAdd),
}

impl PostStep {
    /// The matrix that gives the streams' weights, if they depend on the row.
    pub fn inject(&self) -> Option<&Matrix> {
        match self {
            PostStep::Add { .. } | PostStep::Convolve(_) => None,
            PostStep::Inject(matrix) => Some(matrix),
        }
    }

    /// The streams' weight, if it is a constant.
    pub fn scale(&self) -> Option<f32> {
        match *self {
            PostStep::Add { scale } => Some(scale),
            PostStep::Inject(_) | PostStep::Convolve(_) => None,
        }
    }

    /// The post-step, if it has a convolution, which keeps the block's last results for each sequence.
    pub fn convolved(&self) -> Option<&ConvolvedAdd> {
        if let PostStep::Convolve(op) = self { Some(op) } else { None }
    }
}

/// `logits = scale · output · x`, with `x` from `norm`.
#[derive(Clone, Debug)]
pub struct Head {
    /// Reads the final residual.
    pub norm: PreNorm,
    /// One row per token.
    pub output: Matrix,
    /// Factor on the logits.
    pub scale: f32,
    /// If set, each logit then becomes `cap · tanh(logit / cap)`.
    pub soft_cap: Option<f32>,
}

/// The multi-token prediction (MTP) head. From the final residual `R` at one token and the embedding `e` of the next,
/// it drafts the token after that.
///
/// `R'[c] = merge · [rms(e, embedding_norm) | rms_streams(R, residual_norm)[c]]` goes through `layer`, and then
/// through `head_norm` and the model's output matrix. A further draft takes that `R'` as its `R`.
#[derive(Clone, Debug)]
pub struct DraftHead {
    /// `[hidden]`.
    pub embedding_norm: Vector,
    /// `[streams * hidden]`.
    pub residual_norm: Vector,
    /// From the two joined vectors to the hidden size (`eh_proj`).
    pub merge: Matrix,
    /// An attention block, then a MoE or feed-forward block.
    pub layer: Layer,
    /// Reads the layer's residual.
    pub head_norm: PreNorm,
    /// Whether `R` is taken after the final norm rather than before it. That is the model's norm for the first draft,
    /// and `head_norm` for further ones. It requires a single stream.
    pub starts_normed: bool,
}

impl DraftHead {
    /// The blocks that must run to fill its KV cache: those up to and including the attention.
    pub fn kv_blocks(&self) -> &[Block] {
        let is_attention = |block: &Block| matches!(block.body, Body::Attention(_));
        self.layer.blocks.split_inclusive(is_attention).next().unwrap_or_default()
    }
}

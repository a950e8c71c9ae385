//! A model as a list of coarse ops.
//!
//! Each row carries a residual `R` of `streams` vectors of `hidden` values. A [`Mix`] reads it into an
//! input `x` and one weight `w[c]` per stream; the block after it computes `y` from `x`, and `R[c] += w[c]·y`.
//!
//! Below, `rms(x, w) = x / sqrt(mean(x²) + ε) ⊙ w`, `rms_streams` does that to each stream with its slice of
//! the weight, and `σ` is the logistic function. Whoever builds a program has checked that all shapes agree.

use std::ops::Range;
use std::sync::Arc;

use crate::{Experts, KV_GROUP, KvFormat, Matrix, Rope, Vector, VisionEncoder};

/// A whole model.
#[derive(Clone, Debug)]
pub struct Program {
    /// Values in one stream of the residual.
    pub hidden: usize,
    /// Streams in the residual: 1 without hyper-connections.
    pub streams: usize,
    /// The ε of every `rms`.
    pub epsilon: f32,
    /// Positions that the model was trained or scaled for.
    pub context_length: usize,
    /// Looked up on the host; every stream starts as the token's row.
    pub embedding: Embedding,
    /// Read on the host, for the layers with an [`Op::Ngram`].
    pub ngram_table: Option<NgramTable>,
    /// A stage is a range of these.
    pub layers: Vec<Layer>,
    /// Run by the last stage.
    pub head: Head,
    /// Run by the last stage, to guess tokens.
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

    /// Every attention, also the draft head's.
    pub fn attentions_mut(&mut self) -> impl Iterator<Item = &mut Attention> {
        let layers = self.layers.iter_mut().chain(self.draft.as_mut().map(|draft| &mut draft.layer));
        layers
            .flat_map(|layer| &mut layer.ops)
            .filter_map(|op| if let Op::Attention(op) = op { Some(&mut **op) } else { None })
    }

    /// Stores keys and values in `format`, or gives the size of a head that does not allow it.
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

/// `table[token] * scale`.
#[derive(Clone, Debug)]
pub struct Embedding {
    /// One row per token.
    pub table: Matrix,
    /// Factor on the row.
    pub scale: f32,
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
    /// Stands before the start, and hides the tokens before it.
    pub boundary_token: u32,
}

impl NgramTable {
    /// Values for one token.
    pub fn width(&self) -> usize {
        self.head_sizes.len() * self.table.columns
    }
}

/// Ops in order. Each block follows a [`Op::Mix`], and a layer has at most one op of each block kind.
#[derive(Clone, Debug)]
pub struct Layer {
    /// The ops.
    pub ops: Vec<Op>,
}

impl Layer {
    /// The layer's mixture of experts.
    pub fn moe(&self) -> Option<&Moe> {
        self.ops.iter().find_map(|op| if let Op::Moe(moe) = op { Some(&**moe) } else { None })
    }

    /// The layer's DeltaNet, whose state cannot be rewound.
    pub fn delta_net(&self) -> Option<&DeltaNet> {
        self.ops.iter().find_map(|op| if let Op::DeltaNet(net) = op { Some(&**net) } else { None })
    }

    /// The layer's attention, which is what owns KV pages.
    pub fn attention(&self) -> Option<&Attention> {
        self.ops
            .iter()
            .find_map(|op| if let Op::Attention(attention) = op { Some(&**attention) } else { None })
    }
}

/// One coarse op.
#[derive(Clone, Debug)]
pub enum Op {
    /// Adds to the residual directly.
    Ngram(Box<Ngram>),
    /// Reads the residual for the block that follows.
    Mix(Box<Mix>),
    /// A block.
    DeltaNet(Box<DeltaNet>),
    /// A block.
    Attention(Box<Attention>),
    /// A block.
    Moe(Box<Moe>),
    /// A block.
    FeedForward(Box<FeedForward>),
}

/// How a block reads the residual, and how strongly its result is added back.
#[derive(Clone, Debug)]
pub enum Mix {
    /// One stream: `x = rms(R, weight)`, `w = residual_scale`.
    Norm {
        /// `[hidden]`.
        weight: Vector,
        /// Factor on the block's result.
        residual_scale: f32,
    },
    /// Several streams.
    Hyper(HyperConnection),
}

/// With `n = rms_streams(R, norm)` and `C` streams: `x = mean over c of σ(up · silu(down · n / C))[c] ⊙ n[c]`
/// and `w = 2 σ(inject · n / C)`.
#[derive(Clone, Debug)]
pub struct HyperConnection {
    /// `[streams * hidden]`.
    pub norm: Vector,
    /// Residual to low rank.
    pub down: Matrix,
    /// Low rank to residual.
    pub up: Matrix,
    /// One row per stream; absent in the head, which adds nothing back.
    pub inject: Option<Matrix>,
}

/// With `e` the token's n-gram value: `g[c] = σ(signed_sqrt(key[c] · query[c] / √hidden)) · (value · e)`, where
/// `key = rms_streams(key · e, key_norm)` and `query = rms_streams(R, query_norm)`; then
/// `R += g + silu(conv(rms_streams(g, conv_norm)))`.
#[derive(Clone, Debug)]
pub struct Ngram {
    /// N-gram value to residual width.
    pub key: Matrix,
    /// N-gram value to hidden.
    pub value: Matrix,
    /// `[streams * hidden]`.
    pub key_norm: Vector,
    /// `[streams * hidden]`.
    pub query_norm: Vector,
    /// `[streams * hidden]`.
    pub conv_norm: Vector,
    /// `[streams * hidden][conv_taps]`, oldest tap first.
    pub conv: Vector,
    /// Taps of the causal convolution.
    pub conv_taps: usize,
    /// Positions between two taps.
    pub conv_dilation: usize,
}

/// The activation of an output gate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gate {
    /// `σ(z)`.
    Sigmoid,
    /// `z σ(z)`.
    Silu,
}

/// Gated DeltaNet: linear attention with a square f32 state per value head.
#[derive(Clone, Debug)]
pub struct DeltaNet {
    /// Heads of query and key; value head `h` uses head `h % key_heads`.
    pub key_heads: usize,
    /// Heads of the value.
    pub value_heads: usize,
    /// Values in a head of query, key or value.
    pub head_size: usize,
    /// Gives `[q | k | v]` before the convolution.
    pub qkv: Matrix,
    /// Gives the output gate, per value.
    pub gate: Matrix,
    /// Applied to the output gate.
    pub gate_activation: Gate,
    /// Per value head: the state decays by `exp(decay · softplus(alpha · x + alpha_bias))`.
    pub alpha: Matrix,
    /// `[value_heads]`.
    pub alpha_bias: Vector,
    /// `[value_heads]`, negative.
    pub decay: Vector,
    /// Per value head: the update is weighted by `σ(beta · x)`.
    pub beta: Matrix,
    /// `[qkv.rows][conv_taps]`, oldest tap first.
    pub conv: Vector,
    /// Taps of the causal convolution.
    pub conv_taps: usize,
    /// `[head_size]`, on each head's output.
    pub norm: Vector,
    /// Heads to hidden.
    pub output: Matrix,
}

/// Grouped-query attention over paged keys and values, sparse if it has an [`Indexer`].
#[derive(Clone, Debug)]
pub struct Attention {
    /// Query heads; head `h` uses KV head `h / (heads / kv_heads)`.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// Values in a head.
    pub head_size: usize,
    /// Gives `[q]` per head, or `[q | gate]` if `gated`.
    pub query: Matrix,
    /// Whether each head's output is multiplied by `σ(gate)`.
    pub gated: bool,
    /// Gives the keys.
    pub key: Matrix,
    /// Gives the values.
    pub value: Matrix,
    /// `[head_size]`: `rms` on each query head before the rope.
    pub query_norm: Option<Vector>,
    /// `[head_size]`: `rms` on each key head before the rope.
    pub key_norm: Option<Vector>,
    /// Turns queries and keys, and those of the indexer.
    pub rope: Rope,
    /// Factor on `q · k`.
    pub score_scale: f32,
    /// How keys and values are stored. Unless as halves, `head_size` is a multiple of [`KV_GROUP`](crate::KV_GROUP).
    pub kv_format: KvFormat,
    /// Chooses the visible blocks.
    pub indexer: Option<Indexer>,
    /// Heads to hidden.
    pub output: Matrix,
}

/// Scores each complete block by `Σ_heads relu(query · block key)`. A token sees the best `budget_blocks`
/// of them (ties go to the lower block) and the tokens after the last complete block.
#[derive(Clone, Debug)]
pub struct Indexer {
    /// Query heads; they share one key.
    pub heads: usize,
    /// Values in a head.
    pub head_size: usize,
    /// Tokens in a block; divides [`PAGE_TOKENS`](crate::PAGE_TOKENS).
    pub block_tokens: usize,
    /// Complete blocks that a token sees.
    pub budget_blocks: usize,
    /// Gives the queries.
    pub query: Matrix,
    /// Gives a token's raw key; a block's key is `rope(rms(mean of raw keys))` at its first token's position.
    pub key: Matrix,
    /// `[head_size]`.
    pub query_norm: Vector,
    /// `[head_size]`.
    pub key_norm: Vector,
}

/// The best `experts_used` experts by `router · x` (ties go to the lower index), weighted by the softmax over
/// those alone and added best first. An expert is `down · (silu(gate · x) ⊙ up · x)`.
#[derive(Clone, Debug)]
pub struct Moe {
    /// One row per expert.
    pub router: Matrix,
    /// Experts that a token uses.
    pub experts_used: usize,
    /// Hidden to expert width.
    pub gate: Experts,
    /// Hidden to expert width.
    pub up: Experts,
    /// Expert width to hidden.
    pub down: Experts,
    /// Added after the routed experts.
    pub shared: Option<SharedExpert>,
}

impl Moe {
    /// Routed experts in the layer.
    pub fn experts(&self) -> usize {
        self.router.rows
    }
}

/// An expert that every token uses, weighted by `σ(weight · x)`.
#[derive(Clone, Debug)]
pub struct SharedExpert {
    /// One row.
    pub weight: Matrix,
    /// Hidden to its width.
    pub gate: Matrix,
    /// Hidden to its width.
    pub up: Matrix,
    /// Its width to hidden.
    pub down: Matrix,
}

/// `down · (silu(gate · x) ⊙ up · x)`. Unlike experts, its weights always lie where the layer runs.
#[derive(Clone, Debug)]
pub struct FeedForward {
    /// Hidden to its width.
    pub gate: Matrix,
    /// Hidden to its width.
    pub up: Matrix,
    /// Its width to hidden.
    pub down: Matrix,
}

/// `logits = scale · output · x`, with `x` from `mix`.
#[derive(Clone, Debug)]
pub struct Head {
    /// Reads the final residual.
    pub mix: Mix,
    /// One row per token.
    pub output: Matrix,
    /// Factor on the logits.
    pub scale: f32,
}

/// From the final residual `R` at one token and the embedding `e` of the next, guesses the token after that.
/// `R'[c] = merge · [rms(e, embedding_norm) | rms_streams(R, residual_norm)[c]]` goes through `layer`, and then
/// through `mix` and the model's output matrix. A further guess takes that `R'` as its `R`.
#[derive(Clone, Debug)]
pub struct DraftHead {
    /// `[hidden]`.
    pub embedding_norm: Vector,
    /// `[streams * hidden]`.
    pub residual_norm: Vector,
    /// Twice hidden to hidden.
    pub merge: Matrix,
    /// A mix and attention, then a mix and experts or a feed-forward block.
    pub layer: Layer,
    /// Reads the layer's residual.
    pub mix: Mix,
    /// Whether each `R` is taken after the mix of the head that reads it, the model's or this one. Needs one stream.
    pub starts_mixed: bool,
}

impl DraftHead {
    /// The ops that filling its KV cache takes: up to the attention.
    pub fn caching_ops(&self) -> &[Op] {
        self.layer.ops.split_inclusive(|op| matches!(op, Op::Attention(_))).next().unwrap_or_default()
    }
}

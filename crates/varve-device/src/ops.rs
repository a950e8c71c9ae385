//! The coarse ops that a [`Program`](crate::Program) is made of. Their doc comments define the maths.
//!
//! `rms(x, w) = x / sqrt(mean(x²) + ε) ⊙ w`, `rms_streams` does that to each residual stream with its slice of the
//! weight, and `σ` is the logistic function. A product `matrix · x` includes the matrix's [`Affine`](crate::Affine).

use crate::{ExpertSetId, Experts, Glu, KvFormat, Matrix, RelativePositions, Rope, Vector};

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
    /// Heads of query and key; see [`Self::key_head`].
    pub key_heads: usize,
    /// Heads of the value.
    pub value_heads: usize,
    /// Whether the value heads that share a key head are neighbours, rather than `key_heads` apart.
    pub adjacent_value_heads: bool,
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
    /// The output projection, from the joined heads to the hidden size.
    pub output: Matrix,
}

impl DeltaNet {
    /// The head of query and key that a value head uses.
    pub fn key_head(&self, value_head: usize) -> usize {
        if self.adjacent_value_heads {
            value_head / (self.value_heads / self.key_heads)
        } else {
            value_head % self.key_heads
        }
    }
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
    /// Applied to the queries and keys, and to those of the indexer.
    pub rope: Rope,
    /// Factor on `q · k`.
    pub score_scale: f32,
    /// If set, a token attends only to this many of the latest tokens, itself included. Their keys and values are a part
    /// of the sequence's state, like a recurrent layer's, so the layer has no KV pages. It excludes an indexer.
    pub sliding_window: Option<usize>,
    /// `[heads]`: one more score in each head's softmax, whose value is zero.
    pub sinks: Option<Vector>,
    /// If set, there is no rope, norm, `gated`, `sinks` or indexer: this has its own ways to do their jobs.
    pub relative: Option<RelativePositions>,
    /// How keys and values are stored. Unless that is f16, `head_size` is a multiple of [`KV_GROUP`](crate::KV_GROUP).
    pub kv_format: KvFormat,
    /// Selects the blocks of tokens that a row attends to.
    pub indexer: Option<Indexer>,
    /// The output projection, from the joined heads to the hidden size.
    pub output: Matrix,
}

impl Attention {
    /// Whether each head's output is multiplied by a gate, wherever that is computed.
    pub fn has_gate(&self) -> bool {
        self.gated || self.relative.is_some()
    }

    /// All its matrices.
    pub fn matrices(&self) -> impl Iterator<Item = &Matrix> {
        let indexer = self.indexer.iter().flat_map(|indexer| [&indexer.query, &indexer.key]);
        let relative = self.relative.iter().flat_map(RelativePositions::matrices);
        [&self.query, &self.key, &self.value, &self.output].into_iter().chain(indexer).chain(relative)
    }

    /// The first token that `token` may attend to.
    pub fn first_visible(&self, token: usize) -> usize {
        self.sliding_window.map_or(0, |window| (token + 1).saturating_sub(window))
    }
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

/// How the logits `router · x` choose a row's experts, and weight their outputs. Ties go to the lower index.
#[derive(Clone, Debug)]
pub enum Routing {
    /// The highest logits, weighted by the softmax over those alone.
    Softmax,
    /// The highest `σ(logit) + bias`, weighted by `scale · σ(logit) / Σ σ(logit)` over those alone.
    Sigmoid {
        /// `[experts]`.
        biases: Option<Vector>,
        /// The sum of a row's weights.
        scale: f32,
    },
}

/// A mixture of experts. Each row goes to `experts_used` experts, whose weighted outputs are added best first. An expert
/// is `down · glu(gate · x, up · x)`.
#[derive(Clone, Debug)]
pub struct Moe {
    /// Names `gate`, `up` and `down`. Layers that share those have the same id, and the caches hold them once.
    pub set: ExpertSetId,
    /// One row per expert.
    pub router: Matrix,
    /// What the router's logits mean.
    pub routing: Routing,
    /// Experts that a token uses.
    pub experts_used: usize,
    /// From the hidden size to an expert's width.
    pub gate: Experts,
    /// From the hidden size to an expert's width.
    pub up: Experts,
    /// From an expert's width to the hidden size.
    pub down: Experts,
    /// The activation of every expert, also of a shared one.
    pub glu: Glu,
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
    /// From the hidden size to the MLP's width.
    pub gate: Matrix,
    /// From the hidden size to the MLP's width.
    pub up: Matrix,
    /// From the MLP's width to the hidden size.
    pub down: Matrix,
}

/// `down · (silu(gate · x) ⊙ up · x)`. Unlike experts, its weights always lie where the layer runs.
#[derive(Clone, Debug)]
pub struct FeedForward {
    /// From the hidden size to the MLP's width.
    pub gate: Matrix,
    /// From the hidden size to the MLP's width.
    pub up: Matrix,
    /// From the MLP's width to the hidden size.
    pub down: Matrix,
}

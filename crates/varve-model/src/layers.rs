//! The pieces that architectures share.

use varve_device::{
    Affine, Attention, Block, Body, Embedding, ExpertSetId, Experts, FeedForward, Glu, Head, Layer, Matrix,
    Moe, PostStep, PreNorm, Program, Rope, Routing, StateId,
};

use crate::Result;
use crate::rope::{self, Convention};
use crate::source::{Source, Weights};

const HEADS: &str = "attention.head_count";
const KV_HEADS: &str = "attention.head_count_kv";

/// The sizes that every architecture states.
pub struct Shape {
    pub hidden: usize,
    pub epsilon: f32,
    pub context_length: usize,
    pub head_size: usize,
    pub rope: Rope,
    heads: usize,
    kv_heads: usize,
    score_scale: f32,
}

/// Whether the query projection also gives a gate for each head's output.
#[derive(Clone, Copy, PartialEq)]
pub enum Query {
    Plain,
    Gated,
}

impl Shape {
    pub fn read(source: &Source, convention: Convention) -> Result<Self> {
        let heads = source.size(HEADS)?;
        let head_size = head_size(source, "", source.size("embedding_length")? / heads)?;
        Self::new(
            source,
            [heads, kv_heads(source, heads)?, head_size],
            rope::read(source, head_size, convention)?,
        )
    }

    /// One for each layer of a model without a rope, whose layers with a sliding window have heads of their own.
    pub fn without_rope(source: &Source, is_sliding: &[bool]) -> Result<Vec<Self>> {
        let heads = source.size_for_each_layer(HEADS, is_sliding.len())?;
        let kv_heads = source.size_for_each_layer(KV_HEADS, is_sliding.len())?;
        let shape = |layer: usize| {
            let full = head_size(source, "", source.size("embedding_length")? / heads[layer])?;
            let head_size = if is_sliding[layer] { head_size(source, "_swa", full)? } else { full };
            Self::new(source, [heads[layer], kv_heads[layer], head_size], rope::none(source)?)
        };
        (0..is_sliding.len()).map(shape).collect()
    }

    fn new(
        source: &Source,
        [heads, kv_heads, head_size]: [usize; 3],
        (rope, context_length): (Rope, usize),
    ) -> Result<Self> {
        let rule = format!("a divisor of the {heads} query heads");
        source.require(heads.is_multiple_of(kv_heads), KV_HEADS, rule)?;
        Ok(Shape {
            hidden: source.size("embedding_length")?,
            epsilon: source.positive("attention.layer_norm_rms_epsilon")?,
            context_length,
            head_size,
            rope,
            heads,
            kv_heads,
            score_scale: source.factor_or("attention.scale", 1.0 / (head_size as f32).sqrt())?,
        })
    }

    /// A model with a single residual stream. `layer` builds each of its `count` layers from its index and its tensors.
    pub fn program(
        &self,
        source: &Source,
        count: usize,
        layer: impl Fn(usize, &Weights) -> Result<Layer>,
    ) -> Result<Program> {
        let top = source.weights("");
        let layers = (0..count).map(|index| layer(index, &source.weights(format!("blk.{index}."))));
        Ok(Program {
            hidden: self.hidden,
            streams: 1,
            epsilon: self.epsilon,
            context_length: self.context_length,
            embedding: self.embedding(&top, 1.0)?,
            ngram_table: None,
            layers: layers.collect::<Result<_>>()?,
            head: self.head(&top, self.rms_norm(&top, "output_norm")?, 1.0)?,
            draft: None,
            vision_encoder: None,
        })
    }

    /// A layer in which each body reads the residual through the RMSNorm named beside it, and is added back.
    pub fn layer(&self, block: &Weights, index: usize, bodies: [(&str, Body); 2]) -> Result<Layer> {
        let with_norm = |(norm, body)| {
            Ok(Block { pre_norm: self.rms_norm(block, norm)?, body, post_step: PostStep::Add { scale: 1.0 } })
        };
        let blocks = bodies.into_iter().map(with_norm).collect::<Result<_>>()?;
        Ok(Layer { state: StateId(index), ngram: None, blocks })
    }

    pub fn embedding(&self, top: &Weights, scale: f32) -> Result<Embedding> {
        let table = top.matrix("token_embd", [self.hidden, top.rows("token_embd")?])?;
        Ok(Embedding { table, scale, norm: None })
    }

    pub fn rms_norm(&self, weights: &Weights, name: &str) -> Result<PreNorm> {
        Ok(PreNorm::Rms(weights.vector(name, [self.hidden])?))
    }

    /// A file without `output` ties the head to the embedding.
    pub fn head(&self, top: &Weights, norm: PreNorm, scale: f32) -> Result<Head> {
        let shape = [self.hidden, top.rows("token_embd")?];
        let output =
            if top.has("output") { top.scaled("output", shape) } else { top.matrix("token_embd", shape) };
        Ok(Head { norm, output: output?, scale, soft_cap: None })
    }

    /// Dense attention without QK norms or an indexer. An architecture adds those to the result.
    pub fn attention(&self, block: &Weights, query: Query) -> Result<Attention> {
        let gated = query == Query::Gated;
        let width = self.heads * self.head_size;
        let kv_width = self.kv_heads * self.head_size;
        let parts =
            [("attn_q", if gated { 2 * width } else { width }), ("attn_k", kv_width), ("attn_v", kv_width)];
        let [query, key, value] = block.stacked("attn_qkv", self.hidden, parts)?;
        Ok(Attention {
            kv_format: varve_device::KvFormat::default(),
            heads: self.heads,
            kv_heads: self.kv_heads,
            head_size: self.head_size,
            query,
            gated,
            key,
            value,
            query_norm: None,
            key_norm: None,
            rope: self.rope.clone(),
            score_scale: self.score_scale,
            sliding_window: None,
            sinks: None,
            relative: None,
            indexer: None,
            output: block.linear("attn_output", [width, self.hidden])?,
        })
    }

    pub fn feed_forward(&self, source: &Source, block: &Weights) -> Result<FeedForward> {
        let width = source.size("feed_forward_length")?;
        Ok(FeedForward {
            gate: block.linear("ffn_gate", [self.hidden, width])?,
            up: block.linear("ffn_up", [self.hidden, width])?,
            down: block.linear("ffn_down", [width, self.hidden])?,
        })
    }

    /// The router and the routed experts, each of which is `width` wide inside.
    pub fn moe(&self, source: &Source, block: &Weights, set: ExpertSetId, width: usize) -> Result<Moe> {
        let hidden = self.hidden;
        let count = source.size("expert_count")?;
        let experts_used = source.within("expert_used_count", 1..=count)?;
        let whole = |name, columns, rows| -> Result<Experts> {
            let stack = block.matrix(name, [columns, rows, count])?;
            Ok(Experts { stack, rows, stride_rows: rows, affine: block.affine(name, rows, count)? })
        };
        let (gate, up) = if block.has("ffn_gate_up_exps") {
            let both = block.matrix("ffn_gate_up_exps", [hidden, 2 * width, count])?;
            let affine = Affine { scales: block.scales("ffn_gate_up_exps", count)?, biases: None };
            let half = |stack: Matrix| Experts {
                stack,
                rows: width,
                stride_rows: 2 * width,
                affine: affine.clone(),
            };
            (half(both.slice_rows(0..both.rows - width)), half(both.slice_rows(width..both.rows)))
        } else {
            let half =
                |name| whole(name, hidden, width).map_err(|error| block.or_merged(error, "ffn_gate_up_exps"));
            (half("ffn_gate_exps")?, half("ffn_up_exps")?)
        };
        Ok(Moe {
            set,
            router: block.linear("ffn_gate_inp", [hidden, count])?,
            routing: Routing::Softmax,
            experts_used,
            gate,
            up,
            down: whole("ffn_down_exps", width, hidden)?,
            glu: Glu::Silu,
            shared: None,
        })
    }
}

/// The size of keys and values, from the keys that end in `suffix`.
fn head_size(source: &Source, suffix: &str, default: usize) -> Result<usize> {
    let size = source.size_or(&format!("attention.key_length{suffix}"), default)?;
    let key = format!("attention.value_length{suffix}");
    source.require(source.size_or(&key, size)? == size, &key, format!("the key length, {size}"))?;
    Ok(size)
}

/// The KV heads of each layer, if the file lists them, as Ollama's do. A layer without attention has 0.
pub fn listed_kv_heads(source: &Source) -> Option<Vec<usize>> {
    source.get(KV_HEADS).ok()
}

fn kv_heads(source: &Source, heads: usize) -> Result<usize> {
    let Some(mut counts) = listed_kv_heads(source) else { return source.size_or(KV_HEADS, heads) };
    counts.retain(|&count| count > 0);
    counts.dedup();
    source.require(counts.len() == 1, KV_HEADS, "the same in all layers that have attention")?;
    Ok(counts[0])
}

//! Qwen3.8-Flash-Next: DeltaNet and sparse attention on hyper-connections, with an n-gram table.

use varve_device::{
    Attention, Block, Body, DraftHead, ExpertSetId, Gate, HyperConnection, Indexer, Layer, Ngram, NgramTable,
    PAGE_TOKENS, PostStep, PreNorm, Program, StateId,
};
use varve_quant::Format;

use crate::Result;
use crate::layers::{Query, Shape};
use crate::qwen::{self, MAX_CONV_TAPS};
use crate::rope::Convention;
use crate::source::{Source, Weights};

/// The indexer's block in every published model.
const DEFAULT_BLOCK_TOKENS: usize = 4;
const MAX_NGRAM: usize = 16;
const TABLE: &str = "per_layer_token_embd";
const TABLE_SCALE: &str = "per_layer_token_embd.scale";

pub fn program(source: &Source) -> Result<Program> {
    let layer_count = qwen::trunk_layers(source)?;
    let builder = Builder::new(source, Shape::read(source, Convention::HALVES)?)?;
    let ngram_layers: Vec<usize> = source.optional("ple.layers")?.unwrap_or_default();
    let in_range = ngram_layers.iter().all(|&layer| layer < layer_count);
    source.require(in_range, "ple.layers", format!("layers below {layer_count}"))?;
    let ngram_table = (!ngram_layers.is_empty()).then(|| ngram_table(source)).transpose()?;
    let mut layers = Vec::new();
    for (index, kind) in layer_kinds(source, layer_count)?.into_iter().enumerate() {
        let table = ngram_table.as_ref().filter(|_| ngram_layers.contains(&index));
        layers.push(builder.layer(&source.weights(format!("blk.{index}.")), index, kind, table)?);
    }
    let top = source.weights("");
    let shape = &builder.shape;
    Ok(Program {
        hidden: shape.hidden,
        streams: builder.streams,
        epsilon: shape.epsilon,
        context_length: shape.context_length,
        embedding: shape.embedding(&top, 1.0)?,
        ngram_table,
        layers,
        head: shape.head(&top, builder.head_norm(&top, "output_hc")?, 1.0)?,
        draft: qwen::own_draft_block(source, layer_count)
            .map(|block| builder.draft_head(&block, layer_count))
            .transpose()?,
        vision_encoder: None,
    })
}

/// The draft head of a file that is not the model's own. It takes the embedding and the output of `trunk`.
pub fn draft_head(source: &Source, trunk: &Program) -> Result<DraftHead> {
    let (block, shape) = qwen::separate_draft_block(source, trunk)?;
    let builder = Builder::new(source, shape)?;
    let rule = format!("{}, as in the model", trunk.streams);
    source.require(builder.streams == trunk.streams, "hyper_connection.count", rule)?;
    builder.draft_head(&block, trunk.layers.len())
}

#[derive(Clone, Copy)]
enum LayerKind {
    DeltaNet,
    Attention { block_tokens: usize },
}

fn layer_kinds(source: &Source, layers: usize) -> Result<Vec<LayerKind>> {
    let per_layer = format!("an array with a value for each of the {layers} layers");
    let recurrent = qwen::recurrent_layers(source, layers)?;
    let key = "attention.compress_ratios";
    let ratios: Vec<usize> = source.optional(key)?.unwrap_or_else(|| vec![0; layers]);
    source.require(ratios.len() >= layers, key, per_layer)?;
    let divide_pages = ratios.iter().all(|&ratio| ratio == 0 || PAGE_TOKENS.is_multiple_of(ratio));
    source.require(divide_pages, key, format!("divisors of {PAGE_TOKENS}"))?;
    if (0..layers).any(|layer| !recurrent[layer] && ratios[layer] == 0) {
        tracing::warn!(
            "`{key}` is 0 for attention layers, a known converter bug; using {DEFAULT_BLOCK_TOKENS}"
        );
    }
    let kind = |layer: usize| match ratios[layer] {
        _ if recurrent[layer] => LayerKind::DeltaNet,
        0 => LayerKind::Attention { block_tokens: DEFAULT_BLOCK_TOKENS },
        block_tokens => LayerKind::Attention { block_tokens },
    };
    Ok((0..layers).map(kind).collect())
}

fn ngram_table(source: &Source) -> Result<NgramTable> {
    let top = source.weights("");
    let table = top.matrix(TABLE, [source.size("embedding_length_per_layer_input")?, top.rows(TABLE)?])?;
    let is_scaled = table.format == Format::F8E4m3 || top.has(TABLE_SCALE);
    let scale = if is_scaled { top.vector(TABLE_SCALE, [1])?[0] } else { 1.0 };

    let ngram_size = source.within("ple.ngram_size", 2..=MAX_NGRAM)?;
    let heads_per_ngram = source.size("ple.heads_per_ngram")?;
    let list = |key, len: usize| -> Result<Vec<u64>> {
        let values: Vec<u64> = source.get(key)?;
        source.require(values.len() == len, key, format!("an array of {len}"))?;
        Ok(values)
    };
    let heads = (ngram_size - 1) * heads_per_ngram;
    let head_offsets = list("ple.head_offsets", heads)?;
    let head_sizes = list("ple.head_vocab_sizes", heads)?;
    let rows = table.rows as u64;
    let fit = head_offsets
        .iter()
        .zip(&head_sizes)
        .all(|(&first, &size)| size > 0 && first.saturating_add(size) <= rows);
    let rule = format!("above 0 and, from `ple.head_offsets` on, within the {rows} rows of `{TABLE}`");
    source.require(fit, "ple.head_vocab_sizes", rule)?;

    let boundary_token = source.get("ple.eos_token_id")?;
    let multipliers = list("ple.layer_multipliers", ngram_size)?;
    Ok(NgramTable { table, scale, multipliers, heads_per_ngram, head_offsets, head_sizes, boundary_token })
}

struct Builder<'s, 'a> {
    source: &'s Source<'a>,
    shape: Shape,
    streams: usize,
    low_rank: usize,
}

impl<'s, 'a> Builder<'s, 'a> {
    fn new(source: &'s Source<'a>, shape: Shape) -> Result<Self> {
        Ok(Builder {
            source,
            shape,
            streams: source.size("hyper_connection.count")?,
            low_rank: source.size("hyper_connection.low_rank")?,
        })
    }

    /// The draft head's layer has the number `index`, after the model's.
    fn draft_head(&self, block: &Weights, index: usize) -> Result<DraftHead> {
        let hidden = self.shape.hidden;
        let ratios: Vec<usize> = self.source.optional("attention.compress_ratios")?.unwrap_or_default();
        // Some files give 0 for this block.
        let stated = ratios.into_iter().rfind(|&ratio| PAGE_TOKENS.is_multiple_of(ratio));
        let kind = LayerKind::Attention { block_tokens: stated.unwrap_or(DEFAULT_BLOCK_TOKENS) };
        Ok(DraftHead {
            embedding_norm: block.vector("nextn.enorm", [hidden])?,
            residual_norm: block.vector("nextn.hnorm", [self.residual_width()])?,
            merge: block.linear("nextn.eh_proj", [2 * hidden, hidden])?,
            layer: self.layer(block, index, kind, None)?,
            head_norm: self.head_norm(block, "nextn.hc_head")?,
            starts_normed: false,
        })
    }

    fn residual_width(&self) -> usize {
        self.streams * self.shape.hidden
    }

    fn layer(
        &self,
        block: &Weights,
        index: usize,
        kind: LayerKind,
        table: Option<&NgramTable>,
    ) -> Result<Layer> {
        let ngram = table.map(|table| self.ngram(block, table)).transpose()?;
        let mixer = match kind {
            LayerKind::DeltaNet => {
                Body::DeltaNet(qwen::delta_net(self.source, self.shape.hidden, block, Gate::Sigmoid)?.into())
            }
            LayerKind::Attention { block_tokens } => {
                let dense = qwen::attention(&self.shape, block, Query::Gated)?;
                Body::Attention(
                    Attention { indexer: Some(self.indexer(block, block_tokens)?), ..dense }.into(),
                )
            }
        };
        let moe = Body::Moe(qwen::moe(self.source, &self.shape, block, ExpertSetId(index))?.into());
        let blocks =
            vec![self.hyper_block(block, "hc_attn", mixer)?, self.hyper_block(block, "hc_ffn", moe)?];
        Ok(Layer { state: StateId(index), ngram, blocks })
    }

    /// Puts `body` between the two halves of the hyper-connection called `name`.
    fn hyper_block(&self, block: &Weights, name: &str, body: Body) -> Result<Block> {
        let width = self.residual_width();
        let parts = [(&*format!("{name}_down"), self.low_rank), (&*format!("{name}_inject"), self.streams)];
        let [down, inject] =
            block.stacked_as(Weights::matrix, &format!("{name}_down_inject"), width, parts)?;
        let pre_norm = PreNorm::Hyper(HyperConnection {
            norm: block.vector(&format!("{name}_norm"), [width])?,
            down,
            up: block.matrix(&format!("{name}_up"), [self.low_rank, width])?,
        });
        Ok(Block { pre_norm, body, post_step: PostStep::Inject(inject) })
    }

    fn head_norm(&self, weights: &Weights, name: &str) -> Result<PreNorm> {
        let width = self.residual_width();
        Ok(PreNorm::Hyper(HyperConnection {
            norm: weights.vector(&format!("{name}_norm"), [width])?,
            down: weights.matrix(&format!("{name}_down"), [width, self.low_rank])?,
            up: weights.matrix(&format!("{name}_up"), [self.low_rank, width])?,
        }))
    }

    fn ngram(&self, block: &Weights, table: &NgramTable) -> Result<Ngram> {
        let width = self.residual_width();
        let conv_taps = self.source.within("ple.conv_kernel", 1..=MAX_CONV_TAPS)?;
        Ok(Ngram {
            key: block.linear("ple_key", [table.width(), width])?,
            value: block.linear("ple_value", [table.width(), self.shape.hidden])?,
            key_norm: block.vector("ple_norm_key", [width])?,
            query_norm: block.vector("ple_norm_query", [width])?,
            conv_norm: block.vector("ple_norm_conv", [width])?,
            conv: block.vector("ple_conv1d", [conv_taps, width])?,
            conv_taps,
            conv_dilation: table.multipliers.len(),
        })
    }

    fn indexer(&self, block: &Weights, block_tokens: usize) -> Result<Indexer> {
        let source = self.source;
        let hidden = self.shape.hidden;
        let heads = source.size("attention.indexer.head_count")?;
        let head_size = source.size("attention.indexer.key_length")?;
        let rotated = 2 * self.shape.rope.frequencies.len();
        let rule = format!("at least the rope's {rotated} dimensions");
        source.require(head_size >= rotated, "attention.indexer.key_length", rule)?;
        let budget_blocks = source.size("attention.indexer.top_k")? / block_tokens;
        source.require(budget_blocks > 0, "attention.indexer.top_k", format!("at least {block_tokens}"))?;
        Ok(Indexer {
            heads,
            head_size,
            block_tokens,
            budget_blocks,
            query: block.linear("indexer.q_proj", [hidden, heads * head_size])?,
            key: block.linear("indexer.k_proj", [hidden, head_size])?,
            query_norm: block.vector("indexer.q_norm", [head_size])?,
            key_norm: block.vector("indexer.k_norm", [head_size])?,
        })
    }
}

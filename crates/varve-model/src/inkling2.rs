//! Inkling 2, and its variant `inkling2_loop`, in which the middle layers run several times.
//!
//! Blocks read the residual by attention over depth, attention has relative positions, and the router has a sigmoid.
//! Each pass through a repeated layer is a layer of the program. It has its own state, and shares the weights.

use std::ops::Range;

use varve_device::{
    Attention, Block, Body, ConvolvedAdd, DepthInput, Embedding, ExpertSetId, Glu, Head, Layer, Message, Moe,
    PostStep, PreNorm, Program, RelativePositions, Routing, ShortConvolution, StateId, StreamMix, Vector,
};

use crate::Result;
use crate::layers::{Query, Shape};
use crate::source::{Source, Weights};

/// Each group of layers takes a stream of the residual.
const MAX_GROUPS: usize = 64;
const MAX_PASSES: usize = 16;
const MAX_TAPS: usize = 64;
/// The inputs of a layer that get a message: those of attention, and that of the experts.
const MESSAGES: [&str; 4] = ["q", "k", "v", "ffn"];

/// The layers that run more than once.
struct Repeat {
    layers: Range<usize>,
    passes: usize,
}

/// The streams that a block reads.
#[derive(Clone, Debug, PartialEq)]
struct Reads {
    own: Vec<usize>,
    /// Those of the last pass; empty in a first one.
    last_pass: Vec<usize>,
}

/// One pass through a layer of the file.
#[derive(Debug, PartialEq)]
struct Visit {
    layer: usize,
    attention: Reads,
    /// See [`ConvolvedAdd::save_to`]; it comes after the attention.
    save_to: Option<usize>,
    experts: Reads,
}

/// The order of the layers, and the streams that keep the sums of their groups.
///
/// Each pass starts from the streams as they were before the first. It gets those that the last pass made as messages.
fn visits(layers: usize, group: usize, repeat: &Repeat) -> Vec<Visit> {
    let Range { start, end } = repeat.layers;
    let again = (1..repeat.passes).flat_map(|_| start..end);
    let order = (0..end).map(|layer| (layer, false)).chain(again.map(|layer| (layer, true)));
    let mut earlier = Vec::new();
    let mut last_pass = Vec::new();
    let with_present = |streams: &[usize]| [streams, &[0]].concat();
    let visit = |(layer, is_repeat): (usize, bool)| {
        let restarts = is_repeat && layer == start;
        let attention = if restarts {
            // The input of the first pass has been saved, and stream 0 holds the last pass's output.
            last_pass = earlier.split_off(start / group + 1);
            Reads { own: earlier.clone(), last_pass: with_present(&last_pass) }
        } else {
            last_pass.retain(|_| is_repeat);
            Reads { own: with_present(&earlier), last_pass: last_pass.clone() }
        };
        let is_free = |stream: &usize| !earlier.contains(stream) && !last_pass.contains(stream);
        let save_to = if layer.is_multiple_of(group) { (1..).find(is_free) } else { None };
        if restarts { &mut last_pass } else { &mut earlier }.extend(save_to);
        Visit {
            layer,
            attention,
            save_to,
            experts: Reads { own: with_present(&earlier), last_pass: last_pass.clone() },
        }
    };
    order.chain((end..layers).map(|layer| (layer, false))).map(visit).collect()
}

pub fn program(source: &Source) -> Result<Program> {
    let count = source.block_count()?;
    let group = source.size("attn_res.block_size")?;
    let least = count.div_ceil(MAX_GROUPS);
    source.require(group >= least, "attn_res.block_size", format!("at least {least} for {count} layers"))?;
    let visits = visits(count, group, &repeat(source, count, group)?);
    let builder = Builder::new(source, count)?;
    // The visits of a layer name its experts after the first of them.
    let layer = |(index, visit): (usize, &Visit)| {
        let first = visits.iter().position(|other| other.layer == visit.layer).unwrap_or(index);
        builder.layer(visit, StateId(index), ExpertSetId(first))
    };
    let layers = visits.iter().enumerate().map(layer).collect::<Result<_>>()?;

    let shape = &builder.shapes[0];
    let hidden = shape.hidden;
    let top = source.weights("");
    // The two tables have rows past the last token.
    let rows = source.size("vocab_size")?;
    let tokens = 0..source.within("vocab_size_unpadded", 1..=rows)?;
    let last = visits.last().expect("a model has a layer");
    let mix =
        StreamMix { streams: last.experts.own.clone(), query: top.vector("output_res_query", [hidden])? };
    let input = DepthInput { mix: Some(mix), message: None, norm: top.vector("output_norm", [hidden])? };
    let soft_cap = source.factor_or("final_logit_softcapping", 0.0)?;
    Ok(Program {
        hidden,
        streams: 1 + visits.iter().filter_map(|visit| visit.save_to).max().unwrap_or(0),
        epsilon: shape.epsilon,
        context_length: shape.context_length,
        embedding: Embedding {
            table: top.matrix("token_embd", [hidden, rows])?.slice_rows(tokens.clone()),
            scale: 1.0,
            norm: Some(top.vector("token_embd_norm", [hidden])?),
        },
        ngram_table: None,
        layers,
        head: Head {
            norm: PreNorm::Depth(vec![input]),
            output: top.scaled("output", [hidden, rows])?.slice_rows(tokens),
            scale: 1.0,
            soft_cap: (soft_cap > 0.0).then_some(soft_cap),
        },
        draft: None,
        vision_encoder: None,
    })
}

fn repeat(source: &Source, layers: usize, group: usize) -> Result<Repeat> {
    if source.architecture() != "inkling2_loop" {
        return Ok(Repeat { layers: 0..0, passes: 1 });
    }
    let start = source.within("loop.start", 1..=layers)?;
    let end = source.within("loop.end", start + 1..=layers)?;
    for (key, layer) in [("loop.start", start), ("loop.end", end)] {
        source.require(layer.is_multiple_of(group), key, format!("a multiple of the block size, {group}"))?;
    }
    let passes = source.within("loop.count", 1..=MAX_PASSES)?;
    if passes == 1 {
        (start..end).for_each(|layer| source.skip(&format!("blk.{layer}.loop_")));
    }
    Ok(Repeat { layers: start..end, passes })
}

struct Builder<'s, 'a> {
    source: &'s Source<'a>,
    /// For each layer of the file, as is `is_sliding`.
    shapes: Vec<Shape>,
    is_sliding: Vec<bool>,
    taps: usize,
}

impl<'s, 'a> Builder<'s, 'a> {
    fn new(source: &'s Source<'a>, layers: usize) -> Result<Self> {
        let is_sliding = source.for_each_layer("attention.sliding_window_pattern", layers)?;
        Ok(Builder {
            source,
            shapes: Shape::without_rope(source, &is_sliding)?,
            is_sliding,
            taps: source.within("shortconv.l_cache", 2..=MAX_TAPS)?,
        })
    }

    fn layer(&self, visit: &Visit, state: StateId, set: ExpertSetId) -> Result<Layer> {
        let block = &self.source.weights(format!("blk.{}.", visit.layer));
        let hidden = self.shapes[visit.layer].hidden;
        let post_step = |name, save_to| -> Result<PostStep> {
            let convolution = self.convolution(block, name, hidden)?;
            Ok(PostStep::Convolve(ConvolvedAdd { convolution, save_to }))
        };
        let attention = Block {
            pre_norm: PreNorm::Depth(self.attention_inputs(block, visit)?),
            body: Body::Attention(self.attention(block, visit.layer)?.into()),
            post_step: post_step("attn_post_conv", visit.save_to)?,
        };
        let input = DepthInput {
            mix: Some(StreamMix {
                streams: visit.experts.own.clone(),
                query: block.vector("ffn_res_query", [hidden])?,
            }),
            message: self.message(block, &visit.experts, 3)?,
            norm: block.vector("ffn_norm", [hidden])?,
        };
        let experts = Block {
            pre_norm: PreNorm::Depth(vec![input]),
            body: Body::Moe(self.moe(block, visit.layer, set)?.into()),
            post_step: post_step("ffn_post_conv", None)?,
        };
        Ok(Layer { state, ngram: None, blocks: vec![attention, experts] })
    }

    /// Query, key and value have an input each, unless the layer has a sliding window and no messages.
    fn attention_inputs(&self, block: &Weights, visit: &Visit) -> Result<Vec<DepthInput>> {
        let hidden = self.shapes[visit.layer].hidden;
        let is_sliding = self.is_sliding[visit.layer];
        let queries = if is_sliding { 1 } else { 3 };
        let queries =
            (visit.layer > 0).then(|| block.vector("attn_res_query", [hidden, queries])).transpose()?;
        let input = |index: usize| {
            let mix = |queries: &Vector| StreamMix {
                streams: visit.attention.own.clone(),
                query: queries[index * hidden % queries.len()..][..hidden].into(),
            };
            let norm = if is_sliding {
                "attn_norm".to_owned()
            } else {
                format!("attn_{}_inp_norm", MESSAGES[index])
            };
            Ok(DepthInput {
                mix: queries.as_ref().map(mix),
                message: self.message(block, &visit.attention, index)?,
                norm: block.vector(&norm, [hidden])?,
            })
        };
        (0..if is_sliding && visit.attention.last_pass.is_empty() { 1 } else { 3 }).map(input).collect()
    }

    /// The message of input `index` in [`MESSAGES`].
    fn message(&self, block: &Weights, reads: &Reads, index: usize) -> Result<Option<Message>> {
        if reads.last_pass.is_empty() {
            return Ok(None);
        }
        let hidden = self.shapes[0].hidden;
        let rank = self.source.size("loop.gate_rank")?;
        let queries = block.vector("loop_msg_query", [hidden, MESSAGES.len()])?;
        let matrix = |part, shape| block.linear(&format!("loop_{}_ctrl_{part}", MESSAGES[index]), shape);
        Ok(Some(Message {
            mix: StreamMix {
                streams: reads.last_pass.clone(),
                query: queries[index * hidden..][..hidden].into(),
            },
            down: matrix("down", [2 * hidden, rank])?,
            gain: matrix("gain", [rank, hidden])?,
            forget: matrix("forget", [rank, hidden])?,
        }))
    }

    fn attention(&self, block: &Weights, layer: usize) -> Result<Attention> {
        let source = self.source;
        let hidden = self.shapes[layer].hidden;
        let is_sliding = self.is_sliding[layer];
        let plain = self.shapes[layer].attention(block, Query::Plain)?;
        let Attention { heads, kv_heads, head_size, .. } = plain;
        let window = source.size("attention.sliding_window")?;
        let extent = if is_sliding { window } else { source.size("attention.relative_extent")? };
        let state_size = source.size("attention.relative_length")?;
        let convolution = |name: &str| -> Result<ShortConvolution> {
            let dynamic = || block.linear(&format!("{name}_proj"), [hidden, kv_heads * self.taps]);
            let fixed = self.convolution(block, name, kv_heads * head_size)?;
            Ok(ShortConvolution { dynamic: (!is_sliding).then(dynamic).transpose()?, ..fixed })
        };
        let length_slope = source.factor_or("attention.log_scale_alpha", 0.0)?;
        let relative = RelativePositions {
            query_scale: block.vector("attn_q_clip", [head_size, heads])?,
            limit: source.positive("attention.qk_clip")?,
            key_convolution: convolution("attn_k_conv")?,
            value_convolution: convolution("attn_v_conv")?,
            states: block.linear("attn_rel", [hidden, heads * state_size])?,
            state_size,
            state_scale: block.vector("attn_rel_clip", [state_size, heads])?,
            state_limit: source.positive("attention.relative_clip")?,
            table: block.vector("attn_rel_bias", [state_size, extent])?,
            length_floor: source.size("attention.log_scale_floor")?,
            length_slope: if is_sliding { 0.0 } else { length_slope },
            sinks: block.linear("attn_sink_proj", [hidden, heads])?,
            gate: block.linear("attn_gate", [hidden, heads * head_size])?,
        };
        Ok(Attention { sliding_window: is_sliding.then_some(window), relative: Some(relative), ..plain })
    }

    fn convolution(&self, block: &Weights, name: &str, channels: usize) -> Result<ShortConvolution> {
        Ok(ShortConvolution {
            weights: block.vector(name, [self.taps, channels])?,
            taps: self.taps,
            dynamic: None,
        })
    }

    fn moe(&self, block: &Weights, layer: usize, set: ExpertSetId) -> Result<Moe> {
        let source = self.source;
        let plain = self.shapes[layer].moe(source, block, set, source.size("expert_feed_forward_length")?)?;
        source.require(
            source.optional::<usize>("expert_gating_func")?.is_none_or(|function| function == 2),
            "expert_gating_func",
            "2, which is the sigmoid",
        )?;
        Ok(Moe {
            routing: Routing::Sigmoid {
                biases: block.optional("exp_probs_b.bias", [plain.experts()])?,
                scale: source.factor_or("expert_weights_scale", 1.0)?,
            },
            glu: Glu::SoftCapped {
                gate: source.positive("activation.situ_beta")?,
                up: source.positive("activation.situ_linear_beta")?,
            },
            ..plain
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_published_model_needs_six_streams_for_its_48_layers() {
        let visits = visits(24, 6, &Repeat { layers: 6..18, passes: 3 });
        let saves: Vec<_> = visits.iter().filter_map(|visit| Some((visit.layer, visit.save_to?))).collect();
        assert_eq!(saves, [(0, 1), (6, 2), (12, 3), (6, 4), (12, 5), (6, 3), (12, 4), (18, 3)]);
        assert_eq!(visits.len(), 48);
        let restart = Visit {
            layer: 6,
            attention: Reads { own: vec![1, 2], last_pass: vec![5, 0] },
            save_to: Some(3),
            experts: Reads { own: vec![1, 2, 0], last_pass: vec![5, 3] },
        };
        assert_eq!(visits[30], restart);
        assert_eq!(visits[47].experts, Reads { own: vec![1, 2, 4, 3, 0], last_pass: Vec::new() });
    }
}

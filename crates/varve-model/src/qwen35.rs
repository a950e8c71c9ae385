//! Qwen3-Next, Qwen3.5 and Qwen3.6: DeltaNet and gated attention on one pre-norm stream. `qwen3next` and `qwen35moe`
//! have experts where `qwen35` has a dense feed-forward block.

use varve_device::{Body, DraftHead, ExpertSetId, Gate, Layer, PreNorm, Program};

use crate::layers::{Query, Shape};
use crate::rope::Convention;
use crate::source::{Source, Weights};
use crate::{Result, qwen};

pub fn program(source: &Source) -> Result<Program> {
    let count = qwen::trunk_layers(source)?;
    let shape = &Shape::read(source, Convention::HALVES)?;
    let is_recurrent = qwen::recurrent_layers(source, count)?;
    let mut program = shape.program(source, count, |index, block| {
        let mixer = match is_recurrent[index] {
            true => Body::DeltaNet(qwen::delta_net(source, shape.hidden, block, Gate::Silu)?.into()),
            false => attention(shape, block)?,
        };
        layer(source, shape, block, index, mixer)
    })?;
    program.draft = qwen::own_draft_block(source, count)
        .map(|block| draft_in(source, shape, &block, count, &program.head.norm))
        .transpose()?;
    Ok(program)
}

/// The draft head of a file that is not the model's own. It takes the embedding and the output of `trunk`.
pub fn draft_head(source: &Source, trunk: &Program) -> Result<DraftHead> {
    let (block, shape) = qwen::separate_draft_block(source, trunk)?;
    draft_in(source, &shape, &block, trunk.layers.len(), &trunk.head.norm)
}

/// The draft head's layer has the number `index`, after the model's.
fn draft_in(
    source: &Source,
    shape: &Shape,
    block: &Weights,
    index: usize,
    model_norm: &PreNorm,
) -> Result<DraftHead> {
    let hidden = shape.hidden;
    let own_norm = "nextn.shared_head_norm";
    Ok(DraftHead {
        embedding_norm: block.vector("nextn.enorm", [hidden])?,
        residual_norm: block.vector("nextn.hnorm", [hidden])?,
        merge: block.linear("nextn.eh_proj", [2 * hidden, hidden])?,
        layer: layer(source, shape, block, index, attention(shape, block)?)?,
        head_norm: if block.has(own_norm) { shape.rms_norm(block, own_norm)? } else { model_norm.clone() },
        starts_normed: true,
    })
}

fn attention(shape: &Shape, block: &Weights) -> Result<Body> {
    Ok(Body::Attention(qwen::attention(shape, block, Query::Gated)?.into()))
}

fn layer(source: &Source, shape: &Shape, block: &Weights, index: usize, mixer: Body) -> Result<Layer> {
    let feed_forward = if source.architecture() == "qwen35" {
        Body::FeedForward(shape.feed_forward(source, block)?.into())
    } else {
        Body::Moe(qwen::moe(source, shape, block, ExpertSetId(index))?.into())
    };
    shape.layer(block, index, [("attn_norm", mixer), ("post_attention_norm", feed_forward)])
}

//! Qwen3.5 and Qwen3.6: DeltaNet and gated attention on one pre-norm stream. `qwen35moe` has experts where `qwen35`
//! has a dense feed-forward block.

use varve_device::{
    Block, Body, DraftHead, ExpertSetId, FeedForward, Gate, Layer, PostStep, PreNorm, Program, StateId,
};

use crate::layers::Shape;
use crate::rope::Pairing;
use crate::source::{Source, Weights};
use crate::{Result, qwen};

pub fn program(source: &Source) -> Result<Program> {
    let count = qwen::trunk_layers(source)?;
    let shape = &Shape::read(source, Pairing::Halves)?;
    let top = source.weights("");
    let layers =
        qwen::recurrent_layers(source, count)?.into_iter().enumerate().map(|(index, is_recurrent)| {
            let block = &source.weights(format!("blk.{index}."));
            let mixer = match is_recurrent {
                true => Body::DeltaNet(qwen::delta_net(source, shape.hidden, block, Gate::Silu)?.into()),
                false => Body::Attention(qwen::attention(shape, block)?.into()),
            };
            layer(source, shape, block, index, mixer)
        });
    let head = shape.head(&top, shape.rms_norm(&top, "output_norm")?, 1.0)?;
    let draft =
        qwen::own_draft_block(source, count).map(|block| draft_in(source, shape, &block, count, &head.norm));
    Ok(Program {
        hidden: shape.hidden,
        streams: 1,
        epsilon: shape.epsilon,
        context_length: shape.context_length,
        embedding: shape.embedding(&top, 1.0)?,
        ngram_table: None,
        layers: layers.collect::<Result<_>>()?,
        draft: draft.transpose()?,
        head,
        vision_encoder: None,
    })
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
        merge: block.matrix("nextn.eh_proj", [2 * hidden, hidden])?,
        layer: layer(source, shape, block, index, Body::Attention(qwen::attention(shape, block)?.into()))?,
        head_norm: if block.has(own_norm) { shape.rms_norm(block, own_norm)? } else { model_norm.clone() },
        starts_normed: true,
    })
}

fn layer(source: &Source, shape: &Shape, block: &Weights, index: usize, mixer: Body) -> Result<Layer> {
    let feed_forward = if source.architecture() == "qwen35moe" {
        Body::Moe(qwen::moe(source, shape, block, ExpertSetId(index))?.into())
    } else {
        let hidden = shape.hidden;
        let width = source.size("feed_forward_length")?;
        let gate = block.matrix("ffn_gate", [hidden, width])?;
        let up = block.matrix("ffn_up", [hidden, width])?;
        Body::FeedForward(FeedForward { gate, up, down: block.matrix("ffn_down", [width, hidden])? }.into())
    };
    let with_norm = |name, body| -> Result<Block> {
        Ok(Block { pre_norm: shape.rms_norm(block, name)?, body, post_step: PostStep::Add { scale: 1.0 } })
    };
    let blocks = vec![with_norm("attn_norm", mixer)?, with_norm("post_attention_norm", feed_forward)?];
    Ok(Layer { state: StateId(index), ngram: None, blocks })
}

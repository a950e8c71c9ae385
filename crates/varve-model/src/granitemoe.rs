//! Granite MoE: pre-norm attention and routed experts, with scaled embeddings, residuals and logits.

use varve_device::{Block, Body, ExpertSetId, Layer, PostStep, Program, StateId};

use crate::Result;
use crate::layers::{Query, Shape};
use crate::rope::Pairing;
use crate::source::Source;

pub fn program(source: &Source) -> Result<Program> {
    let layer_count = source.block_count()?;
    // The converter permutes the rows of q and k, which makes rope pairs neighbours.
    let shape = Shape::read(source, Pairing::Adjacent)?;
    let post_step = PostStep::Add { scale: source.factor_or("residual_scale", 1.0)? };
    let layer = |index| -> Result<Layer> {
        let weights = source.weights(format!("blk.{index}."));
        let attention = Block {
            pre_norm: shape.rms_norm(&weights, "attn_norm")?,
            body: Body::Attention(shape.attention(&weights, Query::Plain)?.into()),
            post_step: post_step.clone(),
        };
        let moe = Block {
            pre_norm: shape.rms_norm(&weights, "ffn_norm")?,
            body: Body::Moe(shape.moe(source, &weights, ExpertSetId(index), "feed_forward_length")?.into()),
            post_step: post_step.clone(),
        };
        Ok(Layer { state: StateId(index), ngram: None, blocks: vec![attention, moe] })
    };
    let top = source.weights("");
    Ok(Program {
        hidden: shape.hidden,
        streams: 1,
        epsilon: shape.epsilon,
        context_length: shape.context_length,
        embedding: shape.embedding(&top, source.factor_or("embedding_scale", 1.0)?)?,
        ngram_table: None,
        layers: (0..layer_count).map(layer).collect::<Result<_>>()?,
        draft: None,
        vision_encoder: None,
        head: shape.head(
            &top,
            shape.rms_norm(&top, "output_norm")?,
            1.0 / source.factor_or("logit_scale", 1.0)?,
        )?,
    })
}

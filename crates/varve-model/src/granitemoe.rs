//! Granite MoE: pre-norm attention and routed experts, with scaled embeddings, residuals and logits.

use varve_device::{Body, ExpertSetId, PostStep, Program};

use crate::Result;
use crate::layers::{Query, Shape};
use crate::rope::Convention;
use crate::source::Source;

pub fn program(source: &Source) -> Result<Program> {
    let layer_count = source.block_count()?;
    // The converter permutes the rows of q and k, which makes rope pairs neighbours.
    let shape = Shape::read(source, Convention::ADJACENT)?;
    let scale = source.factor_or("residual_scale", 1.0)?;
    let mut program = shape.program(source, layer_count, |index, block| {
        let attention = Body::Attention(shape.attention(block, Query::Plain)?.into());
        let width = source.size("feed_forward_length")?;
        let moe = Body::Moe(shape.moe(source, block, ExpertSetId(index), width)?.into());
        let mut layer = shape.layer(block, index, [("attn_norm", attention), ("ffn_norm", moe)])?;
        layer.blocks.iter_mut().for_each(|block| block.post_step = PostStep::Add { scale });
        Ok(layer)
    })?;
    program.embedding.scale = source.factor_or("embedding_scale", 1.0)?;
    program.head.scale = 1.0 / source.factor_or("logit_scale", 1.0)?;
    Ok(program)
}

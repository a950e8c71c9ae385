//! Qwen3: attention with norms on its queries and keys. `qwen3moe` has experts where `qwen3` has a dense feed-forward
//! block.

use varve_device::{Body, ExpertSetId, Program};

use crate::layers::{Query, Shape};
use crate::rope::Convention;
use crate::source::Source;
use crate::{Result, qwen};

pub fn program(source: &Source) -> Result<Program> {
    let shape = Shape::read(source, Convention::HALVES)?;
    shape.program(source, source.block_count()?, |index, block| {
        let attention = Body::Attention(qwen::attention(&shape, block, Query::Plain)?.into());
        let feed_forward = if source.architecture() == "qwen3moe" {
            let width = source.size("expert_feed_forward_length")?;
            Body::Moe(shape.moe(source, block, ExpertSetId(index), width)?.into())
        } else {
            Body::FeedForward(shape.feed_forward(source, block)?.into())
        };
        shape.layer(block, index, [("attn_norm", attention), ("ffn_norm", feed_forward)])
    })
}

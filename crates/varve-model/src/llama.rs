//! Llama, SmolLM and others of that shape: attention and a feed-forward block on one pre-norm stream.

use varve_device::{Body, Program};

use crate::Result;
use crate::layers::{Query, Shape};
use crate::rope::Convention;
use crate::source::Source;

pub fn program(source: &Source) -> Result<Program> {
    // The converter permutes the rows of q and k, which makes rope pairs neighbours.
    let shape = Shape::read(source, Convention::ADJACENT)?;
    shape.program(source, source.block_count()?, |index, block| {
        let attention = Body::Attention(shape.attention(block, Query::Plain)?.into());
        let feed_forward = Body::FeedForward(shape.feed_forward(source, block)?.into());
        shape.layer(block, index, [("attn_norm", attention), ("ffn_norm", feed_forward)])
    })
}

//! Granite MoE: pre-norm attention and routed experts, with scaled embeddings, residuals and logits.

use varve_device::{Layer, Mix, Op, Program};

use crate::Result;
use crate::layers::{Query, Shape};
use crate::rope::Pairing;
use crate::source::{Source, Weights};

pub fn program(source: &Source) -> Result<Program> {
    let layer_count = source.block_count()?;
    // The converter permutes the rows of q and k, which makes rope pairs neighbours.
    let shape = Shape::read(source, Pairing::Adjacent)?;
    let residual_scale = source.factor_or("residual_scale", 1.0)?;
    let norm = |weights: &Weights, name| -> Result<Mix> {
        Ok(Mix::Norm { weight: weights.vector(name, [shape.hidden])?, residual_scale })
    };
    let layer = |index| -> Result<Layer> {
        let block = source.weights(format!("blk.{index}."));
        let ops = vec![
            Op::Mix(norm(&block, "attn_norm")?.into()),
            Op::Attention(shape.attention(&block, Query::Plain)?.into()),
            Op::Mix(norm(&block, "ffn_norm")?.into()),
            Op::Moe(shape.moe(source, &block, "feed_forward_length")?.into()),
        ];
        Ok(Layer { ops })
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
        head: shape.head(&top, norm(&top, "output_norm")?, 1.0 / source.factor_or("logit_scale", 1.0)?)?,
    })
}

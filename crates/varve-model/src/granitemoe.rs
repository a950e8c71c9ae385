//! Granite MoE: pre-norm attention and routed experts, with scaled embeddings, residuals and logits.

use varve_device::{Attention, Layer, Mix, Op, Program};

use crate::layers::{Query, Shape};
use crate::rope::Pairing;
use crate::source::{Source, Weights};
use crate::{Error, Result};

/// Variants of the architecture have these; running without them would give wrong text.
const UNSUPPORTED_TENSORS: [&str; 3] = ["ffn_down_shexp", "attn_q.bias", "attn_output.bias"];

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
        if let Some(name) = UNSUPPORTED_TENSORS.iter().find(|name| block.has(name)) {
            return Err(Error::Unsupported(format!(
                "Granite variants with `{name}` tensors are not supported"
            )));
        }
        let attention = shape.attention(&block, Query::Plain)?;
        let score_scale = source.factor_or("attention.scale", attention.score_scale)?;
        let ops = vec![
            Op::Mix(norm(&block, "attn_norm")?.into()),
            Op::Attention(Attention { score_scale, ..attention }.into()),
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
        tower: None,
        head: shape.head(&top, norm(&top, "output_norm")?, 1.0 / source.factor_or("logit_scale", 1.0)?)?,
    })
}

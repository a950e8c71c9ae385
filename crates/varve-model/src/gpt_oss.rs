//! gpt-oss: attention with sinks, which has a sliding window in every other layer, and experts with a clamped GLU.
//! Every projection and expert has a bias.

use varve_device::{Attention, Body, ExpertSetId, Glu, Moe, Program};

use crate::Result;
use crate::layers::{Query, Shape};
use crate::rope::Convention;
use crate::source::Source;

/// `swiglu_limit` in the published checkpoints. A GGUF does not state it.
const GLU_LIMIT: f32 = 7.0;

pub fn program(source: &Source) -> Result<Program> {
    let count = source.block_count()?;
    // Ollama's files do not name the type of scaling, and no early file says how YaRN rounds.
    let rope = Convention { scaling: "yarn", truncates: false, ..Convention::HALVES };
    let shape = Shape::read(source, rope)?;
    let window = source.size("attention.sliding_window")?;
    let is_sliding = sliding_layers(source, count)?;
    shape.program(source, count, |index, block| {
        let plain = shape.attention(block, Query::Plain)?;
        let attention = Attention {
            sliding_window: is_sliding[index].then_some(window),
            sinks: Some(block.vector("attn_sinks", [plain.heads])?),
            ..plain
        };
        let width = source.size_or("expert_feed_forward_length", block.rows("ffn_up_exps")?)?;
        let moe = Moe {
            glu: Glu::Clamped { limit: GLU_LIMIT },
            ..shape.moe(source, block, ExpertSetId(index), width)?
        };
        let bodies = [
            ("attn_norm", Body::Attention(attention.into())),
            ("post_attention_norm", Body::Moe(moe.into())),
        ];
        shape.layer(block, index, bodies)
    })
}

/// For each layer, whether it has a sliding window. The file gives a flag for each, or the distance between those that
/// have none.
fn sliding_layers(source: &Source, layers: usize) -> Result<Vec<bool>> {
    let key = "attention.sliding_window_pattern";
    if source.get::<Vec<bool>>(key).is_ok() {
        return source.for_each_layer(key, layers);
    }
    let interval = source.size_or(key, 2)?;
    Ok((1..=layers).map(|number| !number.is_multiple_of(interval)).collect())
}

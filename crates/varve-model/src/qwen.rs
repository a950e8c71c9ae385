//! What Qwen's hybrid models share: DeltaNet and gated attention in turn, a shared expert, and a draft block after
//! the last layer.

use varve_device::{Attention, DeltaNet, ExpertSetId, Gate, Layer, Matrix, Moe, Program, SharedExpert};

use crate::layers::{Query, Shape, listed_kv_heads};
use crate::rope::Convention;
use crate::source::{Source, Weights};
use crate::{Error, Result};

pub const MAX_CONV_TAPS: usize = 64;

/// The number of blocks before those of the draft head.
pub fn trunk_layers(source: &Source) -> Result<usize> {
    let drafts: usize = source.optional("nextn_predict_layers")?.unwrap_or(0);
    if drafts > 0 && !source.has_any("blk.0.") {
        return Err(Error::Unsupported(
            "this file holds only a draft (MTP) head; give the main model, and this file with --mtp"
                .to_owned(),
        ));
    }
    let blocks = source.block_count()?;
    source.require(drafts < blocks, "nextn_predict_layers", format!("below the block count, {blocks}"))?;
    for block in blocks - drafts..blocks {
        skip_shared_copies(source, block);
    }
    Ok(blocks - drafts)
}

/// A draft block may hold copies of the model's embedding and output matrices. They are ignored, and the model's own
/// are used.
fn skip_shared_copies(source: &Source, block: usize) {
    for copy in ["embed_tokens", "shared_head_head"] {
        source.skip(&format!("blk.{block}.nextn.{copy}."));
    }
}

/// The block number of the draft head in a separate MTP file.
pub fn separate_draft_block_number(source: &Source) -> Result<usize> {
    let blocks = source.size("block_count")?;
    Ok(blocks - source.within("nextn_predict_layers", 1..=blocks)?)
}

/// The draft head's tensors in a model's own file. Some converters count the block and leave them out.
pub fn own_draft_block<'s, 'a>(source: &'s Source<'a>, trunk_layers: usize) -> Option<Weights<'s, 'a>> {
    Some(source.weights(format!("blk.{trunk_layers}."))).filter(|block| block.has("nextn.eh_proj"))
}

/// The draft head's tensors and sizes in a separate MTP file. The sizes must match those of the model `trunk`.
pub fn separate_draft_block<'s, 'a>(
    source: &'s Source<'a>,
    trunk: &Program,
) -> Result<(Weights<'s, 'a>, Shape)> {
    let block = separate_draft_block_number(source)?;
    skip_shared_copies(source, block);
    let mut shape = Shape::read(source, Convention::HALVES)?;
    let as_the_model = |value| format!("{value}, as in the model");
    source.require(shape.hidden == trunk.hidden, "embedding_length", as_the_model(trunk.hidden))?;
    if let Some(attention) = trunk.layers.iter().find_map(Layer::attention) {
        let size = attention.head_size;
        source.require(shape.head_size == size, "attention.key_length", as_the_model(size))?;
        // Only the model's file knows how its context was scaled.
        shape.rope = attention.rope.clone();
    }
    Ok((source.weights(format!("blk.{block}.")), shape))
}

/// For each layer, whether it has DeltaNet rather than attention.
pub fn recurrent_layers(source: &Source, layers: usize) -> Result<Vec<bool>> {
    let key = "attention.recurrent_layers";
    let Some(flags) = source.optional::<Vec<bool>>(key)? else {
        if let Some(counts) = listed_kv_heads(source).filter(|counts| counts.len() >= layers) {
            return Ok(counts[..layers].iter().map(|&count| count == 0).collect());
        }
        let interval = source.size("full_attention_interval")?;
        return Ok((1..=layers).map(|number| !number.is_multiple_of(interval)).collect());
    };
    source.require(
        flags.len() >= layers,
        key,
        format!("an array with a value for each of the {layers} layers"),
    )?;
    Ok(flags[..layers].to_vec())
}

pub fn delta_net(source: &Source, hidden: usize, block: &Weights, gate_activation: Gate) -> Result<DeltaNet> {
    let key_heads = source.size("ssm.group_count")?;
    let value_heads = source.size("ssm.time_step_rank")?;
    let rule = format!("a divisor of the {value_heads} value heads");
    source.require(value_heads.is_multiple_of(key_heads), "ssm.group_count", rule)?;
    let head_size = source.size("ssm.state_size")?;
    let value_width = value_heads * head_size;
    let is_square = source.size_or("ssm.inner_size", value_width)? == value_width;
    source.require(is_square, "ssm.inner_size", format!("value heads times state size, {value_width}"))?;
    let qkv_width = 2 * key_heads * head_size + value_width;
    let conv_taps = source.within("ssm.conv_kernel", 1..=MAX_CONV_TAPS)?;
    // Qwen3-Next keeps the checkpoint's order, in which all that belongs to one key head lies together. For the later
    // models the converter reorders the value heads.
    let is_reordered =
        source.optional("ssm.v_head_reordered")?.unwrap_or(source.architecture() != "qwen3next");
    let group = value_heads / key_heads;
    let [qkv, gate] = if block.has("ssm_in") {
        let rows = [head_size, head_size, group * head_size, group * head_size];
        ungroup(source, &block.scaled("ssm_in", [hidden, qkv_width + value_width])?, &rows, 3)
    } else {
        block.stacked("attn_qkv_gate", hidden, [("attn_qkv", qkv_width), ("attn_gate", value_width)])?
    };
    let [beta, alpha] = if block.has("ssm_ba") {
        ungroup(source, &block.scaled("ssm_ba", [hidden, 2 * value_heads])?, &[group, group], 1)
    } else {
        block.stacked("ssm_beta_alpha", hidden, [("ssm_beta", value_heads), ("ssm_alpha", value_heads)])?
    };
    Ok(DeltaNet {
        key_heads,
        value_heads,
        adjacent_value_heads: !is_reordered,
        head_size,
        qkv,
        gate,
        gate_activation,
        alpha,
        alpha_bias: block.vector("ssm_dt.bias", [value_heads])?,
        decay: block.vector("ssm_a", [value_heads])?,
        beta,
        conv: block.vector("ssm_conv1d", [conv_taps, qkv_width])?,
        conv_taps,
        norm: block.vector("ssm_norm", [head_size])?,
        output: block.linear("ssm_out", [value_width, hidden])?,
    })
}

/// Sorts the rows of a matrix that holds, for each key head, parts with `part_rows` rows. The first matrix gets the
/// first `split` parts, each for all heads, and the second the others.
fn ungroup(source: &Source, matrix: &Matrix, part_rows: &[usize], split: usize) -> [Matrix; 2] {
    let head_rows: usize = part_rows.iter().sum();
    let rows_of = |part: usize| {
        let start: usize = part_rows[..part].iter().sum();
        (start..matrix.rows).step_by(head_rows).flat_map(move |first| first..first + part_rows[part])
    };
    [0..split, split..part_rows.len()]
        .map(|parts| source.gather_rows(matrix, parts.flat_map(rows_of).collect()))
}

/// Dense attention with norms on queries and keys.
pub fn attention(shape: &Shape, block: &Weights, query: Query) -> Result<Attention> {
    let plain = shape.attention(block, query)?;
    Ok(Attention {
        query_norm: Some(block.vector("attn_q_norm", [shape.head_size])?),
        key_norm: Some(block.vector("attn_k_norm", [shape.head_size])?),
        ..plain
    })
}

/// Routed experts and a shared one.
pub fn moe(source: &Source, shape: &Shape, block: &Weights, set: ExpertSetId) -> Result<Moe> {
    let hidden = shape.hidden;
    let width = source.size("expert_shared_feed_forward_length")?;
    let shared = SharedExpert {
        weight: block.linear("ffn_gate_inp_shexp", [hidden, 1])?,
        gate: block.linear("ffn_gate_shexp", [hidden, width])?,
        up: block.linear("ffn_up_shexp", [hidden, width])?,
        down: block.linear("ffn_down_shexp", [width, hidden])?,
    };
    Ok(Moe {
        shared: Some(shared),
        ..shape.moe(source, block, set, source.size("expert_feed_forward_length")?)?
    })
}

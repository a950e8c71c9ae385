//! The shapes and formats that the kernels can run.
//!
//! The patterns here name every field of every op, with no `..`. A new op or field therefore stops the build until
//! this back end lowers it, or refuses it here.

use varve_device::{
    Attention, Block, Body, ConvolvedAdd, DeltaNet, DepthInput, DeviceError, DraftHead, FeedForward, Head,
    HyperConnection, Indexer, Layer, Matrix, Message, Moe, Ngram, PostStep, PreNorm, Program,
    RelativePositions, Rope, Routing, SharedExpert, StageShape, VisionEncoder, VisionEncoderBlock,
};
use varve_quant::Format;

use super::call::Call;
use super::gemm::TILE;
use super::target::TargetLimits;
use crate::Result;

/// `need` completes "the GPU kernels need".
fn require(holds: bool, need: impl FnOnce() -> String) -> Result<()> {
    if holds {
        return Ok(());
    }
    Err(DeviceError::Unsupported(format!(
        "the GPU kernels need {}; --gpu none runs this model on the CPU",
        need()
    )))
}

fn require_multiple(what: &str, value: usize, unit: usize, max: usize) -> Result<()> {
    require(value.is_multiple_of(unit) && value <= max, || {
        format!("{what} to be a multiple of {unit} and at most {max}, but it is {value}")
    })
}

/// Tokens in an indexer block; 1 if the model has no indexer.
pub fn indexer_block_tokens(program: &Program) -> usize {
    let mut indexers = program.layers.iter().filter_map(|layer| layer.attention()?.indexer.as_ref());
    indexers.next().map_or(1, |indexer| indexer.block_tokens)
}

pub fn check_matrix(matrix: &Matrix) -> Result<()> {
    require(matrix.format != Format::F8E4m3, || format!("weights in another format than {}", matrix.format))?;
    require_multiple("a matrix's row length", matrix.columns, 8, 32768)
}

pub fn check_shared_memory(calls: &[Call], limits: TargetLimits) -> Result<()> {
    let Some(largest) = calls.iter().max_by_key(|call| call.shared_bytes) else { return Ok(()) };
    require(limits.has_shared(largest.shared_bytes), || {
        format!(
            "shapes with which {} fits {} KiB of shared memory",
            largest.kernel,
            limits.shared_bytes >> 10
        )
    })
}

/// Checks all but the dense matrices, which are checked once they have been placed.
pub fn check_stage(
    StageShape { program, spec, resident_cells: _ }: StageShape,
    limits: TargetLimits,
) -> Result<()> {
    require(limits.warp_lanes == 32, || "warps of 32 lanes".to_owned())?;
    require(limits.gemm_tile == TILE, || format!("matrix tiles of {TILE} rows"))?;
    let Program {
        hidden,
        streams,
        epsilon: _,
        context_length: _,
        embedding: _,
        ngram_table: _,
        layers: _,
        head,
        draft: _,
        vision_encoder: _,
    } = &**program;
    require_multiple("the hidden size", *hidden, 32, 16384)?;
    require_multiple("the number of residual streams", *streams, 1, 16)?;
    let Head { norm, output: _, scale: _, soft_cap: _ } = head;
    check_pre_norm(norm)?;
    if let Some(encoder) = program.vision_encoder_of(&spec.layers) {
        check_vision_encoder(encoder)?;
    }
    if let Some(draft) = program.draft_of(&spec.layers) {
        let DraftHead { embedding_norm: _, residual_norm: _, merge: _, layer, head_norm, starts_normed: _ } =
            draft;
        let starts_with_attention =
            matches!(layer.blocks.first(), Some(Block { body: Body::Attention(_), .. }));
        require(starts_with_attention && layer.ngram.is_none(), || {
            "a draft head that starts with attention".to_owned()
        })?;
        check_pre_norm(head_norm)?;
    }
    program.with_draft_layer(&spec.layers).try_for_each(|layer| check_layer(program, program.layer(layer)))
}

fn check_layer(program: &Program, layer: &Layer) -> Result<()> {
    layer.check_blocks()?;
    let Layer { state: _, ngram, blocks } = layer;
    if let Some(ngram) = ngram {
        let Ngram {
            key: _,
            value: _,
            key_norm: _,
            query_norm: _,
            conv_norm: _,
            conv: _,
            conv_taps: _,
            conv_dilation: _,
        } = ngram;
    }
    for Block { pre_norm, body, post_step } in blocks {
        let (PostStep::Add { scale: _ }
        | PostStep::Inject(_)
        | PostStep::Convolve(ConvolvedAdd { convolution: _, save_to: _ })) = post_step;
        check_pre_norm(pre_norm)?;
        match body {
            Body::DeltaNet(net) => check_delta_net(net)?,
            Body::Attention(attention) => check_attention(program, attention)?,
            Body::Moe(moe) => check_moe(moe)?,
            Body::FeedForward(mlp) => {
                let FeedForward { gate: _, up: _, down: _ } = **mlp;
            }
        }
    }
    Ok(())
}

fn check_pre_norm(norm: &PreNorm) -> Result<()> {
    match norm {
        PreNorm::Rms(_) => Ok(()),
        PreNorm::Depth(inputs) => {
            for DepthInput { mix: _, message, norm: _ } in inputs {
                let (None | Some(Message { mix: _, down: _, gain: _, forget: _ })) = message;
            }
            Ok(())
        }
        PreNorm::Hyper(HyperConnection { norm: _, down, up }) => {
            let is_plain = down.affine.is_identity() && up.affine.is_identity();
            require(is_plain, || "hyper-connections without scales or biases".to_owned())?;
            require_multiple("the hyper-connections' rank", down.rows, 8, 1024)
        }
    }
}

fn check_delta_net(net: &DeltaNet) -> Result<()> {
    let DeltaNet {
        key_heads: _,
        value_heads: _,
        adjacent_value_heads: _,
        head_size,
        qkv: _,
        gate: _,
        gate_activation: _,
        alpha: _,
        alpha_bias: _,
        decay: _,
        beta: _,
        conv: _,
        conv_taps: _,
        norm: _,
        output: _,
    } = *net;
    require_multiple("DeltaNet's head size", head_size, 32, 128)
}

fn check_attention(program: &Program, attention: &Attention) -> Result<()> {
    let Attention {
        heads: _,
        kv_heads: _,
        head_size,
        query: _,
        gated: _,
        key: _,
        value: _,
        query_norm: _,
        key_norm: _,
        rope,
        score_scale: _,
        sliding_window: _,
        sinks: _,
        relative,
        kv_format: _,
        indexer,
        output: _,
    } = attention;
    let Rope { frequencies: _, parts: _, magnitude: _, adjacent: _ } = rope;
    if let Some(relative) = relative {
        let RelativePositions {
            query_scale: _,
            limit: _,
            key_convolution: _,
            value_convolution: _,
            states: _,
            state_size,
            state_scale: _,
            state_limit: _,
            table: _,
            length_floor: _,
            length_slope: _,
            sinks: _,
            gate: _,
        } = *relative;
        require_multiple("the size of a relative position's state", state_size, 4, 256)?;
    }
    require_multiple("the attention's head size", *head_size, 32, 256)?;
    let Some(indexer) = indexer else { return Ok(()) };
    let Indexer {
        heads: _,
        head_size,
        block_tokens,
        budget_blocks,
        query: _,
        key: _,
        query_norm: _,
        key_norm: _,
    } = *indexer;
    require_multiple("the indexer's head size", head_size, 32, 256)?;
    require_multiple("the indexer's budget of blocks", budget_blocks, 1, 8192)?;
    require(block_tokens == indexer_block_tokens(program), || "one size of indexer block".to_owned())
}

fn check_moe(moe: &Moe) -> Result<()> {
    let Moe { set: _, router: _, routing, experts_used, gate, up, down, glu: _, shared } = moe;
    let (Routing::Softmax | Routing::Sigmoid { biases: _, scale: _ }) = routing;
    let (None | Some(SharedExpert { weight: _, gate: _, up: _, down: _ })) = shared;
    require_multiple("the number of experts", moe.experts(), 1, 1024)?;
    require_multiple("the number of experts in use", *experts_used, 1, 64)?;
    [gate, up, down].into_iter().try_for_each(|experts| check_matrix(&experts.stack))
}

fn check_vision_encoder(encoder: &VisionEncoder) -> Result<()> {
    let VisionEncoder {
        width,
        heads: _,
        epsilon: _,
        patch_side,
        pixel_scale: _,
        pixel_offset: _,
        patch: _,
        positions: _,
        position_side: _,
        frequencies: _,
        blocks,
        norm: _,
        merge_in: _,
        merge_out: _,
        tokens: _,
        placeholder: _,
        fingerprint: _,
    } = encoder;
    require_multiple("the vision encoder's width", *width, 8, 8192)?;
    require_multiple("the vision encoder's head size", encoder.head_size(), 4, 96)?;
    require_multiple("the side of a patch", *patch_side, 4, 64)?;
    for VisionEncoderBlock { attention_norm: _, qkv: _, output: _, mlp_norm: _, up, down: _ } in blocks {
        require_multiple("the width of the vision encoder's MLP", up.weights.rows, 8, 32768)?;
    }
    Ok(())
}

//! Checks that the CPU can run a stage.
//!
//! The patterns here name every field of every op, with no `..`. A new op or field therefore stops the build until
//! this back end computes it, or refuses it here.

use std::ops::Range;

use varve_device::{
    Attention, Block, Body, ConvolvedAdd, DeltaNet, DepthInput, DeviceError, DraftHead, FeedForward, Head,
    HyperConnection, Indexer, Layer, Message, Moe, Ngram, PostStep, PreNorm, Program, RelativePositions,
    Rope, Routing, SharedExpert, VisionEncoder, VisionEncoderBlock,
};

pub(crate) fn check_stage(program: &Program, layers: &Range<usize>) -> Result<(), DeviceError> {
    let count = program.layers.len();
    if program.layers.get(layers.clone()).is_none() {
        return Err(DeviceError::Unsupported(format!("layers {layers:?} of a model with {count}")));
    }
    let Program {
        hidden: _,
        streams: _,
        epsilon: _,
        context_length: _,
        embedding: _,
        ngram_table: _,
        layers: _,
        head,
        draft,
        vision_encoder,
    } = program;
    if let Some(encoder) = vision_encoder {
        know_vision_encoder(encoder);
    }
    let Head { norm, output: _, scale: _, soft_cap: _ } = head;
    know_pre_norm(norm);
    if let Some(DraftHead {
        embedding_norm: _,
        residual_norm: _,
        merge: _,
        layer: _,
        head_norm,
        starts_normed: _,
    }) = draft
    {
        know_pre_norm(head_norm);
    }
    for layer in program.with_draft_layer(layers).map(|layer| program.layer(layer)) {
        layer.check_blocks()?;
        know_layer(layer);
    }
    Ok(())
}

fn know_layer(Layer { state: _, ngram, blocks }: &Layer) {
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
        know_pre_norm(pre_norm);
        match body {
            Body::DeltaNet(net) => know_delta_net(net),
            Body::Attention(attention) => know_attention(attention),
            Body::Moe(moe) => know_moe(moe),
            Body::FeedForward(block) => {
                let FeedForward { gate: _, up: _, down: _ } = **block;
            }
        }
    }
}

fn know_pre_norm(norm: &PreNorm) {
    match norm {
        PreNorm::Rms(_) | PreNorm::Hyper(HyperConnection { norm: _, down: _, up: _ }) => {}
        PreNorm::Depth(inputs) => {
            for DepthInput { mix: _, message, norm: _ } in inputs {
                let (None | Some(Message { mix: _, down: _, gain: _, forget: _ })) = message;
            }
        }
    }
}

fn know_delta_net(net: &DeltaNet) {
    let DeltaNet {
        key_heads: _,
        value_heads: _,
        adjacent_value_heads: _,
        head_size: _,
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
    } = net;
}

fn know_attention(attention: &Attention) {
    let Attention {
        heads: _,
        kv_heads: _,
        head_size: _,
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
            state_size: _,
            state_scale: _,
            state_limit: _,
            table: _,
            length_floor: _,
            length_slope: _,
            sinks: _,
            gate: _,
        } = relative;
    }
    if let Some(indexer) = indexer {
        let Indexer {
            heads: _,
            head_size: _,
            block_tokens: _,
            budget_blocks: _,
            query: _,
            key: _,
            query_norm: _,
            key_norm: _,
        } = indexer;
    }
}

fn know_moe(moe: &Moe) {
    let Moe { set: _, router: _, routing, experts_used: _, gate: _, up: _, down: _, glu: _, shared } = moe;
    let (Routing::Softmax | Routing::Sigmoid { biases: _, scale: _ }) = routing;
    let (None | Some(SharedExpert { weight: _, gate: _, up: _, down: _ })) = shared;
}

fn know_vision_encoder(encoder: &VisionEncoder) {
    let VisionEncoder {
        width: _,
        heads: _,
        epsilon: _,
        patch_side: _,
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
    for block in blocks {
        let VisionEncoderBlock { attention_norm: _, qkv: _, output: _, mlp_norm: _, up: _, down: _ } = block;
    }
}

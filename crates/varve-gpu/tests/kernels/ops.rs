//! One body per op, run on every back end. A tolerance counts the roundings on the way through the op.

use std::sync::Arc;

use varve_device::{
    Adjustment, Block, Body, Candidates, Gate, Glu, LogitsRequest, LogitsResult, LogitsSelection, Ngram,
    Phase, Program,
};
use varve_model::testing::Blueprint;
use varve_quant::Format;

use crate::reference::widen;
use crate::rig::{Backend, F16, INT8, Rig, experts_in, in_floats, relative_error, weight_formats};

/// Past a tile of the tensor-core kernels and two KV pages.
const LONG: usize = 150;
const SHORT: usize = 21;
/// Enough for the large tiles of the experts' GEMM.
const WIDE: usize = 100;

/// A product rounds its weights and its activations.
const PRODUCT: f64 = 2.0 * F16;
/// The normed residual and two products.
const HYPER: f64 = F16 + 2.0 * PRODUCT;
/// Two products, and query, key, weights and value.
const ATTENTION: f64 = 2.0 * PRODUCT + 4.0 * F16;

macro_rules! on_every_backend {
    ($($body:ident),* $(,)?) => {
        mod cpu {
            $(#[test]
            fn $body() {
                super::$body(super::Backend::Cpu);
            })*
        }

        mod on_gpu {
            $(#[test]
            #[ignore = "needs a GPU or tools/cuda-sim/run"]
            fn $body() {
                super::$body(super::Backend::Gpu);
            })*
        }
    };
}

on_every_backend!(
    rms_norm_and_routed_experts,
    hyper_connection_and_shared_expert,
    scales_biases_and_a_clamped_glu,
    feed_forward,
    ngram,
    delta_net,
    dense_attention,
    sliding_windows_and_sinks,
    dense_attention_over_a_long_context,
    sparse_attention,
    dense_matrices_of_every_format,
    tall_and_wide_matrices_at_every_width,
    hyper_connections_at_every_width,
    experts_of_every_format,
    large_experts_at_every_width,
    head_and_candidates,
);

fn qwen4exp() -> Blueprint {
    Blueprint { layers: 2, ..in_floats(Blueprint::qwen4exp()) }
}

fn granitemoe() -> Blueprint {
    Blueprint { layers: 1, ..in_floats(Blueprint::granitemoe()) }
}

/// The model's first block of a kind.
fn isolate(blueprint: &Blueprint, is_wanted: fn(&Body) -> bool) -> (Arc<Program>, Block) {
    let program = blueprint.model().program;
    let mut blocks = program.layers.iter().flat_map(|layer| &layer.blocks);
    let block = blocks.find(|block| is_wanted(&block.body)).unwrap().clone();
    (program, block)
}

fn isolate_ngram(blueprint: &Blueprint) -> (Arc<Program>, Ngram) {
    let program = blueprint.model().program;
    let ngram = program.layers.iter().find_map(|layer| layer.ngram.clone()).unwrap();
    (program, ngram)
}

fn rig(blueprint: &Blueprint, is_wanted: fn(&Body) -> bool, tokens: usize) -> Rig {
    let (program, block) = isolate(blueprint, is_wanted);
    Rig::new(&program, None, Some(block), tokens)
}

fn is_moe(body: &Body) -> bool {
    matches!(body, Body::Moe(_))
}

fn is_attention(body: &Body) -> bool {
    matches!(body, Body::Attention(_))
}

fn rms_norm_and_routed_experts(backend: Backend) {
    // The experts are exact; the router is a product.
    rig(&granitemoe(), is_moe, LONG).check(backend, "routed experts", PRODUCT);
}

fn hyper_connection_and_shared_expert(backend: Backend) {
    for (streams, merged) in [(4, false), (5, true)] {
        let rig = rig(&Blueprint { streams, merged, ..qwen4exp() }, is_moe, LONG);
        rig.check(backend, &format!("{streams} streams"), HYPER + 3.0 * PRODUCT);
    }
}

fn scales_biases_and_a_clamped_glu(backend: Backend) {
    let (program, mut block) =
        isolate(&Blueprint { affine: true, layers: 1, ..in_floats(Blueprint::qwen35moe()) }, is_moe);
    let Body::Moe(moe) = &mut block.body else { unreachable!() };
    moe.glu = Glu::Clamped { limit: 1.0 };
    Rig::new(&program, None, Some(block), LONG).check(backend, "varied experts", 3.0 * PRODUCT);
}

fn feed_forward(backend: Backend) {
    let dense = Blueprint { layers: 1, ..in_floats(Blueprint::qwen35()) };
    rig(&dense, |body| matches!(body, Body::FeedForward(_)), LONG).check(
        backend,
        "feed-forward",
        2.0 * PRODUCT,
    );
}

fn ngram(backend: Backend) {
    let (program, ngram) = isolate_ngram(&qwen4exp());
    Rig::new(&program, Some(ngram), None, LONG).check(backend, "n-gram", 2.0 * PRODUCT);
}

fn delta_net(backend: Backend) {
    for (state_size, gate) in [(32, Gate::Silu), (128, Gate::Sigmoid)] {
        let (program, mut block) =
            isolate(&Blueprint { state_size, ..qwen4exp() }, |body| matches!(body, Body::DeltaNet(_)));
        let Body::DeltaNet(net) = &mut block.body else { unreachable!() };
        net.gate_activation = gate;
        Rig::new(&program, None, Some(block.clone()), LONG).check(
            backend,
            &format!("heads of {state_size}"),
            HYPER + 2.0 * PRODUCT,
        );
    }
}

fn dense_attention(backend: Backend) {
    let (program, mut block) = isolate(&granitemoe(), is_attention);
    Rig::new(&program, None, Some(block.clone()), LONG).check(backend, "the model's rope", ATTENTION);
    let Body::Attention(attention) = &mut block.body else { unreachable!() };
    (attention.rope.adjacent, attention.rope.magnitude) = (!attention.rope.adjacent, 1.2);
    Rig::new(&program, None, Some(block.clone()), LONG).check(
        backend,
        "the other pairing, magnified",
        ATTENTION,
    );

    let as_in_qwen = Blueprint { heads: 8, kv_heads: 1, head_size: 256, rope_dimensions: 64, ..granitemoe() };
    rig(&as_in_qwen, is_attention, LONG).check(backend, "heads of 256", ATTENTION);
}

/// One window holds nothing but the token itself, and the other is longer than a tile of keys.
fn sliding_windows_and_sinks(backend: Backend) {
    let (program, mut block) = isolate(&Blueprint { affine: true, ..granitemoe() }, is_attention);
    for window in [1, 40] {
        let Body::Attention(attention) = &mut block.body else { unreachable!() };
        attention.sliding_window = Some(window);
        attention.sinks = Some([-1.0, 0.5, 2.0, 4.0].into());
        Rig::new(&program, None, Some(block.clone()), LONG).check(
            backend,
            &format!("a window of {window}"),
            ATTENTION,
        );
    }
}

/// From 1,153 tokens on, a GPU shares each split of a decode row's tokens among several warps.
fn dense_attention_over_a_long_context(backend: Backend) {
    rig(&granitemoe(), is_attention, 1200).check_long(backend, "1,200 tokens", ATTENTION, 3);
}

fn sparse_attention(backend: Backend) {
    let wide = Blueprint {
        heads: 3,
        kv_heads: 1,
        head_size: 256,
        rope_dimensions: 64,
        indexer_size: 128,
        ..qwen4exp()
    };
    for blueprint in [qwen4exp(), wide] {
        let what = format!("heads of {}", blueprint.head_size);
        rig(&blueprint, is_attention, LONG).check(backend, &what, HYPER + ATTENTION);
    }
}

/// The n-gram op multiplies its input as given, which the rig chooses so that int8 holds it exactly.
fn dense_matrices_of_every_format(backend: Backend) {
    for dense_format in weight_formats() {
        let blueprint = Blueprint { dense_format, ngram_row: 128, streams: 2, hidden: 96, ..qwen4exp() };
        let (program, ngram) = isolate_ngram(&blueprint);
        assert_eq!(ngram.key.format, dense_format);
        Rig::new(&program, Some(ngram.clone()), None, WIDE).check_widths(backend, dense_format.name());
        Rig::new(&program, Some(ngram), None, SHORT).check(backend, dense_format.name(), 2.0 * PRODUCT);
    }
}

/// A GPU chooses its tiles by the rows of a matrix, and shares a long row among several warps.
fn tall_and_wide_matrices_at_every_width(backend: Backend) {
    for (dense_format, hidden, ngram_row) in [
        (Format::Q4K, 2560, 64),
        (Format::Iq4Nl, 6656, 8),
        (Format::Bf16, 2560, 64),
        (Format::Iq4Nl, 32, 712),
        (Format::Bf16, 32, 712),
    ] {
        let blueprint = Blueprint { dense_format, hidden, ngram_row, streams: 4, ..qwen4exp() };
        let (program, ngram) = isolate_ngram(&blueprint);
        let what = format!("{dense_format}, {} by {}", ngram.key.rows, ngram.key.columns);
        let mut wide = Rig::new(&program, Some(ngram.clone()), None, LONG);
        wide.window = 26;
        wide.check_widths(backend, &what);
        let mut short = Rig::new(&program, Some(ngram), None, 10);
        short.window = 26;
        short.check(backend, &what, 2.0 * PRODUCT);
    }
}

/// BF16 goes to the tensor cores in decode, and other formats do not. The larger stream takes a warp two steps, and
/// the smaller ones share a quantized block.
fn hyper_connections_at_every_width(backend: Backend) {
    for (mixing_format, hidden, low_rank) in [(Format::Bf16, 2592, 96), (Format::Q4K, 64, 256)] {
        let rounding = if mixing_format.is_float() { 0.0 } else { 2.0 * INT8 };
        let blueprint = Blueprint { mixing_format, hidden, low_rank, ..qwen4exp() };
        let mut rig = rig(&blueprint, is_moe, 26);
        rig.window = 26;
        rig.check_widths(backend, mixing_format.name());
        rig.check(backend, mixing_format.name(), rounding + HYPER + 3.0 * PRODUCT);
    }
}

fn experts_of_every_format(backend: Backend) {
    for format in weight_formats() {
        // One input that f32 rounds to the other level than f64 changes how all of down's inputs are rounded.
        let rounding = if format.is_float() { 0.0 } else { INT8 };
        rig(&experts_in(format), is_moe, WIDE).check_widths(backend, format.name());
        rig(&experts_in(format), is_moe, SHORT).check(backend, format.name(), rounding + PRODUCT);
    }
}

/// The widest step applies the GLU in a launch of its own, and then a thread takes a whole row of Q2_0. The others do
/// neither. The last tile of each matrix is short.
fn large_experts_at_every_width(backend: Backend) {
    for (down, hidden) in [(Format::Q2_0, 1056), (Format::Q8_0, 288)] {
        let blueprint = Blueprint {
            hidden,
            expert_width: 640,
            experts: 6,
            experts_used: 5,
            gate_up_formats: vec![Format::Q4_0],
            down_formats: vec![down],
            ..qwen4exp()
        };
        let mut rig = rig(&blueprint, is_moe, 26);
        rig.window = 26;
        rig.check_widths(backend, down.name());
    }
}

fn head_and_candidates(backend: Backend) {
    let adjustments = vec![
        Adjustment { token: 3, repeat_penalty: 1.5, bias: 9.0 },
        Adjustment { token: 4001, repeat_penalty: 1.0, bias: f32::NEG_INFINITY },
    ];
    let mask: Arc<[u32]> = (0..150u32).map(|word| word.wrapping_mul(0x9e37_79b9) | 8).collect();
    let picks = [(1, Vec::new(), None), (64, adjustments.clone(), None), (20, adjustments, Some(mask))];
    let quantized = Blueprint { dense_format: Format::Q8_0, ..granitemoe() };
    for (blueprint, tolerance) in [(qwen4exp(), HYPER + PRODUCT), (quantized, INT8)] {
        let program = Blueprint { vocabulary: 5003, ..blueprint }.model().program;
        let rig = Rig::new(&program, None, None, SHORT);
        let (expected, mut device) = (rig.reference().head(&program.head), rig.device(backend, 1..3));
        for phase in [Phase::Prefill, Phase::Decode] {
            let mut read = |selection: LogitsSelection| -> Vec<LogitsResult> {
                let steps = rig.steps(phase, |row| Some(LogitsRequest { row, selection: selection.clone() }));
                let logits_results: Vec<_> =
                    steps.iter().flat_map(|step| device.run(step).unwrap().logits_results).collect();
                assert_eq!(logits_results.len(), SHORT);
                logits_results
            };
            let whole = read(LogitsSelection::Logits);
            let picked = picks.clone().map(|(count, adjustments, allowed)| {
                read(LogitsSelection::Candidates { count, adjustments, allowed })
            });
            for (token, reading) in whole.iter().enumerate() {
                let LogitsResult::Logits(logits) = reading else { panic!("{reading:?} instead of logits") };
                let error = relative_error(&widen(logits), &expected[token]);
                assert!(error <= tolerance, "{phase:?} row {token}: off by {error:.2e}");
                for ((count, adjustments, allowed), picked) in picks.iter().zip(&picked) {
                    let LogitsResult::Candidates(got) = &picked[token] else { panic!("no candidates") };
                    let best = Candidates::pick(logits, *count, adjustments, allowed.as_deref());
                    assert_eq!(got.best, best.best, "{phase:?} row {token}");
                    assert!((got.log_total - best.log_total).abs() <= 16.0 * f32::EPSILON * best.log_total);
                }
            }
        }
    }
}

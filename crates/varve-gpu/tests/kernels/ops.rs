//! One body per op, run on every back end. A tolerance counts the roundings on the way through the op.

use std::sync::Arc;

use varve_device::{
    Adjustment, Candidates, Gate, LogitsRequest, LogitsResult, LogitsSelection, Op, Phase, Program,
};
use varve_model::testing::Blueprint;
use varve_quant::Format;

use crate::reference::widen;
use crate::rig::{Backend, F16, INT8, Rig, experts_in, in_floats, relative_error, weight_formats};

/// Past a tile of the tensor-core kernels and two KV pages.
const LONG: usize = 150;
const SHORT: usize = 21;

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
    norm_mix_and_routed_experts,
    hyper_mix_and_shared_expert,
    feed_forward,
    ngram,
    delta_net,
    dense_attention,
    sparse_attention,
    dense_matrices_of_every_format,
    experts_of_every_format,
    head_and_candidates,
);

fn qwen4exp() -> Blueprint {
    Blueprint { layers: 2, ..in_floats(Blueprint::qwen4exp()) }
}

fn granitemoe() -> Blueprint {
    Blueprint { layers: 1, ..in_floats(Blueprint::granitemoe()) }
}

/// The model's first op of a kind, after the mix that it reads if it is a block.
fn isolate(blueprint: &Blueprint, is_wanted: fn(&Op) -> bool) -> (Arc<Program>, Vec<Op>) {
    let program = blueprint.model().program;
    let ops: Vec<Op> = program.layers.iter().flat_map(|layer| layer.ops.clone()).collect();
    let at = ops.iter().position(is_wanted).unwrap();
    let first = if matches!(ops[at], Op::Ngram(_)) { at } else { at - 1 };
    (program, ops[first..=at].to_vec())
}

fn rig(blueprint: &Blueprint, is_wanted: fn(&Op) -> bool, tokens: usize) -> Rig {
    let (program, ops) = isolate(blueprint, is_wanted);
    Rig::new(&program, &ops, tokens)
}

fn is_moe(op: &Op) -> bool {
    matches!(op, Op::Moe(_))
}

fn is_attention(op: &Op) -> bool {
    matches!(op, Op::Attention(_))
}

fn is_ngram(op: &Op) -> bool {
    matches!(op, Op::Ngram(_))
}

fn norm_mix_and_routed_experts(backend: Backend) {
    // The experts are exact; the router is a product.
    rig(&granitemoe(), is_moe, LONG).check(backend, "routed experts", PRODUCT);
}

fn hyper_mix_and_shared_expert(backend: Backend) {
    for (streams, merged) in [(4, false), (5, true)] {
        let rig = rig(&Blueprint { streams, merged, ..qwen4exp() }, is_moe, LONG);
        rig.check(backend, &format!("{streams} streams"), HYPER + 3.0 * PRODUCT);
    }
}

fn feed_forward(backend: Backend) {
    let dense = Blueprint { layers: 1, ..in_floats(Blueprint::qwen35()) };
    rig(&dense, |op| matches!(op, Op::FeedForward(_)), LONG).check(backend, "feed-forward", 2.0 * PRODUCT);
}

fn ngram(backend: Backend) {
    rig(&qwen4exp(), is_ngram, LONG).check(backend, "n-gram", 2.0 * PRODUCT);
}

fn delta_net(backend: Backend) {
    for (state_size, gate) in [(32, Gate::Silu), (128, Gate::Sigmoid)] {
        let (program, mut ops) =
            isolate(&Blueprint { state_size, ..qwen4exp() }, |op| matches!(op, Op::DeltaNet(_)));
        let Op::DeltaNet(net) = &mut ops[1] else { unreachable!() };
        net.gate_activation = gate;
        Rig::new(&program, &ops, LONG).check(
            backend,
            &format!("heads of {state_size}"),
            HYPER + 2.0 * PRODUCT,
        );
    }
}

fn dense_attention(backend: Backend) {
    let (program, mut ops) = isolate(&granitemoe(), is_attention);
    Rig::new(&program, &ops, LONG).check(backend, "the model's rope", ATTENTION);
    let Op::Attention(attention) = &mut ops[1] else { unreachable!() };
    (attention.rope.adjacent, attention.rope.magnitude) = (!attention.rope.adjacent, 1.2);
    Rig::new(&program, &ops, LONG).check(backend, "the other pairing, magnified", ATTENTION);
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
        let (program, ops) = isolate(&blueprint, is_ngram);
        assert!(matches!(&ops[0], Op::Ngram(op) if op.key.format == dense_format));
        Rig::new(&program, &ops, SHORT).check(backend, dense_format.name(), 2.0 * PRODUCT);
    }
}

fn experts_of_every_format(backend: Backend) {
    for format in weight_formats() {
        // One input that f32 rounds to the other level than f64 changes how all of down's inputs are rounded.
        let rounding = if format.is_float() { 0.0 } else { INT8 };
        rig(&experts_in(format), is_moe, SHORT).check(backend, format.name(), rounding + PRODUCT);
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
        let rig = Rig::new(&program, &[], SHORT);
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

//! The oracle cases can fail: a model that lacks any one feature of its architecture does not pass its case.

use std::sync::Arc;

use varve_device::{
    Affine, Attention, Body, DepthInput, Glu, Moe, PostStep, PreNorm, Program, RelativePositions, Routing,
    ShortConvolution, Vector,
};
use varve_engine::{Event, Feed, Model, ScoreRequest};
use varve_gguf::Gguf;

use crate::harness::{Backend, Logits};
use crate::oracle::{Case, case, compare, read_tokens};

/// A change to every op of one kind.
enum Ablation {
    None,
    Attention(fn(&mut Attention)),
    Moe(fn(&mut Moe)),
    Body(fn(&mut Body)),
    Relative(fn(&mut RelativePositions)),
    Depth(fn(&mut DepthInput)),
    PostStep(fn(&mut ShortConvolution)),
    Program(fn(&mut Program)),
}

impl Ablation {
    fn apply(&self, program: &mut Program) {
        if let Ablation::Program(change) = self {
            change(program);
        }
        for block in program.layers.iter_mut().flat_map(|layer| &mut layer.blocks) {
            match (self, &mut block.body) {
                (Ablation::Attention(change), Body::Attention(op)) => change(op),
                (Ablation::Moe(change), Body::Moe(op)) => change(op),
                (Ablation::Body(change), body) => change(body),
                (Ablation::Relative(change), Body::Attention(op)) => op.relative.iter_mut().for_each(change),
                _ => {}
            }
            match (self, &mut block.pre_norm, &mut block.post_step) {
                (Ablation::Depth(change), PreNorm::Depth(inputs), _) => inputs.iter_mut().for_each(change),
                (Ablation::PostStep(change), _, PostStep::Convolve(op)) => change(&mut op.convolution),
                _ => {}
            }
        }
    }
}

fn passes(name: &str, ablation: &Ablation) -> bool {
    let folder = case(name);
    let Case { model, tolerance, outliers } = Case::read(&folder);
    let mut model = Model::load(&Gguf::open(model).unwrap()).unwrap();
    ablation.apply(Arc::make_mut(&mut model.program));
    let engine = Backend::CPU.engine(model, |options| options.plan.max_context = Some(128));
    let tokens = read_tokens(&folder.join("tokens.txt"));
    let request =
        ScoreRequest { tokens, images: Vec::new(), first_row: 0, feed: Feed::Prefill, with_drafts: false };
    let rows = engine.logits(request).unwrap().filter_map(|event| match event.unwrap() {
        Event::Logits(row) => Some(row),
        _ => None,
    });
    compare(&Logits::read(&folder.join("logits.npy")), &Logits { rows: rows.collect() }, tolerance, outliers)
        .is_ok()
}

fn check(name: &str, ablations: &[(&str, Ablation)]) {
    assert!(passes(name, &Ablation::None), "{name} as it is");
    let missed: Vec<_> =
        ablations.iter().filter(|(_, ablation)| passes(name, ablation)).map(|(what, _)| what).collect();
    assert!(missed.is_empty(), "{name} passes without {missed:?}");
}

/// The frequencies of a rope with this base, and no scaling.
fn unscale(op: &mut Attention, base: f32) {
    let pairs = op.rope.frequencies.len();
    op.rope.frequencies = (0..pairs).map(|pair| base.powf(-(pair as f32) / pairs as f32)).collect();
}

const PAIRING: (&str, Ablation) = ("its pairing", Ablation::Attention(|op| op.rope.adjacent ^= true));
const QUERY_NORM: (&str, Ablation) = ("the query's norm", Ablation::Attention(|op| op.query_norm = None));
const KEY_NORM: (&str, Ablation) = ("the key's norm", Ablation::Attention(|op| op.key_norm = None));
const LAST_EXPERT: (&str, Ablation) = ("the last expert", Ablation::Moe(|op| op.experts_used -= 1));

#[test]
fn llama() {
    check("llama", &[PAIRING, ("rope scaling", Ablation::Attention(|op| unscale(op, 1e4)))]);
}

#[test]
fn qwen3() {
    check("qwen3", &[PAIRING, QUERY_NORM, KEY_NORM]);
    check("qwen3moe", &[PAIRING, QUERY_NORM, KEY_NORM, LAST_EXPERT]);
    let order_of_heads = |body: &mut Body| {
        if let Body::DeltaNet(net) = body {
            net.adjacent_value_heads = false;
        }
    };
    let shared = ("the shared expert", Ablation::Moe(|op| op.shared = None));
    check(
        "qwen3next",
        &[QUERY_NORM, KEY_NORM, shared, ("its order of heads", Ablation::Body(order_of_heads))],
    );
}

#[test]
fn gpt_oss() {
    let ablations = [
        PAIRING,
        ("YaRN's frequencies", Ablation::Attention(|op| unscale(op, 1.5e5))),
        ("YaRN's magnitude", Ablation::Attention(|op| op.rope.magnitude = 1.0)),
        ("the window", Ablation::Attention(|op| op.sliding_window = None)),
        (
            "the window's last token",
            Ablation::Attention(|op| op.sliding_window = op.sliding_window.map(|n| n - 1)),
        ),
        ("the sinks", Ablation::Attention(|op| op.sinks = None)),
        ("the query's bias", Ablation::Attention(|op| op.query.affine = Affine::default())),
        ("the key's bias", Ablation::Attention(|op| op.key.affine = Affine::default())),
        ("the value's bias", Ablation::Attention(|op| op.value.affine = Affine::default())),
        ("the output's bias", Ablation::Attention(|op| op.output.affine = Affine::default())),
        ("the router's bias", Ablation::Moe(|op| op.router.affine = Affine::default())),
        ("the gate's bias", Ablation::Moe(|op| op.gate.affine = Affine::default())),
        ("up's bias", Ablation::Moe(|op| op.up.affine = Affine::default())),
        ("down's bias", Ablation::Moe(|op| op.down.affine = Affine::default())),
        ("its GLU", Ablation::Moe(|op| op.glu = Glu::Silu)),
        ("the clamp", Ablation::Moe(|op| op.glu = Glu::Clamped { limit: f32::MAX })),
    ];
    check("gpt-oss", &ablations);
}

fn fill(vector: &mut Vector, value: f32) {
    *vector = vec![value; vector.len()].into();
}

#[test]
fn inkling2_loop() {
    let shorter_table =
        |op: &mut RelativePositions| op.table = op.table[..op.table.len() - op.state_size].into();
    let ablations = [
        ("the embedding's norm", Ablation::Program(|program| program.embedding.norm = None)),
        ("the cap on the logits", Ablation::Program(|program| program.head.soft_cap = None)),
        (
            "attention over depth",
            Ablation::Depth(|op| op.mix.iter_mut().for_each(|mix| fill(&mut mix.query, 0.0))),
        ),
        ("the messages", Ablation::Depth(|op| op.message = None)),
        (
            "their queries",
            Ablation::Depth(|op| op.message.iter_mut().for_each(|op| fill(&mut op.mix.query, 0.0))),
        ),
        ("the results' convolutions", Ablation::PostStep(|op| fill(&mut op.weights, 0.0))),
        ("the window", Ablation::Attention(|op| op.sliding_window = None)),
        ("the query's scale", Ablation::Relative(|op| fill(&mut op.query_scale, 1.0))),
        ("the clip of queries and keys", Ablation::Relative(|op| op.limit = f32::MAX)),
        ("the states' scale", Ablation::Relative(|op| fill(&mut op.state_scale, 1.0))),
        ("the states' clip", Ablation::Relative(|op| op.state_limit = f32::MAX)),
        ("the last distance", Ablation::Relative(shorter_table)),
        ("the length's factor", Ablation::Relative(|op| op.length_slope = 0.0)),
        ("the keys' convolution", Ablation::Relative(|op| fill(&mut op.key_convolution.weights, 0.0))),
        ("the values' convolution", Ablation::Relative(|op| fill(&mut op.value_convolution.weights, 0.0))),
        ("the keys' dynamic taps", Ablation::Relative(|op| op.key_convolution.dynamic = None)),
        ("the values' dynamic taps", Ablation::Relative(|op| op.value_convolution.dynamic = None)),
        ("the sinks' scores", Ablation::Relative(|op| op.sinks.affine.scales = Some([0.0].into()))),
        ("the gate", Ablation::Relative(|op| op.gate.affine.scales = Some([0.0].into()))),
        ("the sigmoid", Ablation::Moe(|op| op.routing = Routing::Softmax)),
        (
            "the scores' biases",
            Ablation::Moe(|op| op.routing = Routing::Sigmoid { biases: None, scale: 2.0 }),
        ),
        ("the gate's cap", Ablation::Moe(|op| op.glu = Glu::SoftCapped { gate: 100.0, up: 2.0 })),
        ("up's cap", Ablation::Moe(|op| op.glu = Glu::SoftCapped { gate: 1.5, up: 100.0 })),
    ];
    check("inkling2-loop", &ablations);
}

#[test]
fn nvfp4() {
    let ablations = [
        ("the value's scale", Ablation::Attention(|op| op.value.affine = Affine::default())),
        ("the gate's scales", Ablation::Moe(|op| op.gate.affine = Affine::default())),
        ("up's own scales", Ablation::Moe(|op| op.up.affine = op.down.affine.clone())),
    ];
    check("nvfp4", &ablations);
}

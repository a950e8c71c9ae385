//! Every feature at once: random combinations of options against the plainest one.

use std::sync::Arc;

use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::strategy::ValueTree;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use varve_engine::{
    DenseQuant, Engine, GpuSelection, Image, KvFormat, Machine, Model, Options, RamBudget, Request, Script,
};
use varve_gguf::Gguf;
use varve_model::testing::Blueprint;

use crate::harness::{Backend, some_tokens};
use crate::images::{answers, image, seeing, showing};
use crate::oracle::case;

/// The options that change the rounding, so that the plain engine gets them too. Most values need kernels of their own,
/// which the simulator is slow to compile, so they are listed and not drawn.
#[derive(Clone, Copy, Debug, Default)]
struct Rounding {
    kv: KvFormat,
    dense_quant: DenseQuant,
    cpu_layers: usize,
    kernel_generation: Option<u32>,
}

impl Rounding {
    fn options(self) -> Options {
        let mut options = Options::default();
        options.plan.kv = self.kv;
        options.plan.cpu_layers = Some(self.cpu_layers);
        options.plan.max_context = Some(128);
        options.model.dense_quant = self.dense_quant;
        options.machine.kernel_generation = self.kernel_generation;
        options.machine.no_self_test = self.kernel_generation.is_some();
        options
    }
}

/// What happens to the engine besides the requests that are compared.
#[derive(Clone, Copy, Debug)]
struct Events {
    hangs_up: bool,
    /// Whether the engine is suspended and started again between two rounds, as in a swap of models.
    is_swapped: bool,
}

prop_compose! {
    /// Options and events that must not change a bit.
    fn a_placement(rounding: Rounding, layers: usize)(
        cuts in subsequence(Vec::from_iter(rounding.cpu_layers + 1..layers), 0..=2.min(layers - rounding.cpu_layers - 1)),
        (expert_cache, pcie_frac, prefetch) in (select(vec![0, 3, 7]), select(vec![0.0, 0.5, 1.0]), 0..3usize),
        ram_budget in select(vec![RamBudget::Auto, RamBudget::Uncached, RamBudget::Gib(0.0), RamBudget::Gib(1e-4)]),
        (kv_resident, prefill) in (select(vec![0, 32, 48]), 7..40usize),
        (batch, window, hangs_up) in (1..4usize, 1..5usize, any::<bool>()),
        (wait_on_host, may_pin, is_swapped) in any::<(bool, bool, bool)>(),
    ) -> (Options, Events) {
        let mut options = rounding.options();
        options.plan.gpus = GpuSelection::List(vec![0; cuts.len() + 1]);
        options.plan.layer_split = cuts;
        options.plan.expert_cache = Some(expert_cache);
        options.plan.pcie_frac = Some(pcie_frac);
        options.plan.prefetch = Some(prefetch);
        options.plan.ram_budget = ram_budget;
        options.plan.kv_resident = Some(kv_resident);
        // Streamed KV must be pinned.
        options.plan.pin_limit_mib = (!may_pin && kv_resident == 0).then_some(0);
        options.plan.prefill = Some(prefill);
        options.plan.batch = Some(batch);
        options.plan.window = Some(window);
        options.plan.kv_tokens = Some(192);
        options.machine.wait_on_host = wait_on_host;
        (options, Events { hangs_up, is_swapped })
    }
}

fn flash_next() -> Model {
    Blueprint { draft_head: true, ..seeing() }.model()
}

fn oracle(name: &str) -> Model {
    Model::load(&Gguf::open(case(name).join("model.gguf")).unwrap()).unwrap()
}

/// Draws a placement, compares its answers with the plain ones, and returns it.
fn compare(model: &Model, rounding: Rounding, runner: &mut TestRunner) -> (Options, Events) {
    let (mut placed, events) =
        a_placement(rounding, model.program.layers.len()).new_tree(runner).unwrap().current();
    if model.program.layers.iter().all(|layer| layer.attention().is_none_or(|op| op.indexer.is_none())) {
        placed.plan.kv_resident = None;
    }
    println!("{}: {placed:?} {events:?}", model.architecture);
    let mut plain = rounding.options();
    plain.plan.gpus = GpuSelection::List(vec![0]);
    plain.plan.window = Some(1);
    let [plain, combined] = [&plain, &placed].map(|chosen| {
        Backend::GPU.options(|options| {
            options.plan = chosen.plan.clone();
            options.plan.threads = Some(1);
            options.model = chosen.model.clone();
            options.machine.kernel_generation = chosen.machine.kernel_generation;
            options.machine.no_self_test = chosen.machine.no_self_test;
            options.machine.wait_on_host = chosen.machine.wait_on_host;
        })
    });
    let plain = Engine::start(model.clone(), &plain, &|_| {}).unwrap();
    let machine = Machine::open(&combined).unwrap();
    let start = || Engine::start_on(&machine, model.clone(), &combined, &|_| {}).unwrap();
    let mut engine = start();

    // To a model without a vision encoder, an image is a run of one token. One without a draft head is given drafts.
    let asking = |images: &[&Arc<Image>]| {
        let mut request = showing(images);
        if model.program.vision_encoder.is_none() {
            request.images.clear();
            request.prompt.iter_mut().for_each(|token| *token %= 257);
        }
        request
    };
    let answer = if model.program.draft.is_some() { Vec::new() } else { some_tokens(5, 2) };
    let script = Script { window: placed.plan.window.unwrap(), answer };
    let drafted = |images: &[&_]| Request { script: Some(script.clone()), ..asking(images) };
    let [a, b] = [image(2, 3, 0), image(3, 2, 1)];
    // The second round continues two conversations of the first.
    for (is_second, round) in [(false, [&[&a][..], &[&b, &a]]), (true, [&[&a, &b], &[&b, &a, &a]])] {
        if is_second && events.is_swapped {
            let suspended = machine.suspend(engine);
            engine = start();
            drop(suspended);
            assert!(machine.cache_status().conversations > 0);
        }
        let leaving = events.hangs_up.then(|| engine.generate(drafted(&[&b, &b])).unwrap().next());
        let got = answers(&engine, round.map(drafted));
        let expected = answers(&plain, round.map(|images| Request { cache: false, ..asking(images) }));
        assert!(leaving.flatten().is_none_or(|event| event.is_ok()));
        assert!(got.iter().map(|got| &got.0).eq(expected.iter().map(|expected| &expected.0)));
    }
    (placed, events)
}

/// Other tests compile most of the kernels that these models need with these roundings.
#[test]
#[ignore = "needs a GPU or tools/cuda-sim/run"]
fn no_combination_of_options_changes_a_bit() {
    let usual = Rounding::default();
    let cases = [
        (flash_next(), usual),
        (flash_next(), Rounding { kv: KvFormat::Int8, cpu_layers: 1, ..usual }),
        (flash_next(), Rounding { dense_quant: DenseQuant::Q8_0, ..usual }),
        (Blueprint::inkling2_loop().model(), usual),
        (oracle("gpt-oss"), usual),
        (oracle("qwen35"), Rounding { cpu_layers: 1, ..usual }),
        (
            Blueprint { layers: 2, ..Blueprint::granitemoe() }.model(),
            Rounding { kernel_generation: Some(75), ..usual },
        ),
        (
            Blueprint { layers: 2, ..Blueprint::granitemoe() }.model(),
            Rounding { kernel_generation: Some(61), ..usual },
        ),
    ];
    let mut runner = TestRunner::new(Config { rng_seed: RngSeed::Fixed(1), ..Config::default() });
    let (drawn, events): (Vec<_>, Vec<_>) =
        cases.iter().map(|(model, rounding)| compare(model, *rounding, &mut runner)).unzip();
    // So few draws could miss an option.
    assert!(events.iter().any(|events| events.is_swapped));
    assert!(drawn.iter().any(|options| options.machine.wait_on_host));
    assert!(drawn.iter().any(|options| options.plan.pin_limit_mib.is_some()));
    assert!(drawn.iter().any(|options| options.plan.kv_resident > Some(0)));
    assert!(drawn.iter().any(|options| options.plan.ram_budget == RamBudget::Gib(1e-4)));
}

//! Every feature at once: random combinations of options against the plainest one.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};
use varve_engine::{GpuSelection, KvFormat, RamBudget, Request, Script};
use varve_model::testing::Blueprint;

use crate::harness::Backend;
use crate::images::{answers, image, seeing, showing};

proptest! {
    #![proptest_config(Config { cases: 6, rng_seed: RngSeed::Fixed(1), max_shrink_iters: 0, failure_persistence: None, ..Config::default() })]

    #[test]
    #[ignore = "needs a GPU or tools/cuda-sim/run"]
    fn no_combination_of_options_changes_a_bit(
        (cuts, kv) in (prop::sample::subsequence(vec![1, 2, 3], 0..=2), select(vec![KvFormat::Fp16, KvFormat::Int8])),
        (expert_cache, pcie_frac, prefetch) in (select(vec![0, 3, 7]), select(vec![0.0, 0.5, 1.0]), 0..3usize),
        ram_budget in select(vec![RamBudget::Auto, RamBudget::Uncached, RamBudget::Gib(0.0), RamBudget::Gib(1e-4)]),
        (kv_resident, prefill) in (select(vec![0, 32, 48]), 7..40usize),
        (batch, window, hangs_up) in (1..4usize, 1..5usize, any::<bool>()),
    ) {
        let blueprint = Blueprint { draft_head: true, ..seeing() };
        let plain = Backend::GPU.engine(blueprint.model(), |options| {
options.plan.kv = kv;
options.plan.window = Some(1);
options.plan.max_context = Some(128);
        });
        let combined = Backend::GPU.engine(blueprint.model(), |options| {
options.plan.gpus = GpuSelection::List(vec![0; cuts.len() + 1]);
options.plan.layer_split = cuts.clone();
options.plan.expert_cache = Some(expert_cache);
options.plan.pcie_frac = Some(pcie_frac);
options.plan.prefetch = Some(prefetch);
options.plan.ram_budget = ram_budget;
options.plan.kv = kv;
options.plan.kv_resident = Some(kv_resident);
options.plan.prefill = Some(prefill);
options.plan.batch = Some(batch);
options.plan.window = Some(window);
options.plan.max_context = Some(128);
options.plan.kv_tokens = Some(192);
        });
        let [a, b] = [image(2, 3, 0), image(3, 2, 1)];
        // The second round continues two conversations of the first.
        for round in [[&[&a][..], &[&b, &a]], [&[&a, &b], &[&b, &a, &a]]] {
            let drafted = |images: &[&_]| Request { script: Some(Script { window, answer: Vec::new() }), ..showing(images) };
            let leaving = hangs_up.then(|| combined.generate(drafted(&[&b, &b])).unwrap().next());
            let got = answers(&combined, round.map(drafted));
            let expected = answers(&plain, round.map(|images| Request { cache: false, ..showing(images) }));
            prop_assert!(leaving.flatten().is_none_or(|event| event.is_ok()));
            prop_assert!(got.iter().map(|got| &got.0).eq(expected.iter().map(|expected| &expected.0)));
        }
    }
}

//! What holds for the plan of any PC with any options.

use std::sync::{Arc, LazyLock};

use proptest::option::weighted;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use varve_engine::{Error, Gpu, GpuPlan, GpuSelection, Hardware, KvFormat, Model, Options, Plan, RamBudget};

const LAYERS: usize = 6;
const MIB: u64 = 1 << 20;

/// The first layers of Flash-Next: 0.8 GB of dense weights and 4.4 GB of experts.
static MODEL: LazyLock<Model> = LazyLock::new(|| {
    let mut model = Model::load(&varve_hub::catalogue()[0].outline().unwrap()).unwrap();
    Arc::make_mut(&mut model.program).layers.truncate(LAYERS);
    model
});

/// `None` if the planner refuses.
fn plan(hardware: &Hardware, options: &Options) -> Option<Plan> {
    match varve_engine::plan(MODEL.clone(), hardware, options) {
        Err(Error::Plan(_)) => None,
        outcome => Some(outcome.unwrap()),
    }
}

prop_compose! {
    fn a_gpu()(
        name in select(&["v100-32gb", "rtx2080ti", "rtx3060", "rtx3090", "rtx5090"][..]),
        pcie in select(&["x1", "x4", "x16"][..]),
        free_mib in 1000..5000u64,
        pinnable_mib in weighted(0.3, 0..6000u64),
    ) -> Gpu {
        let pinnable_bytes = pinnable_mib.map(|mib| mib * MIB);
        Gpu { free_bytes: free_mib * MIB, pinnable_bytes, ..format!("{name}@{pcie}").parse().unwrap() }
    }
}

prop_compose! {
    fn a_pc(least_gpus: usize)(
        gpus in prop::collection::vec(a_gpu(), least_gpus..=4),
        cores in 1..24usize,
        ram_mib in 100..12_000u64,
    ) -> Hardware {
        let gpus = gpus.into_iter().enumerate().map(|(index, gpu)| Gpu { index, ..gpu }).collect();
        Hardware { gpus, ..Hardware::typical(cores, ram_mib * MIB) }
    }
}

prop_compose! {
    /// They leave the GPUs to the planner.
    fn some_options()(
        limit in weighted(0.2, 2000..5000u64),
        reserve in weighted(0.5, 0..300u64),
        expert_cache in weighted(0.2, 0..700usize),
        (pcie_frac, prefetch) in (weighted(0.2, 0.0..=1.0f32), weighted(0.2, 0..5usize)),
        (conversations, pin_limit) in (weighted(0.2, 0..2000u64), weighted(0.2, 0..6000u64)),
        ram_budget in prop_oneof![
            3 => Just(RamBudget::Auto),
            1 => Just(RamBudget::Uncached),
            2 => (0.0..4.0).prop_map(RamBudget::Gib),
        ],
        (kv, kv_resident) in (select(&KvFormat::ALL[..]), weighted(0.3, select(&[0, 4096, 20_000][..]))),
        max_context in weighted(0.7, select(&[1000, 8192, 100_000, 262_144][..])),
        prefill in weighted(0.3, 1..3000usize),
        (batch, batch_groups) in (weighted(0.5, 1..9usize), weighted(0.3, 1..5usize)),
        (threads, window, concurrent) in (weighted(0.3, 1..32usize), weighted(0.3, 1..9usize), any::<bool>()),
    ) -> Options {
        let mut options = Options::default();
        options.plan.vram_limit_mib = Vec::from_iter(limit);
        options.plan.vram_reserve_mib = reserve;
        options.plan.pin_limit_mib = pin_limit;
        options.plan.expert_cache = expert_cache;
        options.plan.pcie_frac = pcie_frac;
        options.plan.ram_budget = ram_budget;
        options.plan.kv = kv;
        options.plan.kv_resident = kv_resident;
        options.plan.max_context = max_context;
        options.plan.prefill = prefill;
        options.plan.batch = batch;
        options.plan.batch_groups = batch_groups;
        options.plan.threads = threads;
        options.plan.prefetch = prefetch;
        options.plan.window = window;
        options.plan.concurrent = concurrent;
        options.plan.conversation_cache_mib = conversations;
        options
    }
}

fn check_memory(plan: &Plan, hardware: &Hardware, options: &Options) {
    let sum = |bytes: &dyn Fn(&GpuPlan) -> u64| plan.gpus().map(bytes).sum::<u64>();
    for gpu in &hardware.gpus {
        let held = sum(&|stage| if stage.index == gpu.index { stage.vram_bytes } else { 0 });
        assert!(held == 0 || held + options.plan.vram_reserve_mib.unwrap_or(512) * MIB <= gpu.free_bytes);
        assert!(
            held == 0
                || options.plan.vram_limit_mib.iter().all(|limit| held + gpu.context_bytes <= limit * MIB)
        );
    }
    let conversations = options.plan.conversation_cache_mib.unwrap_or(0) * MIB;
    assert!(sum(&|stage| stage.ram_bytes + stage.host_kv_bytes) + conversations <= hardware.ram_bytes);
    match options.plan.ram_budget {
        RamBudget::Gib(gib) => assert!(sum(&|stage| stage.ram_bytes) as f64 <= gib * (1024 * MIB) as f64),
        RamBudget::Uncached => assert_eq!(sum(&|stage| stage.file_bytes), 0),
        RamBudget::Auto => {}
    }
    assert!(plan.gpus().all(|stage| stage.slot_bytes < stage.arena_bytes));
    let used = hardware.gpus.iter().filter(|gpu| plan.gpus().any(|stage| stage.index == gpu.index));
    let given = options.plan.pin_limit_mib.map(|mib| mib * MIB);
    if let Some(budget) = given.or(used.filter_map(|gpu| gpu.pinnable_bytes).min()) {
        assert!(sum(&|stage| stage.pin_limit.unwrap() + stage.host_kv_bytes) <= budget);
    }
    // The driver's page tables for pinned RAM have room too.
    let beside_buffers =
        sum(&|stage| stage.vram_bytes - stage.arena_bytes - stage.dense_bytes - stage.state_bytes);
    assert!(beside_buffers > sum(&|stage| stage.ram_bytes + stage.host_kv_bytes) / 400 + 48 * MIB);
}

fn check_options(plan: &Plan, hardware: &Hardware, options: &Options) {
    let keeps = |given: Option<usize>, planned: usize| given.is_none_or(|given| given == planned);
    assert!(keeps(options.plan.threads, plan.threads) && keeps(options.plan.batch_groups, plan.batch_groups));
    for (spec, gpu) in plan.stages.iter().map(|stage| &stage.spec).zip(plan.gpus()) {
        assert!(
            keeps(options.plan.max_context, spec.max_context) && keeps(options.plan.batch, spec.sequences)
        );
        assert!(keeps(options.plan.window, spec.window) && options.plan.pcie_frac == gpu.pcie_frac);
        let can_prefetch =
            gpu.ram_bytes > 0 && gpu.pin_limit != Some(0) && gpu.expert_slots > 0 && spec.layers.len() > 1;
        assert!(keeps(options.plan.prefetch.map(|count| if can_prefetch { count } else { 0 }), gpu.prefetch));
        // A number above what there is means all of it.
        assert!(keeps(
            options.plan.prefill.map(|rows| rows.min(spec.sequences * spec.max_context)),
            spec.prefill_rows
        ));
        assert!(keeps(options.plan.expert_cache.map(|slots| slots.min(gpu.experts)), gpu.expert_slots));
        let streamed = |cells: usize| if cells < 64 * spec.pages { cells } else { 0 };
        assert!(keeps(options.plan.kv_resident.map(streamed), gpu.resident_cells.unwrap_or(0)));
    }
    let mut borders = vec![0];
    for stage in &plan.stages {
        assert!(borders.ends_with(&[stage.spec.layers.start]) && !stage.spec.layers.is_empty());
        borders.push(stage.spec.layers.end);
    }
    assert_eq!(borders.pop(), Some(LAYERS));
    assert!(options.plan.layer_split.is_empty() || options.plan.layer_split == borders[1..]);

    let mut used: Vec<_> = plan.gpus().map(|gpu| gpu.index).collect();
    let mut named = match &options.plan.gpus {
        GpuSelection::List(named) => named.clone(),
        GpuSelection::All => Vec::from_iter(0..hardware.gpus.len()),
        _ => return,
    };
    // Without cuts to go by, the order is the planner's.
    if options.plan.layer_split.is_empty() {
        [&mut used, &mut named].into_iter().for_each(|gpus| gpus.sort_unstable());
    }
    assert_eq!(used, named);
}

#[test]
fn a_display_keeps_its_reserve_and_vram_counts_against_the_commit_limit() {
    let gpu = Gpu { free_bytes: 4000 * MIB, .."rtx3060".parse().unwrap() };
    let stage = |gpu: &Gpu, commit_bytes| {
        let hardware = Hardware { gpus: vec![gpu.clone()], commit_bytes, ..Hardware::typical(8, 64 << 30) };
        plan(&hardware, &Options::default()).unwrap().gpus().next().unwrap().clone()
    };
    let left_mib = |gpu: &Gpu| (gpu.free_bytes - stage(gpu, None).vram_bytes) / MIB;
    assert_eq!([left_mib(&gpu), left_mib(&Gpu { drives_display: true, ..gpu.clone() })], [512, 1536]);

    // Of the 3,512 MiB that VRAM leaves of this limit, half stays free for the system.
    let tight = stage(&gpu, Some(7000 * MIB));
    assert_eq!(stage(&gpu, None).file_bytes, 0);
    assert!(tight.file_bytes > 0 && (1750..1760).contains(&(tight.ram_bytes / MIB)), "{tight:?}");
}

#[test]
fn kv_that_cannot_be_pinned_stays_in_vram() {
    let mut options = Options::default();
    options.plan.max_context = Some(262_144);
    let model = Model::load(&varve_hub::catalogue()[0].outline().unwrap()).unwrap();
    let resident_cells = |pinnable_bytes| {
        let gpu = Gpu { pinnable_bytes, .."rtx3060".parse().unwrap() };
        let hardware = Hardware { gpus: vec![gpu], ..Hardware::typical(8, 64 << 30) };
        let plan = varve_engine::plan(model.clone(), &hardware, &options).unwrap();
        plan.gpus().next().unwrap().resident_cells
    };
    assert_eq!([None, Some(1024 * MIB)].map(resident_cells), [Some(32768), None]);
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 48,
        rng_seed: RngSeed::Fixed(6),
        failure_persistence: None,
        max_shrink_iters: 50,
        ..Default::default()
    })]

    #[test]
    fn a_plan_stays_within_every_memory_and_keeps_every_option(
        hardware in a_pc(1),
        mut options in some_options(),
        (choice, named) in (0..4, prop::collection::vec(0..4usize, 1..=3)),
        cuts in Just(Vec::from_iter(1..LAYERS)).prop_shuffle(),
    ) {
        let named: Vec<_> = named.iter().map(|index| index % hardware.gpus.len()).collect();
        if choice == 3 {
            options.plan.layer_split = cuts[..named.len() - 1].to_vec();
            options.plan.layer_split.sort_unstable();
        }
        options.plan.gpus = [GpuSelection::Auto, GpuSelection::All].get(choice as usize).cloned().unwrap_or(GpuSelection::List(named));
        let plan = plan(&hardware, &options);
        prop_assume!(plan.is_some());
        let plan = plan.unwrap();
        check_memory(&plan, &hardware, &options);
        check_options(&plan, &hardware, &options);
        prop_assert!(plan.predicted.turn_seconds.is_normal() && plan.predicted.clients_tok_s.is_normal());
    }

    #[test]
    fn one_more_gpu_is_never_predicted_slower(hardware in a_pc(2), options in some_options(), dropped in 0..4usize) {
        let mut fewer = hardware.clone();
        fewer.gpus.remove(dropped % hardware.gpus.len());
        let before = plan(&fewer, &options);
        prop_assume!(before.is_some());
        let before = before.unwrap();
        let after = plan(&hardware, &options).expect("a plan with more GPUs");
        prop_assert!(after.predicted.turn_seconds <= before.predicted.turn_seconds);
        if before.stages.len() == 1 && after.gpus().any(|gpu| before.gpus().all(|old| old.index == gpu.index)) {
            prop_assert!(after.predicted.decode_tok_s >= before.predicted.decode_tok_s);
        }
    }
}

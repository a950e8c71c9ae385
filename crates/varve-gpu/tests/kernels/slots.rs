//! Random steps in very little room: no slot is ever lost or owned twice, and the tiers follow the routing.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{io, thread};

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use varve_device::{
    Body, Device, DeviceError, ExpertCacheSpec, Layer, PAGE_TOKENS, Phase, Program, Run, StageShape,
    StageSpec, StateId, Step, Stored,
};
use varve_gguf::Bytes;
use varve_gpu::GpuDevice;
use varve_model::testing::Blueprint;
use varve_quant::random_values;

use crate::rig::{footprint, gpu, gpu_with_half_the_experts};

/// Twice the indexer's budget, in blocks of 4.
const RESIDENT_CELLS: usize = 32;

proptest! {
    #![proptest_config(Config { cases: 8, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    #[ignore = "needs a GPU or tools/cuda-sim/run"]
    fn no_slot_is_lost_or_owned_twice_and_no_bit_changes(
        (slots, borrowed, shared_slots) in (2..9usize, 0..3usize, 0..6usize),
        (pcie_frac, prefetch) in (prop::sample::select(vec![None, Some(0.0), Some(1.0)]), 0..4usize),
        ram_bytes in prop::sample::select(vec![0, 60_000, 130_000, u64::MAX]),
        pin_limit in prop::sample::select(vec![None, Some(50_000)]),
        resident_cells in prop::sample::select(vec![None, Some(RESIDENT_CELLS)]),
        steps in prop::collection::vec((0..2usize, 0..10usize, 1..8usize, any::<u64>()), 14),
    ) {
        let blueprint = Blueprint { layers: 3, ngram_layer: None, ..Blueprint::qwen4exp() };
        let program = Arc::clone(&blueprint.model().program);
        let max_context = 2 * PAGE_TOKENS;
        let spec = StageSpec { layers: 0..2, sequences: 2, max_context, pages: 4, prefill_rows: 60, window: 7 };
        let stage = StageShape { program: &program, spec: &spec, resident_cells };
        let footprint = footprint(stage);
        let arena_bytes = |slots| footprint.cache_bytes(slots) + footprint.prefill_scratch.with_streaming();
        let cache = ExpertCacheSpec {
            slots, shared_slots, arena_bytes: arena_bytes(slots - borrowed), pcie_frac, prefetch, pin_limit
        };
        let mut device = gpu(stage, cache, ram_bytes);
        let all = footprint.experts();
        let roomy = ExpertCacheSpec { slots: all, arena_bytes: arena_bytes(all), ..ExpertCacheSpec::default() };
        let mut plain = gpu(stage, roomy, 0);

        let pages_of = |slot: usize| [3 - slot as u32, slot as u32];
        let release = |device: &mut GpuDevice, slot: usize| {
            device.release(Stored::State { slot, tokens: 0 });
            pages_of(slot).into_iter().for_each(|page| device.release(Stored::Page(page)));
        };
        let (mut lengths, mut kv_blocks) = ([0; 2], 0);
        // Of the actions, 0 and 1 are prefill, 2 begins a new sequence, and the others are decode.
        for (slot, action, rows, seed) in [(0, 0, 60, 0), (0, 9, 7, 1)].into_iter().chain(steps) {
            if action == 2 || lengths[slot] + rows > max_context {
                lengths[slot] = 0;
                release(&mut device, slot);
            }
            let (start, phase) = (lengths[slot], if action <= 2 { Phase::Prefill } else { Phase::Decode });
            lengths[slot] += rows;
            let step = Step {
                runs: vec![Run { slot, phase, start, rows, drafts: 0, pages: pages_of(slot).into() }],
                positions: (start..start + rows).map(|index| [index as u32; 3]).collect(),
                input: random_values(rows * program.hidden, seed, 1.5),
                ..Step::default()
            };
            prop_assert!(device.run(&step)?.residual == plain.run(&step)?.residual);
            // An audit waits for the background thread, so some steps go without.
            if seed % 2 == 0 {
                let now = device.audit()?.kv_blocks.first().copied().unwrap_or(0);
                prop_assert!(now >= std::mem::replace(&mut kv_blocks, now), "a KV slot was lost");
            }
        }
        let occupancy = device.audit()?;
        prop_assert!(occupancy.experts + occupancy.lent <= slots + shared_slots && occupancy.lent <= shared_slots);
        prop_assert_eq!(occupancy.kv_blocks.is_empty(), resident_cells.is_none());
    }
}

#[test]
#[ignore = "needs a GPU or tools/cuda-sim/run"]
fn kv_takes_slots_from_the_cache_as_it_grows_and_gives_them_back() {
    let program = Blueprint { experts: 32, ..Blueprint::granitemoe() }.model().program;
    let spec =
        StageSpec { layers: 0..1, sequences: 1, max_context: 256, pages: 4, prefill_rows: 64, window: 1 };
    let stage = StageShape::new(&program, &spec);
    let footprint = footprint(stage);
    let shared_slots = footprint.shared_slots(4).count();
    let arena_bytes = footprint.cache_bytes(4) + footprint.prefill_scratch.with_streaming();
    let cache = ExpertCacheSpec { slots: 4, shared_slots, arena_bytes, ..ExpertCacheSpec::default() };
    let mut device = gpu(stage, cache, u64::MAX);
    let lent_after_page = |device: &mut GpuDevice, page: usize| {
        let start = page * PAGE_TOKENS;
        let step = Step {
            runs: vec![Run {
                slot: 0,
                phase: Phase::Prefill,
                start,
                rows: 64,
                drafts: 0,
                pages: [0, 1, 2, 3].into(),
            }],
            positions: (start..start + 64).map(|index| [index as u32; 3]).collect(),
            input: random_values(64 * program.hidden, 1, 1.5),
            ..Step::default()
        };
        device.run(&step).unwrap();
        device.audit().unwrap().lent
    };
    assert_eq!(device.audit().unwrap().experts, 4 + shared_slots);
    let lent = [0, 1, 2, 3].map(|page| lent_after_page(&mut device, page));
    assert!(
        lent.is_sorted() && lent[0] < shared_slots && lent[3] == shared_slots,
        "{lent:?} of {shared_slots}"
    );
    (0..4).for_each(|page| device.release(Stored::Page(page)));
    assert_eq!(lent_after_page(&mut device, 0), lent[0]);
}

#[test]
#[ignore = "needs a GPU or tools/cuda-sim/run"]
fn a_layer_that_runs_twice_caches_its_experts_once() {
    let once = Blueprint { layers: 1, ..Blueprint::granitemoe() }.model().program;
    let again = Layer { state: StateId(1), ..once.layers[0].clone() };
    // The same maths, but with experts that the cache takes for others.
    let mut renamed = again.clone();
    let Body::Moe(moe) = &mut renamed.blocks[1].body else { unreachable!() };
    moe.set.0 = 1;
    let experts = moe.experts();

    let spec =
        StageSpec { layers: 0..2, sequences: 1, max_context: 64, pages: 1, prefill_rows: 8, window: 1 };
    let run_with = |second: Layer| {
        // The third layer is not in the stage, which therefore returns its residual.
        let layers = vec![
            once.layers[0].clone(),
            second,
            Layer { state: StateId(2), ngram: None, blocks: Vec::new() },
        ];
        let program = Arc::new(Program { layers, ..Program::clone(&once) });
        let stage = StageShape::new(&program, &spec);
        let footprint = footprint(stage);
        let mut device = gpu_with_half_the_experts(stage);
        let mut residuals = Vec::new();
        for (phase, start, rows) in [(Phase::Prefill, 0, 8), (Phase::Decode, 8, 1), (Phase::Decode, 9, 1)] {
            let step = Step {
                runs: vec![Run { slot: 0, phase, start, rows, drafts: 0, pages: [0].into() }],
                positions: (start..start + rows).map(|index| [index as u32; 3]).collect(),
                input: random_values(rows * program.hidden, start as u64, 1.5),
                ..Step::default()
            };
            residuals.extend(device.run(&step).unwrap().residual);
            device.audit().unwrap();
        }
        (footprint.experts(), residuals)
    };
    let (shared_experts, shared_residuals) = run_with(again);
    let (separate_experts, separate_residuals) = run_with(renamed);
    assert_eq!([shared_experts, separate_experts], [experts, 2 * experts]);
    assert_eq!(shared_residuals, separate_residuals);
}

#[test]
#[ignore = "needs a GPU or tools/cuda-sim/run"]
fn exclusive_tiers_hold_more_than_either_and_follow_a_new_topic() {
    const SLOTS: usize = 24;
    let model =
        Blueprint { layers: 2, experts: 96, experts_used: 2, ..Blueprint::granitemoe() }.model().program;
    // Without attention, a row's routing depends on that row alone.
    let mut layers = model.layers.clone();
    layers[0].blocks.remove(0);
    let program = Arc::new(Program { layers, ..Program::clone(&model) });
    let spec =
        StageSpec { layers: 0..1, sequences: 1, max_context: 64, pages: 1, prefill_rows: 8, window: 1 };
    let stage = StageShape::new(&program, &spec);
    let footprint = footprint(stage);
    let arena_bytes = footprint.cache_bytes(SLOTS) + footprint.prefill_scratch.with_streaming();
    for pcie_frac in [0.0, 1.0].map(Some) {
        let cache = ExpertCacheSpec { slots: SLOTS, arena_bytes, pcie_frac, ..ExpertCacheSpec::default() };
        let mut device = gpu(stage, cache, footprint.expert_bytes(SLOTS));
        let mut pass_over = |topic: u64| {
            let (mut used, mut from_file, mut residuals) = (BTreeSet::new(), 0, Vec::new());
            for row in 0..16 {
                let step = Step {
                    runs: vec![Run {
                        slot: 0,
                        phase: Phase::Decode,
                        start: 0,
                        rows: 1,
                        drafts: 0,
                        pages: [0].into(),
                    }],
                    positions: vec![[0; 3]],
                    input: random_values(program.hidden, 100 * topic + row, 1.5),
                    ..Step::default()
                };
                let output = device.run(&step).unwrap();
                device.audit().unwrap();
                used.extend(output.routing.concat());
                from_file += output.counters[0].experts.file;
                residuals.extend(output.residual);
            }
            assert!(used.len() > SLOTS, "one tier would hold the topic's {} experts", used.len());
            (from_file, residuals)
        };
        for topic in [1, 2] {
            let (first_reads, expected) = pass_over(topic);
            let (last_reads, residuals) = (0..12).map(|_| pass_over(topic)).last().unwrap();
            assert!(
                first_reads > 8 && last_reads == 0,
                "{pcie_frac:?}: {first_reads}, and then {last_reads}"
            );
            assert_eq!(residuals, expected);
        }
    }
}

#[test]
#[ignore = "needs a GPU or tools/cuda-sim/run"]
fn a_slow_or_failed_read_costs_time_or_its_step_and_no_bit() {
    let model =
        Blueprint { layers: 2, experts: 24, experts_used: 2, ..Blueprint::granitemoe() }.model().program;
    // Counts the reads once it is above 0.
    let reads = Arc::new(AtomicUsize::new(0));
    let mut layers = model.layers.clone();
    // Without attention there is no state, so a step that has failed can be run again.
    layers[0].blocks.remove(0);
    let Body::Moe(moe) = &mut layers[0].blocks[0].body else { unreachable!() };
    let (sound, own_reads) = (moe.up.stack.bytes.clone(), Arc::clone(&reads));
    moe.up.stack.bytes = Bytes::computed(sound.len(), move |offset, out| {
        match own_reads.fetch_update(Relaxed, Relaxed, |count| (count > 0).then_some(count + 1)) {
            // Longer than the 2 s after which Windows resets a GPU whose kernel is still running.
            Ok(1) => thread::sleep(Duration::from_millis(2200)),
            Ok(count) if count % 13 == 0 => return Err(io::Error::other("a bad sector")),
            Ok(count) => thread::sleep(Duration::from_millis(count as u64 % 4)),
            Err(_) => {}
        }
        sound.read_at(offset, out)
    });
    let program = Arc::new(Program { layers, ..Program::clone(&model) });
    let spec =
        StageSpec { layers: 0..1, sequences: 1, max_context: 64, pages: 1, prefill_rows: 4, window: 2 };
    let stage = StageShape::new(&program, &spec);
    let footprint = footprint(stage);
    let cache = |slots| {
        let arena_bytes = footprint.cache_bytes(slots) + footprint.prefill_scratch.with_streaming();
        ExpertCacheSpec { slots, arena_bytes, ..ExpertCacheSpec::default() }
    };
    let mut plain = gpu(stage, cache(24), 0);
    let mut device = gpu(stage, cache(6), footprint.expert_bytes(8));
    reads.store(1, Relaxed);

    let mut failures = [0; 2];
    for seed in 0..60 {
        let is_prefill = seed % 3 == 2;
        let (phase, rows) = if is_prefill { (Phase::Prefill, 4) } else { (Phase::Decode, 2) };
        let step = Step {
            runs: vec![Run { slot: 0, phase, start: 0, rows, drafts: 0, pages: [0].into() }],
            positions: vec![[0; 3]; rows],
            input: random_values(rows * program.hidden, seed, 1.5),
            ..Step::default()
        };
        let output = loop {
            match device.run(&step) {
                Err(DeviceError::Failed(cause)) if cause.contains("a bad sector") => {
                    failures[usize::from(is_prefill)] += 1
                }
                outcome => break outcome.unwrap(),
            }
        };
        assert_eq!(output.residual, plain.run(&step).unwrap().residual);
    }
    assert!(failures.iter().all(|&count| count > 0), "{failures:?}");
    device.audit().unwrap();
}

//! Random steps in very little room: no slot is ever lost or owned twice.

use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use varve_device::{Device, PAGE_TOKENS, Phase, Run, StageSpec, Step};
use varve_gpu::{Footprint, GpuSpec};
use varve_model::testing::Blueprint;
use varve_quant::random_values;

use crate::rig::gpu;

/// Twice the indexer's budget, in blocks of 4.
const RESIDENT_CELLS: usize = 32;

proptest! {
    #![proptest_config(Config { cases: 8, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    #[ignore = "needs a GPU or tools/cuda-sim/run"]
    fn no_slot_is_lost_or_owned_twice(
        (expert_slots, lent) in (2..12usize, 0..3usize),
        (pcie_frac, prefetch) in (prop::sample::select(vec![0.0, 0.5, 1.0]), 0..4usize),
        ram_bytes in prop::sample::select(vec![0, 100_000, u64::MAX]),
        steps in prop::collection::vec((0..2usize, prop::bool::weighted(0.2), 1..8usize, any::<u64>()), 18),
    ) {
        let blueprint = Blueprint { layers: 2, ngram_layer: None, ..Blueprint::qwen4exp() };
        let program = Arc::clone(&blueprint.model().program);
        let max_context = 2 * PAGE_TOKENS;
        let spec = StageSpec { layers: 0..2, sequences: 2, max_context, pages: 4, prefill_rows: 40, window: 7 };
        let footprint = Footprint::streaming(&program, &spec, Some(RESIDENT_CELLS)).unwrap();
        let arena_bytes = footprint.cache_bytes(expert_slots - lent) + footprint.prefill_scratch().bytes(true);
        let choices = GpuSpec { expert_slots, fixed_slots: 0, arena_bytes, pcie_frac: Some(pcie_frac), prefetch };
        let mut device = gpu(&program, &spec, &footprint, choices, ram_bytes);

        let (mut lengths, mut kv_blocks) = ([0; 2], 0);
        let prompts = [0, 1].map(|slot| (slot, true, 40, slot as u64));
        for (slot, is_prefill, rows, seed) in prompts.into_iter().chain(steps) {
            let (start, phase) = (lengths[slot], if is_prefill { Phase::Prefill } else { Phase::Decode });
            if start + rows > max_context {
                continue;
            }
            lengths[slot] += rows;
            let pages = [3 - slot as u32, slot as u32].into();
            device.run(&Step {
                runs: vec![Run { slot, phase, start, rows, drafts: 0, pages }],
                positions: (start..start + rows).map(|index| [index as u32; 3]).collect(),
                input: random_values(rows * program.hidden, seed, 1.5),
                ..Step::default()
            })?;
            let occupancy = device.audit()?;
            prop_assert!((expert_slots - lent..=expert_slots).contains(&occupancy.experts));
            prop_assert!(occupancy.kv_blocks[0] >= kv_blocks, "a KV slot was lost");
            kv_blocks = occupancy.kv_blocks[0];
        }
        prop_assert_eq!(kv_blocks, RESIDENT_CELLS / 4);
    }
}

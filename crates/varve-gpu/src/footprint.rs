//! A stage's needs in VRAM and kernels, found by lowering it without a GPU.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use varve_device::{ExpertLayout, Phase, Program, StageSpec, slot_order};

use crate::Result;
use crate::cache::table_bytes;
use crate::lower::{Call, MAX_PREFETCH_ROWS, MAX_PREFETCHES, Order, VisionEncoderPass};
use crate::memory::{ALIGNMENT, Bump, Contents};
use crate::modules::Variant;
use crate::passes::{HeadPass, Purpose, StepPass};
use crate::prompt::dry_run;
use crate::queue::Queue;
use crate::stage::Stage;
use crate::streamer::Ring;
use crate::supported::{check_matrix, check_shapes, check_shared_memory};

/// What the driver takes for one layer of one graph, and what a branch adds to that.
const GRAPH_LAYER_BYTES: u64 = 64 << 10;
const BRANCH_LAYER_BYTES: u64 = 128 << 10;

/// What a prompt's chunk borrows from the end of the cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PrefillScratch {
    /// For its rows.
    pub scratch: u64,
    /// For streaming experts, unless the cache holds them all.
    pub ring: u64,
    /// What the largest image takes, in place of both.
    pub image: u64,
}

impl PrefillScratch {
    /// The whole, for a stage that streams experts or for one that does not.
    pub fn bytes(self, streams_experts: bool) -> u64 {
        self.image.max(self.scratch + if streams_experts { self.ring } else { 0 })
    }
}

/// What a stage needs on a GPU.
#[derive(Clone, Debug)]
pub struct Footprint {
    pub(crate) stage: Stage,
    pub(crate) kernels: BTreeMap<Variant, BTreeSet<&'static str>>,
    pub(crate) decode_work: usize,
    /// The bytes of the cache's first slots: `slot_ends[n]` for `n` slots.
    slot_ends: Vec<u64>,
    prefill_work: usize,
    /// What the largest image borrows, and the vision encoder's weights in RAM.
    vision_encoder_work: usize,
    vision_encoder_weights: usize,
    launches: usize,
}

impl Footprint {
    /// The part of [`Self::driver_bytes`] that does not grow with the layers.
    pub const DRIVER_BASE_BYTES: u64 = 48 << 20;

    /// Fails if the kernels cannot run the model.
    pub fn of(program: &Arc<Program>, spec: &StageSpec) -> Result<Self> {
        Self::streaming(program, spec, None)
    }

    /// With only `resident_cells` cells of each sparse-attention layer in VRAM, and all of them in RAM.
    pub fn streaming(
        program: &Arc<Program>,
        spec: &StageSpec,
        resident_cells: Option<usize>,
    ) -> Result<Self> {
        check_shapes(program, spec)?;
        let mut stage = Stage::new(program, spec);
        // Whether the stage will prefetch is not known yet, so it gets the kernels and the scratch for that.
        (stage.tables.resident_cells, stage.tables.prefetch) = (resident_cells, MAX_PREFETCHES);
        let mut kernels = BTreeMap::<_, BTreeSet<_>>::new();
        let mut max_shared = (0, "");
        let mut note = |calls: Vec<Call>| {
            for call in calls {
                max_shared = max_shared.max((call.shared_bytes, call.kernel));
                kernels.entry(call.variant).or_default().insert(call.kernel);
            }
        };
        let (mut decode_work, mut launches) = (0, 0);
        // Kernels come in variants for up to 1, 2, 4 and more rows.
        let sizes = [1, 2, 4, usize::MAX].map(|rows| stage.decode_rows().min(rows));
        for shape in Purpose::all(&stage).into_iter().flat_map(|purpose| sizes.map(|rows| (purpose, rows))) {
            let pass = StepPass::lower(&mut stage, shape, Bump::NO_GPU, Bump::NO_GPU);
            decode_work = decode_work.max(pass.work_bytes);
            if shape == (Purpose::Model, 1) {
                launches = pass.calls.iter().filter(|call| call.order != Order::Aside).count();
            }
            note(pass.calls);
        }
        if stage.has_head() {
            for rows in [1, 2, 4, HeadPass::ROWS] {
                let pass = HeadPass::lower(&mut stage, rows, Bump::NO_GPU, Bump::NO_GPU);
                decode_work = decode_work.max(pass.work_bytes);
                note(pass.calls);
            }
        }
        note(stage.lowering(Phase::Decode, 1, Bump::NO_GPU).publish_admissions(0, 0).into_iter().collect());
        let mut settling = stage.lowering(Phase::Decode, 1, Bump::NO_GPU);
        settling.settle_drafts(0, 0);
        note(settling.calls);
        let (calls, prefill_work) = dry_run(&mut stage, (spec.prefill_rows, spec.max_context));
        note(calls);
        let (mut vision_encoder_work, mut vision_encoder_weights) = (0, 0);
        if let Some(pass) = program.vision_encoder_of(&spec.layers).map(VisionEncoderPass::largest) {
            (vision_encoder_work, vision_encoder_weights) = (pass.work_bytes, pass.weight_bytes());
            pass.parcels.into_iter().for_each(|parcel| note(parcel.calls));
        }

        check_shared_memory(max_shared)?;
        for (_, contents) in &stage.resident.uploads {
            if let Contents::Matrix(matrix) = contents {
                check_matrix(matrix)?;
            }
        }
        let mut slot_ends = vec![0];
        for (layer, _) in slot_order(program, &spec.layers) {
            let bytes = stage.program.layer(layer).moe().map_or(0, |moe| ExpertLayout::of(moe).bytes);
            slot_ends.push(slot_ends[slot_ends.len() - 1] + bytes as u64);
        }
        Ok(Footprint {
            stage,
            kernels,
            decode_work,
            slot_ends,
            prefill_work,
            vision_encoder_work,
            vision_encoder_weights,
            launches,
        })
    }

    /// Dense weights, recurrent state, KV pages, tables and the scratch of decode rows.
    pub fn fixed_bytes(&self) -> u64 {
        (self.stage.resident.bytes() + self.decode_work + table_bytes(&self.stage) + Queue::VRAM_BYTES) as u64
    }

    /// Dense weights, recurrent state and KV pages.
    pub fn resident_bytes(&self) -> u64 {
        self.stage.resident.bytes() as u64
    }

    /// Dense weights.
    pub fn weight_bytes(&self) -> u64 {
        self.stage.resident.weight_bytes() as u64
    }

    /// Kernels that follow each other in the step of one decode row.
    pub fn launches(&self) -> usize {
        self.launches
    }

    /// An allowance for what the driver takes for the stage's code and graphs, and for rounding allocations up.
    pub fn driver_bytes(&self) -> u64 {
        let graphs = self.stage.decode_rows() as u64;
        let per_layer =
            graphs * GRAPH_LAYER_BYTES + graphs.min(MAX_PREFETCH_ROWS as u64) * BRANCH_LAYER_BYTES;
        Self::DRIVER_BASE_BYTES + self.stage.spec.layers.len() as u64 * per_layer
    }

    /// The pinned RAM of streamed KV, once every page is in use.
    pub fn host_kv_bytes(&self) -> u64 {
        self.stage.host_kv_bytes() as u64
    }

    /// The RAM that holds the vision encoder's weights.
    pub fn host_vision_encoder_bytes(&self) -> u64 {
        self.vision_encoder_weights as u64
    }

    /// Routed experts in the stage's layers.
    pub fn experts(&self) -> usize {
        self.slot_ends.len() - 1
    }

    /// The bytes of the first `count` experts in [`slot_order`].
    pub fn expert_bytes(&self, count: usize) -> u64 {
        self.slot_ends[count.min(self.experts())]
    }

    /// The room that slots of `expert_bytes` take in the arena.
    pub fn arena_bytes(expert_bytes: u64) -> u64 {
        expert_bytes.next_multiple_of(ALIGNMENT as u64) + ALIGNMENT as u64
    }

    /// The bytes of a cache with `slots` slots.
    pub fn cache_bytes(&self, slots: usize) -> u64 {
        Self::arena_bytes(self.expert_bytes(slots))
    }

    /// What the longest prompt chunk borrows.
    pub fn prefill_scratch(&self) -> PrefillScratch {
        self.prefill_scratch_with(self.prefill_work, self.stage.spec.prefill_rows)
    }

    /// What it would borrow if it had `rows` rows.
    pub fn prefill_scratch_for(&self, rows: usize) -> PrefillScratch {
        let mut stage = self.stage.clone();
        stage.spec.prefill_rows = rows;
        self.prefill_scratch_with(dry_run(&mut stage, (rows, self.stage.spec.max_context)).1, rows)
    }

    fn prefill_scratch_with(&self, scratch: usize, rows: usize) -> PrefillScratch {
        let ring = Ring::for_prefill(&self.stage, rows).bytes();
        PrefillScratch { scratch: scratch as u64, ring: ring as u64, image: self.vision_encoder_work as u64 }
    }

    /// Whether a cache of `slots` slots in an arena of `arena_bytes` holds every expert at all times.
    pub fn holds_all(&self, slots: usize, arena_bytes: u64) -> bool {
        slots >= self.experts()
            && arena_bytes >= self.cache_bytes(slots) + self.prefill_scratch().bytes(false)
    }
}

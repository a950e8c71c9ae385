//! Finds the memory and the kernels that a stage needs, by lowering all that it can run.

use std::iter;

use varve_device::{ExpertLayout, Footprint, PrefillScratch, StageShape, slot_order};

use super::bump::UNALLOCATED;
use super::call::{Call, Order};
use super::decode_pass::{DecodeBuffers, DecodePass, HeadPass, PassKind};
use super::deltanet::apply_drafts;
use super::prefetch::{MAX_PREFETCH_ROWS, MAX_PREFETCHES};
use super::prefill_pass::{ChunkShape, ExpertRing, PrefillPass};
use super::probe::probe_mailbox;
use super::stage::{Prefetching, StageLayout};
use super::supported::{check_matrix, check_shared_memory, check_stage};
use super::target::TargetLimits;
use super::vision_encoder::VisionEncoderPass;
use super::weights::Contents;
use crate::Result;
use crate::kernels::KernelSet;
use crate::kernels::mailbox::AWAIT_CPU;

/// Calls of one step that a profile can hold. Each has a time stamp of 8 bytes in VRAM.
pub const MAX_PROFILED_CALLS: usize = 1 << 15;
/// What the driver takes for a stage's code, and for rounding its allocations up.
const DRIVER_BASE_BYTES: u64 = 48 << 20;
/// What the driver takes for one layer of one graph, and what a branch adds to that.
const GRAPH_LAYER_BYTES: u64 = 64 << 10;
const BRANCH_LAYER_BYTES: u64 = 128 << 10;

/// A stage whose weights have all been given their places.
#[derive(Clone, Debug)]
pub struct LoweredStage {
    pub layout: StageLayout,
    pub kernels: KernelSet,
    pub decode_scratch_bytes: usize,
    pub footprint: Footprint,
}

impl LoweredStage {
    /// Fails if the kernels cannot run the stage.
    pub fn new(shape: StageShape, limits: TargetLimits) -> Result<Self> {
        check_stage(shape, limits)?;
        let mut layout = StageLayout::new(shape, limits);
        // Whether the stage will prefetch is not known yet, so it gets the kernels and the scratch for that.
        layout.prefetch = Prefetching::new(MAX_PREFETCHES, 0.0);

        // Decode comes first, since the order in which it places the weights decides which of them are adjacent.
        let decode = lower_decode(&mut layout);
        let mut calls = decode.calls;
        calls.push(layout.tables.update_cache((UNALLOCATED, 0), (UNALLOCATED, 0)));
        calls.extend(apply_drafts(&layout, 0, 0));
        calls.push(probe_mailbox(shape.program, UNALLOCATED));
        let (prefill_calls, prefill_scratch) = lower_prefill(&mut layout);
        calls.extend(prefill_calls);
        // A product keeps each size of tile at least until its tokens have doubled.
        let lengths = iter::successors(Some(64), |rows| Some(2 * rows));
        for rows in iter::once(1).chain(lengths.take_while(|&rows| rows < shape.spec.prefill_rows)) {
            calls.extend(PrefillPass::worst_case(&mut layout, ChunkShape { rows, context: rows }).0);
        }

        check_shared_memory(&calls, limits)?;
        for (_, contents) in &layout.weights.uploads {
            if let Contents::Matrix(matrix) = contents {
                check_matrix(matrix)?;
            }
        }
        let mut kernels = KernelSet::new();
        for call in calls {
            let most = kernels.entry(call.variant).or_default().entry(call.kernel).or_default();
            *most = call.shared_bytes.max(*most);
        }

        let weight_bytes = layout.weights.content_bytes();
        let weight_padding = layout.weights.buffer_bytes() - weight_bytes;
        let vision_encoder = largest_image(&layout);
        let footprint = Footprint {
            weight_bytes: weight_bytes as u64,
            state_bytes: (layout.state.bytes + weight_padding) as u64,
            overhead_bytes: (decode.scratch_bytes + layout.tables.bytes + 8 * MAX_PROFILED_CALLS) as u64,
            driver_base_bytes: DRIVER_BASE_BYTES,
            driver_graph_bytes: graph_bytes(&layout),
            prefill_scratch,
            host_kv_bytes: layout.host_kv_bytes() as u64,
            host_vision_encoder_bytes: vision_encoder.map_or(0, |pass| pass.weight_bytes() as u64),
            launches: decode.launches,
            slot_ends: slot_ends(shape),
            on_demand_arrays: layout
                .state
                .on_demand(&layout.spec)
                .map(|array| array.bytes() as u64)
                .collect(),
        };
        Ok(LoweredStage { layout, kernels, decode_scratch_bytes: decode.scratch_bytes, footprint })
    }
}

/// What the longest chunk, or the largest image, borrows from the expert cache.
pub fn prefill_scratch(shape: StageShape, limits: TargetLimits) -> PrefillScratch {
    lower_prefill(&mut StageLayout::new(shape, limits)).1
}

#[derive(Default)]
struct DecodeNeeds {
    calls: Vec<Call>,
    scratch_bytes: usize,
    /// On the main chain of a step of one row, without the waits for the CPU.
    launches: usize,
}

/// Kernels come in variants for up to 1, 2, 4, 8, 16 and more rows, so those sizes cover all others.
fn lower_decode(layout: &mut StageLayout) -> DecodeNeeds {
    let mut needs = DecodeNeeds::default();
    let max_rows = layout.decode_rows();
    for kind in PassKind::all(layout) {
        for rows in [1, 2, 4, 8, 16, max_rows].map(|rows| rows.min(max_rows)) {
            let pass = DecodePass::lower(layout, kind, rows, DecodeBuffers::UNALLOCATED);
            if kind == PassKind::Model && rows == 1 {
                let is_counted = |call: &&Call| call.order != Order::Branch && call.kernel != AWAIT_CPU.name;
                needs.launches = pass.calls.iter().filter(is_counted).count();
            }
            needs.scratch_bytes = needs.scratch_bytes.max(pass.scratch_bytes);
            needs.calls.extend(pass.calls);
        }
    }
    if layout.has_head() {
        for rows in [1, 2, 4, HeadPass::MAX_ROWS] {
            let pass = HeadPass::lower(layout, rows, DecodeBuffers::UNALLOCATED);
            needs.scratch_bytes = needs.scratch_bytes.max(pass.scratch_bytes);
            needs.calls.extend(pass.calls);
        }
    }
    needs
}

/// The calls and the scratch of the longest chunk and of the largest image.
fn lower_prefill(layout: &mut StageLayout) -> (Vec<Call>, PrefillScratch) {
    let shape = ChunkShape { rows: layout.spec.prefill_rows, context: layout.spec.max_context };
    let (mut calls, activation_bytes) = PrefillPass::worst_case(layout, shape);
    let ring_bytes = ExpertRing::new(layout, shape.rows).bytes();
    let mut scratch =
        PrefillScratch { activations: activation_bytes as u64, ring: ring_bytes as u64, image: 0 };
    if let Some(pass) = largest_image(layout) {
        scratch.image = pass.scratch_bytes as u64;
        calls.extend(pass.groups.into_iter().flat_map(|group| group.calls));
    }
    (calls, scratch)
}

fn largest_image(layout: &StageLayout) -> Option<VisionEncoderPass<'_>> {
    let encoder = layout.program.vision_encoder_of(&layout.spec.layers)?;
    Some(VisionEncoderPass::largest(encoder, layout.limits))
}

/// There is a graph for each number of rows.
fn graph_bytes(layout: &StageLayout) -> u64 {
    let graphs = layout.decode_rows() as u64;
    let graphs_with_branch = graphs.min(MAX_PREFETCH_ROWS as u64);
    layout.spec.layers.len() as u64 * (graphs * GRAPH_LAYER_BYTES + graphs_with_branch * BRANCH_LAYER_BYTES)
}

fn slot_ends(StageShape { program, spec, .. }: StageShape) -> Vec<u64> {
    let mut end = 0;
    let mut ends = Vec::new();
    for (set, _) in slot_order(program, &spec.layers) {
        end += ExpertLayout::of(program.expert_set(set)).bytes as u64;
        ends.push(end);
    }
    ends
}

//! The mixture of experts.

use std::ops::Range;

use varve_device::{ExpertLayout, Matrix, Moe};

use super::dense::{Product, TILE, gemm};
use super::tile::TileShape;
use super::{Call, Lowering};
use crate::args::{Activations, Address, ExpertJob, Output, args, word};
use crate::modules::{Variant, variant};

/// The most uses in one job of a prompt.
pub const TILE_USES: usize = TILE;

/// A layer's buffers, from routing to the sum of the experts.
#[derive(Clone, Copy, Debug, Default)]
struct Buffers {
    x: Activations,
    /// Per row: the router's logits, then the shared expert's logit, gate and up.
    projected: Address,
    stride: usize,
    weights: Address,
    /// The three tables that say where each use is computed; see `RouteArgs`.
    outputs: Address,
    inputs: Address,
    jobs: Address,
    products: Address,
    expert_outputs: Address,
    shared_outputs: Address,
}

/// A prompt's layer once it is routed.
#[derive(Clone, Copy, Debug)]
pub struct PrefillExperts {
    /// The layer.
    pub layer: usize,
    /// Each row's experts, best first.
    pub chosen: Address,
    /// The experts' input as rows of f32.
    pub x_values: Address,
    /// Where the host's placement goes: the outputs and the inputs, a word per use each, then the jobs.
    pub placement: Address,
    buffers: Buffers,
    hidden: Activations,
}

impl PrefillExperts {
    /// Bytes of a placement of `uses` uses of `experts` experts.
    pub fn placement_bytes(uses: usize, experts: usize) -> usize {
        8 * uses + size_of::<ExpertJob>() * (experts + uses / TILE_USES)
    }
}

fn dense_matrices(moe: &Moe) -> Vec<&Matrix> {
    [&moe.router]
        .into_iter()
        .chain(moe.shared.iter().flat_map(|shared| [&shared.weight, &shared.gate, &shared.up]))
        .collect()
}

impl<'a> Lowering<'a> {
    pub(super) fn moe_input(&mut self, moe: &Moe) -> Activations {
        let dense = dense_matrices(moe);
        let halves = self.is_prefill() && dense.iter().any(|matrix| matrix.format.is_float());
        self.activations_as(self.rows, self.program.hidden, [true, halves, true])
    }

    fn route_variant(&self, moe: &Moe) -> Variant {
        variant!("route.cu", HIDDEN = self.program.hidden, EXPERTS = moe.experts(), USED = moe.experts_used)
    }

    fn moe_buffers(&mut self, moe: &Moe, x: Activations, (projected, stride): (Address, usize)) -> Buffers {
        let uses = self.rows * moe.experts_used;
        let outputs = self.work.take(PrefillExperts::placement_bytes(uses, moe.experts()));
        Buffers {
            x,
            projected,
            stride,
            weights: self.work.words(uses),
            outputs,
            inputs: word(outputs, uses),
            jobs: word(outputs, 2 * uses),
            products: self.work.words(uses * 2 * moe.gate.rows),
            expert_outputs: self.work.words(uses * self.program.hidden),
            shared_outputs: moe
                .shared
                .as_ref()
                .map_or(0, |_| self.work.words(self.rows * self.program.hidden)),
        }
    }

    pub(super) fn decode_moe(&mut self, moe: &Moe, x: Activations) {
        let arrival = self.arrival();
        let (mut parts, projected) = self.side_by_side(&dense_matrices(moe));
        parts.extend(self.next_router());
        let router = self.calls.len();
        self.multiply("router", x, &parts);
        self.calls[router].order = arrival.after_guess;

        let buffers = self.moe_buffers(moe, x, projected);
        let Buffers { projected, stride, weights, outputs, inputs, jobs, .. } = buffers;
        let (tables, step) = (self.tables, &self.inputs);
        let [first_expert, first_slot, slots] = tables.pool(self.layer);
        let admission = word(step.admissions, 2 * (self.layer - self.spec.layers.start));
        let arrays = [
            projected,
            x.values,
            step.policy,
            tables.routed,
            jobs,
            inputs,
            outputs,
            weights,
            step.routing
                + (2 * (self.layer - self.spec.layers.start) * self.rows * self.tables.max_used) as u64,
            admission,
            arrival.list,
        ];
        let numbers = [first_slot, slots, first_expert, self.layer, stride, x.stride, self.rows];
        let args = args![arrays, tables.cache, tables.mailbox, numbers];
        self.calls.push(Call::new(self.route_variant(moe), "route", [1, 1, 1], 512, args));
        self.guess_misses();

        let max_jobs = (self.rows * moe.experts_used).min(moe.experts());
        let [gate_up, down] = self.experts_on_few_rows(moe, &buffers, 0..max_jobs);
        self.calls.push(Call { order: arrival.after_copy, ..gate_up });
        self.prefetch_experts();
        self.calls.push(down);
        self.combine(moe, &buffers);
    }

    /// Ends the background copies of experts into cache slots.
    pub fn publish_admissions(&self, admissions: Address, count: usize) -> Option<Call> {
        let moe = self.program.layers[self.spec.layers.clone()].iter().find_map(|layer| layer.moe())?;
        let args = args![self.tables.cache, admissions, count];
        Some(Call::new(self.route_variant(moe), "publish_admissions", [1, 1, 1], 64, args))
    }

    /// The call for gate and up, and the one for down.
    fn experts_on_few_rows(&mut self, moe: &Moe, buffers: &Buffers, jobs: Range<usize>) -> [Call; 2] {
        let (hidden, layout) = (self.program.hidden, ExpertLayout::of(moe));
        let (gate, up, down) = (&moe.gate.stack, &moe.up.stack, &moe.down.stack);
        let shared = moe.shared.as_ref().filter(|_| !self.is_prefill()).map(|shared| &shared.down);
        // Small enough that a token's experts are all on the GPU at once, and spread evenly over it.
        let gate_tile = TileShape::fitting(&[gate, up], 320, 28 << 10);
        // Each block makes the hidden values anew, but larger ones would spread badly too.
        let down_threads = 320;
        let downs = [down, shared.unwrap_or(down)]
            .map(|matrix| (matrix, TileShape::filling(matrix, down_threads, 24 << 10)));
        let variant = variant!(
            "experts.cu",
            HIDDEN = hidden,
            WIDTH = down.columns,
            SHARED_WIDTH = downs[1].0.columns,
            GATE_FORMAT = gate.format,
            UP_FORMAT = up.format,
            DOWN_FORMAT = down.format,
            SHARED_FORMAT = downs[1].0.format,
            UP_OFFSET = layout.up,
            DOWN_OFFSET = layout.down,
            GATE_THREADS = gate_tile.threads,
            DOWN_THREADS = down_threads,
            GATE_ROWS = gate_tile.rows,
            DOWN_ROWS = downs[0].1.rows,
            SHARED_ROWS = downs[1].1.rows,
            DOWN_GROUPS = downs[0].1.segment_groups,
            SHARED_GROUPS = downs[1].1.segment_groups,
        );
        let arrays = [
            buffers.jobs + (jobs.start * size_of::<ExpertJob>()) as u64,
            buffers.inputs,
            if self.is_prefill() { 0 } else { self.tables.routed },
            self.tables.mailbox.header,
            buffers.products,
            buffers.expert_outputs,
            shared.map_or(0, |matrix| self.resident.matrix(matrix)),
            word(buffers.projected, moe.experts() + 1),
            buffers.shared_outputs,
        ];
        let args = args![arrays, buffers.x, buffers.stride, self.rows];

        let grid = [2 * moe.gate.rows.div_ceil(gate_tile.rows), jobs.len(), 1];
        let shared_bytes = gate_tile.shared_bytes(gate, 1).max(gate_tile.shared_bytes(up, 1));
        let gate_up = Call {
            shared_bytes,
            ..Call::new(variant.clone(), "experts_gate_up", grid, gate_tile.threads, args.clone())
        };

        let [tiles, shared_tiles] = downs.map(|(_, tile)| hidden.div_ceil(tile.rows));
        let grid = [1 + shared.map_or(0, |_| self.rows * shared_tiles) + jobs.len() * tiles, 1, 1];
        // Float weights are not staged, but their hidden values are.
        let [routed, shared] = downs
            .map(|(matrix, tile)| tile.shared_bytes(matrix, 1).max(4 * matrix.columns.next_multiple_of(32)));
        let shared_bytes = routed.max(shared);
        [gate_up, Call { shared_bytes, ..Call::new(variant, "experts_down", grid, down_threads, args) }]
    }

    fn combine(&mut self, moe: &Moe, buffers: &Buffers) {
        let Buffers { outputs, weights, expert_outputs, shared_outputs, projected, stride, .. } = *buffers;
        let arrays = [
            outputs,
            weights,
            expert_outputs,
            self.tables.host_outputs,
            shared_outputs,
            word(projected, moe.experts()),
        ];
        let args = args![arrays, self.block_output(), stride];
        let grid = [self.program.hidden.div_ceil(128), self.rows, 1];
        self.calls.push(Call::new(self.route_variant(moe), "combine", grid, 128, args));
    }

    pub(super) fn route_prefill(&mut self, moe: &Moe, x: Activations) -> PrefillExperts {
        let stride = dense_matrices(moe).iter().map(|matrix| matrix.rows).sum();
        let projected = self.work.words(self.rows * stride);
        let buffers = self.moe_buffers(moe, x, (projected, stride));
        self.multiply("router", x, &[(&moe.router, Output::stored(projected, stride))]);
        let uses = self.rows * moe.experts_used;
        let chosen = self.work.words(uses);
        let args = args![projected, chosen, buffers.weights, stride, self.rows];
        self.calls.push(Call::new(self.route_variant(moe), "pick", [self.rows.div_ceil(4), 1, 1], 128, args));
        let hidden = self.activations_as(uses, moe.gate.rows, [false, false, true]);
        PrefillExperts {
            layer: self.layer,
            chosen,
            x_values: x.values,
            placement: buffers.outputs,
            buffers,
            hidden,
        }
    }

    /// The layer that a prompt's experts belong to.
    pub fn moe_of(&self, experts: &PrefillExperts) -> &'a Moe {
        self.program.layers[experts.layer].moe().expect("a routed layer")
    }

    /// The shared expert, which keeps the GPU busy while the host places the routed ones.
    pub fn shared_expert(&mut self, experts: &PrefillExperts) {
        let moe = self.moe_of(experts);
        let Some(shared) = &moe.shared else { return };
        let Buffers { x, projected, stride, shared_outputs, .. } = experts.buffers;
        let at = |column: usize| Output::stored(word(projected, moe.experts() + column), stride);
        let width = shared.gate.rows;
        self.multiply(
            "shared expert",
            x,
            &[(&shared.weight, at(0)), (&shared.gate, at(1)), (&shared.up, at(1 + width))],
        );
        let hidden = self.activations(self.rows, &[&shared.down]);
        self.activate(hidden, self.rows, (at(1).values, stride), width, true);
        self.multiply(
            "shared expert",
            hidden,
            &[(&shared.down, Output::stored(shared_outputs, self.program.hidden))],
        );
    }

    /// Some jobs of the host's placement, which write the output rows `uses`.
    pub fn prefill_jobs(&mut self, experts: &PrefillExperts, jobs: Range<usize>, uses: Range<usize>) {
        let (moe, buffers) = (self.moe_of(experts), &experts.buffers);
        let (gate, up, down) = (&moe.gate.stack, &moe.up.stack, &moe.down.stack);
        if [gate, up, down].iter().any(|matrix| matrix.format.is_float()) {
            let calls = self.experts_on_few_rows(moe, buffers, jobs);
            return self.calls.extend(calls);
        }
        let (hidden, width, layout) = (self.program.hidden, moe.gate.rows, ExpertLayout::of(moe));
        let first_job = buffers.jobs + (jobs.start * size_of::<ExpertJob>()) as u64;
        let gate_or_up = |matrix: &Matrix, offset: usize, column: usize, rows: usize| {
            let out = word(buffers.products, column);
            let args = args![
                first_job,
                buffers.inputs,
                offset as u64,
                out,
                buffers.x,
                2 * width,
                rows,
                hidden,
                0usize
            ];
            gemm("experts gate and up", matrix.format, Product::Expert, rows, jobs.len(), args)
        };
        if gate.format == up.format && layout.up == moe.gate.expert_bytes() {
            self.calls.push(gate_or_up(gate, 0, 0, 2 * width));
        } else {
            self.calls.extend([gate_or_up(gate, 0, 0, width), gate_or_up(up, layout.up, width, width)]);
        }
        let products = (word(buffers.products, uses.start * 2 * width), 2 * width);
        self.activate(experts.hidden.skip(uses.start), uses.len(), products, width, true);
        let args = args![
            first_job,
            0u64,
            layout.down as u64,
            buffers.expert_outputs,
            experts.hidden,
            hidden,
            hidden,
            width,
            0usize
        ];
        self.calls.push(gemm("experts down", down.format, Product::Expert, hidden, jobs.len(), args));
    }

    /// Adds up a prompt's experts.
    pub fn finish_prefill_moe(&mut self, experts: &PrefillExperts) {
        self.combine(self.moe_of(experts), &experts.buffers);
    }
}

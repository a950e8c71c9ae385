//! The mixture of experts in decode, and the parts of it that prefill shares.
//!
//! A *use* is one row going through one expert, and a *job* is one expert with some of its uses. In decode the `route`
//! kernel makes the jobs, the two expert kernels run them, and `combine` adds each row's outputs in routing order.

use std::ops::Range;

use varve_device::{ExpertLayout, Matrix, Moe, Program, Routing};

use super::call::Call;
use super::dense::{Forms, glu_limit};
use super::gemm::SKINNY_TOKENS;
use super::lowering::{FloatRows, Lowering};
use super::stage::MissPath;
use super::target::TargetLimits;
use super::tile::TileShape;
use crate::kernels::activations::{Activations, ExpertJob};
use crate::kernels::expert_cache::{MAX_ADMISSIONS, SlotEntry};
use crate::kernels::experts::{EXPERTS_DOWN, EXPERTS_GATE_UP, ExpertArgs};
use crate::kernels::mailbox::{AWAIT_CPU, AwaitArgs};
use crate::kernels::route::{COMBINE, CombineArgs, ROUTE, RouteArgs};
use crate::kernels::{Address, Constants, NULL, constants, word};

/// A layer's buffers, from routing to the sum of the experts.
#[derive(Clone, Copy, Debug)]
pub struct MoeBuffers {
    pub x: Activations,
    /// For each row: the router's logits, and then the shared expert's logit, gate and up.
    pub projected: FloatRows,
    /// For each use, its routing weight.
    pub weights: Address,
    /// These three tables lie one after the other, and say where each use is computed. See `RouteArgs`.
    pub outputs: Address,
    pub inputs: Address,
    jobs: Address,
    /// For each use, its gate and up products.
    pub products: Address,
    pub expert_outputs: Address,
    /// Null without a shared expert.
    pub shared_outputs: Address,
}

impl MoeBuffers {
    pub fn job(&self, index: usize) -> Address {
        self.jobs + (index * size_of::<ExpertJob>()) as u64
    }
}

/// The size of the three tables for `uses` uses of `experts` experts. All of an expert's jobs but one fill at
/// least a small GEMM tile.
pub fn placement_bytes(uses: usize, experts: usize) -> usize {
    8 * uses + size_of::<ExpertJob>() * (experts + uses / SKINNY_TOKENS)
}

/// The matrices whose products make up [`MoeBuffers::projected`].
pub fn dense_matrices(moe: &Moe) -> Vec<&Matrix> {
    let shared = moe.shared.iter().flat_map(|shared| [&shared.weight, &shared.gate, &shared.up]);
    [&moe.router].into_iter().chain(shared).collect()
}

pub fn route_constants(program: &Program, moe: &Moe) -> Constants {
    [constants!(HIDDEN = program.hidden), routing_constants(moe)].concat()
}

/// Those of `routing.cuh`.
pub fn routing_constants(moe: &Moe) -> Constants {
    let sigmoid_scale = if let Routing::Sigmoid { scale, .. } = moe.routing { scale } else { 0.0 };
    constants!(EXPERTS = moe.experts(), USED = moe.experts_used, SIGMOID_SCALE = sigmoid_scale)
}

/// The dynamic shared memory with which `experts.cu` multiplies a tile of `matrix` by `uses` inputs at once.
fn expert_shared_bytes(matrix: &Matrix, tile: TileShape, uses: usize) -> usize {
    if matrix.format.is_float() {
        // Float weights are not staged, but the down projection's input is.
        return size_of::<f32>() * matrix.columns.next_multiple_of(32);
    }
    tile.shared_bytes(matrix, uses) + size_of::<f32>() * uses * tile.rows
}

const DOWN_THREADS: usize = 320;
const WHOLE_ROW_THREADS: usize = 128;
/// The most bytes of weights in a thread block of the down projection.
const DOWN_TILE_BYTES: usize = 24 << 10;
/// Each block of the down projection can apply the GLU to its input anew. With more values than this in all of them,
/// a launch that does so once takes less time.
const MAX_REPEATED_GLU_VALUES: usize = 600_000;

impl Lowering<'_> {
    /// The CPU reads the f32 form of a miss's input, and quantized experts the int8 form.
    pub fn moe_input(&mut self, moe: &Moe) -> Activations {
        let forms = Forms { f32: true, int8: true, ..self.forms_for(self.rows, &dense_matrices(moe)) };
        self.activations(self.rows, self.program.hidden, forms)
    }

    /// The biases on the router's scores, or null.
    pub fn score_biases(&mut self, moe: &Moe) -> Address {
        match &moe.routing {
            Routing::Softmax => NULL,
            Routing::Sigmoid { biases, .. } => self.weights.optional(biases.as_ref()),
        }
    }

    pub fn moe_buffers(&mut self, moe: &Moe, x: Activations, projected: FloatRows) -> MoeBuffers {
        let hidden = self.program.hidden;
        let uses = self.rows * moe.experts_used;
        let tables = self.scratch.take(placement_bytes(uses, moe.experts()));
        MoeBuffers {
            x,
            projected,
            weights: self.scratch.words(uses),
            outputs: tables,
            inputs: word(tables, uses),
            jobs: word(tables, 2 * uses),
            products: self.scratch.words(uses * 2 * moe.gate.rows),
            expert_outputs: self.scratch.words(uses * hidden),
            shared_outputs: if moe.shared.is_some() { self.scratch.words(self.rows * hidden) } else { NULL },
        }
    }

    pub fn decode_moe(&mut self, moe: &Moe, x: Activations) {
        let prefetched = self.prefetched();
        let (mut products, projected) = self.side_by_side(&dense_matrices(moe));
        products.extend(self.next_router());
        let router_call = self.calls.len();
        self.multiply("router", x, &products);
        self.calls[router_call].order = prefetched.after_guess;

        let buffers = self.moe_buffers(moe, x, projected);
        let set = self.tables.set(moe.set);
        let layer_in_stage = self.layer - self.spec.layers.start;
        let routing_bytes = size_of::<u16>() * self.rows * self.experts_used;
        let args = RouteArgs {
            logits: projected.address,
            biases: self.score_biases(moe),
            x: x.values,
            policy: self.inputs.policy,
            routed: self.tables.routed,
            jobs: buffers.job(0),
            inputs: buffers.inputs,
            outputs: buffers.outputs,
            weights: buffers.weights,
            routing: self.inputs.routing + (layer_in_stage * routing_bytes) as u64,
            admissions: self.inputs.admissions
                + (layer_in_stage * MAX_ADMISSIONS * size_of::<SlotEntry>()) as u64,
            prefetches: prefetched.list,
            cache: self.tables.cache,
            mailbox: self.tables.mailbox,
            pool: set.pool,
            first_expert: set.first_expert,
            expert_set: moe.set.0,
            expert_bytes: ExpertLayout::of(moe).bytes,
            posts_always: (self.miss_path == MissPath::BetweenSegments).into(),
            logit_stride: projected.stride,
            x_stride: x.stride,
            rows: self.rows,
        };
        self.calls.push(Call::new(ROUTE, route_constants(self.program, moe), [1, 1, 1], 512, args));
        self.end_segment_for(MissPath::OnHost);
        self.guess_misses();

        // The grid of a graph is fixed, so it covers the most jobs there can be, and the spare blocks return at once.
        let max_jobs = (self.rows * moe.experts_used).min(moe.experts());
        let first_expert_call = self.calls.len();
        self.multiply_experts(moe, &buffers, 0..max_jobs);
        self.calls[first_expert_call].order = prefetched.after_copy;
        self.end_segment_for(MissPath::BetweenSegments);
        if self.miss_path == MissPath::OnHost {
            self.await_cpu(moe);
            self.end_segment_for(MissPath::OnHost);
        }
        self.prefetch_experts();
        if matches!(self.miss_path, MissPath::InGraph | MissPath::BetweenSegments) {
            self.await_cpu(moe);
        }
        self.combine(moe, &buffers);
    }

    fn end_segment_for(&mut self, path: MissPath) {
        if self.miss_path == path {
            self.segment_ends.push(self.calls.len());
        }
    }

    fn await_cpu(&mut self, moe: &Moe) {
        let args = AwaitArgs {
            routed: self.tables.routed,
            header: if self.miss_path == MissPath::OnHost { NULL } else { self.tables.mailbox.header },
            timing: self.inputs.link_timing,
            expert_bytes: ExpertLayout::of(moe).bytes,
        };
        self.calls.push(Call::new(AWAIT_CPU, constants!(HIDDEN = self.program.hidden), [1, 1, 1], 32, args));
    }

    /// Lowers some jobs to the matrix-vector kernels. In decode, those also do the shared expert's down projection.
    pub fn multiply_experts(&mut self, moe: &Moe, buffers: &MoeBuffers, jobs: Range<usize>) {
        let hidden = self.program.hidden;
        let layout = ExpertLayout::of(moe);
        let [gate, up, down] = [&moe.gate.stack, &moe.up.stack, &moe.down.stack];
        let shared_down = moe.shared.as_ref().filter(|_| !self.is_prefill()).map(|shared| &shared.down);
        // The kernel needs the constants of a shared expert even where it runs none.
        let shared = shared_down.unwrap_or(down);
        // Small enough that the blocks of all of a token's experts are on the GPU at once, and spread evenly over it.
        let gate_tile = TileShape::fitting(&[gate, up], 320, 28 << 10);
        // Larger blocks would repeat the GLU less often, but spread badly.
        let mut down_tile = TileShape::filling(down, DOWN_THREADS, DOWN_TILE_BYTES);
        let uses = self.rows * moe.experts_used;
        let repeated_values = uses * down.columns * hidden.div_ceil(down_tile.rows);
        let is_glu_apart =
            !self.is_prefill() && !down.format.is_float() && repeated_values > MAX_REPEATED_GLU_VALUES;
        if is_glu_apart {
            down_tile = TileShape::whole_rows(down, WHOLE_ROW_THREADS, DOWN_TILE_BYTES).unwrap_or(down_tile);
        }
        let shared_tile = TileShape::filling(shared, down_tile.threads, DOWN_TILE_BYTES);
        let gate_bytes =
            |uses| expert_shared_bytes(gate, gate_tile, uses).max(expert_shared_bytes(up, gate_tile, uses));
        let down_bytes = |uses| {
            expert_shared_bytes(down, down_tile, uses).max(expert_shared_bytes(shared, shared_tile, uses))
        };
        // Two uses share a dequantization. Four would need so many registers that they are slower.
        let fits_pairs =
            gate_bytes(2).max(down_bytes(2)) + TargetLimits::STATIC_SHARED_BYTES <= self.limits.shared_bytes;
        let batch_uses: usize = if fits_pairs && (self.rows > 1 || self.is_prefill()) { 2 } else { 1 };
        let affines = [&moe.gate.affine, &moe.up.affine, &moe.down.affine, &shared.affine];
        let constants = constants!(
            IS_AFFINE = affines.iter().any(|affine| !affine.is_identity()),
            GLU_LIMIT = glu_limit(moe.glu),
            BATCH_USES = batch_uses,
            IS_GLU_APART = is_glu_apart,
            HIDDEN = hidden,
            WIDTH = down.columns,
            SHARED_WIDTH = shared.columns,
            GATE_FORMAT = gate.format,
            UP_FORMAT = up.format,
            DOWN_FORMAT = down.format,
            SHARED_FORMAT = shared.format,
            UP_OFFSET = layout.up,
            DOWN_OFFSET = layout.down,
            GATE_THREADS = gate_tile.threads,
            DOWN_THREADS = down_tile.threads,
            GATE_ROWS = gate_tile.rows,
            DOWN_ROWS = down_tile.rows,
            SHARED_ROWS = shared_tile.rows,
            DOWN_GROUPS = down_tile.segment_groups,
            SHARED_GROUPS = shared_tile.segment_groups,
        );
        let [gate_affine, up_affine, down_affine, shared_affine] =
            affines.map(|affine| self.weights.affine(affine));
        let args = ExpertArgs {
            gate_affine,
            up_affine,
            down_affine,
            shared_affine,
            jobs: buffers.job(jobs.start),
            inputs: buffers.inputs,
            routed: if self.is_prefill() { NULL } else { self.tables.routed },
            products: buffers.products,
            outputs: buffers.expert_outputs,
            shared_down: shared_down.map_or(NULL, |matrix| self.weights.matrix(matrix)),
            shared_products: buffers.projected.skip_columns(moe.experts() + 1).address,
            shared_outputs: buffers.shared_outputs,
            x: buffers.x,
            hidden: self.activations(uses, down.columns, Forms { int8: is_glu_apart, ..Forms::default() }),
            shared_stride: buffers.projected.stride,
            rows: self.rows,
        };

        let grid = [2 * moe.gate.rows.div_ceil(gate_tile.rows), jobs.len(), 1];
        self.calls.push(Call {
            shared_bytes: gate_bytes(batch_uses),
            ..Call::new(EXPERTS_GATE_UP, constants.clone(), grid, gate_tile.threads, args)
        });
        if is_glu_apart {
            // The rows that the CPU's uses leave empty hold garbage, which no job reads.
            let products = FloatRows { address: buffers.products, stride: 2 * down.columns };
            self.glu(moe.glu, args.hidden, uses, products, down.columns);
        }

        let shared_blocks =
            shared_down.map_or(0, |_| self.rows.div_ceil(batch_uses) * hidden.div_ceil(shared_tile.rows));
        let blocks = 1 + shared_blocks + jobs.len() * hidden.div_ceil(down_tile.rows);
        self.calls.push(Call {
            shared_bytes: down_bytes(batch_uses),
            ..Call::new(EXPERTS_DOWN, constants, [blocks, 1, 1], down_tile.threads, args)
        });
    }

    /// Adds up each row's experts, which ends the block.
    pub fn combine(&mut self, moe: &Moe, buffers: &MoeBuffers) {
        let args = CombineArgs {
            outputs: buffers.outputs,
            weights: buffers.weights,
            gpu_outputs: buffers.expert_outputs,
            host_outputs: self.tables.host_outputs,
            shared_outputs: buffers.shared_outputs,
            shared_logits: buffers.projected.skip_columns(moe.experts()).address,
            residual: self.block_output(),
            shared_stride: buffers.projected.stride,
        };
        let grid = [self.program.hidden.div_ceil(128), self.rows, 1];
        self.calls.push(Call::new(COMBINE, route_constants(self.program, moe), grid, 128, args));
    }
}

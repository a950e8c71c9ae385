//! The mixture of experts in prefill. The GPU picks each row's experts, the host groups the uses into jobs, and each job
//! is one tile of a grouped GEMM.

use std::ops::Range;

use varve_device::{ExpertLayout, Matrix, Moe};

use super::call::Call;
use super::dense::Forms;
use super::gemm::{Gemm, GemmKind, TileSize};
use super::lowering::{FloatRows, Lowering};
use super::moe::{MoeBuffers, dense_matrices, route_constants};
use crate::kernels::activations::{Activations, Output};
use crate::kernels::gemm::GemmArgs;
use crate::kernels::route::{PICK, PickArgs};
use crate::kernels::{Address, NULL};

/// A MoE block of a prefill chunk whose rows have picked their experts.
#[derive(Clone, Copy, Debug)]
pub struct RoutedLayer<'a> {
    pub layer: usize,
    pub moe: &'a Moe,
    /// Each row's experts as u32, best first.
    pub chosen: Address,
    pub(super) buffers: MoeBuffers,
    /// For each use, the input of its down projection.
    hidden: Activations,
}

impl RoutedLayer<'_> {
    /// Where the host's tables go: a word for each use's output, one for each output's input, and then the jobs.
    pub fn placement(&self) -> Address {
        self.buffers.outputs
    }
}

/// Jobs of the host's placement that are launched together.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JobBatch {
    /// Those with more uses than a small GEMM tile has tokens.
    pub large: Range<usize>,
    /// The others, which follow them.
    pub small: Range<usize>,
    /// The output rows that they write, one for each use.
    pub outputs: Range<usize>,
}

impl Lowering<'_> {
    /// Lowers the router and the choice of experts.
    pub fn route_prefill<'m>(&mut self, moe: &'m Moe, x: Activations) -> RoutedLayer<'m> {
        let (products, projected) = self.side_by_side(&dense_matrices(moe));
        let buffers = self.moe_buffers(moe, x, projected);
        // The shared expert's logit is one more row, which follows the router's.
        self.multiply("router", x, &products[..products.len().min(2)]);
        let uses = self.rows * moe.experts_used;
        let chosen = self.scratch.words(uses);
        let args = PickArgs {
            logits: projected.address,
            biases: self.score_biases(moe),
            experts: chosen,
            weights: buffers.weights,
            stride: projected.stride,
            rows: self.rows,
        };
        self.calls.push(Call::new(
            PICK,
            route_constants(self.program, moe),
            [self.rows.div_ceil(4), 1, 1],
            128,
            args,
        ));
        let hidden = self.activations(uses, moe.gate.rows, Forms { int8: true, ..Forms::default() });
        RoutedLayer { layer: self.layer, moe, chosen, buffers, hidden }
    }

    /// Lowers the shared expert, if there is one.
    pub fn shared_expert(&mut self, routed: &RoutedLayer) {
        let Some(shared) = &routed.moe.shared else { return };
        let MoeBuffers { x, projected, shared_outputs, .. } = routed.buffers;
        let width = shared.gate.rows;
        let gate = projected.skip_columns(routed.moe.experts() + 1);
        let up = gate.skip_columns(width);
        let products = [(&shared.gate, gate.output()), (&shared.up, up.output())];
        self.multiply("shared expert", x, &products);
        let hidden = self.activations_for(self.rows, &[&shared.down]);
        self.glu(routed.moe.glu, hidden, self.rows, gate, width);
        self.multiply(
            "shared expert",
            hidden,
            &[(&shared.down, Output::stored(shared_outputs, self.program.hidden))],
        );
    }

    /// Lowers the gate, up and down products of some jobs.
    pub fn prefill_jobs(&mut self, routed: &RoutedLayer, batch: &JobBatch) {
        if batch.outputs.is_empty() {
            return;
        }
        let RoutedLayer { moe, buffers, .. } = routed;
        let [gate, up, down] = [&moe.gate.stack, &moe.up.stack, &moe.down.stack];
        // The tensor cores would round float experts differently from the CPU.
        if [gate, up, down].iter().any(|matrix| matrix.format.is_float()) {
            return self.multiply_experts(moe, buffers, batch.large.start..batch.small.end);
        }
        let hidden = self.program.hidden;
        let width = moe.gate.rows;
        let layout = ExpertLayout::of(moe);
        let products = FloatRows { address: buffers.products, stride: 2 * width };
        let gate_args = GemmArgs {
            jobs: NULL,
            inputs: buffers.inputs,
            // With jobs, this is an offset into each job's expert.
            weights: 0,
            out: products.address,
            affine: self.weights.affine(&moe.gate.affine),
            x: buffers.x,
            out_stride: products.stride,
            rows: width,
            columns: hidden,
            tokens: 0,
            normed: NULL,
        };
        let limits = self.limits;
        let calls = |label, matrix: &Matrix, args: GemmArgs| {
            let mut calls = Vec::new();
            for (size, jobs) in [(TileSize::Large, &batch.large), (TileSize::Skinny, &batch.small)] {
                if !jobs.is_empty() {
                    let args = GemmArgs { jobs: buffers.job(jobs.start), ..args };
                    let gemm = Gemm { label, format: matrix.format, kind: GemmKind::Expert, splits: 1, args };
                    calls.push(gemm.for_jobs(size, jobs.len(), limits));
                }
            }
            calls
        };
        let label = "experts gate and up";
        let is_one_matrix = gate.format == up.format
            && layout.up == moe.gate.expert_bytes()
            && moe.gate.affine.is_identity()
            && moe.up.affine.is_identity();
        if is_one_matrix {
            self.calls.extend(calls(label, gate, GemmArgs { rows: 2 * width, ..gate_args }));
        } else {
            let up_args = GemmArgs {
                weights: layout.up as u64,
                affine: self.weights.affine(&moe.up.affine),
                out: products.skip_columns(width).address,
                ..gate_args
            };
            self.calls.extend(calls(label, gate, gate_args));
            self.calls.extend(calls(label, up, up_args));
        }

        let uses = &batch.outputs;
        let own_products = products.skip_columns(uses.start * products.stride);
        self.glu(moe.glu, routed.hidden.skip(uses.start), uses.len(), own_products, width);

        let down_args = GemmArgs {
            // Each use reads the row that it wrote above.
            inputs: NULL,
            weights: layout.down as u64,
            affine: self.weights.affine(&moe.down.affine),
            out: buffers.expert_outputs,
            x: routed.hidden,
            out_stride: hidden,
            rows: hidden,
            columns: width,
            ..gate_args
        };
        self.calls.extend(calls("experts down", down, down_args));
    }
}

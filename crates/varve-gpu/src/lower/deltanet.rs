//! Lowers Gated DeltaNet to the kernels of `deltanet.cu`.

use varve_device::{DeltaNet, Gate, Matrix, Program};

use super::call::Call;
use super::lowering::Lowering;
use super::stage::StageLayout;
use crate::kernels::activations::Activations;
use crate::kernels::deltanet::{
    DELTANET_FINISH, DELTANET_PREPARE, DELTANET_SCAN, DELTANET_SETTLE, DELTANET_STEP, DeltaNetArgs,
};
use crate::kernels::{Constants, NULL, constants};

const HAS_STATE: &str = "a layer has the state of its ops";

// These equal the constants with the same names in `deltanet.cu`.
const ROW_WARPS: usize = 8;
const SCAN_COLUMNS: usize = 16;
const SCAN_THREADS: usize = 8 * SCAN_COLUMNS;

/// The size of the kernel's `HeadRow`: q, k and v, and 12 floats of sums, factors and padding.
fn head_row_bytes(head_size: usize) -> usize {
    (3 * head_size + 12) * size_of::<f32>()
}

/// The input projections, in the order in which the kernels expect their products.
fn projections(net: &DeltaNet) -> [&Matrix; 4] {
    [&net.qkv, &net.gate, &net.beta, &net.alpha]
}

fn deltanet_constants(program: &Program, net: &DeltaNet) -> Constants {
    constants!(
        KEY_HEADS = net.key_heads,
        VALUE_HEADS = net.value_heads,
        ADJACENT_VALUE_HEADS = net.adjacent_value_heads,
        HEAD = net.head_size,
        TAPS = net.conv_taps,
        EPSILON = program.epsilon,
        SILU_GATE = net.gate_activation == Gate::Silu,
    )
}

/// Applies the logged updates of a slot's first `accepted` drafts to the state of every DeltaNet layer.
pub fn apply_drafts(stage: &StageLayout, slot: usize, accepted: usize) -> Vec<Call> {
    let mut calls = Vec::new();
    for layer in stage.layers() {
        let Some(net) = layer.delta_net() else { continue };
        let state = stage.state.layers[&layer.state].delta_net.expect(HAS_STATE);
        let args = DeltaNetArgs {
            states: state.matrices.address,
            logs: state.draft_logs,
            max_drafts: stage.spec.window - 1,
            settled_slot: slot,
            accepted,
            ..DeltaNetArgs::default()
        };
        let constants = deltanet_constants(&stage.program, net);
        calls.push(Call::new(DELTANET_SETTLE, constants, [net.value_heads, 1, 1], 4 * net.head_size, args));
    }
    calls
}

impl Lowering<'_> {
    /// Reserves scratch for the block's input, which the pre-norm then fills.
    pub fn deltanet_input(&mut self, net: &DeltaNet) -> Activations {
        self.activations_for(self.rows, &projections(net))
    }

    /// Lowers the input projections of `x`, the recurrence, and the output projection.
    pub fn deltanet(&mut self, net: &DeltaNet, x: Activations) {
        let DeltaNet { head_size, value_heads, .. } = *net;
        let rows = self.rows;
        let channels = net.qkv.rows;
        let state = self.layer_state().delta_net.expect(HAS_STATE);
        let projected = self.project("DeltaNet in", x, &projections(net));
        let output = self.activations_for(rows, &[&net.output]);
        // A prepared row has q, k and v, and then four floats for each head.
        let prepared_width = channels + 4 * value_heads;
        let args = DeltaNetArgs {
            rows: self.inputs.rows,
            run_starts: self.inputs.run_starts,
            projected: projected.address,
            conv: self.weights.array(&net.conv),
            alpha_bias: self.weights.array(&net.alpha_bias),
            decay: self.weights.array(&net.decay),
            norm: self.weights.array(&net.norm),
            states: state.matrices.address,
            prepared: if self.is_prefill() { self.scratch.words(rows * prepared_width) } else { NULL },
            history: state.convolution_inputs.history,
            output,
            logs: state.draft_logs,
            max_drafts: self.spec.window - 1,
            settled_slot: 0,
            accepted: 0,
        };
        let constants = deltanet_constants(self.program, net);
        let call = |kernel, grid, threads| Call::new(kernel, constants.clone(), grid, threads, args);
        if self.is_prefill() {
            let qkv_heads = channels / head_size;
            let runs = self.inputs.runs.len();
            self.calls.extend([
                call(DELTANET_PREPARE, [qkv_heads.div_ceil(ROW_WARPS), rows, 1], 32 * ROW_WARPS),
                call(DELTANET_SCAN, [head_size / SCAN_COLUMNS, value_heads, runs], SCAN_THREADS),
                call(DELTANET_FINISH, [value_heads.div_ceil(ROW_WARPS), rows, 1], 32 * ROW_WARPS),
            ]);
            self.remember(state.convolution_inputs, projected);
        } else {
            let max_run_rows = rows.min(self.spec.window);
            let shared_bytes = max_run_rows * head_row_bytes(head_size);
            self.calls
                .push(Call { shared_bytes, ..call(DELTANET_STEP, [value_heads, rows, 1], 4 * head_size) });
        }
        self.finish_block("DeltaNet out", &net.output, output);
    }
}

//! Gated DeltaNet.

use varve_device::{DeltaNet, Gate, Matrix};

use super::{Call, Lowering};
use crate::args::{Activations, args};
use crate::modules::variant;

/// In the order in which the kernels expect their products.
pub fn projections(net: &DeltaNet) -> [&Matrix; 4] {
    [&net.qkv, &net.gate, &net.beta, &net.alpha]
}

impl Lowering<'_> {
    pub(super) fn deltanet(&mut self, net: &DeltaNet, x: Activations) {
        let (rows, head, heads, channels) = (self.rows, net.head_size, net.value_heads, net.qkv.rows);
        let (projected, stride) = self.project("DeltaNet in", x, &projections(net));
        let output = self.activations(rows, &[&net.output]);
        let history = self.history("convolution inputs", channels, net.conv_taps - 1);
        let states = self.resident.state(self.layer, "states", 4 * self.spec.sequences * heads * head * head);
        let prepared = if self.is_prompt() { self.work.words(rows * (channels + 4 * heads)) } else { 0 };
        let vectors =
            [&net.conv, &net.alpha_bias, &net.decay, &net.norm].map(|vector| self.resident.array(vector));

        let variant = variant!(
            "deltanet.cu",
            KEY_HEADS = net.key_heads,
            VALUE_HEADS = heads,
            HEAD = head,
            TAPS = net.conv_taps,
            EPSILON = self.program.epsilon,
            SILU_GATE = net.gate_activation == Gate::Silu,
        );
        let args = args![
            self.inputs.rows,
            self.inputs.run_starts,
            projected,
            vectors,
            states,
            prepared,
            history,
            output
        ];
        let call = |kernel, grid, threads| Call::new(variant.clone(), kernel, grid, threads, args.clone());
        if self.is_prompt() {
            self.calls.extend([
                call("deltanet_prepare", [(channels / head).div_ceil(8), rows, 1], 256),
                call("deltanet_scan", [head / 16, heads, self.inputs.runs.len()], 128),
                call("deltanet_finish", [heads.div_ceil(8), rows, 1], 256),
            ]);
            self.remember(history, projected, 0, stride);
        } else {
            self.calls.push(call("deltanet_step", [heads, rows, 1], 4 * head));
        }
        self.finish_block("DeltaNet out", &net.output, output);
    }
}

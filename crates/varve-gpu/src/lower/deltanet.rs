//! Gated DeltaNet.

use varve_device::{DeltaNet, Gate, Matrix};

use super::{Call, Lowering};
use crate::args::{Activations, Address, History, args};
use crate::memory::Keeping;
use crate::modules::{Variant, variant};

/// In the order in which the kernels expect their products.
pub fn projections(net: &DeltaNet) -> [&Matrix; 4] {
    [&net.qkv, &net.gate, &net.beta, &net.alpha]
}

impl Lowering<'_> {
    fn deltanet_variant(&self, net: &DeltaNet) -> Variant {
        variant!(
            "deltanet.cu",
            KEY_HEADS = net.key_heads,
            VALUE_HEADS = net.value_heads,
            HEAD = net.head_size,
            TAPS = net.conv_taps,
            EPSILON = self.program.epsilon,
            SILU_GATE = net.gate_activation == Gate::Silu,
        )
    }

    /// Each slot's state, and the logged updates of its drafts.
    fn deltanet_state(&mut self, net: &DeltaNet) -> (Address, Address) {
        let (slots, heads, head) = (self.spec.sequences, net.value_heads, net.head_size);
        let log = 4 * heads * (self.spec.window - 1) * (2 * head + 4);
        (
            self.resident.state(self.layer, "states", slots, Keeping::Slots(4 * heads * head * head)),
            self.resident.state(self.layer, "draft logs", slots, Keeping::Passing(log)),
        )
    }

    /// Brings every DeltaNet state of a slot up to date with the first `accepted` drafts of its last run.
    pub fn settle_drafts(&mut self, slot: usize, accepted: usize) {
        for layer in self.spec.layers.clone() {
            let Some(net) = self.program.layers[layer].delta_net() else { continue };
            self.layer = layer;
            let (states, logs) = self.deltanet_state(net);
            let numbers = [self.spec.window - 1, slot, accepted];
            let args =
                args![[0u64; 7], states, 0u64, History::default(), Activations::default(), logs, numbers];
            let (variant, grid) = (self.deltanet_variant(net), [net.value_heads, 1, 1]);
            self.calls.push(Call::new(variant, "deltanet_settle", grid, 4 * net.head_size, args));
        }
    }

    pub(super) fn deltanet(&mut self, net: &DeltaNet, x: Activations) {
        let (rows, head, heads, channels) = (self.rows, net.head_size, net.value_heads, net.qkv.rows);
        let (projected, stride) = self.project("DeltaNet in", x, &projections(net));
        let output = self.activations(rows, &[&net.output]);
        let history = self.history("convolution inputs", channels, net.conv_taps - 1);
        let (states, logs) = self.deltanet_state(net);
        let prepared = if self.is_prefill() { self.work.words(rows * (channels + 4 * heads)) } else { 0 };
        let vectors =
            [&net.conv, &net.alpha_bias, &net.decay, &net.norm].map(|vector| self.resident.array(vector));

        let variant = self.deltanet_variant(net);
        let args = args![
            self.inputs.rows,
            self.inputs.run_starts,
            projected,
            vectors,
            states,
            prepared,
            history,
            output,
            logs,
            [self.spec.window - 1, 0, 0]
        ];
        let call = |kernel, grid, threads| Call::new(variant.clone(), kernel, grid, threads, args.clone());
        if self.is_prefill() {
            self.calls.extend([
                call("deltanet_prepare", [(channels / head).div_ceil(8), rows, 1], 256),
                call("deltanet_scan", [head / 16, heads, self.inputs.runs.len()], 128),
                call("deltanet_finish", [heads.div_ceil(8), rows, 1], 256),
            ]);
            self.remember(history, projected, 0, stride);
        } else {
            // A `HeadRow` for each row of a run.
            let shared_bytes = rows.min(self.spec.window) * 4 * (3 * head + 12);
            self.calls.push(Call { shared_bytes, ..call("deltanet_step", [heads, rows, 1], 4 * head) });
        }
        self.finish_block("DeltaNet out", &net.output, output);
    }
}

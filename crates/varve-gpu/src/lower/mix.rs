//! How a block reads the residual.

use varve_device::{HyperConnection, Mix, Program};

use super::dense::Product;
use super::{Call, Lowering};
use crate::args::{Activations, Address, Output, args, word};
use crate::modules::variant;

impl Lowering<'_> {
    pub(super) fn mix(&mut self, mix: &Mix, x: Activations) {
        let used = self.work.used();
        match mix {
            Mix::Norm { weight, residual_scale } => {
                let weight = self.resident.array(weight);
                self.norm_streams(weight, x, *residual_scale);
            }
            Mix::Hyper(hyper) if self.is_prefill() => self.prefill_hyper(hyper, x),
            Mix::Hyper(hyper) => self.decode_hyper(hyper, x),
        }
        self.work.release_to(used);
    }

    /// Brings the residual up to date.
    pub fn settle(&mut self) {
        if self.result_is_pending {
            self.norm_streams(0, Activations::default(), 0.0);
        }
    }

    fn norm_streams(&mut self, weight: Address, normed: Activations, stream_weight: f32) {
        let pending = if std::mem::take(&mut self.result_is_pending) { self.result } else { 0 };
        let args = args![self.residual, pending, weight, self.stream_weights, normed, stream_weight];
        self.row_kernel("norm_streams", [self.rows * self.program.streams, 1], args);
    }

    fn prefill_hyper(&mut self, hyper: &HyperConnection, x: Activations) {
        let (rank, width) = (hyper.down.rows, self.program.residual_width());
        let quantized =
            [&hyper.down].into_iter().chain(&hyper.inject).any(|matrix| !matrix.format.is_float());
        let normed = self.activations_as(self.rows, width, [false, true, quantized]);
        let norm = self.resident.array(&hyper.norm);
        self.norm_streams(norm, normed, 0.0);

        let stride = rank + self.program.streams;
        // The product is so narrow that only a split by stream gives the GPU enough blocks.
        let streams = self.program.streams;
        let products = self.work.words(streams * self.rows * stride);
        let mut parts = vec![(&hyper.down, Output::stored(products, stride))];
        parts
            .extend(hyper.inject.iter().map(|inject| (inject, Output::stored(word(products, rank), stride))));
        self.multiply_prefill("hyper down", normed, &parts, streams);

        let low = self.activations(self.rows, &[&hyper.up]);
        self.row_kernel("hyper_squash", [self.rows, 1], args![products, self.stream_weights, low, rank]);
        let stride = streams.div_ceil(4) * self.program.hidden;
        let blends = self.work.words(self.rows * stride);
        let product = Product::Gates { streams, normed: normed.halves };
        let call =
            self.dense_gemm("hyper up", product, low, (&hyper.up, width), Output::stored(blends, stride));
        self.calls.push(call);
        self.row_kernel("hyper_blend", [self.rows, 1], args![blends, x]);
    }

    fn decode_hyper(&mut self, hyper: &HyperConnection, x: Activations) {
        let Program { hidden, streams, epsilon, .. } = *self.program;
        let rank = hyper.down.rows;
        let down_threads = (hidden / 8).next_multiple_of(32).min(384);
        let up_lanes: usize = if streams <= 4 { 8 } else { 4 };
        let variant = variant!(
            "hyper.cu",
            HIDDEN = hidden,
            STREAMS = streams,
            RANK = rank,
            EPSILON = epsilon,
            DOWN_FORMAT = hyper.down.format,
            INJECT_FORMAT = hyper.inject.as_ref().unwrap_or(&hyper.down).format,
            UP_FORMAT = hyper.up.format,
            DOWN_THREADS = down_threads,
            UP_LANES = up_lanes,
            TOKENS = self.rows.next_power_of_two().min(4),
        );
        let partials = self.work.words(self.rows * streams * ((rank + streams).next_multiple_of(4) + 4));
        let norm = self.resident.array(&hyper.norm);
        // Placed one after the other, these two are one product for a prompt.
        let down = self.resident.matrix(&hyper.down);
        let inject = hyper.inject.as_ref().map_or(0, |inject| self.resident.matrix(inject));
        let up = self.resident.matrix(&hyper.up);

        let grid = [1 + rank.div_ceil(8) + if inject == 0 { 0 } else { streams.div_ceil(8) }, streams, 1];
        let args = args![self.residual, norm, down, inject, partials, self.rows];
        let call = Call::new(variant.clone(), "hyper_down", grid, down_threads, args);
        self.calls.push(Call { weight_bytes: hyper.down.bytes.len(), ..call });
        let args = args![self.residual, norm, up, partials, self.stream_weights, x, self.rows];
        let call = Call::new(variant, "hyper_up", [hidden / 32, 1, 1], 16 * streams * up_lanes, args);
        self.calls.push(Call { weight_bytes: hyper.up.bytes.len(), ..call });
    }
}

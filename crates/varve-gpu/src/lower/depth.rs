//! Attention over depth: the pre-norm that mixes streams, and the post-step with a convolution.

use varve_device::{ConvolvedAdd, DepthInput, ShortConvolution, StreamMix};

use super::lowering::{FloatRows, Lowering, ROW_THREADS};
use super::state::Ring;
use crate::kernels::activations::Activations;
use crate::kernels::depth::{
    self, ADD_CONVOLVED, BLEND_MESSAGE, ConvolvedAddArgs, DEPTH_INPUT, DepthArgs, MIX_WITH_MESSAGE,
};
use crate::kernels::short_convolution;

impl Lowering<'_> {
    /// Fills `x` with one input of a block or of the head.
    pub fn depth_input(&mut self, input: &DepthInput, x: Activations) {
        let mut args = DepthArgs {
            residual: self.residual,
            mix: self.stream_mix(input.mix.as_ref()),
            message: self.stream_mix(input.message.as_ref().map(|message| &message.mix)),
            norm: self.weights.array(&input.norm),
            x,
            ..DepthArgs::default()
        };
        let Some(message) = &input.message else {
            self.row_kernel(DEPTH_INPUT, [self.rows, 1, 1], args);
            return;
        };
        let used = self.scratch.used();
        args.mixed = self.scratch.words(self.rows * 2 * self.program.hidden);
        let normed = self.activations_for(self.rows, &[&message.down]);
        self.row_kernel(MIX_WITH_MESSAGE, [self.rows, 2, 1], DepthArgs { x: normed, ..args });
        let products = self.project("message down", normed, &[&message.down]);
        let gates = [&message.gain, &message.forget];
        let low = self.activations_for(self.rows, &gates);
        self.convert(low, products, message.down.rows);
        args.gates = self.project("message gates", low, &gates).address;
        self.row_kernel(BLEND_MESSAGE, [self.rows, 1, 1], args);
        self.scratch.release_to(used);
    }

    fn stream_mix(&mut self, mix: Option<&StreamMix>) -> depth::StreamMix {
        depth::StreamMix {
            query: self.weights.optional(mix.map(|mix| &mix.query)),
            streams: mix.iter().flat_map(|mix| &mix.streams).map(|stream| 1 << stream).sum(),
        }
    }

    /// Adds the block's `result` to the residual. `ring` has its earlier results.
    pub fn add_convolved(&mut self, op: &ConvolvedAdd, ring: Ring) {
        let hidden = self.program.hidden;
        let args = ConvolvedAddArgs {
            rows: self.inputs.rows,
            residual: self.residual,
            result: self.result,
            convolution: self.short_convolution(&op.convolution, ring),
            save_to: op.save_to.unwrap_or(0),
        };
        self.row_kernel(ADD_CONVOLVED, [self.rows, hidden.div_ceil(ROW_THREADS), 1], args);
        self.remember(ring, FloatRows { address: self.result, stride: hidden });
    }

    pub fn short_convolution(
        &mut self,
        op: &ShortConvolution,
        ring: Ring,
    ) -> short_convolution::ShortConvolution {
        short_convolution::ShortConvolution {
            weights: self.weights.array(&op.weights),
            history: ring.history,
            taps: op.taps,
            scale: op.scale(),
            remember: usize::from(!self.is_prefill()),
        }
    }
}

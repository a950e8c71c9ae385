//! The pre-norms, by which a block reads the residual.
//!
//! The same kernels compute the weights of the block's post-step, since a hyper-connection derives both from one norm.

use varve_device::{HyperConnection, Matrix, PostStep, PreNorm, Program};

use super::call::Call;
use super::dense::Forms;
use super::float_product::{float_rows_bytes, token_line_bytes};
use super::gemm::{Gemm, GemmKind};
use super::lowering::{FloatRows, Lowering};
use crate::kernels::activations::{Activations, Output};
use crate::kernels::float_product::PASS_TOKENS;
use crate::kernels::gemm::GemmArgs;
use crate::kernels::hyper::{DownArgs, HYPER_DOWN, HYPER_UP, UpArgs};
use crate::kernels::residual::{BlendArgs, HYPER_BLEND, HYPER_SQUASH, NORM_STREAMS, NormArgs, SquashArgs};
use crate::kernels::{Address, NULL, constants};

/// More would not fit Pascal's shared memory.
const MAX_DOWN_WARPS: usize = 10;
/// The most tokens that a block of `hyper.cu` multiplies.
const MAX_BLOCK_TOKENS: usize = 16;

impl Lowering<'_> {
    /// Fills `x` from the residual. A head has no `post_step`.
    pub fn pre_norm(&mut self, norm: &PreNorm, post_step: Option<&PostStep>, x: Activations) {
        let used = self.scratch.used();
        let inject = post_step.and_then(PostStep::inject);
        match norm {
            PreNorm::Rms(weight) => {
                let weight = self.weights.array(weight);
                self.norm_streams(weight, x, post_step.and_then(PostStep::scale).unwrap_or(1.0));
            }
            PreNorm::Hyper(hyper) if self.is_prefill() => self.prefill_hyper(hyper, inject, x),
            PreNorm::Hyper(hyper) => self.decode_hyper(hyper, inject, x),
            PreNorm::Depth(inputs) => self.depth_input(&inputs[0], x),
        }
        self.scratch.release_to(used);
    }

    /// In prefill, adds the last block's result to the residual where no pre-norm follows that would.
    pub fn add_pending_result(&mut self) {
        if self.is_result_pending {
            self.norm_streams(NULL, Activations::default(), 0.0);
        }
    }

    /// Adds any pending result to the residual, and then takes the RMSNorm of each stream unless `weight` is null.
    fn norm_streams(&mut self, weight: Address, x: Activations, stream_weight: f32) {
        let args = NormArgs {
            residual: self.residual,
            pending: if self.is_result_pending { self.result } else { NULL },
            weight,
            stream_weights: self.stream_weights,
            x,
            stream_weight,
        };
        self.is_result_pending = false;
        self.row_kernel(NORM_STREAMS, [self.rows * self.program.streams, 1, 1], args);
    }

    fn prefill_hyper(&mut self, hyper: &HyperConnection, inject: Option<&Matrix>, x: Activations) {
        let streams = self.program.streams;
        let rank = hyper.down.rows;
        let is_quantized = [&hyper.down].into_iter().chain(inject).any(|matrix| !matrix.format.is_float());
        let forms = Forms { f16: true, int8: is_quantized, ..Forms::default() };
        let normed = self.activations(self.rows, self.program.residual_width(), forms);
        let norm = self.weights.array(&hyper.norm);
        self.norm_streams(norm, normed, 0.0);

        // The product is so narrow that only a split by stream gives the GPU enough blocks.
        let stride = rank + streams;
        let partials = FloatRows { address: self.scratch.words(streams * self.rows * stride), stride };
        let mut products = vec![(&hyper.down, partials.output())];
        products.extend(inject.map(|inject| (inject, partials.skip_columns(rank).output())));
        self.multiply_prefill("hyper down", normed, &products, streams);

        let low = self.activations_for(self.rows, &[&hyper.up]);
        let args = SquashArgs { products: partials.address, stream_weights: self.stream_weights, low, rank };
        self.row_kernel(HYPER_SQUASH, [self.rows, 1, 1], args);

        let stride = streams.div_ceil(4) * self.program.hidden;
        let blends = self.scratch.words(self.rows * stride);
        let args = GemmArgs {
            normed: normed.halves,
            ..self.gemm_args(low, &hyper.up, Output::stored(blends, stride))
        };
        let kind = GemmKind::HyperGates { streams };
        self.dense_gemm(Gemm { label: "hyper up", format: hyper.up.format, kind, splits: 1, args });
        self.row_kernel(HYPER_BLEND, [self.rows, 1, 1], BlendArgs { blends, x });
    }

    fn decode_hyper(&mut self, hyper: &HyperConnection, inject: Option<&Matrix>, x: Activations) {
        let Program { hidden, streams, epsilon, .. } = *self.program;
        let rank = hyper.down.rows;
        let down_warps = hidden.div_ceil(256).min(MAX_DOWN_WARPS);
        let down_tiles: usize = if self.rows <= PASS_TOKENS { 1 } else { 2 };
        let down_tokens = self.rows.next_power_of_two().min(MAX_BLOCK_TOKENS);
        let up_parts: usize = if streams <= 4 { 2 } else { 1 };
        // The size of `UpShared`.
        let up_token_bytes = token_line_bytes(rank.next_multiple_of(32 * up_parts))
            + size_of::<f32>() * (32 * streams + up_parts * (32 * streams + 8));
        let mut up_tokens = self.rows.next_power_of_two().min(MAX_BLOCK_TOKENS);
        while !self.limits.has_shared(up_tokens * up_token_bytes) {
            up_tokens /= 2;
        }
        let constants = constants!(
            HIDDEN = hidden,
            STREAMS = streams,
            RANK = rank,
            EPSILON = epsilon,
            DOWN_FORMAT = hyper.down.format,
            INJECT_FORMAT = inject.unwrap_or(&hyper.down).format,
            UP_FORMAT = hyper.up.format,
            DOWN_WARPS = down_warps,
            UP_PARTS = up_parts,
            DOWN_TILES = down_tiles,
            DOWN_TOKENS = down_tokens,
            UP_TOKENS = up_tokens,
        );
        let partials = self.scratch.words(self.rows * streams * ((rank + streams).next_multiple_of(4) + 4));
        let norm = self.weights.array(&hyper.norm);

        let args = DownArgs {
            residual: self.residual,
            norm,
            // These two are placed one after the other, so that prefill multiplies them as one.
            down: self.weights.matrix(&hyper.down),
            inject: inject.map_or(NULL, |inject| self.weights.matrix(inject)),
            partials,
            tokens: self.rows,
        };
        // One block for the norm, and then those for the rows of the two matrices.
        let block_rows = 8 * down_tiles;
        let blocks = 1 + rank.div_ceil(block_rows) + inject.map_or(0, |_| streams.div_ceil(block_rows));
        let grid = [blocks, streams, self.rows.div_ceil(down_tokens)];
        self.calls.push(Call {
            weight_bytes: hyper.down.bytes.len(),
            shared_bytes: float_rows_bytes(down_warps, down_tokens),
            ..Call::new(HYPER_DOWN, constants.clone(), grid, 32 * down_warps, args)
        });

        let args = UpArgs {
            residual: self.residual,
            norm,
            up: self.weights.matrix(&hyper.up),
            partials,
            stream_weights: self.stream_weights,
            x,
            tokens: self.rows,
        };
        let grid = [hidden / 32, self.rows.div_ceil(up_tokens), 1];
        self.calls.push(Call {
            weight_bytes: hyper.up.bytes.len(),
            shared_bytes: up_tokens * up_token_bytes,
            ..Call::new(HYPER_UP, constants, grid, 64 * streams * up_parts, args)
        });
    }
}

//! The vision encoder. Buffers hold a row for each patch.

use half::f16;
use half::slice::HalfFloatSliceExt;
use varve_device::{Grid, Image, LayerNorm, Linear, VisionEncoder};

use crate::arena::Arena;
use crate::disjoint::Disjoint;
use crate::kernels::attention::{CELL_BATCH, Cells, HEAD_ALIGNMENT, Score, WeightedValues};
use crate::kernels::math::{add_scaled, gelu, gelu_tanh, layer_norm, softmax};
use crate::multiply::Multiplier;
use crate::ops::row;
use crate::{Isa, Pool};

/// Patches whose queries share a pass over one head's keys and values.
const QUERY_BATCH: usize = 16;

/// One image on its way through a vision encoder.
pub(crate) struct Encoding<'a> {
    pub pool: &'a Pool,
    pub multiplier: &'a mut Multiplier,
    pub encoder: &'a VisionEncoder,
    pub image: &'a Image,
}

impl Encoding<'_> {
    pub fn run(mut self) -> Vec<f32> {
        let encoder = self.encoder;
        let patches = self.patches();
        let mut residual = self.embed();
        let mut add_and_norm = |encoding: &mut Self, linear: &Linear, x: &[f32], norm: &LayerNorm| {
            let mut sums = encoding.apply(linear, x, |_| ());
            add_scaled(&mut residual, 1.0, &sums);
            encoding.pool.for_each_chunk(&mut sums, encoder.width, |patch, normed| {
                layer_norm(
                    normed,
                    row(&residual, patch, encoder.width),
                    &norm.weight,
                    &norm.bias,
                    encoder.epsilon,
                );
            });
            sums
        };
        let angles: Vec<_> =
            (0..patches).flat_map(|patch| angles(encoder, self.image.grid(), patch)).collect();
        // `add_and_norm` applies the last linear layer of one sublayer, and the norm of the next. `pending` is the
        // linear layer that it has yet to apply: first the patch embedding, and then each block's `down`.
        let mut pending = &encoder.patch;
        let mut x = self.cut();
        for block in &encoder.blocks {
            x = add_and_norm(&mut self, pending, &x, &block.attention_norm);
            x = self.apply(&block.qkv, &x, |_| ());
            x = self.attend(&mut x, &angles);
            x = add_and_norm(&mut self, &block.output, &x, &block.mlp_norm);
            x = self.apply(&block.up, &x, gelu_tanh);
            pending = &block.down;
        }
        x = add_and_norm(&mut self, pending, &x, &encoder.norm);
        x = self.apply(&encoder.merge_in, &x, gelu);
        self.apply(&encoder.merge_out, &x, |_| ())
    }

    fn patches(&self) -> usize {
        self.image.grid().tokens() * VisionEncoder::CELL_PATCHES
    }

    fn apply(&mut self, linear: &Linear, x: &[f32], activation: fn(&mut [f32])) -> Vec<f32> {
        let Linear { weights, bias } = linear;
        let mut out = vec![0.0; x.len() / weights.columns * weights.rows];
        self.multiplier.project(x, [(weights.view(), &mut *out)]);
        self.pool.for_each_chunk(&mut out, weights.rows, |_, out| {
            add_scaled(out, 1.0, bias);
            activation(out);
        });
        out
    }

    /// Each patch's normalized pixels.
    fn cut(&self) -> Vec<f32> {
        let encoder = self.encoder;
        let image = self.image;
        let side = self.encoder.patch_side;
        let line = image.grid().columns * encoder.cell_side();
        let mut pixels = vec![0.0; image.rgb().len()];
        self.pool.for_each_chunk(&mut pixels, 3 * side * side, |patch, values| {
            let [top, left] = VisionEncoder::place_of(image.grid(), patch).map(|place| place * side);
            for (at, value) in values.iter_mut().enumerate() {
                let channel = at / (side * side);
                let y = at / side % side;
                let x = at % side;
                let byte = image.rgb()[3 * ((top + y) * line + left + x) + channel];
                *value = f32::from(byte).mul_add(encoder.pixel_scale[channel], encoder.pixel_offset[channel]);
            }
        });
        pixels
    }

    /// Each patch's position embedding.
    fn embed(&self) -> Vec<f32> {
        let encoder = self.encoder;
        let grid = self.image.grid();
        let side = self.encoder.position_side;
        let neighbours = |place: usize, cells: usize| {
            let at = (place * (side - 1)) as f32 / (2 * cells - 1) as f32;
            [(at as usize, 1.0 - at.fract()), ((at as usize + 1).min(side - 1), at.fract())]
        };
        let mut embeddings = vec![0.0; self.patches() * encoder.width];
        self.pool.for_each_chunk(&mut embeddings, encoder.width, |patch, sum| {
            let [top, left] = VisionEncoder::place_of(grid, patch);
            for (y, y_share) in neighbours(top, grid.rows) {
                for (x, x_share) in neighbours(left, grid.columns) {
                    add_scaled(sum, y_share * x_share, row(&encoder.positions, y * side + x, encoder.width));
                }
            }
        });
        embeddings
    }

    /// Applies RoPE to the queries and keys in `qkv`, and computes attention without a mask.
    fn attend(&self, qkv: &mut [f32], angles: &[(f32, f32)]) -> Vec<f32> {
        let pool = self.pool;
        let patches = self.patches();
        let VisionEncoder { width, heads, .. } = *self.encoder;
        let size = self.encoder.head_size();
        pool.for_each_chunk(qkv, 3 * width, |patch, qkv| {
            for head in qkv[..2 * width].chunks_exact_mut(size) {
                let (low, high) = head.split_at_mut(size / 2);
                for ((a, b), (sin, cos)) in low.iter_mut().zip(high).zip(row(angles, patch, size / 2)) {
                    let rotated_a = *a * cos - *b * sin;
                    *b = *b * cos + *a * sin;
                    *a = rotated_a;
                }
            }
        });
        // The heads of the keys follow those of the queries, and those of the values come last.
        let head_of = |patch: usize, head: usize| row(qkv, 3 * heads * patch + head, size);
        let padded = size.next_multiple_of(HEAD_ALIGNMENT);
        let mut cache = vec![f16::ZERO; 2 * heads * patches * padded];
        pool.for_each_chunk(&mut cache, patches * padded, |head, cells| {
            for (patch, cell) in cells.chunks_exact_mut(padded).enumerate() {
                cell[..size].convert_from_f32_slice(head_of(patch, heads + head));
            }
        });
        let all: Vec<u32> = (0..patches as u32).collect();
        let cells = |head: usize| {
            let cache = bytemuck::cast_slice(row(&cache, head, patches * padded));
            Cells { cache, bits: 16, width: padded, rows: &all }
        };

        let mut out = vec![0.0; patches * width];
        let parts = Disjoint::new(&mut out);
        let mut arenas: Vec<Arena> = (0..pool.threads()).map(|_| Arena::default()).collect();
        let batches = patches.div_ceil(QUERY_BATCH);
        let stride = patches.next_multiple_of(CELL_BATCH);
        pool.run_with(&mut arenas, heads * batches, |task, arena| {
            let head = task / batches;
            let first = task % batches * QUERY_BATCH;
            let count = QUERY_BATCH.min(patches - first);
            let [queries, scores, attended] = arena.take([count * padded, count * stride, count * padded]);
            for (patch, query) in (first..).zip(queries.chunks_exact_mut(padded)) {
                query[..size].copy_from_slice(head_of(patch, head));
                query[size..].fill(0.0);
            }
            Isa::best().run(Score { keys: cells(head), queries, scores });
            for scores in scores.chunks_exact_mut(stride) {
                softmax(&mut scores[..patches], 1.0 / (size as f32).sqrt(), None);
            }
            Isa::best().run(WeightedValues { values: cells(heads + head), weights: scores, out: attended });
            for (patch, attended) in (first..).zip(attended.chunks_exact(padded)) {
                // SAFETY: one task alone has this head of this patch.
                unsafe { parts.part(patch * width + head * size, size) }.copy_from_slice(&attended[..size]);
            }
        });
        out
    }
}

/// The sine and cosine for each pair of a head.
fn angles(encoder: &VisionEncoder, grid: Grid, patch: usize) -> impl Iterator<Item = (f32, f32)> {
    let turn =
        |place: usize| encoder.frequencies.iter().map(move |frequency| (place as f32 * frequency).sin_cos());
    VisionEncoder::place_of(grid, patch).into_iter().flat_map(turn)
}

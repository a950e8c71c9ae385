//! Chooses how `project.cu` multiplies dense matrices by the rows of a decode step.

use varve_device::Matrix;

use super::float_product::float_rows_bytes;
use super::segment::{SEGMENT_COLUMNS, warp_bytes};
use super::target::TargetLimits;
use super::tile::{TileShape, USUAL_SEGMENT_GROUPS, quant_bytes};
use crate::kernels::codebook_bytes;
use crate::kernels::float_product::PASS_TOKENS;

/// The most tokens for which `dp4a` is faster than the tensor cores.
pub const MAX_DP4A_TOKENS: usize = 8;
/// The most tokens that a thread block multiplies.
pub const MAX_BLOCK_TOKENS: usize = 32;
/// Shared memory that the kernel may need for a codebook.
const MAX_CODEBOOK_BYTES: usize = 10 << 10;
/// With fewer weight rows, a GPU is filled only if a wide step's tokens are divided among more blocks.
const MANY_QUANTIZED_ROWS: usize = 32768;
const MANY_FLOAT_ROWS: usize = 2048;

/// The kernel's constants with these names, and its dynamic shared memory.
pub struct ProjectShape {
    /// These two set the order of the sums, so they do not depend on the step's rows.
    pub threads: usize,
    pub segment_warps: usize,
    pub tokens: usize,
    pub float_tokens: usize,
    pub has_token_tiles: bool,
    pub quantized_rows: usize,
    pub on_tensor_cores: bool,
    pub shared_bytes: usize,
}

impl ProjectShape {
    /// The matrices have the same columns.
    pub fn new(matrices: &[&Matrix], rows: usize, limits: TargetLimits) -> Self {
        // The staged weights get the shared memory that one row of activations and a codebook leave.
        let columns = matrices[0].columns;
        let other_bytes = quant_bytes(columns, USUAL_SEGMENT_GROUPS) + MAX_CODEBOOK_BYTES;
        let weight_room = limits.shared_bytes.saturating_sub(other_bytes);
        let tile = TileShape::fitting(matrices, 256, weight_room.min(44 << 10));
        let warps = tile.threads / limits.warp_lanes;
        let bytes_with = |on_tensor_cores: bool, segment_warps: usize, tokens: usize| {
            let bytes_of = |matrix: &&Matrix| match (matrix.format.is_float(), on_tensor_cores) {
                (true, _) => float_rows_bytes(warps, tokens),
                (false, true) => tensor_core_bytes(matrix, segment_warps, tokens),
                (false, false) => {
                    tile.shared_bytes(matrix, tokens) + size_of::<f32>() * tokens * tile.threads
                }
            };
            matrices.iter().map(bytes_of).max().unwrap_or(0)
        };

        let mut segment_warps = warps.min(columns.div_ceil(SEGMENT_COLUMNS));
        while segment_warps > 1 && !limits.has_shared(bytes_with(true, segment_warps, MAX_BLOCK_TOKENS)) {
            segment_warps -= 1;
        }
        let on_tensor_cores = rows > MAX_DP4A_TOKENS;
        let wanted = rows.next_power_of_two();
        let rows_of = |is_float: bool| -> usize {
            matrices
                .iter()
                .filter(|matrix| matrix.format.is_float() == is_float)
                .map(|matrix| matrix.rows)
                .sum()
        };
        let mut tokens = wanted.min(if rows_of(false) >= MANY_QUANTIZED_ROWS {
            MAX_BLOCK_TOKENS
        } else {
            MAX_BLOCK_TOKENS / 2
        });
        while !on_tensor_cores && tokens > 1 && !limits.has_shared(bytes_with(false, segment_warps, tokens)) {
            tokens /= 2;
        }
        ProjectShape {
            threads: tile.threads,
            segment_warps,
            tokens,
            float_tokens: if rows_of(true) >= MANY_FLOAT_ROWS {
                tokens.min(16)
            } else {
                tokens.min(PASS_TOKENS)
            },
            has_token_tiles: on_tensor_cores || tokens < wanted,
            quantized_rows: if on_tensor_cores { 32 } else { tile.rows },
            on_tensor_cores,
            shared_bytes: bytes_with(on_tensor_cores, segment_warps, tokens),
        }
    }
}

/// Each warp's memory holds first its weights, and then 36 floats of sums for each token.
fn tensor_core_bytes(matrix: &Matrix, segment_warps: usize, tokens: usize) -> usize {
    let own_bytes = warp_bytes(matrix.format, matrix.columns, false).max(36 * size_of::<f32>() * tokens);
    segment_warps * own_bytes + codebook_bytes(matrix.format)
}

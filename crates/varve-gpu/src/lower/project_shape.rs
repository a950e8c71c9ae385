//! Chooses how `project.cu` multiplies dense matrices by the rows of a decode step.

use varve_device::Matrix;

use super::skinny::{SEGMENT_COLUMNS, SKINNY_TOKENS, SkinnyShape};
use super::target::TargetLimits;
use super::tile::{TileShape, USUAL_SEGMENT_GROUPS, quant_bytes};

/// The most tokens for which `dp4a` is faster than the tensor cores.
pub const MAX_DP4A_TOKENS: usize = 8;
/// Shared memory that the kernel may need for a codebook.
const MAX_CODEBOOK_BYTES: usize = 10 << 10;

/// The kernel's constants with these names, and its dynamic shared memory.
pub struct ProjectShape {
    /// They set the order in which float weights are summed, so they do not depend on the step's rows.
    pub threads: usize,
    pub tokens: usize,
    pub has_token_tiles: bool,
    pub quantized_rows: usize,
    pub segment_warps: usize,
    pub shared_bytes: usize,
}

impl ProjectShape {
    /// The matrices have the same columns.
    pub fn new(matrices: &[&Matrix], rows: usize, limits: TargetLimits) -> Self {
        // The staged weights get the shared memory that one row of activations and a codebook leave.
        let other_bytes = quant_bytes(matrices[0].columns, USUAL_SEGMENT_GROUPS) + MAX_CODEBOOK_BYTES;
        let weight_room = limits.shared_bytes.saturating_sub(other_bytes);
        let tile = TileShape::fitting(matrices, 256, weight_room.min(44 << 10));
        if rows <= MAX_DP4A_TOKENS {
            Self::with_dp4a(matrices, tile, rows, limits)
        } else {
            Self::with_tensor_cores(matrices, tile.threads, limits)
        }
    }

    fn with_dp4a(matrices: &[&Matrix], tile: TileShape, rows: usize, limits: TargetLimits) -> Self {
        let bytes_with = |tokens: usize| {
            matrices.iter().map(|matrix| tile.shared_bytes(matrix, tokens)).max().unwrap_or(0)
        };
        let wanted = rows.next_power_of_two();
        let mut tokens = wanted;
        while tokens > 1 && !fits(bytes_with(tokens), tokens * tile.threads, limits) {
            tokens /= 2;
        }
        ProjectShape {
            threads: tile.threads,
            tokens,
            has_token_tiles: tokens < wanted,
            quantized_rows: tile.rows,
            segment_warps: 0,
            shared_bytes: bytes_with(tokens),
        }
    }

    fn with_tensor_cores(matrices: &[&Matrix], threads: usize, limits: TargetLimits) -> Self {
        let columns = matrices[0].columns;
        let bytes_with = |segment_warps: usize| {
            let shape = SkinnyShape { row_warps: 1, segment_warps };
            let formats = matrices.iter().map(|matrix| matrix.format).filter(|format| !format.is_float());
            formats.map(|format| shape.shared_bytes(format, columns)).max().unwrap_or(0)
        };
        let warps = threads / limits.warp_lanes;
        // Each warp has a partial sum for each token and each of four float rows.
        let partial_sums = SKINNY_TOKENS * warps * 4;
        let mut segment_warps = warps.min(columns.div_ceil(SEGMENT_COLUMNS));
        while segment_warps > 1 && !fits(bytes_with(segment_warps), partial_sums, limits) {
            segment_warps -= 1;
        }
        ProjectShape {
            threads,
            tokens: SKINNY_TOKENS,
            has_token_tiles: true,
            quantized_rows: 32,
            segment_warps,
            shared_bytes: bytes_with(segment_warps),
        }
    }
}

/// The partial sums are floats in static shared memory.
fn fits(dynamic_bytes: usize, partial_sums: usize, limits: TargetLimits) -> bool {
    let static_bytes = (size_of::<f32>() * partial_sums).max(TargetLimits::STATIC_SHARED_BYTES);
    dynamic_bytes + static_bytes <= limits.shared_bytes
}

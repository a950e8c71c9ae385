//! The shared memory of the skinny GEMM in `skinny.cuh`.

use varve_quant::Format;

use crate::kernels::codebook_bytes;

/// The most tokens that a thread block multiplies.
pub const SKINNY_TOKENS: usize = 16;
/// The columns that a warp multiplies in one step.
pub const SEGMENT_COLUMNS: usize = 256;

/// `WARPS_BY_ROW` and `WARPS_BY_SEGMENT` of a `SkinnyProduct`.
#[derive(Clone, Copy, Debug)]
pub struct SkinnyShape {
    pub row_warps: usize,
    pub segment_warps: usize,
}

impl SkinnyShape {
    /// The power of two, up to 16, at a multiple of which every segment of rows of `columns` values starts.
    pub fn alignment(format: Format, columns: usize) -> usize {
        1 << (bytes_of(format, columns) | bytes_of(format, SEGMENT_COLUMNS) | 16).trailing_zeros()
    }

    /// The size of `SkinnyProduct::Shared`.
    pub fn shared_bytes(self, format: Format, columns: usize) -> usize {
        let weight_planes = if format.has_minima() { 6 } else { 3 };
        let token_planes = if format.has_minima() { 3 } else { 1 };
        let vectors =
            (bytes_of(format, SEGMENT_COLUMNS) + 16 - Self::alignment(format, columns)).div_ceil(16);
        let packed_bytes = 32 * 16 * (vectors | 1) + 64;
        let warp_bytes = packed_bytes + 32 * 80 + 2 * weight_planes * 32 * size_of::<f32>();
        let token_bytes = SKINNY_TOKENS * (SEGMENT_COLUMNS + 16)
            + token_planes * SEGMENT_COLUMNS / 32 * SKINNY_TOKENS * size_of::<f32>();
        let token_buffers = if self.row_warps > 1 { 2 } else { 1 };
        self.segment_warps * (self.row_warps * warp_bytes + token_buffers * token_bytes)
            + codebook_bytes(format).max(16)
    }
}

fn bytes_of(format: Format, values: usize) -> usize {
    values / format.block_values() * format.block_bytes()
}

//! The shared memory of `segment.cuh` and `group_scales.cuh`.

use varve_quant::Format;

/// The columns that a warp multiplies in one step.
pub const SEGMENT_COLUMNS: usize = 256;

/// `WEIGHT_PLANES` and `TOKEN_PLANES` of a `GroupScales`: the factors that a group has in shared memory.
pub struct FactorPlanes {
    pub of_weights: usize,
    pub of_tokens: usize,
}

impl FactorPlanes {
    pub fn new(format: Format, is_exact: bool) -> Self {
        use Format::{Iq1M, Iq2S, Iq2Xs, Nvfp4, Q2K, Q3K, Q6K};
        // `has_split_scales` of the kernels.
        let parts = if matches!(format, Q2K | Q3K | Q6K | Iq2Xs | Iq2S | Iq1M | Nvfp4) { 2 } else { 1 };
        let scales = if !is_exact || format.block_values() == 256 || parts == 2 { parts } else { 0 };
        let minima = if format.has_minima() { parts } else { 0 };
        let block_factors = if is_exact { 1 + usize::from(format.has_minima()) } else { 0 };
        FactorPlanes { of_weights: block_factors + scales + minima, of_tokens: 1 + minima }
    }
}

/// The power of two, up to 16, at a multiple of which every segment of rows of `columns` values starts.
pub fn alignment(format: Format, columns: usize) -> usize {
    1 << (bytes_of(format, columns) | bytes_of(format, SEGMENT_COLUMNS) | 16).trailing_zeros()
}

/// The size of `WarpSegments::WarpShared`.
pub fn warp_bytes(format: Format, columns: usize, is_exact: bool) -> usize {
    let vectors = (bytes_of(format, SEGMENT_COLUMNS) + 16 - alignment(format, columns)).div_ceil(16);
    let packed_bytes = 32 * 16 * (vectors | 1) + 64;
    packed_bytes + 32 * 80 + 2 * FactorPlanes::new(format, is_exact).of_weights * 32 * size_of::<f32>()
}

fn bytes_of(format: Format, values: usize) -> usize {
    values / format.block_values() * format.block_bytes()
}

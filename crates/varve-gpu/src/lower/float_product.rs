//! The shared memory of the products in `float_product.cuh`.

use crate::kernels::float_product::PASS_TOKENS;

/// `FloatProduct::TOKEN_BYTES` for this many columns.
pub fn token_line_bytes(columns: usize) -> usize {
    2 * (columns.div_ceil(32) | 1) * 64
}

/// What a `FloatRows` takes at most, in any format.
pub fn float_rows_bytes(warps: usize, tokens: usize) -> usize {
    warps * tokens.min(PASS_TOKENS) * token_line_bytes(256)
}

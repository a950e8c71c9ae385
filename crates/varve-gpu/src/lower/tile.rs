//! How the blocks of `tile.cuh` cut matrices into rows and segments.

use varve_device::Matrix;

use crate::kernels::codebook_bytes;

const ROW_COUNTS: [usize; 7] = [128, 64, 32, 16, 8, 4, 2];
/// A segment's products wait in registers.
const MAX_SEGMENT_GROUPS: usize = 10;
pub const USUAL_SEGMENT_GROUPS: usize = 8;

/// A block's share of some matrices with rows of one length.
#[derive(Clone, Copy, Debug)]
pub struct TileShape {
    pub rows: usize,
    pub threads: usize,
    /// The groups of a row that one thread multiplies.
    pub segment_groups: usize,
}

impl TileShape {
    /// Float weights are not staged, and a warp takes a row.
    const OF_FLOATS: Self = TileShape { rows: 8, threads: 256, segment_groups: USUAL_SEGMENT_GROUPS };

    /// The most rows, with a thread for each eight groups of each, that stay within both limits.
    pub fn fitting(matrices: &[&Matrix], max_threads: usize, max_bytes: usize) -> Self {
        let quantized = matrices.iter().filter(|matrix| !matrix.format.is_float());
        let Some(widest) = quantized.max_by_key(|matrix| matrix.row_bytes()) else { return Self::OF_FLOATS };
        let segments = widest.columns.div_ceil(32 * USUAL_SEGMENT_GROUPS);
        let fits = |&rows: &usize| {
            rows <= 64 && rows * segments <= max_threads && rows * widest.row_bytes() <= max_bytes
        };
        let rows = ROW_COUNTS.into_iter().find(fits).unwrap_or(1);
        TileShape {
            rows,
            threads: (rows * segments).next_multiple_of(32).max(96),
            segment_groups: USUAL_SEGMENT_GROUPS,
        }
    }

    /// The most rows within `max_bytes`, in as many segments as keep `threads` busy.
    pub fn filling(matrix: &Matrix, threads: usize, max_bytes: usize) -> Self {
        if matrix.format.is_float() {
            return TileShape { threads, ..Self::OF_FLOATS };
        }
        let (groups, block_groups) = (matrix.columns / 32, matrix.format.block_values() / 32);
        let segment_groups = |rows: usize| groups.div_ceil(threads / rows).next_multiple_of(block_groups);
        let fits = |&rows: &usize| {
            rows * matrix.row_bytes() <= max_bytes && segment_groups(rows) <= MAX_SEGMENT_GROUPS
        };
        let rows = ROW_COUNTS.into_iter().find(fits).unwrap_or(1);
        TileShape { rows, threads, segment_groups: segment_groups(rows) }
    }

    /// A whole row for each of `rows` threads, if that many fit `max_bytes`.
    pub fn whole_rows(matrix: &Matrix, rows: usize, max_bytes: usize) -> Option<Self> {
        let fits = !matrix.format.is_float() && rows * matrix.row_bytes() <= max_bytes;
        fits.then_some(TileShape { rows, threads: rows, segment_groups: matrix.columns / 32 })
    }

    /// `Tile::SHARED_BYTES`, and the `SharedQuants` of `tokens` rows.
    pub fn shared_bytes(self, matrix: &Matrix, tokens: usize) -> usize {
        if matrix.format.is_float() {
            return 0;
        }
        (self.rows * matrix.row_bytes() + 160).next_multiple_of(16)
            + codebook_bytes(matrix.format)
            + tokens * quant_bytes(matrix.columns, self.segment_groups)
    }
}

/// One row of `SharedQuants`.
pub fn quant_bytes(columns: usize, segment_groups: usize) -> usize {
    let groups = columns / 32;
    groups.div_ceil(segment_groups) * (32 * segment_groups + 16) + 8 * groups
}

//! A borrowed matrix of stored weights.

use crate::Format;

/// `rows` rows of `columns` values each, one after the other, as a GGUF file holds them.
#[derive(Clone, Copy, Debug)]
pub struct MatrixView<'a> {
    /// How the values are stored.
    pub format: Format,
    /// The length of a product with this matrix.
    pub rows: usize,
    /// The length of a vector that it multiplies; a whole number of blocks.
    pub columns: usize,
    /// Exactly `rows` times [`row_bytes`](Self::row_bytes) bytes, at any alignment.
    pub bytes: &'a [u8],
    /// Multiplies each row's sum.
    pub scale: f32,
    /// Is added after that: a value for each row, or none.
    pub bias: &'a [f32],
}

impl<'a> MatrixView<'a> {
    /// A matrix with neither scale nor bias.
    pub fn new(format: Format, rows: usize, columns: usize, bytes: &'a [u8]) -> Self {
        MatrixView { format, rows, columns, bytes, scale: 1.0, bias: &[] }
    }

    /// Whether it has a scale or a bias.
    pub fn is_affine(&self) -> bool {
        self.scale != 1.0 || !self.bias.is_empty()
    }

    /// Bytes from one row to the next.
    #[inline]
    pub fn row_bytes(&self) -> usize {
        // Block lengths are powers of two, and kernels ask often enough for a division to show.
        (self.columns >> self.format.block_values().trailing_zeros()) * self.format.block_bytes()
    }

    /// The bytes of one row.
    #[inline]
    pub fn row(&self, index: usize) -> &'a [u8] {
        &self.bytes[index * self.row_bytes()..][..self.row_bytes()]
    }

    /// Whether `bytes` is what the format and the shape call for.
    pub fn is_consistent(&self) -> bool {
        self.format.row_bytes(self.columns).and_then(|row| row.checked_mul(self.rows))
            == Some(self.bytes.len())
    }
}

//! Weights as they lie in the model file.

use std::ops::Range;
use std::sync::Arc;

use varve_gguf::Bytes;
use varve_quant::Format;

/// A small weight, decoded when the model is opened.
pub type Vector = Arc<[f32]>;

/// `rows` outputs by `columns` inputs, row after row. `columns` is a whole number of blocks.
#[derive(Clone, Debug)]
pub struct Matrix {
    /// How the values are stored.
    pub format: Format,
    /// Outputs.
    pub rows: usize,
    /// Inputs.
    pub columns: usize,
    /// Exactly `rows * row_bytes()` bytes.
    pub bytes: Bytes,
}

impl Matrix {
    /// Bytes in one row.
    pub fn row_bytes(&self) -> usize {
        self.columns / self.format.block_values() * self.format.block_bytes()
    }

    /// The stored bytes of one row.
    pub fn row(&self, row: usize) -> &[u8] {
        &self.bytes[row * self.row_bytes()..][..self.row_bytes()]
    }

    /// Some of the rows, without a copy.
    pub fn slice_rows(&self, rows: Range<usize>) -> Matrix {
        let bytes = self.bytes.slice(rows.start * self.row_bytes()..rows.end * self.row_bytes());
        Matrix { format: self.format, rows: rows.len(), columns: self.columns, bytes }
    }
}

/// One projection (gate, up or down) of all experts of a layer.
#[derive(Clone, Debug)]
pub struct Experts {
    /// Expert 0's first row up to the last expert's last row.
    pub stack: Matrix,
    /// Rows of one expert.
    pub rows: usize,
    /// Rows from one expert's start to the next one's: more than `rows` where gate and up share a tensor.
    pub stride_rows: usize,
}

impl Experts {
    /// One expert's matrix.
    pub fn expert(&self, expert: usize) -> Matrix {
        self.stack.slice_rows(expert * self.stride_rows..expert * self.stride_rows + self.rows)
    }

    /// One expert's stored bytes.
    pub fn bytes(&self, expert: usize) -> &[u8] {
        &self.stack.bytes[self.offset(expert)..][..self.expert_bytes()]
    }

    /// Where an expert starts in `stack.bytes`.
    pub fn offset(&self, expert: usize) -> usize {
        expert * self.stride_rows * self.stack.row_bytes()
    }

    /// Bytes of one expert's matrix.
    pub fn expert_bytes(&self) -> usize {
        self.rows * self.stack.row_bytes()
    }
}

//! Weights as they lie in the model file.

use std::ops::Range;
use std::sync::Arc;

use varve_gguf::Bytes;
use varve_quant::{Format, MatrixView};

/// A small weight, decoded when the model is opened.
pub type Vector = Arc<[f32]>;

/// What follows the products with a matrix, or with each matrix of a stack: `scale · (W · x) + bias`.
#[derive(Clone, Debug, Default)]
pub struct Affine {
    /// One for each matrix. NVFP4 files have them, since the scales inside its blocks have little range.
    pub scales: Option<Vector>,
    /// `[matrix][row]`.
    pub biases: Option<Vector>,
}

impl Affine {
    /// Whether it leaves a product as it is.
    pub fn is_identity(&self) -> bool {
        self.scales.is_none() && self.biases.is_none()
    }

    /// Gives `weights`, which are matrix `index` of the stack, their scale and bias.
    fn apply_to<'a>(&'a self, index: usize, weights: MatrixView<'a>) -> MatrixView<'a> {
        MatrixView {
            scale: self.scales.as_ref().map_or(1.0, |scales| scales[index]),
            bias: self.biases.as_ref().map_or(&[], |biases| &biases[index * weights.rows..][..weights.rows]),
            ..weights
        }
    }
}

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
    /// A part of every product with it. Tables and hyper-connections have none.
    pub affine: Affine,
}

impl Matrix {
    /// A matrix with neither scale nor bias.
    pub fn new(format: Format, rows: usize, columns: usize, bytes: Bytes) -> Self {
        Matrix { format, rows, columns, bytes, affine: Affine::default() }
    }

    /// The matrix as kernels take it.
    pub fn view(&self) -> MatrixView<'_> {
        self.affine.apply_to(0, MatrixView::new(self.format, self.rows, self.columns, &self.bytes))
    }

    /// Bytes in one row.
    pub fn row_bytes(&self) -> usize {
        self.columns / self.format.block_values() * self.format.block_bytes()
    }

    /// The stored bytes of one row.
    pub fn row(&self, row: usize) -> &[u8] {
        &self.bytes[row * self.row_bytes()..][..self.row_bytes()]
    }

    /// Some of the rows, without a copy of their weights.
    pub fn slice_rows(&self, rows: Range<usize>) -> Matrix {
        let bytes = self.bytes.slice(rows.start * self.row_bytes()..rows.end * self.row_bytes());
        let biases = self.affine.biases.as_ref().map(|biases| biases[rows.clone()].into());
        let affine = Affine { scales: self.affine.scales.clone(), biases };
        Matrix { format: self.format, rows: rows.len(), columns: self.columns, bytes, affine }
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
    /// That of each expert. It is small, so it lies with the dense weights and not in the expert caches.
    pub affine: Affine,
}

impl Experts {
    /// One expert's matrix, whose weights are `bytes`: those of [`Self::bytes`], or a cache's copy of them.
    pub fn view<'a>(&'a self, expert: usize, bytes: &'a [u8]) -> MatrixView<'a> {
        self.affine.apply_to(expert, MatrixView::new(self.stack.format, self.rows, self.stack.columns, bytes))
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

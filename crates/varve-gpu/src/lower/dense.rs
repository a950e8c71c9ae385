//! Products with dense matrices.

use std::collections::BTreeSet;

use varve_device::Matrix;
use varve_quant::Format;

use super::tile::{TileShape, USUAL_SEGMENT_GROUPS, quant_bytes};
use super::{Call, Lowering, MAX_SHARED_BYTES, STATIC_SHARED_BYTES};
use crate::args::{Activations, Address, Output, Part, args, word};
use crate::modules::{Constant, codebook_bytes, variant};

/// Weight rows, and tokens, in a block of the tensor-core kernels.
pub const TILE: usize = 128;
/// Bytes of one operand of such a block in shared memory.
const OPERAND_BYTES: usize = TILE * 144;
/// Matrices in one launch of `project.cu`.
const MAX_PARTS: usize = 6;
/// The most activation rows that share an unpacking in `project.cu`.
const MAX_TOKENS: usize = 8;

/// What a tensor-core product is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Product {
    Dense,
    /// It rounds as an expert must.
    Expert,
    /// It gates the streams at `normed`, and stores the blend of each four.
    Gates {
        streams: usize,
        normed: Address,
    },
}

/// A tensor-core product over `blocks` tiles of tokens.
pub fn gemm(
    label: &'static str,
    format: Format,
    product: Product,
    rows: usize,
    blocks: usize,
    args: Vec<u8>,
) -> Call {
    let (streams, normed, tiles) = match product {
        Product::Gates { streams, normed } => (streams, normed, streams.div_ceil(4) * rows / streams / 32),
        _ => (0, 0, rows.div_ceil(TILE)),
    };
    let (variant, shared_bytes) = if format.is_float() {
        (variant!("gemm_float.cu", FORMAT = format, BLENDED_STREAMS = streams), 3 * OPERAND_BYTES)
    } else {
        // The size of `Shared` in the kernel.
        let scales = 4 * 4 * (TILE + 4) * if format.has_minima() { 9 } else { 4 };
        let exact = product == Product::Expert;
        let variant =
            variant!("gemm_quantized.cu", FORMAT = format, EXACT = exact, BLENDED_STREAMS = streams);
        (variant, 2 * OPERAND_BYTES + scales + codebook_bytes(format).max(16))
    };
    let args = [&args[..], &normed.to_ne_bytes()].concat();
    Call { label, shared_bytes, ..Call::new(variant, "gemm", [tiles, blocks, 1], 256, args) }
}

impl Lowering<'_> {
    /// Room for the input of some dense matrices, in the forms that they read.
    pub(super) fn activations(&mut self, rows: usize, readers: &[&Matrix]) -> Activations {
        let floats = readers.iter().any(|matrix| matrix.format.is_float());
        let quants = readers.iter().any(|matrix| !matrix.format.is_float());
        let (values, halves) = (floats && !self.is_prefill(), floats && self.is_prefill());
        self.activations_as(rows, readers[0].columns, [values, halves, quants])
    }

    pub(super) fn activations_as(
        &mut self,
        rows: usize,
        columns: usize,
        [values, halves, quants]: [bool; 3],
    ) -> Activations {
        // `project.cu` reads whole batches of rows, and `gemm_quantized.cu` whole steps of the last one.
        let (rows, stride) = (rows.next_multiple_of(MAX_TOKENS), columns.next_multiple_of(32));
        let mut take = |wanted: bool, bytes: usize| if wanted { self.work.take(rows * bytes) } else { 0 };
        Activations {
            values: take(values, 4 * stride),
            halves: take(halves, 2 * stride),
            quants: take(quants, stride + 16),
            scales: take(quants, stride / 4),
            stride,
        }
    }

    /// Multiplies by each matrix into one row of joined products, and returns its address and width.
    pub(super) fn project(
        &mut self,
        label: &'static str,
        x: Activations,
        matrices: &[&Matrix],
    ) -> (Address, usize) {
        let (parts, products) = self.side_by_side(matrices);
        self.multiply(label, x, &parts);
        products
    }

    /// Each matrix with its place in one row of joined products, and that row's address and width.
    pub(super) fn side_by_side<'m>(
        &mut self,
        matrices: &[&'m Matrix],
    ) -> (Vec<(&'m Matrix, Output)>, (Address, usize)) {
        let width = matrices.iter().map(|matrix| matrix.rows).sum();
        let products = self.work.words(self.rows * width);
        let mut column = 0;
        let mut parts = Vec::new();
        for &matrix in matrices {
            parts.push((matrix, Output::stored(word(products, column), width)));
            column += matrix.rows;
        }
        (parts, (products, width))
    }

    pub(super) fn multiply(&mut self, label: &'static str, x: Activations, parts: &[(&Matrix, Output)]) {
        if self.is_prefill() {
            return self.multiply_prefill(label, x, parts, 1);
        }
        parts.chunks(MAX_PARTS).for_each(|parts| self.multiply_few_rows(label, x, parts));
    }

    /// With several `splits` of the columns, each one's products follow those of the one before.
    pub(super) fn multiply_prefill(
        &mut self,
        label: &'static str,
        x: Activations,
        parts: &[(&Matrix, Output)],
        splits: usize,
    ) {
        // Matrices that follow each other in memory and in the output are multiplied as one.
        let placed: Vec<_> =
            parts.iter().map(|&(matrix, output)| (self.resident.matrix(matrix), matrix, output)).collect();
        let joined = placed.chunk_by(|(at, a, a_out), (next, b, b_out)| {
            a.format == b.format
                && at + a.bytes.len() as u64 == *next
                && word(a_out.values, a.rows) == b_out.values
        });
        for parts in joined {
            let ((_, matrix, output), rows) = (parts[0], parts.iter().map(|part| part.1.rows).sum());
            let call = self.dense_gemm(label, Product::Dense, x, (matrix, rows), output);
            self.calls.push(Call { grid: [call.grid[0], call.grid[1], splits], ..call });
        }
    }

    /// The product of all prefill rows with `rows` weight rows from the start of `matrix`.
    pub(super) fn dense_gemm(
        &mut self,
        label: &'static str,
        product: Product,
        x: Activations,
        (matrix, rows): (&Matrix, usize),
        output: Output,
    ) -> Call {
        let weights = self.resident.matrix(matrix);
        let args =
            args![0u64, 0u64, weights, output.values, x, output.stride, rows, matrix.columns, self.rows];
        let call = gemm(label, matrix.format, product, rows, self.rows.div_ceil(TILE), args);
        Call { weight_bytes: rows * matrix.row_bytes(), ..call }
    }

    fn multiply_few_rows(&mut self, label: &'static str, x: Activations, parts: &[(&Matrix, Output)]) {
        let matrices: Vec<_> = parts.iter().map(|part| part.0).collect();
        let formats: BTreeSet<_> = matrices.iter().map(|matrix| matrix.format).collect();
        // The rest is for one row of quants, and the largest codebook.
        let room = MAX_SHARED_BYTES
            .saturating_sub(quant_bytes(matrices[0].columns, USUAL_SEGMENT_GROUPS) + (10 << 10));
        let shape = TileShape::fitting(&matrices, 256, room.min(44 << 10));
        let shared_bytes = |tokens: usize| {
            matrices.iter().map(|matrix| shape.shared_bytes(matrix, tokens)).max().unwrap_or(0)
        };
        // Beside them lie the partial sums.
        let fits = |&tokens: &usize| {
            shared_bytes(tokens) + (4 * tokens * shape.threads).max(STATIC_SHARED_BYTES) <= MAX_SHARED_BYTES
        };
        let max_tokens = [MAX_TOKENS, 4, 2].into_iter().find(fits).unwrap_or(1);
        let tokens = self.rows.next_power_of_two().min(max_tokens);
        let float_rows: usize = if tokens == 1 { 2 } else { 4 };

        // Float rows have the longest latency, so their blocks go first.
        let mut ordered = parts.to_vec();
        ordered.sort_by_key(|(matrix, _)| !matrix.format.is_float());
        let mut table = [Part::default(); MAX_PARTS];
        let mut blocks = 0;
        for (part, (matrix, output)) in table.iter_mut().zip(ordered) {
            let (weights, format) = (self.resident.matrix(matrix), matrix.format.id() as usize);
            *part = Part { weights, output, format, rows: matrix.rows, first_block: blocks };
            blocks += matrix.rows.div_ceil(if matrix.format.is_float() { float_rows } else { shape.rows });
        }
        let listed: String = formats.iter().map(|format| format!("X({}) ", format.spelling())).collect();
        let variant = variant!(
            "project.cu",
            COLUMNS = matrices[0].columns,
            FORMATS = listed,
            THREADS = shape.threads,
            QUANTIZED_ROWS = shape.rows,
            FLOAT_ROWS = float_rows,
            TOKENS = tokens,
            REPEATS = tokens == max_tokens,
        );
        let args = args![table, x, parts.len(), self.rows];
        self.calls.push(Call {
            label,
            weight_bytes: matrices.iter().map(|matrix| matrix.bytes.len()).sum(),
            shared_bytes: shared_bytes(tokens),
            ..Call::new(variant, "project", [blocks, 1, 1], shape.threads, args)
        });
    }

    /// Turns `rows` rows of floats into activations: as they are, or as `silu(gate) · up` if `gated`.
    pub(super) fn activate(
        &mut self,
        x: Activations,
        rows: usize,
        (from, stride): (Address, usize),
        width: usize,
        gated: bool,
    ) {
        let factors = if gated { word(from, width) } else { 0 };
        self.row_kernel("activate", [rows, 1], args![from, factors, x, stride, width]);
    }
}

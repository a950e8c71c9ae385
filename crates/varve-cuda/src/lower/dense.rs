//! Products with dense matrices.

use std::collections::BTreeSet;

use varve_device::Matrix;
use varve_quant::Format;

use super::{Call, Lowering};
use crate::args::{Activations, Address, Output, Part, args, word};
use crate::modules::{Constant, codebook_bytes, variant};

/// Weight rows, and tokens, in a block of the tensor-core kernels.
pub const TILE: usize = 128;
/// Bytes of one operand of such a block in shared memory.
const OPERAND_BYTES: usize = TILE * 144;
/// Matrices in one launch of `project.cu`.
const MAX_PARTS: usize = 6;
/// Shared memory that a block may take and still leave room for others on every card.
pub const SHARED_BUDGET: usize = 47 << 10;

/// Shared memory for a warp's copy of some rows: `StagedRows::room` in `rows.cuh`.
pub fn stage_bytes(matrix: &Matrix, rows: usize) -> usize {
    if matrix.format.is_float() { 0 } else { (rows * matrix.row_bytes() + 144).next_multiple_of(16) }
}

/// A tensor-core product over `blocks` tiles of tokens. An `exact` one rounds as an expert must.
pub fn gemm(
    label: &'static str,
    format: Format,
    exact: bool,
    rows: usize,
    blocks: usize,
    args: Vec<u8>,
) -> Call {
    let (variant, shared_bytes) = if format.is_float() {
        (variant!("gemm_float.cu", FORMAT = format), 3 * OPERAND_BYTES)
    } else {
        // The size of `Shared` in the kernel.
        let scales = 4 * ((TILE + 2) * 16 + (TILE + 4) * 8 + if format.has_minima() { TILE * 8 } else { 16 });
        let variant = variant!("gemm_quantized.cu", FORMAT = format, EXACT = exact);
        (variant, 2 * OPERAND_BYTES + scales + codebook_bytes(format).max(16))
    };
    Call { label, shared_bytes, ..Call::new(variant, "gemm", [rows.div_ceil(TILE), blocks, 1], 256, args) }
}

impl Lowering<'_> {
    /// Room for the input of some dense matrices, in the forms that they read.
    pub(super) fn activations(&mut self, rows: usize, readers: &[&Matrix]) -> Activations {
        let floats = readers.iter().any(|matrix| matrix.format.is_float());
        let quants = readers.iter().any(|matrix| !matrix.format.is_float());
        let (values, halves) = (floats && !self.is_prompt(), floats && self.is_prompt());
        self.activations_as(rows, readers[0].columns, [values, halves, quants])
    }

    pub(super) fn activations_as(
        &mut self,
        rows: usize,
        columns: usize,
        [values, halves, quants]: [bool; 3],
    ) -> Activations {
        let stride = columns.next_multiple_of(32);
        let mut take = |wanted: bool, bytes: usize| if wanted { self.work.take(rows * bytes) } else { 0 };
        Activations {
            values: take(values, 4 * stride),
            halves: take(halves, 2 * stride),
            quants: take(quants, stride),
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
        let width = matrices.iter().map(|matrix| matrix.rows).sum();
        let products = self.work.words(self.rows * width);
        let mut column = 0;
        let mut parts = Vec::new();
        for &matrix in matrices {
            parts.push((matrix, Output::stored(word(products, column), width)));
            column += matrix.rows;
        }
        self.multiply(label, x, &parts);
        (products, width)
    }

    pub(super) fn multiply(&mut self, label: &'static str, x: Activations, parts: &[(&Matrix, Output)]) {
        if !self.is_prompt() {
            return parts.chunks(MAX_PARTS).for_each(|parts| self.multiply_few_rows(label, x, parts));
        }
        for (matrix, output) in parts {
            let weights = self.resident.matrix(matrix);
            let args = args![
                0u64,
                0u64,
                weights,
                output.values,
                x,
                output.stride,
                matrix.rows,
                matrix.columns,
                self.rows
            ];
            self.calls.push(gemm(label, matrix.format, false, matrix.rows, self.rows.div_ceil(TILE), args));
        }
    }

    fn multiply_few_rows(&mut self, label: &'static str, x: Activations, parts: &[(&Matrix, Output)]) {
        let columns = parts[0].0.columns;
        // About five groups of 32 weights for each lane.
        let lanes = (columns / 192).next_power_of_two().clamp(8, 32);
        let formats: BTreeSet<_> = parts.iter().map(|(matrix, _)| matrix.format).collect();
        let stage = parts.iter().map(|(matrix, _)| stage_bytes(matrix, 32 / lanes)).max().unwrap_or(0);
        let warps = [8, 4, 2].into_iter().find(|warps| warps * stage <= SHARED_BUDGET).unwrap_or(1);

        // Float rows have the longest latency, so their blocks go first.
        let mut ordered = parts.to_vec();
        ordered.sort_by_key(|(matrix, _)| !matrix.format.is_float());
        let mut table = [Part::default(); MAX_PARTS];
        let mut blocks = 0;
        for (part, (matrix, output)) in table.iter_mut().zip(ordered) {
            let (weights, format) = (self.resident.matrix(matrix), matrix.format.id() as usize);
            *part = Part { weights, output, format, rows: matrix.rows, first_block: blocks };
            blocks += matrix.rows.div_ceil(if matrix.format.is_float() { warps } else { warps * 32 / lanes });
        }
        let listed: String = formats.iter().map(|format| format!("X({}) ", format.spelling())).collect();
        let variant = variant!(
            "project.cu",
            COLUMNS = columns,
            ROW_LANES = lanes,
            WARPS = warps,
            STAGE_BYTES = stage,
            FORMATS = listed
        );
        let kernel = if self.rows == 1 { "project_one" } else { "project_many" };
        let shared_bytes = warps * stage + formats.into_iter().map(codebook_bytes).max().unwrap_or(0);
        let args = args![table, x, parts.len(), self.rows];
        self.calls.push(Call {
            label,
            shared_bytes,
            ..Call::new(variant, kernel, [blocks, 1, 1], 32 * warps, args)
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

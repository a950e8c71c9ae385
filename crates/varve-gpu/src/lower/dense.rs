//! Products with dense matrices.

use std::collections::BTreeSet;

use varve_device::Matrix;

use super::call::Call;
use super::gemm::{GemmKind, TILE, gemm};
use super::lowering::{FloatRows, Lowering};
use super::target::TargetLimits;
use super::tile::{TileShape, USUAL_SEGMENT_GROUPS, quant_bytes};
use crate::kernels::activations::{Activations, Output};
use crate::kernels::gemm::GemmArgs;
use crate::kernels::project::{MAX_PARTS, MatrixPart, PROJECT, ProjectArgs};
use crate::kernels::residual::{ACTIVATE, ActivateArgs};
use crate::kernels::{Address, Constant, NULL, constants, word};

/// The most activation rows that share one dequantization of the weights in `project.cu`.
const MAX_BATCHED_TOKENS: usize = 8;
/// Shared memory that `project.cu` may need for a codebook.
const MAX_CODEBOOK_BYTES: usize = 10 << 10;

/// The forms in which activations are stored, one for each kind of kernel that reads them.
#[derive(Clone, Copy, Default)]
pub struct Forms {
    /// For float weights in decode.
    pub f32: bool,
    /// For float weights in prefill.
    pub f16: bool,
    /// For quantized weights.
    pub int8: bool,
}

/// A matrix, and where its product goes.
pub type Product<'m> = (&'m Matrix, Output);

impl Lowering<'_> {
    /// Room for the input of some dense matrices, in the forms that they read.
    pub fn activations_for(&mut self, rows: usize, readers: &[&Matrix]) -> Activations {
        let has_floats = readers.iter().any(|matrix| matrix.format.is_float());
        let forms = Forms {
            f32: has_floats && !self.is_prefill(),
            f16: has_floats && self.is_prefill(),
            int8: readers.iter().any(|matrix| !matrix.format.is_float()),
        };
        self.activations(rows, readers[0].columns, forms)
    }

    pub fn activations(&mut self, rows: usize, columns: usize, forms: Forms) -> Activations {
        // `project.cu` reads whole batches of rows, and `gemm_quantized.cu` reads a little past the last row.
        let rows = rows.next_multiple_of(MAX_BATCHED_TOKENS);
        let stride = columns.next_multiple_of(32);
        let mut take = |is_wanted: bool, row_bytes: usize| {
            if is_wanted { self.scratch.take(rows * row_bytes) } else { NULL }
        };
        Activations {
            values: take(forms.f32, 4 * stride),
            halves: take(forms.f16, 2 * stride),
            quants: take(forms.int8, stride + 16),
            scales: take(forms.int8, stride / 4),
            stride,
        }
    }

    /// Multiplies `x` by each matrix. Each row of the result holds their products one after the other.
    pub fn project(&mut self, label: &'static str, x: Activations, matrices: &[&Matrix]) -> FloatRows {
        let (products, joined) = self.side_by_side(matrices);
        self.multiply(label, x, &products);
        joined
    }

    /// Takes the room for [`Self::project`], and gives each matrix its columns in it.
    pub fn side_by_side<'m>(&mut self, matrices: &[&'m Matrix]) -> (Vec<Product<'m>>, FloatRows) {
        let stride = matrices.iter().map(|matrix| matrix.rows).sum();
        let joined = FloatRows { address: self.scratch.words(self.rows * stride), stride };
        let mut column = 0;
        let mut products = Vec::new();
        for &matrix in matrices {
            products.push((matrix, joined.skip_columns(column).output()));
            column += matrix.rows;
        }
        (products, joined)
    }

    pub fn multiply(&mut self, label: &'static str, x: Activations, products: &[Product]) {
        if self.is_prefill() {
            self.multiply_prefill(label, x, products, 1);
        } else {
            products.chunks(MAX_PARTS).for_each(|products| self.multiply_decode(label, x, products));
        }
    }

    /// With several `splits` of the columns (split-K), each one's partial products follow those of the one before.
    pub fn multiply_prefill(
        &mut self,
        label: &'static str,
        x: Activations,
        products: &[Product],
        splits: usize,
    ) {
        struct Placed<'m> {
            matrix: &'m Matrix,
            address: Address,
            output: Output,
        }
        let place = |&(matrix, output)| Placed { matrix, address: self.weights.matrix(matrix), output };
        let placed: Vec<_> = products.iter().map(place).collect();
        // Matrices that follow each other in memory and in the output are multiplied as one.
        let are_adjacent = |a: &Placed, b: &Placed| {
            a.matrix.format == b.matrix.format
                && a.address + a.matrix.bytes.len() as u64 == b.address
                && word(a.output.values, a.matrix.rows) == b.output.values
        };
        for adjacent in placed.chunk_by(are_adjacent) {
            let Placed { matrix, output, .. } = adjacent[0];
            let rows = adjacent.iter().map(|part| part.matrix.rows).sum();
            let args = GemmArgs { rows, ..self.gemm_args(x, matrix, output) };
            let mut call = self.dense_gemm(label, GemmKind::Dense, matrix, args);
            call.grid[2] = splits;
            self.calls.push(call);
        }
    }

    /// For the product of all prefill rows with `matrix`.
    pub fn gemm_args(&mut self, x: Activations, matrix: &Matrix, output: Output) -> GemmArgs {
        GemmArgs {
            jobs: NULL,
            inputs: NULL,
            weights: self.weights.matrix(matrix),
            out: output.values,
            x,
            out_stride: output.stride,
            rows: matrix.rows,
            columns: matrix.columns,
            tokens: self.rows,
            normed: NULL,
        }
    }

    /// `args` may cover more rows than `matrix` has, if others of its format follow it in memory.
    pub fn dense_gemm(&self, label: &'static str, kind: GemmKind, matrix: &Matrix, args: GemmArgs) -> Call {
        let call = gemm(label, matrix.format, kind, self.rows.div_ceil(TILE), args);
        Call { weight_bytes: args.rows * matrix.row_bytes(), ..call }
    }

    /// One launch for up to [`MAX_PARTS`] matrices.
    fn multiply_decode(&mut self, label: &'static str, x: Activations, products: &[Product]) {
        let matrices: Vec<_> = products.iter().map(|&(matrix, _)| matrix).collect();
        let columns = matrices[0].columns;
        // The staged weights get the shared memory that one row of activations and a codebook leave.
        let limit = self.limits.shared_bytes;
        let weight_room =
            limit.saturating_sub(quant_bytes(columns, USUAL_SEGMENT_GROUPS) + MAX_CODEBOOK_BYTES);
        let shape = TileShape::fitting(&matrices, 256, weight_room.min(44 << 10));
        let shared_bytes = |tokens: usize| {
            matrices.iter().map(|matrix| shape.shared_bytes(matrix, tokens)).max().unwrap_or(0)
        };
        let fits = |&tokens: &usize| {
            let partial_sum_bytes = 4 * tokens * shape.threads;
            shared_bytes(tokens) + partial_sum_bytes.max(TargetLimits::STATIC_SHARED_BYTES) <= limit
        };
        let max_tokens = [MAX_BATCHED_TOKENS, 4, 2].into_iter().find(fits).unwrap_or(1);
        let tokens = self.rows.next_power_of_two().min(max_tokens);
        let float_rows: usize = if tokens == 1 { 2 } else { 4 };

        // Float rows have the longest latency, so their blocks go first.
        let mut ordered = products.to_vec();
        ordered.sort_by_key(|(matrix, _)| !matrix.format.is_float());
        let mut parts = [MatrixPart::default(); MAX_PARTS];
        let mut blocks = 0;
        for (part, (matrix, output)) in parts.iter_mut().zip(ordered) {
            *part = MatrixPart {
                weights: self.weights.matrix(matrix),
                output,
                format: matrix.format.id() as usize,
                rows: matrix.rows,
                first_block: blocks,
            };
            blocks += matrix.rows.div_ceil(if matrix.format.is_float() { float_rows } else { shape.rows });
        }
        let formats: BTreeSet<_> = matrices.iter().map(|matrix| matrix.format).collect();
        let format_list: String = formats.iter().map(|format| format!("X({}) ", format.spelling())).collect();
        let constants = constants!(
            COLUMNS = columns,
            FORMATS = format_list,
            THREADS = shape.threads,
            QUANTIZED_ROWS = shape.rows,
            FLOAT_ROWS = float_rows,
            TOKENS = tokens,
            REPEATS = tokens == max_tokens,
        );
        let args = ProjectArgs { parts, x, part_count: products.len(), tokens: self.rows };
        self.calls.push(Call {
            label,
            weight_bytes: matrices.iter().map(|matrix| matrix.bytes.len()).sum(),
            shared_bytes: shared_bytes(tokens),
            ..Call::new(PROJECT, constants, [blocks, 1, 1], shape.threads, args)
        });
    }

    /// Stores `width` values of each of the step's rows as activations.
    pub fn convert(&mut self, x: Activations, from: FloatRows, width: usize) {
        let args = ActivateArgs { input: from.address, factors: NULL, x, stride: from.stride, width };
        self.row_kernel(ACTIVATE, [self.rows, 1, 1], args);
    }

    /// Stores `silu(gate) · up` as activations, from `rows` rows that hold `width` gates and then `width` ups.
    pub fn swiglu(&mut self, x: Activations, rows: usize, from: FloatRows, width: usize) {
        let factors = from.skip_columns(width).address;
        let args = ActivateArgs { input: from.address, factors, x, stride: from.stride, width };
        self.row_kernel(ACTIVATE, [rows, 1, 1], args);
    }
}

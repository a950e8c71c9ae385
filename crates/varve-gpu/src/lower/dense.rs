//! Products with dense matrices.

use std::collections::BTreeSet;

use varve_device::{Glu, Matrix};

use super::call::Call;
use super::gemm::{Gemm, GemmKind};
use super::lowering::{FloatRows, Lowering, ROW_THREADS};
use super::project_shape::{MAX_BLOCK_TOKENS, MAX_DP4A_TOKENS, ProjectShape};
use crate::kernels::activations::{Activations, Output};
use crate::kernels::common::GluLimit;
use crate::kernels::gemm::GemmArgs;
use crate::kernels::project::{FLOAT_ROWS, MAX_PARTS, MatrixPart, PROJECT, ProjectArgs};
use crate::kernels::residual::{ACTIVATE, ActivateArgs};
use crate::kernels::{Address, Constant, NULL, constants, word};

/// The forms in which activations are stored, one for each kind of kernel that reads them.
#[derive(Clone, Copy, Default)]
pub struct Forms {
    /// For float weights in decode.
    pub f32: bool,
    /// For float weights in prefill.
    pub f16: bool,
    /// For quantized weights.
    pub int8: bool,
    /// For quantized weights on tensor cores in decode.
    pub int8_by_group: bool,
}

/// A matrix, and where its product goes.
pub type Product<'m> = (&'m Matrix, Output);

/// The argument by which the kernels' `glu` tells the kinds apart.
pub fn glu_limit(glu: Glu) -> GluLimit {
    match glu {
        Glu::Silu => GluLimit::default(),
        Glu::Clamped { limit } => GluLimit { clamp: limit, ..GluLimit::default() },
        Glu::SoftCapped { gate, up } => GluLimit { clamp: 0.0, gate_cap: gate, up_cap: up },
    }
}

impl Constant for GluLimit {
    fn spelling(&self) -> String {
        format!(
            "GluLimit{{{}}}",
            [self.clamp, self.gate_cap, self.up_cap].map(|value| value.spelling()).join(",")
        )
    }
}

impl Lowering<'_> {
    /// Room for the input of some dense matrices, in the forms that they read.
    pub fn activations_for(&mut self, rows: usize, readers: &[&Matrix]) -> Activations {
        self.activations(rows, readers[0].columns, self.forms_for(rows, readers))
    }

    pub fn forms_for(&self, rows: usize, readers: &[&Matrix]) -> Forms {
        let has_floats = readers.iter().any(|matrix| matrix.format.is_float());
        let has_quants = readers.iter().any(|matrix| !matrix.format.is_float());
        let is_wide_decode = !self.is_prefill() && rows > MAX_DP4A_TOKENS;
        Forms {
            f32: has_floats && !self.is_prefill(),
            f16: has_floats && self.is_prefill(),
            int8: has_quants && !is_wide_decode,
            int8_by_group: has_quants && is_wide_decode,
        }
    }

    pub fn activations(&mut self, rows: usize, columns: usize, forms: Forms) -> Activations {
        // `project.cu` reads whole batches of rows, and `gemm_quantized.cu` reads a little past the last row.
        let rows = rows.next_multiple_of(MAX_BLOCK_TOKENS);
        let stride = columns.next_multiple_of(32);
        let mut take = |is_wanted: bool, row_bytes: usize| {
            if is_wanted { self.scratch.take(rows * row_bytes) } else { NULL }
        };
        Activations {
            values: take(forms.f32, 4 * stride),
            halves: take(forms.f16, 2 * stride),
            quants: take(forms.int8, stride + 16),
            scales: take(forms.int8, stride / 4),
            quants_by_group: take(forms.int8_by_group, stride),
            scales_by_group: take(forms.int8_by_group, stride / 4),
            stride,
            rows,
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
                && a.matrix.affine.is_identity()
                && b.matrix.affine.is_identity()
                && a.address + a.matrix.bytes.len() as u64 == b.address
                && word(a.output.values, a.matrix.rows) == b.output.values
        };
        for adjacent in placed.chunk_by(are_adjacent) {
            let Placed { matrix, output, .. } = adjacent[0];
            let rows = adjacent.iter().map(|part| part.matrix.rows).sum();
            let args = GemmArgs { rows, ..self.gemm_args(x, matrix, output) };
            self.dense_gemm(Gemm { label, format: matrix.format, kind: GemmKind::Dense, splits, args });
        }
    }

    /// For the product of all prefill rows with `matrix`.
    pub fn gemm_args(&mut self, x: Activations, matrix: &Matrix, output: Output) -> GemmArgs {
        GemmArgs {
            jobs: NULL,
            inputs: NULL,
            weights: self.weights.matrix(matrix),
            out: output.values,
            affine: self.weights.affine(&matrix.affine),
            x,
            out_stride: output.stride,
            rows: matrix.rows,
            columns: matrix.columns,
            tokens: self.rows,
            normed: NULL,
        }
    }

    pub fn dense_gemm(&mut self, gemm: Gemm) {
        let Gemm { format, args, .. } = gemm;
        let weight_bytes = args.rows * args.columns / format.block_values() * format.block_bytes();
        self.calls.push(Call { weight_bytes, ..gemm.for_tokens(self.limits) });
    }

    /// One launch for up to [`MAX_PARTS`] matrices.
    fn multiply_decode(&mut self, label: &'static str, x: Activations, products: &[Product]) {
        let matrices: Vec<_> = products.iter().map(|&(matrix, _)| matrix).collect();
        let columns = matrices[0].columns;
        let shape = ProjectShape::new(&matrices, self.rows, self.limits);

        // Float rows have the longest latency, so their blocks go first.
        let mut ordered = products.to_vec();
        ordered.sort_by_key(|(matrix, _)| !matrix.format.is_float());
        let mut parts = [MatrixPart::default(); MAX_PARTS];
        let mut row_tiles = 0;
        for (part, (matrix, output)) in parts.iter_mut().zip(ordered) {
            *part = MatrixPart {
                weights: self.weights.matrix(matrix),
                affine: self.weights.affine(&matrix.affine),
                output,
                format: matrix.format.id() as usize,
                rows: matrix.rows,
                first_tile: row_tiles,
            };
            row_tiles += if matrix.format.is_float() {
                matrix.rows.div_ceil(FLOAT_ROWS) * (shape.tokens / shape.float_tokens)
            } else {
                matrix.rows.div_ceil(shape.quantized_rows)
            };
        }
        let formats: BTreeSet<_> = matrices.iter().map(|matrix| matrix.format).collect();
        let format_list: String = formats.iter().map(|format| format!("X({}) ", format.spelling())).collect();
        let constants = constants!(
            COLUMNS = columns,
            FORMATS = format_list,
            IS_AFFINE = matrices.iter().any(|matrix| !matrix.affine.is_identity()),
            THREADS = shape.threads,
            QUANTIZED_ROWS = shape.quantized_rows,
            TOKENS = shape.tokens,
            FLOAT_TOKENS = shape.float_tokens,
            HAS_TOKEN_TILES = shape.has_token_tiles,
            ON_TENSOR_CORES = shape.on_tensor_cores,
            SEGMENT_WARPS = shape.segment_warps,
        );
        let args = ProjectArgs { parts, x, part_count: products.len(), tokens: self.rows };
        self.calls.push(Call {
            label,
            weight_bytes: matrices.iter().map(|matrix| matrix.bytes.len()).sum(),
            shared_bytes: shape.shared_bytes,
            is_spread: shape.on_tensor_cores,
            ..Call::new(
                PROJECT,
                constants,
                [row_tiles * self.rows.div_ceil(shape.tokens), 1, 1],
                shape.threads,
                args,
            )
        });
    }

    /// Stores `width` values of each of the step's rows as activations.
    pub fn convert(&mut self, x: Activations, from: FloatRows, width: usize) {
        let args = ActivateArgs {
            input: from.address,
            factors: NULL,
            x,
            stride: from.stride,
            rows: self.rows,
            width,
            limit: GluLimit::default(),
        };
        self.activate(args);
    }

    /// Stores `glu(gate, up)` as activations, from `rows` rows that hold `width` gates and then `width` ups.
    pub fn glu(&mut self, glu: Glu, x: Activations, rows: usize, from: FloatRows, width: usize) {
        let factors = from.skip_columns(width).address;
        let args = ActivateArgs {
            input: from.address,
            factors,
            x,
            stride: from.stride,
            rows,
            width,
            limit: glu_limit(glu),
        };
        self.activate(args);
    }

    fn activate(&mut self, args: ActivateArgs) {
        let blocks = (args.rows * args.x.stride / 4).div_ceil(ROW_THREADS);
        self.row_kernel(ACTIVATE, [blocks, 1, 1], args);
    }
}

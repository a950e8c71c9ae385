//! Products of float weights and many rows of activations, with one row of weights in each lane.
//!
//! Sixteen registers cannot hold the [`FLOAT_LANES`] partial sums of enough results to keep the multipliers busy.
//! But each partial sum is a matrix product of its own, over every 32nd column: a strand. With both operands
//! packed strand by strand, it takes one register for a vector of rows, and no sum crosses lanes.

use varve_quant::exact::FLOAT_LANES;
use varve_quant::{Format, MatrixView};

use super::vector::Words;
use super::{PANEL_ROWS, PanelSums, prefetch};

/// Rows of activations in a tile, whose sums take twelve vectors of 8 lanes.
const INPUTS: usize = 6;

/// The smallest product that repays the packing of both operands.
const MIN_INPUTS: usize = 12;
const MIN_ROWS: usize = 64;

/// Whether [`PackedProduct`] can multiply these weights with so many rows of activations, and should.
pub(crate) fn is_worth_packing(weights: MatrixView, inputs: usize) -> bool {
    matches!(weights.format, Format::F32 | Format::F16 | Format::Bf16)
        && weights.columns.is_multiple_of(FLOAT_LANES)
        && weights.rows >= MIN_ROWS
        && inputs >= MIN_INPUTS
}

/// The chosen `rows` of `x` as `[tile][strand][step]`. A tile that passes the last row repeats it.
pub(crate) fn pack_inputs(x: &[f32], columns: usize, rows: &[usize], out: &mut Vec<PackedInputs>) {
    let steps = columns / FLOAT_LANES;
    out.resize(rows.len().div_ceil(INPUTS) * columns, PackedInputs::default());
    for (rows, out) in rows.chunks(INPUTS).zip(out.chunks_exact_mut(columns)) {
        let inputs: [&[[f32; FLOAT_LANES]]; INPUTS] = std::array::from_fn(|input| {
            x[rows[input.min(rows.len() - 1)] * columns..][..columns].as_chunks().0
        });
        for step in 0..steps {
            let values = inputs.map(|input| &input[step]);
            for (strand, out) in out[step..].iter_mut().step_by(steps).take(FLOAT_LANES).enumerate() {
                *out = values.map(|values| values[strand]);
            }
        }
    }
}

/// One column of a tile's activations.
pub(crate) type PackedInputs = [f32; INPUTS];

/// A whole panel of weights times packed activations, equal to [`varve_quant::exact::dot_float`].
pub(crate) struct PackedProduct<'a> {
    pub weights: MatrixView<'a>,
    /// The panel that is likely to come next, which is fetched meanwhile.
    pub upcoming: *const u8,
    /// From [`pack_inputs`].
    pub x: &'a [PackedInputs],
    /// Room for the panel as floats, `[strand][step]`.
    pub packed: &'a mut [PanelSums],
    /// One for each row of activations.
    pub sums: &'a mut [PanelSums],
}

/// For vectors of half a panel.
#[inline(always)]
pub(super) fn multiply_packed<V: Words>(product: PackedProduct) {
    let PackedProduct { weights, mut upcoming, x, packed, sums } = product;
    match weights.format {
        Format::F16 => pack_panel::<V, { Format::F16.id() }>(weights, packed),
        Format::Bf16 => pack_panel::<V, { Format::Bf16.id() }>(weights, packed),
        _ => pack_panel::<V, { Format::F32.id() }>(weights, packed),
    }
    let steps = weights.columns / FLOAT_LANES;
    let fetched = weights.bytes.len().div_ceil(sums.len().div_ceil(INPUTS) * FLOAT_LANES);
    let mut strands = [[[V::splat(0.0); 2]; INPUTS]; FLOAT_LANES];
    for (x, sums) in x.chunks_exact(weights.columns).zip(sums.chunks_mut(INPUTS)) {
        for (strand, tile) in strands.iter_mut().enumerate() {
            prefetch(upcoming, fetched);
            upcoming = upcoming.wrapping_add(fetched);
            *tile = multiply_strand(&packed[strand * steps..][..steps], &x[strand * steps..][..steps]);
        }
        for (input, sums) in sums.iter_mut().enumerate() {
            for half in 0..2 {
                sum_strands::<V>(&strands, input, half).store(&mut sums.0[half * V::LANES..]);
            }
        }
    }
}

#[inline(always)]
fn pack_panel<V: Words, const FORMAT: u32>(weights: MatrixView, packed: &mut [PanelSums]) {
    let format = const { Format::from_id(FORMAT).unwrap() };
    let size = format.block_bytes();
    let steps = weights.columns / FLOAT_LANES;
    let row_bytes = weights.columns * size;
    assert!(2 * V::LANES == PANEL_ROWS && weights.bytes.len() == PANEL_ROWS * row_bytes);
    for first in (0..row_bytes / 16).map(|index| index * 16 / size) {
        for half in 0..2 {
            let start = weights.bytes[half * V::LANES * row_bytes + first * size..].as_ptr();
            // SAFETY: these 16 bytes end within their row, in each row of this half of the panel.
            let words = unsafe { V::load_rows(start, row_bytes) };
            for offset in 0..16 / size {
                let word = words[offset * size / 4];
                let column = match (format, offset % 2) {
                    (Format::F16, 0) => word.half_to_float(),
                    (Format::F16, _) => (word >> 16).half_to_float(),
                    (Format::Bf16, 0) => word << 16,
                    (Format::Bf16, _) => word & V::splat_word(0xFFFF_0000),
                    _ => word,
                };
                let place = (first % FLOAT_LANES + offset) * steps + first / FLOAT_LANES;
                column.store(&mut packed[place].0[half * V::LANES..]);
            }
        }
    }
}

#[inline(always)]
fn multiply_strand<V: Words>(weights: &[PanelSums], x: &[PackedInputs]) -> [[V; 2]; INPUTS] {
    let mut tile = [[V::splat(0.0); 2]; INPUTS];
    for (weights, x) in weights.iter().zip(x) {
        let halves = [V::load(&weights.0), V::load(&weights.0[V::LANES..])];
        for ([first, second], &x) in tile.iter_mut().zip(x) {
            *first = halves[0].mul_add(V::splat(x), *first);
            *second = halves[1].mul_add(V::splat(x), *second);
        }
    }
    tile
}

/// [`varve_quant::exact::sum_lanes`] for a vector of rows.
#[inline(always)]
fn sum_strands<V: Words>(strands: &[[[V; 2]; INPUTS]; FLOAT_LANES], input: usize, half: usize) -> V {
    let mut sums = [V::splat(0.0); FLOAT_LANES];
    for (sum, tile) in sums.iter_mut().zip(strands) {
        *sum = tile[input][half];
    }
    for distance in [16, 8, 4, 2, 1] {
        for strand in 0..distance {
            sums[strand] = sums[strand].mul_add(V::splat(1.0), sums[strand + distance]);
        }
    }
    sums[0]
}

//! Products of float weights and `f32` activations, equal to [`varve_quant::exact::dot_float`].

use varve_quant::exact::{FLOAT_LANES, dot_float, sum_lanes};
use varve_quant::{Format, MatrixView, decode};

use super::PanelSums;
use super::vector::{FloatKernel, Floats};

/// Up to a panel of weights times some rows of activations.
pub(crate) struct FloatProduct<'a> {
    pub weights: MatrixView<'a>,
    /// The panel that is likely to come next, which is fetched meanwhile.
    pub upcoming: *const u8,
    pub x: &'a [f32],
    /// The rows of `x` to multiply.
    pub rows: &'a [usize],
    /// One for each of `rows`.
    pub sums: &'a mut [PanelSums],
}

impl FloatKernel for FloatProduct<'_> {
    type Output = ();

    #[inline(always)]
    fn run<V: Floats>(mut self) {
        match self.weights.format {
            Format::F32 => self.multiply::<V, { Format::F32.id() }>(),
            Format::F16 => self.multiply::<V, { Format::F16.id() }>(),
            Format::Bf16 => self.multiply::<V, { Format::Bf16.id() }>(),
            // FP8 serves for tables, which are only looked up.
            format => {
                for (place, row) in
                    (0..self.rows.len()).flat_map(|place| (0..self.weights.rows).map(move |row| (place, row)))
                {
                    self.sums[place].0[row] = dot_float(format, self.weights.row(row), self.input(place));
                }
            }
        }
    }
}

impl<'a> FloatProduct<'a> {
    #[inline(always)]
    fn input(&self, place: usize) -> &'a [f32] {
        &self.x[self.rows[place] * self.weights.columns..][..self.weights.columns]
    }

    /// Covers the product with tiles whose partial sums fill the registers: 32 of them with 16 lanes, else 16.
    #[inline(always)]
    fn multiply<V: Floats, const FORMAT: u32>(&mut self) {
        let mut place = 0;
        while place < self.rows.len() {
            place += match (V::LANES, self.rows.len() - place) {
                (16, 3..) => self.tiles::<V, FORMAT, 4, 3>(place),
                (16, _) => self.tiles::<V, FORMAT, 4, 1>(place),
                (_, 3..) => self.tiles::<V, FORMAT, 1, 3>(place),
                (_, _) => self.tiles::<V, FORMAT, 2, 1>(place),
            };
        }
    }

    /// Multiplies all weights, `ROWS` rows at a time, with `INPUTS` rows of activations from `place` on.
    #[inline(always)]
    fn tiles<V: Floats, const FORMAT: u32, const ROWS: usize, const INPUTS: usize>(
        &mut self,
        place: usize,
    ) -> usize {
        let format = const { Format::from_id(FORMAT).unwrap() };
        let (size, steps) = (format.block_bytes(), self.weights.columns / FLOAT_LANES);
        let inputs: [_; INPUTS] = std::array::from_fn(|input| self.input(place + input));
        for first in (0..self.weights.rows).step_by(ROWS) {
            // A tile that passes the last row repeats it.
            let rows: [_; ROWS] = std::array::from_fn(|row| (first + row).min(self.weights.rows - 1));
            let weights = rows.map(|row| self.weights.row(row));
            let mut partial = [[[V::splat(0.0); FLOAT_LANES / 8]; INPUTS]; ROWS];
            for step in 0..steps {
                if place == 0 {
                    for line in 0..ROWS * FLOAT_LANES * size / 64 {
                        V::prefetch(self.upcoming.wrapping_add(64 * line));
                    }
                    self.upcoming = self.upcoming.wrapping_add(ROWS * FLOAT_LANES * size);
                }
                for part in 0..FLOAT_LANES / V::LANES {
                    let column = step * FLOAT_LANES + part * V::LANES;
                    for (weights, partial) in weights.iter().zip(&mut partial) {
                        // SAFETY: every row has `columns` values, and a whole step ends within them.
                        let stored =
                            unsafe { weights.get_unchecked(column * size..(column + V::LANES) * size) };
                        let w = match format {
                            Format::F16 => V::load_f16(stored),
                            Format::Bf16 => V::load_bf16(stored),
                            _ => V::load_f32(stored),
                        };
                        for (x, partial) in inputs.iter().zip(partial) {
                            // SAFETY: as for the weights.
                            let x = V::load(unsafe { x.get_unchecked(column..column + V::LANES) });
                            partial[part] = w.mul_add(x, partial[part]);
                        }
                    }
                }
            }
            let mut lanes = [[[0.0; FLOAT_LANES]; INPUTS]; ROWS];
            for (lanes, partial) in lanes.as_flattened_mut().iter_mut().zip(partial.as_flattened()) {
                for (lanes, partial) in lanes.chunks_exact_mut(V::LANES).zip(partial) {
                    partial.store(lanes);
                }
            }
            let done = steps * FLOAT_LANES;
            for ((row, weights), lanes) in rows.into_iter().zip(weights).zip(&mut lanes) {
                for ((x, lanes), sums) in inputs.iter().zip(lanes).zip(&mut self.sums[place..]) {
                    if done < x.len() {
                        add_tail(format, &weights[done * size..], &x[done..], lanes);
                    }
                    sums.0[row] = sum_lanes(*lanes);
                }
            }
        }
        INPUTS
    }
}

/// Adds the last columns of a row, which are fewer than the lanes.
#[cold]
fn add_tail(format: Format, stored: &[u8], x: &[f32], lanes: &mut [f32; FLOAT_LANES]) {
    let mut weights = [0.0; FLOAT_LANES];
    decode(format, stored, &mut weights[..x.len()]);
    for ((lane, w), x) in lanes.iter_mut().zip(weights).zip(x) {
        *lane = w.mul_add(*x, *lane);
    }
}

//! Products of float weights and `f32` activations, equal to [`varve_quant::exact::dot_float`].

use varve_quant::exact::{FLOAT_LANES, dot_float};
use varve_quant::{Format, MatrixView};

use super::vector::{FloatKernel, Floats};
use super::{PANEL_ROWS, PanelSums, prefetch};

/// Up to a panel of weights times some rows of activations, or a band of whole panels times one row.
pub(crate) struct FloatProduct<'a> {
    pub weights: MatrixView<'a>,
    /// The panel that is likely to come next, which is fetched meanwhile.
    pub upcoming: *const u8,
    pub x: &'a [f32],
    /// The rows of `x` to multiply.
    pub rows: &'a [usize],
    /// One for each panel and each of `rows`.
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
                for place in 0..self.rows.len() {
                    for row in 0..self.weights.rows {
                        *self.sum(place, row) = dot_float(format, self.weights.row(row), self.input(place));
                    }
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

    #[inline(always)]
    fn sum(&mut self, place: usize, row: usize) -> &mut f32 {
        &mut self.sums[place + row / PANEL_ROWS].0[row % PANEL_ROWS]
    }

    /// Covers the product with tiles whose partial sums fit the registers: 32 of them with 16 lanes, else 16.
    #[inline(always)]
    fn multiply<V: Floats, const FORMAT: u32>(&mut self) {
        let mut place = 0;
        while place < self.rows.len() {
            place += match (V::LANES, self.rows.len() - place) {
                (16, 3..) => self.tiles::<V, FORMAT, 4, 3>(place),
                (16, _) => self.tiles::<V, FORMAT, 4, 1>(place),
                (_, 3..) => self.tiles::<V, FORMAT, 1, 3>(place),
                (_, _) => self.tiles::<V, FORMAT, 3, 1>(place),
            };
        }
    }

    /// Multiplies all weights, a tile at a time, with `INPUTS` rows of activations from `place` on.
    #[inline(always)]
    fn tiles<V: Floats, const FORMAT: u32, const ROWS: usize, const INPUTS: usize>(
        &mut self,
        place: usize,
    ) -> usize {
        let format = const { Format::from_id(FORMAT).unwrap() };
        let size = format.block_bytes();
        let steps = self.weights.columns / FLOAT_LANES;
        let done = steps * FLOAT_LANES;
        let row_bytes = self.weights.columns * size;
        let inputs: [_; INPUTS] = std::array::from_fn(|input| self.input(place + input));
        // For one row of activations, a tile's rows lie far apart, so that each goes on with a stream of its own.
        let tiles = self.weights.rows.div_ceil(ROWS);
        let is_band = V::LANES == 8 && self.rows.len() == 1;
        for index in 0..tiles {
            let rows: [_; ROWS] = std::array::from_fn(|row| {
                // A tile that passes the last row repeats it.
                (if is_band { row * tiles + index } else { index * ROWS + row }).min(self.weights.rows - 1)
            });
            let weights = rows.map(|row| &self.weights.bytes[row * row_bytes..][..row_bytes]);
            let mut tile = Tile::<V, ROWS, INPUTS>([[[V::splat(0.0); _]; _]; _]);
            for step in 0..steps {
                if place == 0 && !is_band {
                    prefetch(self.upcoming, ROWS * FLOAT_LANES * size);
                    self.upcoming = self.upcoming.wrapping_add(ROWS * FLOAT_LANES * size);
                }
                // SAFETY: weights and inputs have `columns` values, and a whole step ends within them.
                unsafe { tile.add(format, weights, inputs, step * FLOAT_LANES) };
            }
            if done < self.weights.columns {
                // The padding's products are -0, which leaves every sum as it is, even a -0.
                let weights = weights.map(|row| padded::<u8, { 4 * FLOAT_LANES }>(&row[done * size..], 0));
                let inputs = inputs.map(|row| padded::<f32, FLOAT_LANES>(&row[done..], -0.0));
                // SAFETY: the padded rows hold a whole step in any format.
                unsafe {
                    tile.add(
                        format,
                        weights.each_ref().map(|row| &row[..]),
                        inputs.each_ref().map(|row| &row[..]),
                        0,
                    )
                };
            }
            for input in 0..INPUTS {
                let sums = tile.sums(input);
                if V::LANES == 16 {
                    self.sums[place + input].0[index * ROWS..][..ROWS].copy_from_slice(&sums[..ROWS]);
                } else {
                    rows.into_iter().zip(sums).for_each(|(row, sum)| *self.sum(place + input, row) = sum);
                }
            }
        }
        INPUTS
    }
}

/// The partial sums of up to four rows of weights with some inputs. Each takes `FLOAT_LANES / V::LANES` vectors.
struct Tile<V, const ROWS: usize, const INPUTS: usize>([[[V; FLOAT_LANES / 8]; INPUTS]; ROWS]);

impl<V: Floats, const ROWS: usize, const INPUTS: usize> Tile<V, ROWS, INPUTS> {
    /// Adds the products of one step: a column for each lane, from `first` on.
    ///
    /// # Safety
    /// All rows must have those columns.
    #[inline(always)]
    unsafe fn add(&mut self, format: Format, weights: [&[u8]; ROWS], inputs: [&[f32]; INPUTS], first: usize) {
        for part in 0..FLOAT_LANES / V::LANES {
            let start = first + part * V::LANES;
            let end = first + (part + 1) * V::LANES;
            let size = format.block_bytes();
            for (weights, partial) in weights.iter().zip(&mut self.0) {
                // SAFETY: the caller vouches for these columns.
                let stored = unsafe { weights.get_unchecked(start * size..end * size) };
                let w = match format {
                    Format::F16 => V::load_f16(stored),
                    Format::Bf16 => V::load_bf16(stored),
                    _ => V::load_f32(stored),
                };
                for (x, partial) in inputs.iter().zip(partial) {
                    // SAFETY: as for the weights.
                    partial[part] = w.mul_add(V::load(unsafe { x.get_unchecked(start..end) }), partial[part]);
                }
            }
        }
    }

    /// [`varve_quant::exact::sum_lanes`] for each row and one input.
    #[inline(always)]
    fn sums(&self, input: usize) -> [f32; 4] {
        let mut rows = [V::splat(0.0); 4];
        let one = V::splat(1.0);
        for (row, partial) in rows.iter_mut().zip(&self.0) {
            let [a, b, c, d] = partial[input];
            *row = if V::LANES == 16 {
                a.mul_add(one, b)
            } else {
                a.mul_add(one, c).mul_add(one, b.mul_add(one, d))
            };
        }
        V::sums(rows)
    }
}

#[cold]
fn padded<T: Copy, const N: usize>(items: &[T], padding: T) -> [T; N] {
    let mut array = [padding; N];
    array[..items.len()].copy_from_slice(items);
    array
}

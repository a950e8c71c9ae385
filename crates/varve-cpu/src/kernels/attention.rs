//! The two products of attention, over chosen rows of a cache.
//!
//! A result depends only on its own query and on the cells, never on the queries computed beside it.

use varve_device::KV_GROUP;

use super::prefetch;
use super::vector::{FloatKernel, Floats};

/// Heads are padded with zeros to a multiple of this many values, which every vector length divides.
pub(crate) const HEAD_ALIGNMENT: usize = 16;

/// Cells that are scored together.
pub(crate) const CELL_BATCH: usize = 4;

/// How many cells ahead the cache is prefetched.
const LOOK_AHEAD: usize = 16;

/// Bytes of a row of `width` values. With 16 bits they are little-endian `f16`. With fewer, the codes come first
/// and then an `f32` scale per group; a byte of 4-bit codes holds value `i` of its group and, above it, value `i + 16`.
pub(crate) const fn row_bytes(width: usize, bits: usize) -> usize {
    width * bits / 8 + if bits == 16 { 0 } else { width / KV_GROUP * 4 }
}

/// The vector of a row that starts at `column`.
#[inline(always)]
fn load<V: Floats, const BITS: usize>(row: &[u8], width: usize, column: usize) -> V {
    if BITS == 16 {
        return V::load_f16(&row[2 * column..2 * (column + V::LANES)]);
    }
    let group = column / KV_GROUP;
    let scale: f32 = bytemuck::pod_read_unaligned(&row[width * BITS / 8 + 4 * group..][..4]);
    let codes = &row[if BITS == 8 { column } else { 16 * group + column % 16 }..][..V::LANES];
    let mut values = [0.0; HEAD_ALIGNMENT];
    for (value, &code) in values.iter_mut().zip(codes) {
        let code = if BITS == 8 {
            i32::from(code as i8)
        } else {
            ((i32::from(code) >> ((column & 16) / 4)) & 15) - 8
        };
        *value = code as f32 * scale;
    }
    V::load(&values[..V::LANES])
}

/// Some rows of a cache.
#[derive(Clone, Copy)]
pub(crate) struct Cells<'a> {
    /// Rows of [`row_bytes`].
    pub cache: &'a [u8],
    pub bits: usize,
    /// A multiple of [`HEAD_ALIGNMENT`].
    pub width: usize,
    /// The chosen rows.
    pub rows: &'a [u32],
}

impl<'a> Cells<'a> {
    /// The length of one query's scores: the number of cells, padded to whole batches.
    pub fn padded_count(&self) -> usize {
        self.rows.len().next_multiple_of(CELL_BATCH)
    }

    /// A cell's bytes. Past the end, the last cell's.
    #[inline(always)]
    fn get<const BITS: usize>(&self, index: usize) -> &'a [u8] {
        let bytes = row_bytes(self.width, BITS);
        &self.cache[self.rows[index.min(self.rows.len() - 1)] as usize * bytes..][..bytes]
    }

    /// Prefetches `columns` values from `column` on, of a cell that comes a while after `index`.
    #[inline(always)]
    fn prefetch<const BITS: usize>(&self, index: usize, column: usize, columns: usize) {
        if let Some(&row) = self.rows.get(index + LOOK_AHEAD) {
            let at = row as usize * row_bytes(self.width, BITS) + column * BITS / 8;
            prefetch(self.cache.as_ptr().wrapping_add(at), row_bytes(columns, BITS));
        }
    }
}

/// `scores[query][cell] = queries[query] · keys[cell]`.
pub(crate) struct Score<'a> {
    pub keys: Cells<'a>,
    /// `[query][width]`.
    pub queries: &'a [f32],
    /// `[query][padded count]`.
    pub scores: &'a mut [f32],
}

impl FloatKernel for Score<'_> {
    type Output = ();

    #[inline(always)]
    fn run<V: Floats>(mut self) {
        match self.keys.bits {
            16 => self.all_queries::<V, 16>(),
            8 => self.all_queries::<V, 8>(),
            _ => self.all_queries::<V, 4>(),
        }
    }
}

impl Score<'_> {
    #[inline(always)]
    fn all_queries<V: Floats, const BITS: usize>(&mut self) {
        let mut done = 0;
        let count = self.queries.len() / self.keys.width;
        while done < count {
            done += match (V::LANES, count - done) {
                (16, 4..) => self.score::<V, BITS, 4>(done),
                (_, 2..) => self.score::<V, BITS, 2>(done),
                _ => self.score::<V, BITS, 1>(done),
            };
        }
    }

    #[inline(always)]
    fn score<V: Floats, const BITS: usize, const QUERIES: usize>(&mut self, first: usize) -> usize {
        let width = self.keys.width;
        let stride = self.keys.padded_count();
        let queries: [_; QUERIES] =
            std::array::from_fn(|query| &self.queries[(first + query) * width..][..width]);
        for cell in (0..stride).step_by(CELL_BATCH) {
            let mut keys = [self.keys.cache; CELL_BATCH];
            for (offset, key) in keys.iter_mut().enumerate() {
                *key = self.keys.get::<BITS>(cell + offset);
                self.keys.prefetch::<BITS>(cell + offset, 0, width);
            }
            let mut partial = [[V::splat(0.0); CELL_BATCH]; QUERIES];
            for column in (0..width / V::LANES).map(|step| step * V::LANES) {
                for (offset, key) in keys.iter().enumerate() {
                    let key = load::<V, BITS>(key, width, column);
                    for (query, partial) in queries.iter().zip(&mut partial) {
                        // SAFETY: a query has `width` values, and this vector ends within them.
                        let query = V::load(unsafe { query.get_unchecked(column..column + V::LANES) });
                        partial[offset] = key.mul_add(query, partial[offset]);
                    }
                }
            }
            for (query, partial) in (first..).zip(partial) {
                self.scores[query * stride + cell..][..CELL_BATCH].copy_from_slice(&V::sums(partial));
            }
        }
        QUERIES
    }
}

/// `out[query] = Σ weights[query][cell] · values[cell]`, in the order of the cells.
pub(crate) struct WeightedValues<'a> {
    pub values: Cells<'a>,
    /// `[query][padded count]`.
    pub weights: &'a [f32],
    /// `[query][width]`.
    pub out: &'a mut [f32],
}

impl FloatKernel for WeightedValues<'_> {
    type Output = ();

    #[inline(always)]
    fn run<V: Floats>(mut self) {
        match self.values.bits {
            16 => self.all_queries::<V, 16>(),
            8 => self.all_queries::<V, 8>(),
            _ => self.all_queries::<V, 4>(),
        }
    }
}

impl WeightedValues<'_> {
    #[inline(always)]
    fn all_queries<V: Floats, const BITS: usize>(&mut self) {
        let mut done = 0;
        let count = self.out.len() / self.values.width;
        while done < count {
            done += match (V::LANES, count - done) {
                (16, 4..) => self.weighted_sums::<V, BITS, 4>(done),
                (_, 2..) => self.weighted_sums::<V, BITS, 2>(done),
                _ => self.weighted_sums::<V, BITS, 1>(done),
            };
        }
    }

    #[inline(always)]
    fn weighted_sums<V: Floats, const BITS: usize, const QUERIES: usize>(&mut self, first: usize) -> usize {
        let mut column = 0;
        while column < self.values.width {
            column += match (self.values.width - column) / V::LANES {
                4.. => self.sum_columns::<V, BITS, QUERIES, 4>(first, column),
                _ => self.sum_columns::<V, BITS, QUERIES, 1>(first, column),
            };
        }
        QUERIES
    }

    #[inline(always)]
    fn sum_columns<V: Floats, const BITS: usize, const QUERIES: usize, const VECTORS: usize>(
        &mut self,
        first: usize,
        column: usize,
    ) -> usize {
        let count = self.values.rows.len();
        let stride = self.values.padded_count();
        let columns = VECTORS * V::LANES;
        let weights: [_; QUERIES] =
            std::array::from_fn(|query| &self.weights[(first + query) * stride..][..count]);
        let mut sums = [[V::splat(0.0); VECTORS]; QUERIES];
        for cell in 0..count {
            self.values.prefetch::<BITS>(cell, column, columns);
            let stored = self.values.get::<BITS>(cell);
            for vector in 0..VECTORS {
                let value = load::<V, BITS>(stored, self.values.width, column + vector * V::LANES);
                for (weights, sums) in weights.iter().zip(&mut sums) {
                    sums[vector] = value.mul_add(V::splat(weights[cell]), sums[vector]);
                }
            }
        }
        for (query, sums) in (first..).zip(sums) {
            let out = &mut self.out[query * self.values.width + column..][..columns];
            for (out, sum) in out.chunks_exact_mut(V::LANES).zip(sums) {
                sum.store(out);
            }
        }
        columns
    }
}

#[cfg(test)]
mod tests {
    use half::f16;
    use varve_quant::random_values;

    use super::*;
    use crate::Isa;

    /// Small integers keep every sum exact, so the order of summation does not show.
    #[test]
    fn attention_products_equal_plain_sums() {
        let integers =
            |count, seed| -> Vec<f32> { random_values(count, seed, 3.0).iter().map(|x| x.round()).collect() };
        let rows = [7, 0, 1, 2, 9, 4, 4, 3, 8];
        let mut failed = Vec::new();
        for (isa, width) in
            Isa::supported().into_iter().flat_map(|isa| [16, 80, 256].map(|width| (isa, width)))
        {
            let stored = integers(10 * width, 4);
            let queries = integers(7 * width, 5);
            let count = 7;
            let cache: Vec<u8> =
                stored.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes()).collect();
            let cells = Cells { cache: &cache, bits: 16, width, rows: &rows };
            let stride = cells.padded_count();
            let cell = |index: usize| &stored[rows[index] as usize * width..][..width];
            let mut scores = vec![0.0; count * stride];
            let mut out = vec![0.0; count * width];
            isa.run(Score { keys: cells, queries: &queries, scores: &mut scores });
            isa.run(WeightedValues { values: cells, weights: &scores, out: &mut out });

            for (index, query) in queries.chunks(width).enumerate() {
                let dot = |key: usize| cell(key).iter().zip(query).map(|(k, q)| k * q).sum();
                let dots: Vec<f32> = (0..rows.len()).map(dot).collect();
                let blend =
                    |column: usize| (0..rows.len()).map(|key| dots[key] * cell(key)[column]).sum::<f32>();
                if scores[index * stride..][..rows.len()] != dots
                    || !(0..width).map(blend).eq(out[index * width..][..width].iter().copied())
                {
                    failed.push(format!("{isa}, width {width}, query {index}"));
                }
            }
        }
        assert!(failed.is_empty(), "{failed:#?}");
    }
}

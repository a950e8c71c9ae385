//! The two products of attention, over chosen rows of an `f16` cache.
//!
//! A result depends only on its own query and on the cells, never on the queries computed beside it.

use super::prefetch;
use super::vector::{FloatKernel, Floats};

/// Heads are padded with zeros to a multiple of this many values, which every vector length divides.
pub(crate) const HEAD_ALIGNMENT: usize = 16;

/// Cells that are scored together.
pub(crate) const CELL_BATCH: usize = 4;

/// How many cells ahead the cache is prefetched.
const LOOK_AHEAD: usize = 16;

/// Some rows of a cache.
#[derive(Clone, Copy)]
pub(crate) struct Cells<'a> {
    /// Rows of `width` little-endian `f16`.
    pub cache: &'a [u8],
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
    fn get(&self, index: usize) -> &'a [u8] {
        &self.cache[self.rows[index.min(self.rows.len() - 1)] as usize * 2 * self.width..][..2 * self.width]
    }

    /// Prefetches `bytes` bytes from `offset` on, of a cell that comes a while after `index`.
    #[inline(always)]
    fn prefetch(&self, index: usize, offset: usize, bytes: usize) {
        if let Some(&row) = self.rows.get(index + LOOK_AHEAD) {
            prefetch(self.cache.as_ptr().wrapping_add(row as usize * 2 * self.width + offset), bytes);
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
        let (mut done, count) = (0, self.queries.len() / self.keys.width);
        while done < count {
            done += match (V::LANES, count - done) {
                (16, 4..) => self.score::<V, 4>(done),
                (_, 2..) => self.score::<V, 2>(done),
                _ => self.score::<V, 1>(done),
            };
        }
    }
}

impl Score<'_> {
    #[inline(always)]
    fn score<V: Floats, const QUERIES: usize>(&mut self, first: usize) -> usize {
        let (width, stride) = (self.keys.width, self.keys.padded_count());
        let queries: [_; QUERIES] =
            std::array::from_fn(|query| &self.queries[(first + query) * width..][..width]);
        for cell in (0..stride).step_by(CELL_BATCH) {
            let mut keys = [self.keys.cache; CELL_BATCH];
            for (offset, key) in keys.iter_mut().enumerate() {
                *key = self.keys.get(cell + offset);
                self.keys.prefetch(cell + offset, 0, 2 * width);
            }
            let mut partial = [[V::splat(0.0); CELL_BATCH]; QUERIES];
            for column in (0..width / V::LANES).map(|step| step * V::LANES) {
                for (offset, key) in keys.iter().enumerate() {
                    // SAFETY: keys and queries have `width` values, and this vector ends within them.
                    let key = V::load_f16(unsafe { key.get_unchecked(2 * column..2 * (column + V::LANES)) });
                    for (query, partial) in queries.iter().zip(&mut partial) {
                        // SAFETY: as for the key.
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
pub(crate) struct Blend<'a> {
    pub values: Cells<'a>,
    /// `[query][padded count]`.
    pub weights: &'a [f32],
    /// `[query][width]`.
    pub out: &'a mut [f32],
}

impl FloatKernel for Blend<'_> {
    type Output = ();

    #[inline(always)]
    fn run<V: Floats>(mut self) {
        let (mut done, count) = (0, self.out.len() / self.values.width);
        while done < count {
            done += match (V::LANES, count - done) {
                (16, 4..) => self.blend::<V, 4>(done),
                (_, 2..) => self.blend::<V, 2>(done),
                _ => self.blend::<V, 1>(done),
            };
        }
    }
}

impl Blend<'_> {
    #[inline(always)]
    fn blend<V: Floats, const QUERIES: usize>(&mut self, first: usize) -> usize {
        let mut column = 0;
        while column < self.values.width {
            column += match (self.values.width - column) / V::LANES {
                4.. => self.blend_columns::<V, QUERIES, 4>(first, column),
                _ => self.blend_columns::<V, QUERIES, 1>(first, column),
            };
        }
        QUERIES
    }

    #[inline(always)]
    fn blend_columns<V: Floats, const QUERIES: usize, const VECTORS: usize>(
        &mut self,
        first: usize,
        column: usize,
    ) -> usize {
        let (count, stride, columns) =
            (self.values.rows.len(), self.values.padded_count(), VECTORS * V::LANES);
        let weights: [_; QUERIES] =
            std::array::from_fn(|query| &self.weights[(first + query) * stride..][..count]);
        let mut sums = [[V::splat(0.0); VECTORS]; QUERIES];
        for cell in 0..count {
            self.values.prefetch(cell, 2 * column, 2 * columns);
            let stored = &self.values.get(cell)[2 * column..][..2 * columns];
            for vector in 0..VECTORS {
                let value = V::load_f16(&stored[2 * vector * V::LANES..]);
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

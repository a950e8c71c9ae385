//! Paged caches of `f16` vectors: keys, values and the indexer's block keys.

use std::ops::Range;

use half::f16;
use half::slice::HalfFloatSliceExt;
use varve_device::DeviceError;

use super::row_mut;
use crate::Isa;
use crate::arena::Lazy;
use crate::kernels::attention::{Cells, HEAD_ALIGNMENT, Score};

/// For each head, pages of `page_entries` vectors. An entry is a token or a block of a sequence.
pub(super) struct Cache {
    heads: Lazy,
    pages: usize,
    page_entries: usize,
    /// The head size with its padding, which stays zero.
    pub width: usize,
}

/// One thread's buffers for scoring a cache.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct Search {
    /// The chosen rows of the cache.
    pub cells: Vec<u32>,
    /// `[query][padded number of cells]`.
    pub scores: Vec<f32>,
    pub order: Vec<u64>,
}

impl Cache {
    pub fn new(
        heads: usize,
        head_size: usize,
        pages: usize,
        page_entries: usize,
    ) -> Result<Self, DeviceError> {
        if u32::try_from(pages.saturating_mul(page_entries)).is_err() {
            return Err(DeviceError::Unsupported(format!("{pages} KV pages are more than can be numbered")));
        }
        let width = head_size.next_multiple_of(HEAD_ALIGNMENT);
        let heads = Lazy::new::<f16>("the KV cache", heads, &[pages, page_entries, width])?;
        Ok(Cache { heads, pages, page_entries, width })
    }

    /// Each head's part of a page.
    pub fn page(&mut self, page: u32) -> impl Iterator<Item = &mut [u8]> {
        self.heads.piece_of_each(page as usize, self.pages)
    }

    fn cell(&self, pages: &[u32], entry: usize) -> usize {
        pages[entry / self.page_entries] as usize * self.page_entries + entry % self.page_entries
    }

    /// Writes an entry of the sequence that has `pages`.
    pub fn store(&mut self, head: usize, pages: &[u32], entry: usize, vector: &[f32]) {
        let cell = self.cell(pages, entry);
        row_mut(self.heads.part_mut::<f16>(head), cell, self.width)[..vector.len()]
            .convert_from_f32_slice(vector);
    }

    /// Appends the rows that hold `entries` of the sequence that has `pages`.
    pub fn locate(&self, pages: &[u32], mut entries: Range<usize>, cells: &mut Vec<u32>) {
        while !entries.is_empty() {
            let count = entries.len().min(self.page_entries - entries.start % self.page_entries);
            let first = self.cell(pages, entries.start) as u32;
            cells.extend(first..first + count as u32);
            entries.start += count;
        }
    }

    pub fn cells<'a>(&'a self, head: usize, rows: &'a [u32]) -> Cells<'a> {
        Cells { cache: self.heads.part(head), width: self.width, rows }
    }

    /// Scores the search's cells for each of the padded `queries`, and returns the length of a row of scores.
    pub fn score(&self, head: usize, queries: &[f32], search: &mut Search) -> usize {
        let keys = self.cells(head, &search.cells);
        search.scores.resize(queries.len() / self.width * keys.padded_count(), 0.0);
        Isa::best().run(Score { keys, queries, scores: &mut search.scores });
        keys.padded_count()
    }
}

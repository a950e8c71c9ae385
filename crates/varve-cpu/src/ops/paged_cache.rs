//! Paged caches of vectors: keys, values and the indexer's block keys.

use std::ops::Range;

use half::f16;
use half::slice::HalfFloatSliceExt;
use varve_device::{DeviceError, KV_GROUP, hadamard};

use super::row_mut;
use crate::Isa;
use crate::arena::{LazyZeroed, StateMemory};
use crate::kernels::attention::{Cells, HEAD_ALIGNMENT, Score, row_bytes};

/// For each head, pages of `page_entries` vectors. An entry is a token or a block of a sequence.
pub(super) struct PagedCache {
    heads: LazyZeroed,
    pages: usize,
    page_entries: usize,
    /// The head size with its padding, which stays zero.
    pub width: usize,
    bits: usize,
}

/// One thread's buffers for scoring a cache.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct ScoreScratch {
    /// The chosen rows of the cache.
    pub cells: Vec<u32>,
    /// `[query][padded number of cells]`.
    pub scores: Vec<f32>,
    pub order: Vec<u64>,
}

impl PagedCache {
    pub fn new(
        heads: usize,
        head_size: usize,
        bits: usize,
        [pages, page_entries]: [usize; 2],
        memory: &mut StateMemory,
    ) -> Result<Self, DeviceError> {
        if u32::try_from(pages.saturating_mul(page_entries)).is_err() {
            return Err(DeviceError::Unsupported(format!("{pages} KV pages are more than can be numbered")));
        }
        let width = head_size.next_multiple_of(HEAD_ALIGNMENT);
        let heads =
            memory.reserve::<u8>("the KV cache", heads, &[pages, page_entries, row_bytes(width, bits)])?;
        Ok(PagedCache { heads, pages, page_entries, width, bits })
    }

    /// Each head's part of a page.
    pub fn page(&mut self, page: u32) -> impl Iterator<Item = &mut [u8]> {
        self.heads.piece_of_each(page as usize, self.pages)
    }

    /// Each head's rows of the `count` entries before `end`, oldest first, in a page that serves as a ring buffer.
    pub fn ring_entries(&mut self, page: usize, end: usize, count: usize) -> impl Iterator<Item = &mut [u8]> {
        let bytes = row_bytes(self.width, self.bits);
        let first = (end + self.page_entries - count) % self.page_entries;
        let unwrapped = count.min(self.page_entries - first);
        self.page(page as u32).flat_map(move |ring| {
            let (newer, older) = ring.split_at_mut(first * bytes);
            [&mut older[..unwrapped * bytes], &mut newer[..(count - unwrapped) * bytes]]
        })
    }

    /// Copies a row of every head.
    pub fn copy(&mut self, heads: usize, from: usize, to: usize) {
        let bytes = row_bytes(self.width, self.bits);
        for head in 0..heads {
            self.heads.part_mut::<u8>(head).copy_within(from * bytes..(from + 1) * bytes, to * bytes);
        }
    }

    /// The row that holds an entry of the sequence that has `pages`.
    pub fn cell(&self, pages: &[u32], entry: usize) -> usize {
        pages[entry / self.page_entries] as usize * self.page_entries + entry % self.page_entries
    }

    pub fn store(&mut self, head: usize, cell: usize, vector: &[f32]) {
        let row = row_mut(self.heads.part_mut::<u8>(head), cell, row_bytes(self.width, self.bits));
        if self.bits == 16 {
            return bytemuck::cast_slice_mut::<_, f16>(row)[..vector.len()].convert_from_f32_slice(vector);
        }
        let (codes, scales) = row.split_at_mut(self.width * self.bits / 8);
        let groups = codes.chunks_exact_mut(KV_GROUP * self.bits / 8).zip(scales.as_chunks_mut().0);
        for (&group, (codes, scale)) in vector.as_chunks().0.iter().zip(groups) {
            *scale = encode(group, codes).to_ne_bytes();
        }
    }

    /// Applies the Hadamard rotation of a 4-bit cache. It is its own inverse, so it serves both to rotate a query like
    /// the stored keys, and to rotate the weighted sum of stored values back.
    pub fn rotate(&self, vectors: &mut [f32]) {
        if self.bits == 4 {
            hadamard(vectors);
        }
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
        Cells { cache: self.heads.part(head), bits: self.bits, width: self.width, rows }
    }

    /// Multiplies each of the padded `queries` with the keys in `scratch.cells`, and returns the stride of the scores.
    pub fn score(&self, head: usize, queries: &[f32], scratch: &mut ScoreScratch) -> usize {
        let keys = self.cells(head, &scratch.cells);
        scratch.scores.resize(queries.len() / self.width * keys.padded_count(), 0.0);
        Isa::best().run(Score { keys, queries, scores: &mut scratch.scores });
        keys.padded_count()
    }
}

/// Fills a group's 32 or 16 bytes of codes as [`KvFormat`](varve_device::KvFormat) says, and returns its scale.
fn encode(mut group: [f32; KV_GROUP], codes: &mut [u8]) -> f32 {
    let is_4_bit = codes.len() < KV_GROUP;
    if is_4_bit {
        hadamard(&mut group);
    }
    // `total_cmp` ranks a NaN highest, so a NaN reaches the scale and is not hidden.
    let extreme = group.into_iter().max_by(|a, b| a.abs().total_cmp(&b.abs())).unwrap_or(0.0);
    let scale = f16::from_f32(if is_4_bit { extreme / -8.0 } else { extreme.abs() / 127.0 }).to_f32();
    let code = |at: usize| if scale == 0.0 { 0 } else { (group[at] / scale).round_ties_even() as i8 };
    let nibble = |at: usize| (code(at).clamp(-8, 7) + 8) as u8;
    for (at, byte) in codes.iter_mut().enumerate() {
        *byte = if is_4_bit { nibble(at) | nibble(at + 16) << 4 } else { code(at) as u8 };
    }
    scale
}

//! Where an attention layer's keys and values lie.

use varve_device::{Attention, KV_GROUP, PAGE_TOKENS};

use super::Lowering;
use crate::args::{Address, Streaming};
use crate::memory::Keeping;

/// One token's keys and values: `CELL_BYTES` in `attention.cuh`.
pub fn cell_bytes(attention: &Attention) -> usize {
    let part = |bits: usize| {
        attention.head_size * bits / 8 + if bits == 16 { 0 } else { 2 * attention.head_size / KV_GROUP }
    };
    attention.kv_heads * attention.kv_format.bits().map(part).iter().sum::<usize>().next_multiple_of(16)
}

impl Lowering<'_> {
    /// The tables of a layer, if its KV is streamed.
    pub fn streaming_of(&mut self, layer: usize, attention: &Attention) -> Option<Streaming> {
        self.layer = layer;
        self.cells(attention).1
    }

    /// The layer's cells in VRAM: all of them, or the slots of a streamed layer.
    pub(super) fn cells(&mut self, attention: &Attention) -> (Address, Option<Streaming>) {
        let bytes = PAGE_TOKENS * cell_bytes(attention);
        let Some((indexer, resident_cells)) = attention.indexer.as_ref().zip(self.tables.resident_cells)
        else {
            return (self.paged("cells", bytes), None);
        };
        let (blocks, slots) = (PAGE_TOKENS / indexer.block_tokens, resident_cells / indexer.block_tokens);
        let slot_of = self.resident.state(
            self.layer,
            "slots of blocks",
            self.spec.pages,
            Keeping::Streamed { bytes, blocks },
        );
        let cells = self.resident.state(self.layer, "cells", slots, Keeping::Passing(bytes / blocks));
        let seen_blocks = if self.is_prefill() { 0 } else { self.rows * (indexer.budget_blocks + 1) };
        let streaming = Streaming {
            host_pages: self.tables.host_pages,
            slot_of,
            clock: self.resident.zeroed(self.layer, "clock", 16 + 8 * slots),
            placed: self.work.words(seen_blocks),
            fetches: self.work.words(2 * seen_blocks),
            counts: self.inputs.kv_counts,
            host_offset: self.resident.host_page_bytes(slot_of),
            slots,
        };
        (cells, Some(streaming))
    }
}

//! The pinned RAM that holds every KV page of a stage's streamed layers.

use std::ops::Range;

use crate::Result;
use crate::driver::{HostBuffer, Stream};
use crate::kernels::{Address, NULL};
use crate::lower::{StageLayout, StreamedKv};

/// Memory is pinned about this much at a time, when a page in it is first used.
const CHUNK_BYTES: usize = 32 << 20;

pub struct HostPages {
    chunks: Vec<Option<HostBuffer>>,
    chunk_pages: usize,
    page_bytes: usize,
}

impl HostPages {
    /// Also empties each streamed layer's cache in VRAM.
    pub fn new(stream: &Stream, stage: &StageLayout) -> Result<Self> {
        for (_, streamed) in stage.state.streamed() {
            stream.fill(streamed.clock, 0, StreamedKv::clock_words(streamed.slots))?;
        }
        forget_cached_blocks(stream, stage, 0..stage.spec.pages)?;
        let page_bytes = stage.state.host_page_bytes;
        let chunk_pages = (CHUNK_BYTES / page_bytes.max(1)).clamp(1, stage.spec.pages);
        let chunks = (0..stage.spec.pages.div_ceil(chunk_pages)).map(|_| None).collect();
        Ok(HostPages { chunks, chunk_pages, page_bytes })
    }

    /// Where the GPU sees a page, which gets its memory here if it has none. Null if no layer is streamed.
    pub fn commit(&mut self, stream: &Stream, stage: &StageLayout, page: u32) -> Result<Address> {
        if self.page_bytes == 0 {
            return Ok(NULL);
        }
        let page = page as usize;
        let first_page = page - page % self.chunk_pages;
        let chunk = match &mut self.chunks[page / self.chunk_pages] {
            Some(chunk) => chunk,
            absent => {
                let pages = self.chunk_pages.min(stage.spec.pages - first_page);
                let chunk = HostBuffer::new(stream.context(), pages * self.page_bytes)?;
                let addresses: Vec<_> = (chunk.address()..).step_by(self.page_bytes).take(pages).collect();
                let entries = stage.tables.host_pages + (first_page * size_of::<Address>()) as u64;
                stream.upload(entries, bytemuck::cast_slice(&addresses))?;
                absent.insert(chunk)
            }
        };
        Ok(chunk.address() + ((page - first_page) * self.page_bytes) as u64)
    }
}

/// Drops the copies in VRAM of the blocks of some pages, whose contents in RAM are new.
pub fn forget_cached_blocks(stream: &Stream, stage: &StageLayout, pages: Range<usize>) -> Result<()> {
    for (_, StreamedKv { slot_of, .. }) in stage.state.streamed() {
        stream.fill(slot_of.item(pages.start), 0, pages.len() * slot_of.item_bytes / 4)?;
    }
    Ok(())
}

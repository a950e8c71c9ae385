//! The pinned memory that holds every KV page of a stage's streamed layers.

use std::ops::Range;

use crate::Result;
use crate::args::{Address, word};
use crate::driver::{HostBuffer, Stream};
use crate::memory::Keeping;
use crate::stage::Stage;

/// Memory is pinned about this much at a time, when a page in it is first used.
const CHUNK_BYTES: usize = 32 << 20;

pub struct HostPages {
    chunks: Vec<Option<HostBuffer>>,
    chunk_pages: usize,
    page_bytes: usize,
}

impl HostPages {
    pub fn new(stream: &Stream, stage: &Stage) -> Result<Self> {
        let page_bytes = stage.resident.host_page_bytes(Address::MAX);
        let chunk_pages = (CHUNK_BYTES / page_bytes.max(1)).clamp(1, stage.spec.pages);
        let chunks = (0..stage.spec.pages.div_ceil(chunk_pages)).map(|_| None).collect();
        forget_slots(stream, stage, 0..stage.spec.pages)?;
        Ok(HostPages { chunks, chunk_pages, page_bytes })
    }

    /// Where the GPU sees a page, which gets its memory here if it has none. 0 if no layer is streamed.
    pub fn commit(&mut self, stream: &Stream, stage: &Stage, page: u32) -> Result<Address> {
        if self.page_bytes == 0 {
            return Ok(0);
        }
        let (index, within) = (page as usize / self.chunk_pages, page as usize % self.chunk_pages);
        let chunk = match &mut self.chunks[index] {
            Some(chunk) => chunk,
            vacant => {
                let first = index * self.chunk_pages;
                let pages = self.chunk_pages.min(stage.spec.pages - first);
                let chunk = HostBuffer::new(stream.context(), pages * self.page_bytes)?;
                let addresses: Vec<_> = (chunk.address()..).step_by(self.page_bytes).take(pages).collect();
                stream.upload(word(stage.tables.host_pages, 2 * first), bytemuck::cast_slice(&addresses))?;
                vacant.insert(chunk)
            }
        };
        Ok(chunk.address() + (within * self.page_bytes) as u64)
    }
}

/// Drops the copies in VRAM of some pages' blocks.
pub fn forget_slots(stream: &Stream, stage: &Stage, pages: Range<usize>) -> Result<()> {
    for &(_, offset, keeping) in &stage.resident.states {
        if let Keeping::Streamed { blocks, .. } = keeping {
            stream.fill(word(stage.resident.base + offset, pages.start * blocks), 0, pages.len() * blocks)?;
        }
    }
    Ok(())
}

//! Streams a chunk's uncached experts through a ring of buffers in VRAM. They do not enter the cache.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::Result;
use crate::driver::{Context, Event, Stream};
use crate::expert_cache::{Expert, ExpertCache, ExpertUploader};
use crate::kernels::{Address, NULL};
use crate::lower::ExpertRing;

/// The size of the staging buffers for experts that are not pinned.
const STAGING_BYTES: usize = 32 << 20;

/// Experts of one layer that share a buffer of the ring.
#[derive(Clone, Debug)]
pub struct ExpertBatch {
    layer: usize,
    /// Each with its address in the ring.
    pub experts: Vec<(Expert, Address)>,
}

/// The events of one buffer of the ring.
struct BufferEvents {
    arrived: Event,
    multiplied: Event,
}

/// The copy stream, and the batches that have been queued but not yet multiplied.
pub struct ExpertStreamer {
    stream: Stream,
    uploader: ExpertUploader,
    events: Vec<BufferEvents>,
    ring: ExpertRing,
    ring_address: Address,
    queued: VecDeque<ExpertBatch>,
    /// How many of the chunk's batches have their copies launched, and how many their products.
    copied: usize,
    released: usize,
}

impl ExpertStreamer {
    /// `experts` are those that can be absent from the cache.
    pub fn new(context: &Arc<Context>, experts: &[Expert]) -> Result<Self> {
        let events = |_| Ok(BufferEvents { arrived: Event::new(context)?, multiplied: Event::new(context)? });
        Ok(ExpertStreamer {
            events: (0..ExpertRing::MAX_BATCHES).map(events).collect::<Result<_>>()?,
            stream: Stream::new(context)?,
            uploader: ExpertUploader::new(context, experts, STAGING_BYTES)?,
            ring: ExpertRing::default(),
            ring_address: NULL,
            queued: VecDeque::new(),
            copied: 0,
            released: 0,
        })
    }

    /// Starts a chunk, and forgets what a failed one has left.
    pub fn begin(&mut self, ring: ExpertRing, address: Address) -> Result<()> {
        self.ring = ring;
        self.ring_address = address;
        self.queued.clear();
        self.copied = 0;
        self.released = 0;
        Ok(self.stream.synchronize()?)
    }

    /// Queues some experts for a layer, in batches of equal size, and starts as many copies as the ring has room for.
    pub fn enqueue(&mut self, cache: &ExpertCache, layer: usize, experts: &[Expert]) -> Result<()> {
        let Some(&Expert { bytes, .. }) = experts.first() else { return Ok(()) };
        let batches = experts.len().div_ceil(self.ring.batch_bytes / bytes);
        for batch in experts.chunks(experts.len().div_ceil(batches)) {
            let buffer = (self.released + self.queued.len()) % self.ring.batches;
            let addresses = (self.ring_address + (buffer * self.ring.batch_bytes) as u64..).step_by(bytes);
            self.queued
                .push_back(ExpertBatch { layer, experts: batch.iter().copied().zip(addresses).collect() });
        }
        self.copy_ahead(cache)
    }

    /// The next batches, as far as they belong to `layer`.
    pub fn batches(&self, layer: usize) -> impl Iterator<Item = &ExpertBatch> {
        self.queued.iter().take_while(move |batch| batch.layer == layer)
    }

    /// Makes `main` wait until the next batch has arrived.
    pub fn acquire(&self, main: &Stream) -> Result<()> {
        Ok(main.wait(&self.events[self.released % self.ring.batches].arrived)?)
    }

    /// Frees that batch's buffer once `main` has done what it has been given so far.
    pub fn release(&mut self, main: &Stream, cache: &ExpertCache) -> Result<()> {
        main.record(&self.events[self.released % self.ring.batches].multiplied)?;
        self.queued.pop_front();
        self.released += 1;
        self.copy_ahead(cache)
    }

    fn copy_ahead(&mut self, cache: &ExpertCache) -> Result<()> {
        while self.copied < self.released + self.queued.len().min(self.ring.batches) {
            let BufferEvents { arrived, multiplied } = &self.events[self.copied % self.ring.batches];
            if self.copied >= self.ring.batches {
                self.stream.wait(multiplied)?;
            }
            let batch = &self.queued[self.copied - self.released];
            self.uploader.upload(&self.stream, &*cache.host, &batch.experts)?;
            self.stream.record(arrived)?;
            self.copied += 1;
        }
        Ok(())
    }
}

impl Drop for ExpertStreamer {
    fn drop(&mut self) {
        // After a failed step, copies may still be reading the host's memory.
        let _ = self.stream.synchronize();
    }
}

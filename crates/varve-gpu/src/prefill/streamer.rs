//! Streams a chunk's uncached experts through a ring of buffers in VRAM. They do not enter the cache.

use std::collections::VecDeque;
use std::sync::Arc;

use varve_device::ExpertHost;

use crate::Result;
use crate::driver::{Context, Event, Stream};
use crate::expert_cache::{Expert, ExpertUploader};
use crate::kernels::{Address, NULL};
use crate::lower::ExpertRing;

/// The size of the staging buffers for experts that are not pinned. It is as far as reads run ahead.
const STAGING_BYTES: usize = 96 << 20;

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
    pub uploader: ExpertUploader,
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
    pub fn new(context: &Arc<Context>, host: &Arc<dyn ExpertHost>, experts: &[Expert]) -> Result<Self> {
        let events = |_| Ok(BufferEvents { arrived: Event::new(context)?, multiplied: Event::new(context)? });
        Ok(ExpertStreamer {
            events: (0..ExpertRing::MAX_BATCHES).map(events).collect::<Result<_>>()?,
            stream: Stream::new(context)?,
            uploader: ExpertUploader::new(context, host, experts, STAGING_BYTES)?,
            ring: ExpertRing::default(),
            ring_address: NULL,
            queued: VecDeque::new(),
            copied: 0,
            released: 0,
        })
    }

    /// Starts a chunk.
    pub fn begin(&mut self, ring: ExpertRing, address: Address) {
        self.ring = ring;
        self.ring_address = address;
        self.copied = 0;
        self.released = 0;
    }

    /// Ends a chunk. After a failed one, copies may still be writing to the ring, whose memory the cache takes back.
    pub fn end(&mut self) -> Result<()> {
        self.queued.clear();
        self.uploader.clear();
        self.uploader.record_file_wait();
        Ok(self.stream.synchronize()?)
    }

    /// Queues some experts for a layer, in batches of equal size, and starts as many copies as the ring has room for.
    pub fn enqueue(&mut self, layer: usize, experts: &[Expert]) -> Result<()> {
        let Some(&Expert { bytes, .. }) = experts.first() else { return Ok(()) };
        let batches = experts.len().div_ceil(self.ring.batch_bytes / bytes);
        for batch in experts.chunks(experts.len().div_ceil(batches)) {
            let buffer = (self.released + self.queued.len()) % self.ring.batches;
            let addresses = (self.ring_address + (buffer * self.ring.batch_bytes) as u64..).step_by(bytes);
            self.queued
                .push_back(ExpertBatch { layer, experts: batch.iter().copied().zip(addresses).collect() });
        }
        self.copy_ahead()
    }

    /// The next batches, as far as they belong to `layer`.
    pub fn batches(&self, layer: usize) -> impl Iterator<Item = &ExpertBatch> {
        self.queued.iter().take_while(move |batch| batch.layer == layer)
    }

    /// Whether all that has been queued has arrived, so that PCIe is idle.
    pub fn has_caught_up(&self) -> Result<bool> {
        Ok(self.copied == self.released + self.queued.len() && self.stream.is_done()?)
    }

    /// Makes `main` wait until the next batch has arrived. If that needs the disk, this thread waits for the reads.
    pub fn acquire(&mut self, main: &Stream) -> Result<()> {
        if self.copied == self.released {
            self.copy_next()?;
        }
        Ok(main.wait(&self.events[self.released % self.ring.batches].arrived)?)
    }

    /// Frees that batch's buffer once `main` has done what it has been given so far.
    pub fn release(&mut self, main: &Stream) -> Result<()> {
        main.record(&self.events[self.released % self.ring.batches].multiplied)?;
        main.flush()?;
        self.queued.pop_front();
        self.released += 1;
        self.copy_ahead()
    }

    /// Starts the copies that the ring has room for, up to the first that would wait for a read.
    fn copy_ahead(&mut self) -> Result<()> {
        let is_pinned = |batch: &ExpertBatch| batch.experts.iter().all(|(expert, _)| expert.is_pinned());
        while self.copied < self.released + self.ring.batches
            && self.queued.get(self.copied - self.released).is_some_and(is_pinned)
        {
            self.copy_next()?;
        }
        self.uploader.start_reads()
    }

    fn copy_next(&mut self) -> Result<()> {
        let BufferEvents { arrived, multiplied } = &self.events[self.copied % self.ring.batches];
        if self.copied >= self.ring.batches {
            self.stream.wait(multiplied)?;
        }
        self.uploader.upload(&self.stream, &self.queued[self.copied - self.released].experts)?;
        self.stream.record(arrived)?;
        self.copied += 1;
        Ok(self.stream.flush()?)
    }
}

//! Streams a prompt's uncached experts through a ring in VRAM, past the cache.

use std::collections::VecDeque;
use std::sync::Arc;

use varve_device::ExpertLayout;

use crate::Result;
use crate::args::Address;
use crate::bounce::Bounce;
use crate::cache::ExpertCache;
use crate::driver::{Context, Event, Stream};
use crate::memory::ALIGNMENT;
use crate::placement::SHORT_PREFILL_ROWS;
use crate::stage::Stage;

const MAX_BATCHES: usize = 5;

/// The ring's size. A batch of experts is copied, and then multiplied, as one.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ring {
    batches: usize,
    batch_bytes: usize,
}

impl Ring {
    /// A long prompt's ring holds what the PCIe link brings while a layer's dense part runs. A short one's only
    /// has to let copies and products overlap.
    pub fn for_prefill(stage: &Stage, rows: usize) -> Self {
        let (batches, wanted) =
            if rows > SHORT_PREFILL_ROWS { (MAX_BATCHES, 128 << 20) } else { (3, 32 << 20) };
        let sizes = stage.moes().map(|(_, moe)| {
            let bytes = ExpertLayout::of(moe).bytes;
            bytes * (wanted / bytes).clamp(1, moe.experts().div_ceil(4))
        });
        Ring { batches, batch_bytes: sizes.max().unwrap_or(0).next_multiple_of(ALIGNMENT) }
    }

    pub fn bytes(&self) -> usize {
        self.batches * self.batch_bytes + ALIGNMENT
    }
}

/// Experts of one layer that share a place in the ring.
#[derive(Clone, Debug)]
pub struct Batch {
    pub layer: usize,
    /// Their numbers in the stage, rising; they lie one after the other from `address` on.
    pub experts: Vec<usize>,
    pub address: Address,
}

/// The copy stream, and the batches that are planned but not yet multiplied.
pub struct Streamer {
    stream: Stream,
    bounce: Bounce,
    /// For each place in the ring: its batch has arrived, and its batch has been multiplied.
    events: Vec<(Event, Event)>,
    ring: Ring,
    base: Address,
    open: VecDeque<Batch>,
    /// Batches since the step began whose copies, and whose products, are on their streams.
    copied: usize,
    released: usize,
}

impl Streamer {
    /// `can_miss` is false if the cache always holds every expert.
    pub fn new(context: &Arc<Context>, cache: &ExpertCache, can_miss: bool) -> Result<Self> {
        let events = (0..MAX_BATCHES)
            .map(|_| Ok((Event::new(context)?, Event::new(context)?)))
            .collect::<Result<_>>()?;
        let stream = Stream::new(context)?;
        let bounce = Bounce::new(context, cache.experts.iter().filter(|_| can_miss), 32 << 20)?;
        Ok(Streamer {
            stream,
            bounce,
            events,
            ring: Ring::default(),
            base: 0,
            open: VecDeque::new(),
            copied: 0,
            released: 0,
        })
    }

    /// Starts a step with its ring at `base`.
    pub fn begin(&mut self, ring: Ring, base: Address) -> Result<()> {
        self.open.clear();
        (self.ring, self.base, self.copied, self.released) = (ring, base, 0, 0);
        Ok(self.stream.synchronize()?)
    }

    /// Adds experts of one layer to the plan, and starts as many copies as the ring has room for.
    pub fn plan(&mut self, cache: &ExpertCache, experts: &[usize]) -> Result<()> {
        let Some(first) = experts.first().map(|&number| cache.experts[number]) else { return Ok(()) };
        let batches = experts.len().div_ceil(self.ring.batch_bytes / first.bytes);
        for experts in experts.chunks(experts.len().div_ceil(batches)) {
            let place = (self.released + self.open.len()) % self.ring.batches;
            let address = self.base + (place * self.ring.batch_bytes) as u64;
            self.open.push_back(Batch { layer: first.layer, experts: experts.to_vec(), address });
        }
        self.copy_ahead(cache)
    }

    /// The next batches, as far as they belong to `layer`.
    pub fn batches(&self, layer: usize) -> impl Iterator<Item = &Batch> {
        self.open.iter().take_while(move |batch| batch.layer == layer)
    }

    /// Makes `main` wait for the next batch.
    pub fn acquire(&self, main: &Stream) -> Result<()> {
        Ok(main.wait(&self.events[self.released % self.ring.batches].0)?)
    }

    /// Frees that batch's place once `main` gets here.
    pub fn release(&mut self, main: &Stream, cache: &ExpertCache) -> Result<()> {
        main.record(&self.events[self.released % self.ring.batches].1)?;
        self.open.pop_front();
        self.released += 1;
        self.copy_ahead(cache)
    }

    fn copy_ahead(&mut self, cache: &ExpertCache) -> Result<()> {
        while self.copied < self.released + self.open.len().min(self.ring.batches) {
            let (arrived, multiplied) = &self.events[self.copied % self.ring.batches];
            if self.copied >= self.ring.batches {
                self.stream.wait(multiplied)?;
            }
            let batch = &self.open[self.copied - self.released];
            let experts = batch.experts.iter().map(|&number| cache.experts[number]);
            let addresses = (batch.address..).step_by(cache.experts[batch.experts[0]].bytes);
            self.bounce.copy(&self.stream, &*cache.host, &experts.zip(addresses).collect::<Vec<_>>())?;
            self.stream.record(arrived)?;
            self.copied += 1;
        }
        Ok(())
    }
}

impl Drop for Streamer {
    fn drop(&mut self) {
        // After a failed step, copies may still be reading the host's memory.
        let _ = self.stream.synchronize();
    }
}

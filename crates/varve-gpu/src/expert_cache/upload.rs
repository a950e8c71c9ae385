//! Copies experts to the GPU: straight from pinned RAM, or through pinned staging buffers from anywhere else.
//!
//! The I/O threads fill the staging buffers ahead of the copies, so the disk and PCIe work at the same time.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use varve_device::slab::{Buffer, Slab, Slot};
use varve_device::{DeviceError, ExpertHost, ExpertId, PendingRead, await_read};

use super::expert::Expert;
use crate::Result;
use crate::driver::{Context, Event, Mapped, Stream};
use crate::kernels::Address;

pub fn read_failed(error: io::Error) -> DeviceError {
    DeviceError::Failed(format!("cannot read experts from the model file: {error}"))
}

pub struct ExpertUploader {
    context: Arc<Context>,
    host: Arc<dyn ExpertHost>,
    staging: Slab,
    /// An expert that is not pinned passes through these three queues: it waits for a buffer, is read into it, and is
    /// copied out of it until the event.
    waiting: VecDeque<ExpertId>,
    reading: VecDeque<(ExpertId, PendingRead)>,
    crossing: VecDeque<(Event, Slot)>,
    spare_events: Vec<Event>,
    /// The time spent in waiting for the file since [`Self::record_file_wait`].
    file_wait: Duration,
}

impl ExpertUploader {
    /// For some of `experts`. Its staging buffers have about `wanted_bytes`, if it can ever need any.
    pub fn new(
        context: &Arc<Context>,
        host: &Arc<dyn ExpertHost>,
        experts: &[Expert],
        wanted_bytes: usize,
    ) -> Result<Self> {
        let is_staged = !host.holds_all() || !experts.iter().all(Expert::is_pinned);
        let bytes = experts.iter().map(|expert| expert.bytes).max().unwrap_or(1);
        let count = if is_staged { (wanted_bytes / bytes).max(2).min(experts.len().div_ceil(4)) } else { 0 };
        let memory = Arc::new(Mapped::new(context, count * bytes)?);
        // SAFETY: the buffers are disjoint parts of the zeroed memory, which the GPU only reads, and only while this
        // holds the buffer in `crossing`.
        let buffer =
            |at: usize| unsafe { Buffer::new(memory.pointer(at * bytes, bytes), bytes, memory.clone()) };
        Ok(ExpertUploader {
            context: Arc::clone(context),
            host: Arc::clone(host),
            staging: Slab::new((0..count).map(buffer).collect()),
            waiting: VecDeque::new(),
            reading: VecDeque::new(),
            crossing: VecDeque::new(),
            spare_events: Vec::new(),
            file_wait: Duration::ZERO,
        })
    }

    /// Announces the next experts that [`upload`](Self::upload) may be given, in their order. Those that are not pinned
    /// are read as staging buffers come free.
    pub fn read_ahead(&mut self, experts: impl Iterator<Item = Expert>) -> Result<()> {
        self.waiting.extend(experts.filter(|expert| !expert.is_pinned()).map(|expert| expert.id));
        self.start_reads()
    }

    /// Takes back the buffers whose copies have ended, and starts further reads into them.
    pub fn start_reads(&mut self) -> Result<()> {
        while let Some((event, _)) = self.crossing.front()
            && event.is_done()?
        {
            self.spare_events.extend(self.crossing.pop_front().map(|(event, _)| event));
        }
        while let Some(&expert) = self.waiting.front()
            && let Some(buffer) = self.staging.take()
        {
            self.waiting.pop_front();
            self.reading.push_back((expert, self.host.read(expert, buffer)));
        }
        Ok(())
    }

    /// Waits until an expert is in a staging buffer. Those that were announced before it are skipped.
    fn await_staged(&mut self, wanted: ExpertId) -> Result<Slot> {
        if !self.reading.iter().any(|&(expert, _)| expert == wanted) {
            match self.waiting.iter().position(|&expert| expert == wanted) {
                Some(skipped) => drop(self.waiting.drain(..skipped)),
                None => self.waiting.push_front(wanted),
            }
        }
        loop {
            self.start_reads()?;
            match self.reading.pop_front() {
                Some((expert, read)) if expert == wanted => return await_read(read).map_err(read_failed),
                // Its buffer is free only once the read has ended.
                Some((_, read)) => drop(await_read(read)),
                None => {
                    self.crossing.front().expect("a buffer that is not free is in use").0.synchronize()?
                }
            }
        }
    }

    /// Starts the copies of some experts of one size, each to its address. It waits for those that are not pinned.
    pub fn upload(&mut self, stream: &Stream, experts: &[(Expert, Address)]) -> Result<()> {
        let are_adjacent = |(a, a_to): &(Expert, Address), (b, b_to): &(Expert, Address)| {
            a.is_pinned()
                && a.host_address + a.bytes as u64 == b.host_address
                && a_to + a.bytes as u64 == *b_to
        };
        let bytes: usize = experts.iter().map(|(expert, _)| expert.bytes).sum();
        self.host.meter().record(|sum| sum.to_vram_bytes += bytes as u64);
        for joined in experts.chunk_by(are_adjacent) {
            let (expert, to) = joined[0];
            if expert.is_pinned() {
                stream.copy(to, expert.host_address, joined.len() * expert.bytes)?;
                continue;
            }
            let idle_since = Instant::now();
            let buffer = self.await_staged(expert.id)?;
            if !expert.is_in_ram {
                self.file_wait += idle_since.elapsed();
            }
            let event = self.spare_events.pop().map_or_else(|| Event::blocking(&self.context), Ok)?;
            // SAFETY: the buffer stays in `crossing` until the event after this copy.
            let copied = unsafe { stream.copy_to_device(to, buffer.as_ptr(), expert.bytes) };
            let recorded = stream.record(&event);
            self.crossing.push_back((event, buffer));
            copied.and(recorded)?;
        }
        Ok(())
    }

    /// Enters the uploads' waits for the file in the stage's meter. That is for an owner whose step waits with them.
    pub fn record_file_wait(&mut self) {
        self.host.meter().record(|sum| sum.file_wait += std::mem::take(&mut self.file_wait));
    }

    /// Forgets the experts that were announced and not uploaded.
    pub fn clear(&mut self) {
        self.waiting.clear();
        self.reading.drain(..).for_each(|(_, read)| drop(await_read(read)));
    }
}

impl Drop for ExpertUploader {
    fn drop(&mut self) {
        self.clear();
        for (event, _) in &self.crossing {
            // A failure here was reported by the step that met it.
            let _ = event.synchronize();
        }
    }
}

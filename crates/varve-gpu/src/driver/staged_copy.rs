//! Copies between the GPU and pageable memory, through pinned staging buffers.
//!
//! One core copies at a fifth of the PCIe rate, and slower still into fresh pages. So a large copy, such as a saved
//! state or the residual between two stages, is cut into chunks, which several threads take in turn.

use std::sync::{Arc, Mutex, PoisonError};
use std::{panic, thread};

use super::{Context, Mapped, Result, Stream};

const LANES: usize = 6;
/// Small enough for a chunk to stay in the CPU's cache between the PCIe transfer and the CPU's own copy.
const MAX_CHUNK_BYTES: usize = 2 << 20;

/// A range of the GPU's memory. A copy gathers several into one slice on the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub address: u64,
    pub bytes: usize,
}

/// One thread's stream and staging buffer. The many small extents of a chunk are gathered in the buffer, so that they
/// need only one synchronization.
struct Lane {
    stream: Stream,
    buffer: Mapped,
}

/// Copies on streams of its own, so the caller must first wait for any kernel that uses the memory.
pub struct Copier {
    lanes: Vec<Lane>,
    chunk_bytes: usize,
}

impl Copier {
    pub fn new(context: &Arc<Context>, longest_copy: usize) -> Result<Self> {
        let chunk_bytes = longest_copy.clamp(1, MAX_CHUNK_BYTES);
        let lane = |_| Ok(Lane { stream: Stream::new(context)?, buffer: Mapped::new(context, chunk_bytes)? });
        Ok(Copier { lanes: (0..LANES).map(lane).collect::<Result<_>>()?, chunk_bytes })
    }

    /// Fills each slice with its extents, one after the other.
    pub fn download(&mut self, copies: &mut [(Vec<Extent>, &mut [u8])]) -> Result<()> {
        let mut chunks = Vec::new();
        for (extents, copy) in copies {
            let starts = (0..).step_by(self.chunk_bytes);
            chunks.extend(
                starts.zip(copy.chunks_mut(self.chunk_bytes)).map(|(start, chunk)| (&*extents, start, chunk)),
            );
        }
        self.share(chunks, |Lane { stream, buffer }, (extents, start, chunk)| {
            for (offset, extent) in overlaps(extents, start, chunk.len()) {
                stream.copy(buffer.address(offset), extent.address, extent.bytes)?;
            }
            stream.synchronize()?;
            buffer.read_into(0, chunk);
            Ok(())
        })
    }

    /// Spreads each slice over its extents. No two copies may go to one place.
    pub fn upload(&mut self, copies: &[(Vec<Extent>, &[u8])]) -> Result<()> {
        let mut chunks = Vec::new();
        for (extents, copy) in copies {
            let starts = (0..).step_by(self.chunk_bytes);
            chunks.extend(
                starts.zip(copy.chunks(self.chunk_bytes)).map(|(start, chunk)| (extents, start, chunk)),
            );
        }
        self.share(chunks, |Lane { stream, buffer }, (extents, start, chunk)| {
            buffer.write(0, chunk);
            for (offset, extent) in overlaps(extents, start, chunk.len()) {
                stream.copy(extent.address, buffer.address(offset), extent.bytes)?;
            }
            stream.synchronize()
        })
    }

    /// Runs `copy` on every chunk, with as many lanes at once as there is work for.
    fn share<P: Send>(
        &mut self,
        chunks: Vec<P>,
        copy: impl Fn(&mut Lane, P) -> Result<()> + Sync,
    ) -> Result<()> {
        let count = chunks.len().min(LANES);
        let chunks = Mutex::new(chunks.into_iter());
        let next = || chunks.lock().unwrap_or_else(PoisonError::into_inner).next();
        let work = &|lane: &mut Lane| std::iter::from_fn(next).try_for_each(|chunk| copy(lane, chunk));
        let Some((own, others)) = self.lanes[..count].split_first_mut() else { return Ok(()) };
        thread::scope(|scope| {
            // A lane that gets no thread leaves its share to the others.
            let start = |lane| thread::Builder::new().spawn_scoped(scope, move || work(lane)).ok();
            let helpers: Vec<_> = others.iter_mut().filter_map(start).collect();
            let done = work(own);
            let mut results = helpers
                .into_iter()
                .map(|helper| helper.join().unwrap_or_else(|cause| panic::resume_unwind(cause)));
            done.and(results.try_for_each(|result| result))
        })
    }
}

/// Clips the extents to the chunk `start..start + length` of their concatenation. Each comes with its offset in that
/// chunk.
fn overlaps(extents: &[Extent], start: usize, length: usize) -> impl Iterator<Item = (usize, Extent)> {
    let mut extent_end = 0;
    extents.iter().filter_map(move |&Extent { address, bytes }| {
        let extent_start = extent_end;
        extent_end += bytes;
        let shared = extent_start.max(start)..extent_end.min(start + length);
        let address = address + (shared.start - extent_start) as u64;
        (!shared.is_empty()).then(|| (shared.start - start, Extent { address, bytes: shared.len() }))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn extent(address: u64, bytes: usize) -> Extent {
        Extent { address, bytes }
    }

    #[test]
    fn an_extent_may_span_several_chunks() {
        let extents = [extent(100, 8), extent(1000, 128), extent(500, 4)];
        let chunk = |start| overlaps(&extents, start, 64).collect::<Vec<_>>();
        assert_eq!(chunk(0), [(0, extent(100, 8)), (8, extent(1000, 56))]);
        assert_eq!(chunk(64), [(0, extent(1056, 64))]);
        assert_eq!(chunk(128), [(0, extent(1120, 8)), (8, extent(500, 4))]);
    }

    #[test]
    #[ignore = "needs a GPU or tools/cuda-sim/run"]
    fn the_lanes_bring_every_chunk_to_its_place() {
        let context = Context::open(0).unwrap();
        let mut copier = Copier::new(&context, 24).unwrap();
        let memory = Mapped::new(&context, 250).unwrap();
        let bytes: Vec<u8> = (0..250).collect();
        let swapped = vec![extent(memory.address(100), 150), extent(memory.address(0), 100)];
        copier.upload(&[(swapped.clone(), &bytes)]).unwrap();
        assert_eq!(memory.read::<u8>(0, 250), [&bytes[150..], &bytes[..150]].concat());
        let mut first = [0; 150];
        let mut second = [0; 100];
        copier.download(&mut [(vec![swapped[0]], &mut first), (vec![swapped[1]], &mut second)]).unwrap();
        assert_eq!([&first[..], &second].concat(), bytes);
    }
}

//! Copies between the GPU and ordinary memory, through pinned buffers.
//!
//! One core copies at a fifth of the PCIe link's rate, and slower still into fresh pages. So a conversation, or a chunk
//! between two stages, is cut into pieces, which several lanes take in turn.

use std::sync::{Arc, Mutex, PoisonError};
use std::{panic, thread};

use crate::Result;
use crate::args::Address;
use crate::driver::{Context, Stream};
use crate::memory::Mapped;

const LANES: usize = 6;
/// Few enough to stay in the CPU's cache between the PCIe link's copy and its own.
const MAX_PIECE_BYTES: usize = 2 << 20;

/// The address and length of each piece of the GPU's memory in a copy, in order.
pub type Parts = Vec<(Address, usize)>;

/// Gathers a piece's many small parts in pinned memory, so that they share one wait.
struct Lane {
    stream: Stream,
    buffer: Mapped,
}

/// It has streams of its own, so the GPU must be done with what it copies.
pub struct Copier {
    lanes: Vec<Lane>,
    piece_bytes: usize,
}

impl Copier {
    pub fn new(context: &Arc<Context>, longest_copy: usize) -> Result<Self> {
        let piece_bytes = longest_copy.clamp(1, MAX_PIECE_BYTES);
        let lane = |_| Ok(Lane { stream: Stream::new(context)?, buffer: Mapped::new(context, piece_bytes)? });
        Ok(Copier { lanes: (0..LANES).map(lane).collect::<Result<_>>()?, piece_bytes })
    }

    pub fn save(&mut self, copies: &mut [(Parts, &mut [u8])]) -> Result<()> {
        let size = self.piece_bytes;
        let pieces = copies.iter_mut().flat_map(|(parts, copy)| {
            let parts = &*parts;
            (0..).step_by(size).zip(copy.chunks_mut(size)).map(move |(first, piece)| (parts, first, piece))
        });
        self.share(pieces.collect(), |Lane { stream, buffer }, (parts, first, piece)| {
            for (gpu, at, bytes) in overlaps(parts, first, piece.len()) {
                stream.copy(buffer.address(at), gpu, bytes)?;
            }
            stream.synchronize()?;
            piece.copy_from_slice(buffer.slice(0, piece.len()));
            Ok(())
        })
    }

    /// No two copies may go to one place.
    pub fn restore(&mut self, copies: &[(Parts, &[u8])]) -> Result<()> {
        let size = self.piece_bytes;
        let pieces = copies.iter().flat_map(|(parts, copy)| {
            (0..).step_by(size).zip(copy.chunks(size)).map(move |(first, piece)| (parts, first, piece))
        });
        self.share(pieces.collect(), |Lane { stream, buffer }, (parts, first, piece)| {
            buffer.write(0, piece);
            for (gpu, at, bytes) in overlaps(parts, first, piece.len()) {
                stream.copy(gpu, buffer.address(at), bytes)?;
            }
            Ok(stream.synchronize()?)
        })
    }

    fn share<P: Send>(
        &mut self,
        pieces: Vec<P>,
        copy: impl Fn(&mut Lane, P) -> Result<()> + Sync,
    ) -> Result<()> {
        let (count, pieces) = (pieces.len().min(LANES), Mutex::new(pieces.into_iter()));
        let next = || pieces.lock().unwrap_or_else(PoisonError::into_inner).next();
        let work = &|lane: &mut Lane| std::iter::from_fn(next).try_for_each(|piece| copy(lane, piece));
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

/// What the parts have in a piece of their copy: the address, the offset in the piece, and the length.
fn overlaps(
    parts: &[(Address, usize)],
    first: usize,
    length: usize,
) -> impl Iterator<Item = (Address, usize, usize)> {
    let mut next = 0;
    parts.iter().filter_map(move |&(address, bytes)| {
        let at = next;
        next += bytes;
        let (start, end) = (at.max(first), next.min(first + length));
        (start < end).then(|| (address + (start - at) as u64, start - first, end - start))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_part_may_span_several_pieces() {
        let piece = |first| overlaps(&[(100, 8), (1000, 128), (500, 4)], first, 64).collect::<Vec<_>>();
        assert_eq!(piece(0), [(100, 0, 8), (1000, 8, 56)]);
        assert_eq!(piece(64), [(1056, 0, 64)]);
        assert_eq!(piece(128), [(1120, 0, 8), (500, 8, 4)]);
    }

    #[test]
    #[ignore = "needs a GPU or tools/cuda-sim/run"]
    fn the_lanes_bring_every_piece_to_its_place() {
        let context = Context::open(0).unwrap();
        let (mut copier, mut gpu) = (Copier::new(&context, 24).unwrap(), Mapped::new(&context, 250).unwrap());
        let bytes: Vec<u8> = (0..250).collect();
        let swapped = vec![(gpu.address(100), 150), (gpu.address(0), 100)];
        copier.restore(&[(swapped.clone(), &bytes)]).unwrap();
        assert_eq!(gpu.slice::<u8>(0, 250), [&bytes[150..], &bytes[..150]].concat());
        let (mut first, mut second) = ([0; 150], [0; 100]);
        copier.save(&mut [(vec![swapped[0]], &mut first), (vec![swapped[1]], &mut second)]).unwrap();
        assert_eq!([&first[..], &second].concat(), bytes);
    }
}

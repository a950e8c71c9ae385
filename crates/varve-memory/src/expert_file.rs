//! The SSD tier: reads experts from the model's file. An expert is three ranges of it: gate, up and down.
//!
//! The file is only read at positions, never through its mapping. So none of it counts as the process's memory, and a
//! file that shrinks gives an error rather than a signal.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, OnceLock};
use std::{io, slice};

use varve_device::slab::{Lease, Slot};
use varve_device::{ExpertId, ExpertLayout, ExpertSetId, Moe, PendingRead, Program, TierMeter};

use crate::IoPool;

/// The threads that read experts, which is the depth of the disk's queue. An NVMe SSD needs 8 to 16.
pub const EXPERT_READERS: usize = 16;
/// The most that one thread reads at a time. A single miss then keeps several threads busy, and arrives sooner.
const PIECE_BYTES: usize = 144 << 10;

/// A range of one of an expert's matrices.
#[derive(Clone, Copy)]
struct Piece {
    /// 0 for gate, 1 for up and 2 for down.
    matrix: usize,
    in_matrix: usize,
    /// Where it goes in the [`ExpertLayout`].
    in_expert: usize,
    bytes: usize,
}

fn pieces(moe: &Moe) -> impl Iterator<Item = Piece> {
    ExpertLayout::of(moe).parts(moe).into_iter().enumerate().flat_map(|(matrix, (start, part))| {
        let all = part.expert_bytes();
        let size = all.div_ceil(all.div_ceil(PIECE_BYTES));
        let piece =
            move |at| Piece { matrix, in_matrix: at, in_expert: start + at, bytes: size.min(all - at) };
        (0..all).step_by(size).map(piece)
    })
}

/// Reads a model's experts on the I/O threads.
#[derive(Clone)]
pub struct ExpertFile {
    pub program: Arc<Program>,
    pub threads: IoPool,
    /// Whether reads bypass the page cache, which would only hold second copies of what RAM holds.
    pub is_direct: bool,
    pub meter: Arc<TierMeter>,
}

impl ExpertFile {
    fn read_piece(&self, expert: ExpertId, piece: Piece, out: &mut [u8]) -> io::Result<()> {
        let moe = self.program.expert_set(expert.set);
        let part = [&moe.gate, &moe.up, &moe.down][piece.matrix];
        let offset = part.offset(expert.index) + piece.in_matrix;
        let bytes = &part.stack.bytes;
        if self.is_direct { bytes.read_direct_at(offset, out) } else { bytes.read_at(offset, out) }
    }

    /// Reads many experts of a set, each into its slot, and waits for them.
    pub fn read_all(&self, set: ExpertSetId, experts: &mut [(usize, Slot)]) -> io::Result<()> {
        // Each thread takes neighbouring slots, so that no two wait for the same fresh page.
        let shares = experts.chunks_mut(experts.len().div_ceil(EXPERT_READERS).max(1)).collect();
        self.threads.try_for_each(shares, |share| {
            for (index, slot) in share {
                for piece in pieces(self.program.expert_set(set)) {
                    let out = &mut slot[piece.in_expert..][..piece.bytes];
                    self.read_piece(ExpertId { set, index: *index }, piece, out)?;
                }
            }
            Ok(())
        })
    }

    /// Starts to fill `buffer` with an expert, from its `copy` in RAM if it has one, and otherwise from the file.
    pub fn start_read(&self, expert: ExpertId, copy: Option<Lease>, mut buffer: Slot) -> PendingRead {
        let moe = self.program.expert_set(expert.set);
        if copy.is_none() {
            self.meter.record(|sum| sum.file_bytes += ExpertLayout::of(moe).bytes as u64);
        }
        let (sender, receiver) = mpsc::channel();
        let read = Arc::new(Read {
            start: buffer[..ExpertLayout::of(moe).bytes].as_mut_ptr(),
            buffer: Some(buffer),
            pieces_left: AtomicUsize::new(pieces(moe).count()),
            error: OnceLock::new(),
            sender,
        });
        for piece in pieces(moe) {
            let (file, read, copy) = (self.clone(), Arc::clone(&read), copy.clone());
            self.threads.detach(move || {
                // SAFETY: the pieces are disjoint ranges of the buffer, which `read` keeps to itself until all are done.
                let out = unsafe { slice::from_raw_parts_mut(read.start.add(piece.in_expert), piece.bytes) };
                match copy {
                    Some(copy) => out.copy_from_slice(&copy[piece.in_expert..][..piece.bytes]),
                    None => {
                        if let Err(error) = file.read_piece(expert, piece, out) {
                            read.error.get_or_init(|| error);
                        }
                    }
                }
                read.pieces_left.fetch_sub(1, Ordering::Relaxed);
            });
        }
        receiver
    }
}

/// One expert on its way into a buffer. The thread that drops the last reference to it sends the result.
struct Read {
    /// The first byte of `buffer`.
    start: *mut u8,
    buffer: Option<Slot>,
    pieces_left: AtomicUsize,
    error: OnceLock<io::Error>,
    sender: Sender<io::Result<Slot>>,
}

// SAFETY: `start` is only used for disjoint ranges, each by one thread.
unsafe impl Send for Read {}
// SAFETY: as above.
unsafe impl Sync for Read {}

impl Drop for Read {
    fn drop(&mut self) {
        // A piece is left only if its thread has panicked. The channel is then closed without a result.
        if let Some(buffer) = self.buffer.take().filter(|_| *self.pieces_left.get_mut() == 0) {
            // The owner may no longer need the expert.
            let _ = self.sender.send(self.error.take().map_or(Ok(buffer), Err));
        }
    }
}

//! What a GPU needs from the host's side of the expert cache: the RAM tier, the file and the CPU.

use std::io;
use std::ops::Range;
use std::sync::mpsc::Receiver;

use crate::mailbox::MissHandler;
use crate::slab::{Lease, Slot};
use crate::{ExpertSetId, TierMeter};

/// One routed expert of a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ExpertId {
    /// The set that it belongs to.
    pub set: ExpertSetId,
    /// Its number within the set.
    pub index: usize,
}

/// One use of an expert that the GPU leaves to the CPU.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ExpertMiss {
    /// Which expert of the layer.
    pub expert: u32,
    /// Row of the inputs that it reads.
    pub input: u32,
    /// Row of the outputs that it writes.
    pub output: u32,
}

/// What the GPU knows about an expert's place and its recent uses in decode.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ExpertUsage {
    /// Which expert.
    pub id: ExpertId,
    /// Steps since its last use.
    pub age: u32,
    /// Its place in VRAM.
    pub in_vram: InVram,
}

/// Whether VRAM holds an expert, and how likely it is to stay there.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum InVram {
    /// It does not.
    No,
    /// It is among the next to be evicted, so RAM should have a copy.
    Cold,
    /// It needs no copy in RAM. The number is its heat: its count of uses, with decay.
    Hot(f32),
}

/// A read that is under way. The channel gets the buffer, with the expert at its start.
pub type PendingRead = Receiver<io::Result<Slot>>;

/// Waits for a read to end.
pub fn await_read(read: PendingRead) -> io::Result<Slot> {
    read.recv().unwrap_or_else(|_| Err(io::Error::other("a thread that reads them has failed")))
}

/// The experts of a stage as the host holds them. Each is in its [`ExpertLayout`](crate::ExpertLayout).
///
/// If RAM is too small for them all, it and VRAM are exclusive tiers. RAM then gives up its copies of the experts that are
/// hot in VRAM, and the GPU writes the cold ones back before it evicts them.
pub trait ExpertHost: MissHandler {
    /// The addresses of the RAM tier's memory, in page-aligned regions that a GPU may pin. No slot crosses a region's end.
    fn regions(&self) -> Vec<Range<usize>>;

    /// Whether RAM holds every expert for good, so that the file is never read again.
    fn holds_all(&self) -> bool;

    /// The number of RAM slots that fit the experts of a set. Sets with experts of one size share them.
    fn ram_slots(&self, set: ExpertSetId) -> usize;

    /// A set's experts from the most used to the least. The cache starts with the first ones.
    fn hottest_first(&self, set: ExpertSetId) -> Vec<usize>;

    /// Lists the experts that have entered RAM since the last call, and those that leave it now. The slot of one that
    /// leaves is free once the caller has dropped its earlier lease. A copy of a hot expert stays after all if that is no
    /// longer `in_vram`.
    fn take_changes(&self, in_vram: &dyn Fn(ExpertId) -> bool) -> Vec<(ExpertId, Option<Lease>)>;

    /// Chooses the experts that the next [`take_changes`](Self::take_changes) removes, so that `slots` slots are free
    /// for write-backs. `usage` covers all experts of one size. With `keeps_all`, only copies of hot ones may go.
    fn make_room(&self, usage: &[ExpertUsage], slots: usize, keeps_all: bool);

    /// A free slot for an expert of `set` that is to be written back, if there is one.
    fn take_slot(&self, set: ExpertSetId) -> Option<Slot>;

    /// Puts an expert into RAM, whose weights have been written to `slot`.
    fn insert(&self, expert: ExpertId, slot: Slot);

    /// Starts to copy an expert to `buffer` on the I/O threads, from RAM or else from the file.
    fn read(&self, expert: ExpertId, buffer: Slot) -> PendingRead;

    /// Where the stage's transfers and waits are summed. The host enters its own reads of the file.
    fn meter(&self) -> &TierMeter;

    /// Fails unless each RAM slot is either free or holds an expert. No transfer may be under way.
    fn audit(&self) -> Result<(), String>;
}

//! What a GPU needs from the host's side of the expert hierarchy.

use std::io;
use std::ops::Range;

use crate::{ExpertSetId, Experts, Moe, Program};

/// One expert in RAM or in a cache slot: its gate, up and down matrices as stored in the file, in that order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertLayout {
    /// Where the up matrix starts; the gate starts at 0.
    pub up: usize,
    /// Where the down matrix starts.
    pub down: usize,
    /// The size of the expert, padding included.
    pub bytes: usize,
}

impl ExpertLayout {
    /// Each matrix starts on a boundary of this many bytes, which suits cache lines and PCIe transfers.
    pub const ALIGNMENT: usize = 128;

    /// The layout of every expert in a layer.
    pub fn of(moe: &Moe) -> Self {
        let padded_bytes = |matrix: &Experts| matrix.expert_bytes().next_multiple_of(Self::ALIGNMENT);
        let up = padded_bytes(&moe.gate);
        let down = up + padded_bytes(&moe.up);
        ExpertLayout { up, down, bytes: down + padded_bytes(&moe.down) }
    }

    /// Gate, up and down, each with its offset.
    pub fn parts(self, moe: &Moe) -> [(usize, &Experts); 3] {
        [(0, &moe.gate), (self.up, &moe.up), (self.down, &moe.down)]
    }
}

/// The order in which a stage's cache is filled: the most used expert of each set, then the second of each set, and so
/// on. Each entry is a set and a rank in [`ExpertHost::hottest_first`].
pub fn slot_order(program: &Program, layers: &Range<usize>) -> Vec<(ExpertSetId, usize)> {
    let sizes: Vec<_> =
        program.expert_sets(layers).into_iter().map(|set| (set, program.expert_set(set).experts())).collect();
    let ranks = sizes.iter().map(|&(_, experts)| experts).max().unwrap_or(0);
    let mut order = Vec::new();
    for rank in 0..ranks {
        order.extend(sizes.iter().filter(|&&(_, experts)| rank < experts).map(|&(set, _)| (set, rank)));
    }
    order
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

/// The experts of a stage as the host holds them.
pub trait ExpertHost: Send + Sync {
    /// The memory that holds the resident experts, page-aligned, for the GPU to register.
    fn regions(&self) -> Vec<&[u8]>;

    /// An expert in its [`ExpertLayout`], if it is in RAM.
    fn resident(&self, set: ExpertSetId, expert: usize) -> Option<&[u8]>;

    /// A set's experts from the most used to the least. The cache starts with the first ones.
    fn hottest_first(&self, set: ExpertSetId) -> Vec<usize>;

    /// Fills `out` with some experts, each in its [`ExpertLayout`], from RAM or from the model file.
    fn read(&self, set: ExpertSetId, experts: &[usize], out: &mut [u8]) -> io::Result<()>;

    /// Computes the unweighted outputs on the CPU. Misses of one expert are next to each other, and miss `i`
    /// writes output row `i`. Experts that are not in RAM are read from the file.
    fn compute(
        &self,
        set: ExpertSetId,
        misses: &[ExpertMiss],
        inputs: &[f32],
        outputs: &mut [f32],
    ) -> io::Result<()>;

    /// Runs `work` with the CPU workers awake, so that a [`compute`](Self::compute) in it starts at once.
    fn while_awake(&self, work: &mut dyn FnMut());
}

//! What a GPU needs from the host's side of the expert hierarchy.

use std::io;
use std::ops::Range;

use crate::{Experts, Moe, Program};

/// One expert in RAM or in a cache slot: its gate, up and down matrices as stored in the file, in that order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertLayout {
    /// Where the up matrix starts; the gate starts at 0.
    pub up: usize,
    /// Where the down matrix starts.
    pub down: usize,
    /// The whole, padding included.
    pub bytes: usize,
}

impl ExpertLayout {
    /// Each matrix starts on a boundary of this many bytes, which suits cache lines and PCIe link transfers.
    pub const ALIGNMENT: usize = 128;

    /// The layout of every expert in a layer.
    pub fn of(moe: &Moe) -> Self {
        let [gate, up, down] =
            [&moe.gate, &moe.up, &moe.down].map(|part| part.expert_bytes().next_multiple_of(Self::ALIGNMENT));
        ExpertLayout { up: gate, down: gate + up, bytes: gate + up + down }
    }

    /// Gate, up and down, each with its offset.
    pub fn parts(self, moe: &Moe) -> [(usize, &Experts); 3] {
        [(0, &moe.gate), (self.up, &moe.up), (self.down, &moe.down)]
    }
}

/// The order in which a stage's cache takes experts: each layer's hottest, then each layer's second, and so on,
/// as (layer, rank in the layer).
pub fn slot_order(program: &Program, layers: &Range<usize>) -> Vec<(usize, usize)> {
    let count = |layer: usize| program.layer(layer).moe().map_or(0, Moe::experts);
    let layers = program.with_draft_layer(layers);
    let holders =
        |rank| layers.clone().filter(move |&layer| rank < count(layer)).map(move |layer| (layer, rank));
    (0..layers.clone().map(count).max().unwrap_or(0)).flat_map(holders).collect()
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

/// The experts of a stage as the host holds them. Layers are numbered as in the program.
pub trait ExpertHost: Send + Sync {
    /// The memory that holds the resident experts, page-aligned, for the GPU to register.
    fn regions(&self) -> Vec<&[u8]>;

    /// An expert in its [`ExpertLayout`], if it is in RAM.
    fn resident(&self, layer: usize, expert: usize) -> Option<&[u8]>;

    /// A layer's experts from the most used to the least. The cache starts with the first ones.
    fn hottest_first(&self, layer: usize) -> Vec<usize>;

    /// Fills `out` with some experts, each in its [`ExpertLayout`], wherever they live.
    fn read(&self, layer: usize, experts: &[usize], out: &mut [u8]) -> io::Result<()>;

    /// Computes the unweighted outputs on the CPU. Misses of one expert are next to each other, and miss `i`
    /// writes output row `i`. Experts that are not in RAM are read from the file.
    fn compute(
        &self,
        layer: usize,
        misses: &[ExpertMiss],
        inputs: &[f32],
        outputs: &mut [f32],
    ) -> io::Result<()>;

    /// Runs `work` with the CPU workers awake, so that a [`compute`](Self::compute) in it starts at once.
    fn while_awake(&self, work: &mut dyn FnMut());
}

//! The last few values of a per-token vector, such as the input of a convolution.

use varve_device::DeviceError;

use super::{row, row_mut};
use crate::arena::{LazyZeroed, StateMemory};

/// A ring buffer for each sequence slot, indexed by the token. It is one decode window longer than its readers look
/// back, so rejected draft tokens overwrite nothing that is still needed. Only rows that the sequence has written may
/// be read.
pub(super) struct History {
    rings: LazyZeroed,
    width: usize,
    /// How many tokens back it is read.
    reach: usize,
    pub length: usize,
}

impl History {
    pub fn new(width: usize, reach: usize, memory: &mut StateMemory) -> Result<Self, DeviceError> {
        let length = reach + memory.spec.window;
        let rings = memory.reserve::<f32>("recurrent state", memory.spec.sequences, &[length, width])?;
        Ok(History { rings, width, reach, length })
    }

    pub fn at(&self, slot: usize, token: usize) -> &[f32] {
        row(self.rings.part(slot), token % self.length, self.width)
    }

    pub fn at_mut(&mut self, slot: usize, token: usize) -> &mut [f32] {
        row_mut(self.rings.part_mut(slot), token % self.length, self.width)
    }

    /// The last `reach` rows of a sequence of `tokens` tokens, newest first.
    pub fn stored(&mut self, slot: usize, tokens: usize) -> impl Iterator<Item = &mut [u8]> {
        let ring = self.rings.part_mut::<u8>(slot);
        let (newer, older) = ring.split_at_mut(tokens % self.length * 4 * self.width);
        newer.rchunks_mut(4 * self.width).chain(older.rchunks_mut(4 * self.width)).take(self.reach)
    }
}

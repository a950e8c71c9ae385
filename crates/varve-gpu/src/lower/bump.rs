//! A bump allocator for device addresses.

use varve_device::ALLOCATION_ALIGNMENT;

use crate::kernels::Address;

/// Stands for the start of any buffer when only sizes matter. It is not 0, which kernels take for null.
pub const UNALLOCATED: Address = ALLOCATION_ALIGNMENT as Address;

/// Hands out consecutive, aligned pieces of a range of addresses.
#[derive(Clone, Copy, Debug)]
pub struct Bump {
    base: Address,
    used: usize,
    peak: usize,
}

impl Bump {
    pub fn new(base: Address) -> Self {
        Bump { base, used: 0, peak: 0 }
    }

    pub fn take(&mut self, bytes: usize) -> Address {
        let address = self.base + self.used as u64;
        self.used += bytes.next_multiple_of(ALLOCATION_ALIGNMENT);
        self.peak = self.peak.max(self.used);
        address
    }

    /// Room for `count` values of 32 bits.
    pub fn words(&mut self, count: usize) -> Address {
        self.take(4 * count)
    }

    /// The bytes in use, which [`release_to`](Self::release_to) can go back to.
    pub fn used(&self) -> usize {
        self.used
    }

    pub fn release_to(&mut self, used: usize) {
        self.used = used;
    }

    /// The most bytes that were ever in use, and some slack: dequantizers may read a word past their data.
    pub fn peak(&self) -> usize {
        self.peak + ALLOCATION_ALIGNMENT
    }
}

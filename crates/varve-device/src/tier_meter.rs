//! What a stage moves between VRAM, RAM and the model's file, and how long its steps wait for that.

use std::ops::AddAssign;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

/// The measured cost of experts that were not in VRAM.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TierActivity {
    /// Experts that crossed PCIe to the GPU, also for prefetches that turned out to be wrong.
    pub to_vram_bytes: u64,
    /// Experts that were written back from VRAM.
    pub to_ram_bytes: u64,
    /// Experts that were read from the file, whether the disk or the page cache had them.
    pub file_bytes: u64,
    /// The time in which a step stood still for those reads.
    pub file_wait: Duration,
    /// The time in which decode's kernels read experts over PCIe.
    pub pcie_wait: Duration,
    /// The time in which decode's kernels had done their own experts, and waited for the CPU's.
    pub cpu_wait: Duration,
}

impl AddAssign for TierActivity {
    fn add_assign(&mut self, other: Self) {
        self.to_vram_bytes += other.to_vram_bytes;
        self.to_ram_bytes += other.to_ram_bytes;
        self.file_bytes += other.file_bytes;
        self.file_wait += other.file_wait;
        self.pcie_wait += other.pcie_wait;
        self.cpu_wait += other.cpu_wait;
    }
}

/// Sums the activity of all threads that work for one stage.
#[derive(Debug, Default)]
pub struct TierMeter(Mutex<TierActivity>);

impl TierMeter {
    /// Has `add` raise some of the sums.
    pub fn record(&self, add: impl FnOnce(&mut TierActivity)) {
        add(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner));
    }

    /// The sums since the last call.
    pub fn take(&self) -> TierActivity {
        std::mem::take(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

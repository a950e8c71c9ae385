//! How much VRAM and pinned RAM the process may take.
//!
//! Under Windows the driver cannot be asked by trying. It grants more VRAM than there is and keeps the excess in RAM,
//! and after it has refused one pin it refuses other allocations too.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use super::wddm::{Segment, VideoMemory};
use super::{Amdgpu, Context, Nvml, Result, Vendor};

/// The driver and other programs need shared memory too, so pinning stops this far short of its budget.
const SHARED_HEADROOM_BYTES: u64 = 4 << 30;
/// Some WSL systems refuse to pin more, whatever their budget says.
const WSL_PINNED_BYTES: u64 = 1 << 30;
/// The shared memory that the driver may take for itself without anything having spilled.
const DRIVER_SHARED_BYTES: u64 = 512 << 20;

static PINNED_BYTES: AtomicU64 = AtomicU64::new(0);
/// The most that was pinned when the driver refused to pin more.
static PINNED_AT_REFUSAL: Mutex<Option<u64>> = Mutex::new(None);

/// What the process can still take on one GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Budget {
    /// VRAM that can be allocated without a spill to RAM.
    pub free_bytes: u64,
    /// RAM that can still be pinned; `None` where only the size of RAM limits that.
    pub pinnable_bytes: Option<u64>,
    /// Whether a desktop runs on the GPU, whose needs come and go.
    pub drives_display: bool,
}

impl Context {
    /// The limits at this moment.
    pub fn budget(&self) -> Result<Budget> {
        let (reported_bytes, _) = self.memory()?;
        let managed = self.info().video_memory();
        let in_budget = managed.map(|memory| memory.vram.budget_bytes.saturating_sub(memory.vram.used_bytes));
        let of_wsl = varve_os::is_wsl().then(|| WSL_PINNED_BYTES.saturating_sub(PINNED_BYTES.load(Relaxed)));
        // On Linux only a display has a watchdog. On Windows every GPU has one, so NVML knows better.
        let is_active = match self.vendor() {
            Vendor::Nvidia => Nvml::open().and_then(|nvml| nvml.drives_display(self.info().pci_address)),
            Vendor::Amd => Amdgpu::at(self.info().pci_address).drives_display(),
        };
        Ok(Budget {
            free_bytes: reported_bytes.min(in_budget.unwrap_or(u64::MAX)),
            pinnable_bytes: managed.map(|memory| pinnable(memory.shared)).into_iter().chain(of_wsl).min(),
            drives_display: is_active.unwrap_or(self.info().has_watchdog),
        })
    }
}

fn pinnable(Segment { budget_bytes, used_bytes }: Segment) -> u64 {
    (budget_bytes - SHARED_HEADROOM_BYTES.min(budget_bytes / 2)).saturating_sub(used_bytes)
}

impl super::GpuInfo {
    /// How much of this process's VRAM Windows keeps in RAM, or is about to move there. `None` on other systems.
    pub fn spilled_bytes(&self) -> Option<u64> {
        Some(spilled(self.video_memory()?, PINNED_BYTES.load(Relaxed)))
    }
}

fn spilled(VideoMemory { vram, shared }: VideoMemory, pinned_bytes: u64) -> u64 {
    let over_budget = vram.used_bytes.saturating_sub(vram.budget_bytes);
    over_budget.max(shared.used_bytes.saturating_sub(pinned_bytes + DRIVER_SHARED_BYTES))
}

/// If a pin has been refused since the last call, the bytes that were pinned at that moment.
pub fn take_pin_refusal() -> Option<u64> {
    PINNED_AT_REFUSAL.lock().unwrap_or_else(PoisonError::into_inner).take()
}

/// Counts some RAM as pinned for as long as it lives.
#[derive(Debug)]
pub(super) struct PinnedBytes(u64);

impl PinnedBytes {
    /// `outcome` is that of the call which was to pin them.
    pub fn count(bytes: usize, outcome: Result<()>) -> Result<Self> {
        if outcome.as_ref().is_err_and(|error| error.is_out_of_memory()) {
            let mut most = PINNED_AT_REFUSAL.lock().unwrap_or_else(PoisonError::into_inner);
            *most = most.max(Some(PINNED_BYTES.load(Relaxed)));
        }
        outcome?;
        PINNED_BYTES.fetch_add(bytes as u64, Relaxed);
        Ok(PinnedBytes(bytes as u64))
    }
}

impl Drop for PinnedBytes {
    fn drop(&mut self) {
        PINNED_BYTES.fetch_sub(self.0, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn segment(budget_gib: u64, used_gib: u64) -> Segment {
        Segment { budget_bytes: budget_gib << 30, used_bytes: used_gib << 30 }
    }

    #[test]
    fn pinning_stops_short_of_the_shared_budget() {
        let segments = [segment(32, 0), segment(32, 3), segment(4, 0), segment(32, 30)];
        assert_eq!(segments.map(pinnable), [28 << 30, 25 << 30, 2 << 30, 0]);
    }

    #[test]
    fn a_spill_is_vram_over_its_budget_or_shared_memory_that_nobody_pinned() {
        let spill = |vram, shared| spilled(VideoMemory { vram, shared }, 20 << 30) >> 20;
        assert_eq!(spill(segment(15, 14), segment(32, 20)), 0);
        assert_eq!(spill(segment(12, 14), segment(32, 20)), 2048);
        assert_eq!(spill(segment(15, 14), segment(32, 21)), 512);
    }
}

//! How much RAM there is, and how its pages are placed.

use windows_sys::Win32::System::ProcessStatus::{K32GetProcessMemoryInfo, PROCESS_MEMORY_COUNTERS};
use windows_sys::Win32::System::SystemInformation::{GlobalMemoryStatusEx, MEMORYSTATUSEX};
use windows_sys::Win32::System::Threading::GetCurrentProcess;

fn status() -> Option<MEMORYSTATUSEX> {
    let mut status = MEMORYSTATUSEX { dwLength: size_of::<MEMORYSTATUSEX>() as u32, ..Default::default() };
    // SAFETY: the structure is writable and states its size.
    (unsafe { GlobalMemoryStatusEx(&mut status) } != 0).then_some(status)
}

/// The RAM that the system manages.
pub fn installed_ram_bytes() -> Option<u64> {
    Some(status()?.ullTotalPhys)
}

/// What the process can still take without paging. Windows never overcommits, so with a small page file the commit
/// limit may bind first.
pub fn available_ram_bytes() -> Option<u64> {
    status().map(|status| status.ullAvailPhys.min(status.ullAvailPageFile))
}

/// What is left of the commit limit, which VRAM is charged to as well as RAM.
pub fn available_commit_bytes() -> Option<u64> {
    Some(status()?.ullAvailPageFile)
}

/// Returns `false`: this is Windows itself.
pub fn is_wsl() -> bool {
    false
}

/// Not known: Windows' counters for a process do not tell the disk from the file cache.
pub fn disk_read_bytes() -> Option<u64> {
    None
}

/// The high-water mark of the working set, mapped files included.
pub fn peak_resident_bytes() -> Option<u64> {
    let size = size_of::<PROCESS_MEMORY_COUNTERS>() as u32;
    let mut counters = PROCESS_MEMORY_COUNTERS { cb: size, ..Default::default() };
    // SAFETY: the structure is writable and has the stated size.
    let is_known = unsafe { K32GetProcessMemoryInfo(GetCurrentProcess(), &mut counters, size) } != 0;
    is_known.then_some(counters.PeakWorkingSetSize as u64)
}

/// Does nothing: large pages take a privilege that users lack.
pub fn prefer_huge_pages<T>(_memory: &mut [T]) {}

/// Does nothing: that is left to the system's allocator.
pub fn return_free_memory() {}

/// Does nothing: that is left to the system's allocator.
pub fn limit_heaps() {}

/// Does nothing: Windows has no such policy, and puts a page on the node of the thread that first touches it.
pub fn interleave(_memory: &mut [u8], _nodes: &[usize]) {}

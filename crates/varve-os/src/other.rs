//! A Unix other than Linux, where only what POSIX says is known.

use std::fs::File;
use std::io;
use std::path::Path;

use crate::Processor;
pub use crate::unix::*;

/// None are known.
pub fn processors() -> Vec<Processor> {
    Vec::new()
}

/// Not known.
pub fn cpu_model() -> Option<String> {
    None
}

/// Does nothing.
pub fn pin_to(_processor: usize) {}

/// Does nothing.
pub fn move_off(_processors: &[usize]) {}

/// The RAM that the system manages.
pub fn installed_ram_bytes() -> Option<u64> {
    // SAFETY: the call takes no pointer, and answers an unknown name with -1.
    let ask = |name| u64::try_from(unsafe { libc::sysconf(name) }).ok();
    Some(ask(libc::_SC_PHYS_PAGES)? * ask(libc::_SC_PAGESIZE)?)
}

/// Not known.
pub fn available_ram_bytes() -> Option<u64> {
    None
}

/// Not known.
pub fn disk_read_bytes() -> Option<u64> {
    None
}

/// Not known.
pub fn peak_resident_bytes() -> Option<u64> {
    None
}

/// Does nothing.
pub fn prefer_huge_pages<T>(_memory: &mut [T]) {}

/// Does nothing: that is left to the system's allocator.
pub fn return_free_memory() {}

/// Does nothing: that is left to the system's allocator.
pub fn limit_heaps() {}

/// Does nothing.
pub fn interleave(_memory: &mut [u8], _nodes: &[usize]) {}

/// Always fails.
pub fn open_uncached(_path: &Path) -> io::Result<File> {
    Err(io::ErrorKind::Unsupported.into())
}

/// Always fails.
pub fn reopen_uncached(_file: &File) -> io::Result<File> {
    Err(io::ErrorKind::Unsupported.into())
}

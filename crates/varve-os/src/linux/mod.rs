//! Linux.

mod cgroups;
mod memory;
mod processors;

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

pub use crate::unix::*;
pub use memory::*;
pub use processors::*;

/// All that the process has had read from a disk. What the page cache served is not in it.
pub fn disk_read_bytes() -> Option<u64> {
    /// The unit of `ru_inblock`, whatever the disk's own block size.
    const BLOCK_BYTES: u64 = 512;
    // SAFETY: the structure consists of integers.
    let mut usage: libc::rusage = unsafe { std::mem::zeroed() };
    // SAFETY: the structure is writable.
    let is_known = unsafe { libc::getrusage(libc::RUSAGE_SELF, &mut usage) } == 0;
    is_known.then_some(usage.ru_inblock as u64 * BLOCK_BYTES)
}

/// Opens a file for reads that bypass the page cache. Their offsets, lengths and buffers must be whole pages.
pub fn open_uncached(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_DIRECT).open(path)
}

/// As [`open_uncached`], for a file that is open, whatever has become of its path.
pub fn reopen_uncached(file: &File) -> io::Result<File> {
    open_uncached(Path::new(&format!("/proc/self/fd/{}", file.as_raw_fd())))
}

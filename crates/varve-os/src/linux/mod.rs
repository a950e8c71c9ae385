//! Linux.

mod cgroups;
mod memory;
mod processors;

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

pub use crate::unix::*;
pub use memory::*;
pub use processors::*;

/// Opens a file for reads that bypass the page cache. Their offsets, lengths and buffers must be whole pages.
pub fn open_uncached(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_DIRECT).open(path)
}

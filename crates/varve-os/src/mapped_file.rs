//! A mapped file that may shrink, or whose disk may fail, without ending the process.

use std::cmp::Ordering;
use std::fs::File;
use std::io;
use std::ops::Deref;
use std::path::{Path, PathBuf};

use memmap2::Mmap;

use crate::system::{Watch, prefetch, read_exact_at};

/// A whole file, for reading. What the system cannot supply reads as zeros, so whoever relies on the bytes
/// does so within [`checked`](Self::checked).
pub struct MappedFile {
    // Fields drop in order: the addresses are watched only while they are the file's.
    watch: Watch,
    map: Mmap,
    file: File,
    path: PathBuf,
}

impl MappedFile {
    /// Opens and maps it.
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        // SAFETY: the mapping is read-only and any bytes are valid in it. Those that vanish are the watch's business.
        let map = unsafe { Mmap::map(&file)? };
        // SAFETY: the watch is dropped before the mapping.
        Ok(MappedFile { watch: unsafe { Watch::new(&map) }, map, file, path: path.to_owned() })
    }

    /// Starts to read a range from storage.
    pub fn prefetch(&self, offset: usize, len: usize) {
        prefetch(&self.map, offset, len);
    }

    /// Fills `buffer` from `offset`, past the mapping. Several threads may do so at once.
    pub fn read_at(&self, offset: usize, buffer: &mut [u8]) -> io::Result<()> {
        read_exact_at(&self.file, buffer, offset as u64).or_else(|error| self.check_length().and(Err(error)))
    }

    /// The result of `work`, unless one of `files` lacked some bytes while that ran, or has another length now.
    pub fn checked<T>(files: &[impl AsRef<MappedFile>], work: impl FnOnce() -> T) -> io::Result<T> {
        let Some((first, others)) = files.split_first() else { return Ok(work()) };
        let first = first.as_ref();
        let (faults, result) = (first.mend()?, Self::checked(others, work)?);
        if first.mend()? != faults {
            let cause = format!("a part of {} was gone, or its disk failed", first.path.display());
            return Err(io::Error::other(cause));
        }
        Ok(result)
    }

    /// Makes the mapping show the whole file again, and counts its faults so far.
    fn mend(&self) -> io::Result<u64> {
        // The rest of a page that the file ends in reads as zeros without any fault.
        self.check_length()?;
        self.watch.mend(&self.file)
    }

    fn check_length(&self) -> io::Result<()> {
        let (path, before, now) = (self.path.display(), self.map.len(), self.file.metadata()?.len());
        let change = match now.cmp(&(before as u64)) {
            Ordering::Equal => return Ok(()),
            Ordering::Less => "shrunk",
            // Another file has been written over it.
            Ordering::Greater => "grown",
        };
        let cause = format!("{path} has {change} from {before} to {now} bytes while in use");
        Err(io::Error::new(io::ErrorKind::UnexpectedEof, cause))
    }
}

impl Deref for MappedFile {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.map
    }
}

impl std::fmt::Debug for MappedFile {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.path.fmt(formatter)
    }
}

// Windows lets no mapped file shrink.
#[cfg(all(test, unix))]
mod tests {
    use std::fs;
    use std::hint::black_box;
    use std::sync::Arc;

    use super::*;

    #[test]
    fn bytes_that_vanish_are_an_error_until_they_are_back() {
        let (file, whole) = (tempfile::NamedTempFile::new().unwrap(), vec![7; 1 << 17]);
        let resize = |len: usize| fs::write(&file, &whole[..len]).unwrap();
        resize(whole.len());
        let files = [Arc::new(MappedFile::open(file.path()).unwrap())];
        let last = || *black_box(&files[0][whole.len() - 1]);
        let failure = |work: &dyn Fn() -> u8| MappedFile::checked(&files, work).unwrap_err().to_string();
        for len in [whole.len() - 1, 10] {
            assert!(failure(&|| (resize(len), last()).1).contains(&format!("from 131072 to {len} bytes")));
            assert!(files[0].read_at(len, &mut [0]).unwrap_err().to_string().contains("has shrunk"));
            resize(whole.len());
            assert_eq!(MappedFile::checked(&files, last).unwrap(), 7);
        }
        assert!(failure(&|| (resize(10), last(), resize(whole.len())).1).contains("was gone"));
        assert_eq!(MappedFile::checked(&files, last).unwrap(), 7);
    }

    #[test]
    fn a_longer_file_that_is_written_over_it_is_not_taken_for_the_same() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, "old").unwrap();
        let files = [Arc::new(MappedFile::open(file.path()).unwrap())];
        fs::write(&file, "another").unwrap();
        let error = MappedFile::checked(&files, || files[0][0]).unwrap_err().to_string();
        assert!(error.contains("has grown from 3 to 7 bytes"), "{error}");
    }
}

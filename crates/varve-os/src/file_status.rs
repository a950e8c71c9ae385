//! What the system records of a file, as far as it shows that the contents have changed.

use std::fs::File;
use std::io;
use std::time::SystemTime;

/// Two files with the same status have the same contents. The reverse does not hold: a copy has another status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileStatus {
    /// In bytes.
    pub length: u64,
    /// When it was last written to. A program can set this to any time.
    pub modified: SystemTime,
    /// Numbers that a copy does not keep: the inode and the time of its last change, or on Windows that of creation.
    instance: [u64; 3],
}

impl FileStatus {
    /// Asks the system.
    pub fn of(file: &File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        #[cfg(unix)]
        let instance = {
            use std::os::unix::fs::MetadataExt;
            [metadata.ino(), metadata.ctime() as u64, metadata.ctime_nsec() as u64]
        };
        #[cfg(windows)]
        let instance = [std::os::windows::fs::MetadataExt::creation_time(&metadata), 0, 0];
        Ok(FileStatus { length: metadata.len(), modified: metadata.modified()?, instance })
    }

    /// The same bytes for the same status, in every release.
    pub fn to_bytes(&self) -> Vec<u8> {
        let modified = self.modified.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let numbers = [self.length, modified.as_secs(), modified.subsec_nanos().into()];
        numbers.iter().chain(&self.instance).flat_map(|number| number.to_le_bytes()).collect()
    }
}

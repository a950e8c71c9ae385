//! Keeps the prefix cache's folder to one process, and within that process to one engine at a time.

use std::fs::{File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

const LOCK_NAME: &str = "varve.lock";

/// A folder that no other process can use while this value lives.
#[derive(Debug)]
pub struct LockedFolder {
    pub path: PathBuf,
    lock: File,
    is_leased: AtomicBool,
}

impl LockedFolder {
    /// Creates the folder if it is absent.
    pub fn open(path: &Path) -> io::Result<Arc<Self>> {
        varve_os::create_private_folder(path)?;
        let lock =
            varve_os::private_file().write(true).create(true).truncate(true).open(path.join(LOCK_NAME))?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => io::Error::other("another process is using it; give each its own"),
            TryLockError::Error(error) => error,
        })?;
        Ok(Arc::new(LockedFolder { path: path.to_owned(), lock, is_leased: AtomicBool::new(false) }))
    }

    pub fn lease(self: &Arc<Self>) -> io::Result<FolderLease> {
        if self.is_leased.swap(true, Ordering::Acquire) {
            return Err(io::Error::other("another engine is using it"));
        }
        Ok(FolderLease(Arc::clone(self)))
    }
}

impl Drop for LockedFolder {
    fn drop(&mut self) {
        // Closing it is not enough: a child process that is just being started has a copy of the descriptor.
        let _ = self.lock.unlock();
    }
}

/// One engine's right to change the folder's files.
pub struct FolderLease(Arc<LockedFolder>);

impl FolderLease {
    pub fn path(&self) -> &Path {
        &self.0.path
    }
}

impl Drop for FolderLease {
    fn drop(&mut self) {
        self.0.is_leased.store(false, Ordering::Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_closed_folder_is_free_while_another_thread_starts_a_program() {
        let path = tempfile::TempDir::new().unwrap();
        let open = || LockedFolder::open(path.path());
        let folder = open().unwrap();
        let _inherited = folder.lock.try_clone().unwrap();
        assert!(open().is_err());
        drop(folder);
        open().unwrap();
    }

    #[test]
    fn one_engine_at_a_time_has_the_lease() {
        let path = tempfile::TempDir::new().unwrap();
        let folder = LockedFolder::open(path.path()).unwrap();
        let lease = folder.lease().unwrap();
        assert!(folder.lease().is_err());
        drop(lease);
        folder.lease().unwrap();
    }
}

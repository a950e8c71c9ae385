//! Locks, links, hashes and free space.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read};
use std::path::Path;

use sha2::{Digest, Sha256};
use varve_os::symlink;

use crate::{Error, Progress, Result};

/// Waits for the lock at `path`. The system releases it when its holder ends, however that happens.
pub(crate) fn lock(path: &Path) -> Result<File> {
    create_folder(path.parent().unwrap_or(path))?;
    let file = File::create(path).map_err(Error::file("create", path))?;
    let locked = match file.try_lock() {
        Err(TryLockError::WouldBlock) => {
            tracing::info!("waiting for another process that is fetching the same file");
            file.lock()
        }
        attempt => attempt.map_err(Into::into),
    };
    locked.map_err(Error::file("lock", path))?;
    Ok(file)
}

pub(crate) fn create_folder(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder).map_err(Error::file("create", folder))
}

/// Makes `target` appear whole or not at all. For that to outlast a power cut, `write` must sync what it wrote.
pub(crate) fn write_whole(target: &Path, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let partial = target.with_added_extension("part");
    // What an interrupted run left may be a link, which must not be written through.
    let _ = fs::remove_file(&partial);
    write(&partial).inspect_err(|_| drop(fs::remove_file(&partial)))?;
    fs::rename(&partial, target).map_err(Error::file("create", target))
}

/// Returns once the disk has the file.
pub(crate) fn write_synced(path: &Path, mut content: impl Read) -> io::Result<()> {
    let mut file = File::create(path)?;
    io::copy(&mut content, &mut file)?;
    file.sync_all()
}

/// Gives `source` a second name, or copies it where the file systems allow no link.
pub(crate) fn link(source: &Path, target: &Path) -> Result<()> {
    write_whole(target, |partial| {
        let linked = source
            .canonicalize()
            .and_then(|source| fs::hard_link(&source, partial).or_else(|_| symlink(&source, partial)));
        linked.or_else(|_| write_synced(partial, File::open(source)?)).map_err(Error::file("copy", source))
    })
}

/// The free space on the disk that holds, or would hold, `folder`.
pub fn free_bytes(folder: &Path) -> Option<u64> {
    std::path::absolute(folder).ok()?.ancestors().find_map(|folder| fs4::available_space(folder).ok())
}

pub(crate) fn require_space(folder: &Path, needed: u64) -> Result<()> {
    match free_bytes(folder) {
        Some(free) if free < needed => Err(Error::Space { folder: folder.to_owned(), needed, free }),
        _ => Ok(()),
    }
}

pub(crate) fn sha256(path: &Path, progress: Progress) -> io::Result<String> {
    let (mut file, mut hash, mut buffer, mut done) = (File::open(path)?, Sha256::new(), vec![0; 1 << 20], 0);
    let size = file.metadata()?.len();
    while let count @ 1.. = file.read(&mut buffer)? {
        hash.update(&buffer[..count]);
        done += count as u64;
        progress("verifying", done, size);
    }
    Ok(hex(&hash.finalize()))
}

/// A name for `text` that suits any file system.
pub(crate) fn short_hash(text: &str) -> String {
    hex(&Sha256::digest(text)[..8])
}

pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

//! Remembers the SHA-256 of a stored file, and whether the file has changed since it was hashed.
//!
//! The hash lies beside the file as `NAME.sha256`, in the format of `sha256sum`. The modification time of that
//! record is set to the time of the file's last change, so the two are equal only until the file is touched again.

use std::fs::{self, File, Metadata};
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use varve_os::WholeFile;

use crate::{Error, Result};

pub(crate) fn record_path(file: &Path) -> PathBuf {
    file.with_added_extension("sha256")
}

/// Records the hash that `file` has, or is about to get. It counts as verified only after [`mark_verified`].
pub(crate) fn record(file: &Path, hash: &str) -> Result<()> {
    let path = record_path(file);
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    WholeFile::save(&path, format!("{hash}  {name}\n")).map_err(Error::file("write", &path))
}

/// States that the file has the recorded hash, as it is now or as an earlier `state` describes it. Where the file
/// system refuses, the file only has to be hashed again.
pub(crate) fn mark_verified(file: &Path, state: Option<Metadata>) {
    let mark = || {
        let state = state.map_or_else(|| fs::metadata(file), Ok)?;
        File::options().write(true).open(record_path(file))?.set_modified(last_change(&state)?)
    };
    let _: io::Result<()> = mark();
}

/// The hash that the file had when it was stored, in lower-case hexadecimal.
pub(crate) fn recorded(file: &Path) -> Option<String> {
    let line = fs::read_to_string(record_path(file)).ok()?;
    line.split(' ').next().filter(|hash| is_sha256(hash)).map(str::to_lowercase)
}

/// The recorded hash, if the file has not changed since it was verified.
pub(crate) fn verified(file: &Path) -> Option<String> {
    let hash = recorded(file)?;
    let verified_at = fs::metadata(record_path(file)).ok()?.modified().ok()?;
    let changed_at = last_change(&fs::metadata(file).ok()?).ok()?;
    (verified_at == changed_at).then_some(hash)
}

pub(crate) fn is_sha256(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// The inode's change time, which `cp -p`, `mv` and `touch` cannot set back.
#[cfg(unix)]
fn last_change(state: &Metadata) -> io::Result<SystemTime> {
    use std::os::unix::fs::MetadataExt;

    let seconds = u64::try_from(state.ctime()).map_err(io::Error::other)?;
    Ok(SystemTime::UNIX_EPOCH + std::time::Duration::new(seconds, state.ctime_nsec() as u32))
}

#[cfg(not(unix))]
fn last_change(state: &Metadata) -> io::Result<SystemTime> {
    state.modified()
}

//! A file that appears whole or not at all, however the process ends.

use std::ffi::OsStr;
use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

/// Is written beside its target as `NAME.PROCESS-SERIAL.part`, and takes the target's place when it is finished.
/// Dropping it before that leaves the target as it was.
#[derive(Debug)]
pub struct WholeFile {
    /// Locked, which tells it from the part that a killed process has left.
    file: File,
    /// Its own path and the target's; `None` for a pipe or a device, which is written directly.
    paths: Option<[PathBuf; 2]>,
}

impl WholeFile {
    /// Starts a file with the permissions of the one that it replaces, or else with the usual ones.
    pub fn create(target: &Path) -> io::Result<Self> {
        Self::create_with(target, File::options())
    }

    /// As [`create`](Self::create), with the permissions in `options` for a file that is new.
    pub fn create_with(target: &Path, mut options: OpenOptions) -> io::Result<Self> {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        options.write(true);
        let old = fs::metadata(target).ok();
        if let Some(old) = &old {
            // Renaming would replace a file that may not be written.
            let file = options.open(target)?;
            if !old.is_file() {
                return Ok(WholeFile { file, paths: None });
            }
        }
        // A link stays one.
        let target = target.canonicalize().or_else(|_| std::path::absolute(target))?;
        remove_abandoned_parts(&target);
        loop {
            let serial = SERIAL.fetch_add(1, Ordering::Relaxed);
            let part = target.with_added_extension(format!("{}-{serial}.part", std::process::id()));
            let file = match options.create_new(true).open(&part) {
                // Processes in containers share their numbers.
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => continue,
                opened => opened?,
            };
            // On a file system without locks, parts are never taken for abandoned.
            let _ = file.lock();
            // Another process may have done that just before the lock.
            if part.exists() {
                let whole = WholeFile { file, paths: Some([part, target]) };
                // Some file systems have no permissions.
                let _ = old.map(|old| whole.file.set_permissions(old.permissions()));
                return Ok(whole);
            }
        }
    }

    /// Makes `target` hold `bytes`.
    pub fn save(target: &Path, bytes: impl AsRef<[u8]>) -> io::Result<()> {
        let mut file = Self::create(target)?;
        file.write_all(bytes.as_ref())?;
        file.finish()
    }

    /// Puts the file in its place.
    pub fn finish(mut self) -> io::Result<()> {
        if let Some([part, target]) = &self.paths {
            self.file.sync_all()?;
            fs::rename(part, target)?;
        }
        self.paths = None;
        Ok(())
    }
}

impl Write for WholeFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

impl Drop for WholeFile {
    fn drop(&mut self) {
        if let Some([part, _]) = &self.paths {
            // One that stays is removed with the next write.
            let _ = fs::remove_file(part);
        }
    }
}

fn is_part_of(name: &OsStr, target: &OsStr) -> bool {
    let (name, target) = (name.to_string_lossy(), target.to_string_lossy());
    let numbers = name
        .strip_prefix(&*target)
        .and_then(|rest| rest.strip_prefix('.')?.strip_suffix(".part")?.split_once('-'));
    numbers.is_some_and(|(process, serial)| process.parse::<u32>().is_ok() && serial.parse::<u64>().is_ok())
}

fn remove_abandoned_parts(target: &Path) {
    let (Some(folder), Some(name)) = (target.parent(), target.file_name()) else { return };
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    for part in entries.filter(|entry| is_part_of(&entry.file_name(), name)).map(|entry| entry.path()) {
        if let Ok(file) = File::options().write(true).open(&part)
            && file.try_lock().is_ok()
        {
            let _ = fs::remove_file(part);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_finished_file_replaces_the_old_one_and_only_abandoned_parts_are_removed() {
        let folder = tempfile::tempdir().unwrap();
        let [target, abandoned, foreign] =
            ["a.bin", "a.bin.1-0.part", "a.bin.my-own.part"].map(|name| folder.path().join(name));
        [&target, &abandoned, &foreign].iter().for_each(|path| fs::write(path, "old").unwrap());
        let [mut dropped, mut finished] = [(); 2].map(|()| WholeFile::create(&target).unwrap());
        [&mut dropped, &mut finished].into_iter().for_each(|file| file.write_all(b"new").unwrap());
        drop(dropped);
        assert_eq!(fs::read(&target).unwrap(), b"old");
        WholeFile::save(&target, "between").unwrap();
        finished.finish().unwrap();
        assert_eq!(fs::read(&target).unwrap(), b"new");
        assert!(foreign.exists() && fs::read_dir(&folder).unwrap().count() == 2);
    }

    #[test]
    #[cfg(unix)]
    fn links_permissions_and_pipes_stay_what_they_are() {
        use std::os::fd::AsRawFd;
        use std::os::unix::fs::PermissionsExt;

        let folder = tempfile::tempdir().unwrap();
        let [file, link] = ["file", "link"].map(|name| folder.path().join(name));
        WholeFile::create_with(&file, crate::private_file()).unwrap().finish().unwrap();
        crate::symlink(&file, &link).unwrap();
        WholeFile::save(&link, "new").unwrap();
        assert!(link.is_symlink() && fs::read(&file).unwrap() == b"new");
        assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);

        let (reader, writer) = io::pipe().unwrap();
        WholeFile::save(format!("/dev/fd/{}", writer.as_raw_fd()).as_ref(), "piped").unwrap();
        drop(writer);
        assert_eq!(io::read_to_string(reader).unwrap(), "piped");
    }
}

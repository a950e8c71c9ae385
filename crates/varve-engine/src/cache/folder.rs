//! The files of the conversation cache. `docs/conversation-cache.md` describes their format.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use super::pieces::Id;

const MAGIC: &[u8; 8] = b"VARVECNV";
const VERSION: u32 = 1;
const HEADER_BYTES: usize = 40;
const LOCK: &str = "varve.lock";
const PARTIAL: &str = "varve.partial";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FileKind {
    /// A checkpoint's tokens and the names of its pieces.
    Index,
    /// A state or a page.
    Piece,
}

impl FileKind {
    fn extension(self) -> &'static str {
        match self {
            FileKind::Index => "index",
            FileKind::Piece => "piece",
        }
    }
}

/// A file's key, kind and id.
type Name = (u64, FileKind, Id);

fn spell((key, kind, id): Name) -> String {
    format!("{key:016x}-{id:016x}.{}", kind.extension())
}

fn parse(text: &str) -> Option<Name> {
    let (key, id) = text.split_once('.')?.0.split_once('-')?;
    let (key, id) = (u64::from_str_radix(key, 16).ok()?, u64::from_str_radix(id, 16).ok()?);
    let mut names = [FileKind::Index, FileKind::Piece].into_iter().map(|kind| (key, kind, id));
    names.find(|&name| spell(name) == text && id < 1 << 62)
}

/// A folder that one engine at a time keeps within a size. Files with other names than its own are left alone.
pub struct Folder {
    path: PathBuf,
    /// Stands for the model and for all else that the bytes of a piece depend on.
    key: u64,
    budget: u64,
    /// The length of each file, those of other keys included.
    files: BTreeMap<Name, u64>,
    bytes: u64,
    has_warned: bool,
    lock: File,
}

impl Drop for Folder {
    fn drop(&mut self) {
        // Closing it is not enough: a child process that is just being started has a copy of the descriptor.
        let _ = self.lock.unlock();
    }
}

/// Conversations are for their owner's eyes only.
fn create(path: &Path) -> io::Result<File> {
    varve_os::private_file().write(true).create(true).truncate(true).open(path)
}

impl Folder {
    pub fn open(path: &Path, key: u64, budget: u64) -> io::Result<Self> {
        varve_os::create_private_folder(path)?;
        let lock = create(&path.join(LOCK))?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => io::Error::other("another process is using it; give each its own"),
            TryLockError::Error(error) => error,
        })?;
        let mut files = BTreeMap::new();
        for entry in fs::read_dir(path)? {
            let entry = entry?;
            if let Some(name) = entry.file_name().to_str().and_then(parse) {
                files.insert(name, entry.metadata()?.len());
            } else if entry.file_name() == PARTIAL {
                fs::remove_file(entry.path())?;
            }
        }
        let bytes = files.values().sum();
        Ok(Folder { path: path.to_owned(), key, budget, files, bytes, has_warned: false, lock })
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn last_id(&self) -> Id {
        self.files.keys().map(|&(.., id)| id).max().unwrap_or(0)
    }

    /// In rising order, which is that of their making.
    pub fn ids(&self, kind: FileKind) -> Vec<Id> {
        self.files.range((self.key, kind, 0)..=(self.key, kind, Id::MAX)).map(|(&(.., id), _)| id).collect()
    }

    pub fn could_hold(&self, bytes: u64) -> bool {
        bytes < self.budget
    }

    /// Whether a file with `bytes` of contents fits, after deleting those of other keys as needed.
    pub fn make_room(&mut self, bytes: u64) -> bool {
        while self.bytes + HEADER_BYTES as u64 + bytes > self.budget {
            let Some(&foreign) = self.files.keys().find(|(key, ..)| *key != self.key) else { return false };
            self.delete(foreign);
        }
        true
    }

    fn header<P: AsRef<[u8]>>(&self, id: Id, parts: &[P]) -> Vec<u8> {
        let mut checksum = crc32fast::Hasher::new();
        parts.iter().for_each(|part| checksum.update(part.as_ref()));
        let length = parts.iter().map(|part| part.as_ref().len() as u64).sum();
        let words = [VERSION, checksum.finalize()].map(u32::to_le_bytes);
        [MAGIC, words.as_flattened(), [self.key, id, length].map(u64::to_le_bytes).as_flattened()].concat()
    }

    /// A file appears whole or not at all; the checksum catches what a power cut leaves. False if it failed.
    pub fn write(&mut self, kind: FileKind, id: Id, parts: &[&[u8]]) -> bool {
        let (name, partial) = ((self.key, kind, id), self.path.join(PARTIAL));
        let written = create(&partial).and_then(|mut file| {
            file.write_all(&self.header(id, parts))?;
            parts.iter().try_for_each(|part| file.write_all(part))?;
            fs::rename(&partial, self.path.join(spell(name)))
        });
        if let Err(error) = &written {
            if !std::mem::replace(&mut self.has_warned, true) {
                tracing::warn!("cannot save conversations in {}: {error}", self.path.display());
            }
            // It may never have been created.
            let _ = fs::remove_file(partial);
            return false;
        }
        let bytes = (HEADER_BYTES + parts.iter().map(|part| part.len()).sum::<usize>()) as u64;
        self.bytes += bytes;
        self.files.insert(name, bytes);
        true
    }

    /// A file's contents in parts of the given `sizes`, or a warning.
    pub fn read(&self, kind: FileKind, id: Id, sizes: &[usize]) -> Option<Vec<Vec<u8>>> {
        let path = self.path.join(spell((self.key, kind, id)));
        let read = File::open(&path).and_then(|mut file| {
            let mut next = |size: usize| {
                let mut part = vec![0; size];
                file.read_exact(&mut part).map(|()| part)
            };
            let header = next(HEADER_BYTES)?;
            let parts: Vec<_> = sizes.iter().map(|&size| next(size)).collect::<io::Result<_>>()?;
            let is_sound = header == self.header(id, &parts);
            is_sound.then_some(parts).ok_or_else(|| io::Error::other("its header or checksum is wrong"))
        });
        read.inspect_err(|error| tracing::warn!("ignoring the damaged file {}: {error}", path.display())).ok()
    }

    pub fn read_whole(&self, kind: FileKind, id: Id) -> Option<Vec<u8>> {
        /// Far more than the index of the longest context.
        const MOST_BYTES: u64 = 1 << 28;
        let bytes = *self.files.get(&(self.key, kind, id))?.min(&MOST_BYTES) as usize;
        self.read(kind, id, &[bytes.saturating_sub(HEADER_BYTES)])?.pop()
    }

    pub fn remove(&mut self, kind: FileKind, id: Id) {
        self.delete((self.key, kind, id));
    }

    fn delete(&mut self, name: Name) {
        if let Some(bytes) = self.files.remove(&name) {
            self.bytes -= bytes;
            // One that stays is found again, and deleted, at the next start.
            let _ = fs::remove_file(self.path.join(spell(name)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_closed_folder_is_free_while_another_thread_starts_a_program() {
        let path = tempfile::TempDir::new().unwrap();
        let open = || Folder::open(path.path(), 1, 0);
        let folder = open().unwrap();
        let _inherited = folder.lock.try_clone().unwrap();
        assert!(open().is_err());
        drop(folder);
        open().unwrap();
    }
}

//! The inventory of the prefix cache's folder: which files it has, which indexes list which blocks, and how much
//! room is left.
//!
//! The folder may also hold checkpoints that this engine cannot use, such as another model's or a later release's.
//! They count towards its size, and are deleted only to make room. Files with other names are left alone.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::block_refs::Id;
use super::file::{FileKind, FileName, HEADER_BYTES, PARTIAL_NAME, ReadError};
use super::index::Index;

/// Far more than the index of the longest context.
const MAX_INDEX_BYTES: u64 = 1 << 28;
/// The disk space that the folder leaves to other programs. Where a quarter of its room is less, it leaves that.
const MAX_RESERVED_BYTES: u64 = 1 << 30;

#[derive(Default)]
struct Entry {
    bytes: u64,
    /// For an index, the blocks that it lists.
    blocks: Vec<Id>,
    /// For a block, the indexes that list it, plus one while the cache in memory relies on the file.
    references: u32,
}

pub struct Folder {
    path: PathBuf,
    /// The key in the names of this engine's files.
    key: u64,
    budget: u64,
    files: BTreeMap<FileName, Entry>,
    bytes: u64,
    /// Files that have left the inventory, but not yet the disk.
    deletions: Vec<FileName>,
    deletion_bytes: u64,
    /// The newest index that could not be read. It may list any older block.
    newest_unread_index: Id,
}

impl Folder {
    /// Lists the files, and reads none of them.
    pub fn open(path: &Path, key: u64, budget: u64) -> io::Result<Self> {
        let mut files = BTreeMap::new();
        for entry in fs::read_dir(path)? {
            let entry = entry?;
            if let Some(name) = entry.file_name().to_str().and_then(FileName::parse) {
                files.insert(name, Entry { bytes: entry.metadata()?.len(), ..Entry::default() });
            } else if entry.file_name() == PARTIAL_NAME {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(Folder {
            path: path.to_owned(),
            key,
            budget,
            bytes: files.values().map(|entry| entry.bytes).sum(),
            files,
            deletions: Vec::new(),
            deletion_bytes: 0,
            newest_unread_index: 0,
        })
    }

    /// Reads every index, to learn which blocks are in use, and deletes the damaged ones. Returns those with this
    /// engine's key, oldest first.
    pub fn read_indexes(&mut self) -> Vec<(Id, Index)> {
        let names: Vec<_> = self.files.keys().copied().filter(|name| name.kind == FileKind::Index).collect();
        let mut own = Vec::new();
        let mut unread = Vec::new();
        for name in names {
            match self.read_index(name) {
                Ok(index) => {
                    self.list_blocks(name, index.refs.ids());
                    own.extend((name.key == self.key).then_some((name.id, index)));
                }
                Err(ReadError::Damaged) => {
                    tracing::warn!("deleting the damaged file {}", self.path_of(name).display());
                    self.delete(name);
                }
                Err(error) => {
                    self.newest_unread_index = self.newest_unread_index.max(name.id);
                    unread.push((name, error));
                }
            }
        }
        if let Some((name, error)) = unread.first() {
            let path = self.path_of(*name);
            let count = unread.len();
            tracing::warn!("{count} saved conversations are kept but not used; {}: {error}", path.display());
        }
        own
    }

    fn read_index(&self, name: FileName) -> Result<Index, ReadError> {
        let size = (self.files[&name].bytes.min(MAX_INDEX_BYTES) as usize).saturating_sub(HEADER_BYTES);
        let contents = name.read(&self.path, &[size])?;
        Index::decode(contents.version, &contents.parts[0]).ok_or(ReadError::Damaged)
    }

    /// A block's contents, in parts of the given `sizes`.
    pub fn read_block(&self, id: Id, sizes: &[usize]) -> Result<Vec<Vec<u8>>, ReadError> {
        Ok(self.name(FileKind::Block, id).read(&self.path, sizes)?.parts)
    }

    /// The name of one of this engine's files.
    pub fn name(&self, kind: FileKind, id: Id) -> FileName {
        FileName { key: self.key, kind, id }
    }

    pub fn path_of(&self, name: FileName) -> PathBuf {
        self.path.join(name.to_string())
    }

    pub fn contains(&self, kind: FileKind, id: Id) -> bool {
        self.files.contains_key(&self.name(kind, id))
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The size that the user allows.
    pub fn budget(&self) -> u64 {
        self.budget
    }

    /// Unlimited if the system does not say.
    pub fn free_disk_bytes(&self) -> u64 {
        fs4::available_space(&self.path).unwrap_or(u64::MAX)
    }

    /// The size that the folder may have: within the budget, and leaving a part of the disk to others.
    pub fn capacity(&self, free_disk_bytes: u64) -> u64 {
        let room = free_disk_bytes.saturating_add(self.bytes + self.deletion_bytes);
        self.budget.min(room - MAX_RESERVED_BYTES.min(room / 4))
    }

    /// Ids rise with time over all keys, so this is the newest file's.
    pub fn last_id(&self) -> Id {
        self.files.keys().map(|name| name.id).max().unwrap_or(0)
    }

    /// The files that can be deleted by themselves: every index, and the blocks that nothing refers to.
    pub fn deletable(&self) -> impl Iterator<Item = FileName> {
        self.files.iter().filter(|(_, entry)| entry.references == 0).map(|(&name, _)| name)
    }

    /// Notes a file that has been written. An index lists `blocks`.
    pub fn add(&mut self, name: FileName, content_bytes: u64, blocks: impl Iterator<Item = Id>) {
        let entry = self.files.entry(name).or_default();
        let bytes = HEADER_BYTES as u64 + content_bytes;
        self.bytes = self.bytes - entry.bytes + bytes;
        entry.bytes = bytes;
        // An index that is written again in a later version lists the same blocks.
        if entry.blocks.is_empty() {
            self.list_blocks(name, blocks);
        }
    }

    fn list_blocks(&mut self, index: FileName, blocks: impl Iterator<Item = Id>) {
        let mut listed = Vec::new();
        for id in blocks {
            if let Some(block) = self.files.get_mut(&FileName { kind: FileKind::Block, id, ..index }) {
                block.references += 1;
                listed.push(id);
            }
        }
        self.files.entry(index).and_modify(|entry| entry.blocks = listed);
    }

    /// Keeps a block's file until [`Self::release_block`], whether or not an index lists it.
    pub fn retain_block(&mut self, id: Id) {
        self.files.entry(self.name(FileKind::Block, id)).and_modify(|entry| entry.references += 1);
    }

    pub fn release_block(&mut self, id: Id) {
        self.release(self.name(FileKind::Block, id));
    }

    fn release(&mut self, block: FileName) {
        let Some(entry) = self.files.get_mut(&block) else { return };
        entry.references -= 1;
        if entry.references == 0 && block.id > self.newest_unread_index {
            self.delete(block);
        }
    }

    /// Deletes a file if it is there. An index takes the blocks with it that nothing else refers to.
    pub fn delete(&mut self, name: FileName) {
        let Some(entry) = self.files.remove(&name) else { return };
        self.bytes -= entry.bytes;
        self.deletion_bytes += entry.bytes;
        self.deletions.push(name);
        for id in entry.blocks {
            self.release(FileName { kind: FileKind::Block, id, ..name });
        }
    }

    pub fn has_deletions(&self) -> bool {
        !self.deletions.is_empty()
    }

    /// The files that the writer must remove from the disk.
    pub fn take_deletions(&mut self) -> Vec<FileName> {
        self.deletion_bytes = 0;
        std::mem::take(&mut self.deletions)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_folder_leaves_a_part_of_a_small_disk_free() {
        const MIB: u64 = 1 << 20;
        let path = tempfile::TempDir::new().unwrap();
        let mut folder = Folder::open(path.path(), 1, 32_768 * MIB).unwrap();
        folder.add(folder.name(FileKind::Block, 1), 8 * MIB - HEADER_BYTES as u64, std::iter::empty());
        let capacities = [0, 8, 8184, 100_000].map(|free| folder.capacity(free * MIB) / MIB);
        assert_eq!(capacities, [6, 12, 7168, 32_768]);
    }
}

//! The disk cache of compiled kernels. An entry holds [`MAGIC`], the binary's SHA-256, and the binary. Its modification
//! time is that of its last use.
//!
//! Processes share the folder without a lock. An entry is written atomically and read whole, so the worst that one
//! process can do to another is to make it compile again.

use std::cmp::Reverse;
use std::fs::{self, DirEntry, File};
use std::io::{self, Read};
use std::path::PathBuf;
use std::sync::Once;
use std::time::SystemTime;

use sha2::{Digest, Sha256};
use varve_os::WholeFile;

/// Tells an entry from somebody else's file that is named after a hash.
const MAGIC: [u8; 4] = *b"VRKC";
/// The size limit of all entries together.
pub(super) const MAX_BYTES: u64 = 256 << 20;

#[derive(Debug)]
pub(super) struct BinaryCache {
    folder: PathBuf,
    warned: Once,
}

/// A file name that depends on every part and on where each one ends.
pub fn key<'a>(parts: impl IntoIterator<Item = &'a str>) -> String {
    let mut hash = Sha256::new();
    for part in parts {
        hash.update((part.len() as u64).to_le_bytes());
        hash.update(part);
    }
    hash.finalize().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn is_key(name: &str) -> bool {
    name.len() == 64 && name.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// The last use and the length of a file, if it is an entry.
fn describe(file: &DirEntry) -> Option<(SystemTime, u64)> {
    let found = file
        .metadata()
        .ok()
        .filter(|found| found.is_file() && file.file_name().to_str().is_some_and(is_key))?;
    let mut start = [0; MAGIC.len()];
    File::open(file.path()).ok()?.read_exact(&mut start).ok()?;
    (start == MAGIC).then_some((found.modified().ok()?, found.len()))
}

impl BinaryCache {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, warned: Once::new() }
    }

    /// The binary, unless its entry is absent or damaged.
    pub fn get(&self, key: &str) -> Option<Vec<u8>> {
        let path = self.folder.join(key);
        let entry = fs::read(&path).ok()?;
        // Access times are unreliable, so the use is recorded as a modification. A read-only folder still works.
        let _ = File::options().write(true).open(path).and_then(|file| file.set_modified(SystemTime::now()));
        let (digest, binary) = entry.strip_prefix(&MAGIC)?.split_first_chunk::<32>()?;
        (Sha256::digest(binary)[..] == digest[..]).then(|| binary.to_vec())
    }

    /// Stores a binary. A failure only costs the next start some time, so it is a warning.
    pub fn put(&self, key: &str, binary: &[u8]) {
        if let Err(error) = self.write(key, binary) {
            self.warned.call_once(|| {
                tracing::warn!("cannot keep compiled kernels in {}: {error}", self.folder.display());
            });
        }
    }

    fn write(&self, key: &str, binary: &[u8]) -> io::Result<()> {
        fs::create_dir_all(&self.folder)?;
        let path = self.folder.join(key);
        // An entry that cannot be read is not known to be damaged, so it is not replaced.
        if let Err(error) = fs::read(&path)
            && error.kind() != io::ErrorKind::NotFound
        {
            return Err(error);
        }
        WholeFile::save(&path, [&MAGIC, &Sha256::digest(binary)[..], binary].concat())
    }

    /// Keeps as many of the entries that were used last as fit into `max_bytes`.
    pub fn prune(&self, max_bytes: u64) {
        WholeFile::remove_abandoned_parts(&self.folder, is_key);
        let files = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let mut entries: Vec<_> = files.filter_map(|file| Some((describe(&file)?, file.path()))).collect();
        entries.sort_by_key(|&((used, _), _)| Reverse(used));
        let mut total = 0u64;
        for ((_, bytes), path) in entries {
            total = total.saturating_add(bytes);
            if total > max_bytes {
                // Another process may have been quicker.
                let _ = varve_os::remove_file(path);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::thread;
    use std::time::Duration;

    use super::*;

    const IMAGE: &[u8] = b"image";
    const ENTRY_BYTES: u64 = (MAGIC.len() + 32 + IMAGE.len()) as u64;

    #[test]
    fn keys_depend_on_where_parts_end() {
        assert_ne!(key(["ab", "c"]), key(["a", "bc"]));
        assert_eq!(key(["ab", "c"]), key(["ab", "c"]));
    }

    #[test]
    fn a_damaged_entry_is_a_miss_until_rewritten() {
        let folder = tempfile::tempdir().unwrap();
        let cache = BinaryCache::new(folder.path().join("kernels"));
        assert_eq!(cache.get("a"), None);
        cache.put("a", IMAGE);
        let entry = fs::read(cache.folder.join("a")).unwrap();
        for len in 0..entry.len() {
            fs::write(cache.folder.join("a"), &entry[..len]).unwrap();
            assert_eq!(cache.get("a"), None);
        }
        cache.put("a", IMAGE);
        assert_eq!(cache.get("a").unwrap(), IMAGE);
        assert_eq!(fs::read_dir(&cache.folder).unwrap().count(), 1);
    }

    #[test]
    #[cfg(unix)]
    fn an_entry_that_cannot_be_read_is_neither_replaced_nor_pruned() {
        let folder = tempfile::tempdir().unwrap();
        let cache = BinaryCache::new(folder.path().into());
        let key = key(["a"]);
        // A symlink to itself cannot be read, even by root.
        let entry = folder.path().join(&key);
        std::os::unix::fs::symlink(&entry, &entry).unwrap();
        cache.put(&key, IMAGE);
        cache.prune(0);
        assert_eq!(cache.get(&key), None);
        assert!(entry.is_symlink());
    }

    #[test]
    fn an_unwritable_folder_keeps_nothing() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let cache = BinaryCache::new(file.path().join("kernels"));
        cache.put("a", IMAGE);
        assert_eq!(cache.get("a"), None);
    }

    #[test]
    fn the_least_recently_used_entries_go_first() {
        let folder = tempfile::tempdir().unwrap();
        let cache = BinaryCache::new(folder.path().into());
        let keys = ["a", "b", "c", "d"].map(|name| key([name]));
        for (day, key) in (1..).zip(&keys) {
            cache.put(key, IMAGE);
            let entry = File::options().write(true).open(cache.folder.join(key)).unwrap();
            entry.set_modified(SystemTime::UNIX_EPOCH + Duration::from_hours(24 * day)).unwrap();
        }
        cache.get(&keys[0]).unwrap();
        let kept_within = |bytes| {
            cache.prune(bytes);
            keys.each_ref().map(|key| cache.folder.join(key).exists())
        };
        assert_eq!(kept_within(4 * ENTRY_BYTES), [true; 4]);
        assert_eq!(kept_within(4 * ENTRY_BYTES - 1), [true, false, true, true]);
        assert_eq!(kept_within(ENTRY_BYTES), [true, false, false, false]);
    }

    #[test]
    fn only_its_own_files_count_and_are_removed() {
        let folder = tempfile::tempdir().unwrap();
        let cache = BinaryCache::new(folder.path().into());
        let own = key(["own"]);
        let path = |name: &str| folder.path().join(name);
        cache.put(&own, IMAGE);
        let abandoned = path(&format!("{own}.1-0.part"));
        let foreign = ["copy", &key(["blob"]), "notes.1-0.part"].map(path);
        fs::copy(path(&own), &foreign[0]).unwrap();
        foreign[1..].iter().chain([&abandoned]).for_each(|path| fs::write(path, [7; 1000]).unwrap());
        let begun = WholeFile::create(&path(&key(["begun"]))).unwrap();
        cache.prune(ENTRY_BYTES);
        assert!(path(&own).exists() && !abandoned.exists());
        cache.prune(0);
        assert!(!path(&own).exists() && foreign.iter().all(|path| path.exists()));
        begun.finish().unwrap();
    }

    #[test]
    fn several_users_at_once_get_an_image_or_a_miss_and_keep_the_bound() {
        let folder = tempfile::tempdir().unwrap();
        let work = |user: usize| {
            let cache = BinaryCache::new(folder.path().into());
            for round in 0..10 {
                let key = key([((user + round) % 5).to_string().as_str()]);
                cache.write(&key, IMAGE).unwrap();
                cache.prune(2 * ENTRY_BYTES);
                assert!(cache.get(&key).is_none_or(|binary| binary == IMAGE));
            }
        };
        thread::scope(|scope| (0..3).for_each(|user| drop(scope.spawn(move || work(user)))));
        assert!(fs::read_dir(&folder).unwrap().count() <= 2);
    }
}

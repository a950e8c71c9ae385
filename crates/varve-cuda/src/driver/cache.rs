//! Compiled images on disk. An entry is the image's SHA-256 followed by the image.

use std::io;
use std::path::PathBuf;
use std::sync::Once;

use sha2::{Digest, Sha256};
use varve_os::WholeFile;

#[derive(Debug)]
pub(super) struct Cache {
    folder: PathBuf,
    warned: Once,
}

/// A file name that depends on every part and on where each one ends.
pub(super) fn key<'a>(parts: impl IntoIterator<Item = &'a str>) -> String {
    let mut hash = Sha256::new();
    for part in parts {
        hash.update((part.len() as u64).to_le_bytes());
        hash.update(part);
    }
    hash.finalize().iter().map(|byte| format!("{byte:02x}")).collect()
}

impl Cache {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, warned: Once::new() }
    }

    /// The image, unless its entry is absent or damaged.
    pub fn get(&self, key: &str) -> Option<Vec<u8>> {
        let entry = std::fs::read(self.folder.join(key)).ok()?;
        let (digest, image) = entry.split_first_chunk::<32>()?;
        (Sha256::digest(image)[..] == digest[..]).then(|| image.to_vec())
    }

    /// Stores an image. A failure only costs the next start some time, so it is a warning.
    pub fn put(&self, key: &str, image: &[u8]) {
        if let Err(error) = self.write(key, image) {
            self.warned.call_once(|| {
                tracing::warn!("cannot keep compiled kernels in {}: {error}", self.folder.display());
            });
        }
    }

    fn write(&self, key: &str, image: &[u8]) -> io::Result<()> {
        std::fs::create_dir_all(&self.folder)?;
        WholeFile::save(&self.folder.join(key), [&Sha256::digest(image)[..], image].concat())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_depend_on_where_parts_end() {
        assert_ne!(key(["ab", "c"]), key(["a", "bc"]));
        assert_eq!(key(["ab", "c"]), key(["ab", "c"]));
    }

    #[test]
    fn a_damaged_entry_is_a_miss_until_rewritten() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache::new(folder.path().join("kernels"));
        assert_eq!(cache.get("a"), None);
        cache.put("a", b"image");
        let entry = std::fs::read(cache.folder.join("a")).unwrap();
        for len in 0..entry.len() {
            std::fs::write(cache.folder.join("a"), &entry[..len]).unwrap();
            assert_eq!(cache.get("a"), None);
        }
        cache.put("a", b"image");
        assert_eq!(cache.get("a").unwrap(), b"image");
        assert_eq!(std::fs::read_dir(&cache.folder).unwrap().count(), 1);
    }

    #[test]
    fn an_unwritable_folder_keeps_nothing() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let cache = Cache::new(file.path().join("kernels"));
        cache.put("a", b"image");
        assert_eq!(cache.get("a"), None);
    }
}

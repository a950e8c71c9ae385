//! The models that can be pulled by name. The data is `catalogue.json`, in the order of recommendation.

use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

/// Some files of a repository on Hugging Face: the shards of a GGUF, or a checkpoint of safetensors.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Entry {
    /// What the user types.
    pub name: String,
    /// A few words for a list.
    pub summary: String,
    /// `owner/name` on the hub.
    pub repository: String,
    /// The commit.
    pub revision: String,
    /// What tells it from the repository's other GGUFs.
    pub quant: Option<String>,
    /// The entry that holds its draft head.
    pub mtp: Option<String>,
    /// The entry that holds its vision encoder.
    pub mmproj: Option<String>,
    /// Whether it is such an addition to a model.
    pub is_extra: bool,
    /// The first shard comes first.
    pub files: Vec<RemoteFile>,
}

/// A file of a repository, and how to recognise it.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct RemoteFile {
    /// Its path in the repository.
    pub name: String,
    /// Its length in bytes.
    pub size: u64,
    /// Its hash, in lower-case hexadecimal. Without one, the hub is asked for its own.
    pub sha256: Option<String>,
}

/// Everything that has a name.
pub fn catalogue() -> &'static [Entry] {
    static ENTRIES: LazyLock<Vec<Entry>> = LazyLock::new(|| {
        serde_json::from_str(include_str!("../catalogue.json")).expect("the catalogue is valid")
    });
    &ENTRIES
}

impl Entry {
    /// The bytes of all its files.
    pub fn download_bytes(&self) -> u64 {
        self.files.iter().fold(0, |total, file| file.size.saturating_add(total))
    }

    /// The repository's name without its owner.
    pub(crate) fn title(&self) -> &str {
        last_part(&self.repository)
    }

    /// Whether its files have to be converted.
    pub(crate) fn is_checkpoint(&self) -> bool {
        !self.files.iter().any(|file| gguf_stem(&file.name).is_some())
    }
}

impl RemoteFile {
    /// Its name in a store.
    pub(crate) fn base_name(&self) -> &str {
        last_part(&self.name)
    }
}

/// `path` without its extension, if that is `.gguf` in any letter case.
pub(crate) fn gguf_stem(path: &str) -> Option<&str> {
    path.rsplit_once('.')
        .filter(|(_, extension)| extension.eq_ignore_ascii_case("gguf"))
        .map(|(stem, _)| stem)
}

pub(crate) fn last_part(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or_default()
}

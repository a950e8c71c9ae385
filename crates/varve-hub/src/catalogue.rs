//! The models that can be pulled by name. The data is `catalogue.json`.

use std::sync::LazyLock;

use serde::Deserialize;

use crate::{Error, Result};

/// One model: a safetensors checkpoint on Hugging Face, pinned to a commit.
#[derive(Clone, Debug, Deserialize)]
pub struct Entry {
    /// What the user types.
    pub name: String,
    /// `owner/name` on the hub.
    pub repository: String,
    /// The commit.
    pub revision: String,
    /// All that the import needs.
    pub files: Vec<RemoteFile>,
}

/// A file of a repository, and how to recognise it.
#[derive(Clone, Debug, Deserialize)]
pub struct RemoteFile {
    /// Its name in the repository.
    pub name: String,
    /// Its length in bytes.
    pub size: u64,
    /// Its hash, in lower-case hexadecimal.
    pub sha256: String,
}

/// Every model that has a name.
pub fn catalogue() -> &'static [Entry] {
    static ENTRIES: LazyLock<Vec<Entry>> = LazyLock::new(|| {
        serde_json::from_str(include_str!("../catalogue.json")).expect("the catalogue is valid")
    });
    &ENTRIES
}

impl Entry {
    /// The entry with this name or repository, in any letter case.
    pub fn named(name: &str) -> Result<&'static Entry> {
        let matches = |entry: &&Entry| {
            [&entry.name, &entry.repository].iter().any(|known| known.eq_ignore_ascii_case(name))
        };
        catalogue().iter().find(matches).ok_or_else(|| {
            let known: Vec<&str> = catalogue().iter().map(|entry| entry.name.as_str()).collect();
            Error::UnknownModel { name: name.to_owned(), known: known.join(", ") }
        })
    }

    /// The repository's name without its owner.
    pub fn title(&self) -> &str {
        self.repository.rsplit('/').next().unwrap_or_default()
    }
}

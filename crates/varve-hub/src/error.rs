//! Why a model could not be fetched or imported.

use std::io;
use std::path::{Path, PathBuf};

/// The result of fetching or importing.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a model could not be fetched or imported. Each message is complete by itself.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The catalogue has no such name.
    #[error(
        "the catalogue has no model {name:?}; it has {known}, and any owner/repo[:QUANT] on Hugging Face works too"
    )]
    UnknownModel {
        /// The name asked for.
        name: String,
        /// The names that exist.
        known: String,
    },
    /// A repository does not hold the one model that was asked for.
    #[error("cannot pull {repository}: {cause}")]
    Repository {
        /// `owner/name`.
        repository: String,
        /// What it holds instead.
        cause: String,
    },
    /// A model's header cannot be read from the hub.
    #[error("cannot read the header of {model}: {cause}")]
    Header {
        /// Its name.
        model: String,
        /// Why not.
        cause: String,
    },
    /// The store has no model of this name.
    #[error("no model named {0:?} has been pulled; `varve list` shows those that have")]
    NotStored(String),
    /// A download would fill the disk.
    #[error(
        "{} needs {:.1} GB more, but its disk has {:.1} GB free; make room, or set VARVE_HOME to a larger disk",
        folder.display(), *needed as f64 / 1e9, *free as f64 / 1e9
    )]
    Space {
        /// Where the files go.
        folder: PathBuf,
        /// Bytes still to be written.
        needed: u64,
        /// Bytes that are free.
        free: u64,
    },
    /// The system refused a file operation.
    #[error("cannot {action} {}: {cause}", path.display())]
    File {
        /// What was tried.
        action: &'static str,
        /// The file or folder.
        path: PathBuf,
        /// The system's answer.
        cause: io::Error,
    },
    /// The hub cannot be reached, refuses, or sends the wrong bytes.
    #[error("cannot download {url}: {cause}")]
    Download {
        /// What was asked for.
        url: String,
        /// What went wrong, and what to do about it.
        cause: String,
    },
    /// The hub has no such repository, commit or file.
    #[error("cannot download {url}: {cause}")]
    NotFound {
        /// What was asked for.
        url: String,
        /// What the hub answered.
        cause: String,
    },
    /// An environment variable has a value that cannot be used.
    #[error("{0}")]
    Setting(String),
    /// A model's header shows that it cannot run.
    #[error("{model} cannot run, so it is not downloaded: {cause}")]
    Unsupported {
        /// Its name.
        model: String,
        /// What the header says.
        cause: String,
    },
    /// A symbolic link leads nowhere.
    #[error(
        "{} is a link to {}, which is not there; connect its disk, or remove the link",
        link.display(), target.display()
    )]
    BrokenLink {
        /// The link.
        link: PathBuf,
        /// Where it points.
        target: PathBuf,
    },
    /// A model's folder holds something that this version must not overwrite or remove.
    #[error("{} is left alone: {cause}", path.display())]
    Foreign {
        /// The manifest.
        path: PathBuf,
        /// Why, and what to do.
        cause: String,
    },
    /// A stored file no longer has the hash with which it was stored.
    #[error(
        "{} has changed since it was stored: its SHA-256 is wrong. Unless you edited it, run `varve rm {model}` and \
         pull it again",
        path.display()
    )]
    Changed {
        /// The model's name.
        model: String,
        /// The file.
        path: PathBuf,
    },
    /// A checkpoint is damaged or of a kind that is not supported.
    #[error("cannot import {}: {cause}", path.display())]
    Import {
        /// The file or folder at fault.
        path: PathBuf,
        /// What is wrong with it.
        cause: String,
    },
}

impl Error {
    /// For `map_err`: the system refused `action` on `path`.
    pub(crate) fn file(action: &'static str, path: &Path) -> impl Fn(io::Error) -> Error {
        move |cause| Error::File { action, path: path.to_owned(), cause }
    }

    pub(crate) fn download(url: &str, cause: String) -> Error {
        Error::Download { url: crate::redact_urls(url), cause }
    }

    pub(crate) fn import(path: &Path, cause: impl ToString) -> Error {
        Error::Import { path: path.to_owned(), cause: cause.to_string() }
    }
}

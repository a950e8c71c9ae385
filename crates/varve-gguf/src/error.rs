//! What can be wrong with a GGUF file.

use std::io;
use std::path::{Path, PathBuf};

/// The result of reading a GGUF.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a model cannot be read. Each message is complete by itself.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// One file is unreadable or damaged.
    #[error("{}: {fault}", path.display())]
    File {
        /// The file or folder at fault.
        path: PathBuf,
        /// What is wrong with it.
        fault: Fault,
    },
    /// A required metadata key is absent.
    #[error("the model's metadata has no key `{0}`")]
    MissingKey(String),
    /// A metadata value has the wrong type or does not fit.
    #[error("metadata key `{key}` must be {expected}, but is {found}")]
    WrongValue {
        /// The key.
        key: String,
        /// The type that was asked for.
        expected: String,
        /// A short rendering of the value.
        found: String,
    },
    /// The system failed to read weights, which says nothing of what the file holds.
    #[error("cannot read tensor `{tensor}` from the model file: {cause}")]
    Unreadable {
        /// The tensor's name.
        tensor: String,
        /// What the system said.
        cause: io::Error,
    },
    /// Sampling the weights found bytes that no trained model holds.
    #[error("the model file is damaged: tensor `{tensor}` {problem}; download it again")]
    Weights {
        /// The tensor's name.
        tensor: String,
        /// What was found in it.
        problem: String,
    },
}

/// What is wrong with one file.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    /// The system refused to read it.
    #[error("cannot read it: {0}")]
    Io(io::Error),
    /// It is something else, as described.
    #[error("not a GGUF file: {0}")]
    NotGguf(&'static str),
    /// It has a version that cannot be read.
    #[error("GGUF version {0} is not supported (little-endian versions 2 and 3 are)")]
    Version(u32),
    /// It ends before the thing described.
    #[error("the file is truncated or corrupt: {0}; download it again")]
    Truncated(String),
    /// Its header contradicts itself.
    #[error("the header is damaged: {0}")]
    Header(String),
    /// A tensor is stored in a format that is not known.
    #[error("tensor `{tensor}` has the {}", describe_type(*.id))]
    UnknownFormat {
        /// The tensor's name.
        tensor: String,
        /// Its GGUF type id.
        id: u32,
    },
    /// The files of a split model do not belong together, or a folder holds no single model.
    #[error("{0}")]
    Shards(String),
}

impl Fault {
    pub(crate) fn at(self, path: &Path) -> Error {
        Error::File { path: path.to_owned(), fault: self }
    }
}

fn describe_type(id: u32) -> String {
    match varve_quant::Format::unsupported_name(id) {
        Some(name) => {
            format!("unsupported quantization type {id}, {name}; use another quantization of this model")
        }
        None => format!("unknown or unsupported quantization type {id}"),
    }
}

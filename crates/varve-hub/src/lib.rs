//! Catalogue, download and safetensors import.
//!
//! A [`Store`] is a folder of models that are ready to run. It fills itself from a [`Hub`], or from a folder
//! of safetensors. A file gets its final name only when it is complete, so a name is proof enough later.

mod catalogue;
mod download;
mod error;
mod import;
mod store;
#[cfg(test)]
mod tests;

pub use catalogue::{Entry, RemoteFile, catalogue};
pub use download::Hub;
pub use error::{Error, Result};
pub use import::is_checkpoint;
pub use store::Store;

/// Is told a task's name, the bytes done and the bytes in all.
pub type Progress<'a> = &'a dyn Fn(&'static str, u64, u64);

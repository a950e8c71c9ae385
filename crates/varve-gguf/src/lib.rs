//! Reads and writes GGUF files.

mod bytes;

pub use bytes::Bytes;

//! Reads and writes GGUF files and their shards.
//!
//! [`Gguf::open`] maps a model in place. Every count, length and offset in a header is checked
//! against the size of the file before anything is allocated for it.

mod bytes;
mod error;
mod header;
mod integrity;
mod metadata;
mod shards;
mod tensor;
mod value;
mod writer;

pub use bytes::Bytes;
pub use error::{Error, Fault, Result};
pub use metadata::Metadata;
pub use shards::Gguf;
pub use tensor::{Tensor, TensorInfo};
pub use value::{FromValue, Value};
pub use writer::Writer;

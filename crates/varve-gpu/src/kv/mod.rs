//! The host's side of the KV cache and of the recurrent state: block tables, pages in RAM, and copies for the prefix
//! cache.

mod host_pages;
mod saved;
mod sequences;

pub use host_pages::{HostPages, forget_cached_blocks};
pub use saved::{SavedState, Section};
pub use sequences::Sequences;

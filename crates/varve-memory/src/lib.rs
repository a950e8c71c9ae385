//! Where weights live on the host: experts in RAM, n-gram rows on disk.

mod ngram;
mod rows;

pub use ngram::{ngram_context, push_ngram_rows};
pub use rows::read_rows;

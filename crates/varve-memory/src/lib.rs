//! Where weights live on the host: experts in RAM, n-gram rows on disk.

mod experts;
mod ngram;
mod pages;
mod rows;

pub use experts::ExpertStore;
pub use ngram::{ngram_context, push_ngram_rows};
pub use rows::read_rows;

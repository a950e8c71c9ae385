//! Where weights live on the host: experts in RAM, n-gram rows on disk.

mod experts;
mod holding;
mod ngram;
mod pages;
mod ranking;
mod rows;

pub use experts::ExpertStore;
pub use holding::Holding;
pub use ngram::{ngram_context, push_ngram_rows};
pub use ranking::Ranking;
pub use rows::read_rows;

//! Where weights live on the host: experts in RAM, n-gram rows on disk.

mod expert_file;
mod expert_host;
mod expert_store;
mod io_pool;
mod miss_runner;
mod ngram;
mod pages;
mod ram_share;
mod ranking;
mod rows;

pub use expert_host::HostExperts;
pub use io_pool::IoPool;
pub use ngram::{ngram_context, push_ngram_rows};
pub use ram_share::RamShare;
pub use ranking::Ranking;
pub use rows::{MAX_ROW_READERS, read_rows};

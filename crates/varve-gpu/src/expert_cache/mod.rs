//! The host's side of the expert cache in VRAM.
//!
//! During decode the kernels own the cache's tables, and fill slots with the misses that they read over PCIe. The host
//! lays the slots out, fills them at first, lends some to prefill, and copies in the background those experts that the
//! kernels want but do not fetch themselves.

mod cache;
mod expert;
mod miss_policy;
mod miss_rates;
mod pinning;
mod slots;
mod upload;

pub use cache::{BorrowedScratch, ExpertCache};
pub use expert::{Expert, ExpertRoute};
pub use miss_policy::{MAX_CPU_USES, MissPolicy};
pub use miss_rates::MissRates;
pub use upload::{ExpertUploader, read_failed};

//! Windows.

mod files;
mod memory;
mod processors;

pub use files::*;
pub use memory::*;
pub use processors::*;

//! Block formats: layout, reference decode, encode for import.

mod format;

pub use format::Format;

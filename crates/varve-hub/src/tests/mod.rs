//! Imports of a tiny checkpoint, and pulls of it from a mock hub.

mod checkpoint;
mod import;
mod mock_hub;
mod pull;

fn quiet(_: &'static str, _: u64, _: u64) {}

//! Imports of a tiny checkpoint, and pulls from a mock hub.

mod headers;
mod import;
mod mock_hub;
mod names;
mod pull;
mod recovery;
mod redirects;
mod store;

fn quiet(_: &'static str, _: u64, _: u64) {}

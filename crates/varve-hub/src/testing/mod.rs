//! A tiny checkpoint and a local hub, for tests.

mod checkpoint;
mod server;

pub use checkpoint::Checkpoint;
pub use server::{Files, Request, answer_as_hub, message, serve};

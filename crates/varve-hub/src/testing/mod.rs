//! A tiny checkpoint and a local hub, for tests.

mod safetensors_model;
mod server;

pub use safetensors_model::SafetensorsModel;
pub use server::{Files, Request, answer_as_hub, message, serve};

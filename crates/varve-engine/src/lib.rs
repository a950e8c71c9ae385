//! Stages, scheduler and sampling: the public Rust API.

//! Tests of the whole product, through the binary and through the engine's API.

#[macro_use]
mod harness;

mod damaged;
mod exactness;
mod generation;
mod oracle;
mod placement;
mod text;
mod verbs;

//! The verbs. Each has its `Args` and a `run`.

pub mod bench;
pub mod inspect;
pub mod logits;

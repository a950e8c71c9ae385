//! The verbs. Each has its `Args` and a `run`.

pub mod bench;
pub mod inspect;
pub mod logits;
pub mod pull;
pub mod run;
pub mod serve;
pub mod tokenize;

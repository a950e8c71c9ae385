//! What a model asks of a back end.
//!
//! A model is a [`Program`]: a list of coarse ops with their weights. A [`Device`] runs a range of its
//! layers, one [`Step`] at a time. Nothing here knows an architecture or a kind of hardware.

mod device;
mod drafts;
mod experts;
mod image;
mod kv;
pub mod mailbox;
mod matrix;
mod program;
mod residency;
mod rope;
mod stats;
mod step;
mod vision_encoder;

pub use device::{Device, DeviceError, KernelTime, PAGE_TOKENS, StageSpec, Stored};
pub use drafts::{DraftVocabulary, OpenDrafts};
pub use experts::{ExpertHost, ExpertLayout, ExpertMiss, slot_order};
pub use image::{Grid, Image};
pub use kv::{KV_GROUP, KvFormat, hadamard, mix_groups};
pub use matrix::{Experts, Matrix, Vector};
pub use program::{
    Attention, DeltaNet, DraftHead, Embedding, FeedForward, Gate, Head, HyperConnection, Indexer, Layer, Mix,
    Moe, Ngram, NgramTable, Op, Program, SharedExpert,
};
pub use residency::{MissCosts, Residency, Tier};
pub use rope::Rope;
pub use stats::{Counters, DraftCounts, ExpertUses, KvReads, Stats};
pub use step::{
    Adjustment, Candidate, Candidates, LogitsRequest, LogitsResult, LogitsSelection, MAX_CANDIDATES,
    MAX_DECODE_ROWS, Phase, Run, Step, StepOutput,
};
pub use vision_encoder::{LayerNorm, Linear, VisionEncoder, VisionEncoderBlock};

//! The interface between models and hardware.
//!
//! A model is a [`Program`]: layers of coarse ops with their weights. A [`Backend`] states what a range of those
//! layers, a *stage*, needs on its kind of hardware, and opens a [`Device`] that runs the stage one [`Step`] at a time.
//! Nothing here knows an architecture or a vendor.

mod backend;
mod depth;
mod device;
mod drafts;
mod error;
mod expert_host;
mod experts;
mod footprint;
mod ids;
mod image;
mod kv;
pub mod mailbox;
mod matrix;
mod ops;
mod profile;
mod program;
mod relative;
mod residency;
mod rope;
mod saved_layout;
pub mod slab;
mod stage_spec;
mod stats;
mod step;
mod tier_meter;
mod vision_encoder;

pub use backend::{
    Backend, Capabilities, DeviceInfo, ExpertCacheSpec, Progress, Sensors, StageSetup, StageShape,
};
pub use depth::{ConvolvedAdd, DepthInput, Message, StreamMix};
pub use device::{Device, Stored};
pub use drafts::{DraftVocabulary, OpenDrafts};
pub use error::DeviceError;
pub use expert_host::{ExpertHost, ExpertId, ExpertMiss, ExpertUsage, InVram, PendingRead, await_read};
pub use experts::{ExpertLayout, clean_slots, slot_order};
pub use footprint::{ALLOCATION_ALIGNMENT, Footprint, PrefillScratch};
pub use ids::{ExpertSetId, StateId, WeightId};
pub use image::{Grid, Image};
pub use kv::{KV_GROUP, KvFormat, hadamard, mix_groups};
pub use matrix::{Affine, Experts, Matrix, Vector};
pub use ops::{Attention, DeltaNet, FeedForward, Gate, Indexer, Moe, Ngram, Routing, SharedExpert};
pub use profile::KernelTime;
pub use program::{
    Block, Body, DraftHead, Embedding, Head, HyperConnection, Layer, NgramTable, PostStep, PreNorm, Program,
};
pub use relative::{RelativePositions, ShortConvolution};
pub use residency::{Residency, Tier};
pub use rope::Rope;
pub use saved_layout::{LayerLayout, SavedArray, SavedPart};
pub use stage_spec::{PAGE_TOKENS, StageSpec};
pub use stats::{Counters, DraftCounts, ExpertUses, KvReads, Stats};
pub use step::{
    Adjustment, Candidate, Candidates, LogitsRequest, LogitsResult, LogitsSelection, MAX_CANDIDATES,
    MAX_DECODE_ROWS, Phase, Run, Step, StepOutput,
};
pub use tier_meter::{TierActivity, TierMeter};
pub use varve_quant::exact::Glu;
pub use vision_encoder::{LayerNorm, Linear, VisionEncoder, VisionEncoderBlock};

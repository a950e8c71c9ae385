//! Lowers a program's ops to kernel calls and addresses. Nothing here touches a GPU.
//!
//! Prefill and decode share the row-wise kernels. They differ in the matrix products, which are bandwidth-bound
//! matrix-vector kernels in decode and tensor-core GEMMs in prefill, and in how far ops are fused.
//!
//! Start at `lowering.rs`. Each op has a file that adds its methods to [`Lowering`](lowering::Lowering), and
//! `decode_pass.rs` and `prefill_pass.rs` string those together.

mod attention;
mod bump;
mod call;
mod decode_pass;
mod deltanet;
mod dense;
mod depth;
mod draft;
mod feed_forward;
mod float_product;
mod footprint;
mod gemm;
mod lowering;
mod moe;
mod moe_prefill;
mod ngram;
mod prefetch;
mod prefill_pass;
mod probe;
mod project_shape;
mod relative;
mod residual;
mod sampling;
mod segment;
mod stage;
mod state;
mod step_io;
mod supported;
mod tables;
mod target;
mod tile;
mod vision_encoder;
mod watchdog;
mod weights;

pub use call::{Call, Order};
pub use decode_pass::{DecodeBuffers, DecodePass, HeadPass, PassKind};
pub use deltanet::apply_drafts;
pub use footprint::{LoweredStage, MAX_PROFILED_CALLS, prefill_scratch};
pub use gemm::{SKINNY_TOKENS, TILE as GEMM_TILE};
pub use moe::placement_bytes;
pub use moe_prefill::{JobBatch, RoutedLayer};
pub use prefetch::{MAX_PREFETCH_ROWS, MAX_PREFETCHES};
pub use prefill_pass::{ChunkShape, ExpertRing, PrefillPass, SHORT_PREFILL_ROWS};
pub use probe::probe_mailbox;
pub use sampling::{LogitsBuffers, MAX_ADJUSTMENTS};
pub use stage::{MissPath, Prefetching, StageLayout};
pub use state::{Array, KvCells, LayerState, Ring, StageState, StateKind, StreamedKv, cell_bytes};
pub use step_io::StepIo;
pub use supported::indexer_block_tokens;
pub use tables::{SetEntry, Tables};
pub use target::TargetLimits;
pub use vision_encoder::{VisionEncoderPass, VisionWeight};
pub use watchdog::Watchdog;
pub use weights::{Contents, Weights};

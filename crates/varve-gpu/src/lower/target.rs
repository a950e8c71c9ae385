//! What lowering assumes of a GPU.

use super::watchdog::Watchdog;

/// The limits of the GPUs that kernel calls are made for. Lowering reads these, and never a vendor or a generation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TargetLimits {
    /// Threads that run in lockstep: a warp, or a wave.
    pub warp_lanes: usize,
    /// The most shared memory of one block, static and dynamic together.
    pub shared_bytes: usize,
    /// Weight rows, and tokens, that a block of the tensor-core kernels multiplies.
    pub gemm_tile: usize,
    /// Set for a GPU whose launches must be short. It changes no footprint, so the planner leaves it out.
    pub watchdog: Option<Watchdog>,
}

impl TargetLimits {
    /// Holds for every GPU but Pascal.
    pub const CUDA: TargetLimits =
        TargetLimits { warp_lanes: 32, shared_bytes: 64 << 10, gemm_tile: 128, watchdog: None };

    /// Smaller tiles need no more VRAM, so a plan that was made with the usual limits holds.
    pub const PASCAL: TargetLimits = TargetLimits { shared_bytes: 48 << 10, ..Self::CUDA };

    /// What is set aside of `shared_bytes` for a kernel's static arrays.
    pub const STATIC_SHARED_BYTES: usize = 1024;

    /// Whether a block can have this much dynamic shared memory.
    pub fn has_shared(self, dynamic_bytes: usize) -> bool {
        dynamic_bytes + Self::STATIC_SHARED_BYTES <= self.shared_bytes
    }
}

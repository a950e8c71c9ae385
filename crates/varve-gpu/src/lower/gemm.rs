//! The tensor-core matrix products of prefill and of the vision encoder.

use varve_quant::Format;

use super::call::Call;
use crate::kernels::gemm::GemmArgs;
use crate::kernels::{codebook_bytes, constants, gemm_float, gemm_quantized};

/// Weight rows, and tokens, in a block: `TILE` in `gemm.cuh`.
pub const TILE: usize = 128;
/// One operand of a block in shared memory.
const OPERAND_BYTES: usize = TILE * 144;
const THREADS: usize = 256;

/// What a product is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum GemmKind {
    Dense,
    /// It rounds exactly as `varve_quant::exact` specifies for an expert.
    Expert,
    /// The up projection of a hyper-connection. Its products gate the normed streams, and it stores one blend for
    /// each four of those.
    HyperGates {
        streams: usize,
    },
}

/// A product of weights in `format` with `token_tiles` tiles of tokens.
pub fn gemm(label: &'static str, format: Format, kind: GemmKind, token_tiles: usize, args: GemmArgs) -> Call {
    let (blended_streams, row_tiles) = match kind {
        GemmKind::HyperGates { streams } => (streams, streams.div_ceil(4) * args.rows / streams / 32),
        GemmKind::Dense | GemmKind::Expert => (0, args.rows.div_ceil(TILE)),
    };
    let grid = [row_tiles, token_tiles, 1];
    if format.is_float() {
        let constants = constants!(FORMAT = format, BLENDED_STREAMS = blended_streams);
        let call = Call::new(gemm_float::GEMM, constants, grid, THREADS, args);
        return Call { label, shared_bytes: 3 * OPERAND_BYTES, ..call };
    }
    // Together these are the size of `Shared` in the kernel.
    let scale_bytes = 4 * 4 * (TILE + 4) * if format.has_minima() { 9 } else { 4 };
    let shared_bytes = 2 * OPERAND_BYTES + scale_bytes + codebook_bytes(format).max(16);
    let constants =
        constants!(FORMAT = format, EXACT = kind == GemmKind::Expert, BLENDED_STREAMS = blended_streams);
    Call { label, shared_bytes, ..Call::new(gemm_quantized::GEMM, constants, grid, THREADS, args) }
}

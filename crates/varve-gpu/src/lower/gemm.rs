//! The tensor-core matrix products of prefill and of the vision encoder.

use varve_quant::Format;

use super::call::Call;
use super::skinny::SkinnyShape;
use super::target::TargetLimits;
use crate::kernels::gemm::GemmArgs;
use crate::kernels::{NULL, codebook_bytes, constants, gemm_float, gemm_quantized, gemm_skinny};

/// Weight rows, and tokens, in a large tile.
pub const TILE: usize = 128;

/// Up to this many tokens, small tiles are faster for a matrix of any size.
const FEW_TOKENS: usize = 96;
/// So few large tiles leave much of even a small GPU idle.
const FEW_LARGE_TILES: usize = 40;
/// With fewer columns, a large tile ends too soon for that to matter.
const MANY_COLUMNS: usize = 1024;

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

/// Both sizes give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TileSize {
    /// It has the best throughput, but a thread block takes tens of microseconds.
    Large,
    /// For products that have few tokens, or too few large tiles to fill a GPU.
    Small,
}

/// The constants of `gemm.cuh`.
#[derive(Clone, Copy)]
struct GemmTile {
    rows: usize,
    token_warps: usize,
    token_pairs: usize,
}

impl GemmTile {
    fn new(size: TileSize, format: Format) -> Self {
        match size {
            TileSize::Large => GemmTile { rows: TILE, token_warps: 2, token_pairs: 4 },
            TileSize::Small if format.is_float() => GemmTile { rows: 32, token_warps: 4, token_pairs: 1 },
            TileSize::Small => GemmTile { rows: TILE, token_warps: 1, token_pairs: 1 },
        }
    }

    fn tokens(self) -> usize {
        16 * self.token_warps * self.token_pairs
    }
}

/// One launch of a GEMM kernel.
#[derive(Clone, Copy)]
pub struct Gemm {
    pub label: &'static str,
    pub format: Format,
    pub kind: GemmKind,
    /// Equal parts of the columns (split-K). Each one's products follow those of the one before.
    pub splits: usize,
    pub args: GemmArgs,
}

impl Gemm {
    /// The product with `args.tokens` tokens, in the tiles that suit their number.
    pub fn for_tokens(self, limits: TargetLimits) -> Call {
        let GemmArgs { rows, columns, tokens, .. } = self.args;
        let large_tiles = rows.div_ceil(TILE) * tokens.div_ceil(TILE) * self.splits;
        let leaves_gpu_idle = large_tiles <= FEW_LARGE_TILES && columns / self.splits >= MANY_COLUMNS;
        let wants_small = tokens <= FEW_TOKENS || leaves_gpu_idle || !has_large_tiles(self.format, limits);
        // The skinny kernel reads whole blocks, so a split must not start inside one.
        let has_whole_blocks = (columns / self.splits).is_multiple_of(self.format.block_values());
        self.with_tiles(
            if wants_small && has_whole_blocks { TileSize::Small } else { TileSize::Large },
            limits,
        )
    }

    /// The product with `args.tokens` tokens.
    pub fn with_tiles(self, size: TileSize, limits: TargetLimits) -> Call {
        self.for_jobs(size, self.args.tokens.div_ceil(GemmTile::new(size, self.format).tokens()), limits)
    }

    /// The product for `jobs` jobs, none of which has more uses than a tile has tokens.
    pub fn for_jobs(self, size: TileSize, jobs: usize, limits: TargetLimits) -> Call {
        let Gemm { label, format, kind, splits, args } = self;
        let mut tile = GemmTile::new(size, format);
        let skinny_bytes = |rows: usize| {
            SkinnyShape { row_warps: rows / 32, segment_warps: 1 }.shared_bytes(format, args.columns / splits)
        };
        if size == TileSize::Small && !format.is_float() && !limits.has_shared(skinny_bytes(tile.rows)) {
            tile.rows /= 2;
        }
        let (blended_streams, row_tiles) = match kind {
            GemmKind::HyperGates { streams } => {
                (streams, streams.div_ceil(4) * args.rows / streams / (tile.rows / 4))
            }
            GemmKind::Dense | GemmKind::Expert => (0, args.rows.div_ceil(tile.rows)),
        };
        let mut constants = constants!(
            FORMAT = format,
            IS_AFFINE = args.affine.scales != NULL || args.affine.biases != NULL,
            BLENDED_STREAMS = blended_streams,
            TILE_ROWS = tile.rows,
            TOKEN_WARPS = tile.token_warps,
            TOKEN_PAIRS = tile.token_pairs,
        );
        let exact = kind == GemmKind::Expert;
        let (kernel, shared_bytes) = match size {
            _ if format.is_float() => {
                let shared_bytes = |step_bytes: usize| (tile.rows + 2 * tile.tokens()) * (step_bytes + 16);
                let longest = if size == TileSize::Large { 128 } else { 256 };
                let step_bytes = if limits.has_shared(shared_bytes(longest)) { longest } else { longest / 2 };
                constants.extend(constants!(STEP_BYTES = step_bytes));
                (gemm_float::GEMM, shared_bytes(step_bytes))
            }
            TileSize::Large => {
                constants.extend(constants!(EXACT = exact));
                (gemm_quantized::GEMM, large_shared_bytes(format))
            }
            TileSize::Small => {
                let alignment = SkinnyShape::alignment(format, args.columns / splits);
                constants.extend(constants!(EXACT = exact, ROW_ALIGNMENT = alignment));
                (gemm_skinny::GEMM_SKINNY, skinny_bytes(tile.rows))
            }
        };
        let threads = tile.rows * tile.token_warps;
        Call { label, shared_bytes, ..Call::new(kernel, constants, [row_tiles, jobs, splits], threads, args) }
    }
}

/// Whether a large tile of this format fits a block's shared memory. On Pascal, those with minima or a codebook do not.
pub fn has_large_tiles(format: Format, limits: TargetLimits) -> bool {
    format.is_float() || limits.has_shared(large_shared_bytes(format))
}

/// The size of `Shared` in `gemm_quantized.cu`.
fn large_shared_bytes(format: Format) -> usize {
    let planes = if format.has_minima() { 9 } else { 4 };
    2 * TILE * 144 + planes * 4 * (TILE + 4) * size_of::<f32>() + codebook_bytes(format).max(16)
}

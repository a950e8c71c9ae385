//! The tensor-core matrix products of prefill and of the vision encoder.

use varve_quant::Format;

use super::call::Call;
use super::segment::{self, FactorPlanes, SEGMENT_COLUMNS};
use super::target::TargetLimits;
use crate::kernels::gemm::GemmArgs;
use crate::kernels::{NULL, codebook_bytes, constants, gemm_float, gemm_quantized, gemm_skinny};

/// Weight rows, and tokens, in a large tile.
pub const TILE: usize = 128;
/// The tokens in a skinny tile.
pub const SKINNY_TOKENS: usize = 16;

/// With fewer tiles than this, much of a GPU would be idle, and smaller ones are faster.
const ENOUGH_TILES: usize = 160;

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

/// All sizes give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TileSize {
    /// It has the best throughput, but a thread block takes tens of microseconds.
    Large,
    Medium,
    Small,
    /// For quantized experts with up to 16 uses.
    Skinny,
}

/// The constants of `gemm.cuh`, and the bytes of each row that a step stages.
#[derive(Clone, Copy)]
struct GemmTile {
    rows: usize,
    token_warps: usize,
    token_pairs: usize,
    tiles_per_sm: usize,
    step_bytes: usize,
}

impl GemmTile {
    fn new(size: TileSize) -> Self {
        let [rows, token_warps, token_pairs, tiles_per_sm, step_bytes] = match size {
            TileSize::Large => [TILE, 2, 4, 2, 128],
            TileSize::Medium => [64, 2, 2, 4, 128],
            TileSize::Small => [32, 4, 1, 2, 256],
            TileSize::Skinny => [TILE, 1, 1, 4, SEGMENT_COLUMNS],
        };
        GemmTile { rows, token_warps, token_pairs, tiles_per_sm, step_bytes }
    }

    fn tokens(self) -> usize {
        16 * self.token_warps * self.token_pairs
    }

    fn threads(self) -> usize {
        self.rows * self.token_warps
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
    /// The product with `args.tokens` tokens, in the largest tiles of which there are enough.
    pub fn for_tokens(self, limits: TargetLimits) -> Call {
        let GemmArgs { rows, tokens, .. } = self.args;
        let suits = |&size: &TileSize| {
            let tile = GemmTile::new(size);
            let tiles = rows.div_ceil(tile.rows) * tokens.div_ceil(tile.tokens()) * self.splits;
            tiles >= ENOUGH_TILES && 2 * tokens > tile.tokens()
        };
        let size = [TileSize::Large, TileSize::Medium].into_iter().find(suits);
        self.with_tiles(size.unwrap_or(TileSize::Small), limits)
    }

    /// The product with `args.tokens` tokens.
    pub fn with_tiles(self, size: TileSize, limits: TargetLimits) -> Call {
        let tile_tokens = GemmTile::new(size).tokens();
        self.for_jobs(size, self.args.tokens.div_ceil(tile_tokens), limits)
    }

    /// The product for `jobs` jobs, none of which has more uses than a tile has tokens.
    pub fn for_jobs(self, size: TileSize, jobs: usize, limits: TargetLimits) -> Call {
        let Gemm { label, format, kind, splits, args } = self;
        let mut tile = GemmTile::new(size);
        if !limits.has_shared(self.shared_bytes(size, tile)) {
            *(if size == TileSize::Skinny { &mut tile.rows } else { &mut tile.step_bytes }) /= 2;
        }
        let (blended_streams, row_tiles) = match kind {
            GemmKind::HyperGates { streams } => {
                (streams, streams.div_ceil(4) * args.rows / streams / (tile.rows / 4))
            }
            GemmKind::Dense | GemmKind::Expert => (0, args.rows.div_ceil(tile.rows)),
        };
        let (kernel, own_constants) = if format.is_float() {
            (gemm_float::GEMM, constants!(STEP_BYTES = tile.step_bytes))
        } else if size == TileSize::Skinny {
            let alignment = segment::alignment(format, args.columns);
            (gemm_skinny::GEMM_SKINNY, constants!(ROW_ALIGNMENT = alignment))
        } else {
            (
                gemm_quantized::GEMM,
                constants!(EXACT = kind == GemmKind::Expert, STEP_GROUPS = tile.step_bytes / 32),
            )
        };
        let mut constants = constants!(
            FORMAT = format,
            IS_AFFINE = args.affine.scales != NULL || args.affine.biases != NULL,
            BLENDED_STREAMS = blended_streams,
            TILE_ROWS = tile.rows,
            TOKEN_WARPS = tile.token_warps,
            TOKEN_PAIRS = tile.token_pairs,
            TILES_PER_SM = tile.tiles_per_sm,
        );
        constants.extend(own_constants);
        let call = Call::new(kernel, constants, [row_tiles, jobs, splits], tile.threads(), args);
        Call { label, shared_bytes: self.shared_bytes(size, tile), ..call }
    }

    /// The dynamic shared memory of the kernel.
    fn shared_bytes(self, size: TileSize, tile: GemmTile) -> usize {
        let Gemm { format, kind, args, .. } = self;
        if format.is_float() {
            return (tile.rows + 2 * tile.tokens()) * (tile.step_bytes + 16);
        }
        let groups = tile.step_bytes / 32;
        let planes = FactorPlanes::new(format, kind == GemmKind::Expert);
        let book_bytes = codebook_bytes(format).max(16);
        if size == TileSize::Skinny {
            let token_bytes = SEGMENT_COLUMNS + 16 + planes.of_tokens * groups * size_of::<f32>();
            let warp_bytes = segment::warp_bytes(format, args.columns, true);
            return tile.rows / 32 * warp_bytes + 2 * tile.tokens() * token_bytes + book_bytes;
        }
        let staged_bytes = |rows: usize, planes: usize| {
            rows * (tile.step_bytes + 16) + planes * groups * (rows + 4) * size_of::<f32>()
        };
        staged_bytes(tile.rows, planes.of_weights)
            + staged_bytes(tile.tokens(), planes.of_tokens)
            + book_bytes
    }
}

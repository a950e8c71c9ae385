// The indexer of sparse attention, which selects the blocks of tokens that each row attends to.
//
// attention.cuh lists the constants.
#include "attention.cuh"
#include "select.cuh"

constexpr int SCORE_WARPS = 4;
constexpr int WARP_BLOCKS = 32;
constexpr int SCORE_ROWS = 64;

// Scores each complete block for each row, as the sum over the indexer's heads of relu(query . block key).
//
// A warp keeps WARP_BLOCKS block keys in registers, and loops over the rows. Grid: (any, tiles of rows). A
// tile is one decode row, or up to SCORE_ROWS rows of one prefill run.
KERNEL(score_blocks, 32 * SCORE_WARPS, 1, AttentionArgs) {
    constexpr int CHUNKS = INDEX_HEAD / 32;
    const u32 tile_rows = args.is_decode ? 1 : SCORE_ROWS;
    const u32 first = blockIdx.y * tile_rows;
    const u32 rows = min(tile_rows, args.batch_rows - first);
    const u32 quad = lane_id() / 4;
    const u32 within = lane_id() % 4;
    const Row last = args.rows[args.first_row + first + rows - 1];
    await_predecessor(args.stamp);
    if (!is_sparse(last)) return;
    const u32 blocks = complete_blocks(last);

    for (u32 base = (blockIdx.x * SCORE_WARPS + warp_id()) * WARP_BLOCKS; base < blocks;
         base += gridDim.x * SCORE_WARPS * WARP_BLOCKS) {
        uint4 keys[WARP_BLOCKS / 8][CHUNKS];
#pragma unroll
        for (int i = 0; i < WARP_BLOCKS / 8; ++i) {
            const u32 cell = args.pages.cell(last.slot, min(base + 8 * i + quad, blocks - 1) * BLOCK_TOKENS);
            const u16* key = args.block_keys + u64(cell / BLOCK_TOKENS) * INDEX_HEAD + 8 * within;
#pragma unroll
            for (int chunk = 0; chunk < CHUNKS; ++chunk) keys[i][chunk] = eight_halves(key + 32 * chunk);
        }
        for (u32 row = 0; row < rows; row += 8) {
            const u16* queries = args.queries +
                                 u64(args.first_row + first + min(row + quad, rows - 1)) * QUERIES +
                                 HEADS * HEAD;
            float scores[WARP_BLOCKS / 16][4] = {};
#pragma unroll
            for (int head = 0; head < INDEX_HEADS; ++head) {
                float dots[WARP_BLOCKS / 16][4] = {};
#pragma unroll
                for (int chunk = 0; chunk < CHUNKS; ++chunk) {
                    const uint4 query = eight_halves(queries + head * INDEX_HEAD + 32 * chunk + 8 * within);
#pragma unroll
                    for (int tile = 0; tile < WARP_BLOCKS / 16; ++tile)
                        add_dot32(dots[tile], keys[2 * tile][chunk], keys[2 * tile + 1][chunk], query);
                }
#pragma unroll
                for (int i = 0; i < WARP_BLOCKS / 4; ++i)
                    scores[i / 4][i % 4] += fmaxf(dots[i / 4][i % 4], 0.0f);
            }
#pragma unroll
            for (int i = 0; i < WARP_BLOCKS / 4; ++i) {
                const u32 block = base + 8 * (i / 2) + quad;
                const u32 own = row + 2 * within + i % 2;
                if (block < blocks && own < rows)
                    args.scores[u64(first + own) * args.score_stride + block] = scores[i / 4][i % 4];
            }
        }
    }
}

// Writes the BUDGET_BLOCKS best blocks of each row to `selected`, in the order of their tokens.
// Grid: batch_rows.
KERNEL(select_blocks, SELECT_THREADS, 2, AttentionArgs) {
    __shared__ u32 chosen[BUDGET_BLOCKS];
    const Row row = args.rows[args.first_row + blockIdx.x];
    await_predecessor(args.stamp);
    if (!is_sparse(row)) return;
    // Scores are never negative, so their bits sort as unsigned integers.
    const u32* scores = reinterpret_cast<const u32*>(args.scores) + u64(blockIdx.x) * args.score_stride;
    select_largest([&](u32 block) { return scores[block]; }, complete_blocks(row), BUDGET_BLOCKS,
                   [&](u32 rank, u32 block) { chosen[rank] = block; });
    for (u32 rank = threadIdx.x; rank < BUDGET_BLOCKS; rank += SELECT_THREADS) {
        args.selected[u64(args.first_row + blockIdx.x) * BUDGET_BLOCKS + rank] =
            args.pages.cell(row.slot, chosen[rank] * BLOCK_TOKENS);
    }
}

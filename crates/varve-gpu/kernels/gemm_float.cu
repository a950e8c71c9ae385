// The tensor-core GEMM for dense float weights. Both operands are f16, and the sums are f32.
//
// Constants, besides those of gemm.cuh:
//   FORMAT: the weights' format, which is F32, F16 or BF16.
//   STEP_BYTES: how much of every row each step stages in shared memory.
#include "gemm.cuh"
#include "octets.cuh"

constexpr int STEP_OCTETS = STEP_BYTES / 16;
constexpr int PITCH = STEP_BYTES + 16;
// A thread copies the same octet of several rows and of several tokens, which lie this far apart.
constexpr int OWN_STRIDE = THREADS / STEP_OCTETS;
constexpr int OWN_ROWS = TILE_ROWS / OWN_STRIDE;
constexpr int OWN_TOKENS = TILE_TOKENS / OWN_STRIDE;
// A tile with few rows finishes a step long before the next one's weights could come from VRAM.
constexpr bool PREFETCHES_ROWS = TILE_ROWS < 128;

DEVICE uint4 as_halves(const Octet<FORMAT>& w) {
    if (FORMAT == F16) return make_uint4(w.words[0], w.words[1], w.words[2], w.words[3]);
    return make_uint4(pack_halves(w[0], w[1]), pack_halves(w[2], w[3]), pack_halves(w[4], w[5]),
                      pack_halves(w[6], w[7]));
}

// The next step's operands are loaded while this step's are multiplied: the weights into registers, and the
// activations into the other half of a double buffer. `GemmBlock` describes the grid.
KERNEL(gemm, THREADS, BLOCKS_PER_SM, GemmArgs) {
    await_predecessor(args.stamp);
    u8* weights = dynamic_shared();
    const GemmBlock block(args);
    const u32 octets = block.end_column / 8;
    const u32 bytes = row_bytes(FORMAT, args.columns);
    const u32 x_bytes = 2 * args.x.stride;
    const u32 own_octet = threadIdx.x % STEP_OCTETS;
    const u32 own = threadIdx.x / STEP_OCTETS;
    const u8* tokens = reinterpret_cast<const u8*>(args.x.halves) + u64(block.first_token) * x_bytes;
    const auto activations = [&](u32 first) {
        return weights + (TILE_ROWS + first / STEP_OCTETS % 2 * TILE_TOKENS) * PITCH;
    };
    Octet<FORMAT> next[OWN_ROWS];
    const auto fetch = [&](u32 first) {
        const u32 octet = min(first + own_octet, octets - 1);
#pragma unroll
        for (u32 i = 0, row = own; i < OWN_ROWS; ++i, row += OWN_STRIDE) {
            next[i].load(
                block.weights + (block.weight_row(args, row) * bytes + octet * 8 * block_bytes(FORMAT)), 0);
        }
#pragma unroll
        for (u32 i = 0, token = own; i < OWN_TOKENS; ++i, token += OWN_STRIDE) {
            copy_async16(activations(first) + token * PITCH + 16 * own_octet,
                         tokens + (min(token, block.tokens - 1) * x_bytes + 16 * octet));
        }
        copy_async_commit();
    };
    fetch(block.first_column / 8);
    if (PREFETCHES_ROWS) {
        const u8* row = block.weights + block.weight_row(args, threadIdx.x / TOKEN_WARPS) * bytes;
        const u32 start = row_bytes(FORMAT, block.first_column) + threadIdx.x % TOKEN_WARPS * 128;
        for (u32 at = start; at < row_bytes(FORMAT, block.end_column); at += TOKEN_WARPS * 128)
            prefetch_l2(row + at);
    }

    Sums sums = {};
    for (u32 first = block.first_column / 8; first < octets; first += STEP_OCTETS) {
        __syncthreads();
        u8* to = weights + own * PITCH + 16 * own_octet;
#pragma unroll
        for (int i = 0; i < OWN_ROWS; ++i)
            *reinterpret_cast<uint4*>(to + i * OWN_STRIDE * PITCH) = as_halves(next[i]);
        if (first + own_octet >= octets) {
            for (int i = 0; i < OWN_ROWS; ++i)
                *reinterpret_cast<uint4*>(to + i * OWN_STRIDE * PITCH) = make_uint4(0, 0, 0, 0);
        }
        copy_async_wait<0>();
        __syncthreads();
        if (first + STEP_OCTETS < octets) fetch(first + STEP_OCTETS);
        if (BLENDED_STREAMS == 0 && block.first_row + block.warp_row() >= args.rows) continue;
        const u8* own_rows = weights + block.rows_offset(PITCH);
        const u8* own_tokens = activations(first) + block.tokens_offset(PITCH);
#pragma unroll(HAS_MMA ? STEP_BYTES / 32 : 1)
        for (int chunk = 0; chunk < STEP_BYTES; chunk += 32) {
            Operand a[ROW_TILES];
            Operand b[TOKEN_PAIRS];
#pragma unroll
            for (int tile = 0; tile < ROW_TILES; ++tile)
                a[tile].load(own_rows + 16 * tile * PITCH + chunk, PITCH);
#pragma unroll
            for (int pair = 0; pair < TOKEN_PAIRS; ++pair)
                b[pair].load(own_tokens + PAIR_STRIDE * pair * PITCH + chunk, PITCH);
#pragma unroll
            for (int i = 0; i < 4 * TOKEN_PAIRS; ++i) {
                const int pair = i / 4;
                const int half = i / 2 % 2;
                const int tile = i % 2;
                a[tile].add_halves(sums[pair][half][tile], b[pair], half);
            }
        }
    }
    block.store(args, sums);
}

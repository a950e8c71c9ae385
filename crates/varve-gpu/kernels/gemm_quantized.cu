// The tensor-core GEMM for quantized weights and int8 activations, like llama.cpp's MMQ.
//
// One instruction gives the integer sums of one group, so the floats are added along the row in the order of
// varve-quant's exact.rs. Scaling each sum limits the speed, not the tensor cores.
//
// Constants, besides those of gemm.cuh:
//   FORMAT: the weights' format.
//   EXACT: whether to round exactly as exact.rs does, which experts must. Otherwise a group's sub-scale is
//       folded into its scale, which is faster.
//   STEP_GROUPS: the groups of every row that each step stages in shared memory, a power of two.
#include "gemm.cuh"
#include "group_scales.cuh"

using Scales = GroupScales<FORMAT, EXACT>;

constexpr int PITCH = 32 * STEP_GROUPS + 16;

// One step's share of ROWS weight rows or tokens, with PLANES kinds of factors.
template <int ROWS, int PLANES> struct Staged {
    static constexpr int FACTOR_PITCH = ROWS + 4;
    u8 bytes[ROWS * PITCH];
    float factors[PLANES][STEP_GROUPS * FACTOR_PITCH];

    DEVICE float* plane(int plane, u32 group) {
        return factors[Scales::index_of(plane)] + group * FACTOR_PITCH;
    }
};

struct Shared {
    Staged<TILE_ROWS, Scales::WEIGHT_PLANES> rows;
    Staged<TILE_TOKENS, Scales::TOKEN_PLANES> tokens;
    u32 book[larger(codebook_words(FORMAT), 4)];
};

// A thread stages one group of several rows and of several tokens, which lie this far apart.
constexpr int OWN_STRIDE = THREADS / STEP_GROUPS;
constexpr int OWN_ROWS = TILE_ROWS / OWN_STRIDE;
constexpr int OWN_TOKENS = TILE_TOKENS / OWN_STRIDE;
// A tile with few rows finishes a step long before the next one's weights could come from VRAM.
constexpr bool PREFETCHES_ROWS = TILE_ROWS < 128;
// A warp with few sums needs those of several groups under way.
constexpr int GROUPS_AT_ONCE = HAS_MMA && TOKEN_PAIRS == 1 ? 4 : 1;

// A warp multiplies the first `pairs` of its pairs of token tiles. Their number becomes the constant PAIRS,
// so that there are no branches between the pairs, and the compiler can interleave them.
template <int PAIRS>
DEVICE void add_groups(Sums& sums, Shared& shared, const GemmBlock& block, u32 pairs, u32 groups) {
    if (pairs < PAIRS) {
        if constexpr (PAIRS > 1) add_groups<PAIRS - 1>(sums, shared, block, pairs, groups);
        return;
    }
    u32 rows_at = block.rows_offset(PITCH);
    u32 tokens_at = block.tokens_offset(PITCH);
    u32 row_factors = block.warp_row() + lane_id() / 4 * 4;
    u32 token_factors = block.warp_token() + lane_id() % 4 * 4;
#pragma unroll GROUPS_AT_ONCE
    for (; groups > 0; --groups) {
        Operand rows[ROW_TILES];
        Four factors[FACTORS];
#pragma unroll
        for (int tile = 0; tile < ROW_TILES; ++tile)
            rows[tile].load(shared.rows.bytes + rows_at + 16 * tile * PITCH, PITCH);
#pragma unroll
        for (int plane = 0; plane < FACTORS; ++plane) {
            if (Scales::has(plane) && !is_of_tokens(plane))
                factors[plane] = Four::at(shared.rows.plane(plane, 0) + row_factors);
        }
#pragma unroll
        for (int pair = 0; pair < PAIRS; ++pair) {
            Operand tokens;
            tokens.load(shared.tokens.bytes + tokens_at + PAIR_STRIDE * pair * PITCH, PITCH);
#pragma unroll
            for (int plane = 0; plane < FACTORS; ++plane) {
                if (Scales::has(plane) && is_of_tokens(plane))
                    factors[plane] =
                        Four::at(shared.tokens.plane(plane, 0) + token_factors + PAIR_STRIDE * pair);
            }
#pragma unroll
            for (int half = 0; half < 2; ++half)
                Scales::add_tile(sums[pair][half], rows, tokens, half, factors);
        }
        rows_at += 32;
        tokens_at += 32;
        row_factors += shared.rows.FACTOR_PITCH;
        token_factors += shared.tokens.FACTOR_PITCH;
    }
}

// Each step unpacks STEP_GROUPS groups of every row into shared memory, and multiplies them. The other blocks
// of the SM work meanwhile. A double buffer would need shorter steps, and is slower.
//
// `GemmBlock` describes the grid. Dynamic shared memory holds a `Shared`.
KERNEL(gemm, THREADS, BLOCKS_PER_SM, GemmArgs) {
    await_predecessor(args.stamp);
    Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
    const GemmBlock block(args);
    const u32 groups = block.end_column / 32;
    const u32 bytes = row_bytes(FORMAT, args.columns);
    const u8* weights = block.weights;
    u32 rows[OWN_ROWS];
    u32 inputs[OWN_TOKENS];
#pragma unroll
    for (int i = 0; i < OWN_TOKENS; ++i)
        inputs[i] = block.input(args, threadIdx.x / STEP_GROUPS + i * OWN_STRIDE) * (args.x.stride / 32);
#pragma unroll
    for (int i = 0; i < OWN_ROWS; ++i) {
        rows[i] = block.weight_row(args, threadIdx.x / STEP_GROUPS + i * OWN_STRIDE) * bytes;
        const u32 start = row_bytes(FORMAT, block.first_column);
        const u32 end =
            min(PREFETCHES_ROWS ? ~0u : start + 64 * STEP_GROUPS, u32(row_bytes(FORMAT, block.end_column)));
#pragma unroll 1
        for (u32 at = start + threadIdx.x % STEP_GROUPS * 64; at < end; at += 64 * STEP_GROUPS)
            prefetch_l2(weights + (rows[i] + at));
    }
    stage_codebook<FORMAT, THREADS>(shared.book);
    copy_async_commit();
    copy_async_wait<0>();

    Sums sums = {};
    const u32 pairs = (block.tokens + PAIR_STRIDE - 1 - block.warp_token()) / PAIR_STRIDE;
    for (u32 first = block.first_column / 32; first < groups; first += STEP_GROUPS) {
        // This stops the compiler from hoisting a dozen addresses out of the loop and spilling them.
        u32 thread = threadIdx.x;
        make_opaque(thread);
        const u32 own_group = thread % STEP_GROUPS;
        const u32 own = thread / STEP_GROUPS % OWN_STRIDE;
        const u32 group = min(first + own_group, groups - 1);
        __syncthreads();
        // The copies are coalesced. Bytes after a row's last group are read but never used.
#pragma unroll
        for (int i = 0; i < 2 * OWN_TOKENS; ++i) {
            const u32 token = own + i / 2 * OWN_STRIDE;
            const u32 at = 16 * (i % 2 * STEP_GROUPS + own_group);
            if (token / 16 * 16 < block.tokens)
                copy_async16(shared.tokens.bytes + token * PITCH + at,
                             args.x.quants + u64(inputs[i / 2] + first) * 32 + at);
        }
        copy_async_commit();
        GroupScale token_scales[OWN_TOKENS];
        Group unpacked[OWN_ROWS];
#pragma unroll
        for (int i = 0; i < OWN_TOKENS; ++i) token_scales[i] = args.x.scales[inputs[i] + group];
#pragma unroll
        for (int i = 0; i < OWN_ROWS; ++i)
            unpacked[i] = unpack_group<FORMAT>(weights + rows[i], group, shared.book);
#pragma unroll
        for (int i = 0; i < OWN_ROWS; ++i) {
            if (!PREFETCHES_ROWS)
                prefetch_l2(weights +
                            (rows[i] + min(u32(row_bytes(FORMAT, 256)) * (group + 16) / 8, bytes - 1)));
            store_codes(shared.rows.bytes + (own + i * OWN_STRIDE) * PITCH + 32 * own_group, unpacked[i]);
            Scales::of_weights(unpacked[i], [&](int plane, float value) {
                (shared.rows.plane(plane, own_group) + place_of_row(own))[place_of_row(i * OWN_STRIDE)] =
                    value;
            });
        }
#pragma unroll
        for (int i = 0; i < OWN_TOKENS; ++i) {
            Scales::of_token(token_scales[i], [&](int plane, float value) {
                (shared.tokens.plane(plane, own_group) +
                 place_of_token(own))[place_of_token(i * OWN_STRIDE)] = value;
            });
        }
        copy_async_wait<0>();
        __syncthreads();
        add_groups<TOKEN_PAIRS>(sums, shared, block, pairs, min(groups - first, u32(STEP_GROUPS)));
    }
    block.store(args, sums);
}

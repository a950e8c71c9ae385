// The tensor-core GEMM for quantized weights and int8 activations, like llama.cpp's MMQ.
//
// One instruction gives the integer sums of one group, so the floats are added along the row in the order of
// varve-quant's exact.rs. Scaling each sum limits the speed, not the tensor cores.
//
// Constants, besides those of gemm.cuh, whose tile must have 128 rows, 128 tokens and eight warps:
//   FORMAT: the weights' format.
//   EXACT: whether to round exactly as exact.rs does, which experts must. Otherwise a group's sub-scale is
//       folded into its scale, which is faster.
#include "gemm.cuh"
#include "group_scales.cuh"

using Scales = GroupScales<FORMAT, EXACT>;

constexpr int TILE = 128;
constexpr int STEP_GROUPS = 4;
constexpr int PITCH = 32 * STEP_GROUPS + 16;
constexpr int PLANE_PITCH = TILE + 4;

struct Shared {
    u8 codes[TILE * PITCH];
    u8 quants[TILE * PITCH];
    float planes[Scales::PLANES][STEP_GROUPS * PLANE_PITCH];
    u32 book[larger(codebook_words(FORMAT), 4)];

    DEVICE void put_weights(u32 row, u32 group, const Group& weights) {
        store_codes(codes + row * PITCH + 32 * group, weights);
        const u32 at = group * PLANE_PITCH + place_of_row(row);
        Scales::of_weights(weights, [&](int plane, float value) { planes[plane][at] = value; });
    }

    DEVICE void put_token(u32 token, u32 group, uint2 scale) {
        const u32 at = group * PLANE_PITCH + place_of_token(token);
        Scales::of_token(scale, [&](int plane, float value) { planes[plane][at] = value; });
    }
};

// A warp multiplies its first PAIRS pairs of token tiles. PAIRS is a constant so that there are no branches
// between the pairs, and the compiler can interleave them.
template <int PAIRS>
DEVICE void add_groups(Sums& sums, const Shared& shared, const GemmBlock& block, u32 groups) {
    u32 rows_at = block.rows_offset(PITCH);
    u32 tokens_at = block.tokens_offset(PITCH);
    u32 row_factors = block.warp_row() + lane_id() / 4 * 4;
    u32 token_factors = block.warp_token() + lane_id() % 4 * 4;
#pragma unroll 1
    for (; groups > 0; --groups) {
        Operand rows[ROW_TILES];
        Four factors[Scales::PLANES];
#pragma unroll
        for (int tile = 0; tile < ROW_TILES; ++tile)
            rows[tile].load(shared.codes + rows_at + 16 * tile * PITCH, PITCH);
#pragma unroll
        for (int plane = 0; plane < Scales::PLANES; ++plane) {
            if (!is_of_tokens(plane)) factors[plane] = Four::at(shared.planes[plane] + row_factors);
        }
#pragma unroll
        for (int pair = 0; pair < PAIRS; ++pair) {
            Operand tokens;
            tokens.load(shared.quants + tokens_at + PAIR_STRIDE * pair * PITCH, PITCH);
#pragma unroll
            for (int plane = 0; plane < Scales::PLANES; ++plane) {
                if (is_of_tokens(plane))
                    factors[plane] = Four::at(shared.planes[plane] + token_factors + PAIR_STRIDE * pair);
            }
#pragma unroll
            for (int half = 0; half < 2; ++half)
                Scales::add_tile(sums[pair][half], rows, tokens, half, factors);
        }
        rows_at += 32;
        tokens_at += 32;
        row_factors += PLANE_PITCH;
        token_factors += PLANE_PITCH;
    }
}

// Each step unpacks STEP_GROUPS groups of every row into shared memory, and multiplies them. `GemmBlock`
// describes the grid. Dynamic shared memory holds a `Shared`.
KERNEL(gemm, THREADS, BLOCKS_PER_SM, GemmArgs) {
    await_predecessor(args.stamp);
    Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
    const GemmBlock block(args);
    const u32 groups = block.end_column / 32;
    const u32 bytes = row_bytes(FORMAT, args.columns);
    // A thread fetches one group of two rows and of two tokens.
    const u8* weights = block.weights;
    u32 rows[2];
    u32 inputs[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
        const u32 own = threadIdx.x / STEP_GROUPS + i * TILE / 2;
        rows[i] = block.weight_row(args, own) * bytes;
        inputs[i] = block.input(args, own) * (args.x.stride / 32);
        prefetch_l2(weights + (rows[i] + min(threadIdx.x % STEP_GROUPS * 64, bytes - 1)));
    }
    stage_codebook<FORMAT, THREADS>(shared.book);
    copy_async_commit();
    copy_async_wait<0>();

    Sums sums = {};
    const u32 pairs = (block.tokens + 31 - block.warp_token()) / 32;
    for (u32 first = block.first_column / 32; first < groups; first += STEP_GROUPS) {
        // This stops the compiler from hoisting a dozen addresses out of the loop and spilling them.
        u32 thread = threadIdx.x;
        make_opaque(thread);
        const u32 own_group = thread % STEP_GROUPS;
        const u32 own = thread / STEP_GROUPS % (TILE / 2);
        const u32 group = min(first + own_group, groups - 1);
        __syncthreads();
        // The copies are coalesced. Bytes after a row's last group are read but never used.
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const u32 token = own + i / 2 * TILE / 2;
            const u32 at = 64 * (i % 2) + 16 * own_group;
            if (token / 16 * 16 < block.tokens)
                copy_async16(shared.quants + token * PITCH + at,
                             args.x.quants + u64(inputs[i / 2] + first) * 32 + at);
        }
        copy_async_commit();
        Group unpacked[2];
        uint2 token_scales[2];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            token_scales[i] = reinterpret_cast<const uint2*>(args.x.scales)[inputs[i] + group];
            unpacked[i] = unpack_group<FORMAT>(weights + rows[i], group, shared.book);
        }
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            prefetch_l2(weights + (rows[i] + min(u32(row_bytes(FORMAT, 256)) * (group + 16) / 8, bytes - 1)));
            shared.put_weights(own + i * TILE / 2, own_group, unpacked[i]);
            shared.put_token(own + i * TILE / 2, own_group, token_scales[i]);
        }
        copy_async_wait<0>();
        __syncthreads();
        const u32 count = min(groups - first, u32(STEP_GROUPS));
        if (pairs == 4) add_groups<4>(sums, shared, block, count);
        else if (pairs == 3) add_groups<3>(sums, shared, block, count);
        else if (pairs == 2) add_groups<2>(sums, shared, block, count);
        else if (pairs == 1) add_groups<1>(sums, shared, block, count);
    }
    block.store(args, sums);
}

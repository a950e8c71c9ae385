// Quantised weights times int8 activations on tensor cores. One instruction gives a group's integer sums, so
// the chain along the row is that of varve-quant's exact.rs.
//
// FORMAT; EXACT: whether to round as an expert must, or to fold a group's sub-scale into its factor.
#include "formats.cuh"
#include "gemm.cuh"

constexpr int STEP_GROUPS = STEP_BYTES / 32;
constexpr bool SPLIT = has_split_scales(FORMAT), MINIMA = has_minima(FORMAT);
constexpr bool INTEGER_SCALES = SPLIT || (EXACT && has_sub_scales(FORMAT));

struct __align__(16) WeightScale {
    float d;
    i32 scales[2];
    float dmin;
};

struct Shared {
    u8 codes[TILE * PITCH];
    u8 quants[TILE * PITCH];
    WeightScale weight_scales[STEP_GROUPS][TILE + 2];
    GroupScale token_scales[STEP_GROUPS][TILE + 4];
    int2 mins[STEP_GROUPS][MINIMA ? TILE : 2];
    u32 book[larger(codebook_words(FORMAT), 4)];
};

using Sums = float[TOKEN_PAIRS][2][ROW_TILES][4];

// A warp multiplies its first PAIRS pairs of token tiles. With no tests between them, their work interleaves.
template <int PAIRS>
DEVICE void add_group(Sums& sums, const Shared& shared, const GemmBlock& block, int group) {
    u32 a[ROW_TILES][4];
    WeightScale rows[ROW_TILES][2];
    int2 mins[ROW_TILES][2] = {};
#pragma unroll
    for (int i = 0; i < 2 * ROW_TILES; ++i) {
        const u32 row = block.warp_row(i / 2) + lane_id() / 4 + 8 * (i % 2);
        if (i % 2 == 0) block.load_rows(a[i / 2], shared.codes, i / 2, group);
        rows[i / 2][i % 2] = shared.weight_scales[group][row];
        if (MINIMA) mins[i / 2][i % 2] = shared.mins[group][row];
    }
#pragma unroll
    for (int pair = 0; pair < PAIRS; ++pair) {
        u32 b[4];
        block.load_tokens(b, shared.quants, pair, group);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const uint4 scales = *reinterpret_cast<const uint4*>(
                &shared.token_scales[group][block.warp_token(pair) + 8 * half + 2 * (lane_id() % 4)]);
#pragma unroll
            for (int tile = 0; tile < ROW_TILES; ++tile) {
                i32 low[4], high[4] = {};
                if (SPLIT) {
                    mma_s8_k16(low, a[tile][0], a[tile][1], b[2 * half]);
                    mma_s8_k16(high, a[tile][2], a[tile][3], b[2 * half + 1]);
                } else {
                    mma_s8_k32(low, a[tile], {b[2 * half], b[2 * half + 1]});
                }
#pragma unroll
                for (int j = 0; j < 4; ++j) {
                    const WeightScale& row = rows[tile][j / 2];
                    const float dx = __uint_as_float(j % 2 ? scales.z : scales.x);
                    const i32 codes =
                        INTEGER_SCALES ? low[j] * row.scales[0] + high[j] * row.scales[1] : low[j];
                    float& sum = sums[pair][half][tile][j];
                    sum = fmaf(float(codes), row.d * dx, sum);
                    if (!MINIMA) continue;
                    const i32 halves = j % 2 ? scales.w : scales.y;
                    const int2 min = mins[tile][j / 2];
                    const i32 minima = SPLIT ? min.x * i16(halves) + min.y * (halves >> 16)
                                             : min.x * (i16(halves) + (halves >> 16));
                    sum = fmaf(float(minima), row.dmin * dx, sum);
                }
            }
        }
    }
}

KERNEL(gemm, THREADS, 2, GemmArgs) {
    await_predecessor(args.stamp);
    Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
    const GemmBlock block(args);
    const u32 groups = block.end_column / 32, bytes = row_bytes(FORMAT, args.columns);
    // A thread fetches one group of two rows and of two tokens.
    const u32 own_group = threadIdx.x % STEP_GROUPS, own = threadIdx.x / STEP_GROUPS;
    const u8* rows[2];
    u32 inputs[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
        rows[i] = block.weights + u64(min(block.first_row + own + i * TILE / 2, args.rows - 1)) * bytes;
        inputs[i] = block.input(args, own + i * TILE / 2) * (args.x.stride / 32);
        prefetch_l2(rows[i] + min(own_group * 64, bytes - 1));
    }
    stage_codebook<FORMAT>(shared.book);
    copy_async_commit();
    copy_async_wait<0>();

    Sums sums = {};
    for (u32 first = block.first_column / 32; first < groups; first += STEP_GROUPS) {
        const u32 group = min(first + own_group, groups - 1);
        __syncthreads();
        GroupScale token_scales[2] = {};
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const u32 token = own + i * TILE / 2;
            if (token / 16 * 16 >= block.tokens) break;
            const i8* quants = args.x.quants + u64(inputs[i] + group) * 32;
            copy_async16(shared.quants + token * PITCH + 32 * own_group, quants);
            copy_async16(shared.quants + token * PITCH + 32 * own_group + 16, quants + 16);
            token_scales[i] = args.x.scales[inputs[i] + group];
        }
        copy_async_commit();
        const Group unpacked[2] = {unpack_group<FORMAT>(rows[0], group, shared.book),
                                   unpack_group<FORMAT>(rows[1], group, shared.book)};
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const u32 row = own + i * TILE / 2;
            const Group& weights = unpacked[i];
            prefetch_l2(rows[i] + min(u32(row_bytes(FORMAT, 256)) * (group + 16) / 8, bytes - 1));
            uint4* codes = reinterpret_cast<uint4*>(shared.codes + row * PITCH + 32 * own_group);
            codes[0] = make_uint4(weights.codes[0], weights.codes[1], weights.codes[2], weights.codes[3]);
            codes[1] = make_uint4(weights.codes[4], weights.codes[5], weights.codes[6], weights.codes[7]);
            const float d = INTEGER_SCALES ? weights.d : weights.d * float(weights.scales[0]);
            shared.weight_scales[own_group][row] = {d, {weights.scales[0], weights.scales[1]}, weights.dmin};
            if (MINIMA) shared.mins[own_group][row] = make_int2(weights.mins[0], weights.mins[1]);
            shared.token_scales[own_group][row] = token_scales[i];
        }
        copy_async_wait<0>();
        __syncthreads();
#pragma unroll 1
        for (u32 i = 0; i < min(groups - first, u32(STEP_GROUPS)); ++i) {
            if (block.tokens > block.warp_token(3)) add_group<4>(sums, shared, block, i);
            else if (block.tokens > block.warp_token(2)) add_group<3>(sums, shared, block, i);
            else if (block.tokens > block.warp_token(1)) add_group<2>(sums, shared, block, i);
            else if (block.tokens > block.warp_token(0)) add_group<1>(sums, shared, block, i);
        }
    }
    block.store(args, sums);
}

// The hyper-connection pre-norm for decode rows, in two launches. residual.cu has the one for prefill.
//
//   normed = the RMSNorm of each stream
//   low = silu(down * normed / STREAMS)
//   x = the mean over the streams of sigmoid(up * low) * normed
//   stream_weights = 2 * sigmoid(inject * normed / STREAMS)
//
// Constants:
//   HIDDEN, STREAMS, RANK: the width of one stream, the number of streams, and the width of `low`.
//   EPSILON: the epsilon of the RMSNorm.
//   DOWN_FORMAT, INJECT_FORMAT, UP_FORMAT: the formats of the three matrices.
//   DOWN_WARPS: the warps in a block of `hyper_down`.
//   UP_PARTS: the warps that share a weight row in `hyper_up`.
//   DOWN_TILES: a block of `hyper_down` takes this many times eight rows (1 or 2).
//   DOWN_TOKENS, UP_TOKENS: the most tokens of one block of each kernel, a power of two.
//
// The last three do not change the result.
#include "activations.cuh"
#include "float_product.cuh"

constexpr int DOWN_ROWS = 8 * DOWN_TILES;
// `partials` holds PARTIALS floats for each token and stream: the products with down, those with inject, and
// at MIXED the stream's sum of squares. The RMSNorm's factor is a scalar, so it can be
// applied after the products.
constexpr int MIXED = (RANK + STREAMS + 3) / 4 * 4;
constexpr int PARTIALS = MIXED + 4;

struct SHARED_WITH_HOST DownArgs {
    u64* stamp;
    const float* residual;  // [token][STREAMS][HIDDEN]
    const float* norm;      // [STREAMS][HIDDEN]
    const u8* down;         // [RANK][STREAMS * HIDDEN]
    const u8* inject;       // [STREAMS][STREAMS * HIDDEN]; null for the output head
    float* partials;        // [token][STREAMS][PARTIALS]
    u32 tokens;
};

// The tokens of a block of `hyper_down`, of which it takes one stream.
struct DownShare {
    const float* residual;
    float* partials;
    u32 tokens;

    DEVICE DownShare(const DownArgs& args) {
        const u32 first = blockIdx.z * DOWN_TOKENS;
        residual = args.residual + (first * STREAMS + blockIdx.y) * HIDDEN;
        partials = args.partials + (first * STREAMS + blockIdx.y) * PARTIALS;
        tokens = DOWN_TOKENS == 1 ? 1 : min(args.tokens - first, u32(DOWN_TOKENS));
    }

    DEVICE const float* stream_of(u32 token) const { return residual + token * STREAMS * HIDDEN; }
    DEVICE float& partial(u32 token, u32 index) const { return partials[token * STREAMS * PARTIALS + index]; }
};

// Multiplies the rows from `first_row` on of a matrix that has `rows` rows.
template <Format F> DEVICE void multiply_stream(const DownArgs& args, const u8* matrix, u32 first_row,
                                                u32 rows, u32 first_partial) {
    const DownShare share(args);
    const auto row_at = [&](u32 row) {
        return matrix + u64(min(first_row + row, rows - 1)) * row_bytes(F, STREAMS * HIDDEN);
    };
    const auto put = [&](u32 token, u32 row, float sum) {
        if (first_row + row < rows) share.partial(token, first_partial + first_row + row) = sum;
    };
    FloatRows<F, DOWN_TILES, DOWN_TOKENS, HIDDEN, DOWN_WARPS>::template multiply<true>(
        row_at, blockIdx.y * HIDDEN, [&](u32 token) { return share.stream_of(token); }, share.tokens,
        args.norm + blockIdx.y * HIDDEN, args.stamp, put);
}

DEVICE void sum_squares(const DownArgs& args) {
    __shared__ float of_warp[DOWN_TOKENS][DOWN_WARPS];
    await_predecessor(args.stamp);
    const DownShare share(args);
#pragma unroll 4
    for (u32 token = 0; token < DOWN_TOKENS; ++token) {
        const float4* quads = reinterpret_cast<const float4*>(share.stream_of(min(token, share.tokens - 1)));
        float sum = 0.0f;
#pragma unroll
        for (u32 first = 0; first < HIDDEN / 4; first += 32 * DOWN_WARPS) {
            const float4 x =
                first + threadIdx.x < HIDDEN / 4 ? quads[first + threadIdx.x] : make_float4(0, 0, 0, 0);
            sum = fmaf(x.w, x.w, fmaf(x.z, x.z, fmaf(x.y, x.y, fmaf(x.x, x.x, sum))));
        }
        sum = warp_sum(sum);
        if (lane_id() == 0) of_warp[token][warp_id()] = sum;
    }
    __syncthreads();
    if (threadIdx.x >= share.tokens) return;
    float sum = 0.0f;
#pragma unroll
    for (int warp = 0; warp < DOWN_WARPS; ++warp) sum += of_warp[threadIdx.x][warp];
    share.partial(threadIdx.x, MIXED) = sum;
}

constexpr int DOWN_RESIDENT_WARPS = DOWN_TOKENS == 1 ? 30 : DOWN_TILES == 1 ? 20 : 10;

// Computes `partials`. Grid: (blocks, STREAMS, tokens / DOWN_TOKENS). Block 0 sums the squares. Each further
// block takes DOWN_ROWS rows of down, and then of inject if there is one. `FloatRows` uses the dynamic shared
// memory.
KERNEL(hyper_down, 32 * DOWN_WARPS, DOWN_RESIDENT_WARPS / DOWN_WARPS, DownArgs) {
    const int row = (int(blockIdx.x) - 1) * DOWN_ROWS;
    const int inject_row = row - ceil_div(RANK, DOWN_ROWS) * DOWN_ROWS;
    if (row < 0) sum_squares(args);
    else if (inject_row < 0) multiply_stream<DOWN_FORMAT>(args, args.down, row, RANK, 0);
    else multiply_stream<INJECT_FORMAT>(args, args.inject, inject_row, STREAMS, RANK);
}

struct SHARED_WITH_HOST UpArgs {
    u64* stamp;
    const float* residual;
    const float* norm;
    const u8* up;  // [STREAMS * HIDDEN][RANK]
    const float* partials;
    float* stream_weights;  // [token][STREAMS]: the weights with which the block's result is added
    Activations x;          // the block's input
    u32 tokens;
};

constexpr int UP_THREADS = 64 * STREAMS * UP_PARTS;
constexpr int UP_PASS = UP_TOKENS < PASS_TOKENS ? UP_TOKENS : PASS_TOKENS;
// The chunks of a weight row that one warp takes.
constexpr int UP_CHUNKS = ceil_div(RANK, 32 * UP_PARTS);
constexpr int PADDED_RANK = 32 * UP_PARTS * UP_CHUNKS;
using UpProduct = FloatProduct<UP_FORMAT, 2, UP_PASS, PADDED_RANK / 8>;

struct UpShared {
    u8 low[UP_TOKENS][UpProduct::TOKEN_BYTES];
    float normed[UP_TOKENS][STREAMS][32];
    float products[UP_PARTS][UP_TOKENS][STREAMS * 32 + 8];
};

DEVICE float inverse_rms(const float* partials) {
    return rsqrtf(partials[MIXED] * (1.0f / HIDDEN) + EPSILON);
}

// Adds up the streams' partial products of some tokens, and computes `low` and `stream_weights` from them.
DEVICE void reduce_partials(const UpArgs& args, u32 first, u32 tokens, UpShared& shared) {
    constexpr int QUADS = larger(MIXED, PADDED_RANK) / 4;
#pragma unroll 1
    for (u32 item = threadIdx.x; item < tokens * QUADS; item += UP_THREADS) {
        const u32 token = item / QUADS;
        const u32 first_row = item % QUADS * 4;
        float sums[4] = {};
#pragma unroll
        for (int c = 0; c < STREAMS; ++c) {
            const float* partials = args.partials + ((first + token) * STREAMS + c) * PARTIALS;
            const float4 four = *reinterpret_cast<const float4*>(partials + min(first_row, u32(MIXED - 4)));
            const float factor = inverse_rms(partials) * (1.0f / STREAMS);
            const float values[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
            for (int i = 0; i < 4; ++i) sums[i] = fmaf(values[i], factor, sums[i]);
        }
#pragma unroll
        for (u32 i = 0, row = first_row; i < 4; ++i, ++row) {
            const float gate = sigmoid(sums[i]);
            if (blockIdx.x == 0 && row - RANK < STREAMS)
                args.stream_weights[(first + token) * STREAMS + row - RANK] = 2.0f * gate;
            sums[i] = row < RANK ? sums[i] * gate : 0.0f;
        }
        if (first_row < PADDED_RANK)
            UpProduct::stage(shared.low[token], first_row / 4,
                             make_float4(sums[0], sums[1], sums[2], sums[3]));
    }
}

// Computes `x` and `stream_weights` from `partials`. A block computes 32 columns of `x`, which is one group
// of quants, and a warp takes 16 of them in one stream. Grid: (HIDDEN / 32, tokens / UP_TOKENS). Dynamic
// shared memory holds an `UpShared`.
KERNEL(hyper_up, UP_THREADS, UP_THREADS <= 512 && UP_FORMAT != F32 && UP_TOKENS == 1 ? 2 : 1, UpArgs) {
    UpShared& shared = *reinterpret_cast<UpShared*>(dynamic_shared());
    const u32 warp = uniform_warp_id();
    const u32 part = warp % UP_PARTS;
    const u32 stream = warp / UP_PARTS / 2;
    const u32 column = warp / UP_PARTS % 2 * 16 + lane_id() / 4;
    Octet<UP_FORMAT> weights[UP_CHUNKS][2];
#pragma unroll
    for (int i = 0; i < 2 * UP_CHUNKS; ++i) {
        const u8* row = args.up + u64(stream * HIDDEN + blockIdx.x * 32 + column + i % 2 * 8) *
                                      row_bytes(UP_FORMAT, RANK);
        weights[i / 2][i % 2].load(row,
                                   min((part * UP_CHUNKS + i / 2) * 4 + lane_id() % 4, u32(RANK / 8 - 1)));
    }
    // The last warps take the norms and the stores, which leaves the first ones free for `reduce_partials`.
    const u32 warp_from_end = UP_THREADS / 32 - 1 - warp;
    const u32 own = blockIdx.x * 32 + lane_id();
    const float norm = args.norm[warp_from_end % STREAMS * HIDDEN + own];
    await_predecessor(args.stamp);

    const u32 first = blockIdx.y * UP_TOKENS;
    const u32 tokens = UP_TOKENS == 1 ? 1 : min(args.tokens - first, u32(UP_TOKENS));
#pragma unroll
    for (u32 done = 0; done < UP_TOKENS * STREAMS; done += UP_THREADS / 32) {
        const u32 item = done + warp_from_end;
        const u32 at = first * STREAMS + item;
        if (item < tokens * STREAMS)
            shared.normed[item / STREAMS][item % STREAMS][lane_id()] =
                args.residual[at * HIDDEN + own] * (inverse_rms(args.partials + at * PARTIALS) * norm);
    }
    reduce_partials(args, first, tokens, shared);
    __syncthreads();
#pragma unroll 1
    for (u32 done = 0; done < tokens; done += UP_PASS) {
        UpProduct product;
#pragma unroll
        for (int chunk = 0; chunk < UP_CHUNKS; ++chunk)
            product.add(weights[chunk], shared.low[done], part * UP_CHUNKS + chunk);
#pragma unroll
        for (int tile = 0; tile < 2; ++tile) {
            const float sum = product.total(tile);
            if (lane_id() % 4 < UP_PASS)
                shared.products[part][done + lane_id() % 4][32 * stream + column + 8 * tile] = sum;
        }
    }
    __syncthreads();
    for (u32 token = warp_from_end; token < tokens; token += UP_THREADS / 32) {
        float sum = 0.0f;
#pragma unroll
        for (int c = 0; c < STREAMS; ++c) {
            float gate = 0.0f;
#pragma unroll
            for (int i = 0; i < UP_PARTS; ++i) gate += shared.products[i][token][32 * c + lane_id()];
            sum = fmaf(sigmoid(gate), shared.normed[token][c][lane_id()], sum);
        }
        args.x.store(first + token, own, sum * (1.0f / STREAMS));
    }
}

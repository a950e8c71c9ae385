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
//   DOWN_THREADS: the block size of `hyper_down`.
//   UP_LANES: the lanes that share a weight row in `hyper_up`.
//   TOKENS: the tokens that are multiplied at once (1, 2 or 4). It does not change the result.
#include "activations.cuh"
#include "octets.cuh"

// The most tokens that one thread block of `hyper_down` takes.
SHARED_WITH_HOST constexpr int DOWN_TOKENS = 16;
constexpr int MAX_ROWS = TOKENS < 4 ? TOKENS : DOWN_TOKENS;
constexpr int DOWN_ROWS = 8;
constexpr int DOWN_BATCH = TOKENS > 1 && DOWN_FORMAT != F32 ? 2 : 1;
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

using WarpSums = float[MAX_ROWS][DOWN_THREADS / 32][DOWN_ROWS];

// Multiplies up to DOWN_ROWS weight rows by the stream `blockIdx.y` of each token. If `rows` is 0, it
// computes the stream's sum of squares instead.
template <Format F> DEVICE void multiply_stream(const DownArgs& args, const u8* matrix, int rows,
                                                int first_partial, WarpSums& of_warp) {
    constexpr int OCTETS = HIDDEN / 8;
    constexpr int STEPS = ceil_div(OCTETS, DOWN_THREADS);
    const int stream = blockIdx.y;
    Octet<F> weights[STEPS][DOWN_ROWS] = {};
    EightFloats norm[STEPS];
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
        const int octet = stream * OCTETS + min(step * DOWN_THREADS + int(threadIdx.x), OCTETS - 1);
        norm[step] = EightFloats::at(args.norm + 8 * octet);
#pragma unroll
        for (int row = 0; row < DOWN_ROWS; ++row) {
            if (row < rows) weights[step][row].load(matrix + row * row_bytes(F, STREAMS * HIDDEN), octet);
        }
    }
    await_predecessor(args.stamp);

    const u32 first_token = TOKENS < 4 ? 0 : blockIdx.z * DOWN_TOKENS;
    const u32 tokens = TOKENS == 1 ? 1 : min(args.tokens - first_token, u32(DOWN_TOKENS));
    EightFloats next[DOWN_BATCH];
    const auto fetch = [&](u32 first, int step) {
#pragma unroll
        for (int t = 0; t < DOWN_BATCH; ++t) {
            const u32 token = first_token + min(first + t, tokens - 1);
            const int octet = min(step * DOWN_THREADS + int(threadIdx.x), OCTETS - 1);
            next[t] = EightFloats::at(args.residual + ((token * STREAMS + stream) * HIDDEN + 8 * octet));
        }
    };
    fetch(0, 0);
#pragma unroll 1
    for (u32 token = 0; token < tokens; token += DOWN_BATCH) {
        float sums[DOWN_BATCH * DOWN_ROWS] = {};
#pragma unroll
        for (int step = 0; step < STEPS; ++step) {
            const bool is_idle = OCTETS % DOWN_THREADS != 0 && step * DOWN_THREADS + threadIdx.x >= OCTETS;
            EightFloats x[DOWN_BATCH];
#pragma unroll
            for (int t = 0; t < DOWN_BATCH; ++t) {
#pragma unroll
                for (int i = 0; i < 8; ++i) {
                    const float value = next[t].values[i];
                    if (rows == 0 && !is_idle) sums[t * DOWN_ROWS] = fmaf(value, value, sums[t * DOWN_ROWS]);
                    x[t].values[i] = value * norm[step].values[i];
                }
            }
            if (step + 1 < STEPS) fetch(token, step + 1);
            else if (token + DOWN_BATCH < tokens) fetch(token + DOWN_BATCH, 0);
            if (is_idle) continue;
#pragma unroll
            for (int row = 0; row < DOWN_ROWS; ++row) {
                weights[step][row].keep_packed();
#pragma unroll
                for (int t = 0; t < DOWN_BATCH; ++t)
                    sums[t * DOWN_ROWS + row] =
                        add_products(weights[step][row], x[t], sums[t * DOWN_ROWS + row]);
            }
        }
        const float sum = warp_sums(sums);
        const int own = lane_id() * DOWN_BATCH / 4;
        if (lane_id() % (4 / DOWN_BATCH) == 0)
            of_warp[token + own / DOWN_ROWS][warp_id()][own % DOWN_ROWS] = sum;
    }
    __syncthreads();
    for (u32 item = threadIdx.x; item < tokens * DOWN_ROWS; item += DOWN_THREADS) {
        const int token = item / DOWN_ROWS;
        const int row = item % DOWN_ROWS;
        float sum = 0.0f;
#pragma unroll
        for (int warp = 0; warp < DOWN_THREADS / 32; ++warp) sum += of_warp[token][warp][row];
        if (row < max(rows, 1))
            args.partials[((first_token + token) * STREAMS + stream) * PARTIALS + first_partial + row] = sum;
    }
}

// Computes `partials`. Grid: (blocks, STREAMS, tokens / DOWN_TOKENS). Block 0 sums the squares. Each further
// block takes DOWN_ROWS rows of down, and then of inject if there is one.
KERNEL(hyper_down, DOWN_THREADS, (TOKENS == 1 && DOWN_FORMAT != F32 ? 1024 : 768) / DOWN_THREADS, DownArgs) {
    __shared__ WarpSums of_warp;
    const int row = (int(blockIdx.x) - 1) * DOWN_ROWS;
    const int inject_row = row - ceil_div(RANK, DOWN_ROWS) * DOWN_ROWS;
    if (inject_row >= 0) {
        const u8* matrix = args.inject + u64(inject_row) * row_bytes(INJECT_FORMAT, STREAMS * HIDDEN);
        return multiply_stream<INJECT_FORMAT>(args, matrix, min(DOWN_ROWS, STREAMS - inject_row),
                                              RANK + inject_row, of_warp);
    }
    const u8* matrix = args.down + u64(max(row, 0)) * row_bytes(DOWN_FORMAT, STREAMS * HIDDEN);
    multiply_stream<DOWN_FORMAT>(args, matrix, row < 0 ? 0 : min(DOWN_ROWS, RANK - row),
                                 row < 0 ? MIXED : row, of_warp);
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

constexpr int UP_THREADS = 16 * STREAMS * UP_LANES;

DEVICE float inverse_rms(const float* partials) {
    return rsqrtf(partials[MIXED] * (1.0f / HIDDEN) + EPSILON);
}

// Where a value of `low` is in shared memory. The first four values of every octet come before all the second
// fours, which avoids bank conflicts.
DEVICE int place_in_low(int row) { return row / 4 % 2 * (RANK / 2) + row / 8 * 4 + row % 4; }

// Adds up the streams' partial products of some tokens, and computes `low` and `stream_weights` from them.
DEVICE void reduce_partials(const UpArgs& args, u32 first, int tokens, float (*low)[RANK]) {
#pragma unroll 1
    for (int item = threadIdx.x; item < tokens * (MIXED / 4); item += UP_THREADS) {
        const int token = item / (MIXED / 4);
        const int first_row = item % (MIXED / 4) * 4;
        float sums[4] = {};
#pragma unroll
        for (int c = 0; c < STREAMS; ++c) {
            const float* partials = args.partials + ((first + token) * STREAMS + c) * PARTIALS;
            const float4 four = *reinterpret_cast<const float4*>(partials + first_row);
            const float factor = inverse_rms(partials) * (1.0f / STREAMS);
            const float values[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
            for (int i = 0; i < 4; ++i) sums[i] = fmaf(values[i], factor, sums[i]);
        }
#pragma unroll
        for (int i = 0, row = first_row; i < 4; ++i, ++row) {
            if (row < RANK) low[token][place_in_low(row)] = sums[i] * sigmoid(sums[i]);
            else if (blockIdx.x == 0 && row < RANK + STREAMS)
                args.stream_weights[(first + token) * STREAMS + row - RANK] = 2.0f * sigmoid(sums[i]);
        }
    }
}

// Computes `x` and `stream_weights` from `partials`. A block computes 32 columns of `x`, which is one group
// of quants, and UP_LANES lanes share two weight rows. Grid: HIDDEN / 32.
KERNEL(hyper_up, UP_THREADS, UP_THREADS <= 512 && UP_FORMAT != F32 && TOKENS == 1 ? 2 : 1, UpArgs) {
    constexpr int OCTETS = RANK / 8;
    constexpr int STEPS = ceil_div(OCTETS, UP_LANES);
    constexpr int BATCH = TOKENS < 4 ? TOKENS : 8;
    __shared__ __align__(16) float low[BATCH][RANK];
    __shared__ float normed[BATCH][STREAMS][32];
    __shared__ float products[BATCH][STREAMS][32];
    // Two neighbouring lanes take the same octets of different rows, so their reads of `low` are a broadcast.
    const int lane = threadIdx.x / 2 % UP_LANES;
    const int pair = threadIdx.x / (2 * UP_LANES) * 2 + threadIdx.x % 2;
    const int column = pair % 16 * 2;
    const int stream = pair / 16;
    Octet<UP_FORMAT> weights[STEPS][2];
#pragma unroll
    for (int i = 0; i < 2 * STEPS; ++i) {
        const u8* row =
            args.up + u64(stream * HIDDEN + blockIdx.x * 32 + column + i % 2) * row_bytes(UP_FORMAT, RANK);
        weights[i / 2][i % 2].load(row, min(i / 2 * UP_LANES + lane, OCTETS - 1));
    }
    // The last warps take the norms and the stores, which leaves the first ones free for `reduce_partials`.
    const int warp_from_end = UP_THREADS / 32 - 1 - uniform_warp_id();
    const int own = blockIdx.x * 32 + lane_id();
    if (warp_from_end < STREAMS) prefetch_l2(args.norm + warp_from_end * HIDDEN + own);
    await_predecessor(args.stamp);

    for (u32 first = 0; first < (TOKENS < 4 ? 1 : args.tokens); first += BATCH) {
        const int tokens = TOKENS == 1 ? 1 : min(args.tokens - first, u32(BATCH));
#pragma unroll 1
        for (int item = warp_from_end; item < tokens * STREAMS; item += UP_THREADS / 32) {
            const int at = first * STREAMS + item;
            const float factor =
                inverse_rms(args.partials + at * PARTIALS) * args.norm[item % STREAMS * HIDDEN + own];
            normed[item / STREAMS][item % STREAMS][lane_id()] = args.residual[at * HIDDEN + own] * factor;
        }
        reduce_partials(args, first, tokens, low);
        __syncthreads();
#pragma unroll 1
        for (int token = 0; token < tokens; token += TOKENS) {
            float sums[TOKENS][2] = {};
#pragma unroll
            for (int step = 0, octet = lane; step < STEPS; ++step, octet += UP_LANES) {
                if (OCTETS % UP_LANES != 0 && octet >= OCTETS) break;
                weights[step][0].keep_packed();
                weights[step][1].keep_packed();
#pragma unroll
                for (int t = 0; t < TOKENS; ++t) {
                    const EightFloats x = EightFloats::at(low[token + t] + 4 * octet, RANK / 2);
                    sums[t][0] = add_products(weights[step][0], x, sums[t][0]);
                    sums[t][1] = add_products(weights[step][1], x, sums[t][1]);
                }
            }
#pragma unroll
            for (int t = 0; t < TOKENS; ++t) {
                const float kept = lane % 2 ? sums[t][1] : sums[t][0];
                const float sent = lane % 2 ? sums[t][0] : sums[t][1];
                const float sum = lanes_sum<UP_LANES / 2, 4>(kept + __shfl_xor_sync(FULL_WARP, sent, 2));
                if (lane < 2)
                    products[token + t][stream][column + lane] =
                        sigmoid(sum) * normed[token + t][stream][column + lane];
            }
        }
        __syncthreads();
        for (int token = warp_from_end; token < tokens; token += UP_THREADS / 32) {
            float sum = 0.0f;
#pragma unroll
            for (int c = 0; c < STREAMS; ++c) sum += products[token][c][lane_id()];
            args.x.store(first + token, own, sum * (1.0f / STREAMS));
        }
    }
}

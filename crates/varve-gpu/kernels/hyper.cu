// The hyper-connection mix of decode rows, in two launches.
//
// HIDDEN, STREAMS, RANK, EPSILON; DOWN_FORMAT, INJECT_FORMAT, UP_FORMAT; DOWN_THREADS; UP_LANES: lanes per
// row; TOKENS: rows that share an unpacking, which changes no result.
#include "activations.cuh"
#include "octets.cuh"

constexpr int MAX_ROWS = TOKENS < 4 ? TOKENS : 32;
constexpr int DOWN_ROWS = 8, DOWN_BATCH = TOKENS > 1 && DOWN_FORMAT != F32 ? 2 : 1;
// Per token and stream: the products with down and with inject, then the stream's sum of squares. A stream's
// norm is a scalar, so the products need not wait for it.
constexpr int MIXED = (RANK + STREAMS + 3) / 4 * 4, PARTIALS = MIXED + 4;

struct SHARED_WITH_HOST DownArgs {
    u64* stamp;
    const float* residual;
    const float* norm;
    const u8* down;
    const u8* inject;  // null in the head
    float* partials;
    u32 tokens;
};

using WarpSums = float[MAX_ROWS][DOWN_THREADS / 32][DOWN_ROWS];

// Up to eight rows times one stream; with no rows, the stream's sum of squares.
template <Format F> DEVICE void multiply_stream(const DownArgs& args, const u8* matrix, int rows,
                                                int first_partial, WarpSums& of_warp) {
    constexpr int OCTETS = HIDDEN / 8, STEPS = ceil_div(OCTETS, DOWN_THREADS);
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

    const u32 tokens = TOKENS == 1 ? 1 : args.tokens;
    EightFloats next[DOWN_BATCH];
    const auto fetch = [&](u32 first, int step) {
#pragma unroll
        for (int t = 0; t < DOWN_BATCH; ++t) {
            next[t] = EightFloats::at(args.residual +
                                      ((min(first + t, tokens - 1) * STREAMS + stream) * HIDDEN +
                                       8 * min(step * DOWN_THREADS + int(threadIdx.x), OCTETS - 1)));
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
    for (u32 item = threadIdx.x; item < args.tokens * DOWN_ROWS; item += DOWN_THREADS) {
        const int token = item / DOWN_ROWS, row = item % DOWN_ROWS;
        float sum = 0.0f;
#pragma unroll
        for (int warp = 0; warp < DOWN_THREADS / 32; ++warp) sum += of_warp[token][warp][row];
        if (row < max(rows, 1))
            args.partials[(token * STREAMS + stream) * PARTIALS + first_partial + row] = sum;
    }
}

// Grid: (one for the squares, then eights of down's rows, then eights of inject's if it exists; streams).
KERNEL(hyper_down, DOWN_THREADS, (TOKENS == 1 && DOWN_FORMAT != F32 ? 1024 : 768) / DOWN_THREADS, DownArgs) {
    __shared__ WarpSums of_warp;
    const int row = (int(blockIdx.x) - 1) * DOWN_ROWS,
              inject_row = row - ceil_div(RANK, DOWN_ROWS) * DOWN_ROWS;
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
    const u8* up;
    const float* partials;
    float* stream_weights;
    Activations x;
    u32 tokens;
};

constexpr int UP_THREADS = 16 * STREAMS * UP_LANES;

DEVICE float inverse_rms(const float* partials) {
    return rsqrtf(partials[MIXED] * (1.0f / HIDDEN) + EPSILON);
}

// The first fours of all octets come before the second ones, so that neighbouring lanes read different banks.
DEVICE int place_in_low(int row) { return row / 4 % 2 * (RANK / 2) + row / 8 * 4 + row % 4; }

// Joins the streams' partial products of some tokens into the low-rank input and the streams' weights.
DEVICE void squash(const UpArgs& args, u32 first, int tokens, float (*low)[RANK]) {
#pragma unroll 1
    for (int item = threadIdx.x; item < tokens * (MIXED / 4); item += UP_THREADS) {
        const int token = item / (MIXED / 4), first_row = item % (MIXED / 4) * 4;
        float sums[4] = {};
#pragma unroll
        for (int c = 0; c < STREAMS; ++c) {
            const float* partials = args.partials + ((first + token) * STREAMS + c) * PARTIALS;
            const float4 four = *reinterpret_cast<const float4*>(partials + first_row);
            const float factor = inverse_rms(partials) * (1.0f / STREAMS),
                        values[4] = {four.x, four.y, four.z, four.w};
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

// A block makes 32 columns of x, which is one group of quants. UP_LANES lanes share two of its rows.
KERNEL(hyper_up, UP_THREADS, UP_THREADS <= 512 && UP_FORMAT != F32 && TOKENS == 1 ? 2 : 1, UpArgs) {
    constexpr int OCTETS = RANK / 8, STEPS = ceil_div(OCTETS, UP_LANES), BATCH = TOKENS < 4 ? TOKENS : 8;
    __shared__ __align__(16) float low[BATCH][RANK];
    __shared__ float normed[BATCH][STREAMS][32], products[BATCH][STREAMS][32];
    // Each two neighbours have the same octets of different rows, so their reads of `low` merge.
    const int lane = threadIdx.x / 2 % UP_LANES, pair = threadIdx.x / (2 * UP_LANES) * 2 + threadIdx.x % 2;
    const int column = pair % 16 * 2, stream = pair / 16;
    Octet<UP_FORMAT> weights[STEPS][2];
#pragma unroll
    for (int i = 0; i < 2 * STEPS; ++i) {
        const u8* row =
            args.up + u64(stream * HIDDEN + blockIdx.x * 32 + column + i % 2) * row_bytes(UP_FORMAT, RANK);
        weights[i / 2][i % 2].load(row, min(i / 2 * UP_LANES + lane, OCTETS - 1));
    }
    // Counted from the last warp, so that the first ones are free to squash.
    const int finished = UP_THREADS / 32 - 1 - uniform_warp_id(), own = blockIdx.x * 32 + lane_id();
    if (finished < STREAMS) prefetch_l2(args.norm + finished * HIDDEN + own);
    await_predecessor(args.stamp);

    for (u32 first = 0; first < (TOKENS < 4 ? 1 : args.tokens); first += BATCH) {
        const int tokens = TOKENS == 1 ? 1 : min(args.tokens - first, u32(BATCH));
#pragma unroll 1
        for (int item = finished; item < tokens * STREAMS; item += UP_THREADS / 32) {
            const int at = first * STREAMS + item;
            const float factor =
                inverse_rms(args.partials + at * PARTIALS) * args.norm[item % STREAMS * HIDDEN + own];
            normed[item / STREAMS][item % STREAMS][lane_id()] = args.residual[at * HIDDEN + own] * factor;
        }
        squash(args, first, tokens, low);
        __syncthreads();
#pragma unroll 1
        for (int token = 0; token < tokens; token += TOKENS) {
            float sums[TOKENS][2] = {};
#pragma unroll
            for (int step = 0, octet = lane; step < STEPS; ++step, octet += UP_LANES) {
                if (OCTETS % UP_LANES != 0 && octet >= OCTETS) break;
                weights[step][0].keep_packed(), weights[step][1].keep_packed();
#pragma unroll
                for (int t = 0; t < TOKENS; ++t) {
                    const EightFloats x = EightFloats::at(low[token + t] + 4 * octet, RANK / 2);
                    sums[t][0] = add_products(weights[step][0], x, sums[t][0]),
                    sums[t][1] = add_products(weights[step][1], x, sums[t][1]);
                }
            }
#pragma unroll
            for (int t = 0; t < TOKENS; ++t) {
                const float kept = lane % 2 ? sums[t][1] : sums[t][0],
                            sent = lane % 2 ? sums[t][0] : sums[t][1];
                const float sum = lanes_sum<UP_LANES / 2, 4>(kept + __shfl_xor_sync(FULL_WARP, sent, 2));
                if (lane < 2)
                    products[token + t][stream][column + lane] =
                        sigmoid(sum) * normed[token + t][stream][column + lane];
            }
        }
        __syncthreads();
        for (int token = finished; token < tokens; token += UP_THREADS / 32) {
            float sum = 0.0f;
#pragma unroll
            for (int c = 0; c < STREAMS; ++c) sum += products[token][c][lane_id()];
            args.x.store(first + token, own, sum * (1.0f / STREAMS));
        }
    }
}

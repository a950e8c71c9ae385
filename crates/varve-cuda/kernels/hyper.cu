// The hyper-connection mix of generated rows, in two launches.
//
// HIDDEN, STREAMS, RANK, EPSILON; DOWN_FORMAT, INJECT_FORMAT, UP_FORMAT; DOWN_THREADS; UP_LANES: lanes per
// row.
#include "activations.cuh"
#include "octets.cuh"

constexpr int MAX_ROWS = 32;
constexpr int DOWN_ROWS = 8;
// Per token and stream: the products with down and with inject, then the stream's sum of squares. A stream's
// norm is a scalar, so the products need not wait for it.
constexpr int PARTIALS = RANK + STREAMS + 1;

struct DownArgs {
    u64* stamp;
    const float* residual;
    const float* norm;
    const u8* down;
    const u8* inject;  // null in the head
    float* partials;
    u32 tokens;
};

// Leaves the warp's total of `sums[lane / 4]` in each lane.
DEVICE float sum_each(float (&sums)[DOWN_ROWS]) {
#pragma unroll
    for (int half = DOWN_ROWS / 2; half > 0; half /= 2) {
        const bool upper = lane_id() & half * 4;
#pragma unroll
        for (int i = 0; i < half; ++i) {
            const float sent = upper ? sums[i] : sums[i + half], kept = upper ? sums[i + half] : sums[i];
            sums[i] = kept + __shfl_xor_sync(FULL_WARP, sent, half * 4);
        }
    }
    return lanes_sum<4>(sums[0]);
}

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

    for (u32 token = 0; token < args.tokens; ++token) {
        float sums[DOWN_ROWS] = {};
#pragma unroll
        for (int step = 0; step < STEPS; ++step) {
            const int octet = step * DOWN_THREADS + threadIdx.x;
            if (octet >= OCTETS) break;
            EightFloats x = EightFloats::at(args.residual + (token * STREAMS + stream) * HIDDEN + 8 * octet);
            float squares = 0.0f;
#pragma unroll
            for (int i = 0; i < 8; ++i)
                squares = fmaf(x.values[i], x.values[i], squares), x.values[i] *= norm[step].values[i];
#pragma unroll
            for (int row = 0; row < DOWN_ROWS; ++row)
                sums[row] = add_products(weights[step][row], x, sums[row]);
            if (rows == 0) sums[0] += squares;
        }
        const float sum = sum_each(sums);
        if (lane_id() % 4 == 0) of_warp[token][warp_id()][lane_id() / 4] = sum;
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
KERNEL(hyper_down, DOWN_THREADS, 2, DownArgs) {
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
                                 row < 0 ? PARTIALS - 1 : row, of_warp);
}

struct UpArgs {
    u64* stamp;
    const float* residual;
    const float* norm;
    const u8* up;
    const float* partials;
    float* stream_weights;
    Activations x;
    u32 tokens;
};

constexpr int UP_THREADS = 32 * STREAMS * UP_LANES;
constexpr int UP_TOKENS = 8;

DEVICE float inverse_rms(const float* partials) {
    return rsqrtf(partials[PARTIALS - 1] * (1.0f / HIDDEN) + EPSILON);
}

// A block makes 32 columns of x, which is one group of quants.
KERNEL(hyper_up, UP_THREADS, 1, UpArgs) {
    constexpr int OCTETS = RANK / 8, STEPS = ceil_div(OCTETS, UP_LANES);
    __shared__ __align__(16) float low[UP_TOKENS][RANK];
    __shared__ float gates[UP_TOKENS][STREAMS][32];
    const int lane = threadIdx.x % UP_LANES, column = threadIdx.x / UP_LANES % 32,
              stream = threadIdx.x / UP_LANES / 32;
    const int own = stream * HIDDEN + blockIdx.x * 32 + column;
    Octet<UP_FORMAT> weights[STEPS];
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
        weights[step].load(args.up + u64(own) * row_bytes(UP_FORMAT, RANK),
                           min(step * UP_LANES + lane, OCTETS - 1));
    }
    const float norm = args.norm[own];
    await_predecessor(args.stamp);

    for (u32 first = 0; first < args.tokens; first += UP_TOKENS) {
        const int tokens = min(args.tokens - first, u32(UP_TOKENS));
        const auto normed = [&](int token) {
            const float* partials = args.partials + ((first + token) * STREAMS + stream) * PARTIALS;
            return args.residual[(first + token) * STREAMS * HIDDEN + own] * inverse_rms(partials) * norm;
        };
        float next_normed = normed(0);
        for (int item = threadIdx.x; item < tokens * (RANK + STREAMS); item += UP_THREADS) {
            const int token = item / (RANK + STREAMS), row = item % (RANK + STREAMS);
            float sum = 0.0f;
#pragma unroll
            for (int c = 0; c < STREAMS; ++c) {
                const float* partials = args.partials + ((first + token) * STREAMS + c) * PARTIALS;
                sum = fmaf(partials[row], inverse_rms(partials), sum);
            }
            sum *= 1.0f / STREAMS;
            if (row < RANK) low[token][row] = sum * sigmoid(sum);
            else if (blockIdx.x == 0)
                args.stream_weights[(first + token) * STREAMS + row - RANK] = 2.0f * sigmoid(sum);
        }
        __syncthreads();
        for (int token = 0; token < tokens; ++token) {
            const float value = next_normed;
            if (token + 1 < tokens) next_normed = normed(token + 1);
            float sums[2] = {};
#pragma unroll
            for (int step = 0; step < STEPS; ++step) {
                const int octet = step * UP_LANES + lane;
                if (octet < OCTETS)
                    sums[step % 2] =
                        add_products(weights[step], EightFloats::at(low[token] + 8 * octet), sums[step % 2]);
            }
            const float sum = lanes_sum<UP_LANES>(sums[0] + sums[1]);
            if (lane == 0) gates[token][stream][column] = sigmoid(sum) * value;
        }
        __syncthreads();
        for (int token = warp_id(); token < tokens; token += UP_THREADS / 32) {
            float sum = 0.0f;
#pragma unroll
            for (int c = 0; c < STREAMS; ++c) sum += gates[token][c][lane_id()];
            args.x.store(first + token, blockIdx.x * 32 + lane_id(), sum * (1.0f / STREAMS));
        }
    }
}

// Row-wise kernels on the residual: loading it, RMSNorm, the prefill form of the hyper-connection, and the
// n-gram embedding. Also the small copies at the start and end of a step.
//
// stream.cuh lists the constants.
#include "stream.cuh"

struct SHARED_WITH_HOST CopyArgs {
    u64* stamp;
    uint4* to;
    const uint4* from;
    u32 vectors;  // the size, in units of 16 bytes
};

// Copies a small buffer to or from mapped host memory. Unlike a DMA, it does not queue behind expert uploads.
// Grid: vectors / THREADS.
KERNEL(copy_vectors, THREADS, 1, CopyArgs) {
    await_predecessor(args.stamp);
    const u32 at = blockIdx.x * THREADS + threadIdx.x;
    if (at < args.vectors) args.to[at] = args.from[at];
}

struct SHARED_WITH_HOST LoadArgs {
    u64* stamp;
    const float* input;  // [row][width]
    float* residual;
    u32 width;  // WIDTH for a residual, or HIDDEN for embeddings, which go to every stream
};

// Initializes the residual from embeddings, or from the previous stage's residual. Grid: (rows, STREAMS).
KERNEL(load_residual, THREADS, 1, LoadArgs) {
    await_predecessor(args.stamp);
    const float* from = args.input + u64(blockIdx.x) * args.width + blockIdx.y * HIDDEN % args.width;
    float* to = args.residual + u64(blockIdx.x) * WIDTH + blockIdx.y * HIDDEN;
    for (int column = threadIdx.x; column < HIDDEN; column += THREADS) to[column] = from[column];
}

struct SHARED_WITH_HOST ActivateArgs {
    u64* stamp;
    const float* input;    // [row][stride]
    const float* factors;  // [row][stride], or null
    Activations x;
    u32 stride;
    u32 rows;
    u32 width;  // the columns in use
    GluLimit limit;
};

// Converts `input` to the forms of `x`. With `factors` it converts glu(input, factor) instead.
// A thread takes four values. Grid: rows * x.stride / 4 / THREADS.
KERNEL(activate, THREADS, 1, ActivateArgs) {
    await_predecessor(args.stamp);
    const u32 item = blockIdx.x * THREADS + threadIdx.x;
    const u32 row = item / (args.x.stride / 4);
    const u32 column = item % (args.x.stride / 4) * 4;
    float values[4] = {};
    float factors[4] = {};
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
        if (row >= args.rows || column + i >= args.width) break;
        const u64 at = u64(row) * args.stride + column;
        values[i] = args.input[at + i];
        if (args.factors) factors[i] = args.factors[at + i];
    }
#pragma unroll
    for (u32 i = 0; args.factors && i < 4; ++i) values[i] = glu(values[i], factors[i], args.limit);
    args.x.store_four(row, column, values, row < args.rows);
}

struct SHARED_WITH_HOST CapArgs {
    u64* stamp;
    float* values;
    u32 count;
    float cap;
};

// Applies a soft cap to logits. Grid: count / THREADS.
KERNEL(cap_logits, THREADS, 1, CapArgs) {
    await_predecessor(args.stamp);
    const u32 at = blockIdx.x * THREADS + threadIdx.x;
    if (at < args.count) args.values[at] = soft_cap(args.values[at], args.cap);
}

struct SHARED_WITH_HOST NormArgs {
    u64* stamp;
    float* residual;
    // [row][HIDDEN]: the previous block's result if it is still to be added, or null.
    const float* pending;
    const float* weight;    // [WIDTH]: the RMSNorm's weights, or null to skip the norm
    float* stream_weights;  // [row][STREAMS]: the weights with which a block's result is added
    Activations x;
    float stream_weight;  // what `stream_weights` is set to for the next block
};

// Fused add and RMSNorm: adds `pending` to a stream, and writes the normed stream to `x`.
// Grid: rows * STREAMS.
KERNEL(norm_streams, THREADS, 1, NormArgs) {
    await_predecessor(args.stamp);
    const u32 row = blockIdx.x / STREAMS;
    const u32 first = blockIdx.x % STREAMS * HIDDEN;
    float* residual = args.residual + u64(blockIdx.x) * HIDDEN;
    Stream stream = Stream::at(residual);
    if (args.pending) {
        const Stream result = Stream::at(args.pending + u64(row) * HIDDEN);
        const float weight = args.stream_weights[blockIdx.x];
#pragma unroll
        for (int step = 0; step < STEPS; ++step) {
            stream.values[step] = fmaf(weight, result.values[step], stream.values[step]);
            if (Stream::has(step)) residual[Stream::column(step)] = stream.values[step];
        }
    }
    if (!args.weight) return;
    const Stream normed = stream.normed(args.weight + first);
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
        if (Stream::has(step)) args.x.store(row, first + Stream::column(step), normed.values[step]);
    }
    if (threadIdx.x == 0) args.stream_weights[blockIdx.x] = args.stream_weight;
}

struct SHARED_WITH_HOST SquashArgs {
    u64* stamp;
    const float* products;  // [stream][row][rank + STREAMS]: each stream's share of down, then of inject
    float* stream_weights;
    Activations low;
    u32 rank;
};

// Prefill: computes `low` and `stream_weights` between the two GEMMs of a hyper-connection. hyper.cu has the
// formulas. Grid: rows.
KERNEL(hyper_squash, THREADS, 1, SquashArgs) {
    await_predecessor(args.stamp);
    const auto mean = [&](u32 column) {
        float sum = 0.0f;
#pragma unroll
        for (u32 c = 0; c < STREAMS; ++c)
            sum += args.products[u64(c * gridDim.x + blockIdx.x) * (args.rank + STREAMS) + column];
        return sum * (1.0f / STREAMS);
    };
    for (u32 first = warp_id() * 32; first < args.rank; first += THREADS) {
        const u32 column = first + lane_id();
        const float value = column < args.rank ? mean(column) : 0.0f;
        args.low.store(blockIdx.x, column, value * sigmoid(value));
    }
    if (threadIdx.x < STREAMS) {
        args.stream_weights[blockIdx.x * STREAMS + threadIdx.x] =
            2.0f * sigmoid(mean(args.rank + threadIdx.x));
    }
}

struct SHARED_WITH_HOST BlendArgs {
    u64* stamp;
    const float* blends;  // [row][STREAMS / 4][HIDDEN]: the gated sum of each four streams
    Activations x;
};

// Prefill: ends a hyper-connection by taking the mean of the gated streams. Grid: rows.
KERNEL(hyper_blend, THREADS, 1, BlendArgs) {
    await_predecessor(args.stamp);
    constexpr int PARTS = ceil_div(STREAMS, 4);
    Stream sums = {};
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {
        const Stream blend = Stream::at(args.blends + (u64(blockIdx.x) * PARTS + part) * HIDDEN);
#pragma unroll
        for (int step = 0; step < STEPS; ++step) sums.values[step] += blend.values[step];
    }
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
        if (Stream::has(step))
            args.x.store(blockIdx.x, Stream::column(step), sums.values[step] * (1.0f / STREAMS));
    }
}

struct SHARED_WITH_HOST NgramGateArgs {
    u64* stamp;
    float* residual;
    float* products;  // [row][WIDTH + HIDDEN]: key, then value. The key becomes the convolution's input.
    const float* key_norm;
    const float* query_norm;
    const float* conv_norm;
};

// Adds the n-gram value to each stream, gated by the dot product of the normed key and the normed stream. The
// RMSNorm of the gated value then overwrites the key. Grid: (rows, STREAMS).
KERNEL(ngram_gate, THREADS, 1, NgramGateArgs) {
    await_predecessor(args.stamp);
    const u32 first = blockIdx.y * HIDDEN;
    float* residual = args.residual + u64(blockIdx.x) * WIDTH + first;
    float* products = args.products + u64(blockIdx.x) * (WIDTH + HIDDEN);
    const Stream before = Stream::at(residual);
    const Stream key = Stream::at(products + first);
    Stream gated = Stream::at(products + WIDTH);
    const float score =
        key.normed(args.key_norm + first).dot(before.normed(args.query_norm + first)) * rsqrtf(float(HIDDEN));
    const float gate = sigmoid(score == 0.0f ? 0.0f : copysignf(sqrtf(fmaxf(fabsf(score), 1e-6f)), score));
#pragma unroll
    for (int step = 0; step < STEPS; ++step) gated.values[step] *= gate;
    const Stream normed = gated.normed(args.conv_norm + first);
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
        if (!Stream::has(step)) break;
        residual[Stream::column(step)] = before.values[step] + gated.values[step];
        products[first + Stream::column(step)] = normed.values[step];
    }
}

struct SHARED_WITH_HOST NgramConvArgs {
    u64* stamp;
    const Row* rows;
    float* residual;
    const float* products;  // as `ngram_gate` has left them
    const float* conv;      // [WIDTH][taps]
    History history;        // the convolution's earlier inputs
    u32 taps;
    u32 dilation;
    u32 remember;  // whether to write `history`; prefill launches `remember` instead
};

// Adds the SiLU of a dilated causal convolution of the gated n-gram values to the residual.
// Grid: (rows, WIDTH / THREADS).
KERNEL(ngram_conv, THREADS, 1, NgramConvArgs) {
    await_predecessor(args.stamp);
    const u32 column = blockIdx.y * THREADS + threadIdx.x;
    if (column >= WIDTH) return;
    const Row row = args.rows[blockIdx.x];
    const float* current = args.products + u64(blockIdx.x) * (WIDTH + HIDDEN) + column;
    float sum = 0.0f;
    for (u32 tap = 0; tap < args.taps; ++tap) {
        const float value =
            args.history.earlier(row, current, WIDTH + HIDDEN, column, (args.taps - 1 - tap) * args.dilation);
        sum = fmaf(args.conv[column * args.taps + tap], value, sum);
    }
    args.residual[u64(blockIdx.x) * WIDTH + column] += sum * sigmoid(sum);
    if (args.remember) args.history.at(row.slot, row.index)[column] = *current;
}

struct SHARED_WITH_HOST RememberArgs {
    u64* stamp;
    const Row* rows;
    const u32* run_starts;  // the first row of each run
    const float* values;    // [row][stride]
    History history;
    u32 stride;
};

// Prefill: saves each run's last rows in a `History`. It runs after every kernel that reads the older
// entries. Grid: (runs, rows to keep, history.width / THREADS).
KERNEL(remember, THREADS, 1, RememberArgs) {
    await_predecessor(args.stamp);
    const u32 start = args.run_starts[blockIdx.x];
    const u32 run_rows = args.rows[start].run_rows;
    if (blockIdx.y >= run_rows) return;
    const u32 index = start + run_rows - 1 - blockIdx.y;
    float* to = args.history.at(args.rows[index].slot, args.rows[index].index);
    const u32 column = blockIdx.z * THREADS + threadIdx.x;
    if (column < args.history.width) to[column] = args.values[u64(index) * args.stride + column];
}

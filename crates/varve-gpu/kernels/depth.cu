// Attention over depth: a block's inputs from the streams of the residual, and its convolved result back into
// stream 0. varve-device's depth.rs has the formulas.
//
// stream.cuh lists the constants.
#include "short_convolution.cuh"
#include "stream.cuh"

// A softmax over some streams of a row.
struct SHARED_WITH_HOST StreamMix {
    const float* query;  // null to take stream 0 as it is
    u32 streams;         // a bit for each stream that takes part
};

DEVICE Stream unit_rms(Stream stream) {
    const float factor = rsqrtf(stream.dot(stream) * (1.0f / HIDDEN) + EPSILON);
#pragma unroll
    for (int step = 0; step < STEPS; ++step) stream.values[step] *= factor;
    return stream;
}

// `residual` is the row's. The softmax is an online one, so each stream is read once.
DEVICE Stream mix_streams(const StreamMix& mix, const float* residual) {
    if (!mix.query) return Stream::at(residual);
    const Stream query = Stream::at(mix.query);
    Stream sum = {};
    float largest = -3.402823466e38f;
    float total = 0.0f;
    for (u32 streams = mix.streams; streams != 0; streams &= streams - 1) {
        const Stream normed = unit_rms(Stream::at(residual + (__ffs(streams) - 1) * HIDDEN));
        const float score = normed.dot(query) * rsqrtf(float(HIDDEN));
        const float top = fmaxf(largest, score);
        const float rescale = __expf(largest - top);
        const float weight = __expf(score - top);
        largest = top;
        total = fmaf(total, rescale, weight);
#pragma unroll
        for (int step = 0; step < STEPS; ++step)
            sum.values[step] = fmaf(weight, normed.values[step], sum.values[step] * rescale);
    }
#pragma unroll
    for (int step = 0; step < STEPS; ++step) sum.values[step] = __fdividef(sum.values[step], total);
    return sum;
}

// Writes the block's row of `x`, from column `first` on.
DEVICE void store_stream(const Activations& x, u32 first, const Stream& stream) {
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
        if (Stream::has(step)) x.store(blockIdx.x, first + Stream::column(step), stream.values[step]);
    }
}

struct SHARED_WITH_HOST DepthArgs {
    u64* stamp;
    const float* residual;
    StreamMix mix;
    StreamMix message;
    float* mixed;        // [row][2][HIDDEN]: the results of `mix` and of `message`
    const float* gates;  // [row][2][HIDDEN]: the gain and the forget gate, before their tanh
    const float* norm;
    Activations x;
};

// An input without a message. Grid: rows.
KERNEL(depth_input, THREADS, 1, DepthArgs) {
    await_predecessor(args.stamp);
    store_stream(args.x, 0, mix_streams(args.mix, args.residual + u64(blockIdx.x) * WIDTH).normed(args.norm));
}

// Writes `mixed`, and its two halves' norms to `x`, from which the gates are computed. Grid: (rows, 2).
KERNEL(mix_with_message, THREADS, 1, DepthArgs) {
    await_predecessor(args.stamp);
    const Stream mixed =
        mix_streams(blockIdx.y == 0 ? args.mix : args.message, args.residual + u64(blockIdx.x) * WIDTH);
    float* to = args.mixed + u64(2 * blockIdx.x + blockIdx.y) * HIDDEN;
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
        if (Stream::has(step)) to[Stream::column(step)] = mixed.values[step];
    }
    store_stream(args.x, blockIdx.y * HIDDEN, unit_rms(mixed));
}

// Ends an input with a message. Grid: rows.
KERNEL(blend_message, THREADS, 1, DepthArgs) {
    await_predecessor(args.stamp);
    const u64 first = u64(blockIdx.x) * 2 * HIDDEN;
    Stream own = Stream::at(args.mixed + first);
    const Stream message = Stream::at(args.mixed + first + HIDDEN);
    const Stream gain = Stream::at(args.gates + first);
    const Stream forget = Stream::at(args.gates + first + HIDDEN);
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
        const float kept = (1.0f - tanh_poly(forget.values[step])) * own.values[step];
        own.values[step] = fmaf(tanh_poly(gain.values[step]), message.values[step], kept);
    }
    store_stream(args.x, 0, own.normed(args.norm));
}

struct SHARED_WITH_HOST ConvolvedAddArgs {
    u64* stamp;
    const Row* rows;
    float* residual;
    const float* result;  // [row][HIDDEN]
    ShortConvolution convolution;
    u32 save_to;  // the stream that stream 0 first moves to, or 0
};

// Adds the convolution of a block's results to stream 0. Grid: (rows, HIDDEN / THREADS).
KERNEL(add_convolved, THREADS, 1, ConvolvedAddArgs) {
    await_predecessor(args.stamp);
    const u32 column = blockIdx.y * THREADS + threadIdx.x;
    if (column >= HIDDEN) return;
    const float* result = args.result + u64(blockIdx.x) * HIDDEN;
    const float convolved = args.convolution.apply(args.rows[blockIdx.x], result, HIDDEN, column, nullptr);
    float* sum = args.residual + u64(blockIdx.x) * WIDTH + column;
    if (args.save_to != 0) sum[args.save_to * HIDDEN] = *sum;
    *sum = args.save_to != 0 ? convolved : *sum + convolved;
}

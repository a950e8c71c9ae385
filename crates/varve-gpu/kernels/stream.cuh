// One stream of one row of the residual, held in the registers of a thread block.
//
// Constants:
//   HIDDEN, STREAMS: the width of one stream, and the number of streams. The residual is
//       [row][STREAMS][HIDDEN].
//   EPSILON: the epsilon of the RMSNorms.
#pragma once
#include "activations.cuh"

constexpr int THREADS = 256;
constexpr int WIDTH = STREAMS * HIDDEN;
constexpr int STEPS = ceil_div(HIDDEN, THREADS);

struct Stream {
    float values[STEPS];

    DEVICE static int column(int step) { return step * THREADS + threadIdx.x; }
    DEVICE static bool has(int step) { return HIDDEN % THREADS == 0 || column(step) < HIDDEN; }

    DEVICE static Stream at(const float* p) {
        Stream stream;
#pragma unroll
        for (int step = 0; step < STEPS; ++step) stream.values[step] = has(step) ? p[column(step)] : 0.0f;
        return stream;
    }

    DEVICE float dot(const Stream& other) const {
        float sum = 0.0f;
#pragma unroll
        for (int step = 0; step < STEPS; ++step) sum = fmaf(values[step], other.values[step], sum);
        return block_sum(sum);
    }

    DEVICE Stream normed(const float* weight) const {
        Stream result = at(weight);
        const float factor = rsqrtf(dot(*this) * (1.0f / HIDDEN) + EPSILON);
#pragma unroll
        for (int step = 0; step < STEPS; ++step) result.values[step] *= values[step] * factor;
        return result;
    }
};

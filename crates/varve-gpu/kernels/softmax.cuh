// The online softmax of attention, on scores in the layout of `mma_f16`'s sums.
#pragma once
#include "common.cuh"

// The state of the two queries that a lane holds scores of.
struct Softmax {
    float largest[2] = {-3.402823466e38f, -3.402823466e38f};
    // The lane's share of the sum of the weights.
    float total[2] = {};

    // Replaces the scores of TILES * 8 tokens by their weights, and sets `rescale` to the factors for the
    // earlier sums.
    template <int TILES> DEVICE void absorb(float (&scores)[TILES][4], float (&rescale)[2]) {
#pragma unroll
        for (int h = 0; h < 2; ++h) {
            float top = fmaxf(scores[0][2 * h], scores[0][2 * h + 1]);
#pragma unroll
            for (int tile = 1; tile < TILES; ++tile)
                top = fmaxf(top, fmaxf(scores[tile][2 * h], scores[tile][2 * h + 1]));
            top = fmaxf(top, __shfl_xor_sync(FULL_WARP, top, 1));
            top = fmaxf(fmaxf(top, __shfl_xor_sync(FULL_WARP, top, 2)), largest[h]);
            rescale[h] = __expf(largest[h] - top);
            largest[h] = top;
            total[h] *= rescale[h];
#pragma unroll
            for (int i = 0; i < 2 * TILES; ++i) {
                float& score = scores[i / 2][2 * h + i % 2];
                score = __expf(score - top);
                total[h] += score;
            }
        }
    }
};

// Turns the weights of twice eight tokens into the first operand of `mma_f16`.
DEVICE void pack_weights(u32 (&operand)[4], const float (&first)[4], const float (&second)[4]) {
    operand[0] = pack_halves(first[0], first[1]);
    operand[1] = pack_halves(first[2], first[3]);
    operand[2] = pack_halves(second[0], second[1]);
    operand[3] = pack_halves(second[2], second[3]);
}

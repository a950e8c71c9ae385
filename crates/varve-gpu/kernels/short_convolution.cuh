// varve-device's `ShortConvolution`: a causal convolution that is added to its input.
#pragma once
#include "common.cuh"

struct SHARED_WITH_HOST ShortConvolution {
    const float* weights;  // [channel][tap], oldest tap first
    History history;       // the earlier inputs
    u32 taps;
    float scale;
    u32 remember;  // whether to write `history`; prefill launches the kernel `remember` instead

    // Returns one channel of the result for `row`, whose input is `input`. The step's inputs are `stride`
    // apart. `dynamic` has the row's own taps, newest first, or is null.
    DEVICE float apply(const Row& row, const float* input, u32 stride, u32 channel,
                       const float* dynamic) const {
        float sum = input[channel];
        for (u32 back = 0; back < taps; ++back) {
            const float weight = weights[channel * taps + taps - 1 - back] + (dynamic ? dynamic[back] : 0.0f);
            sum = fmaf(weight, history.earlier(row, input + channel, stride, channel, back), sum);
        }
        if (remember) history.at(row.slot, row.index)[channel] = input[channel];
        return sum * scale;
    }
};

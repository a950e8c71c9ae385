// What goes into a matrix product and what comes out of it.
#pragma once
#include "common.cuh"

// Goes with 32 quantised activations.
struct __align__(8) GroupScale {
    float dx;
    i16 sums[2];  // of each 16 quants, for formats with minima
};

// The input of matrix products, in each form that they need; the others are null.
struct SHARED_WITH_HOST Activations {
    float* values;
    u16* halves;
    i8* quants;
    GroupScale* scales;
    u32 stride;  // values from row to row, a multiple of 32

    // A whole warp stores 32 consecutive columns. The rounding is that of varve-quant's `QuantizedGroup`.
    DEVICE void store(u32 row, u32 column, float value) const {
        const u64 at = u64(row) * stride + column;
        if (values) values[at] = value;
        if (halves) halves[at] = u16(pack_halves(value, 0.0f));
        if (!quants) return;
        const float largest = __uint_as_float(warp_max(__float_as_uint(value) & 0x7FFFFFFFu));
        const float inverse = __fdiv_rn(127.0f, largest);
        const i32 quant = inverse > 0.0f && inverse <= 3.402823466e38f ? __float2int_rn(value * inverse) : 0;
        quants[at] = i8(quant);
        const i32 sums = warp_sum(lane_id() < 16 ? quant : quant * 65536);
        if (lane_id() == 0) {
            scales[at / 32] = GroupScale{__fdiv_rn(largest, 127.0f), {i16(sums), i16((sums + 32768) >> 16)}};
        }
    }
};

// Where a product goes: stored, or added to each stream of the residual with that stream's weight.
struct SHARED_WITH_HOST Output {
    float* values;
    const float* stream_weights;  // [row][stream], or null to store
    u32 stride;
    u32 streams;
    float scale;

    DEVICE void put(u32 row, u32 column, u32 columns, float value) const {
        float* at = values + u64(row) * stride + column;
        if (!stream_weights) {
            *at = value * scale;
            return;
        }
        // Four streams at a time, so that their loads overlap.
        for (u32 first = 0; first < streams; first += 4) {
            float sums[4];
#pragma unroll
            for (u32 i = 0; i < 4; ++i) {
                const u32 stream = min(first + i, streams - 1);
                sums[i] = fmaf(stream_weights[row * streams + stream], value, at[stream * columns]);
            }
#pragma unroll
            for (u32 i = 0; i < 4; ++i) {
                if (first + i < streams) at[(first + i) * columns] = sums[i];
            }
        }
    }
};

// One expert and the rows that use it: `inputs[first + i]` is read and output row `first + i` is written.
struct SHARED_WITH_HOST ExpertJob {
    const u8* weights;  // in a cache slot, or in host memory
    u8* fill;           // the slot that keeps what is read from the host, or null
    u32 first;
    u32 uses;
};

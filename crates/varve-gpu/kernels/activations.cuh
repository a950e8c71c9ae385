// The inputs and outputs of matrix products.
#pragma once
#include "common.cuh"

// The scale of 32 activations that are quantized to int8, as in llama.cpp's Q8_1.
struct __align__(8) GroupScale {
    float dx;     // a value is its quant times this
    i16 sums[2];  // the sum of each 16 quants, for weight formats with minima
};

// The input of matrix products, as [row][stride] in each form that their weight formats need. The other forms
// are null.
struct SHARED_WITH_HOST Activations {
    float* values;       // f32
    u16* halves;         // f16
    i8* quants;          // int8
    GroupScale* scales;  // one for each 32 quants
    u32 stride;          // values from row to row, a multiple of 32

    // Stores a value in every form. A whole warp must call this with 32 consecutive columns. The rounding is
    // that of varve-quant's `QuantizedGroup`.
    DEVICE void store(u32 row, u32 column, float value) const {
        const u64 at = u64(row) * stride + column;
        if (values) values[at] = value;
        if (halves) halves[at] = u16(pack_halves(value, 0.0f));
        if (!quants) return;
        const float largest = __uint_as_float(warp_max(__float_as_uint(value) & 0x7FFFFFFFu));
        const float inverse = __fdiv_rn(127.0f, largest);
        const i32 quant = inverse > 0.0f && inverse <= 3.402823466e38f ? __float2int_rn(value * inverse) : 0;
        quants[at] = i8(quant);
        // One reduction gives both sums: the upper 16 lanes add in the upper 16 bits.
        const i32 sums = warp_sum(lane_id() < 16 ? quant : quant * 65536);
        if (lane_id() == 0) {
            scales[at / 32] = GroupScale{__fdiv_rn(largest, 127.0f), {i16(sums), i16((sums + 32768) >> 16)}};
        }
    }
};

// Where the result of a product goes. It is either stored, or added to each stream of the residual with that
// stream's weight.
struct SHARED_WITH_HOST Output {
    float* values;                // [row][stride]
    const float* stream_weights;  // [row][stream], or null to store
    u32 stride;
    u32 streams;
    float scale;  // multiplies a result that is stored

    // `columns` is the width of the result, and so of one stream.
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

// The scales and biases of a matrix, or of a stack of experts. Kernels apply them only if they are compiled
// with IS_AFFINE, so other models pay nothing.
struct SHARED_WITH_HOST Affine {
    const float* scales;  // one for each matrix, or null
    const float* biases;  // [matrix][row], or null

    // Those of matrix `index`, in a stack of matrices with `rows` rows each.
    DEVICE Affine of(u32 index, u32 rows) const {
        return {scales ? scales + index : nullptr, biases ? biases + index * rows : nullptr};
    }
    DEVICE float scale() const { return scales ? *scales : 1.0f; }
    DEVICE float bias(u32 row) const { return biases ? biases[row] : -0.0f; }
    // As varve-quant's `scale_and_shift`.
    DEVICE float apply(u32 row, float sum) const { return fmaf(sum, scale(), bias(row)); }
};

// One expert and the rows that are routed to it. For each i below `uses`, the job reads the activation row
// `inputs[first + i]` and writes the output row `first + i`.
struct SHARED_WITH_HOST ExpertJob {
    const u8* weights;  // in a cache slot, or in host memory
    u8* fill;           // the cache slot that receives weights read from the host, or null
    u32 first;
    u32 uses;
    u32 expert;  // its index in its layer, by which its `Affine` is found
    u32 padding;
};

// The inputs and outputs of matrix products.
#pragma once
#include "common.cuh"

// The scale of 32 activations that are quantized to int8, as in llama.cpp's Q8_1.
struct __align__(8) GroupScale {
    float dx;  // a value is its quant times this
    u32 sums;  // the sum of each 16 quants in 16 bits, for weight formats with minima

    DEVICE i32 sum(int half) const { return half ? i32(sums) >> 16 : i16(sums); }
};

// Rounds the values of a group as varve-quant's `QuantizedGroup` does.
struct Quantizer {
    float largest;
    float inverse;

    // Compared as integers, a NaN is the greatest magnitude.
    DEVICE static u32 magnitude(float value) { return __float_as_uint(value) & 0x7FFFFFFFu; }

    DEVICE Quantizer(u32 largest_magnitude)
        : largest(__uint_as_float(largest_magnitude)), inverse(__fdiv_rn(127.0f, largest)) {}

    DEVICE i32 quant(float value) const {
        return inverse > 0.0f && inverse <= 3.402823466e38f ? __float2int_rn(value * inverse) : 0;
    }

    // `sums` is the sum of the first 16 quants, plus 65536 times that of the others.
    DEVICE GroupScale scale(i32 sums) const {
        return {__fdiv_rn(largest, 127.0f), u32(sums) + (sums & 0x8000) * 2};
    }
};

// The input of matrix products, as [row][stride] in each form that their weight formats need. The other forms
// are null.
struct SHARED_WITH_HOST Activations {
    float* values;       // f32
    u16* halves;         // f16
    i8* quants;          // int8
    GroupScale* scales;  // one for each 32 quants
    // The same for wide decode steps, whose tensor cores read one group of all rows at a time.
    i8* quants_by_group;          // [stride / 16][rows][16]
    GroupScale* scales_by_group;  // [stride / 32][rows]
    u32 stride;                   // values from row to row, a multiple of 32
    u32 rows;

    // Stores a value in every form. A whole warp must call this with 32 consecutive columns.
    DEVICE void store(u32 row, u32 column, float value) const {
        const u64 at = u64(row) * stride + column;
        if (values) values[at] = value;
        if (halves) halves[at] = u16(pack_halves(value, 0.0f));
        if (!quants && !quants_by_group) return;
        const Quantizer quantizer(warp_max(Quantizer::magnitude(value)));
        const i32 quant = quantizer.quant(value);
        store_quants(row, column, i8(quant), quantizer, warp_sum(lane_id() < 16 ? quant : quant * 65536));
    }

    // Stores four values, in far fewer instructions for each. A whole warp must call this, with each eight
    // lanes holding a group. Those without `is_inside` store nothing.
    DEVICE void store_four(u32 row, u32 column, const float (&four)[4], bool is_inside) const {
        const u64 at = u64(row) * stride + column;
        if (values && is_inside)
            *reinterpret_cast<float4*>(values + at) = make_float4(four[0], four[1], four[2], four[3]);
        if (halves && is_inside)
            *reinterpret_cast<uint2*>(halves + at) =
                make_uint2(pack_halves(four[0], four[1]), pack_halves(four[2], four[3]));
        if (!quants && !quants_by_group) return;
        u32 largest = 0;
#pragma unroll
        for (float value : four) largest = max(largest, Quantizer::magnitude(value));
#pragma unroll
        for (int distance = 1; distance < 8; distance *= 2)
            largest = max(largest, __shfl_xor_sync(FULL_WARP, largest, distance));
        const Quantizer quantizer(largest);
        const auto pair = [&](int i) {
            return prmt(quantizer.quant(four[i]), quantizer.quant(four[i + 1]), 0x40);
        };
        const u32 word = prmt(pair(0), pair(2), 0x5410);
        i32 sums = dp4a(i32(word), 0x01010101, 0) * (lane_id() % 8 < 4 ? 1 : 65536);
#pragma unroll
        for (int distance = 1; distance < 8; distance *= 2)
            sums += __shfl_xor_sync(FULL_WARP, sums, distance);
        if (is_inside) store_quants(row, column, word, quantizer, sums);
    }

    // Stores one quant or a word of them, and with a group's first also its scale.
    template <typename T>
    DEVICE void store_quants(u32 row, u32 column, T own, Quantizer quantizer, i32 sums) const {
        const u64 at = u64(row) * stride + column;
        if (quants) *reinterpret_cast<T*>(quants + at) = own;
        if (quants_by_group)
            *reinterpret_cast<T*>(quants_by_group + (16 * (column / 16 * rows + row) + column % 16)) = own;
        if (column % 32 != 0) return;
        const GroupScale scale = quantizer.scale(sums);
        if (scales) scales[at / 32] = scale;
        if (scales_by_group) scales_by_group[column / 32 * rows + row] = scale;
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

// An octet is eight consecutive weights in any format, for products with float activations. The weights stay
// packed in registers, so a kernel can load them while it waits for its input.
#pragma once
#include "formats.cuh"

// Flipping these bits adds 128 to each of four signed bytes.
constexpr u32 CODE_SIGNS = 0x80808080u;

template <Format F> struct Octet {
    u32 words[F == F32 ? 8 : 4];  // if quantized: two words of codes + 128, their scale and their offset

    DEVICE void load(const u8* row, u32 octet) {
        if constexpr (is_float(F)) {
#pragma unroll
            for (int i = 0; i < (F == F32 ? 2 : 1); ++i) {
                const uint4 four = load_streaming16(row + octet * 8 * block_bytes(F) + 16 * i);
                words[4 * i] = four.x;
                words[4 * i + 1] = four.y;
                words[4 * i + 2] = four.z;
                words[4 * i + 3] = four.w;
            }
        } else if constexpr (F == Q8_0) {
            const u8* block = row + octet / 4 * block_bytes(F);
            u32 codes[2];
            words_at<2>(codes, block + 2 + octet % 4 * 8);
            words[0] = codes[0] ^ CODE_SIGNS;
            words[1] = codes[1] ^ CODE_SIGNS;
            words[2] = __float_as_uint(unpack::half_at(block));
            words[3] = 0;
        } else {
            const Group group = unpack_group<F>(row, octet / 4, codebook<F>());
#pragma unroll
            for (u32 i = 0; i < 4; ++i) {
                if (i != octet % 4) continue;
                words[0] = group.codes[2 * i] ^ CODE_SIGNS;
                words[1] = group.codes[2 * i + 1] ^ CODE_SIGNS;
                words[2] = __float_as_uint(group.d * float(group.scales[i / 2]));
                words[3] = __float_as_uint(group.dmin * float(group.mins[i / 2]));
            }
        }
    }

    // Keeps the compiler from unpacking ahead of a loop, which would double the registers.
    DEVICE void keep_packed() {
#pragma unroll
        for (u32& word : words) make_opaque(word);
    }

    // A byte in the low bits of the float 2^23 adds to it. That is exact, and much faster than a conversion.
    DEVICE float code(int i) const {
        return __uint_as_float(prmt(words[i / 4], 0x4B000000u, 0x7650 + i % 4)) - (8388608.0f + 128.0f);
    }

    DEVICE float operator[](int i) const {
        if constexpr (F == F32) return __uint_as_float(words[i]);
        else if constexpr (F == BF16)
            return __uint_as_float(i % 2 ? words[i / 2] & 0xFFFF0000u : words[i / 2] << 16);
        else if constexpr (F == F16) return half_to_float(u16(words[i / 2] >> 16 * (i % 2)));
        else return fmaf(code(i), __uint_as_float(words[2]), __uint_as_float(words[3]));
    }
};

struct EightFloats {
    float values[8];

    // Loads four floats from `p`, and four from `p + apart`.
    DEVICE static EightFloats at(const float* p, int apart = 4) {
        const float4 a = *reinterpret_cast<const float4*>(p);
        const float4 b = *reinterpret_cast<const float4*>(p + apart);
        return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
    }
};

template <Format F> DEVICE float add_products(const Octet<F>& weights, const EightFloats& x, float sum) {
#pragma unroll
    for (int i = 0; i < 8; ++i) sum = fmaf(weights[i], x.values[i], sum);
    return sum;
}

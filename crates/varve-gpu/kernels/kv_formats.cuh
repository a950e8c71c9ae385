// Stores and loads keys and values in the formats of varve-device's `KvFormat`.
//
// Constants:
//   HEAD: the size of a head.
//   KEY_BITS, VALUE_BITS: 16 for f16, or 8 or 4 for codes with an f16 scale for each 32 values. 4-bit values
//       are rotated by a Hadamard transform before they are quantized.
#pragma once
#include "common.cuh"

// An entry is one KV head of one token: the key's codes, the value's codes, then their scales. Codes are
// unsigned. The eight nibbles of a word are in the order 0 2 4 6 1 3 5 7, so that one mask extracts two
// neighbouring values as a pair of halves.
constexpr DEVICE int scale_bytes(int bits) { return bits == 16 ? 0 : HEAD / 16; }
constexpr int CODE_BYTES = HEAD * (KEY_BITS + VALUE_BITS) / 8;
constexpr int ENTRY_BYTES = ceil_div(CODE_BYTES + scale_bytes(KEY_BITS) + scale_bytes(VALUE_BITS), 16) * 16;

DEVICE uint4 eight_halves(const u16* p) { return *reinterpret_cast<const uint4*>(p); }

// The orthonormal Hadamard transform of the 32 values that the lanes of a warp hold.
DEVICE float hadamard(float value) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        const float other = __shfl_xor_sync(FULL_WARP, value, distance);
        value = lane_id() & distance ? other - value : value + other;
    }
    return value * 0.17677669529663687f;
}

// For 4-bit keys, extends the Hadamard transform of a key or a query across its groups of 32, as
// varve-device's `mix_groups` does. A lane touches only its own value of each group, so no barrier is needed.
DEVICE void mix_groups(float* head) {
    if constexpr (KEY_BITS == 4) {
        for (int distance = 32; HEAD % (2 * distance) == 0; distance *= 2) {
            for (int low = lane_id(); low < HEAD; low += 32) {
                if (low & distance) continue;
                const float a = head[low];
                const float b = head[low + distance];
                head[low] = (a + b) * 0.70710678f;
                head[low + distance] = (a - b) * 0.70710678f;
            }
        }
    }
}

// The key or the value of an entry. CODES and SCALES are its byte offsets in the entry.
template <int BITS, int CODES, int SCALES> struct Stored {
    // Rotates a value as the stored ones are rotated. The transform is its own inverse, so it also rotates
    // the weighted sum of stored values back.
    DEVICE static float rotate(float value) { return BITS == 4 ? hadamard(value) : value; }

    // Values `first..first + 8` as halves.
    DEVICE static uint4 load(const u8* entry, u32 first) {
        if constexpr (BITS == 16) return eight_halves(reinterpret_cast<const u16*>(entry + CODES) + first);
        const u32 scale = reinterpret_cast<const u16*>(entry + SCALES)[first / 32] * 0x10001u;
        // 0x6400 is the half 1024. With a code in its low bits it is 1024 + code, which saves a conversion.
        const auto scaled = [&](u32 pair) {
            return scale_halves(pair, 0x64006400u + (0x10001u << (BITS - 1) % 8), scale);
        };
        if constexpr (BITS == 8) {
            const uint2 codes = *reinterpret_cast<const uint2*>(entry + CODES + first);
            return make_uint4(scaled(prmt(codes.x, 0x64, 0x4140)), scaled(prmt(codes.x, 0x64, 0x4342)),
                              scaled(prmt(codes.y, 0x64, 0x4140)), scaled(prmt(codes.y, 0x64, 0x4342)));
        } else {
            const u32 codes = *reinterpret_cast<const u32*>(entry + CODES + first / 2);
            const auto pair = [&](int i) { return scaled((codes >> 4 * i & 0x000F000Fu) | 0x64006400u); };
            return make_uint4(pair(0), pair(1), pair(2), pair(3));
        }
    }

    // Starts to copy the same eight halves to shared memory.
    DEVICE static void fetch(u8* shared, const u8* entry, u32 first) {
        if constexpr (BITS == 16) copy_async16(shared, entry + CODES + 2 * first);
        else *reinterpret_cast<uint4*>(shared) = load(entry, first);
    }

    // A warp quantizes and stores one head.
    DEVICE static void store(u8* entry, const float* head) {
#pragma unroll
        for (int at = lane_id(); at < HEAD; at += 32) {
            const float value = rotate(head[at]);
            if constexpr (BITS == 16) {
                reinterpret_cast<u16*>(entry + CODES)[at] = u16(pack_halves(value, 0.0f));
            } else {
                // Moving the sign to bit 0 lets one integer maximum find the largest magnitude and its sign.
                const u32 bits = __float_as_uint(value);
                const u32 top = warp_max(bits << 1 | bits >> 31);
                const float largest = __uint_as_float(top >> 1);
                const u16 stored = float_to_half(BITS == 8 ? __fdiv_rn(largest, 127.0f)
                                                           : largest * (top & 1 ? 0.125f : -0.125f));
                const float scale = half_to_float(stored);
                const i32 half_range = 1 << (BITS - 1);
                const i32 rounded = scale == 0.0f ? 0 : __float2int_rn(__fdiv_rn(value, scale));
                u32 code = max(min(rounded, half_range - 1), -half_range) + half_range;
                if (lane_id() == 0) reinterpret_cast<u16*>(entry + SCALES)[at / 32] = stored;
                if (BITS == 8) {
                    entry[CODES + at] = u8(code);
                } else {
                    code |= __shfl_down_sync(FULL_WARP, code, 2) << 4;
                    if (at % 4 < 2) entry[CODES + at / 8 * 4 + at % 2 * 2 + at / 4 % 2] = u8(code);
                }
            }
        }
    }
};

using Key = Stored<KEY_BITS, 0, CODE_BYTES>;
using Value = Stored<VALUE_BITS, HEAD * KEY_BITS / 8, CODE_BYTES + scale_bytes(KEY_BITS)>;

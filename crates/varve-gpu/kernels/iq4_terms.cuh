// A quicker product of IQ4_XS weights with one or two tokens, where the lookup of the levels takes longest.
//
// `prmt` looks up eight levels and not 16, so `unpack_group` looks up both halves and then chooses. Here each
// weight stays the sum of two terms, one from each half, and both are multiplied. If the top bit of a
// selector is set, `prmt` gives the sign of the level: -1 for the lower eight, and 0 for the upper eight.
#pragma once
#include "tile.cuh"

// One group. Its values are in the order of the stored nibbles: 0, 16, 1, 17, and so on.
struct Iq4Terms {
    u32 lower[8];
    u32 upper[8];

    // `index` is that of the group in the block at `block`.
    template <typename P> DEVICE Iq4Terms(P block, u32 index, const u32* book) {
        const uint4 levels = *reinterpret_cast<const uint4*>(book);
        u32 words[4];
        words_at<8>(words, block + 8 + 16 * index);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const u32 selectors = words[i / 2] >> 16 * (i % 2);
            lower[i] = prmt(levels.x, levels.y, selectors);
            // The upper levels are raised by one, which makes up for the lower term's -1.
            upper[i] = prmt(levels.z + unpack::BYTES, levels.w + unpack::BYTES, selectors ^ 0x8888);
        }
    }

    // Brings a group's 32 quants into that order.
    DEVICE static void reorder(uint4* quants) {
        const uint4 a = quants[0];
        const uint4 b = quants[1];
        quants[0] = make_uint4(prmt(a.x, b.x, 0x5140), prmt(a.x, b.x, 0x7362), prmt(a.y, b.y, 0x5140),
                               prmt(a.y, b.y, 0x7362));
        quants[1] = make_uint4(prmt(a.z, b.z, 0x5140), prmt(a.z, b.z, 0x7362), prmt(a.w, b.w, 0x5140),
                               prmt(a.w, b.w, 0x7362));
    }

    // Returns `start` plus the integer sum of the products with such quants.
    DEVICE i32 multiply(const uint4* quants, i32 start) const {
#pragma unroll
        for (int half = 0; half < 2; ++half)
            start = dot_half(upper + 4 * half, quants[half], dot_half(lower + 4 * half, quants[half], start));
        return start;
    }
};

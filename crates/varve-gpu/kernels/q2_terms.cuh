// A quicker product of Q2_0 weights with a few tokens, which takes half the instructions of `unpack_group`.
//
// A weight is its two-bit code minus one. Masks leave the codes where they lie in their bytes, so every other
// one counts four times, and the sum of the quants makes up for the one.
#pragma once
#include "tile.cuh"

// One group. Word k of each half has its values k, k + 4, k + 8 and k + 12.
struct Q2Terms {
    u32 codes[8];

    // `index` is that of the group, counted from the block at `blocks`.
    template <typename P> DEVICE Q2Terms(P blocks, u32 index) {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const u32 bits =
                word_at<2>(blocks + (index / 2 * block_bytes(Q2_0) + 2 + index % 2 * 8 + i / 4 * 4));
            codes[i] = bits >> i / 2 % 2 * 4 & (i % 2 ? 12 : 3) * unpack::BYTES;
        }
    }

    // Brings 16 quants into that order.
    DEVICE static uint4 reordered(uint4 quants) {
        const u32 a = prmt(quants.x, quants.y, 0x5140);
        const u32 b = prmt(quants.x, quants.y, 0x7362);
        const u32 c = prmt(quants.z, quants.w, 0x5140);
        const u32 d = prmt(quants.z, quants.w, 0x7362);
        return make_uint4(prmt(a, c, 0x5410), prmt(a, c, 0x7632), prmt(b, d, 0x5410), prmt(b, d, 0x7632));
    }

    // Gives what `multiply_group` does, from such quants.
    DEVICE GroupSums multiply(const uint4* quants, GroupScale scale) const {
        i32 ones = -(scale.sum(0) + scale.sum(1));
        i32 fours = 0;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const u32* own = codes + 4 * half;
            const uint4 x = quants[half];
            ones = dp4a(i32(own[2]), i32(x.z), dp4a(i32(own[0]), i32(x.x), ones));
            fours = dp4a(i32(own[3]), i32(x.w), dp4a(i32(own[1]), i32(x.y), fours));
        }
        return {float(ones + (fours >> 2)), 0.0f};
    }
};

// The fragments that a warp of a GEMM multiplies, with tensor cores or without.
#pragma once
#include "common.cuh"

// An `Operand` is 32 bytes of each of 16 weight rows or 16 tokens. One product multiplies the rows by the
// first or the second eight tokens, as `half` says. Its sums are laid out like those of `mma_f16`.
//
// In shared memory, the rows or tokens lie `pitch` bytes apart. An odd multiple of 16 puts the eight rows of
// an `ldmatrix` in different banks.
#if HAS_MMA
struct Operand {
    u32 words[4];

    // The byte offset from which this lane loads.
    DEVICE static u32 offset_in_rows(u32 pitch) { return lane_id() % 16 * pitch + 16 * (lane_id() / 16); }
    DEVICE static u32 offset_in_tokens(u32 pitch) {
        return (lane_id() % 8 + 8 * (lane_id() / 16)) * pitch + 16 * (lane_id() / 8 % 2);
    }
    DEVICE void load(const u8* own, u32) { load_matrices(words, own); }

    // Loads 16 tokens from any kind of memory. They lie 16 bytes apart, and the second 16 bytes of each lie
    // `part_pitch` bytes after its first.
    DEVICE void load_tokens(const u8* first, u32 part_pitch) {
#pragma unroll
        for (int i = 0; i < 4; ++i)
            words[i] = reinterpret_cast<const u32*>(first + i % 2 * part_pitch)[i / 2 * 32 + lane_id()];
    }

    DEVICE void add_halves(float (&sums)[4], const Operand& tokens, int half) const {
        mma_f16(sums, words, {tokens.words[2 * half], tokens.words[2 * half + 1]});
    }

    // Each of PARTS equal parts of the bytes has its own sums, which begin at `start`.
    template <int PARTS>
    DEVICE void multiply_bytes(i32 (&sums)[PARTS][4], const Operand& tokens, int half, i32 start) const {
        if constexpr (PARTS == 1) {
            mma_s8_k32(sums[0], words, {tokens.words[2 * half], tokens.words[2 * half + 1]}, start);
        } else {
            mma_s8_k16(sums[0], words[0], words[1], tokens.words[2 * half], start);
            mma_s8_k16(sums[1], words[2], words[3], tokens.words[2 * half + 1], start);
        }
    }
};
#else
// Without tensor cores, each lane reads the rows and tokens of its own sums.
struct Operand {
    const u8* own;
    u32 pitch;
    u32 part_pitch;  // from the first 16 bytes of a row or token to its second

    DEVICE static u32 offset_in_rows(u32 pitch) { return lane_id() / 4 * pitch; }
    DEVICE static u32 offset_in_tokens(u32 pitch) { return lane_id() % 4 * 2 * pitch; }
    DEVICE void load(const u8* first, u32 new_pitch) { *this = {first, new_pitch, 16}; }
    DEVICE void load_tokens(const u8* first, u32 new_part_pitch) {
        *this = {first + offset_in_tokens(16), 16, new_part_pitch};
    }

    // Calls `add(j, part, word of the row, word of the token)` along the two halves of sum j.
    template <typename Add> DEVICE void for_each_word(const Operand& tokens, int half, Add add) const {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const int part = i / 4;
            const int j = i % 4;
            const uint4 a = *reinterpret_cast<const uint4*>(own + j / 2 * 8 * pitch + part * part_pitch);
            const uint4 b = *reinterpret_cast<const uint4*>(tokens.own + (8 * half + j % 2) * tokens.pitch +
                                                            part * tokens.part_pitch);
            add(j, part, a.x, b.x);
            add(j, part, a.y, b.y);
            add(j, part, a.z, b.z);
            add(j, part, a.w, b.w);
        }
    }

    DEVICE void add_halves(float (&sums)[4], const Operand& tokens, int half) const {
        for_each_word(tokens, half, [&](int j, int, u32 a, u32 b) { sums[j] = dot_halves(a, b, sums[j]); });
    }

    template <int PARTS>
    DEVICE void multiply_bytes(i32 (&sums)[PARTS][4], const Operand& tokens, int half, i32 start) const {
#pragma unroll
        for (int i = 0; i < 4 * PARTS; ++i) sums[i / 4][i % 4] = start;
        for_each_word(tokens, half, [&](int j, int part, u32 a, u32 b) {
            sums[part % PARTS][j] = dp4a(i32(a), i32(b), sums[part % PARTS][j]);
        });
    }
};
#endif

// Reads the fields of quantized blocks, whose addresses are often not aligned, through a pointer or through a
// `WordCursor`. ALIGN is what the address of a field is known to be a multiple of. A read may go up to 16
// bytes past the end of a field.
#pragma once
#include "common.cuh"

// With a plain pointer, each field is a load of its own.
DEVICE u32 u16_at(const u8* p) { return *reinterpret_cast<const u16*>(p); }

template <int ALIGN> DEVICE u32 word_at(const u8* p) {
    return ALIGN == 2 ? u16_at(p) | u16_at(p + 2) << 16 : *reinterpret_cast<const u32*>(p);
}

// A byte pointer that loads only whole aligned words. In unrolled code the offsets are constants, so the
// compiler loads each word of a block once, however many groups need it.
template <int ALIGN> struct WordCursor {
    const u8* base;
    u32 skew_bits;  // how far the data starts after the aligned `base`
    u32 offset;     // in bytes from the start of the data

    DEVICE static WordCursor at(const u8* p) {
        const u32 skew = ALIGN < 4 ? u32(u64(p)) & 3 : 0;
        return {p - skew, 8 * skew, 0};
    }

    DEVICE u32 word(u32 index) const {
        if constexpr (ALIGN >= 16) {
            const uint4 four = reinterpret_cast<const uint4*>(base)[index / 4];
            return index % 4 == 0 ? four.x : index % 4 == 1 ? four.y : index % 4 == 2 ? four.z : four.w;
        } else if constexpr (ALIGN == 8) {
            const uint2 two = reinterpret_cast<const uint2*>(base)[index / 2];
            return index % 2 ? two.y : two.x;
        } else {
            const u32* words = reinterpret_cast<const u32*>(base) + index;
            return ALIGN == 4 ? words[0] : __funnelshift_r(words[0], words[1], skew_bits);
        }
    }

    DEVICE WordCursor operator+(u32 bytes) const { return {base, skew_bits, offset + bytes}; }
    DEVICE u32 operator[](u32 at) const {
        return prmt(word((offset + at) / 4), 0, 0x4440 + (offset + at) % 4);
    }
};

template <int BASE> DEVICE u32 u16_at(WordCursor<BASE> p) {
    return p.word(p.offset / 4) >> 8 * (p.offset % 4) & 0xFFFF;
}

template <int ALIGN, int BASE> DEVICE u32 word_at(WordCursor<BASE> p) {
    if (BASE == 2 && p.offset % 4 == 2) {
        // The shift is clamped to 32 bits, so one shift can cover both the skew and the offset.
        const u32* words = reinterpret_cast<const u32*>(p.base) + p.offset / 4;
        return __funnelshift_rc(words[0], words[1], p.skew_bits + 16);
    }
    const u32 low = p.word(p.offset / 4);
    return p.offset % 4 == 0 ? low : __funnelshift_r(low, p.word(p.offset / 4 + 1), 8 * (p.offset % 4));
}

template <int ALIGN, int N, int BASE> DEVICE void words_at(u32 (&words)[N], WordCursor<BASE> p) {
#pragma unroll
    for (int i = 0; i < N; ++i) words[i] = word_at<ALIGN>(p + 4 * i);
}

template <int ALIGN, int N> DEVICE void words_at(u32 (&words)[N], const u8* p) {
    if constexpr (ALIGN >= 16 && N % 4 == 0) {
#pragma unroll
        for (int i = 0; i < N; i += 4) {
            const uint4 four = reinterpret_cast<const uint4*>(p)[i / 4];
            words[i] = four.x;
            words[i + 1] = four.y;
            words[i + 2] = four.z;
            words[i + 3] = four.w;
        }
    } else if constexpr (ALIGN >= 8) {
#pragma unroll
        for (int i = 0; i < N; i += 2) {
            const uint2 two = reinterpret_cast<const uint2*>(p)[i / 2];
            words[i] = two.x;
            words[i + 1] = two.y;
        }
    } else {
        words_at<ALIGN>(words, WordCursor<ALIGN>::at(p));
    }
}

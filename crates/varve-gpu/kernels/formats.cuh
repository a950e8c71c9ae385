// Unpacks GGUF's quantized blocks in groups of 32 weights, exactly as varve-quant's group.rs does. That file
// describes the layout of each format.
//
// In the functions below, `block` points at a block, `g` is the index of a group in it, and `book` is the
// format's codebook (the "grid" in ggml).
#pragma once
#include "bytes.cuh"
#include "codebooks.cuh"

// The values are those of `ggml_type`.
enum Format {
    F32 = 0,
    F16 = 1,
    Q4_0 = 2,
    Q4_1 = 3,
    Q5_0 = 6,
    Q5_1 = 7,
    Q8_0 = 8,
    Q2_K = 10,
    Q3_K = 11,
    Q4_K = 12,
    Q5_K = 13,
    Q6_K = 14,
    IQ2_XXS = 16,
    IQ2_XS = 17,
    IQ3_XXS = 18,
    IQ1_S = 19,
    IQ4_NL = 20,
    IQ3_S = 21,
    IQ2_S = 22,
    IQ4_XS = 23,
    IQ1_M = 29,
    BF16 = 30,
    MXFP4 = 39,
    NVFP4 = 40,
    Q2_0 = 42,
};

constexpr DEVICE bool is_float(Format f) { return f == F32 || f == F16 || f == BF16; }
constexpr DEVICE bool has_minima(Format f) {
    return f == Q4_1 || f == Q5_1 || f == Q2_K || f == Q4_K || f == Q5_K;
}

// Whether the two halves of a group have sub-scales of their own.
constexpr DEVICE bool has_split_scales(Format f) {
    return f == Q2_K || f == Q3_K || f == Q6_K || f == IQ2_XS || f == IQ2_S || f == IQ1_M || f == NVFP4;
}

constexpr DEVICE int block_values(Format f) {
    if (is_float(f)) return 1;
    if (f == Q2_0 || f == NVFP4) return 64;
    return f == Q4_0 || f == Q4_1 || f == Q5_0 || f == Q5_1 || f == Q8_0 || f == IQ4_NL || f == MXFP4 ? 32
                                                                                                      : 256;
}

constexpr DEVICE bool has_sub_scales(Format f) { return block_values(f) == 256; }

constexpr DEVICE int block_bytes(Format f) {
    switch (f) {
    case F32: return 4;
    case F16:
    case BF16: return 2;
    case MXFP4: return 17;
    case Q4_0:
    case IQ4_NL:
    case Q2_0: return 18;
    case Q4_1: return 20;
    case Q5_0: return 22;
    case Q5_1: return 24;
    case Q8_0: return 34;
    case NVFP4: return 36;
    case IQ1_S: return 50;
    case IQ1_M: return 56;
    case IQ2_XXS: return 66;
    case IQ2_XS: return 74;
    case IQ2_S: return 82;
    case Q2_K: return 84;
    case IQ3_XXS: return 98;
    case Q3_K:
    case IQ3_S: return 110;
    case IQ4_XS: return 136;
    case Q4_K: return 144;
    case Q5_K: return 176;
    default: return 210;  // Q6_K
    }
}

constexpr DEVICE int row_bytes(Format f, int columns) { return columns / block_values(f) * block_bytes(f); }

constexpr DEVICE int codebook_words(Format f) {
    if (f == IQ1_S || f == IQ1_M) return 2048;
    if (f == IQ2_XXS || f == IQ2_XS || f == IQ2_S) return f == IQ2_S ? 1024 : f == IQ2_XS ? 512 : 256;
    if (f == IQ4_NL || f == IQ4_XS) return 4;
    return f == IQ3_S ? 512 : f == IQ3_XXS ? 256 : 0;
}

// The codebook of IQ4 is its 16 levels; as literals, the compiler would rebuild them for every use. An IQ3
// entry is four magnitudes. An IQ1 or IQ2 entry is eight nibbles, each of which selects one of three levels.
template <Format F> DEVICE const u32* codebook() {
    if (F == IQ4_NL || F == IQ4_XS) return IQ4_CODEBOOK;
    if (F == IQ2_XXS) return IQ2_XXS_CODEBOOK;
    if (F == IQ2_XS) return IQ2_XS_CODEBOOK;
    if (F == IQ2_S) return IQ2_S_CODEBOOK;
    if (F == IQ3_XXS) return IQ3_XXS_CODEBOOK;
    return F == IQ3_S ? IQ3_S_CODEBOOK : IQ1_CODEBOOK;
}

// The whole block starts to copy the codebook to shared memory, where scattered reads are cheap.
template <Format F, int BLOCK_THREADS> DEVICE void stage_codebook(u32* shared) {
#pragma unroll
    for (int first = 0; first < codebook_words(F); first += 4 * BLOCK_THREADS) {
        const int word = first + 4 * threadIdx.x;
        if (word < codebook_words(F)) copy_async16(shared + word, codebook<F>() + word);
    }
}

// Weight i is `d * scales[i / 16] * code[i] + dmin * mins[i / 16]`, with four signed codes to a word.
struct Group {
    u32 codes[8];
    i32 scales[2];  // in NVFP4 the bits of floats, since the integers are too large for sums of 32 bits
    i32 mins[2];
    float d;
    float dmin;
};

// One of a group's `scales` as a float.
template <Format F> DEVICE float sub_scale(i32 scale) {
    return F == NVFP4 ? __int_as_float(scale) : float(scale);
}

// A group's sum from the integer sums of its halves and their `scales`, for a format with split scales.
template <Format F> DEVICE float join_halves(i32 first, i32 second, i32 first_scale, i32 second_scale) {
    if (F != NVFP4) return float(first * first_scale + second * second_scale);
    return fmaf(float(first), __int_as_float(first_scale), float(second) * __int_as_float(second_scale));
}

namespace unpack {

// Multiplying by this repeats a byte in all four bytes of a word.
constexpr u32 BYTES = 0x01010101u;

// Returns `table` unchanged, but hides from the compiler that it is uniform. A uniform value would be copied
// to a register for every `prmt` that uses it.
DEVICE u32 in_register(u32 table) { return table + threadIdx.x / 1024; }

template <typename P> DEVICE float half_at(P p) { return half_to_float(u16(u16_at(p))); }

// Subtracts `bias` from each of four small unsigned bytes.
DEVICE u32 centre(u32 bytes, u32 bias) { return (bytes + (0x80 - bias) * BYTES) ^ 0x80808080u; }

// Bit i of the low four goes to bit 0 of byte i.
DEVICE u32 spread_to_bytes(u32 bits) { return (bits & 15) * 0x00204081u & BYTES; }

// Reads 32 codes from 16 bytes. The low nibbles are the first half of the group.
template <int ALIGN, typename P> DEVICE void nibbles(Group& group, P p) {
    u32 words[4];
    words_at<ALIGN>(words, p);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        group.codes[i] = words[i] & 15 * BYTES;
        group.codes[i + 4] = words[i] >> 4 & 15 * BYTES;
    }
}

// Like `nibbles`, but each nibble selects one of the 16 bytes of `levels`.
template <int ALIGN, typename P> DEVICE void nibble_levels(Group& group, P p, uint4 levels) {
    u32 words[4];
    words_at<ALIGN>(words, p);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const u32 low_bits = words[i] & 0x77777777u;
        const u32 upper = 0x32103210u | (words[i] >> 1 & 0x44444444u);
        const u32 first = prmt(prmt(levels.x, levels.y, low_bits), prmt(levels.z, levels.w, low_bits), upper);
        const u32 second = prmt(prmt(levels.x, levels.y, low_bits >> 16),
                                prmt(levels.z, levels.w, low_bits >> 16), upper >> 16);
        group.codes[i] = prmt(first, second, 0x6420);
        group.codes[i + 4] = prmt(first, second, 0x7531);
    }
}

// Reads 32 bytes, and ORs `byte >> shift & mask` of each into its code at bit `to`.
template <int ALIGN, typename P> DEVICE void add_field(Group& group, P p, u32 shift, u32 mask, u32 to) {
    u32 words[8];
    words_at<ALIGN>(words, p);
#pragma unroll
    for (int i = 0; i < 8; ++i) group.codes[i] |= (words[i] >> shift & mask * BYTES) << to;
}

DEVICE void centre_codes(Group& group, u32 bias) {
#pragma unroll
    for (int i = 0; i < 8; ++i) group.codes[i] = centre(group.codes[i], bias);
}

DEVICE void add_fifth_bits(Group& group, u32 bits) {
#pragma unroll
    for (int i = 0; i < 8; ++i) group.codes[i] |= spread_to_bytes(bits >> 4 * i) << 4;
}

// Extends seven stored sign bits by an eighth, which makes the number of set bits even.
DEVICE u32 even_signs(u32 bits) { return (bits & 127) | __popc(bits & 127) << 7; }

// Does the same as `even_signs` for each of four bytes.
DEVICE u32 even_sign_bytes(u32 sevens) {
    const u32 fours = sevens ^ sevens * 16;
    const u32 twos = fours ^ fours * 4;
    return sevens | ((twos ^ twos * 2) & 0x80808080u);
}

// Looks up a group of IQ2 codes, eight (an octet) for each index. Sign i of an octet is put in bit 2 of
// nibble i of its codebook entry, where it makes `prmt` select the negated level. The signs are moved there
// two at a time, by a lookup in `sign_bits`.
DEVICE void iq2_codes(Group& group, const u32 (&indices)[4], u32 signs, const u32* book) {
    const u32 levels = in_register(0x002B1908u);
    const u32 sign_bits = in_register(0x44400400u);
    const u32 first_pairs = signs & 0x33333333u;
    const u32 second_pairs = signs >> 2 & 0x33333333u;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const u32 firsts = prmt(sign_bits, 0, first_pairs >> 16 * half);
        const u32 seconds = prmt(sign_bits, 0, second_pairs >> 16 * half);
#pragma unroll
        for (int octet = 2 * half; octet < 2 * half + 2; ++octet) {
            const u32 selectors = book[indices[octet]] | prmt(firsts, seconds, octet % 2 ? 0x7362 : 0x5140);
            group.codes[2 * octet] = prmt(levels, 0x00D5E7F8u, selectors);
            group.codes[2 * octet + 1] = prmt(levels, 0x00D5E7F8u, selectors >> 16);
        }
    }
}

// Four IQ3 magnitudes, none of them zero, negated where a sign is set.
DEVICE u32 with_signs(u32 magnitudes, u32 signs) {
    const u32 ones = spread_to_bytes(signs);
    return (magnitudes ^ ones * 255) + ones;
}

// Looks up eight IQ1 codes. For a grid value v the code is 8v + 1, or 8v - 1 if `lowered`.
DEVICE void iq1_octet(Group& group, int octet, u32 entry, bool lowered) {
    const u32 levels = lowered ? 0x0007FFF7u : 0x000901F9u;
    group.codes[2 * octet] = prmt(levels, 0, entry);
    group.codes[2 * octet + 1] = prmt(levels, 0, entry >> 16);
}

DEVICE void set_scales(Group& group, i32 first, i32 second) {
    group.scales[0] = first;
    group.scales[1] = second;
}

// The doubled values of the 4-bit floats (E2M1), as the `levels` of `nibble_levels`.
DEVICE uint4 fp4_levels() { return make_uint4(0x03020100u, 0x0C080604u, 0xFDFEFF00u, 0xF4F8FAFCu); }

template <typename P> DEVICE void nvfp4_block(Group& group, P block, u32 g) {
    const u32 stored = word_at<4>(block);
    const u32 unsigned_scales = stored & 127 * BYTES;
    // Adding 1 to the NaN 0x7F clears its seven bits.
    const u32 is_nan = ((unsigned_scales + BYTES) & ~stored) >> 7 & BYTES;
    const u32 pair = prmt(unsigned_scales + is_nan, 0, g ? 0x4342 : 0x4140) << 7 & 0x3F803F80u;
    // The same bits in an f16 give the scale divided by 256, and a sub-scale is the scale times 512.
    const float2 scales = unpack_halves(pair);
    set_scales(group, __float_as_int(scales.x * 131072.0f), __float_as_int(scales.y * 131072.0f));
    group.d = 1.0f / 1024;
    // Here each eight bytes hold one half of the group, so the words change places.
    Group plain;
    nibble_levels<4>(plain, block + 4 + 16 * g, fp4_levels());
#pragma unroll
    for (int i = 0; i < 8; ++i) group.codes[i] = plain.codes[i / 4 * 2 + i / 2 % 2 * 4 + i % 2];
}

// The other formats whose blocks have 32 or 64 weights.
template <Format F, typename P> DEVICE void small_block(Group& group, P block, u32 g, const u32* book) {
    if constexpr (F == MXFP4) {
        group.d = __uint_as_float(block[0] < 2 ? 0x00200000u << block[0] : u32(block[0] - 1) << 23);
        nibble_levels<1>(group, block + 1, fp4_levels());
        return;
    } else {
        group.d = half_at(block);
    }
    if constexpr (has_minima(F)) {
        group.dmin = half_at(block + 2);
        group.mins[0] = group.mins[1] = 1;
    }
    if constexpr (F == Q8_0) words_at<2>(group.codes, block + 2);
    if constexpr (F == Q4_0) {
        nibbles<2>(group, block + 2);
        centre_codes(group, 8);
    }
    if constexpr (F == Q4_1) nibbles<4>(group, block + 4);
    if constexpr (F == Q5_0) {
        nibbles<2>(group, block + 6);
        add_fifth_bits(group, word_at<2>(block + 2));
        centre_codes(group, 16);
    }
    if constexpr (F == Q5_1) {
        nibbles<8>(group, block + 8);
        add_fifth_bits(group, word_at<4>(block + 4));
    }
    if constexpr (F == IQ4_NL) nibble_levels<2>(group, block + 2, *reinterpret_cast<const uint4*>(book));
    if constexpr (F == Q2_0) {
        const u32 levels = in_register(0x020100FFu);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const u32 bits = word_at<2>(block + 2 + 8 * g + i / 2 * 4);
            const u32 even = prmt(levels, 0, (bits & 0x33333333u) >> i % 2 * 16);
            const u32 odd = prmt(levels, 0, (bits >> 2 & 0x33333333u) >> i % 2 * 16);
            group.codes[2 * i] = prmt(even, odd, 0x5140);
            group.codes[2 * i + 1] = prmt(even, odd, 0x7362);
        }
    }
}

// The k-quants, Q2_K to Q6_K.
template <Format F, typename P> DEVICE void k_block(Group& group, P block, u32 g) {
    if constexpr (F == Q2_K) {
        const u32 pair = u16_at(block + 2 * g);
        group.d = half_at(block + 80);
        group.dmin = -half_at(block + 82);
        set_scales(group, pair & 15, pair >> 8 & 15);
        group.mins[0] = pair >> 4 & 15;
        group.mins[1] = pair >> 12;
        add_field<4>(group, block + 16 + 32 * (g / 4), 2 * (g % 4), 3, 0);
    } else if constexpr (F == Q3_K) {
        const u32 low = u16_at(block + 96 + 2 * (g % 4)) >> 4 * (g / 4);
        const u32 high = u16_at(block + 104 + 2 * (g % 2)) >> 2 * (g / 2);
        const u32 pair = (low & 0x0F0F) | (high & 0x0303) << 4;
        group.d = half_at(block + 108);
        set_scales(group, i32(pair & 63) - 32, i32(pair >> 8) - 32);
        add_field<2>(group, block + 32 + 32 * (g / 4), 2 * (g % 4), 3, 0);
        add_field<2>(group, block, g, 1, 2);
        centre_codes(group, 4);
    } else if constexpr (F == Q6_K) {
        const u32 pair = u16_at(block + 192 + 2 * g);
        group.d = half_at(block + 208);
        set_scales(group, i8(pair), i8(pair >> 8));
        add_field<2>(group, block + 64 * (g / 4) + 32 * (g % 2), 4 * (g / 2 % 2), 15, 0);
        add_field<2>(group, block + 128 + 32 * (g / 4), 2 * (g % 4), 3, 4);
        centre_codes(group, 32);
    } else {
        u32 head[4];
        words_at<16>(head, block);
        const float2 factors = unpack_halves(head[0]);
        const u32 scales =
            g < 4 ? head[1] & 63 * BYTES : (head[3] & 15 * BYTES) | (head[1] >> 2 & 48 * BYTES);
        const u32 mins =
            g < 4 ? head[2] & 63 * BYTES : (head[3] >> 4 & 15 * BYTES) | (head[2] >> 2 & 48 * BYTES);
        group.d = factors.x;
        group.dmin = -factors.y;
        group.scales[0] = group.scales[1] = scales >> 8 * (g % 4) & 63;
        group.mins[0] = group.mins[1] = mins >> 8 * (g % 4) & 63;
        add_field<16>(group, block + (F == Q4_K ? 16 : 48) + 32 * (g / 2), 4 * (g % 2), 15, 0);
        if (F == Q5_K) add_field<16>(group, block + 16, g, 1, 4);
    }
}

template <Format F, typename P> DEVICE void iq2_block(Group& group, P block, u32 g, const u32* book) {
    u32 indices[4];
    u32 signs;
    group.d = half_at(block) * 0.125f;
    if constexpr (F == IQ2_S) {
        // Each octet's two high bits go to a byte of their own, whose clear top bit also supplies the zeros.
        const u32 low = word_at<2>(block + 2 + 4 * g);
        const u32 high = (block[66 + g] * 0x1001u & 0x000F000Fu) * 0x41 & 3 * BYTES;
#pragma unroll
        for (int i = 0; i < 4; ++i) indices[i] = prmt(low, high, 0xCC40 + 0x11 * i);
        signs = word_at<2>(block + 34 + 4 * g);
    } else {
        u32 words[2];
        words_at<2>(words, block + 2 + 8 * g);
#pragma unroll
        for (int i = 0; i < 4; ++i)
            indices[i] = F == IQ2_XXS ? prmt(words[0], 0, 0x4440 + i) : words[i / 2] >> 16 * (i % 2) & 511;
        const u32 fourteens = (words[1] & 0x3FFF) | (words[1] * 4 & 0x3FFF0000u);
        signs = even_sign_bytes(F == IQ2_XXS ? (fourteens & 0x007F007Fu) | (fourteens * 2 & 0x7F007F00u)
                                             : prmt(words[0], words[1], 0x7531) >> 1 & 127 * BYTES);
        if (F == IQ2_XXS) group.scales[0] = group.scales[1] = 2 * (words[1] >> 28) + 1;
    }
    if constexpr (F != IQ2_XXS) {
        const u32 pair = block[(F == IQ2_XS ? 66 : 74) + g];
        set_scales(group, (2 * pair + 1) & 31, pair >> 3 | 1);
    }
    iq2_codes(group, indices, signs, book);
}

template <Format F, typename P> DEVICE void iq3_block(Group& group, P block, u32 g, const u32* book) {
    u32 low[2];
    words_at<2>(low, block + 2 + 8 * g);
    const u32 signs = word_at<2>(block + (F == IQ3_S ? 74 : 66) + 4 * g);
    const u32 high = F == IQ3_S ? block[66 + g] : 0;
    group.d = F == IQ3_S ? half_at(block) : half_at(block) * 0.25f;
    group.scales[0] = group.scales[1] =
        2 * (F == IQ3_S ? block[106 + g / 2] >> 4 * (g % 2) & 15 : signs >> 28) + 1;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        const u32 entry = book[(low[i / 4] >> 8 * (i % 4) & 255) | (high << (8 - i) & 256)];
        group.codes[i] =
            with_signs(entry, F == IQ3_S ? signs >> 4 * i : even_signs(signs >> 7 * (i / 2)) >> 4 * (i % 2));
    }
}

template <Format F, typename P> DEVICE void iq1_block(Group& group, P block, u32 g, const u32* book) {
    if constexpr (F == IQ1_S) {
        const u32 low = word_at<2>(block + 2 + 4 * g);
        const u32 high = u16_at(block + 34 + 2 * g);
        group.d = half_at(block) * 0.125f;
        group.scales[0] = group.scales[1] = 2 * (high >> 12 & 7) + 1;
#pragma unroll
        for (int i = 0; i < 4; ++i)
            iq1_octet(group, i, book[(low >> 8 * i & 255) | (high >> 3 * i & 7) << 8], high >> 15);
    } else {
        u32 tail[2];
        words_at<8>(tail, block + 48);
        const u32 low = word_at<4>(block + 4 * g);
        const u32 high = u16_at(block + 32 + 2 * g);
        const u32 pair = (g < 4 ? tail[0] : tail[1]) >> (16 * (g / 2 % 2) + 6 * (g % 2));
        const u32 d =
            (tail[0] >> 12 & 15) | (tail[0] >> 24 & 0xF0) | (tail[1] >> 4 & 0xF00) | (tail[1] >> 16 & 0xF000);
        group.d = half_to_float(u16(d)) * 0.125f;
        set_scales(group, 2 * (pair & 7) + 1, 2 * (pair >> 3 & 7) + 1);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            iq1_octet(group, i, book[(low >> 8 * i & 255) | (high >> 4 * i & 7) << 8], high >> 4 * i & 8);
        }
    }
}

template <typename P> DEVICE void iq4_xs_block(Group& group, P block, u32 g, const u32* book) {
    u32 head[2];
    words_at<8>(head, block);
    group.d = half_to_float(u16(head[0]));
    group.scales[0] = group.scales[1] =
        i32((head[1] >> 4 * g & 15) | (head[0] >> (16 + 2 * g) & 3) << 4) - 32;
    nibble_levels<8>(group, block + 8 + 16 * g, *reinterpret_cast<const uint4*>(book));
}

}  // namespace unpack

// Unpacks group `index` of a row. `row` is a pointer or a `WordCursor`. Its address modulo 16 must be the
// same as the row's offset in its matrix.
template <Format F, typename P> DEVICE Group unpack_group(P row, u32 index, const u32* book) {
    constexpr u32 GROUPS = block_values(F) / 32;
    const P block = row + index / GROUPS * block_bytes(F);
    const u32 g = index % GROUPS;
    Group group = {{}, {1, 1}, {}, 0.0f, 0.0f};
    if constexpr (F == NVFP4) unpack::nvfp4_block(group, block, g);
    else if constexpr (GROUPS < 8) unpack::small_block<F>(group, block, g, book);
    else if constexpr (F >= Q2_K && F <= Q6_K) unpack::k_block<F>(group, block, g);
    else if constexpr (F == IQ2_XXS || F == IQ2_XS || F == IQ2_S) unpack::iq2_block<F>(group, block, g, book);
    else if constexpr (F == IQ3_XXS || F == IQ3_S) unpack::iq3_block<F>(group, block, g, book);
    else if constexpr (F == IQ1_S || F == IQ1_M) unpack::iq1_block<F>(group, block, g, book);
    else unpack::iq4_xs_block(group, block, g, book);
    return group;
}

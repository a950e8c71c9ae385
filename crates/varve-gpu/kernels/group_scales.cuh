// Turns the integer sums of one group of 32 columns into floats, and adds them to a dot product.
//
// Each kind of factor that this needs is called a plane, and has one float for each group of a weight row or
// of a token. Tensor-core kernels keep the planes in shared memory.
#pragma once
#include "activations.cuh"
#include "formats.cuh"

// D, SCALES, DMIN and MINS are the fields of a weight `Group`, and DX and SUMS those of a token's
// `GroupScale`. SCALES, MINS and SUMS have a second plane for formats whose half groups have their own
// scales.
enum Factor { D, SCALES, DX = SCALES + 2, DMIN, MINS, SUMS = MINS + 2, FACTORS = SUMS + 2 };

constexpr DEVICE bool is_of_tokens(int plane) { return plane == DX || plane >= SUMS; }

// A lane needs the factors of four of a warp's 32 rows, and of four of 16 tokens. These orders put them next
// to each other.
DEVICE u32 place_of_row(u32 row) { return row / 32 * 32 + row % 8 * 4 + row % 32 / 8; }
DEVICE u32 place_of_token(u32 token) {
    return token / 16 * 16 + token % 8 / 2 * 4 + token % 16 / 8 * 2 + token % 2;
}

struct Four {
    float values[4];

    DEVICE static Four at(const float* first) {
        const float4 four = *reinterpret_cast<const float4*>(first);
        return {{four.x, four.y, four.z, four.w}};
    }
    DEVICE float operator[](int i) const { return values[i]; }
};

// With IS_EXACT it rounds as varve-quant's exact.rs does, which experts must. Otherwise SCALES is
// multiplied by D, MINS by DMIN, and SUMS by DX beforehand, which is faster.
template <Format F, bool IS_EXACT> struct GroupScales {
    static constexpr bool SPLIT = has_split_scales(F);
    static constexpr bool MINIMA = has_minima(F);
    // The parts of a group that have a sub-scale each.
    static constexpr int PARTS = SPLIT ? 2 : 1;
    static constexpr int SCALE_PLANES = !IS_EXACT || has_sub_scales(F) || SPLIT ? PARTS : 0;
    static constexpr int MINIMUM_PLANES = MINIMA ? PARTS : 0;
    static constexpr int WEIGHT_PLANES = (IS_EXACT ? 1 + MINIMA : 0) + SCALE_PLANES + MINIMUM_PLANES;
    static constexpr int TOKEN_PLANES = 1 + MINIMUM_PLANES;
    // BIAS is 1.5 * 2^23. An integer sum that starts from its bits can be read as the float BIAS + sum, which
    // saves a conversion. The exact sum of two scaled parts is too large for that.
    static constexpr float BIAS = 12582912.0f;
    static constexpr bool BIASED = !(IS_EXACT && SPLIT);
    static constexpr i32 START = BIASED ? 0x4B400000 : 0;

    static constexpr DEVICE bool has(int plane) {
        if (plane == D || plane == DMIN) return IS_EXACT && (plane == D || MINIMA);
        if (plane <= DX) return plane == DX || plane - SCALES < SCALE_PLANES;
        return (plane - MINS) % 2 < MINIMUM_PLANES;
    }

    // The index of a plane among those of the weights, or among those of the tokens.
    static constexpr DEVICE int index_of(int plane) {
        int index = 0;
#pragma unroll
        for (int other = 0; other < FACTORS; ++other)
            index += other < plane && has(other) && is_of_tokens(other) == is_of_tokens(plane);
        return index;
    }

    // Calls `put(plane, value)` for each factor of a group of weights.
    template <typename Put> DEVICE static void of_weights(const Group& weights, Put put) {
        if (IS_EXACT) put(D, weights.d);
        if (IS_EXACT && MINIMA) put(DMIN, weights.dmin);
#pragma unroll
        for (int part = 0; part < PARTS; ++part) {
            const float scale = sub_scale<F>(weights.scales[part]);
            const float min = float(weights.mins[part]);
            if (!IS_EXACT) put(SCALES + part, weights.d * scale);
            else if (has_sub_scales(F) || SPLIT)
                put(SCALES + part, BIASED ? scale : __int_as_float(weights.scales[part]));
            if (MINIMA) put(MINS + part, IS_EXACT ? min : weights.dmin * min);
        }
    }

    // The same for a group of activations.
    template <typename Put> DEVICE static void of_token(GroupScale scale, Put put) {
        put(DX, scale.dx);
#pragma unroll
        for (int part = 0; MINIMA && part < PARTS; ++part) {
            const float sum = float(SPLIT ? scale.sum(part) : scale.sum(0) + scale.sum(1));
            put(SUMS + part, IS_EXACT ? sum : sum * scale.dx);
        }
    }

    // Adds to `sum` one group's product of one row and one token. `factor(plane)` returns their factor.
    template <typename Get> DEVICE static float add_product(const i32 (&parts)[2], Get factor, float sum) {
        // BIAS times a scale is exact, so this rounds only once.
        const auto scaled = [&](int part) {
            const float scale = IS_EXACT && !has_sub_scales(F) ? 1.0f : factor(SCALES + part);
            return fmaf(__int_as_float(parts[part]), scale, -BIAS * scale);
        };
        if constexpr (IS_EXACT) {
            const auto bits = [&](int part) { return __float_as_int(factor(SCALES + part)); };
            const float codes = BIASED ? scaled(0) : join_halves<F>(parts[0], parts[1], bits(0), bits(1));
            sum = fmaf(codes, factor(D) * factor(DX), sum);
            if constexpr (MINIMA) {
                float minima = 0.0f;
#pragma unroll
                for (int part = 0; part < PARTS; ++part)
                    minima = fmaf(factor(MINS + part), factor(SUMS + part), minima);
                sum = fmaf(minima, factor(DMIN) * factor(DX), sum);
            }
        } else {
#pragma unroll
            for (int part = 0; part < PARTS; ++part) {
                sum = fmaf(scaled(part), factor(DX), sum);
                if constexpr (MINIMA) sum = fmaf(factor(MINS + part), factor(SUMS + part), sum);
            }
        }
        return sum;
    }

    // Adds one group's products of 32 rows, which are two operands of 16, with one half of 16 tokens.
    template <typename Operand> DEVICE static void add_tile(float (&sums)[2][4], const Operand (&rows)[2],
                                                            const Operand& tokens, int half,
                                                            const Four (&factors)[FACTORS]) {
#pragma unroll
        for (int tile = 0; tile < 2; ++tile) {
            i32 parts[PARTS][4];
            rows[tile].multiply_bytes(parts, tokens, half, START);
#pragma unroll
            for (int j = 0; j < 4; ++j) {
                const auto factor = [&](int plane) {
                    return factors[plane][is_of_tokens(plane) ? 2 * half + j % 2 : 2 * tile + j / 2];
                };
                sums[tile][j] = add_product({parts[0][j], parts[PARTS - 1][j]}, factor, sums[tile][j]);
            }
        }
    }
};

// Writes a group's 32 codes to shared memory, where `Operand` loads them.
DEVICE void store_codes(u8* to, const Group& weights) {
    const u32* codes = weights.codes;
    reinterpret_cast<uint4*>(to)[0] = make_uint4(codes[0], codes[1], codes[2], codes[3]);
    reinterpret_cast<uint4*>(to)[1] = make_uint4(codes[4], codes[5], codes[6], codes[7]);
}

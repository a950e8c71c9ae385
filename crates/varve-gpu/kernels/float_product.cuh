// The core of decode's products with float activations: 8 or 16 weight rows times a few tokens.
//
// A warp multiplies 32 columns at a time, which is a chunk. Lane 4g + t holds octet t of rows g and g + 8.
//
// BF16 weights go to the tensor cores as they are, where those take BF16. An activation is then split in two
// BF16 terms, which together keep 16 bits of it. All else is multiplied with `fma`. Either way, a token's
// result depends neither on the other tokens nor on the number of rows.
#pragma once
#include "octets.cuh"

// The tokens that are multiplied at once.
SHARED_WITH_HOST constexpr int PASS_TOKENS = 4;

// The sums of TILES times eight rows and of MAX_TOKENS tokens, at most PASS_TOKENS.
//
// A token has two lines in shared memory, of 16 bytes for each of its OCTETS octets. They hold the octet's
// two terms, or else its first and its last four values.
template <Format F, int TILES, int MAX_TOKENS, int OCTETS> struct FloatProduct {
    static constexpr bool USES_MMA = HAS_BF16_MMA && F == BF16;
    // Lanes that read two lines at once then use different banks.
    static constexpr int LINE_BYTES = (ceil_div(OCTETS, 4) | 1) * 64;
    static constexpr int TOKEN_BYTES = 2 * LINE_BYTES;
    float sums[USES_MMA ? 4 : TILES * MAX_TOKENS] = {};

    // The two floats, cut to BF16.
    DEVICE static u32 high_terms(float a, float b) {
        return prmt(__float_as_uint(a), __float_as_uint(b), 0x7632);
    }
    DEVICE static float low_term(float a) { return a - __uint_as_float(__float_as_uint(a) & 0xFFFF0000u); }

    // Writes the values of the columns from `4 * quad` on to a token's lines.
    DEVICE static void stage(u8* lines, u32 quad, float4 x) {
        if constexpr (USES_MMA) {
            reinterpret_cast<uint2*>(lines)[quad] = make_uint2(high_terms(x.x, x.y), high_terms(x.z, x.w));
            reinterpret_cast<uint2*>(lines + LINE_BYTES)[quad] = make_uint2(
                high_terms(low_term(x.x), low_term(x.y)), high_terms(low_term(x.z), low_term(x.w)));
        } else {
            reinterpret_cast<float4*>(lines + quad % 2 * LINE_BYTES)[quad / 2] = x;
        }
    }

    // Adds the products of one chunk. `lines` are those of the first token.
    DEVICE void add(Octet<F> (&weights)[TILES], const u8* lines, u32 chunk) {
        const u8* own = lines + 64 * chunk + 16 * (lane_id() % 4);
        if constexpr (USES_MMA) {
#if HAS_BF16_MMA
            const uint4 x =
                *reinterpret_cast<const uint4*>(own + lane_id() / 4 % (2 * MAX_TOKENS) * LINE_BYTES);
            const u32* upper = weights[0].words;
            const u32* lower = weights[TILES - 1].words;
            mma_bf16(sums, {upper[0], lower[0], upper[1], lower[1]}, {x.x, x.y});
            mma_bf16(sums, {upper[2], lower[2], upper[3], lower[3]}, {x.z, x.w});
#endif
        } else {
#pragma unroll
            for (Octet<F>& octet : weights) octet.keep_packed();
#pragma unroll
            for (int t = 0; t < MAX_TOKENS; ++t) {
                const EightFloats x =
                    EightFloats::at(reinterpret_cast<const float*>(own + t * TOKEN_BYTES), LINE_BYTES / 4);
#pragma unroll
                for (int tile = 0; tile < TILES; ++tile)
                    sums[tile * MAX_TOKENS + t] = add_products(weights[tile], x, sums[tile * MAX_TOKENS + t]);
            }
#pragma unroll
            for (float& sum : sums) prevent_sinking(sum);
        }
    }

    // Returns, in lane 4g + t, the sum of the tile's row g and token t.
    DEVICE float total(int tile) const {
        if constexpr (USES_MMA) {
            return sums[2 * tile] + sums[2 * tile + 1];
        } else {
            float own = 0.0f;
#pragma unroll
            for (int t = 0; t < MAX_TOKENS; ++t) {
                const float sum = lanes_sum<4>(sums[tile * MAX_TOKENS + t]);
                if (lane_id() % 4 == t) own = sum;
            }
            return own;
        }
    }
};

// A thread block's product of TILES times eight rows of ROW_VALUES weights with up to MAX_TOKENS tokens. Its
// WARPS warps divide the columns among them, and load their first weights before the input is ready.
//
// Each warp takes WARP_BYTES of the dynamic shared memory.
template <Format F, int TILES, int MAX_TOKENS, int ROW_VALUES, int WARPS> struct FloatRows {
    // A warp's chunks in one step. Their weights wait in registers.
    static constexpr int CHUNKS = F == F32 ? 4 : 8;
    static constexpr int STEP_COLUMNS = 32 * CHUNKS * WARPS;
    static constexpr int PASS = MAX_TOKENS < PASS_TOKENS ? MAX_TOKENS : PASS_TOKENS;
    static constexpr int PASSES = MAX_TOKENS / PASS;
    static constexpr int ROWS = 8 * TILES;
    // A lane loads four values of a token for each 128 columns.
    static constexpr int QUADS = CHUNKS / 4;
    using Product = FloatProduct<F, TILES, PASS, 4 * CHUNKS>;
    static constexpr int WARP_BYTES = PASS * Product::TOKEN_BYTES;
    static_assert(4 * MAX_TOKENS * ROWS <= WARP_BYTES);

    DEVICE static bool has(u32 column) { return ROW_VALUES % STEP_COLUMNS == 0 || column < ROW_VALUES; }

    // Loads a lane's values of one step. Those past the end are zero.
    DEVICE static void load_quads(float4 (&quads)[QUADS], const float* values, u32 first_column) {
#pragma unroll
        for (u32 i = 0, column = first_column + 4 * lane_id(); i < QUADS; ++i, column += 128)
            quads[i] =
                has(column) ? *reinterpret_cast<const float4*>(values + column) : make_float4(0, 0, 0, 0);
    }

    // Weight row i starts at `row_at(i)`, and its columns from `skipped` on are multiplied, which may be
    // inside a quantized block. Token i starts at `token_at(i)`. With IS_SCALED, each column of the tokens is
    // first multiplied by its entry in `scales`. `put(token, row, sum)` receives the results.
    template <bool IS_SCALED, typename RowAt, typename TokenAt, typename Put>
    DEVICE static void multiply(RowAt row_at, u32 skipped, TokenAt token_at, u32 tokens, const float* scales,
                                u64* stamp, Put put) {
        const u32 warp = uniform_warp_id();
        u8* lines = dynamic_shared() + warp * WARP_BYTES;
        Octet<F> weights[CHUNKS][TILES];
        float4 factors[QUADS];
        const auto fetch_weights = [&](u32 first_column) {
#pragma unroll
            for (int i = 0; i < CHUNKS * TILES; ++i) {
                const u32 column = first_column + i / TILES * 32 + lane_id() % 4 * 8;
                weights[i / TILES][i % TILES].load(row_at(i % TILES * 8 + lane_id() / 4),
                                                   skipped / 8 + (has(column) ? column / 8 : 0));
            }
            if constexpr (IS_SCALED) load_quads(factors, scales, first_column);
        };
        u32 first_column = 32 * CHUNKS * warp;
        fetch_weights(first_column);
        // The weights of the later steps wait in L2.
        for (u32 at = row_bytes(F, STEP_COLUMNS) + threadIdx.x / ROWS * 128; at < row_bytes(F, ROW_VALUES);
             at += 32 * WARPS / ROWS * 128)
            prefetch_l2(row_at(threadIdx.x % ROWS) + row_bytes(F, skipped) + at);
        await_predecessor(stamp);

        Product products[PASSES];
#pragma unroll 1
        while (has(first_column)) {
            float4 x[PASS][QUADS];
            const auto fetch_tokens = [&](u32 first) {
#pragma unroll
                for (int t = 0; t < PASS; ++t)
                    load_quads(x[t], token_at(min(first + t, tokens - 1)), first_column);
            };
            fetch_tokens(0);
#pragma unroll
            for (int pass = 0; pass < PASSES; ++pass) {
                if (pass > 0 && pass * PASS >= tokens) break;
                __syncwarp();
#pragma unroll
                for (int i = 0; i < PASS * QUADS; ++i) {
                    float4 quad = x[i / QUADS][i % QUADS];
                    if constexpr (IS_SCALED) {
                        const float4 by = factors[i % QUADS];
                        quad = make_float4(quad.x * by.x, quad.y * by.y, quad.z * by.z, quad.w * by.w);
                    }
                    Product::stage(lines + i / QUADS * Product::TOKEN_BYTES, i % QUADS * 32 + lane_id(),
                                   quad);
                }
                __syncwarp();
                if (pass + 1 < PASSES) fetch_tokens((pass + 1) * PASS);
#pragma unroll
                for (int chunk = 0; chunk < CHUNKS; ++chunk) products[pass].add(weights[chunk], lines, chunk);
            }
            first_column += STEP_COLUMNS;
            if (ROW_VALUES <= STEP_COLUMNS || first_column >= ROW_VALUES) break;
            fetch_weights(first_column);
        }

        // Each warp leaves its sums where its lines were, as [token][row].
        __syncwarp();
#pragma unroll
        for (int i = 0; i < PASSES * TILES; ++i) {
            const float sum = products[i / TILES].total(i % TILES);
            const u32 token = i / TILES * PASS + lane_id() % 4;
            if (lane_id() % 4 < PASS)
                reinterpret_cast<float*>(lines)[token * ROWS + i % TILES * 8 + lane_id() / 4] = sum;
        }
        __syncthreads();
        for (u32 item = threadIdx.x; item < tokens * ROWS; item += 32 * WARPS) {
            float sum = 0.0f;
#pragma unroll
            for (int i = 0; i < WARPS; ++i)
                sum += reinterpret_cast<const float*>(dynamic_shared() + i * WARP_BYTES)[item];
            put(item / ROWS, item % ROWS, sum);
        }
    }
};

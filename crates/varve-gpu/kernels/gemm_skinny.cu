// The GEMM for the experts that few rows of a prefill chunk use. It gives the same bits as gemm_quantized.cu.
//
// Constants, besides those of gemm.cuh, whose tile must have 16 tokens:
//   FORMAT: the weights' format.
//   ROW_ALIGNMENT: every 256 columns of a weight row start at a multiple of this many bytes, at most 16.
#include "gemm.cuh"
#include "segment.cuh"

using Segments = WarpSegments<FORMAT, true, ROW_ALIGNMENT, 1>;
using Scales = Segments::Scales;

// An odd number of vectors, which avoids bank conflicts.
constexpr int QUANT_PITCH = 32 * SEGMENT_GROUPS + 16;

// One segment of each token.
struct __align__(16) TokenShared {
    u8 quants[TILE_TOKENS * QUANT_PITCH];
    float factors[Scales::TOKEN_PLANES][SEGMENT_GROUPS][TILE_TOKENS];
};

struct Shared {
    Segments::WarpShared warps[ROW_WARPS];
    TokenShared tokens[2];
    u32 book[larger(codebook_words(FORMAT), 4)];
};

// The copying of the activations. An item is one group of one token, and the threads take items in turn.
struct TokenLoader {
    static constexpr int OWN_ITEMS = TILE_TOKENS * SEGMENT_GROUPS / THREADS;
    static constexpr u32 ABSENT = ~0u;
    u32 rows[OWN_ITEMS];  // where each item's token starts in the activations, in groups
    GroupScale scales[OWN_ITEMS] = {};

    DEVICE static u32 token(int i) { return (i * THREADS + threadIdx.x) / SEGMENT_GROUPS; }
    DEVICE static u32 group() { return threadIdx.x % SEGMENT_GROUPS; }

    DEVICE TokenLoader(const GemmArgs& args, const GemmBlock& block) {
#pragma unroll
        for (int i = 0; i < OWN_ITEMS; ++i)
            rows[i] = token(i) < block.tokens ? block.input(args, token(i)) * (args.x.stride / 32) : ABSENT;
    }

    // Starts to copy the segment that begins at group `first`. The scales wait in registers.
    DEVICE void fetch(TokenShared& to, const Activations& x, u32 first, u32 end) {
#pragma unroll
        for (int i = 0; i < OWN_ITEMS; ++i) {
            if (rows[i] == ABSENT) continue;
            if (first + group() < end) scales[i] = x.scales[rows[i] + first + group()];
            // The eight threads of a token copy 128 consecutive bytes of it at a time.
#pragma unroll
            for (u32 half = 0, at = 16 * group(); half < 2; ++half, at += 128) {
                if (first + at / 32 < end)
                    copy_async16_cached(to.quants + token(i) * QUANT_PITCH + at,
                                        x.quants + 32 * u64(rows[i] + first) + at);
            }
        }
    }

    DEVICE void store_scales(TokenShared& to) const {
#pragma unroll
        for (int i = 0; i < OWN_ITEMS; ++i) {
            Scales::of_token(scales[i], [&](int plane, float value) {
                to.factors[Scales::index_of(plane)][group()][place_of_token(token(i))] = value;
            });
        }
    }
};

// Adds the products of one group with HALVES times eight tokens.
template <int HALVES> DEVICE void add_group(Sums& sums, const TokenShared& x, u32 group,
                                            const Operand (&rows)[2], Four (&factors)[FACTORS]) {
    Operand tokens;
    tokens.load(x.quants + 32 * group + Operand::offset_in_tokens(QUANT_PITCH), QUANT_PITCH);
#pragma unroll
    for (int plane = 0; plane < FACTORS; ++plane) {
        if (Scales::has(plane) && is_of_tokens(plane))
            factors[plane] = Four::at(x.factors[Scales::index_of(plane)][group] + lane_id() % 4 * 4);
    }
#pragma unroll
    for (int half = 0; half < HALVES; ++half) Scales::add_tile(sums[0][half], rows, tokens, half, factors);
}

template <int HALVES> DEVICE void multiply(Sums& sums, const GemmArgs& args, const GemmBlock& block) {
    Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
    Segments::WarpShared& own = shared.warps[block.warp];
    const u32 end = args.columns / 32;
    const Segments::WeightLoader weights(block.weights, [&](u32 row) {
        return block.weight_row(args, block.warp_row() + row) * row_bytes(FORMAT, args.columns);
    });
    stage_codebook<FORMAT, THREADS>(shared.book);
    weights.fetch(own, 0, end);
    TokenLoader tokens(args, block);
    tokens.fetch(shared.tokens[0], args.x, 0, end);
#pragma unroll 1
    for (u32 first = 0, buffer = 0; first < end; first += SEGMENT_GROUPS, buffer ^= 1) {
        tokens.store_scales(shared.tokens[buffer]);
        copy_async_commit();
        copy_async_wait<0>();
        __syncthreads();
        tokens.fetch(shared.tokens[buffer ^ 1], args.x, first + SEGMENT_GROUPS, end);
        Segments::for_each_group(weights, own, shared.book, first, end,
                                 [&](u32 group, const Operand(&rows)[2], Four(&factors)[FACTORS]) {
                                     add_group<HALVES>(sums, shared.tokens[buffer], group, rows, factors);
                                 });
    }
}

// A lane holds a segment in registers, so the wider formats need more of those.
constexpr int RESIDENT_BLOCKS = BLOCKS_PER_SM - (HAS_MMA && Segments::SEGMENT_WORDS > 36);

// `GemmBlock` describes the grid. Dynamic shared memory holds a `Shared`.
KERNEL(gemm_skinny, THREADS, RESIDENT_BLOCKS, GemmArgs) {
    await_predecessor(args.stamp);
    const GemmBlock block(args);
    Sums sums = {};
    if (block.tokens > 8) multiply<2>(sums, args, block);
    else multiply<1>(sums, args, block);
    block.store(args, sums);
}

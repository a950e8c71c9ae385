// The core of the skinny GEMM: quantized weights times up to 16 tokens, on tensor cores.
//
// With so few tokens, dequantizing the weights costs more than multiplying them, so the work is arranged for
// that. A warp takes 32 weight rows, one segment of 256 columns at a time. Each lane reads the segment of one
// row into registers, where every offset is a constant, while the next segment is copied to shared memory.
// Each dequantized group then passes through shared memory, which brings it into the tensor cores' layout.
#pragma once
#include "group_scales.cuh"
#include "operand.cuh"

// A block has WARPS_BY_ROW * WARPS_BY_SEGMENT warps that multiply, and at most one of the two numbers is
// above 1. Row warps take different rows. Segment warps take consecutive segments of the same rows. Any
// further warps only help to copy the activations.
//
// Every segment of a row starts at a multiple of ALIGN bytes.
template <Format F, bool IS_EXACT, int ALIGN, int WARPS_BY_ROW, int WARPS_BY_SEGMENT, int BLOCK_THREADS>
struct SkinnyProduct {
    using Scales = GroupScales<F, IS_EXACT>;
    // [half of the tokens][tile of 16 rows], each laid out like the sums of `mma_f16`.
    using Sums = float[2][2][4];

    static constexpr int MAX_TOKENS = 16;
    static constexpr int SEGMENT_GROUPS = 8;
    static constexpr int SEGMENT_BYTES = row_bytes(F, 32 * SEGMENT_GROUPS);
    static constexpr int SEGMENT_WORDS = ceil_div(SEGMENT_BYTES, 4);
    // The aligned pieces of 16 bytes that a segment can touch.
    static constexpr int SEGMENT_VECTORS = ceil_div(SEGMENT_BYTES + 16 - ALIGN, 16);
    // Each pitch is an odd number of vectors, which avoids bank conflicts.
    static constexpr int PACKED_PITCH = 16 * (SEGMENT_VECTORS | 1);
    static constexpr int CODE_PITCH = 2 * 32 + 16;
    static constexpr int QUANT_PITCH = 32 * SEGMENT_GROUPS + 16;
    // Row warps share their activations, which leaves room to copy the next ones ahead.
    static constexpr int TOKEN_BUFFERS = WARPS_BY_ROW > 1 ? 2 : 1;
    static constexpr int WARPS = WARPS_BY_ROW * WARPS_BY_SEGMENT;
    static constexpr int STEP_GROUPS = WARPS_BY_SEGMENT * SEGMENT_GROUPS;

    struct __align__(16) WarpShared {
        // One segment of each row, as it is stored.
        u8 packed[32 * PACKED_PITCH + 64];
        // Two groups of each row take turns in these, so that one barrier for each group is enough.
        u8 codes[32 * CODE_PITCH];
        float factors[2][Scales::MINIMA ? 6 : 3][32];
    };

    // One segment of each token.
    struct __align__(16) TokenShared {
        u8 quants[MAX_TOKENS * QUANT_PITCH];
        float factors[Scales::MINIMA ? 3 : 1][SEGMENT_GROUPS][MAX_TOKENS];
    };

    struct Shared {
        WarpShared warps[WARPS];
        TokenShared tokens[TOKEN_BUFFERS][WARPS_BY_SEGMENT];
        u32 book[larger(codebook_words(F), 4)];
    };

    // The index of a plane among those of its own kind.
    static constexpr DEVICE int plane_index(int plane) {
        if (is_of_tokens(plane)) return plane == DX ? 0 : plane - SUMS + 1;
        return plane < DX ? plane : plane - 1;
    }

    DEVICE static Shared& shared() { return *reinterpret_cast<Shared*>(dynamic_shared()); }

    // Each eight rows are shifted by one more vector, or else they would use the same banks as the first
    // eight.
    DEVICE static u32 packed_offset(u32 row) { return row * PACKED_PITCH + row / 8 * 16; }

    // The copying of a warp's weight rows. Eight lanes share a row, so a lane helps with eight rows.
    struct WeightLoader {
        const u8* matrix;
        u32 helped_rows[8];  // their offsets in the matrix
        u32 own_row;

        template <typename RowOffset> DEVICE WeightLoader(const u8* matrix, RowOffset row_offset)
            : matrix(matrix) {
#pragma unroll
            for (u32 i = 0; i < 8; ++i) helped_rows[i] = row_offset(4 * i + lane_id() / 8);
            own_row = row_offset(lane_id());
        }

        // Starts to copy `groups` groups of each row, from group `first` on.
        DEVICE void fetch(WarpShared& own, u32 first, u32 groups) const {
            const u32 start = first / SEGMENT_GROUPS * SEGMENT_BYTES;
            const u32 bytes = (has_sub_scales(F) ? SEGMENT_BYTES : row_bytes(F, 32 * groups)) + 16 - ALIGN;
            // A warp that has to wait for its copies at least finds the next step's in L2.
            for (u32 at = 0; !HAS_ASYNC_COPY && at < SEGMENT_BYTES; at += 128)
                prefetch_l2(matrix + (own_row + start + (WARPS_BY_SEGMENT + 1) * SEGMENT_BYTES - 1 - at));
            const u32 own_byte = 16 * (lane_id() % 8);
            u8* to = own.packed + packed_offset(lane_id() / 8) + own_byte;
#pragma unroll
            for (u32 at = 0; at < 16 * SEGMENT_VECTORS; at += 128) {
                if (at + own_byte >= bytes) continue;
#pragma unroll
                for (u32 i = 0; i < 8; ++i)
                    copy_async16(to + packed_offset(4 * i) + at,
                                 matrix + (((helped_rows[i] + start) & ~15u) + own_byte) + at);
            }
        }

        // Reads the lane's own row of that copy.
        DEVICE void read(const WarpShared& own, u32 first, u32* words) const {
            const u32 skew = ALIGN == 16 ? 0 : (own_row + first / SEGMENT_GROUPS * SEGMENT_BYTES) % 16;
            const auto packed = WordCursor<ALIGN>::at(own.packed + packed_offset(lane_id()) + skew);
#pragma unroll
            for (int i = 0; i < SEGMENT_WORDS; ++i) words[i] = packed.word(i);
        }
    };

    // The copying of the activations. An item is one group of one token, and the threads take items in turn.
    struct TokenLoader {
        static constexpr int ITEMS = MAX_TOKENS * STEP_GROUPS;
        static constexpr int OWN_ITEMS = ceil_div(ITEMS, BLOCK_THREADS);
        static constexpr u32 ABSENT = ~0u;
        u32 rows[OWN_ITEMS];  // where each item's token starts in the activations, in groups
        uint2 scales[OWN_ITEMS] = {};

        DEVICE static u32 token(int i) { return (i * BLOCK_THREADS + threadIdx.x) / STEP_GROUPS; }
        DEVICE static u32 group(int i) { return (i * BLOCK_THREADS + threadIdx.x) % STEP_GROUPS; }

        // The columns start at group `first_group` of each row of `x`.
        template <typename InputOf>
        DEVICE TokenLoader(const Activations& x, InputOf input_of, u32 tokens, u32 first_group) {
#pragma unroll
            for (int i = 0; i < OWN_ITEMS; ++i)
                rows[i] = token(i) < tokens ? input_of(token(i)) * (x.stride / 32) + first_group : ABSENT;
        }

        // Starts to copy the step that begins at group `first`. The scales wait in registers.
        DEVICE void fetch(TokenShared* to, const Activations& x, u32 first, u32 end) {
#pragma unroll
            for (int i = 0; i < OWN_ITEMS; ++i) {
                if (rows[i] == ABSENT) continue;
                if (first + group(i) < end)
                    scales[i] = reinterpret_cast<const uint2*>(x.scales)[rows[i] + first + group(i)];
                // The eight threads of a segment copy 128 consecutive bytes of it at a time.
                const u32 segment = group(i) / SEGMENT_GROUPS;
                const u32 own_byte = 16 * (group(i) % SEGMENT_GROUPS);
                const u32 segment_start = first + segment * SEGMENT_GROUPS;
                const i8* from = x.quants + 32 * u64(rows[i] + segment_start) + own_byte;
#pragma unroll
                for (u32 at = 0; at < 256; at += 128) {
                    if (segment_start + (at + own_byte) / 32 < end)
                        copy_async16_cached(to[segment].quants + token(i) * QUANT_PITCH + own_byte + at,
                                            from + at);
                }
            }
        }

        DEVICE void store_scales(TokenShared* to) const {
#pragma unroll
            for (int i = 0; i < OWN_ITEMS; ++i) {
                if (ITEMS % BLOCK_THREADS != 0 && token(i) >= MAX_TOKENS) break;
                Scales::of_token(scales[i], [&](int plane, float value) {
                    to[group(i) / SEGMENT_GROUPS]
                        .factors[plane_index(plane)][group(i) % SEGMENT_GROUPS][place_of_token(token(i))] =
                        value;
                });
            }
        }
    };

    // Adds the products of the first `groups` groups of one segment. `words` holds the lane's row.
    // HALVES times eight tokens are multiplied.
    template <int HALVES> DEVICE static void multiply_segment(Sums& sums, WarpShared& own, const u32* words,
                                                              const TokenShared& x, u32 groups) {
        const WordCursor<4> row = {reinterpret_cast<const u8*>(words), 0, 0};
        const u32 token_offset = Operand::offset_in_tokens(QUANT_PITCH);
        Four factors[Scales::PLANES];
        // Each group is dequantized a turn ahead, while the one before waits for shared memory.
        Group weights = unpack_group<F>(row, 0, shared().book);
#pragma unroll
        for (u32 group = 0; group < SEGMENT_GROUPS; ++group) {
            if (!has_sub_scales(F) && group >= groups) break;
            // In blocks of 256 values, all groups have the same D and DMIN.
            const auto has_changed = [&](int plane) {
                return group == 0 || !has_sub_scales(F) || (plane != D && plane != DMIN);
            };
            u8* codes = own.codes + 32 * (group % 2);
            store_codes(codes + lane_id() * CODE_PITCH, weights);
            Scales::of_weights(weights, [&](int plane, float value) {
                if (has_changed(plane))
                    own.factors[group % 2][plane_index(plane)][place_of_row(lane_id())] = value;
            });
            __syncwarp();
            if (group + 1 < SEGMENT_GROUPS) weights = unpack_group<F>(row, group + 1, shared().book);

            Operand rows[2];
            Operand tokens;
#pragma unroll
            for (int tile = 0; tile < 2; ++tile)
                rows[tile].load(codes + 16 * tile * CODE_PITCH + Operand::offset_in_rows(CODE_PITCH),
                                CODE_PITCH);
            tokens.load(x.quants + 32 * group + token_offset, QUANT_PITCH);
#pragma unroll
            for (int plane = 0; plane < Scales::PLANES; ++plane) {
                if (is_of_tokens(plane))
                    factors[plane] = Four::at(x.factors[plane_index(plane)][group] + lane_id() % 4 * 4);
                else if (has_changed(plane))
                    factors[plane] = Four::at(own.factors[group % 2][plane_index(plane)] + lane_id() / 4 * 4);
            }
#pragma unroll
            for (int half = 0; half < HALVES; ++half)
                Scales::add_tile(sums[half], rows, tokens, half, factors);
        }
    }

    // Adds the products over `groups` groups to `sums`. All threads of the block call it.
    //
    // The calling warp's weight row i starts `row_offset(i)` bytes after `matrix`, which is aligned to 16
    // bytes. Token i starts at group `first_group` of row `input_of(i)` of `x`. `await_input()` is called
    // once the first weights are on their way. `end_step(segments)` is called after the warps have multiplied
    // that many segments side by side. With a single row warp it must contain a block-wide barrier.
    template <typename RowOffset, typename InputOf, typename Await, typename EndStep>
    DEVICE static void run(Sums& sums, const u8* matrix, RowOffset row_offset, const Activations& x,
                           InputOf input_of, u32 tokens, u32 first_group, u32 groups, Await await_input,
                           EndStep end_step) {
        const u32 warp = uniform_warp_id();
        const bool is_multiplying = BLOCK_THREADS / 32 == WARPS || warp < WARPS;
        const u32 segment = WARPS_BY_ROW > 1 ? 0 : warp;
        WarpShared& own = shared().warps[is_multiplying ? warp : 0];
        // The warp's share of the step that starts at group `step`.
        const auto own_start = [&](u32 step) { return step + segment * SEGMENT_GROUPS; };
        const auto own_groups = [&](u32 step) {
            return is_multiplying && own_start(step) < groups
                       ? min(groups - own_start(step), u32(SEGMENT_GROUPS))
                       : 0;
        };

        stage_codebook<F, BLOCK_THREADS>(shared().book);
        const WeightLoader weights(matrix, row_offset);
        if (own_groups(0) > 0) weights.fetch(own, own_start(0), own_groups(0));
        await_input();
        TokenLoader activations(x, input_of, tokens, first_group);
        if (TOKEN_BUFFERS == 2) activations.fetch(shared().tokens[0], x, 0, groups);
#pragma unroll 1
        for (u32 step = 0; step < groups; step += STEP_GROUPS) {
            const u32 next_step = step + STEP_GROUPS;
            TokenShared* own_tokens = shared().tokens[step / STEP_GROUPS % TOKEN_BUFFERS];
            if (TOKEN_BUFFERS == 1) activations.fetch(own_tokens, x, step, groups);
            activations.store_scales(own_tokens);
            copy_async_commit();
            copy_async_wait<0>();
            __syncthreads();

            if (TOKEN_BUFFERS == 2)
                activations.fetch(shared().tokens[next_step / STEP_GROUPS % TOKEN_BUFFERS], x, next_step,
                                  groups);
            if (own_groups(step) > 0) {
                // The last word is only there for reads that reach past a field.
                u32 words[SEGMENT_WORDS + 1] = {};
                weights.read(own, own_start(step), words);
                __syncwarp();
                if (own_groups(next_step) > 0)
                    weights.fetch(own, own_start(next_step), own_groups(next_step));
                if (tokens > 8) multiply_segment<2>(sums, own, words, own_tokens[segment], own_groups(step));
                else multiply_segment<1>(sums, own, words, own_tokens[segment], own_groups(step));
            }
            end_step(min(u32(ceil_div(groups - step, SEGMENT_GROUPS)), u32(WARPS_BY_SEGMENT)));
        }
    }
};

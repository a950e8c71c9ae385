// Brings quantized weights to the tensor cores, for products with few tokens.
//
// With so few tokens, dequantizing the weights costs more than multiplying them, so the work is arranged for
// that. A warp takes 32 weight rows, one segment of 256 columns at a time. Each lane reads the segment of one
// row into registers, where every offset is a constant, while the next segment is copied to shared memory.
// Each dequantized group then passes through shared memory, which brings it into the tensor cores' layout.
#pragma once
#include "group_scales.cuh"
#include "operand.cuh"

constexpr int SEGMENT_GROUPS = 8;

// Every segment of a row starts at a multiple of ALIGN bytes. After each segment, the warp goes on with the
// one that is SEGMENTS_AHEAD further.
template <Format F, bool IS_EXACT, int ALIGN, int SEGMENTS_AHEAD> struct WarpSegments {
    using Scales = GroupScales<F, IS_EXACT>;

    static constexpr int SEGMENT_BYTES = row_bytes(F, 32 * SEGMENT_GROUPS);
    static constexpr int SEGMENT_WORDS = ceil_div(SEGMENT_BYTES, 4);
    // The aligned pieces of 16 bytes that a segment can touch.
    static constexpr int SEGMENT_VECTORS = ceil_div(SEGMENT_BYTES + 16 - ALIGN, 16);
    // Each pitch is an odd number of vectors, which avoids bank conflicts.
    static constexpr int PACKED_PITCH = 16 * (SEGMENT_VECTORS | 1);
    static constexpr int CODE_PITCH = 2 * 32 + 16;

    struct __align__(16) WarpShared {
        // One segment of each row, as it is stored.
        u8 packed[32 * PACKED_PITCH + 64];
        // Two groups of each row take turns in these, so that one barrier for each group is enough.
        u8 codes[32 * CODE_PITCH];
        float factors[2][Scales::WEIGHT_PLANES][32];
    };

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

        // Starts to copy the segment that begins at group `first`, if rows of `end` groups have it.
        DEVICE void fetch(WarpShared& own, u32 first, u32 end) const {
            if (first >= end) return;
            const u32 groups = min(end - first, u32(SEGMENT_GROUPS));
            const u32 start = first / SEGMENT_GROUPS * SEGMENT_BYTES;
            const u32 bytes = (has_sub_scales(F) ? SEGMENT_BYTES : row_bytes(F, 32 * groups)) + 16 - ALIGN;
            // A warp that has to wait for its copies at least finds the next step's in L2.
            for (u32 at = 0; !HAS_ASYNC_COPY && at < SEGMENT_BYTES; at += 128)
                prefetch_l2(matrix + (own_row + start + (SEGMENTS_AHEAD + 1) * SEGMENT_BYTES - 1 - at));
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

    // Takes the segment that starts at group `first`, whose copy must have arrived, and starts to copy the
    // warp's next one. A row has `end` groups.
    //
    // It calls `multiply(group, rows, factors)` for each group of the segment. `rows` are two operands of 16
    // rows, and `factors` has the planes of the weights, with room for those of the tokens.
    template <typename Multiply> DEVICE static void for_each_group(const WeightLoader& loader,
                                                                   WarpShared& own, const u32* book,
                                                                   u32 first, u32 end, Multiply multiply) {
        // The last word is only there for reads that reach past a field.
        u32 words[SEGMENT_WORDS + 1] = {};
        loader.read(own, first, words);
        __syncwarp();
        loader.fetch(own, first + SEGMENTS_AHEAD * SEGMENT_GROUPS, end);

        const WordCursor<4> row = {reinterpret_cast<const u8*>(words), 0, 0};
        Four factors[FACTORS];
        // Each group is dequantized a turn ahead, while the one before waits for shared memory.
        Group weights = unpack_group<F>(row, 0, book);
#pragma unroll
        for (u32 group = 0; group < SEGMENT_GROUPS; ++group) {
            if (!has_sub_scales(F) && first + group >= end) break;
            // In blocks of 256 values, all groups have the same D and DMIN.
            const auto has_changed = [&](int plane) {
                return group == 0 || !has_sub_scales(F) || (plane != D && plane != DMIN);
            };
            u8* codes = own.codes + 32 * (group % 2);
            store_codes(codes + lane_id() * CODE_PITCH, weights);
            Scales::of_weights(weights, [&](int plane, float value) {
                if (has_changed(plane))
                    own.factors[group % 2][Scales::index_of(plane)][place_of_row(lane_id())] = value;
            });
            __syncwarp();
            if (group + 1 < SEGMENT_GROUPS) weights = unpack_group<F>(row, group + 1, book);

            Operand rows[2];
#pragma unroll
            for (int tile = 0; tile < 2; ++tile)
                rows[tile].load(codes + 16 * tile * CODE_PITCH + Operand::offset_in_rows(CODE_PITCH),
                                CODE_PITCH);
#pragma unroll
            for (int plane = 0; plane < FACTORS; ++plane) {
                if (Scales::has(plane) && !is_of_tokens(plane) && has_changed(plane))
                    factors[plane] =
                        Four::at(own.factors[group % 2][Scales::index_of(plane)] + lane_id() / 4 * 4);
            }
            multiply(group, rows, factors);
        }
    }
};

// Quantised rows times a few activation rows.
//
// A block first copies its rows to shared memory: the whole matrix is then in flight at once, in full lines,
// however badly its blocks are aligned. A thread takes one segment of one row, and neighbouring lanes take
// neighbouring rows, so they read the same activations and every offset in a block is a constant.
#pragma once
#include "activations.cuh"
#include "formats.cuh"

constexpr DEVICE int alignment_of(int bytes) { return bytes % 16 == 0 ? 16 : bytes & -bytes; }

template <Format F, int ROW_VALUES, int ROWS, int SEGMENT_GROUPS> struct Tile {
    static constexpr int GROUPS = ROW_VALUES / 32, SEGMENTS = ceil_div(GROUPS, SEGMENT_GROUPS);
    static constexpr int ROW_BYTES = row_bytes(F, ROW_VALUES),
                         SEGMENT_BYTES = row_bytes(F, 32 * SEGMENT_GROUPS);
    // The rows are widened to whole lines at the front, and have slack for reads past their end.
    static constexpr int STAGE_BYTES = (ROWS * ROW_BYTES + 128 + 32 + 15) / 16 * 16;
    static constexpr int SHARED_BYTES = STAGE_BYTES + 4 * codebook_words(F);
    u64 start;           // of the staged bytes in the matrix
    u32 first_row, end;  // in the stage

    DEVICE static u32 row() { return threadIdx.x % ROWS; }
    DEVICE static u32 segment() { return threadIdx.x / ROWS; }
    DEVICE static u32* book() { return reinterpret_cast<u32*>(dynamic_shared() + STAGE_BYTES); }
    DEVICE static u8* spare_room() { return dynamic_shared() + SHARED_BYTES; }

    DEVICE Tile(u32 first, u32 rows) : start(u64(first) * ROW_BYTES / 128 * 128) {
        first_row = first * u32(ROW_BYTES) % 128, end = first_row + min(rows, u32(ROWS)) * ROW_BYTES;
    }

    // Only reads through L1 ask the link for whole lines; others get little more than half its rate.
    DEVICE void fetch(const u8* matrix, bool over_link) const {
        stage_codebook<F>(book());
        const u8* from = matrix + start;
        if (over_link) {
            for (u32 at = threadIdx.x * 16; at < end; at += blockDim.x * 16)
                copy_async16_cached(dynamic_shared() + at, from + at);
        } else {
#pragma unroll 2
            for (u32 at = threadIdx.x * 16; at < end; at += blockDim.x * 16)
                copy_async16(dynamic_shared() + at, from + at);
        }
        copy_async_commit();
    }

    DEVICE static void await_fetch() {
        copy_async_wait<0>();
        __syncthreads();
    }

    DEVICE void write_to(u8* matrix) const {
#pragma unroll 2
        for (u32 at = threadIdx.x * 16; at < end; at += blockDim.x * 16) {
            *reinterpret_cast<uint4*>(matrix + start + at) =
                *reinterpret_cast<const uint4*>(dynamic_shared() + at);
        }
    }

    // Calls `use(i, index, group)` for group i of the thread's segment, which is group `index` of its row.
    template <typename Use> DEVICE void for_each_group(Use use) const {
        if (segment() >= SEGMENTS) return;
        using Cursor = WordCursor<alignment_of(ROW_BYTES | SEGMENT_BYTES)>;
        const Cursor bytes =
            Cursor::at(dynamic_shared() + first_row + row() * ROW_BYTES + segment() * SEGMENT_BYTES);
#pragma unroll
        for (int i = 0; i < SEGMENT_GROUPS; ++i) {
            if (has_group(i)) use(i, segment() * SEGMENT_GROUPS + i, unpack_group<F>(bytes, i, book()));
        }
    }

    DEVICE static bool has_group(int i) {
        return i <= (GROUPS - 1) % SEGMENT_GROUPS || segment() + 1 < SEGMENTS;
    }
};

// A block's copy of one row of quants: one trip to L2, where each group of a product would make its own.
template <int VALUES, int BLOCK_THREADS>
DEVICE Activations stage_quants(u8* room, const Activations& x, u32 row) {
    constexpr int WORDS = VALUES / 8, ALL_WORDS = WORDS + VALUES / 32,
                  STEPS = ceil_div(ALL_WORDS, BLOCK_THREADS);
    const uint2* quants = reinterpret_cast<const uint2*>(x.quants + row * x.stride);
    const uint2* scales = reinterpret_cast<const uint2*>(x.scales + row * (x.stride / 32));
    uint2 words[STEPS];
#pragma unroll
    for (int step = 0, at = threadIdx.x; step < STEPS; ++step, at += BLOCK_THREADS) {
        words[step] = *(at < WORDS ? quants + at : scales + (min(at, ALL_WORDS - 1) - WORDS));
    }
#pragma unroll
    for (int step = 0, at = threadIdx.x; step < STEPS; ++step, at += BLOCK_THREADS) {
        if (at < ALL_WORDS) reinterpret_cast<uint2*>(room)[at] = words[step];
    }
    return {nullptr, nullptr, reinterpret_cast<i8*>(room), reinterpret_cast<GroupScale*>(room + VALUES),
            VALUES};
}

// A group's share of a dot product: `codes * code_factor + minima * minima_factor`.
struct GroupProduct {
    float codes, code_factor, minima, minima_factor;
};

// With group `at` of the activations, counted through all their rows.
template <Format F> DEVICE GroupProduct multiply_group(const Group& group, const Activations& x, u64 at) {
    const uint4 first = reinterpret_cast<const uint4*>(x.quants)[2 * at];
    const uint4 second = reinterpret_cast<const uint4*>(x.quants)[2 * at + 1];
    const GroupScale scale = x.scales[at];
    const auto dot = [](const u32* codes, uint4 quants, i32 sum) {
        sum = __dp4a(i32(codes[1]), i32(quants.y), __dp4a(i32(codes[0]), i32(quants.x), sum));
        return __dp4a(i32(codes[3]), i32(quants.w), __dp4a(i32(codes[2]), i32(quants.z), sum));
    };
    const i32 low = dot(group.codes, first, 0);
    const i32 codes = has_split_scales(F)
                          ? low * group.scales[0] + dot(group.codes + 4, second, 0) * group.scales[1]
                          : dot(group.codes + 4, second, low) * group.scales[0];
    const i32 minima = group.mins[0] * scale.sums[0] + group.mins[1] * scale.sums[1];
    return {float(codes), group.d * scale.dx, float(minima), group.dmin * scale.dx};
}

template <Format F> DEVICE float add_product(const GroupProduct& product, float sum) {
    sum = fmaf(product.codes, product.code_factor, sum);
    return has_minima(F) ? fmaf(product.minima, product.minima_factor, sum) : sum;
}

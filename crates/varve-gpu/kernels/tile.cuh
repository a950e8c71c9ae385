// The core of the quantized matrix-vector products: some weight rows times a few rows of int8 activations.
//
// A thread block first copies its weight rows to shared memory. The whole matrix is then in flight at once,
// in full cache lines, however badly its quantized blocks are aligned.
//
// Each row is divided into segments of SEGMENT_GROUPS groups, and a thread takes one segment of one row.
// Neighbouring lanes take neighbouring rows, so they read the same activations, and every offset within a
// quantized block is a constant.
#pragma once
#include "activations.cuh"
#include "formats.cuh"

constexpr DEVICE int alignment_of(int bytes) { return bytes % 16 == 0 ? 16 : bytes & -bytes; }

// ROWS rows of ROW_VALUES weights, staged in dynamic shared memory. IS_WHOLE says that the matrix's rows are
// a multiple of ROWS, so that no tile is short.
template <Format F, int ROW_VALUES, int ROWS, int SEGMENT_GROUPS, int BLOCK_THREADS, bool IS_WHOLE = false>
struct Tile {
    static constexpr int GROUPS = ROW_VALUES / 32;
    static constexpr int SEGMENTS = ceil_div(GROUPS, SEGMENT_GROUPS);
    static constexpr int ROW_BYTES = row_bytes(F, ROW_VALUES);
    static constexpr int SEGMENT_BYTES = row_bytes(F, 32 * SEGMENT_GROUPS);
    // The copy starts at a multiple of 128 bytes, and is followed by slack for reads past the last row.
    static constexpr int STAGE_BYTES = (ROWS * ROW_BYTES + 128 + 32 + 15) / 16 * 16;
    static constexpr int SHARED_BYTES = STAGE_BYTES + 4 * codebook_words(F);
    u64 start;      // the byte of the matrix at which the copy starts
    u32 first_row;  // the byte of the copy at which the first row starts
    u32 end;        // the byte of the copy at which the last row ends

    DEVICE static u32 row() { return threadIdx.x % ROWS; }
    DEVICE static u32 segment() { return threadIdx.x / ROWS; }
    DEVICE static u32* book() { return reinterpret_cast<u32*>(dynamic_shared() + STAGE_BYTES); }
    // The dynamic shared memory after the rows and the codebook.
    DEVICE static u8* free_shared() { return dynamic_shared() + SHARED_BYTES; }

    DEVICE Tile(u32 first, u32 rows) : start(u64(first) * ROW_BYTES / 128 * 128) {
        first_row = first * u32(ROW_BYTES) % 128;
        end = first_row + (IS_WHOLE ? ROWS : min(rows, u32(ROWS))) * ROW_BYTES;
    }

    // Calls `use(at)` for each 16 bytes that this thread copies. `at` counts bytes from the first of them.
    template <typename Use> DEVICE void for_each_vector(Use use) const {
#pragma unroll
        for (u32 first = 0; first < ROWS * ROW_BYTES + (ROWS * ROW_BYTES % 128 ? 128 : 0);
             first += 16 * BLOCK_THREADS) {
            const bool is_inside = IS_WHOLE && first + 16 * BLOCK_THREADS <= ROWS * ROW_BYTES;
            if (is_inside || i32(16 * threadIdx.x - end) < -i32(first)) use(first);
        }
    }

    // Starts to copy the rows. Only loads through L1 request whole cache lines over PCIe; others reach little
    // more than half its bandwidth.
    DEVICE void fetch(const u8* matrix, bool over_pcie) const {
        stage_codebook<F, BLOCK_THREADS>(book());
        const u8* from = matrix + start + 16 * threadIdx.x;
        u8* to = dynamic_shared() + 16 * threadIdx.x;
        if (over_pcie) for_each_vector([&](u32 at) { copy_async16_cached(to + at, from + at); });
        else for_each_vector([&](u32 at) { copy_async16(to + at, from + at); });
    }

    // Waits for all copies so far.
    DEVICE static void await_fetch() {
        copy_async_commit();
        copy_async_wait<0>();
        __syncthreads();
    }

    // Copies the staged rows to the same place in another copy of the matrix.
    DEVICE void write_to(u8* matrix) const {
        const u8* from = dynamic_shared() + 16 * threadIdx.x;
        u8* to = matrix + start + 16 * threadIdx.x;
        for_each_vector(
            [&](u32 at) { *reinterpret_cast<uint4*>(to + at) = *reinterpret_cast<const uint4*>(from + at); });
    }

    // The start of the thread's segment.
    DEVICE auto own_bytes() const {
        using Cursor = WordCursor<alignment_of(ROW_BYTES | SEGMENT_BYTES)>;
        return Cursor::at(dynamic_shared() + first_row + row() * ROW_BYTES + segment() * SEGMENT_BYTES);
    }

    // Calls `use(i, group)` for each group of the thread's segment.
    template <typename Use> DEVICE void for_each_group(Use use) const {
        if (segment() >= SEGMENTS) return;
        const auto bytes = own_bytes();
#pragma unroll
        for (int i = 0; i < SEGMENT_GROUPS; ++i) {
            if (has_group(i)) use(i, unpack_group<F>(bytes, i, book()));
        }
    }

    DEVICE static bool has_group(int i) {
        return i <= (GROUPS - 1) % SEGMENT_GROUPS || segment() + 1 < SEGMENTS;
    }
};

// ROWS rows of int8 activations in shared memory. PAD bytes after each segment avoid bank conflicts.
template <int VALUES, int ROWS, int SEGMENT_GROUPS, int PAD> struct SharedQuants {
    static constexpr int GROUPS = VALUES / 32;
    static constexpr int SEGMENT_BYTES = 32 * SEGMENT_GROUPS + PAD;
    static constexpr int ROW_BYTES = ceil_div(GROUPS, SEGMENT_GROUPS) * SEGMENT_BYTES;
    u8* memory;

    DEVICE GroupScale* scales() const { return reinterpret_cast<GroupScale*>(memory + ROWS * ROW_BYTES); }
    DEVICE uint4* quants(int row, u32 segment, int group) const {
        return reinterpret_cast<uint4*>(memory + segment * SEGMENT_BYTES + (row * ROW_BYTES + 32 * group));
    }
    DEVICE GroupScale scale(int row, u32 segment, int group) const {
        return (scales() + segment * SEGMENT_GROUPS)[row * GROUPS + group];
    }

    // Starts to copy the rows `input_of(i)` of `x`. That is one round trip to L2, where reading them in the
    // product would make one for each group. The copy goes through L1, so the thread blocks on one SM share
    // it.
    template <int BLOCK_THREADS, typename InputOf>
    DEVICE void fetch(const Activations& x, InputOf input_of) const {
        constexpr int STEPS = ceil_div(ROWS * GROUPS, BLOCK_THREADS);
        GroupScale words[STEPS];
#pragma unroll
        for (int step = 0, at = threadIdx.x; step < STEPS; ++step, at += BLOCK_THREADS) {
            if (at < ROWS * GROUPS) words[step] = x.scales[input_of(at / GROUPS) * GROUPS + at % GROUPS];
        }
        u32 inputs[ROWS];
#pragma unroll
        for (int row = 0; row < ROWS; ++row) inputs[row] = input_of(row);
#pragma unroll
        for (u32 first = 0; first < VALUES; first += 16 * BLOCK_THREADS) {
            const u32 at = first + 16 * threadIdx.x;
            u8* to = memory + at + at / (32 * SEGMENT_GROUPS) * PAD;
#pragma unroll
            for (int row = 0; row < ROWS; ++row) {
                if (at < VALUES)
                    copy_async16_cached(to + row * ROW_BYTES, x.quants + (inputs[row] * VALUES + at));
            }
        }
#pragma unroll
        for (int step = 0, at = threadIdx.x; step < STEPS; ++step, at += BLOCK_THREADS) {
            if (at < ROWS * GROUPS) scales()[at] = words[step];
        }
    }
};

// The integer sums of one group of weights and one of activations, as floats.
struct GroupSums {
    float codes;
    float minima;
};

// Returns `sum` plus the products of 16 codes and 16 quants.
DEVICE i32 dot_half(const u32* codes, uint4 quants, i32 sum) {
    sum = dp4a(i32(codes[1]), i32(quants.y), dp4a(i32(codes[0]), i32(quants.x), sum));
    return dp4a(i32(codes[3]), i32(quants.w), dp4a(i32(codes[2]), i32(quants.z), sum));
}

// Gives `start` plus the integer sum of a group of weights and one of activations. Where the halves have
// scales of their own, each has a sum of its own.
template <Format F>
DEVICE void multiply_parts(i32 (&parts)[2], const Group& group, const uint4* quants, i32 start) {
    const uint4 second = quants[1];
    parts[0] = dot_half(group.codes, quants[0], start);
    parts[1] = dot_half(group.codes + 4, second, has_split_scales(F) ? start : parts[0]);
    if (!has_split_scales(F)) parts[0] = parts[1];
}

template <Format F>
DEVICE GroupSums multiply_group(const Group& group, const uint4* quants, GroupScale scale) {
    i32 parts[2];
    multiply_parts<F>(parts, group, quants, 0);
    const float codes = has_split_scales(F)
                            ? join_halves<F>(parts[0], parts[1], group.scales[0], group.scales[1])
                            : float(parts[0] * group.scales[0]);
    const i32 minima = group.mins[0] * scale.sum(0) + group.mins[1] * scale.sum(1);
    return {codes, float(minima)};
}

// Adds a group's share to a dot product. The factors are the weights' `d` and `dmin`, times the activations'
// `dx`.
template <Format F>
DEVICE float add_product(GroupSums sums, float code_factor, float minima_factor, float sum) {
    sum = fmaf(sums.codes, code_factor, sum);
    return has_minima(F) ? fmaf(sums.minima, minima_factor, sum) : sum;
}

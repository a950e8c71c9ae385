// The tensor-core GEMM for quantized weights and int8 activations, like llama.cpp's MMQ.
//
// One instruction gives the integer sums of one group, so the floats are added along the row in the order of
// varve-quant's exact.rs. Scaling each sum limits the speed, not the tensor cores.
//
// Constants, besides that of gemm.cuh:
//   FORMAT: the weights' format.
//   EXACT: whether to round exactly as exact.rs does, which experts must. Otherwise a group's sub-scale is
//       folded into its scale, which is faster.
#include "formats.cuh"
#include "gemm.cuh"

constexpr int STEP_GROUPS = STEP_BYTES / 32;
constexpr bool SPLIT = has_split_scales(FORMAT);
constexpr bool MINIMA = has_minima(FORMAT);
// The parts of a group that have a sub-scale each.
constexpr int PARTS = SPLIT ? 2 : 1;
// BIAS is 1.5 * 2^23. An integer sum that starts from its bits can be read as the float BIAS + sum, which
// saves a conversion. The exact sum of two scaled parts is too large for that.
constexpr float BIAS = 12582912.0f;
constexpr bool BIASED = !(EXACT && SPLIT);
constexpr i32 START = BIASED ? 0x4B400000 : 0;

// One float for each group of each weight row, or of each token. The order puts the four floats that a thread
// needs next to each other.
struct Plane {
    float values[STEP_GROUPS][TILE + 4];

    DEVICE float& of_row(int group, u32 row) {
        return values[group][row / 32 * 32 + row % 8 * 4 + row % 32 / 8];
    }
    DEVICE float& of_token(int group, u32 token) {
        return values[group][token / 16 * 16 + token % 8 / 2 * 4 + token % 16 / 8 * 2 + token % 2];
    }
};

struct Four {
    float values[4];

    DEVICE static Four at(const Plane& plane, u32 first) {
        const float4 four = *reinterpret_cast<const float4*>(&plane.values[0][0] + first);
        return {{four.x, four.y, four.z, four.w}};
    }
    DEVICE float operator[](int i) const { return values[i]; }
};

// The indices of the planes. D, SCALES, DMIN and MINS are the fields of a weight `Group`, and DX and SUMS
// those of a token's `GroupScale`. Unless EXACT, SCALES is multiplied by D, MINS by DMIN, and SUMS by DX.
enum { D, SCALES, DX = SCALES + 2, DMIN, MINS, SUMS = MINS + 2, PLANES = MINIMA ? SUMS + 2 : DMIN };

struct Shared {
    u8 codes[TILE * PITCH];
    u8 quants[TILE * PITCH];
    Plane planes[PLANES];
    u32 book[larger(codebook_words(FORMAT), 4)];

    DEVICE void put_weights(u32 row, u32 group, const Group& weights) {
        uint4* to = reinterpret_cast<uint4*>(codes + row * PITCH + 32 * group);
        to[0] = make_uint4(weights.codes[0], weights.codes[1], weights.codes[2], weights.codes[3]);
        to[1] = make_uint4(weights.codes[4], weights.codes[5], weights.codes[6], weights.codes[7]);
        if (EXACT) planes[D].of_row(group, row) = weights.d;
        if (EXACT && MINIMA) planes[DMIN].of_row(group, row) = weights.dmin;
#pragma unroll
        for (int part = 0; part < PARTS; ++part) {
            const float scale = float(weights.scales[part]);
            const float min = float(weights.mins[part]);
            if (!EXACT) planes[SCALES + part].of_row(group, row) = weights.d * scale;
            else if (has_sub_scales(FORMAT))
                planes[SCALES + part].of_row(group, row) =
                    BIASED ? scale : __int_as_float(weights.scales[part]);
            if (MINIMA) planes[MINS + part].of_row(group, row) = EXACT ? min : weights.dmin * min;
        }
    }

    // `scale` holds the two words of a `GroupScale`.
    DEVICE void put_token(u32 token, u32 group, uint2 scale) {
        const float dx = planes[DX].of_token(group, token) = __uint_as_float(scale.x);
        const i32 halves[2] = {i16(scale.y), i32(scale.y) >> 16};
#pragma unroll
        for (int part = 0; MINIMA && part < PARTS; ++part) {
            const float sum = float(SPLIT ? halves[part] : halves[0] + halves[1]);
            planes[SUMS + part].of_token(group, token) = EXACT ? sum : sum * dx;
        }
    }
};

// Adds to `sum` one group's product of one row and one token.
// `entry(plane)` returns their value in that plane.
template <typename Entry> DEVICE float add_product(const i32 (&parts)[2], Entry entry, float sum) {
    // BIAS times a scale is exact, so this rounds only once.
    const auto scaled = [&](int part) {
        const float scale = EXACT && !has_sub_scales(FORMAT) ? 1.0f : entry(SCALES + part);
        return fmaf(__int_as_float(parts[part]), scale, -BIAS * scale);
    };
    if constexpr (EXACT) {
        const float codes = BIASED ? scaled(0)
                                   : float(parts[0] * __float_as_int(entry(SCALES)) +
                                           parts[1] * __float_as_int(entry(SCALES + 1)));
        sum = fmaf(codes, entry(D) * entry(DX), sum);
        if constexpr (MINIMA) {
            float minima = 0.0f;
#pragma unroll
            for (int part = 0; part < PARTS; ++part)
                minima = fmaf(entry(MINS + part), entry(SUMS + part), minima);
            sum = fmaf(minima, entry(DMIN) * entry(DX), sum);
        }
    } else {
#pragma unroll
        for (int part = 0; part < PARTS; ++part) {
            sum = fmaf(scaled(part), entry(DX), sum);
            if constexpr (MINIMA) sum = fmaf(entry(MINS + part), entry(SUMS + part), sum);
        }
    }
    return sum;
}

constexpr DEVICE bool is_of_tokens(int plane) { return plane == DX || plane >= SUMS; }

// A warp multiplies its first PAIRS pairs of token tiles. PAIRS is a constant so that there are no branches
// between the pairs, and the compiler can interleave them.
template <int PAIRS>
DEVICE void add_groups(Sums& sums, const Shared& shared, const GemmBlock& block, u32 groups) {
    u32 rows_at = block.rows_offset();
    u32 tokens_at = block.tokens_offset();
    u32 row_entries = block.warp_row() + lane_id() / 4 * 4;
    u32 token_entries = block.warp_token(0) + lane_id() % 4 * 4;
#pragma unroll 1
    for (; groups > 0; --groups) {
        Operand a[ROW_TILES];
        Four entries[PLANES];
#pragma unroll
        for (int tile = 0; tile < ROW_TILES; ++tile) a[tile].load(shared.codes + rows_at + 16 * tile * PITCH);
#pragma unroll
        for (int plane = 0; plane < PLANES; ++plane) {
            if (!is_of_tokens(plane)) entries[plane] = Four::at(shared.planes[plane], row_entries);
        }
#pragma unroll
        for (int pair = 0; pair < PAIRS; ++pair) {
            Operand b;
            b.load(shared.quants + tokens_at + 32 * pair * PITCH);
#pragma unroll
            for (int plane = 0; plane < PLANES; ++plane) {
                if (is_of_tokens(plane))
                    entries[plane] = Four::at(shared.planes[plane], token_entries + 32 * pair);
            }
#pragma unroll
            for (int i = 0; i < 2 * ROW_TILES; ++i) {
                const int half = i / ROW_TILES;
                const int tile = i % ROW_TILES;
                i32 parts[PARTS][4];
                a[tile].multiply_bytes(parts, b, half, START);
#pragma unroll
                for (int j = 0; j < 4; ++j) {
                    const auto entry = [&](int plane) {
                        return entries[plane][is_of_tokens(plane) ? 2 * half + j % 2 : 2 * tile + j / 2];
                    };
                    float& sum = sums[pair][half][tile][j];
                    sum = add_product({parts[0][j], parts[PARTS - 1][j]}, entry, sum);
                }
            }
        }
        rows_at += 32;
        tokens_at += 32;
        row_entries += TILE + 4;
        token_entries += TILE + 4;
    }
}

// Each step unpacks STEP_GROUPS groups of every row into shared memory, and multiplies them. `GemmBlock`
// describes the grid. Dynamic shared memory holds a `Shared`.
KERNEL(gemm, THREADS, BLOCKS_PER_SM, GemmArgs) {
    await_predecessor(args.stamp);
    Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
    const GemmBlock block(args);
    const u32 groups = block.end_column / 32;
    const u32 bytes = row_bytes(FORMAT, args.columns);
    // A thread fetches one group of two rows and of two tokens.
    const u8* weights = block.weights;
    u32 rows[2];
    u32 inputs[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
        const u32 own = threadIdx.x / STEP_GROUPS + i * TILE / 2;
        rows[i] = block.weight_row(args, own) * bytes;
        inputs[i] = block.input(args, own) * (args.x.stride / 32);
        prefetch_l2(weights + (rows[i] + min(threadIdx.x % STEP_GROUPS * 64, bytes - 1)));
    }
    stage_codebook<FORMAT, THREADS>(shared.book);
    copy_async_commit();
    copy_async_wait<0>();

    Sums sums = {};
    const u32 pairs = (block.tokens + 31 - block.warp_token(0)) / 32;
    for (u32 first = block.first_column / 32; first < groups; first += STEP_GROUPS) {
        // The empty asm stops the compiler from hoisting a dozen addresses out of the loop and spilling them.
        u32 thread = threadIdx.x;
        asm volatile("" : "+r"(thread));
        const u32 own_group = thread % STEP_GROUPS;
        const u32 own = thread / STEP_GROUPS % (TILE / 2);
        const u32 group = min(first + own_group, groups - 1);
        __syncthreads();
        // The copies are coalesced. Bytes after a row's last group are read but never used.
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const u32 token = own + i / 2 * TILE / 2;
            const u32 at = 64 * (i % 2) + 16 * own_group;
            if (token / 16 * 16 < block.tokens)
                copy_async16(shared.quants + token * PITCH + at,
                             args.x.quants + u64(inputs[i / 2] + first) * 32 + at);
        }
        copy_async_commit();
        Group unpacked[2];
        uint2 token_scales[2];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            token_scales[i] = reinterpret_cast<const uint2*>(args.x.scales)[inputs[i] + group];
            unpacked[i] = unpack_group<FORMAT>(weights + rows[i], group, shared.book);
        }
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            prefetch_l2(weights + (rows[i] + min(u32(row_bytes(FORMAT, 256)) * (group + 16) / 8, bytes - 1)));
            shared.put_weights(own + i * TILE / 2, own_group, unpacked[i]);
            shared.put_token(own + i * TILE / 2, own_group, token_scales[i]);
        }
        copy_async_wait<0>();
        __syncthreads();
        const u32 count = min(groups - first, u32(STEP_GROUPS));
        if (pairs == 4) add_groups<4>(sums, shared, block, count);
        else if (pairs == 3) add_groups<3>(sums, shared, block, count);
        else if (pairs == 2) add_groups<2>(sums, shared, block, count);
        else if (pairs == 1) add_groups<1>(sums, shared, block, count);
    }
    block.store(args, sums);
}

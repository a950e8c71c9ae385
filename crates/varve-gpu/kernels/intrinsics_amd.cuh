// The functions of intrinsics.cuh for AMD's GPUs, with the same meaning and the same layouts, and those of
// CUDA's built-in functions that HIP lacks or defines for waves of 64. The simulator runs this file as it is.
#pragma once
#include "amdgcn.cuh"

constexpr u32 FULL_WARP = 0xffffffffu;

// ---- CUDA's built-in functions ----

template <typename T> DEVICE T shuffle_from(u32 mask, T value, u32 lane) {
    u32 words[(sizeof(T) + 3) / 4] = {};
    __builtin_memcpy(words, &value, sizeof(T));
#pragma unroll
    for (u32& word : words) word = read_lane(mask, word, lane);
    __builtin_memcpy(&value, words, sizeof(T));
    return value;
}

template <typename T> DEVICE T shuffle(u32 mask, T value, u32 source, u32 width = 32) {
    return shuffle_from(mask, value, threadIdx.x % 32 / width * width + source % width);
}

template <typename T> DEVICE T shuffle_xor(u32 mask, T value, u32 distance) {
    return shuffle_from(mask, value, threadIdx.x % 32 ^ distance);
}

template <typename T> DEVICE T shuffle_up(u32 mask, T value, u32 distance, u32 width = 32) {
    const u32 lane = threadIdx.x % 32;
    return shuffle_from(mask, value, lane % width >= distance ? lane - distance : lane);
}

template <typename T> DEVICE T shuffle_down(u32 mask, T value, u32 distance, u32 width = 32) {
    const u32 lane = threadIdx.x % 32;
    return shuffle_from(mask, value, lane % width + distance < width ? lane + distance : lane);
}

#define __shfl_sync shuffle
#define __shfl_xor_sync shuffle_xor
#define __shfl_up_sync shuffle_up
#define __shfl_down_sync shuffle_down
#define __ballot_sync ballot_lanes
#define __any_sync(mask, flag) (ballot_lanes(mask, flag) != 0)
#define __all_sync(mask, flag) (ballot_lanes(mask, !(flag)) == 0)
#define __syncwarp sync_lanes

// A volatile load passes every cache.
template <typename T> DEVICE T load_volatile(const T* from) { return *static_cast<const volatile T*>(from); }
#define __ldcv load_volatile

// ---- Bytes and halves ----

// For a selector that is a constant, this is one instruction.
DEVICE u32 prmt(u32 a, u32 b, u32 selector) {
    const u32 pairs = (selector & 0xff) | (selector & 0xff00) << 8;
    const u32 nibbles = (pairs | pairs << 4) & 0x0f0f0f0f;
    const u32 bytes = permute_bytes(a, b, nibbles & 0x07070707);
    const u32 spread = nibbles >> 3 & 0x01010101;
    return (bytes & ~(spread * 0xff)) | (bytes >> 7 & spread) * 0xff;
}

DEVICE u32 pack_halves(float low, float high) { return float_to_half(low) | u32(float_to_half(high)) << 16; }
DEVICE float2 unpack_halves(u32 pair) { return make_float2(half_to_float(pair), half_to_float(pair >> 16)); }

DEVICE u32 scale_halves(u32 pair, u32 offset, u32 scale) {
    const float2 values = unpack_halves(pair);
    const float2 offsets = unpack_halves(offset);
    const float2 scales = unpack_halves(scale);
    return pack_halves((values.x - offsets.x) * scales.x, (values.y - offsets.y) * scales.y);
}

// ---- Warp reductions ----

template <typename T, typename Merge> DEVICE T butterfly(T value, Merge merge) {
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2)
        value = merge(value, shuffle_xor(FULL_WARP, value, distance));
    return value;
}

DEVICE float warp_sum(float value) {
    return butterfly(value, [](float a, float b) { return a + b; });
}
DEVICE i32 warp_sum(i32 value) {
    return butterfly(value, [](i32 a, i32 b) { return i32(u32(a) + u32(b)); });
}
DEVICE float warp_max(float value) {
    return butterfly(value, [](float a, float b) { return fmaxf(a, b); });
}
DEVICE u32 warp_max(u32 value) {
    return butterfly(value, [](u32 a, u32 b) { return a > b ? a : b; });
}

// ---- Matrix products of one warp ----

// WMMA wants other lanes to hold the operands, and leaves the sums in other lanes. For operands in shared
// memory, the shuffles between the two layouts would cost more than dot products do.
#define HAS_MMA 0
#define HAS_BF16_MMA 0

#include "emulated_mma.cuh"

// Between two elements of an array, clang makes `?:` a choice of the index, and then compares that with all.
template <typename T> DEVICE T choose(bool takes_first, T first, T second) {
    return takes_first ? first : second;
}

#ifdef __GFX10__
DEVICE void mma_f16(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
    accumulate_f16_k8(c, a[0], a[1], b[0]);
    accumulate_f16_k8(c, a[2], a[3], b[1]);
}

DEVICE void add_s8_k16(i32 (&d)[4], u32 a0, u32 a1, u32 b) { accumulate_s8_k16(d, a0, a1, b); }
#else
// c += a * b with one WMMA, for 16 values along k in PARTS times four words. `a` and `b` are as for
// `mma_f16`.
//
// The rows and columns are so arranged that the sums need only move between neighbouring quads of lanes. With
// lane = 16h + 4q + t, a lane needs rows 4h + q and 8 + 4h + q in columns 2t and 2t + 1. WMMA gives it all
// eight such rows of its h, in column 2t + q % 2.
template <int PARTS, typename Sum> DEVICE void add_by_wmma(Sum (&c)[4], const u32* a, const u32* b) {
    const u32 lane = threadIdx.x % 32;
    const u32 quad = lane / 4 % 4;
    // This lane's row of WMMA's a comes out in d[own_sum] of the half `own_half` of the wave.
#ifdef __GFX11__
    constexpr int SOURCES = 4;
    const u32 first_source = 0;
    const u32 own_half = lane % 2;
    const u32 own_sum = lane % 16 / 2;
#else
    constexpr int SOURCES = 2;
    const u32 first_source = lane / 16 * 2;
    const u32 own_half = lane / 8 % 2;
    const u32 own_sum = lane % 8;
#endif
    const u32 row_lanes = 4 * (4 * own_half + own_sum % 4) + first_source;
    const u32 column_lanes = 4 * (2 * (lane % 4) + quad % 2) + first_source;
    u32 row[PARTS * SOURCES];
    u32 column[PARTS * SOURCES];
#pragma unroll
    for (int i = 0; i < PARTS * SOURCES; i++) {
        const int part = i / SOURCES;
        const u32 upper = read_lane(FULL_WARP, a[2 * part], row_lanes + i % SOURCES);
        const u32 lower = read_lane(FULL_WARP, a[2 * part + 1], row_lanes + i % SOURCES);
        row[i] = own_sum < 4 ? upper : lower;
        column[i] = read_lane(FULL_WARP, b[part], column_lanes + i % SOURCES);
    }
    Sum d[8];
    wmma(d, row, column);
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const Sum even_row = choose(quad < 2, d[4 * half], d[4 * half + 2]);
        const Sum odd_row = choose(quad < 2, d[4 * half + 1], d[4 * half + 3]);
        const Sum received = shuffle_xor(FULL_WARP, quad % 2 ? even_row : odd_row, 4);
        c[2 * half] += quad % 2 ? received : even_row;
        c[2 * half + 1] += quad % 2 ? odd_row : received;
    }
}

// It is not inlined for the reason that emulated_mma.cuh gives.
__device__ __noinline__ float4 multiply_halves_by_wmma(float4 sums, uint4 a, uint2 b) {
    float c[4] = {sums.x, sums.y, sums.z, sums.w};
    const u32 rows[4] = {a.x, a.y, a.z, a.w};
    const u32 columns[2] = {b.x, b.y};
    add_by_wmma<2>(c, rows, columns);
    return make_float4(c[0], c[1], c[2], c[3]);
}

DEVICE void mma_f16(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
    const float4 sums = multiply_halves_by_wmma(make_float4(c[0], c[1], c[2], c[3]),
                                                make_uint4(a[0], a[1], a[2], a[3]), make_uint2(b[0], b[1]));
    c[0] = sums.x;
    c[1] = sums.y;
    c[2] = sums.z;
    c[3] = sums.w;
}

DEVICE void add_s8_k16(i32 (&d)[4], u32 a0, u32 a1, u32 b) {
    const u32 rows[2] = {a0, a1};
    add_by_wmma<1>(d, rows, &b);
}
#endif

DEVICE void mma_s8_k16(i32 (&d)[4], u32 a0, u32 a1, u32 b, i32 start) {
    d[0] = d[1] = d[2] = d[3] = start;
    add_s8_k16(d, a0, a1, b);
}

DEVICE void mma_s8_k32(i32 (&d)[4], const u32 (&a)[4], const u32 (&b)[2], i32 start) {
    mma_s8_k16(d, a[0], a[1], b[0], start);
    add_s8_k16(d, a[2], a[3], b[1]);
}

// ---- Memory ----

DEVICE void load_matrices(u32 (&r)[4], const void* shared_row) { gather_matrices(r, shared_row); }
DEVICE void load_matrices_transposed(u32 (&r)[4], const void* shared_row) {
    gather_matrices_transposed(r, shared_row);
}

DEVICE uint4 load_streaming16(const void* global) { return *static_cast<const uint4*>(global); }
DEVICE void prefetch_l2(const void*) {}

#define HAS_ASYNC_COPY 0
DEVICE void copy_async16(void* shared, const void* global) {
    *static_cast<uint4*>(shared) = load_streaming16(global);
}
DEVICE void copy_async16_cached(void* shared, const void* global) { copy_async16(shared, global); }
DEVICE void copy_async_commit() {}
template <int PENDING> DEVICE void copy_async_wait() {}

// A kernel starts only when the one before it has ended.
DEVICE void wait_for_inputs() {}
DEVICE void let_next_kernel_start() {}

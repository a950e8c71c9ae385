// The plain C++ twin of crates/varve-gpu/kernels/intrinsics.cuh, which documents each function.
#pragma once

typedef unsigned char u8;
typedef signed char i8;
typedef unsigned short u16;
typedef short i16;
typedef unsigned int u32;
typedef int i32;
typedef unsigned long long u64;
typedef long long i64;

#define DEVICE inline

#define OFFSET_OF(type, field) __builtin_offsetof(type, field)

// The second macro lets `name` be a macro itself.
#define KERNEL(name, max_threads, min_blocks_per_sm, Args) SIM_KERNEL(name, max_threads, Args)
#define SIM_KERNEL(name, max_threads, Args)                                                            \
    static_assert(sizeof(Args) <= 4096 && (max_threads) <= 1024);                                      \
    static void kernel_##name(const Args& args);                                                       \
    extern "C" SIM_EXPORT const sim::Kernel sim_kernel_##name = {                                      \
        #name, [](const void* args) { kernel_##name(*static_cast<const Args*>(args)); }, sizeof(Args), \
        (max_threads)};                                                                                \
    static void kernel_##name(const Args& args)

constexpr u32 FULL_WARP = 0xffffffffu;

DEVICE void make_opaque(u32&) {}
DEVICE void prevent_sinking(float&) {}

DEVICE u32 prmt(u32 a, u32 b, u32 selector) {
    const u32 bytes = __byte_perm(a, b, selector);
    const u32 spread = (selector >> 3 & 1) | (selector << 1 & 0x100) | (selector << 5 & 0x10000) |
                       (selector << 9 & 0x1000000);
    return (bytes & ~(spread * 0xff)) | (bytes >> 7 & spread) * 0xff;
}

DEVICE i32 dp4a(i32 a, i32 b, i32 sum) {
    const auto product = [&](int shift) { return i8(a >> shift) * i8(b >> shift); };
    return sum + product(0) + product(8) + product(16) + product(24);
}

DEVICE float half_to_float(u16 half) { return sim::widen_half(half); }

DEVICE u16 float_to_half(float value) {
    if (value != value) return 0x7fff;
    const u32 sign = __float_as_uint(value) >> 16 & 0x8000;
    const float magnitude = fminf(fabsf(value), 65504.0f);
    if (magnitude < 0x1p-14f) return sign | u32(rintf(magnitude * 0x1p24f));
    const u32 bits = __float_as_uint(magnitude) - (112u << 23);
    return sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13;
}

DEVICE u32 pack_halves(float low, float high) { return float_to_half(low) | u32(float_to_half(high)) << 16; }
DEVICE float2 unpack_halves(u32 pair) { return {half_to_float(pair), half_to_float(pair >> 16)}; }

DEVICE float dot_halves(u32 a, u32 b, float sum) {
    const float2 p = unpack_halves(a), q = unpack_halves(b);
    return fmaf(p.y, q.y, fmaf(p.x, q.x, sum));
}

using sim::warp_max;
using sim::warp_sum;

#ifndef HAS_MMA
#define HAS_MMA 1
#endif
DEVICE void mma_s8_k32(i32 (&d)[4], const u32 (&a)[4], const u32 (&b)[2], i32 start) {
    sim::mma_s8(d, a, b);
    for (i32& sum : d) sum += start;
}
DEVICE void mma_s8_k16(i32 (&d)[4], u32 a0, u32 a1, u32 b, i32 start) {
    mma_s8_k32(d, {a0, a1, 0, 0}, {b, 0}, start);
}
DEVICE void mma_f16(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) { sim::mma_f16(c, a, b); }
#define HAS_BF16_MMA HAS_MMA
DEVICE void mma_bf16(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) { sim::mma_bf16(c, a, b); }

DEVICE u8* dynamic_shared() { return sim::place.dynamic_shared; }
DEVICE void load_matrices(u32 (&r)[4], const void* shared_row) { sim::load_matrices(r, shared_row); }
DEVICE void load_matrices_transposed(u32 (&r)[4], const void* shared_row) {
    sim::load_matrices_transposed(r, shared_row);
}

#define HAS_ASYNC_COPY 1
using sim::copy_async16;
DEVICE void copy_async16_cached(void* shared, const void* global) { copy_async16(shared, global); }
using sim::copy_async_commit;
template <int PENDING> DEVICE void copy_async_wait() { sim::copy_async_wait(PENDING); }

DEVICE u32 scale_halves(u32 pair, u32 offset, u32 scale) {
    const float2 a = unpack_halves(pair), b = unpack_halves(offset), c = unpack_halves(scale);
    return pack_halves((a.x - b.x) * c.x, (a.y - b.y) * c.y);
}

DEVICE void prefetch_l2(const void*) {}
DEVICE uint4 load_streaming16(const void* global) { return *static_cast<const uint4*>(global); }

DEVICE void wait_for_inputs() {}
DEVICE void let_next_kernel_start() {}
DEVICE u32 load_acquire_system(const u32* word) { return sim::load_from_host(word); }
DEVICE void store_release_system(u32* word, u32 value) { __atomic_store_n(word, value, __ATOMIC_RELEASE); }
using sim::clock_ns;
DEVICE void pause_briefly() { sim::pause(); }

// All inline PTX and everything that differs between generations of NVIDIA's GPUs. It has two twins, which
// change with it: intrinsics_amd.cuh, and tools/cuda-sim/include/intrinsics.cuh in plain C++.
#pragma once

typedef unsigned char u8;
typedef signed char i8;
typedef unsigned short u16;
typedef short i16;
typedef unsigned int u32;
typedef int i32;
typedef unsigned long long u64;
typedef long long i64;

#define DEVICE __device__ __forceinline__

// NVRTC has neither <stddef.h> nor `__builtin_offsetof`.
#define OFFSET_OF(type, field) __INTADDR__(&((type*)0)->field)

#if __CUDA_ARCH__ >= 700
#define GRID_CONSTANT __grid_constant__
#else
#define GRID_CONSTANT
#endif

// A kernel has one-dimensional blocks and one argument, a struct named `args`.
#define KERNEL(name, max_threads, min_blocks_per_sm, Args)                       \
    extern "C" __global__ void __launch_bounds__(max_threads, min_blocks_per_sm) \
        name(const GRID_CONSTANT Args args)

constexpr u32 FULL_WARP = 0xffffffffu;

// Keeps the compiler from knowing the value, and so from moving what is computed from it out of a loop.
DEVICE void make_opaque(u32& value) { asm volatile("" : "+r"(value)); }

// Keeps the compiler from putting a sum off until its use, for which it would hold all terms in registers.
// Only AMD's does that.
DEVICE void prevent_sinking(float&) {}

// ---- Bytes and halves ----

// Byte i of the result is byte (nibble i of selector) & 7 of b:a; bit 3 of the nibble spreads its sign.
DEVICE u32 prmt(u32 a, u32 b, u32 selector) {
    u32 bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(a), "r"(b), "r"(selector));
    return bytes;
}

// sum + the dot product of the four signed bytes of a and b. NVRTC before 12.3 does not declare __dp4a.
DEVICE i32 dp4a(i32 a, i32 b, i32 sum) {
#if __CUDA_ARCH__ >= 610
    i32 result;
    asm volatile("dp4a.s32.s32 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(sum));
    return result;
#else
    // For the P100, `vmad` would give code of about the same length, but later GPUs only emulate it.
#pragma unroll
    for (int shift = 0; shift < 32; shift += 8) sum += i8(a >> shift) * i8(b >> shift);
    return sum;
#endif
}

DEVICE float half_to_float(u16 half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return value;
}

// Rounds to nearest even and saturates to +-65504; NaN stays NaN.
DEVICE u16 float_to_half(float value) {
    u16 half;
#if __CUDA_ARCH__ >= 800 && (__CUDACC_VER_MAJOR__ > 12 || __CUDACC_VER_MINOR__ >= 1)
    asm("cvt.rn.satfinite.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
#else
    asm("cvt.rn.f16.f32 %0, %1;"
        : "=h"(half)
        : "f"(fabsf(value) > 65504.0f ? copysignf(65504.0f, value) : value));
#endif
    return half;
}

// Two float_to_half results, `low` in the low bits.
DEVICE u32 pack_halves(float low, float high) {
#if __CUDA_ARCH__ >= 800 && (__CUDACC_VER_MAJOR__ > 12 || __CUDACC_VER_MINOR__ >= 1)
    u32 pair;
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return float_to_half(low) | u32(float_to_half(high)) << 16;
#endif
}

// (pair - offset) * scale, on both halves.
DEVICE u32 scale_halves(u32 pair, u32 offset, u32 scale) {
    u32 result;
    asm("{ .reg .b32 t; sub.rn.f16x2 t, %1, %2; mul.rn.f16x2 %0, t, %3; }"
        : "=r"(result)
        : "r"(pair), "r"(offset), "r"(scale));
    return result;
}

DEVICE float2 unpack_halves(u32 pair) {
    float2 values;
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(values.x), "=f"(values.y)
        : "r"(pair));
    return values;
}

// ---- Warp reductions: all 32 lanes take part, and all get the result ----

// The order of summation is fixed: partners at distance 16, 8, 4, 2, 1.
DEVICE float warp_sum(float value) {
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(FULL_WARP, value, distance);
    return value;
}

DEVICE i32 warp_sum(i32 value) {
#if __CUDA_ARCH__ >= 800
    return __reduce_add_sync(FULL_WARP, value);
#else
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(FULL_WARP, value, distance);
    return value;
#endif
}

// Like fmaxf, it ignores NaN.
DEVICE float warp_max(float value) {
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2)
        value = fmaxf(value, __shfl_xor_sync(FULL_WARP, value, distance));
    return value;
}

DEVICE u32 warp_max(u32 value) {
#if __CUDA_ARCH__ >= 800
    return __reduce_max_sync(FULL_WARP, value);
#else
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2)
        value = max(value, __shfl_xor_sync(FULL_WARP, value, distance));
    return value;
#endif
}

// ---- Matrix products of one warp: 16 rows of a by 8 columns of b ----
//
// With g = lane / 4 and t = lane % 4, and k counted in 32-bit words (four int8 or two halves):
//   a[0], a[1]: word t of rows g and g + 8       a[2], a[3]: word t + 4 of the same rows
//   b[0], b[1]: words t and t + 4 of column g
//   d[0], d[1]: row g, columns 2t and 2t + 1     d[2], d[3]: row g + 8, the same columns

// Pascal and Volta have none of these instructions, nor `ldmatrix`. There the functions are made of shuffles,
// and a kernel whose operands are in shared memory does better to multiply them where they lie.
#define HAS_MMA (__CUDA_ARCH__ >= 750)

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

#if !HAS_MMA
DEVICE float dot_halves(u32 a, u32 b, float sum) {
    const float2 p = unpack_halves(a);
    const float2 q = unpack_halves(b);
    return fmaf(p.y, q.y, fmaf(p.x, q.x, sum));
}

DEVICE const u8* shared_row_of_lane(const void* own_row, int lane) {
    return static_cast<const u8*>(
        __cvta_shared_to_generic(__shfl_sync(FULL_WARP, shared_address(own_row), lane)));
}

#include "emulated_mma.cuh"
#elif __CUDA_ARCH__ < 800
// d += a * b over 16 int8.
DEVICE void accumulate_s8_k16(i32 (&d)[4], u32 a0, u32 a1, u32 b) {
    asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
                 : "+r"(d[0]), "+r"(d[1])
                 : "r"(a0), "r"(b));
    asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
                 : "+r"(d[2]), "+r"(d[3])
                 : "r"(a1), "r"(b));
}

// c += a * b over 8 halves.
DEVICE void accumulate_f16_k8(float (&c)[4], u32 a0, u32 a1, u32 b) {
    asm volatile(
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
        "{%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a0), "r"(a1), "r"(b));
}
#endif

// d = start + a * b over 16 int8.
DEVICE void mma_s8_k16(i32 (&d)[4], u32 a0, u32 a1, u32 b, i32 start) {
#if __CUDA_ARCH__ >= 800
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
        "{%7, %7, %7, %7};"
        : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])
        : "r"(a0), "r"(a1), "r"(b), "r"(start));
#else
    d[0] = d[1] = d[2] = d[3] = start;
    accumulate_s8_k16(d, a0, a1, b);
#endif
}

// d = start + a * b over 32 int8.
DEVICE void mma_s8_k32(i32 (&d)[4], const u32 (&a)[4], const u32 (&b)[2], i32 start) {
#if __CUDA_ARCH__ >= 800
    asm volatile(
        "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%10, %10, %10, %10};"
        : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(start));
#else
    mma_s8_k16(d, a[0], a[1], b[0], start);
    accumulate_s8_k16(d, a[2], a[3], b[1]);
#endif
}

// c += a * b over 16 halves. The rounding of the sum depends on the generation of the GPU.
DEVICE void mma_f16(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
#if __CUDA_ARCH__ >= 800
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#else
    accumulate_f16_k8(c, a[0], a[1], b[0]);
    accumulate_f16_k8(c, a[2], a[3], b[1]);
#endif
}

#define HAS_BF16_MMA (__CUDA_ARCH__ >= 800)

#if HAS_BF16_MMA
// As mma_f16, for BF16.
DEVICE void mma_bf16(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}
#endif

// ---- Shared memory ----

// The launch's dynamic shared memory, aligned to 16 bytes.
DEVICE u8* dynamic_shared() {
    extern __shared__ __align__(16) u8 dynamic_shared_bytes[];
    return dynamic_shared_bytes;
}

// Loads four 8x8 matrices of 16-bit values. Lane 8m + i points at row i of matrix m: 16 aligned bytes.
// r[m] becomes word lane % 4 of row lane / 4.
DEVICE void load_matrices(u32 (&r)[4], const void* shared_row) {
#if __CUDA_ARCH__ >= 750
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(shared_address(shared_row))
                 : "memory");
#else
    gather_matrices(r, shared_row);
#endif
}

// As load_matrices, but r[m] becomes column lane / 4 of rows 2 * (lane % 4) and the next.
DEVICE void load_matrices_transposed(u32 (&r)[4], const void* shared_row) {
#if __CUDA_ARCH__ >= 750
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(shared_address(shared_row))
                 : "memory");
#else
    gather_matrices_transposed(r, shared_row);
#endif
}

// Before Ampere, the copies below are plain loads and stores, for which the thread waits.
#define HAS_ASYNC_COPY (__CUDA_ARCH__ >= 800)

// Starts a copy of 16 aligned bytes. This thread sees them after copy_async_wait, others after a barrier too.
DEVICE void copy_async16(void* shared, const void* global) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)), "l"(global)
                 : "memory");
#else
    *static_cast<uint4*>(shared) = *static_cast<const uint4*>(global);
#endif
}

// Like copy_async16, but the load goes through L1.
DEVICE void copy_async16_cached(void* shared, const void* global) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.ca.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)), "l"(global)
                 : "memory");
#else
    copy_async16(shared, global);
#endif
}

// Closes the group of copies that this thread has started since the last commit.
DEVICE void copy_async_commit() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all but this thread's newest PENDING groups.
template <int PENDING> DEVICE void copy_async_wait() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

// ---- Global memory ----

DEVICE void prefetch_l2(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

// Loads 16 aligned bytes, bypassing L1. Nothing may write them while the kernel runs.
// It is volatile so that it stays behind the branch or the wait_for_inputs that guards it.
DEVICE uint4 load_streaming16(const void* global) {
    uint4 words;
#if __CUDA_ARCH__ >= 700
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
#else
    asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
#endif
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "l"(global));
    return words;
}

// ---- Order between kernels, and between GPU and host ----

// In a launch with `overlap`, waits until the kernel ahead has ended and its writes are visible.
DEVICE void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Once every block has called this or ended, a following launch with `overlap` may start.
DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE u32 load_acquire_system(const u32* word) {
    u32 value;
#if __CUDA_ARCH__ >= 700
    asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
#else
    asm volatile("ld.volatile.u32 %0, [%1]; membar.sys;" : "=r"(value) : "l"(word) : "memory");
#endif
    return value;
}

DEVICE void store_release_system(u32* word, u32 value) {
#if __CUDA_ARCH__ >= 700
    asm volatile("st.release.sys.u32 [%0], %1;" ::"l"(word), "r"(value) : "memory");
#else
    asm volatile("membar.sys; st.volatile.u32 [%0], %1;" ::"l"(word), "r"(value) : "memory");
#endif
}

// Wall-clock time. Some GPUs advance it only once a microsecond.
DEVICE u64 clock_ns() {
    u64 time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}

// For the body of a spin loop.
DEVICE void pause_briefly() {
#if __CUDA_ARCH__ >= 700
    __nanosleep(64);
#endif
}

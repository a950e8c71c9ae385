// The instructions of AMD's RDNA 2 to 4, in waves of 32, from which intrinsics_amd.cuh is built.
// tools/cuda-sim/include/amdgcn.cuh is its twin in plain C++: change the two together. A function that has no
// comment is described in intrinsics.cuh.
#pragma once

typedef unsigned char u8;
typedef signed char i8;
typedef unsigned short u16;
typedef short i16;
typedef unsigned int u32;
typedef int i32;
typedef unsigned long long u64;
typedef long long i64;

// Clang evaluates a constant at file scope as host code, which cannot call a function of the device alone.
#define DEVICE __host__ __device__ __forceinline__

#define OFFSET_OF(type, field) __builtin_offsetof(type, field)

// The second launch bound counts waves on a SIMD here, and not blocks, so it is left to the compiler.
#define KERNEL(name, max_threads, min_blocks_per_sm, Args) \
    extern "C" __global__ void __launch_bounds__(max_threads) name(const Args args)

template <typename T, int N> using Registers = T __attribute__((ext_vector_type(N)));

// "v" is a vector register. "r" would be a scalar one, which all lanes share.
DEVICE void make_opaque(u32& value) { asm volatile("" : "+v"(value)); }

DEVICE void prevent_sinking(float& value) { asm volatile("" : "+v"(value)); }

// Byte i of the result is the byte of high:low whose number, from 0 to 7, is byte i of `selector`.
DEVICE u32 permute_bytes(u32 low, u32 high, u32 selector) {
    return __builtin_amdgcn_perm(high, low, selector);
}

DEVICE i32 dp4a(i32 a, i32 b, i32 sum) {
#ifdef __GFX10__
    return __builtin_amdgcn_sdot4(a, b, sum, false);
#else
    return __builtin_amdgcn_sudot4(true, a, true, b, sum, false);
#endif
}

// sum + the dot product of the two halves of a and b.
DEVICE float dot_halves(u32 a, u32 b, float sum) {
    using Pair = Registers<_Float16, 2>;
    return __builtin_amdgcn_fdot2(__builtin_bit_cast(Pair, a), __builtin_bit_cast(Pair, b), sum, false);
}

DEVICE float half_to_float(u16 half) { return __builtin_bit_cast(_Float16, half); }

DEVICE u16 float_to_half(float value) {
    return __builtin_bit_cast(u16, _Float16(fabsf(value) > 65504.0f ? copysignf(65504.0f, value) : value));
}

// ---- The lanes of a wave. They run in lockstep, so only the simulator needs the mask of those that take
// part.

DEVICE u32 read_lane(u32, u32 value, u32 lane) { return __builtin_amdgcn_ds_bpermute(4 * lane, value); }

DEVICE u32 ballot_lanes(u32 mask, bool flag) { return __builtin_amdgcn_ballot_w32(flag) & mask; }

// Orders the wave's accesses to memory, for the compiler's sake.
DEVICE void sync_lanes(u32 = 0) {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

// ---- WMMA: d = a * b, all 16 by 16 ----
//
// A lane gives row lane % 16 of a and the same column of b. On RDNA 3 it gives all of them, so both halves of
// the wave give the same. On RDNA 4 each half of the wave gives half of the values along k.
//
// A lane gets column lane % 16 of d. With h = lane / 16, d[i] is row 2i + h on RDNA 3, and 8h + i on RDNA 4.

#ifndef __GFX10__
template <int WORDS> DEVICE void wmma(i32 (&d)[8], const u32 (&a)[WORDS], const u32 (&b)[WORDS]) {
    const auto rows = __builtin_bit_cast(Registers<i32, WORDS>, a);
    const auto columns = __builtin_bit_cast(Registers<i32, WORDS>, b);
    const Registers<i32, 8> zeros = {};
#ifdef __GFX11__
    const auto sums = __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(true, rows, true, columns, zeros, false);
#else
    const auto sums =
        __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12(true, rows, true, columns, zeros, false);
#endif
#pragma unroll
    for (int i = 0; i < 8; i++) d[i] = sums[i];
}

template <int WORDS> DEVICE void wmma(float (&d)[8], const u32 (&a)[WORDS], const u32 (&b)[WORDS]) {
    const auto rows = __builtin_bit_cast(Registers<_Float16, 2 * WORDS>, a);
    const auto columns = __builtin_bit_cast(Registers<_Float16, 2 * WORDS>, b);
    const Registers<float, 8> zeros = {};
#ifdef __GFX11__
    const auto sums = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(rows, columns, zeros);
#else
    const auto sums = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(rows, columns, zeros);
#endif
#pragma unroll
    for (int i = 0; i < 8; i++) d[i] = sums[i];
}
#endif

// ---- Memory and time ----

DEVICE u8* dynamic_shared() {
    extern __shared__ __align__(16) u8 dynamic_shared_bytes[];
    return dynamic_shared_bytes;
}

// The address in shared memory that another lane has passed.
DEVICE const u8* shared_row_of_lane(const void* own_row, int lane) {
    using SharedPointer = const __attribute__((address_space(3))) u8*;
    const u32 address = __builtin_bit_cast(u32, (SharedPointer)own_row);
    return (const u8*)__builtin_bit_cast(SharedPointer, read_lane(~0u, address, lane));
}

// Without a scope, an atomic has the whole system's.
DEVICE u32 load_acquire_system(const u32* word) { return __atomic_load_n(word, __ATOMIC_ACQUIRE); }
DEVICE void store_release_system(u32* word, u32 value) { __atomic_store_n(word, value, __ATOMIC_RELEASE); }

// The counter runs at 100 MHz.
DEVICE u64 clock_ns() { return 10 * wall_clock64(); }

DEVICE void pause_briefly() { __builtin_amdgcn_s_sleep(2); }

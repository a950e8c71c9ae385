// CUDA's keywords, vector types and built-in functions for a host compiler. It precedes every source.
#pragma once

#include "runtime.h"

#ifndef __HIP__
#define __CUDA_ARCH__ 860
#endif
#define __device__
#define __host__
#define __constant__
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __align__(bytes) __attribute__((aligned(bytes)))
// A host compiler would carry such a pointer's values across a barrier.
#define __restrict__
// A block's fibres share one host thread, and blocks take turns on it.
#define __shared__ thread_local

#define threadIdx (static_cast<const uint3&>(sim::place.thread))
#define blockIdx (static_cast<const uint3&>(sim::place.block))
#define blockDim (static_cast<const uint3&>(sim::place.block_size))
#define gridDim (static_cast<const uint3&>(sim::place.grid_size))

using size_t = __SIZE_TYPE__;
extern "C" int printf(const char*, ...);
extern "C" void* memcpy(void*, const void*, size_t);

// Calling this makes the loader allocate the module's shared memory for the calling host thread.
extern "C" SIM_EXPORT void* sim_touch_shared() {
    static thread_local char anchor;
    return &anchor;
}

// ---- Vectors ----

#define SIM_VECTORS(name, T)                                                      \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; };                            \
    struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
    inline name##2 make_##name##2(T x, T y) { return {x, y}; }                    \
    inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
SIM_VECTORS(char, signed char)
SIM_VECTORS(uchar, unsigned char)
SIM_VECTORS(short, short)
SIM_VECTORS(ushort, unsigned short)
SIM_VECTORS(int, int)
SIM_VECTORS(uint, unsigned)
SIM_VECTORS(longlong, long long)
SIM_VECTORS(ulonglong, unsigned long long)
SIM_VECTORS(float, float)
SIM_VECTORS(double, double)

// ---- Floating point ----

inline int __float_as_int(float x) { return sim::bits_as<int>(x); }
inline unsigned __float_as_uint(float x) { return sim::bits_as<unsigned>(x); }
inline float __int_as_float(int x) { return sim::bits_as<float>(x); }
inline float __uint_as_float(unsigned x) { return sim::bits_as<float>(x); }

#define SIM_MATH(name)                                               \
    inline float name##f(float x) { return __builtin_##name##f(x); } \
    inline float name(float x) { return __builtin_##name##f(x); }    \
    inline double name(double x) { return __builtin_##name(x); }
SIM_MATH(ceil)
SIM_MATH(cos)
SIM_MATH(exp)
SIM_MATH(exp2)
SIM_MATH(fabs)
SIM_MATH(floor)
SIM_MATH(log)
SIM_MATH(log1p)
SIM_MATH(log2)
SIM_MATH(rint)
SIM_MATH(sin)
SIM_MATH(sqrt)
SIM_MATH(tanh)

inline float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
inline float fmaxf(float a, float b) { return sim::larger(a, b); }
inline float fminf(float a, float b) { return -sim::larger(-a, -b); }
inline float copysignf(float a, float b) { return __builtin_copysignf(a, b); }
inline float powf(float a, float b) { return __builtin_powf(a, b); }
inline float rsqrtf(float x) { return 1.0f / sqrtf(x); }
inline bool isnan(float x) { return x != x; }
inline bool isinf(float x) { return __builtin_isinf(x); }
inline bool isfinite(float x) { return __builtin_isfinite(x); }
inline float __expf(float x) { return expf(x); }
inline float __logf(float x) { return logf(x); }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline float __fsqrt_rn(float x) { return sqrtf(x); }
inline float __frcp_rn(float x) { return 1.0f / x; }
inline float __fdividef(float a, float b) { return fabsf(b) > 0x1p126f ? a * copysignf(0.0f, b) : a / b; }
inline float __int2float_rn(int x) { return float(x); }

inline void sincosf(float x, float* sine, float* cosine) {
    *sine = sinf(x);
    *cosine = cosf(x);
}

inline void sincospif(float x, float* sine, float* cosine) {
    const double angle = (x - 2.0 * rint(x / 2.0)) * 3.14159265358979323846;
    *sine = float(sin(angle));
    *cosine = float(cos(angle));
}

// Saturates, and gives 0 for NaN.
inline int __float2int_rn(float x) {
    return x != x ? 0 : x >= 0x1p31f ? 0x7fffffff : x <= -0x1p31f ? -0x7fffffff - 1 : int(rintf(x));
}

// ---- Integers ----

#define SIM_MIN_MAX(T, A, B)                               \
    inline T min(A a, B b) { return (T)a < (T)b ? a : b; } \
    inline T max(A a, B b) { return (T)a > (T)b ? a : b; }
#define SIM_INTEGER_MIN_MAX(T)             \
    SIM_MIN_MAX(T, T, T)                   \
    SIM_MIN_MAX(unsigned T, unsigned T, T) \
    SIM_MIN_MAX(unsigned T, T, unsigned T) \
    SIM_MIN_MAX(unsigned T, unsigned T, unsigned T)
SIM_INTEGER_MIN_MAX(int)
SIM_INTEGER_MIN_MAX(long)
SIM_INTEGER_MIN_MAX(long long)
inline float min(float a, float b) { return fminf(a, b); }
inline float max(float a, float b) { return fmaxf(a, b); }
inline int abs(int x) { return x < 0 ? -x : x; }

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(sim::u64 x) { return __builtin_popcountll(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return sim::u64(a) * b >> 32; }
inline sim::u64 __umul64hi(sim::u64 a, sim::u64 b) { return __uint128_t(a) * b >> 64; }

inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
    return (sim::u64(high) << 32 | low) << (shift & 31) >> 32;
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
    return (sim::u64(high) << 32 | low) >> (shift & 31);
}
inline unsigned __funnelshift_rc(unsigned low, unsigned high, unsigned shift) {
    return (sim::u64(high) << 32 | low) >> (shift < 32 ? shift : 32);
}

inline unsigned __byte_perm(unsigned a, unsigned b, unsigned selector) {
    const sim::u64 bytes = sim::u64(b) << 32 | a;
    const auto pick = [&](int i) { return unsigned(bytes >> (selector >> 4 * i & 7) * 8 & 0xff) << 8 * i; };
    return pick(0) | pick(1) | pick(2) | pick(3);
}

namespace sim {
using Bytes4 = u8 __attribute__((vector_size(4)));
}  // namespace sim

inline unsigned __vadd4(unsigned a, unsigned b) { return unsigned(sim::Bytes4(a) + sim::Bytes4(b)); }
inline unsigned __vsub4(unsigned a, unsigned b) { return unsigned(sim::Bytes4(a) - sim::Bytes4(b)); }
inline unsigned __vcmpeq4(unsigned a, unsigned b) { return unsigned(sim::Bytes4(a) == sim::Bytes4(b)); }
inline unsigned __vcmpne4(unsigned a, unsigned b) { return ~__vcmpeq4(a, b); }

// ---- Memory ----

namespace sim {
template <typename T> struct Same {
    using Type = T;
};
// A parameter that converts its argument instead of deducing T from it.
template <typename T> using As = typename Same<T>::Type;

template <typename T, typename Change> inline T update(T* target, Change change) {
    T seen, wanted;
    __atomic_load(target, &seen, __ATOMIC_RELAXED);
    do wanted = change(seen);
    while (!__atomic_compare_exchange(target, &seen, &wanted, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
    return seen;
}
}  // namespace sim

#define SIM_ATOMIC(name, result)                                                       \
    template <typename T> inline T name(T* target, sim::As<T> value) {                 \
        return sim::update(target, [&]([[maybe_unused]] T old) { return T(result); }); \
    }
SIM_ATOMIC(atomicAdd, old + value)
SIM_ATOMIC(atomicSub, old - value)
SIM_ATOMIC(atomicMax, old > value ? old : value)
SIM_ATOMIC(atomicMin, old < value ? old : value)
SIM_ATOMIC(atomicAnd, old& value)
SIM_ATOMIC(atomicOr, old | value)
SIM_ATOMIC(atomicExch, value)
SIM_ATOMIC(atomicInc, old >= value ? 0 : old + 1)

template <typename T> inline T atomicCAS(T* target, sim::As<T> expected, sim::As<T> value) {
    return sim::update(target, [&](T old) { return old == expected ? value : old; });
}

inline void __threadfence_block() { asm volatile("" ::: "memory"); }
inline void __threadfence() { __atomic_thread_fence(__ATOMIC_ACQ_REL); }
inline void __threadfence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }

template <typename T> inline T __ldg(const T* from) { return *from; }
template <typename T> inline T __ldcg(const T* from) { return *from; }
template <typename T> inline T __ldcs(const T* from) { return *from; }
template <typename T> inline T __ldcv(const T* from) {
    __threadfence_block();
    return *from;
}
template <typename T> inline void __stcg(T* to, sim::As<T> value) { *to = value; }
template <typename T> inline void __stcs(T* to, sim::As<T> value) { *to = value; }

// ---- Blocks and warps ----

inline void __trap() { sim::fault("__trap()"); }
inline void __syncthreads() { sim::barrier(false); }
inline int __syncthreads_count(int flag) { return sim::barrier(flag); }
inline int __syncthreads_or(int flag) { return sim::barrier(flag) != 0; }
inline int __syncthreads_and(int flag) { return sim::barrier(!flag) == 0; }

inline void __syncwarp(unsigned mask = ~0u) { sim::ballot(mask, false); }
inline unsigned __ballot_sync(unsigned mask, int flag) { return sim::ballot(mask, flag); }
inline int __any_sync(unsigned mask, int flag) { return sim::ballot(mask, flag) != 0; }
inline int __all_sync(unsigned mask, int flag) { return sim::ballot(mask, !flag) == 0; }
template <typename T> inline unsigned __match_any_sync(unsigned mask, T value) {
    return sim::match_any(mask, sim::bits_as<sim::u64>(+value));
}

// `source` is the lane to read, in terms of `lane`, its place `rank` in a group of `width`, and `operand`.
#define SIM_SHUFFLE(name, source)                                                                          \
    template <typename T> inline auto name(unsigned mask, T value, int operand, int width = 32) {          \
        const int lane = threadIdx.x % 32, rank = lane & (width - 1);                                      \
        return sim::bits_as<decltype(+value)>(sim::shuffle(mask, sim::bits_as<sim::u64>(+value), source)); \
    }
SIM_SHUFFLE(__shfl_sync, lane - rank + (operand & (width - 1)))
SIM_SHUFFLE(__shfl_up_sync, rank >= operand ? lane - operand : lane)
SIM_SHUFFLE(__shfl_down_sync, rank + operand < width ? lane + operand : lane)
SIM_SHUFFLE(__shfl_xor_sync, (lane ^ operand) < lane - rank + width ? lane ^ operand : lane)

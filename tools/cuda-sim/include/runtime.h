// What a compiled kernel calls in the libcuda stand-in. Includes nothing, to keep kernels quick to compile.
#pragma once

#define SIM_EXPORT __attribute__((visibility("default")))

struct uint3 {
    unsigned x, y, z;
};

namespace sim {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

// A module exports one of these per kernel, as `sim_kernel_<name>`.
struct Kernel {
    const char* name;
    void (*body)(const void* args);
    u32 args_bytes;
    u32 max_threads;
};

// Where the running fibre is. The scheduler rewrites it at each switch.
struct Place {
    uint3 thread, block, block_size, grid_size;
    u8* dynamic_shared;
};
SIM_EXPORT extern __thread Place place __attribute__((tls_model("initial-exec")));

// Names the kernel, block and thread on stderr, and aborts.
[[noreturn]] SIM_EXPORT void fault(const char* format, ...) __attribute__((format(printf, 1, 2)));

// Waits for every thread of the block that has not ended; gives how many passed a true `flag`.
SIM_EXPORT u32 barrier(bool flag);
// Lets the block's other threads run, and then other host threads.
SIM_EXPORT void pause();
SIM_EXPORT u64 clock_ns();
// Reads a word that the host may be writing.
SIM_EXPORT u32 load_from_host(const u32* word);

SIM_EXPORT void copy_async16(void* shared, const void* global);
SIM_EXPORT void copy_async_commit();
SIM_EXPORT void copy_async_wait(u32 pending_groups);

SIM_EXPORT u64 shuffle(u32 mask, u64 value, u32 source_lane);
SIM_EXPORT u32 ballot(u32 mask, bool flag);
SIM_EXPORT u32 match_any(u32 mask, u64 value);
SIM_EXPORT float warp_sum(float value);
SIM_EXPORT int warp_sum(int value);
SIM_EXPORT float warp_max(float value);
SIM_EXPORT u32 warp_max(u32 value);
SIM_EXPORT void mma_s8(int* d, const u32* a, const u32* b);
SIM_EXPORT void mma_f16(float* c, const u32* a, const u32* b);
SIM_EXPORT void wmma(int* d, const u32* a, const u32* b, bool is_rdna_3);
SIM_EXPORT void wmma(float* d, const u32* a, const u32* b, bool is_rdna_3);
SIM_EXPORT void mma_bf16(float* c, const u32* a, const u32* b);
SIM_EXPORT void load_matrices(u32* r, const void* row);
SIM_EXPORT void load_matrices_transposed(u32* r, const void* row);

template <typename To, typename From> inline To bits_as(From from) {
    static_assert(sizeof(To) <= 8 && sizeof(From) <= 8);
    To to{};
    __builtin_memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
    return to;
}

// Like CUDA's fmaxf: it passes over NaN, and +0 is above -0.
inline float larger(float a, float b) {
    if (a == b) return bits_as<float>(bits_as<u32>(a) & bits_as<u32>(b));
    return a > b || b != b ? a : b;
}

inline float widen_half(u16 half) {
    const u32 sign = u32(half & 0x8000) << 16, rest = u32(half & 0x7fff) << 13;
    // Scaling moves the exponent's bias from 15 to 127, and normalises subnormals.
    const u32 finite = bits_as<u32>(bits_as<float>(rest) * 0x1p112f);
    return bits_as<float>(sign | ((half & 0x7c00) == 0x7c00 ? rest | 0x7f800000 : finite));
}

}  // namespace sim

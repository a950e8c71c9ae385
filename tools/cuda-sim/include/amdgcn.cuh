// The plain C++ twin of crates/varve-gpu/kernels/amdgcn.cuh, which documents each function.
#pragma once

// What both vendors' GPUs do alike.
namespace common {
#include "intrinsics.cuh"
}
#undef HAS_MMA
#undef HAS_BF16_MMA
#undef HAS_ASYNC_COPY
using common::clock_ns, common::dp4a, common::dynamic_shared, common::float_to_half, common::half_to_float;
using common::prevent_sinking, common::dot_halves;
using common::i16, common::i32, common::i64, common::i8, common::u16, common::u32, common::u64, common::u8;
using common::load_acquire_system, common::make_opaque, common::pause_briefly, common::store_release_system;

// A byte of the selector above 7 means something else to the instruction.
DEVICE u32 permute_bytes(u32 low, u32 high, u32 selector) {
    if (selector & 0xf8f8f8f8) sim::fault("permute_bytes with the selector %#x", selector);
    const auto pick = [&](int i) { return u32(u8((u64(high) << 32 | low) >> 8 * u8(selector >> 8 * i))) << 8 * i; };
    return pick(0) | pick(1) | pick(2) | pick(3);
}

DEVICE u32 read_lane(u32 mask, u32 value, u32 lane) { return sim::shuffle(mask, value, lane); }
DEVICE u32 ballot_lanes(u32 mask, bool flag) { return sim::ballot(mask, flag); }
DEVICE void sync_lanes(u32 mask = ~0u) { sim::ballot(mask, false); }

#ifdef __GFX11__
constexpr bool IS_RDNA_3 = true;
#else
constexpr bool IS_RDNA_3 = false;
#endif

#ifndef __GFX10__
template <typename Sum, int WORDS> DEVICE void wmma(Sum (&d)[8], const u32 (&a)[WORDS], const u32 (&b)[WORDS]) {
    static_assert(WORDS == (__is_same(Sum, float) ? 8 : 4) / (IS_RDNA_3 ? 1 : 2));
    sim::wmma(d, a, b, IS_RDNA_3);
}
#endif

DEVICE const u8* shared_row_of_lane(const void* own_row, int lane) {
    return reinterpret_cast<const u8*>(sim::shuffle(~0u, u64(own_row), lane));
}

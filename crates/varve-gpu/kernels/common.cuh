// Types and small functions that all kernels share.
#pragma once
#include "intrinsics.cuh"

// Marks a struct or a constant that the Rust code uses too. The build script reads its definition here,
// generates the Rust side from it, and has the kernel compiler assert that both agree on every offset.
#define SHARED_WITH_HOST

SHARED_WITH_HOST constexpr u32 PAGE_TOKENS = 64;
// Marks an index into host memory, among those into VRAM.
SHARED_WITH_HOST constexpr u32 ON_HOST = 0x80000000u;

constexpr DEVICE int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr DEVICE int larger(int a, int b) { return a > b ? a : b; }
DEVICE int lane_id() { return threadIdx.x % 32; }
DEVICE int warp_id() { return threadIdx.x / 32; }
// The same from all lanes together. The compiler then knows that a branch on it does not split the warp.
DEVICE int uniform_warp_id() { return __shfl_sync(FULL_WARP, warp_id(), 0); }
DEVICE float minus_infinity() { return __uint_as_float(0xFF800000u); }

// Until this call a kernel may overlap its predecessor, so it may only read what is older than that.
// Releasing the successor after the wait keeps at most two kernels in flight.
// When profiling, `stamp` receives the time, so a kernel is charged for what it adds to the critical path.
DEVICE void await_predecessor(u64* stamp) {
    wait_for_inputs();
    let_next_kernel_start();
    if (stamp && threadIdx.x == 0 && blockIdx.y == 0 && (blockIdx.x == 0 || blockIdx.x + 1 == gridDim.x))
        atomicMin(stamp, clock_ns());
}

DEVICE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + __expf(-x)); }

// `exp_poly` and `silu` equal those of varve-quant's exact.rs bit for bit.
DEVICE float exp_poly(float x) {
    x = x < -87.0f ? -87.0f : (x > 88.0f ? 88.0f : x);
    const float n = rintf(x * 1.44269504088896340736f);
    const float r = fmaf(n, 2.1219444e-4f, fmaf(n, -355.0f / 512.0f, x));
    float p = fmaf(1.0f / 720.0f, r, 1.0f / 120.0f);
    p = fmaf(fmaf(fmaf(fmaf(fmaf(p, r, 1.0f / 24.0f), r, 1.0f / 6.0f), r, 0.5f), r, 1.0f), r, 1.0f);
    return p * __uint_as_float(u32(__float2int_rn(n) + 127) << 23);
}

DEVICE float silu(float x) { return __fdiv_rn(x, 1.0f + exp_poly(-x)); }

// Maps floats to integers of the same order; both zeros get one key.
DEVICE u32 order_key(float value) {
    const u32 bits = __float_as_uint(value + 0.0f);
    return bits >> 31 ? ~bits : bits | 0x80000000u;
}

DEVICE float from_order_key(u32 key) { return __uint_as_float(key >> 31 ? key & 0x7FFFFFFFu : ~key); }

// Sums over the lanes whose numbers differ only in the bits from STRIDE up to STRIDE * LANES.
template <int LANES, int STRIDE = 1> DEVICE float lanes_sum(float value) {
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2) {
        value += __shfl_xor_sync(FULL_WARP, value, distance * STRIDE);
    }
    return value;
}

// The warp's totals of N values, in far fewer shuffles than N warp sums but with their bits. Total i ends up
// in the lanes from `i * 32 / N` on.
template <int N> DEVICE float warp_sums(float (&values)[N]) {
#pragma unroll
    for (int half = N / 2; half > 0; half /= 2) {
        const bool upper = lane_id() & half * 32 / N;
#pragma unroll
        for (int i = 0; i < N / 2; ++i) {
            if (i >= half) break;
            const float sent = upper ? values[i] : values[i + half],
                        kept = upper ? values[i + half] : values[i];
            values[i] = kept + __shfl_xor_sync(FULL_WARP, sent, half * 32 / N);
        }
    }
    return lanes_sum<32 / N>(values[0]);
}

// Every thread of the block calls this and gets the total.
DEVICE float block_sum(float value) {
    __shared__ float of_warp[32];
    value = warp_sum(value);
    __syncthreads();
    if (lane_id() == 0) of_warp[warp_id()] = value;
    __syncthreads();
    return warp_sum(lane_id() < int(blockDim.x / 32) ? of_warp[lane_id()] : 0.0f);
}

// One row of a step.
struct SHARED_WITH_HOST Row {
    u32 slot;      // its sequence's state
    u32 index;     // tokens before it in the sequence
    u32 offset;    // rows before it in its run
    u32 run_rows;  // rows in its run
    u32 drafts;    // the last rows of its run, which may be taken back
    u32 accepted;  // drafts of the sequence's previous run that the DeltaNet state has yet to take in
    u32 position[3];
    u32 block_position[3];  // of the first token of its indexer block
};

// The last few values of a per-token vector, as a ring per sequence that is indexed by the token's index.
// The ring is longer than its reach by one window, so decode rows write it while others still read.
struct SHARED_WITH_HOST History {
    float* ring;
    u32 width;
    u32 length;

    DEVICE float* at(u32 slot, u32 index) const {
        return ring + (u64(slot) * length + index % length) * width;
    }

    // A value `back` tokens before `row`, whose own value is at `current`; zero before the sequence starts.
    DEVICE float earlier(const Row& row, const float* current, u32 stride, u32 column, u32 back) const {
        if (back <= row.offset) return *(current - u64(back) * stride);
        return back > row.index ? 0.0f : at(row.slot, row.index - back)[column];
    }
};

// Each sequence's pages; null where one sequence's cells lie in order.
struct SHARED_WITH_HOST PageTable {
    const u32* pages;
    u32 stride;

    DEVICE u32 cell(u32 slot, u32 index) const {
        return pages ? pages[slot * stride + index / PAGE_TOKENS] * PAGE_TOKENS + index % PAGE_TOKENS : index;
    }
};

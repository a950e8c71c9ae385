// Types and small functions that all kernels share.
//
// The kernels use these terms:
//   row: one token of a step, or one row of a weight matrix where weights are meant.
//   run: the consecutive rows of one sequence in a step.
//   slot: the place of one sequence's state, of one expert in the expert cache, or of one cached KV block.
//   cell: the place of one token in the paged KV cache.
//   stream: one of the parallel residuals of a model with hyper-connections. Other models have one stream.
//   group: 32 consecutive weights or activations, which share a scale when quantized.
//
// Each file's header lists the constants that the host defines when it compiles the file for a model. Every
// argument struct starts with `stamp`, which `await_predecessor` explains. Strides count values, not bytes.
#pragma once
#ifdef __HIP__
#include "intrinsics_amd.cuh"
#else
#include "intrinsics.cuh"
#endif

// Marks a struct or a constant that the Rust code uses too. The build script reads its definition here,
// generates the Rust side from it, and has the kernel compiler assert that both agree on every offset.
#define SHARED_WITH_HOST

// Cells in one page of the KV cache.
SHARED_WITH_HOST constexpr u32 PAGE_TOKENS = 64;
// This bit is set in an index that refers to host memory instead of VRAM.
SHARED_WITH_HOST constexpr u32 ON_HOST = 0x80000000u;

constexpr DEVICE int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr DEVICE int larger(int a, int b) { return a > b ? a : b; }
DEVICE int lane_id() { return threadIdx.x % 32; }
DEVICE int warp_id() { return threadIdx.x / 32; }
// Returns `warp_id()` through a shuffle, so all lanes must call it. The compiler then knows that a branch on
// the result does not diverge.
DEVICE int uniform_warp_id() { return __shfl_sync(FULL_WARP, warp_id(), 0); }
DEVICE float minus_infinity() { return __uint_as_float(0xFF800000u); }

// Waits for the previous kernel in the stream (programmatic dependent launch). Until this call a kernel may
// overlap the previous one, so it may read only what was written before that one started. The next kernel is
// released only after the wait, which keeps at most two kernels in flight.
//
// When profiling, `stamp` receives the time, so that a kernel is charged for what it adds to the critical
// path. Otherwise it is null.
DEVICE void await_predecessor(u64* stamp) {
    wait_for_inputs();
    let_next_kernel_start();
    if (stamp && threadIdx.x == 0 && blockIdx.y == 0 && (blockIdx.x == 0 || blockIdx.x + 1 == gridDim.x))
        atomicMin(stamp, clock_ns());
}

DEVICE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + __expf(-x)); }

// `exp_poly` and the three functions after it equal those of varve-quant's exact.rs bit for bit.
DEVICE float exp_poly(float x) {
    x = x < -87.0f ? -87.0f : (x > 88.0f ? 88.0f : x);
    const float n = rintf(x * 1.44269504088896340736f);
    const float r = fmaf(n, 2.1219444e-4f, fmaf(n, -355.0f / 512.0f, x));
    float p = fmaf(1.0f / 720.0f, r, 1.0f / 120.0f);
    p = fmaf(fmaf(fmaf(fmaf(fmaf(p, r, 1.0f / 24.0f), r, 1.0f / 6.0f), r, 0.5f), r, 1.0f), r, 1.0f);
    return p * __uint_as_float(u32(__float2int_rn(n) + 127) << 23);
}

DEVICE float silu(float x) { return __fdiv_rn(x, 1.0f + exp_poly(-x)); }

DEVICE float tanh_poly(float x) { return 1.0f - __fdiv_rn(2.0f, 1.0f + exp_poly(x + x)); }

DEVICE float soft_cap(float x, float cap) { return cap * tanh_poly(__fdiv_rn(x, cap)); }

// Tells the kinds of varve-quant's `Glu` apart.
struct SHARED_WITH_HOST GluLimit {
    float clamp;     // that of the clamped one, and otherwise 0
    float gate_cap;  // those of the soft-capped one, and otherwise 0
    float up_cap;
};

// varve-quant's `Glu`, bit for bit.
DEVICE float glu(float gate, float up, GluLimit kind) {
    if (kind.gate_cap != 0.0f)
        return __fdiv_rn(soft_cap(gate, kind.gate_cap), 1.0f + exp_poly(-gate)) * soft_cap(up, kind.up_cap);
    const float limit = kind.clamp;
    if (limit == 0.0f) return silu(gate) * up;
    gate = gate > limit ? limit : gate;
    up = up < -limit ? -limit : (up > limit ? limit : up);
    return __fdiv_rn(gate, 1.0f + exp_poly(-1.702f * gate)) * (up + 1.0f);
}

// Maps floats to unsigned integers that sort in the same order. Both zeros get the same key.
DEVICE u32 order_key(float value) {
    const u32 bits = __float_as_uint(value + 0.0f);
    return bits >> 31 ? ~bits : bits | 0x80000000u;
}

DEVICE float from_order_key(u32 key) { return __uint_as_float(key >> 31 ? key & 0x7FFFFFFFu : ~key); }

// Sums over LANES lanes that lie STRIDE apart, and gives each of them the total.
template <int LANES, int STRIDE = 1> DEVICE float lanes_sum(float value) {
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2) {
        value += __shfl_xor_sync(FULL_WARP, value, distance * STRIDE);
    }
    return value;
}

// Sums each of N values over the N lanes that lie 32 / N apart. The totals equal those of N calls of
// `lanes_sum` bit for bit, but take far fewer shuffles. The i-th of those lanes returns total i.
template <int N> DEVICE float lanes_sums(float (&values)[N]) {
#pragma unroll
    for (int half = N / 2; half > 0; half /= 2) {
        const bool upper = lane_id() & half * 32 / N;
#pragma unroll
        for (int i = 0; i < N / 2; ++i) {
            if (i >= half) break;
            const float sent = upper ? values[i] : values[i + half];
            const float kept = upper ? values[i + half] : values[i];
            values[i] = kept + __shfl_xor_sync(FULL_WARP, sent, half * 32 / N);
        }
    }
    return values[0];
}

// Sums over the thread block. Every thread must call this, and every thread gets the total.
DEVICE float block_sum(float value) {
    __shared__ float of_warp[32];
    value = warp_sum(value);
    __syncthreads();
    if (lane_id() == 0) of_warp[warp_id()] = value;
    __syncthreads();
    return warp_sum(lane_id() < int(blockDim.x / 32) ? of_warp[lane_id()] : 0.0f);
}

// One token of a step.
struct SHARED_WITH_HOST Row {
    u32 slot;               // where its sequence's state is
    u32 index;              // tokens before it in the sequence
    u32 offset;             // rows before it in its run
    u32 run_rows;           // rows in its run
    u32 drafts;             // how many of its run's last rows are draft tokens, which may be rejected
    u32 accepted;           // accepted drafts of the previous step that the DeltaNet state lacks
    u32 position[3];        // for M-RoPE: time, image row and image column
    u32 block_position[3];  // the position of the first token of its indexer block
};

// The last few values of a per-token vector, such as a convolution's input. Each sequence has a ring buffer,
// indexed by the token's index. The ring is one decode run longer than its readers look back, so some rows of
// a run can write it while others still read.
struct SHARED_WITH_HOST History {
    float* ring;  // [slot][length][width]
    u32 width;
    u32 length;

    DEVICE float* at(u32 slot, u32 index) const {
        return ring + (u64(slot) * length + index % length) * width;
    }

    // Returns the value in `column` of the token `back` places before `row`, or zero before the start of the
    // sequence. `current` points at the row's own value in the step's buffer, whose rows are `stride` apart.
    DEVICE float earlier(const Row& row, const float* current, u32 stride, u32 column, u32 back) const {
        if (back <= row.offset) return *(current - u64(back) * stride);
        return back > row.index ? 0.0f : at(row.slot, row.index - back)[column];
    }
};

// The block table of paged attention.
struct SHARED_WITH_HOST PageTable {
    const u32* pages;  // [slot][stride]; null if the cells are one sequence's tokens in order
    u32 stride;

    // Returns the cell that holds token `index` of the sequence in `slot`.
    DEVICE u32 cell(u32 slot, u32 index) const {
        return pages ? pages[slot * stride + index / PAGE_TOKENS] * PAGE_TOKENS + index % PAGE_TOKENS : index;
    }
};

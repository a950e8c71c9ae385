// Top-k selection by radix select, with one thread block of SELECT_THREADS.
#pragma once
#include "common.cuh"

constexpr int SELECT_THREADS = 512;

struct Threshold {
    u32 key;
    u32 ties;  // how many keys equal to it are chosen
};

// Finds the `count`th largest of `size` keys, with histograms of 11, 11 and 10 bits.
// `key_at(i)` returns key i.
template <typename KeyAt> DEVICE Threshold find_threshold(KeyAt key_at, u32 size, u32 count) {
    constexpr int BINS = 2048;
    constexpr int OWN = BINS / SELECT_THREADS;
    __shared__ u32 bins[BINS];
    __shared__ u32 of_warp[SELECT_THREADS / 32];
    __shared__ Threshold found;
    Threshold threshold = {0, count};
    u32 known_bits = 0;
    for (int shift = 21; shift > -11; shift -= 11) {
        const int low = max(shift, 0);
        const u32 mask = shift < 0 ? 1023 : BINS - 1;
        for (int i = 0; i < OWN; ++i) bins[threadIdx.x + i * SELECT_THREADS] = 0;
        __syncthreads();
#pragma unroll 8
        for (u32 at = threadIdx.x; at < size; at += SELECT_THREADS) {
            const u32 key = key_at(at);
            if ((key & known_bits) == threshold.key) atomicAdd(&bins[key >> low & mask], 1u);
        }
        __syncthreads();
        // Thread 0 owns the highest bins, so a prefix sum counts the keys above each bin.
        const int top = BINS - 1 - threadIdx.x * OWN;
        u32 own = 0;
        for (int i = 0; i < OWN; ++i) own += bins[top - i];
        u32 through = own;
        for (int distance = 1; distance < 32; distance *= 2) {
            const u32 before = __shfl_up_sync(FULL_WARP, through, distance);
            if (lane_id() >= distance) through += before;
        }
        if (lane_id() == 31) of_warp[warp_id()] = through;
        __syncthreads();
        u32 above = through - own + warp_sum(i32(lane_id() < warp_id() ? of_warp[lane_id()] : 0));
        for (int i = 0; i < OWN; above += bins[top - i++]) {
            if (above < threshold.ties && threshold.ties <= above + bins[top - i]) {
                found = {threshold.key | u32(top - i) << low, threshold.ties - above};
            }
        }
        __syncthreads();
        threshold = found;
        known_bits |= mask << low;
    }
    return threshold;
}

// Calls `emit(rank, index)` for each of the `count` largest keys, where `count <= size`. The ranks are in the
// order of the indices. Of equal keys, those with lower indices are chosen. Every thread must call this.
template <typename KeyAt, typename Emit>
DEVICE void select_largest(KeyAt key_at, u32 size, u32 count, Emit emit) {
    __shared__ uint2 of_warp[SELECT_THREADS / 32];
    const Threshold threshold = find_threshold(key_at, size, count);
    const u32 share = (size + SELECT_THREADS - 1) / SELECT_THREADS * 32;
    const u32 begin = min(warp_id() * share, size);
    const u32 end = min(begin + share, size);
    i32 greater = 0;
    i32 equal = 0;
#pragma unroll 4
    for (u32 at = begin + lane_id(); at < end; at += 32) {
        const u32 key = key_at(at);
        greater += key > threshold.key;
        equal += key == threshold.key;
    }
    greater = warp_sum(greater);
    equal = warp_sum(equal);
    if (lane_id() == 0) of_warp[warp_id()] = make_uint2(greater, equal);
    __syncthreads();
    const uint2 earlier = lane_id() < warp_id() ? of_warp[lane_id()] : make_uint2(0, 0);
    u32 greater_before = warp_sum(i32(earlier.x));
    u32 equal_before = warp_sum(i32(earlier.y));
    const u32 lower_lanes = (1u << lane_id()) - 1;
    for (u32 first = begin; first < end; first += 32) {
        const u32 at = first + lane_id();
        const u32 key = key_at(min(at, end - 1));
        const bool is_greater = at < end && key > threshold.key;
        const bool is_equal = at < end && key == threshold.key;
        const u32 greater_lanes = __ballot_sync(FULL_WARP, is_greater);
        const u32 equal_lanes = __ballot_sync(FULL_WARP, is_equal);
        const u32 ties = equal_before + __popc(equal_lanes & lower_lanes);
        if (is_greater || (is_equal && ties < threshold.ties)) {
            emit(greater_before + __popc(greater_lanes & lower_lanes) + min(ties, threshold.ties), at);
        }
        greater_before += __popc(greater_lanes);
        equal_before += __popc(equal_lanes);
    }
    __syncthreads();
}

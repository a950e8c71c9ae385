// The choice of a row's experts from its router's logits.
//
// EXPERTS, USED.
#pragma once
#include "common.cuh"

// Of decode rows in a step.
constexpr int MAX_ROWS = 32, MAX_USES = MAX_ROWS * USED;

// A warp picks a row's experts, best first, with their softmax weights.
DEVICE void pick_experts(const float* logits, u32* experts, float* weights) {
    constexpr int OWN = ceil_div(EXPERTS, 32), OWN_PICKS = ceil_div(USED, 32);
    u32 keys[OWN];
#pragma unroll
    for (int i = 0, expert = lane_id(); i < OWN; ++i, expert += 32)
        keys[i] = expert < EXPERTS ? max(order_key(logits[expert]), 1u) : 0;
    float picked[OWN_PICKS] = {}, best = 0.0f;
#pragma unroll 1
    for (int rank = 0; rank < USED; ++rank) {
        u32 own_key = 0, own_index = 0;
#pragma unroll
        for (int i = 0; i < OWN; ++i) {
            if (keys[i] > own_key) own_key = keys[i], own_index = i;
        }
        const u32 key = warp_max(own_key), own_expert = 32 * own_index + lane_id();
        const u32 expert = ~warp_max(own_key == key ? ~own_expert : 0u);
#pragma unroll
        for (int i = 0; i < OWN; ++i) keys[i] = expert == u32(32 * i + lane_id()) ? 0 : keys[i];
        if (rank == 0) best = from_order_key(key);
        if (lane_id() == rank % 32)
            experts[rank] = expert,
            picked[OWN_PICKS == 1 ? 0 : rank / 32] = __expf(from_order_key(key) - best);
    }
    float total = 0.0f;
#pragma unroll
    for (int i = 0; i < OWN_PICKS; ++i) total += picked[i];
    total = warp_sum(total);
#pragma unroll
    for (int i = 0, rank = lane_id(); i < OWN_PICKS; ++i, rank += 32) {
        if (rank < USED) weights[rank] = __fdividef(picked[i], total);
    }
}

// Top-k selection of a row's experts from the router's logits.
//
// Constants:
//   EXPERTS: the experts in a layer.
//   USED: the experts that each row is routed to, the k of top-k.
//   SIGMOID_SCALE: the `scale` of varve-device's `Routing::Sigmoid`, or 0 for `Routing::Softmax`.
#pragma once
#include "common.cuh"

// The most decode rows in a step.
constexpr int MAX_ROWS = 32;
constexpr int MAX_USES = MAX_ROWS * USED;

// A warp writes a row's USED best experts, best first, and their weights. Of experts with equal scores, the
// lower one wins. `biases` may be null, and only a sigmoid has them.
DEVICE void pick_experts(const float* logits, const float* biases, u32* experts, float* weights) {
    constexpr bool IS_SIGMOID = SIGMOID_SCALE != 0.0f;
    const auto score_of = [&](int expert) {
        return IS_SIGMOID ? sigmoid(logits[expert]) + (biases ? biases[expert] : 0.0f) : logits[expert];
    };
    constexpr int OWN = ceil_div(EXPERTS, 32);
    constexpr int OWN_PICKS = ceil_div(USED, 32);
    u32 keys[OWN];
#pragma unroll
    for (int i = 0, expert = lane_id(); i < OWN; ++i, expert += 32)
        keys[i] = expert < EXPERTS ? max(order_key(score_of(expert)), 1u) : 0;
    float picked[OWN_PICKS] = {};
    float best = 0.0f;
#pragma unroll 1
    for (int rank = 0; rank < USED; ++rank) {
        u32 own_key = 0;
        u32 own_index = 0;
#pragma unroll
        for (int i = 0; i < OWN; ++i) {
            if (keys[i] > own_key) {
                own_key = keys[i];
                own_index = i;
            }
        }
        const u32 key = warp_max(own_key);
        const u32 own_expert = 32 * own_index + lane_id();
        const u32 expert = ~warp_max(own_key == key ? ~own_expert : 0u);
#pragma unroll
        for (int i = 0; i < OWN; ++i) keys[i] = expert == u32(32 * i + lane_id()) ? 0 : keys[i];
        if (rank == 0) best = from_order_key(key);
        if (lane_id() == rank % 32) {
            experts[rank] = expert;
            picked[OWN_PICKS == 1 ? 0 : rank / 32] =
                IS_SIGMOID ? sigmoid(logits[expert]) : __expf(from_order_key(key) - best);
        }
    }
    float total = 0.0f;
#pragma unroll
    for (int i = 0; i < OWN_PICKS; ++i) total += picked[i];
    total = warp_sum(total);
    if constexpr (IS_SIGMOID) total = (total + 1e-20f) / SIGMOID_SCALE;
#pragma unroll
    for (int i = 0, rank = lane_id(); i < OWN_PICKS; ++i, rank += 32) {
        if (rank < USED) weights[rank] = __fdividef(picked[i], total);
    }
}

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

// The two best experts that a lane has left. A key of 0 stands for none, or for one that is not yet known.
struct BestTwo {
    u32 keys[2] = {};
    u32 indices[2] = {};

    // Bit i of `taken` says that key i has been picked. Of equal keys, the first wins.
    template <int N> DEVICE BestTwo(const u32 (&all)[N], u32 taken) {
#pragma unroll
        for (int i = 0; i < N; ++i) {
            const u32 key = taken >> i & 1 ? 0 : all[i];
            indices[1] = key > keys[0] ? indices[0] : key > keys[1] ? i : indices[1];
            indices[0] = key > keys[0] ? i : indices[0];
            keys[1] = max(keys[1], min(key, keys[0]));
            keys[0] = max(keys[0], key);
        }
    }

    DEVICE void drop_first() {
        keys[0] = keys[1];
        indices[0] = indices[1];
        keys[1] = 0;
    }
};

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
    static_assert(OWN <= 32, "`taken` has a bit for each of a lane's experts");
    u32 taken = 0;
    BestTwo own(keys, taken);
    bool is_used_up = false;
#pragma unroll 1
    for (int rank = 0; rank < USED; ++rank) {
        // Few lanes win twice, so most ranks need no search.
        if (__any_sync(FULL_WARP, is_used_up)) own = BestTwo(keys, taken);
        const u32 key = warp_max(own.keys[0]);
        const u32 own_expert = 32 * own.indices[0] + lane_id();
        const u32 expert = ~warp_max(own.keys[0] == key ? ~own_expert : 0u);
        if (expert == own_expert) {
            taken |= 1u << own.indices[0];
            own.drop_first();
        }
        is_used_up = expert == own_expert && own.keys[0] == 0;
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

// Finds the top-k logits of each row, so that sampling on the host does not need the whole vocabulary.
//
// `scan_logits` finds the maximum of each slice of SLICE tokens. The k best tokens must lie in the k slices
// with the best maxima, so `pick_candidates` searches only those.
// The host defines no constants for this file.
#include "select.cuh"

SHARED_WITH_HOST constexpr int MAX_CANDIDATES = 64;
constexpr int SLICE = 64;
constexpr int WARP_SLICES = 4;
constexpr int SCAN_THREADS = 256;
constexpr int WARP_TOKENS = SLICE * WARP_SLICES;
constexpr int BLOCK_TOKENS = WARP_TOKENS * SCAN_THREADS / 32;

struct SHARED_WITH_HOST CandidateRequest {
    u32 count;        // the k of top-k; 0 skips the row
    u32 adjustments;  // how many entries of `CandidateArgs::adjustments` the row uses
    u32 masked;       // whether the row has a grammar mask
};

// The repetition penalty and the additive bias of one token's logit.
struct SHARED_WITH_HOST Adjustment {
    u32 token;
    float repeat_penalty;
    float bias;
};

struct SHARED_WITH_HOST PickedCandidates {
    float log_total;  // the log-sum-exp of the logits before any adjustment or mask
    u32 tokens[MAX_CANDIDATES];
    float logits[MAX_CANDIDATES];
};

struct SHARED_WITH_HOST CandidateArgs {
    u64* stamp;
    float* logits;                     // [row][vocabulary]
    const CandidateRequest* requests;  // [row]
    const Adjustment* adjustments;     // [row][max_adjustments]
    const u32* masks;                  // [row][blocks * BLOCK_TOKENS / 32]: a set bit allows a token
    u32* slice_keys;                   // [row][blocks * BLOCK_TOKENS / SLICE]: `order_key` of the maximum
    float2* totals;                    // per warp: the largest logit, and the sum of exp(logit - largest)
    PickedCandidates* picked;          // [row]
    u32 vocabulary;
    u32 max_adjustments;
    u32 blocks;  // the thread blocks of `scan_logits` for one row
};

// Computes `totals`, applies the adjustments and the mask to the logits in place, and writes `slice_keys`.
// Grid: (blocks, rows).
KERNEL(scan_logits, SCAN_THREADS, 1, CandidateArgs) {
    await_predecessor(args.stamp);
    const u32 row = blockIdx.y;
    const u32 warp = (row * args.blocks + blockIdx.x) * (SCAN_THREADS / 32) + warp_id();
    const u32 first = blockIdx.x * BLOCK_TOKENS + warp_id() * WARP_TOKENS + lane_id();
    const CandidateRequest request = args.requests[row];
    if (request.count == 0) return;
    float* logits = args.logits + u64(row) * args.vocabulary;

    float values[WARP_TOKENS / 32];
    float largest = -3.402823466e38f;
    float total = 0.0f;
#pragma unroll
    for (int i = 0; i < WARP_TOKENS / 32; ++i) {
        values[i] = first + 32 * i < args.vocabulary ? logits[first + 32 * i] : minus_infinity();
        largest = fmaxf(largest, values[i]);
    }
    largest = warp_max(largest);
#pragma unroll
    for (int i = 0; i < WARP_TOKENS / 32; ++i) {
        // Zero times an infinity is NaN, so any logit that is not finite shows in the total.
        if (first + 32 * i < args.vocabulary) total += __expf(values[i] - largest) + 0.0f * values[i];
    }
    total = warp_sum(total);
    if (lane_id() == 0) args.totals[warp] = make_float2(largest, total);

    if (request.adjustments > 0 || request.masked) {
        __syncthreads();
        for (u32 i = threadIdx.x; i < request.adjustments; i += SCAN_THREADS) {
            const Adjustment change = args.adjustments[row * args.max_adjustments + i];
            if (change.token / BLOCK_TOKENS != blockIdx.x || change.token >= args.vocabulary) continue;
            const float logit = logits[change.token];
            logits[change.token] =
                (logit > 0.0f ? __fdiv_rn(logit, change.repeat_penalty) : logit * change.repeat_penalty) +
                change.bias;
        }
        __syncthreads();
#pragma unroll
        for (int i = 0; i < WARP_TOKENS / 32; ++i) {
            if (first + 32 * i >= args.vocabulary) break;
            const bool banned =
                request.masked && !(args.masks[warp * (WARP_TOKENS / 32) + i] >> lane_id() & 1);
            if (banned) logits[first + 32 * i] = minus_infinity();
            values[i] = logits[first + 32 * i];
        }
    }
#pragma unroll
    for (int slice = 0; slice < WARP_SLICES; ++slice) {
        const u32 key = warp_max(max(order_key(values[2 * slice]), order_key(values[2 * slice + 1])));
        if (lane_id() == 0) args.slice_keys[warp * WARP_SLICES + slice] = key;
    }
}

// Writes each row's best tokens to `picked`, ordered by token id. Grid: rows.
KERNEL(pick_candidates, SELECT_THREADS, 1, CandidateArgs) {
    __shared__ u32 slices[MAX_CANDIDATES];
    __shared__ u32 keys[MAX_CANDIDATES * SLICE];
    await_predecessor(args.stamp);
    const u32 row = blockIdx.x;
    const u32 count = args.requests[row].count;
    if (count == 0) return;
    const u32 warps = args.blocks * (SCAN_THREADS / 32);
    const u32 all_slices = warps * WARP_SLICES;
    const u32 kept_slices = min(count, all_slices);
    const u32* slice_keys = args.slice_keys + row * all_slices;
    select_largest([&](u32 at) { return slice_keys[at]; }, all_slices, kept_slices,
                   [&](u32 rank, u32 at) { slices[rank] = at; });

    const auto token_at = [&](u32 at) { return slices[at / SLICE] * SLICE + at % SLICE; };
    for (u32 at = threadIdx.x; at < kept_slices * SLICE; at += SELECT_THREADS) {
        keys[at] =
            order_key(token_at(at) < args.vocabulary ? args.logits[u64(row) * args.vocabulary + token_at(at)]
                                                     : minus_infinity());
    }
    PickedCandidates& picked = args.picked[row];
    select_largest([&](u32 at) { return keys[at]; }, kept_slices * SLICE, count,
                   [&](u32 rank, u32 at) {
                       picked.tokens[rank] = token_at(at);
                       picked.logits[rank] = from_order_key(keys[at]);
                   });

    const float2* totals = args.totals + row * warps;
    float largest = -3.402823466e38f;
    float total = 0.0f;
#pragma unroll 8
    for (u32 at = lane_id(); at < warps; at += 32) largest = fmaxf(largest, totals[at].x);
    largest = warp_max(largest);
    for (u32 at = threadIdx.x; at < warps; at += SELECT_THREADS)
        total = fmaf(totals[at].y, __expf(totals[at].x - largest), total);
    total = block_sum(total);
    if (threadIdx.x == 0) picked.log_total = largest + logf(total);
}

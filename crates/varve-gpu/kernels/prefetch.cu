// Brings the likeliest misses of the next layer over PCIe while the GPU works on dense weights.
//
// Both kernels run on a branch beside the step's others and leave no stamp, so a profile charges a wait for
// them to the kernel before it.
//
// EXPERTS, USED.
#include "expert_cache.cuh"
#include "routing.cuh"

constexpr int GUESS_THREADS = 512;

struct SHARED_WITH_HOST GuessArgs {
    u64* stamp;
    const float* logits;  // of the next layer's router on this layer's input
    const u32* step;
    Prefetches* prefetches;
    CacheTable cache;
    SlotPool pool;  // of the next layer, like `first_expert`
    u32 first_expert;
    u32 wanted;
    u32 rows;
};

// Gives slots to the uncached experts that the rows rank highest. One block.
KERNEL(guess_misses, GUESS_THREADS, 1, GuessArgs) {
    __shared__ u32 votes[EXPERTS], chosen[MAX_USES], miss_count;
    __shared__ float weights[MAX_USES];
    __shared__ u16 misses[MAX_USES], ranked[MAX_PREFETCHES];
    for (u32 expert = threadIdx.x; expert < EXPERTS; expert += GUESS_THREADS) votes[expert] = 0;
    if (threadIdx.x < MAX_PREFETCHES) args.prefetches->list[threadIdx.x].to = nullptr;
    if (threadIdx.x == 0) miss_count = 0;
    __syncthreads();

    for (u32 row = warp_id(); row < args.rows; row += GUESS_THREADS / 32) {
        pick_experts(args.logits + row * EXPERTS, chosen + row * USED, weights + row * USED);
        for (u32 rank = lane_id(); rank < USED; rank += 32) {
            const u32 expert = chosen[row * USED + rank], numbered = args.first_expert + expert;
            const bool is_first = atomicAdd(&votes[expert], USED - rank) == 0;
            if (is_first && args.cache.slot_of[numbered] == NOWHERE && args.cache.host_address[numbered])
                misses[atomicAdd(&miss_count, 1u)] = expert;
        }
    }
    __syncthreads();
    const u32 wanted = min(args.wanted, miss_count);
    for (u32 at = threadIdx.x; at < miss_count; at += GUESS_THREADS) {
        const u32 expert = misses[at];
        u32 rank = 0;
        for (u32 i = 0; i < miss_count; ++i) {
            const u32 other = misses[i];
            rank += votes[other] > votes[expert] || (votes[other] == votes[expert] && other < expert);
        }
        if (rank < wanted) ranked[rank] = expert;
    }
    __syncthreads();

    // This layer's experts, which are numbered just before the next one's, are being read meanwhile.
    const auto in_use = [&](u32 owner) {
        const u32 expert = owner - args.first_expert;
        return expert < EXPERTS ? votes[expert] != 0 : expert + EXPERTS < EXPERTS;
    };
    static_assert(MAX_PREFETCHES <= GUESS_THREADS / 32);
    const u32 rank = warp_id(), now = *args.step;
    if (rank >= wanted) return;
    const Victim victim =
        find_victim(args.cache, args.pool, now, now * 241 + args.first_expert, rank, wanted, in_use);
    if (lane_id() != 0 || victim.slot == NOWHERE) return;
    const u32 expert = ranked[rank], numbered = args.first_expert + expert;
    give_slot(args.cache, victim.slot, numbered);
    args.prefetches->list[rank] = {args.cache.host_address[numbered], args.cache.slot_address[victim.slot],
                                   expert};
}

struct SHARED_WITH_HOST PrefetchArgs {
    u64* stamp;
    const Prefetches* prefetches;
    u32 wanted;
    u32 vectors;  // of 16 bytes, in an expert
};

// 32 blocks have 256 KiB in flight, which keeps the PCIe link busy and leaves the GPU to the dense kernels.
KERNEL(prefetch_experts, 128, 1, PrefetchArgs) {
    constexpr u32 IN_FLIGHT = 4;
    const u32 threads = gridDim.x * blockDim.x;
    for (u32 rank = 0; rank < args.wanted; ++rank) {
        const Prefetch prefetch = args.prefetches->list[rank];
        if (!prefetch.to) continue;
        const uint4* from = reinterpret_cast<const uint4*>(prefetch.from);
        for (u32 first = blockIdx.x * blockDim.x + threadIdx.x; first < args.vectors;
             first += IN_FLIGHT * threads) {
            uint4 values[IN_FLIGHT];
#pragma unroll
            for (u32 i = 0, at = first; i < IN_FLIGHT; ++i, at += threads) {
                if (at < args.vectors) values[i] = __ldg(from + at);
            }
#pragma unroll
            for (u32 i = 0, at = first; i < IN_FLIGHT; ++i, at += threads) {
                if (at < args.vectors) reinterpret_cast<uint4*>(prefetch.to)[at] = values[i];
            }
        }
    }
}

// Prefetches the next layer's likeliest cache misses over PCIe, while the GPU works on dense weights.
//
// Both kernels run on a side branch of the CUDA graph and write no stamp, so a profile charges any wait for
// them to the kernel before that wait.
//
// routing.cuh lists the constants.
#include "expert_cache.cuh"
#include "routing.cuh"

constexpr int GUESS_THREADS = 512;

struct SHARED_WITH_HOST GuessArgs {
    u64* stamp;
    const float* logits;  // [row][EXPERTS]: the next layer's router applied to this layer's input
    const u32* step;      // points at `Policy::step`
    Prefetches* prefetches;
    CacheTable cache;
    SlotPool pool;     // the next layer's slots
    u32 first_expert;  // the number of the next layer's first expert
    u32 wanted;        // the most experts to prefetch
    u32 rows;
};

// Predicts the next layer's routing, gives slots to the uncached experts that the rows rank highest, and
// lists them in `prefetches`. Grid: one block.
KERNEL(guess_misses, GUESS_THREADS, 1, GuessArgs) {
    __shared__ u32 votes[EXPERTS];
    __shared__ u32 chosen[MAX_USES];
    __shared__ u32 miss_count;
    __shared__ float weights[MAX_USES];
    __shared__ u16 misses[MAX_USES];
    __shared__ u16 ranked[MAX_PREFETCHES];
    for (u32 expert = threadIdx.x; expert < EXPERTS; expert += GUESS_THREADS) votes[expert] = 0;
    if (threadIdx.x < MAX_PREFETCHES) args.prefetches->list[threadIdx.x].to = nullptr;
    if (threadIdx.x == 0) miss_count = 0;
    __syncthreads();

    for (u32 row = warp_id(); row < args.rows; row += GUESS_THREADS / 32) {
        pick_experts(args.logits + row * EXPERTS, chosen + row * USED, weights + row * USED);
        for (u32 rank = lane_id(); rank < USED; rank += 32) {
            const u32 expert = chosen[row * USED + rank];
            const u32 global_id = args.first_expert + expert;
            const bool is_first = atomicAdd(&votes[expert], USED - rank) == 0;
            if (is_first && args.cache.slot_of[global_id] == NOWHERE && args.cache.host_address[global_id])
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

    // The predicted experts must not be evicted. Nor must this layer's, which other kernels are reading;
    // their numbers come just before `first_expert`, so the subtraction wraps around for them.
    const auto in_use = [&](u32 owner) {
        const u32 expert = owner - args.first_expert;
        return expert < EXPERTS ? votes[expert] != 0 : expert + EXPERTS < EXPERTS;
    };
    static_assert(MAX_PREFETCHES <= GUESS_THREADS / 32);
    const u32 rank = warp_id();
    const u32 now = *args.step;
    if (rank >= wanted) return;
    const Victim victim =
        find_victim(args.cache, args.pool, now, now * 241 + args.first_expert, rank, wanted, in_use);
    if (lane_id() != 0 || victim.slot == NOWHERE) return;
    const u32 expert = ranked[rank];
    const u32 global_id = args.first_expert + expert;
    give_slot(args.cache, victim.slot, global_id);
    args.prefetches->list[rank] = {args.cache.host_address[global_id], args.cache.slot_address[victim.slot],
                                   expert};
}

struct SHARED_WITH_HOST PrefetchArgs {
    u64* stamp;
    const Prefetches* prefetches;
    u32 wanted;   // the entries of `prefetches` to look at
    u32 vectors;  // the size of an expert, in units of 16 bytes
};

// Copies the listed experts into their slots. Grid: any. With 32 blocks, 256 KiB are in flight, which
// saturates PCIe and leaves most SMs to the dense kernels.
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

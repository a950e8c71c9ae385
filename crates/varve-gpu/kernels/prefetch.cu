// Prefetches the next layer's likeliest cache misses over PCIe, while the GPU works on dense weights.
// The copying goes on until `route` stops it, so PCIe is kept busy for as long as those take on any GPU.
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
    const float* biases;  // see `pick_experts`
    const u32* step;      // points at `Policy::step`
    Prefetches* prefetches;
    CacheTable cache;
    SlotPool pool;     // the next layer's slots
    u32 first_expert;  // the number of the next layer's first expert
    u32 wanted;        // the most experts to prefetch
    u32 rows;
};

// Predicts the next layer's routing, empties slots for the uncached experts that the rows rank highest, and
// lists them in `prefetches`. Grid: one block.
KERNEL(guess_misses, GUESS_THREADS, 1, GuessArgs) {
    __shared__ u32 votes[EXPERTS];
    __shared__ u32 chosen[MAX_USES];
    __shared__ u32 miss_count;
    __shared__ float weights[MAX_USES];
    __shared__ u16 misses[MAX_USES];
    __shared__ u16 ranked[MAX_PREFETCHES];
    for (u32 expert = threadIdx.x; expert < EXPERTS; expert += GUESS_THREADS) votes[expert] = 0;
    if (threadIdx.x == 0) miss_count = 0;
    __syncthreads();

    for (u32 row = warp_id(); row < args.rows; row += GUESS_THREADS / 32) {
        pick_experts(args.logits + row * EXPERTS, args.biases, chosen + row * USED, weights + row * USED);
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
    if (threadIdx.x == 0) {
        args.prefetches->count = wanted;
        args.prefetches->chunks = 0;
    }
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
    if (lane_id() != 0) return;
    const u32 expert = ranked[rank];
    u8* to = nullptr;
    if (victim.slot != NOWHERE) {
        evict(args.cache, victim.slot);
        args.cache.owner[victim.slot] = NOWHERE;
        to = args.cache.slot_address[victim.slot];
    }
    args.prefetches->list[rank] = {args.cache.host_address[args.first_expert + expert], to, expert,
                                   victim.slot};
}

struct SHARED_WITH_HOST PrefetchArgs {
    u64* stamp;
    Prefetches* prefetches;
    u32 expert_bytes;
};

// Copies the listed experts into their slots, in order. Each warp takes the next chunk and always finishes
// it, so what has been copied is a prefix of the list. Grid: any; it decides how many bytes are in flight.
KERNEL(prefetch_experts, 128, 1, PrefetchArgs) {
    constexpr u32 IN_FLIGHT = PREFETCH_CHUNK_BYTES / 16 / 32;
    const u32 chunks_each = ceil_div(args.expert_bytes, PREFETCH_CHUNK_BYTES);
    const u32 all_chunks = args.prefetches->count * chunks_each;
    const u32 vectors = args.expert_bytes / 16;
    while (true) {
        const u32 chunk =
            __shfl_sync(FULL_WARP, lane_id() == 0 ? atomicAdd(&args.prefetches->chunks, 1u) : 0, 0);
        if (chunk >= all_chunks) return;
        const Prefetch prefetch = args.prefetches->list[chunk / chunks_each];
        if (!prefetch.to) continue;
        const u32 first = chunk % chunks_each * (PREFETCH_CHUNK_BYTES / 16) + lane_id();
        uint4 values[IN_FLIGHT];
#pragma unroll
        for (u32 i = 0, at = first; i < IN_FLIGHT; ++i, at += 32) {
            if (at < vectors) values[i] = __ldg(reinterpret_cast<const uint4*>(prefetch.from) + at);
        }
#pragma unroll
        for (u32 i = 0, at = first; i < IN_FLIGHT; ++i, at += 32) {
            if (at < vectors) reinterpret_cast<uint4*>(prefetch.to)[at] = values[i];
        }
    }
}

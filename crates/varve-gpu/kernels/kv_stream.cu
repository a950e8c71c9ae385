// KV streaming: copies the blocks that sparse attention has selected from host memory into VRAM.
//
// The slots in VRAM are replaced by the CLOCK algorithm. One thread block runs it, and takes the rows in
// order, so the same steps always give the same hits.
//
// Constants, besides those of attention.cuh:
//   PLACE_THREADS: the block size of `place_blocks`.
#include "attention.cuh"

constexpr int ROW_BLOCKS = BUDGET_BLOCKS + 1;
constexpr int BLOCK_VECTORS = BLOCK_TOKENS * CELL_BYTES / 16;

// What `Streaming::clock` points at. It starts as zeros.
struct Clock {
    u32 tick;     // counts the launches of `place_blocks`
    u32 hand;     // the next slot to consider for eviction
    u32 fetches;  // the length of `Streaming::fetches`
    u32 padding;
    struct {
        u32 block;  // the cached block plus one; stale unless `slot_of` points back at this slot
        u32 used;   // the tick of the last use, until the hand clears it
    } slots[1];     // really `Streaming::slots` long
};

struct Count {
    u32 before;  // in the threads before this one
    u32 all;
};

// Counts the threads of the block for which `holds` is true. Every thread must call this.
DEVICE Count count_threads(bool holds) {
    __shared__ u32 of_warp[32];
    const u32 lanes = __ballot_sync(FULL_WARP, holds);
    __syncthreads();
    if (lane_id() == 0) of_warp[warp_id()] = __popc(lanes);
    __syncthreads();
    const i32 own = lane_id() < PLACE_THREADS / 32 ? of_warp[lane_id()] : 0;
    return {u32(warp_sum(lane_id() < warp_id() ? own : 0) + __popc(lanes & ((1u << lane_id()) - 1))),
            u32(warp_sum(own))};
}

// Finds up to `wanted` slots that this step does not use, and returns how many.
template <typename Slot>
DEVICE u32 find_victims(Slot* slots, u32 size, u32 tick, u32& hand, u32 wanted, u32* victims) {
    __shared__ u32 last_taken;
    const u32 window = min(size, u32(PLACE_THREADS));
    u32 found = 0;
    for (u32 scanned = 0; found < wanted && scanned < 2 * size; scanned += window) {
        const u32 slot = (hand + threadIdx.x) % size;
        const u32 used = threadIdx.x < window ? slots[slot].used : tick;
        const Count free = count_threads(used == 0);
        if (used == 0 && found + free.before < wanted) {
            victims[found + free.before] = slot;
            slots[slot].used = tick;
            if (found + free.before + 1 == wanted) last_taken = threadIdx.x;
        }
        found = min(found + free.all, wanted);
        __syncthreads();
        const u32 passed = found == wanted ? last_taken + 1 : window;
        if (threadIdx.x < passed && used != 0 && used != tick) slots[slot].used = 0;
        hand = (hand + passed) % size;
        __syncthreads();
    }
    return found;
}

// Decode: finds a slot for each block that a row attends to, and writes `placed` and `fetches`. If a block
// gets no slot, `attend` reads it from host memory. Grid: one block.
KERNEL(place_blocks, PLACE_THREADS, 1, AttentionArgs) {
    __shared__ u32 victims[PLACE_THREADS];
    const Streaming& stream = args.streaming;
    Clock& clock = *reinterpret_cast<Clock*>(stream.clock);
    auto* slots = clock.slots;
    const u32 tick = max(clock.tick + 1, 1u);
    u32 hand = clock.hand;
    u32 fetches = 0;
    await_predecessor(args.stamp);

    const auto blocks_of = [&](u32 index) {
        return u32(ceil_div(visible_tokens(args.rows[index]), BLOCK_TOKENS));
    };
    for (u32 index = 0; index < args.batch_rows; ++index) {
        for (u32 at = threadIdx.x; at < blocks_of(index); at += PLACE_THREADS) {
            const u32 cell = visible_cell(args, args.rows[index], index, at * BLOCK_TOKENS);
            const u32 slot = stream.slot_of[cell / BLOCK_TOKENS];
            stream.placed[index * ROW_BLOCKS + at] = cell;
            if (slot != 0) slots[slot - 1].used = tick;
        }
    }
    for (u32 index = 0; index < args.batch_rows; ++index) {
        const u32 blocks = blocks_of(index);
        for (u32 first = 0; first < blocks; first += PLACE_THREADS) {
            __syncthreads();
            u32& placed = stream.placed[index * ROW_BLOCKS + min(first + threadIdx.x, blocks - 1)];
            const bool is_seen = first + threadIdx.x < blocks;
            const u32 block = is_seen ? placed / BLOCK_TOKENS : 0;
            u32 slot = stream.slot_of[block];
            const Count misses = count_threads(is_seen && slot == 0);
            const u32 found = find_victims(slots, stream.slots, tick, hand, misses.all, victims);
            if (is_seen && slot == 0 && misses.before < found) {
                slot = victims[misses.before] + 1;
                const u32 old = slots[slot - 1].block;
                if (old != 0 && stream.slot_of[old - 1] == slot) stream.slot_of[old - 1] = 0;
                slots[slot - 1].block = block + 1;
                stream.slot_of[block] = slot;
                stream.fetches[fetches + misses.before] = make_uint2(block, slot - 1);
            }
            if (is_seen) placed = slot != 0 ? (slot - 1) * BLOCK_TOKENS : placed | ON_HOST;
            fetches += found;
            if (threadIdx.x != 0) continue;
            const u32 seen = min(blocks - first, u32(PLACE_THREADS));
            atomicAdd(&stream.counts[3 * index], seen);
            atomicAdd(&stream.counts[3 * index + 1], seen - misses.all);
            atomicAdd(&stream.counts[3 * index + 2], misses.all * BLOCK_VECTORS * 16);
        }
    }
    if (threadIdx.x == 0) {
        clock.tick = tick;
        clock.hand = hand;
        clock.fetches = fetches;
    }
}

constexpr int COPY_THREADS = 128;

template <int VECTORS> DEVICE void copy_cells(u8* to, const u8* from) {
    constexpr int BATCH = 4;  // loads in flight per thread
    for (int first = threadIdx.x; first < VECTORS; first += BATCH * COPY_THREADS) {
        uint4 vectors[BATCH] = {};
#pragma unroll
        for (int i = 0, at = first; i < BATCH; ++i, at += COPY_THREADS) {
            if (at < VECTORS) vectors[i] = reinterpret_cast<const uint4*>(from)[at];
        }
#pragma unroll
        for (int i = 0, at = first; i < BATCH; ++i, at += COPY_THREADS) {
            if (at < VECTORS) reinterpret_cast<uint4*>(to)[at] = vectors[i];
        }
    }
}

// Decode: copies the blocks that `place_blocks` has listed into their slots. Grid: any.
KERNEL(fetch_blocks, COPY_THREADS, 1, AttentionArgs) {
    await_predecessor(args.stamp);
    const u32 fetches = reinterpret_cast<const Clock*>(args.streaming.clock)->fetches;
    for (u32 at = blockIdx.x; at < fetches; at += gridDim.x) {
        const uint2 fetch = args.streaming.fetches[at];
        copy_cells<BLOCK_VECTORS>(args.cells + u64(fetch.y) * BLOCK_VECTORS * 16,
                                  args.streaming.on_host(fetch.x * BLOCK_TOKENS));
    }
}

// Prefill: copies one whole sequence from host memory to `cells`, because the rows of a chunk together select
// nearly every block. Grid: the sequence's pages.
KERNEL(gather_pages, COPY_THREADS, 1, AttentionArgs) {
    await_predecessor(args.stamp);
    const u32 index = blockIdx.x * PAGE_TOKENS;
    const u32 cell = args.pages.cell(args.rows[args.first_row].slot, index);
    copy_cells<PAGE_TOKENS * CELL_BYTES / 16>(args.cells + u64(index) * CELL_BYTES,
                                              args.streaming.on_host(cell));
}

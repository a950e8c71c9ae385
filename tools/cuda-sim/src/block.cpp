// The scheduler. A fibre runs until it must wait, and then switches straight to the next ready one.
// Blocks, warps and lanes go upwards in some launches and downwards in others, to expose missing barriers.
#include "block.h"

#include <sched.h>
#include <time.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <vector>

#include "driver.h"
#include "fibre.h"

namespace sim {

__thread Place place __attribute__((tls_model("initial-exec")));

namespace {

constexpr size_t STACK_BYTES = 256 << 10;

struct AsyncCopy {
    void* to;
    u8 bytes[16];
    u32 group;
};

struct Fibre {
    GuardedPages stack{STACK_BYTES};
    std::vector<AsyncCopy> copies;
    u32 committed_groups = 0;
};

// Each field but the arrays is a set of lanes.
struct Warp {
    u32 ready, meeting, at_barrier, paused, ended;
    u32 masks[32];
    Combine combines[32];
    void* requests[32];
};

struct Block {
    const Grid* grid = nullptr;
    bool downwards = false, timed_out = false;
    // When the kernel began to wait for the host; 0 if it has not.
    u64 wait_start_ns = 0;
    u32 launches = 0, warp_count = 0, living = 0, at_barrier = 0, flags = 0, last_flags = 0;
    Warp warps[MAX_THREADS / 32];
    Registers host, registers[MAX_THREADS];
    std::vector<std::unique_ptr<Fibre>> fibres;
    GuardedPages dynamic_shared{MAX_SHARED_BYTES};
    // With `CUDA_SIM_STALE_HOST_MEMORY`: what the kernel first read from each word on the host.
    std::map<const u32*, u32> stale_words;
};

__thread Block* block __attribute__((tls_model("initial-exec")));

// Abandons a kernel that has waited too long for the host. The simulator's own speed says nothing about a GPU's, so
// only waiting counts.
void check_watchdog(Block& b) {
    if (b.wait_start_ns == 0) b.wait_start_ns = clock_ns();
    if (clock_ns() - b.wait_start_ns <= watchdog_ns()) return;
    b.timed_out = true;
    switch_stacks(b.registers[place.thread.x], b.host);
}

// Finds a warp with a ready lane when the current one has none.
u32 find_ready_warp(Block& b) {
    u32 paused = 0, meeting = 0;
    for (u32 step = 0; step < b.warp_count; step++) {
        const u32 index = b.downwards ? b.warp_count - 1 - step : step;
        if (b.warps[index].ready) return index;
        paused |= b.warps[index].paused;
        meeting += __builtin_popcount(b.warps[index].meeting);
    }
    if (!paused)
        fault("deadlock: %u threads wait at a barrier and %u for lanes of their warp", b.at_barrier, meeting);
    check_watchdog(b);
    sched_yield();
    for (u32 index = 0; index < b.warp_count; index++) std::swap(b.warps[index].ready, b.warps[index].paused);
    return find_ready_warp(b);
}

inline __attribute__((always_inline)) void run_next(Block& b, Registers& from, u32 warp_index) {
    if (!b.warps[warp_index].ready) warp_index = find_ready_warp(b);
    u32& ready = b.warps[warp_index].ready;
    const u32 lane = b.downwards ? 31 - __builtin_clz(ready) : __builtin_ctz(ready);
    ready &= ~(1u << lane);
    place.thread.x = warp_index * 32 + lane;
    switch_stacks(from, b.registers[place.thread.x]);
}

inline __attribute__((always_inline)) void suspend(Block& b) {
    run_next(b, b.registers[place.thread.x], place.thread.x / 32);
}

void open_barrier(Block& b) {
    for (u32 index = 0; index < b.warp_count; index++) {
        b.warps[index].ready |= b.warps[index].at_barrier;
        b.warps[index].at_barrier = 0;
    }
    b.last_flags = b.flags;
    b.at_barrier = b.flags = 0;
}

// Completes the operation that `lane` waits in, if all of its partners are in the same one.
void try_to_combine(Warp& warp, u32 lane) {
    const u32 mask = warp.masks[lane], lanes = mask & ~warp.ended;
    if (lanes & ~warp.meeting) return;
    u32 agreeing = 0;
    for (u32 other = 0; other < 32; other++)
        agreeing |= u32((warp.masks[other] == mask) & (warp.combines[other] == warp.combines[lane])) << other;
    if (lanes & ~agreeing) return;
    warp.combines[lane](warp.requests, lanes);
    warp.meeting &= ~lanes;
    warp.ready |= lanes;
}

[[noreturn]] void fibre_main() {
    Block& b = *block;
    const u32 thread = place.thread.x;
    Warp& warp = b.warps[thread / 32];
    for (Fibre& fibre = *b.fibres[thread];;) {
        b.grid->kernel->body(b.grid->args);
        fibre.copies.clear();
        warp.ended |= 1u << thread % 32;
        if (--b.living == 0) {
            switch_stacks(b.registers[thread], b.host);
            continue;
        }
        // Those who wait no longer wait for this thread.
        for (u32 lane = 0; warp.meeting && lane < 32; lane++)
            if (warp.meeting >> lane & 1) try_to_combine(warp, lane);
        if (b.at_barrier == b.living) open_barrier(b);
        suspend(b);
    }
}

void add_fibres(Block& b, u32 threads) {
    for (size_t thread = b.fibres.size(); thread < threads; thread++) {
        u8* end = b.fibres.emplace_back(std::make_unique<Fibre>())->stack.end();
        if (!end || !b.dynamic_shared.end()) fault("the host has no memory for the threads' stacks");
        // Stacks that all start on a page boundary would evict each other from the CPU's cache.
        const size_t stagger = thread % 64 * 5 * 64 % 4096;
        prepare_stack(b.registers[thread], end - stagger, STACK_BYTES - stagger, fibre_main);
    }
}

void run_block(Block& b) {
    const Grid& grid = *b.grid;
    memset(grid.static_shared, POISON, grid.static_shared_bytes);
    memset(place.dynamic_shared, POISON, grid.dynamic_shared_bytes);
    b.living = grid.threads;
    b.wait_start_ns = 0;
    for (u32 index = 0; index < b.warp_count; index++) {
        const u32 lanes = grid.threads - 32 * index;
        b.warps[index].ready = lanes >= 32 ? ~0u : (1u << lanes) - 1;
        b.warps[index].ended = ~b.warps[index].ready;
    }
    run_next(b, b.host, find_ready_warp(b));
}

}  // namespace

void run_grid(const Grid& grid) {
    static thread_local std::unique_ptr<Block> owner;
    if (!owner) {
        owner = std::make_unique<Block>();
        block = owner.get();
        catch_kernel_signals();
    }
    Block& b = *block;
    b.grid = &grid;
    b.stale_words.clear();
    // Parity has no period, so a kernel in a replayed graph meets both orders.
    b.downwards = __builtin_parity(b.launches++);
    b.warp_count = (grid.threads + 31) / 32;
    add_fibres(b, grid.threads);
    place.block_size = {grid.threads, 1, 1};
    place.grid_size = grid.blocks;
    place.dynamic_shared = b.dynamic_shared.end() - (grid.dynamic_shared_bytes + 15) / 16 * 16;
    const u64 width = grid.blocks.x, plane = width * grid.blocks.y, count = plane * grid.blocks.z;
    for (u64 step = 0; step < count; step++) {
        const u64 index = b.downwards ? count - 1 - step : step;
        place.block = {u32(index % width), u32(index % plane / width), u32(index / plane)};
        run_block(b);
        if (b.timed_out) {
            // Its fibres stand in the middle of the kernel, so they cannot be used again.
            owner.reset();
            block = nullptr;
            return time_out();
        }
    }
    b.grid = nullptr;
}

const Kernel* running_kernel() { return block && block->grid ? block->grid->kernel : nullptr; }

void meet(u32 mask, Combine combine, void* request) {
    Block& b = *block;
    const u32 lane = place.thread.x % 32;
    Warp& warp = b.warps[place.thread.x / 32];
    if (!(mask >> lane & 1)) fault("a warp operation's mask %#x leaves out the calling lane", mask);
    warp.masks[lane] = mask;
    warp.combines[lane] = combine;
    warp.requests[lane] = request;
    warp.meeting |= 1u << lane;
    if (!(mask & ~warp.ended & ~warp.meeting)) try_to_combine(warp, lane);
    suspend(b);
}

u32 barrier(bool flag) {
    Block& b = *block;
    b.flags += flag;
    b.warps[place.thread.x / 32].at_barrier |= 1u << place.thread.x % 32;
    if (++b.at_barrier == b.living) open_barrier(b);
    suspend(b);
    return b.last_flags;
}

void pause() {
    block->warps[place.thread.x / 32].paused |= 1u << place.thread.x % 32;
    suspend(*block);
}

u32 load_from_host(const u32* word) {
    static const bool is_stale = getenv("CUDA_SIM_STALE_HOST_MEMORY");
    const u32 value = __atomic_load_n(word, __ATOMIC_ACQUIRE);
    return is_stale ? block->stale_words.emplace(word, value).first->second : value;
}

u64 clock_ns() {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ull + now.tv_nsec;
}

// The target holds poison from the start of a copy to its wait, so both ends of the window are checked.
void copy_async16(void* shared, const void* global) {
    if ((size_t(shared) | size_t(global)) % 16)
        fault("misaligned copy_async16 from %p to %p", global, shared);
    Fibre& fibre = *block->fibres[place.thread.x];
    AsyncCopy& copy = fibre.copies.emplace_back(AsyncCopy{shared, {}, fibre.committed_groups});
    memcpy(copy.bytes, global, 16);
    memset(shared, POISON, 16);
}

void copy_async_commit() { block->fibres[place.thread.x]->committed_groups++; }

void copy_async_wait(u32 pending_groups) {
    Fibre& fibre = *block->fibres[place.thread.x];
    auto copy = fibre.copies.begin();
    for (; copy != fibre.copies.end() && fibre.committed_groups - copy->group > pending_groups; ++copy)
        memcpy(copy->to, copy->bytes, 16);
    fibre.copies.erase(fibre.copies.begin(), copy);
}

}  // namespace sim

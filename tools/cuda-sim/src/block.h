// Runs a grid on the calling host thread: one block at a time, one fibre per thread.
#pragma once

#include <cstddef>

#include "runtime.h"

namespace sim {

constexpr u32 MAX_THREADS = 1024;
constexpr u32 MAX_SHARED_BYTES = 99 << 10;
// NaN as a float and as a half, and an index far out of range.
constexpr int POISON = 0xff;

struct Grid {
    const Kernel* kernel;
    const void* args;
    uint3 blocks;
    u32 threads;
    u32 dynamic_shared_bytes;
    // This host thread's copy of the module's __shared__ variables.
    void* static_shared;
    size_t static_shared_bytes;
};

void run_grid(const Grid& grid);

// The kernel that this host thread is running, or null.
const Kernel* running_kernel();

// Computes the results of a warp-wide operation. Lane i's request is valid if bit i of `lanes` is set.
using Combine = void (*)(void* const* requests, u32 lanes);

// Waits for the lanes in `mask` that have not ended; the last to arrive calls `combine` for all.
void meet(u32 mask, Combine combine, void* request);

// Makes a bad access by a kernel on this host thread a `fault`.
void catch_kernel_signals();

}  // namespace sim

// Small kernels for testing launches, graphs and memory that the host shares.
#include "common.cuh"

struct Affine {
    const u32* in;
    u32* out;
    u32 factor, offset;
};

// out = in * factor + offset, over a grid of any shape.
KERNEL(affine, 256, 1, Affine) {
    let_next_kernel_start();
    wait_for_inputs();
    const u32 block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    const u32 i = block * blockDim.x + threadIdx.x;
    args.out[i] = args.in[i] * args.factor + args.offset;
}

// Passes `offset` through word `factor` of dynamic shared memory.
KERNEL(through_shared, 64, 1, Affine) {
    u32* words = reinterpret_cast<u32*>(dynamic_shared());
    if (threadIdx.x == 63) words[args.factor] = args.offset;
    __syncthreads();
    if (threadIdx.x == 0) *args.out = words[args.factor];
}

// Posts 1, waits up to `factor` milliseconds for an answer, and posts the answer plus `offset`.
KERNEL(ask_host, 32, 1, Affine) {
    if (threadIdx.x != 0) return;
    store_release_system(args.out, 1);
    const u64 deadline = clock_ns() + args.factor * 1000000ull;
    u32 answer;
    while ((answer = load_acquire_system(args.in)) == 0 && clock_ns() < deadline) pause_briefly();
    store_release_system(args.out, answer + args.offset);
}

// ---- Mistakes that the simulator must catch ----

KERNEL(deadlock, 32, 1, Affine) {
    if (threadIdx.x == 0) __syncthreads();
    else __syncwarp();
}

KERNEL(misaligned, 32, 1, Affine) { *reinterpret_cast<uint4*>(args.out) = load_streaming16(args.in + 1); }

KERNEL(overrun, 32, 1, Affine) { args.out[args.offset] = 0; }

KERNEL(unwritten, 32, 1, Affine) {
    __shared__ u32 word;
    __shared__ uint4 staged;
    if (args.factor) word = 0;
    staged.x = 0;
    copy_async16(&staged, args.in);
    args.out[0] = word;
    args.out[1] = *reinterpret_cast<u32*>(dynamic_shared());
    args.out[2] = staged.x;
}

// The kernels around the CPU's experts: one sends a prefill chunk's inputs, one waits in decode, and one
// finds out whether such a wait can end.
//
// Constants:
//   HIDDEN: the model's width.
#include "mailbox.cuh"

struct SHARED_WITH_HOST SendArgs {
    u64* stamp;
    const float* x;   // [row][x_stride]
    const u32* rows;  // for each miss, its row of `x`
    float* inputs;    // [miss][HIDDEN], in the mailbox
    u32 x_stride;
};

// Prefill: copies the input of each of the CPU's misses to the mailbox. Grid: the misses.
KERNEL(send_inputs, 128, 1, SendArgs) {
    await_predecessor(args.stamp);
    const float4* from = reinterpret_cast<const float4*>(args.x + u64(args.rows[blockIdx.x]) * args.x_stride);
    float4* to = reinterpret_cast<float4*>(args.inputs + u64(blockIdx.x) * HIDDEN);
    for (u32 at = threadIdx.x; at < HIDDEN / 4; at += 128) to[at] = from[at];
}

// How long experts took to cross PCIe in one step, from which the host keeps its rate current.
struct SHARED_WITH_HOST LinkTiming {
    float seconds;
    float experts;
    // The rest is for the monitor: the experts that crossed in layers that were not timed, all bytes that
    // crossed, prefetches included, and the time spent in waiting for the CPU.
    float untimed_experts;
    float bytes;
    float cpu_wait_seconds;
};

struct SHARED_WITH_HOST AwaitArgs {
    u64* stamp;
    Routed* routed;
    MailboxHeader* header;  // null where the host waits instead; the kernel then only times the link
    LinkTiming* timing;
    u32 expert_bytes;
};

// Decode: runs after the GPU's own experts, and spins until the CPU has answered the layer's request, or
// until the timeout. Grid: one block.
KERNEL(await_cpu, 32, 1, AwaitArgs) {
    constexpr u64 TIMEOUT_NS = 60'000'000'000ull;
    await_predecessor(args.stamp);
    if (threadIdx.x != 0) return;
    const Routed routed = *args.routed;
    const LinkTiming before = *args.timing;
    const u64 start = clock_ns();
    const float crossed = float(routed.pcie_jobs) - float(routed.prefetched_bytes) / float(args.expert_bytes);
    args.timing->bytes =
        before.bytes + crossed * float(args.expert_bytes) + float(routed.all_prefetched_bytes);
    if (routed.is_timed) {
        args.timing->seconds = before.seconds + float(u32(start) - routed.began_ns) * 1e-9f;
        args.timing->experts = before.experts + crossed;
    } else {
        args.timing->untimed_experts = before.untimed_experts + crossed;
    }
    if (!args.header || !routed.posted || routed.expired) return;
    while (load_acquire_system(&args.header->response) != routed.ticket) {
        if (clock_ns() - start > TIMEOUT_NS) {
            args.routed->expired = 1;
            return store_release_system(&args.header->expired, 1);
        }
        pause_briefly();
    }
    args.timing->cpu_wait_seconds = before.cpu_wait_seconds + float(clock_ns() - start) * 1e-9f;
}

struct SHARED_WITH_HOST ProbeArgs {
    u64* stamp;
    MailboxHeader* header;  // zeroed
    u32 timeout_ms;
};

// Posts a request and waits for the response, as a layer does. It sets `expired` if none comes. Grid: one
// block.
KERNEL(probe_mailbox, 32, 1, ProbeArgs) {
    if (threadIdx.x != 0) return;
    // The old value is read first, so that a cache which would keep it has done so.
    const u32 ticket = load_acquire_system(&args.header->response) + 1;
    store_release_system(&args.header->request, ticket);
    const u64 start = clock_ns();
    while (load_acquire_system(&args.header->response) != ticket) {
        if (clock_ns() - start > args.timeout_ms * 1'000'000ull)
            return store_release_system(&args.header->expired, 1);
        pause_briefly();
    }
}

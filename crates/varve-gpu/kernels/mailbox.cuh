// The GPU's side of the mailbox in host memory, through which it asks the CPU to compute the experts that
// miss the cache. varve-device's mailbox.rs describes the protocol.
#pragma once
#include "common.cuh"

struct SHARED_WITH_HOST ExpertMiss {
    u32 expert;  // counted within its layer
    u32 input;   // its row of `Mailbox::inputs`
    u32 output;  // the row of the host's outputs to write
};

struct SHARED_WITH_HOST MailboxHeader {
    u32 request;      // the GPU writes a new ticket here to post a request
    u32 expert_set;   // which layer's experts are meant
    u32 misses;       // the length of `Mailbox::misses`
    u32 expired;      // set when the GPU has given up waiting
    u32 padding[28];  // puts `response` on a cache line of its own
    u32 response;     // the CPU writes the ticket here when it is done
};

struct SHARED_WITH_HOST Mailbox {
    MailboxHeader* header;
    ExpertMiss* misses;
    float* inputs;  // [row][HIDDEN]
};

// What routing leaves in VRAM for the kernels after it.
struct SHARED_WITH_HOST Routed {
    u32 jobs;
    u32 pcie_jobs;  // the first jobs, whose weights are on the host
    u32 posted;     // whether this layer has a request in the mailbox
    u32 ticket;     // the number of the latest request
    u32 expired;    // set once a wait has timed out; later kernels then do not wait
};

// One thread spins until the CPU has answered the latest request, or until the timeout.
DEVICE void await_response(Routed* routed, MailboxHeader* header) {
    constexpr u64 TIMEOUT_NS = 60'000'000'000ull;
    if (!routed->posted || routed->expired) return;
    const u32 ticket = routed->ticket;
    const u64 start = clock_ns();
    while (load_acquire_system(&header->response) != ticket) {
        if (clock_ns() - start > TIMEOUT_NS) {
            routed->expired = 1;
            return store_release_system(&header->expired, 1);
        }
        pause_briefly();
    }
}

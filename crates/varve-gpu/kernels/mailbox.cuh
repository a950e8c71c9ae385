// The GPU's side of the mailbox in host memory; varve-device's mailbox.rs describes the protocol.
#pragma once
#include "common.cuh"

struct SHARED_WITH_HOST ExpertMiss {
    u32 expert;
    u32 input;
    u32 output;
};

struct SHARED_WITH_HOST MailboxHeader {
    u32 request;
    u32 expert_set;
    u32 misses;
    u32 expired;
    u32 padding[28];
    u32 response;
};

struct SHARED_WITH_HOST Mailbox {
    MailboxHeader* header;
    ExpertMiss* misses;
    float* inputs;
};

// What routing leaves in VRAM for the kernels after it.
struct SHARED_WITH_HOST Routed {
    u32 jobs;
    u32 pcie_jobs;  // the first jobs, whose weights are on the host
    u32 posted;     // whether this layer has a request in the mailbox
    u32 ticket;     // the number of the latest request
    u32 expired;    // after one wait has expired, no other one starts
};

// One thread waits for the CPU's answer, but never for ever.
DEVICE void await_response(Routed* routed, MailboxHeader* header) {
    constexpr u64 PATIENCE_NS = 60'000'000'000ull;
    if (!routed->posted || routed->expired) return;
    const u32 ticket = routed->ticket;
    const u64 start = clock_ns();
    while (load_acquire_system(&header->response) != ticket) {
        if (clock_ns() - start > PATIENCE_NS) {
            routed->expired = 1;
            return store_release_system(&header->expired, 1);
        }
        pause_briefly();
    }
}

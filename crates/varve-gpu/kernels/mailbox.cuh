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
    u32 misses;       // the length of `Mailbox::misses`; the CPU resets it to 0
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
    // The bytes at the start of job 0's weights that a prefetch has brought to its slot.
    u32 prefetched_bytes;
    // The bytes of every prefetch for this layer, right or wrong.
    u32 all_prefetched_bytes;
    u32 began_ns;  // the low half of the clock when routing ended
    // Whether the time until the jobs are done tells PCIe's rate. With few jobs it may be that of the hits,
    // and with an unreachable miss that of the disk.
    u32 is_timed;
    u32 posted;   // whether this layer has misses in the mailbox
    u32 ticket;   // the number of the latest request
    u32 expired;  // set once a wait has timed out; later kernels then do not wait
};

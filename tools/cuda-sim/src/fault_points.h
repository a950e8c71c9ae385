// Picks the call that fails under `FAULT_POINT=KIND:N:FILE`. See README.md.
#pragma once

#include <execinfo.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// What follows `KIND:`, or null if no fault of that kind is asked for.
static const char* asked_fault(const char* kind) {
    const char* order = getenv("FAULT_POINT");
    const size_t length = strlen(kind);
    return order && !strncmp(order, kind, length) && order[length] == ':' ? order + length + 1 : nullptr;
}

// Counts a point, and says whether it is the one that fails.
static bool is_fault(const char* kind) {
    const char* asked = asked_fault(kind);
    if (!asked) return false;
    static unsigned long points;
    char* colon;
    const unsigned long chosen = strtoul(asked, &colon, 10);
    const unsigned long point = __atomic_add_fetch(&points, 1, __ATOMIC_RELAXED);
    const int tally = open(colon + 1, O_WRONLY | O_CLOEXEC);
    // Not appended: this point may kill the thread of an earlier one before that has written.
    (void)!pwrite(tally, ".", 1, point - 1);
    close(tally);
    return point == chosen;
}

// The same for a call that loops repeat: only the first two from each call stack are points.
static bool is_fault_in_loop(const char* kind) {
    if (!asked_fault(kind)) return false;
    constexpr int DEPTH = 48, BITS = 20;
    static uint8_t calls[1 << BITS];
    void* frames[DEPTH];
    uint64_t hash = 0;
    for (int frame = backtrace(frames, DEPTH); frame-- > 0;)
        // Only the place within a page is the same in every run.
        hash = (hash + uintptr_t(frames[frame]) % 4096) * 0x9e3779b97f4a7c15;
    uint8_t* count = &calls[hash >> (64 - BITS)];
    return __atomic_load_n(count, __ATOMIC_RELAXED) < 2 &&
           __atomic_fetch_add(count, 1, __ATOMIC_RELAXED) < 2 && is_fault(kind);
}

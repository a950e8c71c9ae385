// A library for LD_PRELOAD that makes one part of the system slow, so that a test can cause each of the monitor's findings.
//
// While the folder in SLOW_SYSTEM has a file `slow-PART`, each call of that part takes longer. While it has `hold-PART`, the
// call waits.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static int is_on(const char* kind, const char* part) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s-%s", getenv("SLOW_SYSTEM"), kind, part);
    return access(path, F_OK) == 0;
}

static void delay(const char* part) {
    if (is_on("slow", part)) usleep(200 * 1000);
    while (is_on("hold", part)) usleep(1000);
}

static int is_thread(const char* name) {
    char own[16] = "";
    prctl(PR_GET_NAME, own);
    return strcmp(own, name) == 0;
}

// A step runs only once the embeddings of its tokens have been read, by the engine's own thread or ahead of it.
ssize_t pread64(int file, void* bytes, size_t count, off64_t offset) {
    if (is_thread("varve-experts")) delay("experts");
    if (is_thread("varve-engine") || is_thread("varve-rows")) delay("embeddings");
    return REAL(pread64)(file, bytes, count, offset);
}

// The thread that answers a GPU's misses gives way between its polls, here to other programs that keep the CPU busy.
int sched_yield(void) {
    if (is_thread("varve-misses")) delay("cpu");
    return REAL(sched_yield)();
}

// Each stage but the last has a thread, which checks with every step that the model's file is unchanged.
int statx(int folder, const char* path, int flags, unsigned mask, struct statx* status) {
    if (is_thread("varve-stage")) delay("stage");
    return REAL(statx)(folder, path, flags, mask, status);
}

// This is the simulator's `sim::clock_ns`, which kernels call before and after the experts that cross PCIe. The simulator's
// driver calls it too, and is not delayed.
unsigned long long _ZN3sim8clock_nsEv(void) {
    Dl_info caller;
    if (dladdr(__builtin_return_address(0), &caller) && !strstr(caller.dli_fname, "libcuda")) delay("pcie");
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ull + now.tv_nsec;
}

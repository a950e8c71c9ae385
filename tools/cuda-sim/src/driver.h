// What the parts of the libcuda stand-in share.
#pragma once

#include <atomic>
#include <cstddef>
#include <functional>
#include <string>
#include <vector>

#include "runtime.h"

#define API extern "C" SIM_EXPORT sim::Status
// Exports a call under its name in HIP too.
#define HIP_TWIN(twin, name) extern "C" SIM_EXPORT decltype(name) twin __attribute__((alias(#name)));

namespace sim {

// The CUresult values in use.
enum Status {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_IMAGE = 200,
    INVALID_CONTEXT = 201,
    INVALID_HANDLE = 400,
    ILLEGAL_STATE = 401,
    NOT_FOUND = 500,
    NOT_READY = 600,
    ALREADY_REGISTERED = 712,
    NOT_REGISTERED = 713,
    LAUNCH_TIMEOUT = 702,
    LAUNCH_FAILED = 719,
    NOT_SUPPORTED = 801,
    CAPTURE_UNSUPPORTED = 900,
    CAPTURE_INVALIDATED = 901,
    CAPTURE_UNJOINED = 904,
    CAPTURE_ISOLATION = 905,
    CAPTURED_EVENT = 907,
};

// A GPU, which is also its primary context.
struct Gpu {
    size_t total_bytes = 0, used_bytes = 0;
    // An AMD GPU's instruction set, such as gfx1100; empty for an NVIDIA GPU.
    std::string gfx;
};

// The numbers, for `find_gpu`, of one vendor's GPUs in its driver's order.
std::vector<int> devices_of(bool is_amd);
int pci_bus(int device);
int clock_khz();
bool is_integrated();

// Null if there is no GPU with that number.
Gpu* find_gpu(int device);

// The most shared memory of one block.
u32 block_shared_bytes(const Gpu& gpu);

// The GPU bound to this host thread, or null.
extern thread_local Gpu* current_gpu;

struct Stream;
using Work = std::function<void()>;

// Queues work, or adds it to the stream's capture.
Status submit(Stream* stream, Work work);
Gpu* gpu_of(const Stream* stream);

// Whether `FAULT_POINT` asks for this call to fail.
bool is_chosen(const char* kind);
// Counts a call, and says whether the environment variable `limit` allows fewer of them.
bool is_beyond(const char* limit, std::atomic<size_t>& calls);

// What Windows does differently; see windows.cpp. Without `CUDA_SIM_WINDOWS` these change nothing.
bool is_windows();
// Counts an allocation, unless it is refused.
bool grant_vram(Gpu& gpu, size_t bytes);
bool grant_pin(size_t bytes);
// Has the effects of a pin beyond the budget.
void refuse_pin();
void return_vram(Gpu& gpu, size_t bytes);
void return_pin(size_t bytes);
// Counts references to contexts, for a refused pin to be forgotten when the last one goes.
void count_contexts(int change);
// How long a kernel may wait for the host.
u64 watchdog_ns();
// Loses the GPUs, as the watchdog does.
void time_out();
// Whether the driver has been reset, as after sleep. Only the first caller hears of it.
bool takes_reset();

// For calls that need a working GPU. Once it is lost, no queued work starts.
Status check_alive();
// The same for a call that is no point for a fault.
Status report_loss();
// For calls that need a context and are forbidden during a capture, which they then invalidate.
Status check_outside_capture();
// Waits for every stream of the current GPU, as freeing does on a real one.
Status synchronize_gpu();
// Waits for a stream, unless it is being captured.
void finish_unless_captured(Stream* stream);

}  // namespace sim

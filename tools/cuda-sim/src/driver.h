// What the parts of the libcuda stand-in share.
#pragma once

#include <atomic>
#include <cstddef>
#include <functional>

#include "runtime.h"

#define API extern "C" SIM_EXPORT sim::Status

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
    LAUNCH_FAILED = 719,
    CAPTURE_UNSUPPORTED = 900,
    CAPTURE_INVALIDATED = 901,
    CAPTURE_UNJOINED = 904,
    CAPTURE_ISOLATION = 905,
    CAPTURED_EVENT = 907,
};

// A GPU, which is also its primary context.
struct Gpu {
    size_t total_bytes = 0, used_bytes = 0;
};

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

// For calls that need a working GPU. Once it is lost, no queued work starts.
Status check_alive();
// For calls that need a context and are forbidden during a capture, which they then invalidate.
Status check_outside_capture();
// Waits for every stream of the current GPU, as freeing does on a real one.
Status synchronize_gpu();
// Waits for a stream, unless it is being captured.
void finish_unless_captured(Stream* stream);

}  // namespace sim

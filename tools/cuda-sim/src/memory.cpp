// Allocations, registrations and copies. A GPU's address is a host address.
#include <algorithm>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>

#include "block.h"
#include "driver.h"
#include "fibre.h"

using namespace sim;

namespace {

constexpr size_t ALIGNMENT = 256;

enum class Kind { VRAM, PINNED, REGISTERED };

struct Range {
    Kind kind;
    size_t bytes;
    Gpu* gpu;
    std::unique_ptr<GuardedPages> pages;
};

std::mutex mutex;
auto& ranges = *new std::map<u8*, Range>;

size_t rounded(size_t bytes) { return (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT; }

// Where a span lies. One that starts in a known range must end in it, even if another range follows.
enum class Span { UNKNOWN, OVERRUN, HOST, VRAM };

Span locate(const void* pointer, size_t bytes) {
    u8* start = static_cast<u8*>(const_cast<void*>(pointer));
    std::lock_guard lock(mutex);
    auto next = ranges.upper_bound(start);
    if (next == ranges.begin()) return Span::UNKNOWN;
    const auto& [base, range] = *--next;
    const size_t offset = start - base;
    if (offset >= range.bytes) return Span::UNKNOWN;
    if (bytes > range.bytes - offset) return Span::OVERRUN;
    return range.kind == Kind::VRAM ? Span::VRAM : Span::HOST;
}

bool is_mapped(Span span) { return span == Span::HOST || span == Span::VRAM; }

void give_back(Kind kind, Gpu& gpu, size_t bytes) {
    kind == Kind::VRAM ? return_vram(gpu, rounded(bytes)) : return_pin(bytes);
}

Status allocate(u8** pointer, size_t bytes, Kind kind) {
    if (Status status = check_outside_capture()) return status;
    if (bytes == 0) return INVALID_VALUE;
    if (is_chosen("allocation")) return OUT_OF_MEMORY;
    std::lock_guard lock(mutex);
    Gpu& gpu = *current_gpu;
    if (rounded(bytes) < bytes) return OUT_OF_MEMORY;
    if (!(kind == Kind::VRAM ? grant_vram(gpu, rounded(bytes)) : grant_pin(bytes))) return OUT_OF_MEMORY;
    auto pages = std::make_unique<GuardedPages>(rounded(bytes));
    if (!pages->end()) return give_back(kind, gpu, bytes), OUT_OF_MEMORY;
    *pointer = pages->end() - rounded(bytes);
    memset(*pointer, POISON, rounded(bytes));
    ranges[*pointer] = {kind, bytes, &gpu, std::move(pages)};
    return SUCCESS;
}

Status release(u8* pointer, Kind kind) {
    if (Status status = synchronize_gpu()) return status;
    std::lock_guard lock(mutex);
    const auto found = ranges.find(pointer);
    if (found == ranges.end() || found->second.kind != kind)
        return kind == Kind::REGISTERED ? NOT_REGISTERED : INVALID_VALUE;
    give_back(kind, *found->second.gpu, found->second.bytes);
    ranges.erase(found);
    return SUCCESS;
}

Status copy(void* to, const void* from, size_t bytes, Stream* stream) {
    return submit(stream, [=] { memmove(to, from, bytes); });
}

// A copy with pageable memory is over, for the host, when the call returns.
Status copy_with_host(void* to, const void* from, const void* host, size_t bytes, Stream* stream) {
    if (bytes == 0) return SUCCESS;
    const Span host_span = locate(host, bytes);
    if (!is_mapped(locate(host == to ? from : to, bytes)) || host_span == Span::OVERRUN) return INVALID_VALUE;
    if (Status status = copy(to, from, bytes, stream)) return status;
    if (host_span == Span::UNKNOWN) finish_unless_captured(stream);
    return SUCCESS;
}

}  // namespace

API cuMemAlloc_v2(u8** pointer, size_t bytes) { return allocate(pointer, bytes, Kind::VRAM); }
API cuMemHostAlloc(u8** pointer, size_t bytes, unsigned) { return allocate(pointer, bytes, Kind::PINNED); }
API cuMemFree_v2(u8* pointer) { return release(pointer, Kind::VRAM); }
API cuMemFreeHost(u8* pointer) { return release(pointer, Kind::PINNED); }
API cuMemHostUnregister(u8* pointer) { return release(pointer, Kind::REGISTERED); }

API cuMemHostRegister_v2(u8* pointer, size_t bytes, unsigned) {
    if (Status status = check_outside_capture()) return status;
    if (!pointer || bytes == 0) return INVALID_VALUE;
    static std::atomic<size_t> calls;
    if (is_beyond("CUDA_SIM_REGISTRATIONS", calls)) return refuse_pin(), OUT_OF_MEMORY;
    if (is_chosen("allocation")) return OUT_OF_MEMORY;
    std::lock_guard lock(mutex);
    auto below = ranges.lower_bound(pointer + bytes);
    if (below != ranges.begin() && (--below, below->first + below->second.bytes > pointer))
        return ALREADY_REGISTERED;
    if (!grant_pin(bytes)) return OUT_OF_MEMORY;
    ranges[pointer] = {Kind::REGISTERED, bytes, current_gpu, nullptr};
    return SUCCESS;
}

API cuMemHostGetDevicePointer_v2(u8** address, u8* pointer, unsigned) {
    *address = pointer;
    return locate(pointer, 1) == Span::HOST ? SUCCESS : INVALID_VALUE;
}

API cuMemGetInfo_v2(size_t* free_bytes, size_t* total_bytes) {
    if (!current_gpu) return INVALID_CONTEXT;
    if (Status status = report_loss()) return status;
    std::lock_guard lock(mutex);
    *total_bytes = current_gpu->total_bytes;
    *free_bytes = current_gpu->total_bytes - std::min(current_gpu->used_bytes, current_gpu->total_bytes);
    return SUCCESS;
}

API cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
    return copy_with_host(to, from, from, bytes, stream);
}

API cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
    return copy_with_host(to, from, to, bytes, stream);
}

API cuMemcpyAsync(void* to, const void* from, size_t bytes, Stream* stream) {
    if (bytes == 0) return SUCCESS;
    if (!is_mapped(locate(to, bytes)) || !is_mapped(locate(from, bytes))) return INVALID_VALUE;
    return copy(to, from, bytes, stream);
}

API cuMemsetD32Async(u32* to, u32 value, size_t words, Stream* stream) {
    if (words == 0) return SUCCESS;
    if (size_t(to) % 4 || !is_mapped(locate(to, 4 * words))) return INVALID_VALUE;
    return submit(stream, [=] { std::fill_n(to, words, value); });
}

// `kind` has bit 1 set for a source on the GPU, and bit 0 for such a destination.
API hipMemcpyAsync(void* to, const void* from, size_t bytes, unsigned kind, Stream* stream) {
    const bool is_to_host = locate(to, bytes) == Span::HOST;
    // Under Windows, a copy that takes mapped memory for the GPU's own does not arrive. Here it is refused.
    if (bytes > 0 && kind != 2u * (locate(from, bytes) == Span::VRAM) + !is_to_host) return INVALID_VALUE;
    return cuMemcpyAsync(to, from, bytes, stream);
}

HIP_TWIN(hipMalloc, cuMemAlloc_v2)
HIP_TWIN(hipFree, cuMemFree_v2)
HIP_TWIN(hipHostMalloc, cuMemHostAlloc)
HIP_TWIN(hipHostFree, cuMemFreeHost)
HIP_TWIN(hipHostRegister, cuMemHostRegister_v2)
HIP_TWIN(hipHostUnregister, cuMemHostUnregister)
HIP_TWIN(hipHostGetDevicePointer, cuMemHostGetDevicePointer_v2)
HIP_TWIN(hipMemGetInfo, cuMemGetInfo_v2)
HIP_TWIN(hipMemcpyHtoDAsync, cuMemcpyHtoDAsync_v2)
HIP_TWIN(hipMemcpyDtoHAsync, cuMemcpyDtoHAsync_v2)
HIP_TWIN(hipMemsetD32Async, cuMemsetD32Async)

// The pretend cards: their number, properties and contexts.
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "block.h"
#include "driver.h"

using namespace sim;

thread_local Card* sim::current_card = nullptr;

namespace {

// The last size in the list serves for any further cards.
std::vector<Card> described_cards() {
    const char* count = getenv("CUDA_SIM_CARDS");
    char* sizes = getenv("CUDA_SIM_VRAM_MIB");
    std::vector<Card> all(count && sizes ? strtoull(count, nullptr, 10) : 0);
    size_t mib = 0;
    // In the order of the bus, which is the reverse of the driver's.
    for (auto card = all.rbegin(); card != all.rend(); ++card) {
        if (*sizes) mib = strtoull(sizes + (*sizes == ','), &sizes, 10);
        *card = {mib << 20, 0};
    }
    return all;
}

// Never destroyed, as streams may outlive `main`.
std::vector<Card>& cards() {
    static auto& all = *new std::vector<Card>(described_cards());
    return all;
}

int capability() {
    const char* asked = getenv("CUDA_SIM_CAPABILITY");
    return asked ? atoi(asked) : 86;
}

bool exists(int device) { return size_t(device) < cards().size(); }

template <typename T> Status answer(T* out, T value) {
    *out = value;
    return SUCCESS;
}

}  // namespace

API cuInit(unsigned) { return cards().empty() ? NO_DEVICE : SUCCESS; }
API cuDriverGetVersion(int* version) { return answer(version, 13000); }
API cuDeviceGetCount(int* count) { return answer(count, int(cards().size())); }
API cuDeviceGet(int* device, int ordinal) {
    return exists(ordinal) ? answer(device, ordinal) : INVALID_DEVICE;
}

API cuDeviceGetName(char* name, int capacity, int device) {
    snprintf(name, capacity, "Simulated card");
    return exists(device) ? SUCCESS : INVALID_DEVICE;
}

API cuDeviceTotalMem_v2(size_t* bytes, int device) {
    return exists(device) ? answer(bytes, cards()[device].total_bytes) : INVALID_DEVICE;
}

API cuDeviceGetAttribute(int* value, int attribute, int device) {
    enum {
        CLOCK_KHZ = 13,
        SM_COUNT = 16,
        PCI_BUS = 33,
        PCI_DEVICE = 34,
        PCI_DOMAIN = 50,
        MAJOR = 75,
        MINOR = 76,
        SHARED_OPT_IN = 97
    };
    if (!exists(device)) return INVALID_DEVICE;
    switch (attribute) {
    case CLOCK_KHZ: return answer(value, 1000000);
    case SM_COUNT: return answer(value, 2);
    // A real driver lists the fastest card first, so its order need not be the bus's either.
    case PCI_BUS: return answer(value, int(cards().size()) - device);
    case PCI_DEVICE:
    case PCI_DOMAIN: return answer(value, 0);
    case MAJOR: return answer(value, capability() / 10);
    case MINOR: return answer(value, capability() % 10);
    case SHARED_OPT_IN: return answer(value, int(MAX_SHARED_BYTES));
    default: return INVALID_VALUE;
    }
}

API cuDevicePrimaryCtxRetain(Card** context, int device) {
    return exists(device) ? answer(context, &cards()[device]) : INVALID_DEVICE;
}
API cuDevicePrimaryCtxRelease_v2(int device) { return exists(device) ? SUCCESS : INVALID_DEVICE; }
API cuCtxSetCurrent(Card* context) { return answer(&current_card, context); }
API cuCtxSynchronize() { return synchronize_card(); }

// A real NVRTC asks any driver that it finds for private interfaces, and crashes if this function is missing.
API cuGetExportTable(const void** table, const void*) {
    *table = nullptr;
    return INVALID_VALUE;
}

API cuGetErrorName(Status status, const char** name) {
    switch (status) {
    case SUCCESS: *name = "CUDA_SUCCESS"; break;
    case INVALID_VALUE: *name = "CUDA_ERROR_INVALID_VALUE"; break;
    case OUT_OF_MEMORY: *name = "CUDA_ERROR_OUT_OF_MEMORY"; break;
    case NO_DEVICE: *name = "CUDA_ERROR_NO_DEVICE"; break;
    case INVALID_DEVICE: *name = "CUDA_ERROR_INVALID_DEVICE"; break;
    case INVALID_IMAGE: *name = "CUDA_ERROR_INVALID_IMAGE"; break;
    case INVALID_CONTEXT: *name = "CUDA_ERROR_INVALID_CONTEXT"; break;
    case INVALID_HANDLE: *name = "CUDA_ERROR_INVALID_HANDLE"; break;
    case ILLEGAL_STATE: *name = "CUDA_ERROR_ILLEGAL_STATE"; break;
    case NOT_FOUND: *name = "CUDA_ERROR_NOT_FOUND"; break;
    case NOT_READY: *name = "CUDA_ERROR_NOT_READY"; break;
    case ALREADY_REGISTERED: *name = "CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED"; break;
    case NOT_REGISTERED: *name = "CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED"; break;
    case LAUNCH_FAILED: *name = "CUDA_ERROR_LAUNCH_FAILED"; break;
    case CAPTURE_UNSUPPORTED: *name = "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED"; break;
    case CAPTURE_INVALIDATED: *name = "CUDA_ERROR_STREAM_CAPTURE_INVALIDATED"; break;
    case CAPTURE_UNJOINED: *name = "CUDA_ERROR_STREAM_CAPTURE_UNJOINED"; break;
    case CAPTURE_ISOLATION: *name = "CUDA_ERROR_STREAM_CAPTURE_ISOLATION"; break;
    case CAPTURED_EVENT: *name = "CUDA_ERROR_CAPTURED_EVENT"; break;
    }
    return SUCCESS;
}

API cuGetErrorString(Status status, const char** text) {
    return answer<const char*>(text, status == OUT_OF_MEMORY ? "out of memory" : "refused by the simulator");
}

// The pretend GPUs: their number, properties and contexts.
#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <vector>

#include "block.h"
#include "driver.h"

using namespace sim;

thread_local Gpu* sim::current_gpu = nullptr;

namespace {

// The last item of each list serves for any further GPUs.
std::vector<Gpu> described_gpus() {
    const char* count = getenv("CUDA_SIM_GPUS");
    char* sizes = getenv("CUDA_SIM_VRAM_MIB");
    std::vector<Gpu> all(count && sizes ? strtoull(count, nullptr, 10) : 0);
    size_t mib = 0;
    std::istringstream names(getenv("CUDA_SIM_GFX") ?: "");
    std::string gfx;
    // In the order of the bus, which is the reverse of the driver's.
    for (auto gpu = all.rbegin(); gpu != all.rend(); ++gpu) {
        if (*sizes) mib = strtoull(sizes + (*sizes == ','), &sizes, 10);
        if (!names.eof()) std::getline(names, gfx, ',');
        *gpu = {mib << 20, 0, gfx};
    }
    return all;
}

// Never destroyed, as streams may outlive `main`.
std::vector<Gpu>& gpus() {
    static auto& all = *new std::vector<Gpu>(described_gpus());
    return all;
}

int capability() {
    const char* asked = getenv("CUDA_SIM_CAPABILITY");
    return asked ? atoi(asked) : 86;
}

bool exists(int device) { return size_t(device) < gpus().size(); }

template <typename T> Status answer(T* out, T value) {
    *out = value;
    return SUCCESS;
}

}  // namespace

u32 sim::block_shared_bytes(const Gpu& gpu) {
    return !gpu.gfx.empty() ? 64 << 10 : capability() < 70 ? 48 << 10 : MAX_SHARED_BYTES;
}

std::vector<int> sim::devices_of(bool is_amd) {
    std::vector<int> devices;
    for (int device = 0; exists(device); device++)
        if (gpus()[device].gfx.empty() != is_amd) devices.push_back(device);
    return devices;
}

// A real driver lists the fastest GPU first, so its order need not be the bus's either.
int sim::pci_bus(int device) { return int(gpus().size()) - device; }
int sim::clock_khz() { return atoi(getenv("CUDA_SIM_CLOCK_KHZ") ?: "1000000"); }
bool sim::is_integrated() { return getenv("CUDA_SIM_INTEGRATED"); }

Gpu* sim::find_gpu(int device) { return exists(device) ? &gpus()[device] : nullptr; }

API cuInit(unsigned) {
    static const char* file = getenv("CUDA_SIM_ABSENT_FILE");
    static const bool is_absent = file && remove(file) == 0;
    return is_absent || devices_of(false).empty() ? NO_DEVICE : SUCCESS;
}
API cuDriverGetVersion(int* version) { return answer(version, 13000); }
API cuDeviceGetCount(int* count) { return answer(count, int(devices_of(false).size())); }
API cuDeviceGet(int* device, int ordinal) {
    const auto devices = devices_of(false);
    return size_t(ordinal) < devices.size() ? answer(device, devices[ordinal]) : INVALID_DEVICE;
}

API cuDeviceGetName(char* name, int capacity, int device) {
    snprintf(name, capacity, "Simulated GPU");
    return exists(device) ? SUCCESS : INVALID_DEVICE;
}

API cuDeviceTotalMem_v2(size_t* bytes, int device) {
    return exists(device) ? answer(bytes, gpus()[device].total_bytes) : INVALID_DEVICE;
}

API cuDeviceGetAttribute(int* value, int attribute, int device) {
    enum {
        CLOCK_KHZ = 13,
        SM_COUNT = 16,
        WATCHDOG = 17,
        INTEGRATED = 18,
        PCI_BUS = 33,
        PCI_DEVICE = 34,
        PCI_DOMAIN = 50,
        MAJOR = 75,
        MINOR = 76,
        SHARED_OPT_IN = 97
    };
    if (!exists(device)) return INVALID_DEVICE;
    switch (attribute) {
    case CLOCK_KHZ: return answer(value, clock_khz());
    case SM_COUNT: return answer(value, 2);
    case WATCHDOG: return answer(value, int(is_windows()));
    case INTEGRATED: return answer(value, int(is_integrated()));
    case PCI_BUS: return answer(value, pci_bus(device));
    case PCI_DEVICE:
    case PCI_DOMAIN: return answer(value, 0);
    case MAJOR: return answer(value, capability() / 10);
    case MINOR: return answer(value, capability() % 10);
    case SHARED_OPT_IN: return answer(value, int(block_shared_bytes(gpus()[device])));
    default: return INVALID_VALUE;
    }
}

API cuDevicePrimaryCtxRetain(Gpu** context, int device) {
    if (!exists(device)) return INVALID_DEVICE;
    count_contexts(+1);
    return answer(context, &gpus()[device]);
}
API cuDevicePrimaryCtxRelease_v2(int device) {
    if (!exists(device)) return INVALID_DEVICE;
    count_contexts(-1);
    return SUCCESS;
}
API cuCtxSetCurrent(Gpu* context) { return answer(&current_gpu, context); }
API cuCtxSynchronize() { return synchronize_gpu(); }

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
    case LAUNCH_TIMEOUT: *name = "CUDA_ERROR_LAUNCH_TIMEOUT"; break;
    case NOT_SUPPORTED: *name = "CUDA_ERROR_NOT_SUPPORTED"; break;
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

HIP_TWIN(hipDrvGetErrorName, cuGetErrorName)
HIP_TWIN(hipDrvGetErrorString, cuGetErrorString)

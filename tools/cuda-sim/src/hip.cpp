// How HIP finds its GPUs. Its other calls stand beside their CUDA twins.
#include <cstdio>
#include <cstring>

#include "driver.h"

using namespace sim;

namespace {

// -1 if HIP has no GPU with that number.
int device_of(int ordinal) {
    const auto devices = devices_of(true);
    return size_t(ordinal) < devices.size() ? devices[ordinal] : -1;
}

}  // namespace

API hipInit(unsigned) { return device_of(0) < 0 ? NO_DEVICE : SUCCESS; }

API hipRuntimeGetVersion(int* version) {
    *version = 60342134;
    return SUCCESS;
}

API hipGetDeviceCount(int* count) {
    *count = devices_of(true).size();
    return SUCCESS;
}

API hipSetDevice(int ordinal) { return (current_gpu = find_gpu(device_of(ordinal))) ? SUCCESS : INVALID_DEVICE; }

// The offsets are those of `hipDeviceProp_tR0600`.
API hipGetDevicePropertiesR0600(char* properties, int ordinal) {
    const int device = device_of(ordinal);
    const Gpu* gpu = find_gpu(device);
    if (!gpu) return INVALID_DEVICE;
    memset(properties, 0, 1472);
    const auto put = [&](size_t offset, auto value) { memcpy(properties + offset, &value, sizeof value); };
    snprintf(properties, 256, "Simulated Radeon");
    if (is_windows()) put(272, u64(1) << 32 | device);
    put(288, gpu->total_bytes);
    put(296, size_t(block_shared_bytes(*gpu)));
    put(348, clock_khz());
    put(388, 2);
    put(396, int(is_integrated()));
    put(584, pci_bus(device));
    snprintf(properties + 1160, 256, "%s", gpu->gfx.c_str());
    return SUCCESS;
}

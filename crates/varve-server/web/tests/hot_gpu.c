// A stand-in for NVIDIA's NVML library, by which every GPU has lowered its clocks to cool down.

static const unsigned long long SW_THERMAL_SLOWDOWN = 0x20;

int nvmlInit_v2(void) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetHandleByPciBusId_v2(const char* id, void** gpu) { return 0; }

int nvmlDeviceGetCurrentClocksThrottleReasons(void* gpu, unsigned long long* reasons) {
    *reasons = SW_THERMAL_SLOWDOWN;
    return 0;
}

// Modules, which are shared objects, and the checks on a launch.
#include <dlfcn.h>
#include <link.h>

#include <cstring>
#include <deque>
#include <mutex>
#include <vector>

#include "block.h"
#include "driver.h"
#include "image.h"

using namespace sim;

namespace {

struct Module;

struct Function {
    Module* module;
    const Kernel* kernel;
    u32 max_dynamic_shared_bytes = 48 << 10;
};

struct Module {
    Gpu* gpu;
    void* library;
    void* (*touch_shared)();
    size_t shared_bytes;
    std::mutex mutex;
    std::deque<Function> functions;
};

// CUlaunchConfig, without its attributes: an sm_86 GPU has none that changes a result.
struct LaunchConfig {
    uint3 grid, block;
    u32 shared_bytes;
    Stream* stream;
};

// A module's thread-local variables are exactly its __shared__ ones.
size_t thread_local_bytes(const u8* object) {
    const auto* file = reinterpret_cast<const ElfW(Ehdr)*>(object);
    const auto* segments = reinterpret_cast<const ElfW(Phdr)*>(object + file->e_phoff);
    for (int index = 0; index < file->e_phnum; index++)
        if (segments[index].p_type == PT_TLS) return segments[index].p_memsz;
    return 0;
}

// A real driver gives only the status; the reason saves a search.
Status refuse(const Kernel& kernel, const char* what, size_t given, const char* rule, size_t bound) {
    fprintf(stderr, "cuda-sim: launch of %s: %s is %zu and must be %s %zu\n", kernel.name, what, given, rule,
            bound);
    return INVALID_VALUE;
}

Status check_shape(const LaunchConfig& config, const Function& function) {
    const struct {
        const char* what;
        u32 given, least, most;
    } limits[] = {
        {"grid.x", config.grid.x, 1, 0x7fffffff},
        {"grid.y", config.grid.y, 1, 0xffff},
        {"grid.z", config.grid.z, 1, 0xffff},
        {"the number of threads", config.block.x, 1, function.kernel->max_threads},
        {"block.y * block.z", config.block.y * config.block.z, 1, 1},
        {"dynamic shared memory", config.shared_bytes, 0, function.max_dynamic_shared_bytes},
    };
    for (const auto& [what, given, least, most] : limits) {
        if (given < least) return refuse(*function.kernel, what, given, "at least", least);
        if (given > most) return refuse(*function.kernel, what, given, "at most", most);
    }
    return SUCCESS;
}

}  // namespace

API cuModuleLoadData(Module** module, const ImageHeader* image) {
    if (is_chosen("allocation")) return OUT_OF_MEMORY;
    if (Status status = check_outside_capture()) return status;
    if (memcmp(image->magic, IMAGE_MAGIC, sizeof IMAGE_MAGIC)) return INVALID_IMAGE;
    const u8* object = reinterpret_cast<const u8*>(image + 1);
    const std::string path = object_path({image->key, sizeof image->key});
    if (access(path.c_str(), R_OK) && !write_file(path, object, image->object_bytes)) return INVALID_IMAGE;
    void* library = dlopen(path.c_str(), RTLD_NOW);
    if (!library) {
        fprintf(stderr, "cuda-sim: %s\n", dlerror());
        return INVALID_IMAGE;
    }
    const auto touch_shared = reinterpret_cast<void* (*)()>(dlsym(library, "sim_touch_shared"));
    *module = new Module{current_gpu, library, touch_shared, thread_local_bytes(object), {}, {}};
    return SUCCESS;
}

API cuModuleUnload(Module* module) {
    if (Status status = synchronize_gpu()) return status;
    dlclose(module->library);
    delete module;
    return SUCCESS;
}

API cuModuleGetFunction(Function** function, Module* module, const char* name) {
    const void* kernel = dlsym(module->library, ("sim_kernel_" + std::string(name)).c_str());
    if (!kernel) return NOT_FOUND;
    std::lock_guard lock(module->mutex);
    *function = &module->functions.emplace_back(Function{module, static_cast<const Kernel*>(kernel)});
    // HIP has no opting in.
    if (!module->gpu->gfx.empty()) (*function)->max_dynamic_shared_bytes = block_shared_bytes(*module->gpu);
    return SUCCESS;
}

// Static shared memory is known only per module, so a kernel reports none.
API cuFuncGetAttribute(int* value, int attribute, Function*) {
    constexpr int STATIC_SHARED_BYTES = 1;
    *value = 0;
    return attribute == STATIC_SHARED_BYTES ? SUCCESS : INVALID_VALUE;
}

API cuFuncSetAttribute(Function* function, int attribute, int value) {
    constexpr int MAX_DYNAMIC_SHARED_BYTES = 8;
    if (attribute != MAX_DYNAMIC_SHARED_BYTES || u32(value) > block_shared_bytes(*function->module->gpu)) return INVALID_VALUE;
    function->max_dynamic_shared_bytes = value;
    return SUCCESS;
}

// The argument comes in `extra`, as {1, its address, 2, the address of its size, 0}.
API cuLaunchKernelEx(const LaunchConfig* config, Function* function, void** parameters, void** extra) {
    if (parameters || !extra || size_t(extra[0]) != 1 || size_t(extra[2]) != 2) return INVALID_VALUE;
    const Kernel* kernel = function->kernel;
    const Module* module = function->module;
    const size_t bytes = *static_cast<size_t*>(extra[3]);
    if (bytes != kernel->args_bytes)
        return refuse(*kernel, "the argument's size", bytes, "exactly", kernel->args_bytes);
    if (module->gpu != gpu_of(config->stream)) return INVALID_HANDLE;
    if (Status status = check_shape(*config, *function)) return status;
    std::vector<max_align_t> args(bytes / sizeof(max_align_t) + 1);
    memcpy(args.data(), extra[1], bytes);
    return submit(config->stream, [=, shape = *config, args = std::move(args)] {
        void* shared = nullptr;
        module->touch_shared();
        dlinfo(module->library, RTLD_DI_TLS_DATA, &shared);
        run_grid({kernel, args.data(), shape.grid, shape.block.x, shape.shared_bytes, shared,
                  module->shared_bytes});
    });
}

// HIP reads as many bytes of the argument as the kernel declares.
API hipModuleLaunchKernel(Function* function, u32 grid_x, u32 grid_y, u32 grid_z, u32 block_x, u32 block_y,
                          u32 block_z, u32 shared_bytes, Stream* stream, void** parameters, void** extra) {
    if (!parameters || extra) return INVALID_VALUE;
    const LaunchConfig config{{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes, stream};
    size_t bytes = function->kernel->args_bytes;
    void* buffer[] = {reinterpret_cast<void*>(1), parameters[0], reinterpret_cast<void*>(2), &bytes, nullptr};
    return cuLaunchKernelEx(&config, function, nullptr, buffer);
}

HIP_TWIN(hipModuleLoadData, cuModuleLoadData)
HIP_TWIN(hipModuleUnload, cuModuleUnload)
HIP_TWIN(hipModuleGetFunction, cuModuleGetFunction)

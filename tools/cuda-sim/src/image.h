// What the NVRTC stand-in gives and the driver stand-in loads: this header, then a shared object.
#pragma once

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <string>

namespace sim {

constexpr char IMAGE_MAGIC[8] = {'c', 'u', 'd', 'a', '-', 's', 'i', 'm'};

struct ImageHeader {
    char magic[8];
    // The hash of the sources, in hexadecimal.
    char key[32];
    size_t object_bytes;
};

inline std::string build_folder() {
    const char* folder = getenv("CUDA_SIM_BUILD");
    return folder ? folder : ".";
}

// Objects stay on disk, so that compiling is skipped next time and a debugger finds their symbols.
inline std::string object_path(const std::string& key) { return build_folder() + "/modules/" + key + ".so"; }

// Another process sees the whole file or none.
inline bool write_file(const std::string& path, const void* bytes, size_t count) {
    std::string partial = path + ".XXXXXX";
    FILE* file = fdopen(mkstemp(partial.data()), "wb");
    if (!file) return false;
    const bool written = fwrite(bytes, 1, count, file) == count;
    return fclose(file) == 0 && written && rename(partial.c_str(), path.c_str()) == 0;
}

}  // namespace sim

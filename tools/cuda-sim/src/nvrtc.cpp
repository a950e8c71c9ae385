// The stand-in for libnvrtc and libhiprtc: compiles a source to a shared object with the host's C++ compiler.
#include <fcntl.h>
#include <spawn.h>
#include <sys/file.h>
#include <sys/wait.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <vector>

#include "image.h"
#include "runtime.h"

#define API extern "C" SIM_EXPORT int

using namespace sim;
using std::string;
namespace fs = std::filesystem;

namespace {

enum { SUCCESS = 0, INVALID_OPTION = 5, COMPILATION = 6 };

constexpr int ARCHITECTURES[] = {60, 61, 70, 75, 80, 86, 89, 90, 120};

// Only the sanitizer's checks are compiled in; its handler is in libcuda, so no runtime is linked.
constexpr const char* FLAGS[] = {
    "-std=c++17",
    "-O2",
    "-g1",
    "-march=native",
    "-pipe",
    "-shared",
    "-fPIC",
    "-fno-plt",
    "-nostdlib",
    "-nostdinc",
    "-fvisibility=hidden",
    "-fno-exceptions",
    "-fno-rtti",
    "-fsigned-char",
    "-fwrapv",
    "-fno-strict-aliasing",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fsanitize=alignment",
    "-fno-sanitize-recover=alignment",
    "-Wno-narrowing",
    "-fmax-errors=10",
    "-Wl,--no-undefined",
};

struct File {
    string name, text;
};

struct Program {
    // The source, then its headers.
    std::vector<File> files;
    string log, image;
};

string read_file(const string& path) {
    std::ifstream file(path, std::ios::binary);
    return {std::istreambuf_iterator<char>(file), {}};
}

// 128-bit FNV-1a over every input, each with its closing zero.
string content_key(const Program& program, const std::vector<string>& defines) {
    __uint128_t hash = __uint128_t(0x6c62272e07bb0142) << 64 | 0x62b821756295c58d;
    const auto add = [&](const string& text) {
        for (size_t i = 0; i <= text.size(); i++)
            hash = (hash ^ u8(text[i])) * (__uint128_t(1) << 88 | 0x13b);
    };
    for (const File& file : program.files) add(file.name), add(file.text);
    for (const string& define : defines) add(define);
    char key[33];
    snprintf(key, sizeof key, "%016llx%016llx", u64(hash >> 64), u64(hash));
    return key;
}

bool run_in(const string& folder, std::vector<string> command) {
    std::vector<char*> arguments;
    for (string& argument : command) arguments.push_back(argument.data());
    arguments.push_back(nullptr);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addchdir_np(&actions, folder.c_str());
    posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "log", O_WRONLY | O_CREAT | O_TRUNC, 0644);
    pid_t child;
    int status = posix_spawnp(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
    posix_spawn_file_actions_destroy(&actions);
    if (status != 0) return false;
    while (waitpid(child, &status, 0) < 0)
        if (errno != EINTR) return false;
    return status == 0;
}

bool build_object(Program& program, const std::vector<string>& defines, const string& object) {
    const string folder = object + ".sources", include = build_folder() + "/include";
    std::error_code ignored;
    for (const File& file : program.files) {
        // Leaving it out lets the include path supply its twin.
        if (file.name == "intrinsics.cuh" || file.name == "amdgcn.cuh") continue;
        const fs::path path = fs::path(folder) / fs::path(file.name).relative_path();
        fs::create_directories(path.parent_path(), ignored);
        write_file(path, file.text.data(), file.text.size());
    }
    const char* compiler = getenv("CUDA_SIM_CXX");
    std::vector<string> command{compiler ? compiler : "c++"};
    command.insert(command.end(), std::begin(FLAGS), std::end(FLAGS));
    command.insert(command.end(), defines.begin(), defines.end());
    command.insert(command.end(),
                   {"-I.", "-I" + include, "-include", "builtins.h", "-o", "object.so", "-x", "c++",
                    "./" + program.files[0].name, "-L" + build_folder(), "-lcuda", "-lm", "-lc", "-lgcc"});
    const bool built =
        run_in(folder, command) && rename((folder + "/object.so").c_str(), object.c_str()) == 0;
    program.log = read_file(folder + "/log");
    if (!built && program.log.empty())
        program.log = "cuda-sim: cannot run " + command[0] + " in " + folder + "\n";
    fs::remove_all(folder, ignored);
    return built;
}

template <typename T> int answer(T* out, T value) {
    *out = value;
    return SUCCESS;
}

int copy_out(void* out, const void* bytes, size_t count) {
    memcpy(out, bytes, count);
    return SUCCESS;
}

}  // namespace

// The minor version names this build, so that no cache confuses its images with another's or NVRTC's.
API nvrtcVersion(int* major, int* minor) {
    *major = 13;
    return answer(minor, int(BUILD_ID % 1000000000 + 100));
}

API nvrtcGetNumSupportedArchs(int* count) { return answer(count, int(std::size(ARCHITECTURES))); }
API nvrtcGetSupportedArchs(int* list) { return copy_out(list, ARCHITECTURES, sizeof ARCHITECTURES); }

API nvrtcCreateProgram(Program** program, const char* text, const char* name, int header_count,
                       const char* const* header_texts, const char* const* header_names) {
    *program = new Program{{{name, text}}, {}, {}};
    for (int i = 0; i < header_count; i++) (*program)->files.push_back({header_names[i], header_texts[i]});
    return SUCCESS;
}

API nvrtcDestroyProgram(Program** program) {
    delete *program;
    return answer<Program*>(program, nullptr);
}

API nvrtcCompileProgram(Program* program, int option_count, const char* const* options) {
    std::vector<string> defines;
    bool contraction_off = false;
    for (const string& option : std::vector<string>(options, options + option_count)) {
        if (option.rfind("-D", 0) == 0) defines.push_back(option);
        if (option.rfind("--gpu-architecture=", 0) == 0) {
            const int asked = std::stoi(option.substr(option.find('_') + 1));
            if (asked < 75) defines.push_back("-DHAS_MMA=0");
            if (std::count(std::begin(ARCHITECTURES), std::end(ARCHITECTURES), asked) == 0) {
                program->log = "cuda-sim: invalid value for --gpu-architecture\n";
                return INVALID_OPTION;
            }
        }
        if (option.rfind("--offload-arch=gfx", 0) == 0) {
            defines.insert(defines.end(), {"-D__HIP__", "-D__GFX" + option.substr(option.find("gfx") + 3, 2) + "__",
                                           "-DHIP_VERSION_MAJOR=6", "-DHIP_VERSION_MINOR=3",
                                           "-DHIP_VERSION_PATCH=" + std::to_string(BUILD_ID)});
        }
        contraction_off |= option == "--fmad=false" || option == "-ffp-contract=off";
    }
    if (!contraction_off) {
        program->log = "cuda-sim: results match a GPU's only with --fmad=false\n";
        return INVALID_OPTION;
    }
    const string key = content_key(*program, defines), path = object_path(key);
    // Parallel tests want the same modules: one compiles, and the others wait for it.
    const int lock = open((path + ".lock").c_str(), O_CREAT | O_RDWR | O_CLOEXEC, 0644);
    flock(lock, LOCK_EX);
    const bool built = access(path.c_str(), R_OK) == 0 || build_object(*program, defines, path);
    close(lock);
    if (!built) return COMPILATION;
    const string object = read_file(path);
    ImageHeader header{{}, {}, object.size()};
    memcpy(header.magic, IMAGE_MAGIC, sizeof header.magic);
    memcpy(header.key, key.data(), sizeof header.key);
    program->image = string(reinterpret_cast<const char*>(&header), sizeof header) + object;
    return SUCCESS;
}

API nvrtcGetProgramLogSize(Program* program, size_t* bytes) { return answer(bytes, program->log.size() + 1); }
API nvrtcGetProgramLog(Program* program, char* log) {
    return copy_out(log, program->log.c_str(), program->log.size() + 1);
}
API nvrtcGetCUBINSize(Program* program, size_t* bytes) { return answer(bytes, program->image.size()); }
API nvrtcGetCUBIN(Program* program, char* image) {
    return copy_out(image, program->image.data(), program->image.size());
}
API nvrtcGetPTXSize(Program* program, size_t* bytes) { return nvrtcGetCUBINSize(program, bytes); }
API nvrtcGetPTX(Program* program, char* image) { return nvrtcGetCUBIN(program, image); }

#define HIP_TWIN(twin, name) extern "C" SIM_EXPORT decltype(name) twin __attribute__((alias(#name)));
HIP_TWIN(hiprtcCreateProgram, nvrtcCreateProgram)
HIP_TWIN(hiprtcDestroyProgram, nvrtcDestroyProgram)
HIP_TWIN(hiprtcCompileProgram, nvrtcCompileProgram)
HIP_TWIN(hiprtcGetProgramLogSize, nvrtcGetProgramLogSize)
HIP_TWIN(hiprtcGetProgramLog, nvrtcGetProgramLog)
HIP_TWIN(hiprtcGetCodeSize, nvrtcGetCUBINSize)
HIP_TWIN(hiprtcGetCode, nvrtcGetCUBIN)

// A library for LD_PRELOAD that fails the program's own calls on the system, or kills it there. See
// README.md.
#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "fault_points.h"

#define REAL(name) reinterpret_cast<decltype(&name)>(dlsym(RTLD_NEXT, #name))
// The calls of libraries, such as the simulator's, are left alone.
#define IS_OWN is_in_program(__builtin_return_address(0))

namespace {

bool is_in_program(void* code) {
    Dl_info caller, program;
    return dladdr(code, &caller) && dladdr(reinterpret_cast<void*>(getauxval(AT_ENTRY)), &program) &&
           caller.dli_fbase == program.dli_fbase;
}

bool is_stored(int file) {
    struct stat status;
    return file > STDERR_FILENO && fstat(file, &status) == 0 && S_ISREG(status.st_mode);
}

int fail(int error) {
    errno = error;
    return -1;
}

// Comes before a change of the disk, and says whether that finds the disk full.
bool is_refused_change() {
    if (is_fault("kill")) raise(SIGKILL);
    return is_fault("full");
}

}  // namespace

extern "C" ssize_t write(int file, const void* bytes, size_t count) {
    if (!IS_OWN || !is_stored(file)) return REAL(write)(file, bytes, count);
    // The fault comes half-way.
    const ssize_t half = REAL(write)(file, bytes, count / 2);
    if (half != ssize_t(count / 2)) return half;
    if (is_refused_change()) return fail(ENOSPC);
    const ssize_t rest = REAL(write)(file, static_cast<const char*>(bytes) + half, count - half);
    return rest < 0 ? rest : half + rest;
}

extern "C" int fsync(int file) { return IS_OWN && is_refused_change() ? fail(ENOSPC) : REAL(fsync)(file); }

extern "C" int ftruncate64(int file, off64_t length) noexcept {
    return IS_OWN && is_refused_change() ? fail(ENOSPC) : REAL(ftruncate64)(file, length);
}

extern "C" int rename(const char* from, const char* to) noexcept {
    return IS_OWN && is_refused_change() ? fail(ENOSPC) : REAL(rename)(from, to);
}

extern "C" int unlink(const char* path) noexcept {
    if (IS_OWN && is_fault("kill")) raise(SIGKILL);
    return REAL(unlink)(path);
}

extern "C" ssize_t pread64(int file, void* bytes, size_t count, off64_t offset) {
    return IS_OWN && is_fault_in_loop("read") ? fail(EIO) : REAL(pread64)(file, bytes, count, offset);
}

extern "C" void* mmap64(void* start, size_t length, int access, int flags, int file,
                        off64_t offset) noexcept {
    // Without a stack for signals, Rust's runtime aborts.
    if (IS_OWN && !(flags & MAP_STACK) && is_fault_in_loop("map")) return fail(ENOMEM), MAP_FAILED;
    return REAL(mmap64)(start, length, access, flags, file, offset);
}

extern "C" void* mmap(void*, size_t, int, int, int, off_t) noexcept __attribute__((alias("mmap64")));

extern "C" int pthread_create(pthread_t* thread, const pthread_attr_t* settings, void* (*work)(void*),
                              void* argument) noexcept {
    if (IS_OWN && is_fault_in_loop("thread")) return EAGAIN;
    return REAL(pthread_create)(thread, settings, work, argument);
}

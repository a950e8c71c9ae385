// Failures: those that a test asks for, and a kernel's mistakes, which abort so that a debugger stops there.
#include <execinfo.h>
#include <signal.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <vector>

#include "block.h"
#include "driver.h"
#include "fault_points.h"

namespace sim {
namespace {

struct sigaction earlier_actions[NSIG];

void on_signal(int number, siginfo_t* info, void* context) {
    if (running_kernel()) fault("%s at address %p", strsignal(number), info->si_addr);
    const struct sigaction& earlier = earlier_actions[number];
    if (earlier.sa_flags & SA_SIGINFO) return earlier.sa_sigaction(number, info, context);
    // The instruction runs again and meets the earlier action.
    sigaction(number, &earlier, nullptr);
}

}  // namespace

void fault(const char* format, ...) {
    char cause[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    fprintf(stderr, "cuda-sim: kernel %s, block (%u, %u, %u), thread %u: %s\n", running_kernel()->name,
            place.block.x, place.block.y, place.block.z, place.thread.x, cause);
    void* frames[8];
    backtrace_symbols_fd(frames, backtrace(frames, 8), STDERR_FILENO);
    abort();
}

bool is_chosen(const char* kind) { return is_fault_in_loop(kind); }

bool is_beyond(const char* limit, std::atomic<size_t>& calls) {
    const char* most = getenv(limit);
    return most && calls++ >= strtoull(most, nullptr, 10);
}

void catch_kernel_signals() {
    // A handler cannot run on a fibre's stack if that is what overflowed.
    static thread_local std::vector<char> handler_stack(256 << 10);
    stack_t stack{};
    stack.ss_sp = handler_stack.data();
    stack.ss_size = handler_stack.size();
    sigaltstack(&stack, nullptr);

    static std::once_flag installed;
    std::call_once(installed, [] {
        struct sigaction action{};
        action.sa_sigaction = on_signal;
        action.sa_flags = SA_SIGINFO | SA_ONSTACK;
        for (int number : {SIGSEGV, SIGBUS, SIGFPE}) sigaction(number, &action, &earlier_actions[number]);
    });
}

}  // namespace sim

// What -fsanitize=alignment passes to its handler.
struct AlignmentCheck {
    const char* file;
    unsigned line, column;
    const void* type;
    unsigned char log2_alignment;
};

extern "C" SIM_EXPORT void __ubsan_handle_type_mismatch_v1_abort(const AlignmentCheck* check, void* address) {
    sim::fault("misaligned access at %s:%u: %p is not a multiple of %u", check->file, check->line, address,
               1u << check->log2_alignment);
}

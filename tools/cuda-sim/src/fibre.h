// Stacks, and the switch between them.
#pragma once

#include <cstddef>

#if !defined(__x86_64__)
#include <ucontext.h>
#endif

namespace sim {

// Zeroed pages between two that fault. The usable bytes end where the upper guard starts.
class GuardedPages {
public:
    explicit GuardedPages(size_t bytes);
    GuardedPages(const GuardedPages&) = delete;
    ~GuardedPages();

    // Null when the host is out of memory.
    unsigned char* end() const { return end_; }

private:
    void* mapping_;
    size_t mapped_bytes_;
    unsigned char* end_ = nullptr;
};

#if defined(__x86_64__)
struct Registers {
    void* stack_pointer;
};

// Inline, with every register clobbered, so that the compiler saves only live values and the processor's
// stack of return addresses stays balanced. swapcontext makes a system call and is 100 times slower.
inline __attribute__((always_inline)) void switch_stacks(Registers& from, Registers& to) {
    Registers *saved = &from, *restored = &to;
    asm volatile(
        "lea -128(%%rsp), %%rsp\n"  // Past the red zone.
        "push %%rbp\n"
        "lea 1f(%%rip), %%rax\n"
        "push %%rax\n"
        "mov %%rsp, (%0)\n"
        "mov (%1), %%rsp\n"
        "pop %%rax\n"
        "jmp *%%rax\n"
        "1: pop %%rbp\n"
        "lea 128(%%rsp), %%rsp\n"
        : "+D"(saved), "+S"(restored)
        :
        : "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15", "xmm0", "xmm1",
          "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13",
          "xmm14", "xmm15",
#if defined(__AVX512F__)
          "xmm16", "xmm17", "xmm18", "xmm19", "xmm20", "xmm21", "xmm22", "xmm23", "xmm24", "xmm25", "xmm26",
          "xmm27", "xmm28", "xmm29", "xmm30", "xmm31", "k1", "k2", "k3", "k4", "k5", "k6", "k7", "k0",
#endif
          "cc", "memory");
}
#else
using Registers = ucontext_t;

inline void switch_stacks(Registers& from, Registers& to) { swapcontext(&from, &to); }
#endif

// Arranges that the first switch to `registers` calls `start`, which must never return.
void prepare_stack(Registers& registers, unsigned char* top, size_t bytes, void (*start)());

}  // namespace sim

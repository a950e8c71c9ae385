#include "fibre.h"

#include <sys/mman.h>
#include <unistd.h>

namespace sim {

// Wider than a page, so that a stride past the end still lands in it.
constexpr size_t GUARD_BYTES = 64 << 10;

GuardedPages::GuardedPages(size_t bytes) {
    const size_t page = sysconf(_SC_PAGESIZE), usable = (bytes + page - 1) / page * page;
    mapped_bytes_ = usable + 2 * GUARD_BYTES;
    mapping_ = mmap(nullptr, mapped_bytes_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping_ == MAP_FAILED) return;
    unsigned char* start = static_cast<unsigned char*>(mapping_) + GUARD_BYTES;
    if (mprotect(start, usable, PROT_READ | PROT_WRITE) == 0) end_ = start + usable;
}

GuardedPages::~GuardedPages() {
    if (mapping_ != MAP_FAILED) munmap(mapping_, mapped_bytes_);
}

void prepare_stack(Registers& registers, unsigned char* top, [[maybe_unused]] size_t bytes, void (*start)()) {
#if defined(__x86_64__)
    // The address to jump to, under a null return address: the stack as a call would leave it.
    void** frame = reinterpret_cast<void**>(top) - 2;
    frame[0] = reinterpret_cast<void*>(start);
    frame[1] = nullptr;
    registers.stack_pointer = frame;
#else
    getcontext(&registers);
    registers.uc_stack.ss_sp = top - bytes;
    registers.uc_stack.ss_size = bytes;
    registers.uc_link = nullptr;
    makecontext(&registers, start, 0);
#endif
}

}  // namespace sim

#include "fibre.h"

#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <new>

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#endif

namespace emulator {
namespace {

constexpr size_t kStackBytes = 256 * 1024;

Fibre *leaving, *entering;

// A jump must leave from another function than the one that it lands in.
[[noreturn]] __attribute__((noinline, no_sanitize_address)) void jump(void** point) {
  __builtin_longjmp(point, 1);
}

// ucontext serves only to get onto a new stack: its switches save the signal mask, which is slow.
__attribute__((noinline, no_sanitize_address)) void enter(void (*start)(), const void* stack) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = const_cast<void*>(stack);
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, start, 0);
  setcontext(&context);
}

}  // namespace

Fibre::Fibre(void (*entry)()) : entry_(entry), started_(false), stack_bytes_(kStackBytes) {
  const size_t guard = getpagesize();
  void* memory = mmap(nullptr, guard + kStackBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  mprotect(memory, guard, PROT_NONE);
  stack_ = static_cast<char*>(memory) + guard;
}

__attribute__((noinline, no_sanitize_address)) void Fibre::switch_to(Fibre& other) {
  void* sanitizer_state = nullptr;
  leaving = this;
  entering = &other;
  if (__builtin_setjmp(resume_point_) == 0) {
#if defined(__SANITIZE_ADDRESS__)
    __sanitizer_start_switch_fiber(&sanitizer_state, other.stack_, other.stack_bytes_);
#endif
    if (other.started_) jump(other.resume_point_);
    other.started_ = true;
    enter(start, other.stack_);
  }
  arrive(sanitizer_state);
}

void Fibre::restart() {
  started_ = false;
#if defined(__SANITIZE_ADDRESS__)
  __asan_unpoison_memory_region(stack_, stack_bytes_);
#endif
}

void Fibre::start() {
  entering->arrive(nullptr);
  entering->entry_();
}

// Also learns where the calling thread's stack is, for the switch back.
void Fibre::arrive([[maybe_unused]] void* sanitizer_state) {
#if defined(__SANITIZE_ADDRESS__)
  __sanitizer_finish_switch_fiber(sanitizer_state, &leaving->stack_, &leaving->stack_bytes_);
#endif
}

}  // namespace emulator

// What the emulated CUDA headers ask of the emulator.
#pragma once

#include <cstddef>
#include <cstdint>

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

// Ends the launch, which then reports this message as its error.
[[noreturn]] void fault(const char* message);

// Faults unless the emulated code was compiled for this architecture or a later one.
void require_architecture(int architecture);
int architecture();

float* shared_memory();

void barrier(int id, int threads);

// A collective of the whole warp. Each lane brings up to six words and gets every lane's.
enum class Collective { kSync, kShuffle, kMma };
struct Words {
  uint32_t at[6];
};
const Words* exchange(Collective kind, const Words& mine);

void copy_async(void* to, const void* from);
void commit_copies();
void wait_for_copies(int pending);

// Checks an access's alignment, and logs it while auditing.
extern bool auditing;
void log_access(const void* address, int bytes);
inline __attribute__((always_inline)) void access(const void* address, int bytes) {
  if (reinterpret_cast<uintptr_t>(address) % bytes != 0) fault("misaligned access");
  if (auditing) log_access(address, bytes);
}

}  // namespace emulator

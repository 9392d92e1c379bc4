#include "cpu/dispatch.h"

namespace fastcaps::cpu {

namespace baseline {
extern const Kernels kernels;
}

#if defined(__x86_64__)

namespace avx2 {
extern const Kernels kernels;
}
namespace avx512 {
extern const Kernels kernels;
}

std::vector<const Kernels*> built() {
  return {&avx512::kernels, &avx2::kernels, &baseline::kernels};
}

std::vector<const Kernels*> supported() {
  __builtin_cpu_init();
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") &&
                          __builtin_cpu_supports("avx512dq") &&
                          __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  std::vector<const Kernels*> all = built();
  all.erase(all.begin(), all.begin() + !has_avx512 + !has_avx2);
  return all;
}

#else

std::vector<const Kernels*> built() { return {&baseline::kernels}; }
std::vector<const Kernels*> supported() { return built(); }

#endif

}  // namespace fastcaps::cpu

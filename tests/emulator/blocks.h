// Runs a grid: block after block, with a fibre for each thread.
#pragma once

#include <cuda_runtime.h>

#include "audit.h"

namespace emulator {

struct GridOptions {
  int architecture;
  bool reversed;  // blocks, warps and lanes run last to first
  Audit* audit;   // may be null
};

// Returns the first fault, or null. One grid runs at a time.
const char* run_grid(const cudaLaunchConfig_t& config, const GridOptions& options,
                     const std::function<void()>& thread);

}  // namespace emulator

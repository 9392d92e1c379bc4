// The emulated runtime's settings and records, which tests reach through ctypes.
#pragma once

#include <cuda_runtime.h>

#include <vector>

namespace emulator {

struct Settings {
  int64_t capability = 90, compiled = 90, multiprocessors = 132;
  int64_t shared_per_block = 227 * 1024, shared_per_multiprocessor = 228 * 1024;
  int64_t memory = int64_t{80} << 30;
  int64_t load_error = cudaSuccess, driver = CUDART_VERSION;
  int64_t reversed = false;
  int64_t recording = false, auditing = false;
};

struct Launch {
  int64_t kernel;  // its offset in the library
  int64_t blocks, threads, shared_bytes;
  int64_t shared_requests, shared_cycles, global_bytes, sector_bytes;
};

// Makes a new device current, since the kernels remember each device's properties.
void configure(const Settings& settings);

// While recording, the launches since configure().
extern std::vector<Launch> launches;

// Launches are checked and recorded, but not run.
extern bool dry_run;

// The stream that the calling thread's work must go to.
extern thread_local cudaStream_t expected_stream;

}  // namespace emulator

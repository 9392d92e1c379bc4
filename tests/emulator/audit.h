// Counts what a kernel's load(), store() and copy_async() would cost the memory system.
#pragma once

#include <algorithm>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "machine.h"

namespace emulator {

// The n-th visits of a warp's lanes to one place in the code count as one instruction, which is
// true while the lanes do not diverge. It is served 128 bytes' worth of lanes at a time from 32
// banks of shared memory, or in sectors of 32 bytes from global memory.
class Audit {
 public:
  int64_t shared_requests = 0, shared_cycles = 0;
  int64_t global_bytes = 0, sector_bytes = 0;

  void log(const void* place, const void* address, int bytes, bool is_shared) {
    const size_t visit = visits_[{place, threadIdx.x}]++;
    auto& instructions = instructions_[{place, threadIdx.x / 32}];
    if (visit == instructions.size()) instructions.push_back({bytes, is_shared, {}});
    instructions[visit].addresses[threadIdx.x % 32] = reinterpret_cast<uintptr_t>(address);
  }

  void end_block() {
    for (const auto& [key, instructions] : instructions_) {
      for (const Instruction& one : instructions)
        one.is_shared ? count_banks(one) : count_sectors(one);
    }
    visits_.clear();
    instructions_.clear();
  }

 private:
  struct Instruction {
    int bytes;
    bool is_shared;
    uintptr_t addresses[32];  // 0 for a lane that took no part
  };

  void count_banks(const Instruction& instruction) {
    const int lanes = 128 / std::max(instruction.bytes, 4);
    for (int first = 0; first < 32; first += lanes) {
      std::set<uintptr_t> words;
      for (int lane = first; lane < first + lanes; ++lane) {
        if (instruction.addresses[lane]) words.insert(instruction.addresses[lane] / 4);
      }
      int depth[32] = {};
      for (const uintptr_t word : words) ++depth[word % 32];
      shared_requests += !words.empty();
      shared_cycles += *std::max_element(depth, depth + 32);
    }
  }

  void count_sectors(const Instruction& instruction) {
    std::set<uintptr_t> addresses(instruction.addresses, instruction.addresses + 32), sectors;
    addresses.erase(0);
    for (const uintptr_t address : addresses) sectors.insert(address / 32);
    global_bytes += addresses.size() * instruction.bytes;
    sector_bytes += sectors.size() * 32;
  }

  using Key = std::pair<const void*, unsigned>;
  std::map<Key, size_t> visits_;
  std::map<Key, std::vector<Instruction>> instructions_;
};

}  // namespace emulator

// A warp runs as far ahead of the others as the barriers let it, and a lane as far ahead of its
// warp as the collectives do. So a missing barrier shows in one of the two orders.
#include "blocks.h"

#include <memory>
#include <vector>

#include "fibre.h"
#include "guarded.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

bool auditing = false;

namespace {

constexpr int kWarp = 32, kBarriers = 16;

// Threads wait for a meeting's round to end.
struct Meeting {
  int arrived = 0, expected = 0;
  unsigned round = 0;
};

struct Warp {
  Meeting meeting;
  Collective kind;
  Words words[2][kWarp];  // a lane may enter the next collective while others read this one
};

struct Copy {
  void* to;
  const void* from;
  int group;
};

[[noreturn]] void run_threads();

struct Thread {
  Fibre fibre{run_threads};
  bool done;
  const Meeting* meeting;
  unsigned round;
  std::vector<Copy> copies;
  int groups;

  bool can_run() const { return !done && (!meeting || meeting->round != round); }
};

std::vector<std::unique_ptr<Thread>> threads;
std::vector<Warp> warps;
Meeting barriers[kBarriers];
Fibre host;
GridOptions options;
const std::function<void()>* body;
const Guarded* shared;
const char* first_fault;

Thread& self() { return *threads[threadIdx.x]; }

// The next thread that can run: in the current warp if there is one. -1 if there is none.
int choose_thread() {
  const int count = blockDim.x, step = options.reversed ? -1 : 1;
  int warp = threadIdx.x & -kWarp, lane = threadIdx.x;
  for (int tried = 0; tried < count; tried += kWarp) {
    for (int n = 1; n <= kWarp; ++n) {
      const int candidate = warp + ((lane + n * step) & (kWarp - 1));
      if (threads[candidate]->can_run()) return candidate;
    }
    warp = (warp + step * kWarp + count) % count;
    lane = options.reversed ? 0 : kWarp - 1;
  }
  return -1;
}

void yield() {
  Thread& current = self();
  const int next = choose_thread();
  if (next < 0) return current.fibre.switch_to(host);
  threadIdx.x = next;
  if (&self() != &current) current.fibre.switch_to(self().fibre);
}

void run_threads() {
  while (true) {
    (*body)();
    if (!self().copies.empty()) fault("a thread ended with copies in flight");
    self().done = true;
    yield();
  }
}

void meet(Meeting& meeting, int expected) {
  if (meeting.arrived > 0 && meeting.expected != expected) fault("a barrier with two sizes");
  meeting.expected = expected;
  Thread& thread = self();
  thread.meeting = &meeting;
  thread.round = meeting.round;
  if (++meeting.arrived == expected) {
    meeting.arrived = 0;
    ++meeting.round;
    // Let the order, not the last arrival, say who goes on first.
    threadIdx.x = (threadIdx.x & -kWarp) + (options.reversed ? 0 : kWarp - 1);
    threadIdx.x = choose_thread();
    if (&self() != &thread) thread.fibre.switch_to(self().fibre);
  } else {
    yield();
  }
  thread.meeting = nullptr;
}

void run_block() {
  for (unsigned n = 0; n < blockDim.x; ++n) {
    Thread& thread = *threads[n];
    thread.done = false;
    thread.meeting = nullptr;
    thread.copies.clear();
    thread.groups = 0;
  }
  for (Warp& warp : warps) warp.meeting = {};
  for (Meeting& meeting : barriers) meeting = {};
  threadIdx = dim3(options.reversed ? blockDim.x - 1 : 0, 0, 0);
  host.switch_to(self().fibre);
  for (unsigned n = 0; n < blockDim.x && !first_fault; ++n) {
    if (!threads[n]->done) first_fault = "threads wait at a barrier or collective that others miss";
  }
  if (options.audit) options.audit->end_block();
}

}  // namespace

const char* run_grid(const cudaLaunchConfig_t& config, const GridOptions& grid_options,
                     const std::function<void()>& thread) {
  if (config.blockDim.x % kWarp != 0) return "a block of part of a warp";
  Guarded memory(config.dynamicSmemBytes, 16);
  options = grid_options;
  auditing = options.audit != nullptr;
  body = &thread;
  shared = &memory;
  first_fault = nullptr;
  gridDim = config.gridDim;
  blockDim = config.blockDim;
  while (threads.size() < blockDim.x) threads.push_back(std::make_unique<Thread>());
  warps.resize(blockDim.x / kWarp);
  for (unsigned n = 0; n < gridDim.x && !first_fault; ++n) {
    blockIdx = dim3(options.reversed ? gridDim.x - 1 - n : n, 0, 0);
    memory.poison();
    run_block();
  }
  if (first_fault) {
    for (const auto& stuck : threads) stuck->fibre.restart();
  }
  return first_fault;
}

void fault(const char* message) {
  first_fault = message;
  self().fibre.switch_to(host);
  __builtin_unreachable();
}

int architecture() { return options.architecture; }

void require_architecture(int architecture) {
  if (options.architecture < architecture) fault("an instruction that this architecture lacks");
}

float* shared_memory() { return reinterpret_cast<float*>(shared->data()); }

void barrier(int id, int count) {
  if (id < 0 || id >= kBarriers || count % kWarp != 0) fault("no such barrier");
  meet(barriers[id], count);
}

const Words* exchange(Collective kind, const Words& mine) {
  Warp& warp = warps[threadIdx.x / kWarp];
  if (warp.meeting.arrived > 0 && warp.kind != kind) fault("a warp in two collectives at once");
  warp.kind = kind;
  Words* words = warp.words[warp.meeting.round % 2];
  words[threadIdx.x % kWarp] = mine;
  meet(warp.meeting, kWarp);
  return words;
}

// The destination is NaN from now until the wait, as it may be anything on a GPU.
void copy_async(void* to, const void* from) {
  if (!shared->holds(to)) fault("a copy to outside shared memory");
  if (options.architecture < 80) {
    std::memcpy(to, from, 16);
  } else {
    std::memset(to, 0xff, 16);
    self().copies.push_back({to, from, self().groups});
  }
}

void commit_copies() { ++self().groups; }

void wait_for_copies(int pending) {
  std::vector<Copy>& copies = self().copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group < self().groups - pending; ++copy) {
    std::memcpy(copy->to, copy->from, 16);
  }
  copies.erase(copies.begin(), copy);
}

__attribute__((noinline)) void log_access(const void* address, int bytes) {
  options.audit->log(__builtin_return_address(0), address, bytes, shared->holds(address));
}

}  // namespace emulator

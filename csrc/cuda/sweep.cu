#include <algorithm>

#include "cuda/ring.h"
#include "cuda/softmax.h"
#include "cuda/sweep.h"

namespace fastcaps::cuda {
namespace {

enum class Mode {
  kVotes,     // store the votes
  kSum,       // the sum step alone
  kForward,   // the logits, and with Steps::kAll the rest of the pass
  kBackward,  // the same, with gc and gb
};

constexpr int kTeamBarriers = 15;
constexpr int kLongestSum = 1024;  // inputs that one thread adds in turn

// Backward holds three tiles in registers and reads a fourth, which takes more than 128 of them.
template <class P>
FASTCAPS_INLINE constexpr int most_warps(Mode mode) {
  return mode == Mode::kBackward ? 12 : P::kSweepWarps;
}

struct SweepArgs {
  Job job;
  SweepShape shape;
  Steps steps;
  int pass;
  const float* incoming;  // a plane to read: the logits' offsets, or what to sum by; may be null
  float* outgoing;        // the plane for the logits or c, with that for gc or gb after it
};

// A thread's place: 4 samples by 1 slot, for the inputs of its team.
struct Seat {
  int team, thread;  // the thread is counted within its team
  int tile_sample, sample;
  int tile_slot, end_slot, slot;
  int range, inputs;
  int64_t first_input;

  __device__ __forceinline__ explicit Seat(const SweepArgs& a) {
    const SweepShape& shape = a.shape;
    const int team_threads = shape.team_warps * kWarp;
    team = threadIdx.x / team_threads;
    thread = threadIdx.x % team_threads;
    // Blocks that read the same weights run side by side.
    const unsigned sample_tiles = (a.job.samples + kWarp - 1) / kWarp;
    tile_sample = blockIdx.x % sample_tiles * kWarp;
    tile_slot = blockIdx.x / sample_tiles % shape.tiles * shape.tile_slots;
    range = blockIdx.x / sample_tiles / shape.tiles;
    end_slot = min(tile_slot + shape.tile_slots, a.job.columns / kStep);
    sample = tile_sample + 4 * lane_g();
    slot = tile_slot + thread / kWarp * kWarpSlots + lane_t();
    first_input = min((int64_t{range} * shape.teams + team) * shape.team_inputs, a.job.p.I);
    inputs = min(shape.team_inputs, a.job.p.I - first_input);
  }

  __device__ __forceinline__ bool has_slot() const { return slot < end_slot; }
  __device__ __forceinline__ bool has_sample(const Job& job, int m) const {
    return has_slot() && sample + m < job.samples;
  }
};

// Calls body(m, c) for the first column c of each quad of a tile.
template <class Body>
__device__ __forceinline__ void for_each_quad(Body body) {
#pragma unroll
  for (int n = 0; n < 8; ++n) body(n / 2, n % 2 * 4);
}

__device__ __forceinline__ Quad quad_of(const VoteTile& tile, int m, int c) {
  return {{tile[m][c], tile[m][c + 1], tile[m][c + 2], tile[m][c + 3]}};
}

__device__ __forceinline__ Quad load_state(const Job& job, const Seat& seat, int vector, int m,
                                           int c) {
  if (!seat.has_sample(job, m)) return {};
  return load<Quad>(job.state + (seat.sample + m) * job.state_size + int64_t{vector} * job.columns +
                    seat.slot * kStep + c);
}

// Tiles in shared memory, one for each of `threads` threads, interleaved by quads.
struct SharedTiles {
  float* data;
  int threads;

  __device__ __forceinline__ float* at(int thread, int m, int c) const {
    return data + ((2 * m + c / 4) * threads + thread) * 4;
  }
};

// Reads a plane's entries for the thread's samples and output, one input ahead of their use.
class PlaneReader {
 public:
  __device__ __forceinline__ PlaneReader(const SweepArgs& a, const Seat& seat, bool reads,
                                         float otherwise)
      : stride_(a.job.planes.stride_i), ahead_{{otherwise, otherwise, otherwise, otherwise}} {
    if (!a.incoming || !reads || !seat.has_sample(a.job, 0) || seat.inputs == 0) return;
    const int j = seat.slot / (a.job.pitch / kStep);
    entry_ = a.incoming + seat.first_input * stride_ + j * a.job.planes.stride_j + seat.sample;
    ahead_ = load<Quad>(entry_);
  }

  __device__ __forceinline__ Quad next(bool more) {
    const Quad current = ahead_;
    if (entry_ && more) {
      entry_ += stride_;
      ahead_ = load<Quad>(entry_);
    }
    return current;
  }

 private:
  const int64_t stride_;
  const float* entry_ = nullptr;
  Quad ahead_;
};

// A team's shared memory for one input's softmax. A part has a row of 32 samples per output. The
// first part holds c or gb, the next ones each slot's share of the logits, the last ones of gc.
template <bool kBackward>
class Exchange {
  // The padding keeps both a slot's writers and a sample's readers in different banks.
  static constexpr int kRow = 40, kFourRows = 4 * kRow + 8;

 public:
  static int part_floats(int lanes) { return round_up(lanes * kFourRows, 32) + 16; }
  static FASTCAPS_INLINE int parts(const Job& job) {
    return 1 + (kBackward ? 2 : 1) * job.pitch / kStep;
  }

  // A barrier must follow.
  __device__ __forceinline__ Exchange(const SweepArgs& a, const Seat& seat, float* memory)
      : a_(a), seat_(seat), slots_(a.job.pitch / kStep), lanes_(a.shape.lanes) {
    const int part = a.shape.part_floats;
    memory += seat.team * parts(a.job) * part;
    // Rows that no slot writes have a logit of -inf.
    for (int n = seat.thread; n < parts(a.job) * part; n += a.shape.team_warps * kWarp) {
      memory[n] = n >= part && n < 2 * part ? -INFINITY : 0.0f;
    }
    const int slot = min(seat.slot, seat.end_slot - 1) - seat.tile_slot, j = slot / slots_;
    coefficients_ = memory + j / 4 * kFourRows + j % 4 * kRow + 4 * lane_g();
    share_ = coefficients_ + (1 + slot % slots_) * part;

    const int sample = seat.thread / lanes_.size, first_j = 4 * lanes_.lane;
    line_ = memory + lanes_.lane * kFourRows + sample;
    const bool stores = a.outgoing && seat.tile_sample + sample < a.job.samples;
    stored_ = stores ? (seat.end_slot - seat.tile_slot) / slots_ - first_j : 0;
    plane_offset_ = seat.first_input * a.job.planes.stride_i + seat.tile_sample + sample +
                    (seat.tile_slot / slots_ + first_j) * a.job.planes.stride_j;
  }

  // From each slot's share of an input's logits and gc, to the c or gb that it sums by.
  __device__ __forceinline__ Quad couple(const Quad& logits, const Quad& gc) {
    const int threads = a_.shape.team_warps * kWarp;
    if (seat_.has_slot()) {
      store(share_, logits);
      if constexpr (kBackward) store(share_ + slots_ * a_.shape.part_floats, gc);
    }
    team_barrier(1 + seat_.team, threads);
    if (seat_.thread < lanes_.size * kWarp) couple_line();
    team_barrier(1 + seat_.team, threads);
    return load<Quad>(coefficients_);
  }

 private:
  // A lane holds 4 outputs of one sample.
  __device__ __forceinline__ void couple_line() {
    const int part = a_.shape.part_floats;
    Quad c{}, gb{};
#pragma unroll 1
    for (int slot = 1; slot <= slots_; ++slot) {
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        c[n] += load<float>(line_ + slot * part + n * kRow);
        if constexpr (kBackward) gb[n] += load<float>(line_ + (slots_ + slot) * part + n * kRow);
      }
    }
    if (a_.steps == Steps::kAll) {
      softmax(c, gb);
#pragma unroll
      for (int n = 0; n < 4; ++n) store(line_ + n * kRow, kBackward ? gb[n] : c[n]);
    }
    if (kBackward || a_.steps == Steps::kLogits) store_in_planes(c, gb);
  }

  __device__ __forceinline__ void softmax(Quad& c, Quad& gb) const {
    const bool leaky = a_.job.p.leaky;
    const float peak = fmaxf(fmaxf(c[0], c[1]), fmaxf(c[2], c[3]));
    const float shift = softmax_shift(max_over(lanes_, peak), leaky);
#pragma unroll
    for (int n = 0; n < 4; ++n) c[n] = fast_exp(c[n] - shift);
    const float scale = softmax_scale(sum_over(lanes_, c[0] + c[1] + c[2] + c[3]), shift, leaky);
    float mean = 0.0f;
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      c[n] *= scale;
      mean = fmaf(c[n], gb[n], mean);
    }
    if constexpr (kBackward) {
      mean = sum_over(lanes_, mean);
#pragma unroll
      for (int n = 0; n < 4; ++n) gb[n] = c[n] * (gb[n] - mean);
    }
  }

  __device__ __forceinline__ void store_in_planes(const Quad& c, const Quad& gb) {
    const Planes& planes = a_.job.planes;
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      if (n >= stored_) continue;
      float* entry = a_.outgoing + plane_offset_ + n * planes.stride_j;
      store(entry, c[n]);
      if constexpr (kBackward) store(entry + planes.stride_plane, gb[n]);
    }
    plane_offset_ += planes.stride_i;
  }

  const SweepArgs& a_;
  const Seat& seat_;
  const int slots_;  // of one output
  const Lanes lanes_;
  float *share_, *coefficients_, *line_;
  int stored_;  // how many of the lane's outputs go to the planes
  int64_t plane_offset_;
};

__device__ __forceinline__ void add_dot(float& sum, const VoteTile& votes, int m, int c,
                                        const Quad& x) {
#pragma unroll
  for (int n = 0; n < 4; ++n) sum = fmaf(votes[m][c + n], x[n], sum);
}

__device__ __forceinline__ void accumulate(VoteTile& sums, const Quad& by, const VoteTile& votes) {
#pragma unroll
  for (int m = 0; m < 4; ++m) {
#pragma unroll
    for (int c = 0; c < kStep; ++c) sums[m][c] = fmaf(by[m], votes[m][c], sums[m][c]);
  }
}

template <class P>
__device__ __forceinline__ void store_votes(const Job& job, const Seat& seat, VoteRing<P>& ring) {
#pragma unroll 1
  for (int n = 0; n < seat.inputs; ++n) {
    VoteTile votes;
    ring.next(votes);
    for_each_quad([&](int m, int c) {
      const int64_t row = (seat.sample + m) * job.p.I + seat.first_input + n;
      if (!seat.has_sample(job, m)) return;
      store(job.votes + row * job.columns + seat.slot * kStep + c, quad_of(votes, m, c));
    });
  }
}

template <class P>
__device__ __forceinline__ void sum_votes(const SweepArgs& a, const Seat& seat, VoteRing<P>& ring,
                                          VoteTile& sums) {
  PlaneReader coefficients(a, seat, true, a.job.uniform_coupling());
#pragma unroll 1
  for (int left = seat.inputs; left > 0; --left) {
    VoteTile votes;
    ring.next(votes);
    accumulate(sums, coefficients.next(left > 1), votes);
  }
}

// Forward keeps the key in registers. Backward keeps gs there, and the key in shared memory.
template <class P, bool kBackward>
__device__ __forceinline__ void route_votes(const SweepArgs& a, const Seat& seat, VoteRing<P>& ring,
                                            float* memory, VoteTile& sums) {
  const Job& job = a.job;
  const int key = job.key_vector(a.pass);
  const SharedTiles keys{memory, a.shape.team_warps * kWarp};
  Quad held[4][2];
  for_each_quad([&](int m, int c) {
    held[m][c / 4] = load_state(job, seat, kBackward ? job.gs_vector(a.pass) : key, m, c);
    if (kBackward && seat.team == 0) {
      store(keys.at(seat.thread, m, c), load_state(job, seat, key, m, c));
    }
  });
  Exchange<kBackward> exchange(a, seat, memory + (kBackward ? keys.threads * kWarp : 0));
  PlaneReader offsets(a, seat, seat.slot % (job.pitch / kStep) == 0, 0.0f);
  __syncthreads();

#pragma unroll 1
  for (int left = seat.inputs; left > 0; --left) {
    VoteTile votes;
    ring.next(votes);
    Quad logits = offsets.next(left > 1), gc{};
    for_each_quad([&](int m, int c) {
      add_dot(kBackward ? gc[m] : logits[m], votes, m, c, held[m][c / 4]);
      if (kBackward) add_dot(logits[m], votes, m, c, load<Quad>(keys.at(seat.thread, m, c)));
    });
    const Quad coefficients = exchange.couple(logits, gc);
    if (a.steps == Steps::kAll) accumulate(sums, coefficients, votes);
  }
}

// The teams' sums meet in the rings, which are idle by now, and the first team adds them in order.
__device__ __forceinline__ void store_partial(const SweepArgs& a, const Seat& seat, float* ring,
                                              int ring_floats, const VoteTile& sums) {
  const int lane = threadIdx.x % kWarp;
  const SharedTiles tiles{ring, kWarp};
  __syncwarp();
  for_each_quad([&](int m, int c) { store(tiles.at(lane, m, c), quad_of(sums, m, c)); });
  __syncthreads();
  if (seat.team > 0) return;
  const Job& job = a.job;
  for_each_quad([&](int m, int c) {
    Quad sum = quad_of(sums, m, c);
#pragma unroll 1
    for (int team = 1; team < a.shape.teams; ++team) {
      const int offset = team * a.shape.team_warps * ring_floats;
      add_scaled(sum, 1.0f, load<Quad>(tiles.at(lane, m, c) + offset));
    }
    const int64_t row = int64_t{seat.range} * job.samples + seat.sample + m;
    if (seat.has_sample(job, m))
      store(job.partials + row * job.columns + seat.slot * kStep + c, sum);
  });
}

// Some steps of one pass. A thread holds 4 samples by one slot of the votes, of their sum, and of
// the vector that they are dotted with; a warp holds 32 samples by 4 slots; a team of warps covers
// the block's slots and walks its own inputs.
template <class P, Mode kMode>
__global__ void __launch_bounds__(most_warps<P>(kMode) * kWarp, 1)
    sweep_kernel(const __grid_constant__ SweepArgs a) {
  constexpr int kRingFloats = VoteRing<P>::kFloats;
  const Seat seat(a);
  float* ring_memory = shared_memory() + threadIdx.x / kWarp * kRingFloats;
  VoteRing<P> ring(a.job, ring_memory, seat.tile_sample, seat.slot - lane_t(), seat.end_slot,
                   seat.first_input, seat.inputs);
  if constexpr (kMode == Mode::kVotes) {
    store_votes(a.job, seat, ring);
  } else {
    VoteTile sums = {};
    if constexpr (kMode == Mode::kSum) {
      sum_votes(a, seat, ring, sums);
    } else {
      float* rest = shared_memory() + blockDim.x / kWarp * kRingFloats;
      route_votes<P, kMode == Mode::kBackward>(a, seat, ring, rest, sums);
    }
    if (a.steps != Steps::kLogits) store_partial(a, seat, ring_memory, kRingFloats, sums);
  }
}

Mode mode_of(const Job& job, Steps steps) {
  return steps == Steps::kSum ? Mode::kSum : (job.backward ? Mode::kBackward : Mode::kForward);
}

// Chooses a team's width, and as many teams as fit: none if one does not.
template <class P>
SweepShape plan_block(const Device& device, const Job& job, Steps steps) {
  const Mode mode = mode_of(job, steps);
  const int slots = job.columns / kStep, output_slots = job.pitch / kStep;
  SweepShape shape{};
  int team_floats = 0, block_floats = 0;
  if (mode == Mode::kSum) {
    const int warps = ceil_div(slots, kWarpSlots);
    shape.team_warps = ceil_div(warps, ceil_div(warps, 5));
    shape.tile_slots = shape.team_warps * kWarpSlots;
  } else {
    const int outputs = steps == Steps::kAll
                            ? job.p.J
                            : std::clamp<int64_t>(4 * kWarpSlots / output_slots, 1, job.p.J);
    if (outputs > 4 * kWarp) return shape;
    shape.tile_slots = outputs * output_slots;
    shape.lanes = power_of_two_above(ceil_div(outputs, 4), kWarp);
    shape.team_warps = std::max<int>(ceil_div(shape.tile_slots, kWarpSlots), shape.lanes);
    if (shape.team_warps > most_warps<P>(mode)) return shape;
    shape.part_floats = Exchange<false>::part_floats(shape.lanes);
    team_floats = shape.part_floats *
                  (job.backward ? Exchange<true>::parts(job) : Exchange<false>::parts(job));
    block_floats = job.backward ? shape.team_warps * kWarp * kWarp : 0;
  }
  team_floats += shape.team_warps * VoteRing<P>::kFloats;
  const int room = device.shared_per_block / int{sizeof(float)} - block_floats;
  shape.tiles = ceil_div(slots, shape.tile_slots);
  // More teams than would have an input each on a full GPU only leave multiprocessors empty.
  const int64_t work = job.p.I * shape.tiles * ceil_div(job.samples, kWarp);
  shape.teams =
      std::min<int64_t>({most_warps<P>(mode) / shape.team_warps, kTeamBarriers, room / team_floats,
                         job.p.I, ceil_div(work, device.multiprocessors)});
  shape.shared_bytes = (shape.teams * team_floats + block_floats) * sizeof(float);
  return shape;
}

// A multiprocessor holds one block, so the ranges are cut to fill a whole number of waves.
void plan_ranges(const Device& device, const Job& job, SweepShape& shape) {
  const int64_t blocks_per_range = ceil_div(job.samples, kWarp) * shape.tiles;
  const int64_t block_overhead = ceil_div(4 * kStep, job.depth);  // in inputs
  int64_t best = INT64_MAX;
  for (int waves = 1; waves <= 8; ++waves) {
    const int64_t wanted = std::max<int64_t>(waves * device.multiprocessors / blocks_per_range, 1);
    const int64_t inputs = std::min<int64_t>(ceil_div(job.p.I, wanted * shape.teams), kLongestSum);
    const int64_t ranges = ceil_div(job.p.I, inputs * shape.teams);
    const int64_t time =
        ceil_div(ranges * blocks_per_range, device.multiprocessors) * (inputs + block_overhead);
    if (time < best) {
      best = time;
      shape.team_inputs = inputs;
      shape.ranges = ranges;
    }
  }
}

void launch(const Queue& queue, Primitive primitive, Mode mode, const SweepArgs& a) {
  const auto kernel = with_primitive(primitive, [mode](auto type) {
    using P = decltype(type);
    void (*const kernels[])(SweepArgs) = {
        sweep_kernel<P, Mode::kVotes>, sweep_kernel<P, Mode::kSum>, sweep_kernel<P, Mode::kForward>,
        sweep_kernel<P, Mode::kBackward>};
    return kernels[static_cast<int>(mode)];
  });
  const SweepShape& shape = a.shape;
  const int64_t blocks = ceil_div(a.job.samples, kWarp) * shape.tiles * shape.ranges;
  queue.launch("sweep", kernel,
               {blocks, shape.teams * shape.team_warps * kWarp, shape.shared_bytes}, a);
}

}  // namespace

SweepShape plan_sweep(const Device& device, const Job& job, Primitive primitive, Steps steps) {
  SweepShape shape = with_primitive(
      primitive, [&](auto type) { return plan_block<decltype(type)>(device, job, steps); });
  if (shape.fits()) plan_ranges(device, job, shape);
  return shape;
}

void launch_sweep(const Queue& queue, const Job& job, Primitive primitive, const SweepShape& shape,
                  Steps steps, int pass) {
  SweepArgs a{job, shape, steps, pass, nullptr, nullptr};
  if (steps != Steps::kSum) {
    a.incoming = job.offsets;
    if (job.backward || steps == Steps::kLogits)
      a.outgoing = job.planes.at(job.c_plane(pass), 0, 0, 0);
  } else if (!job.is_uniform(pass)) {
    a.incoming = job.planes.at(job.summed_plane(pass), 0, 0, 0);
  }
  launch(queue, primitive, mode_of(job, steps), a);
}

void launch_votes(const Queue& queue, const Job& job, Primitive primitive,
                  const SweepShape& shape) {
  launch(queue, primitive, Mode::kVotes, {job, shape, Steps::kSum, 0, nullptr, nullptr});
}

}  // namespace fastcaps::cuda

// The cost model: how a routing call is laid over lanes, caches and tasks. It looks at sizes and
// strides only, never at the thread count, so that results keep their bits on any number of
// threads.
//
// A tile is the samples that share a vector. Each takes `spread` lanes, so a step through the
// inputs covers `spread` of them. Where samples and inputs are too few to fill lanes, or capsules
// are long, the lanes run `along` one capsule instead, and whatever belongs to a pair is repeated
// in all of them. A chunk is the tiles that go through all passes together.
#pragma once

#include "cpu/vec.h"

namespace fastcaps::cpu::FASTCAPS_ISA {

constexpr int kBlockSteps = 4;  // steps that are routed together, sharing their loads of V and s

struct Plan {
  int spread;
  int along;  // lanes that hold one capsule: 1 or all
  int64_t tiles, steps;
  int64_t output, routed;  // vectors in an output capsule, and in what is routed to it
  int64_t columns;         // J * routed
  int64_t vote_vectors;    // in a step: `columns`, or `routed` if all outputs get the same
  bool keep_votes;         // a chunk's votes are made once and kept, not made in each pass
  int64_t chunk;           // tiles in a chunk
  int64_t group;    // tiles that one task takes, to share its reads of weights or cache lines
  int64_t slices;   // parts of the batch that run on their own; if 1, threads share each chunk
  int64_t pieces;   // parts of the steps, each with its own partial sum
  int64_t run;      // pieces whose sums are added first, by one thread if there are few threads
  bool by_weights;  // adjacent tasks share their weights, not their tiles
  int64_t column_parts;  // of the products with dense weights, where the steps are too few
  int64_t output_parts;  // of the outputs, between passes
  int64_t tasks;         // that can run at once
  double cycles;
};

// The passes of backward leave one coefficient per pair in each of these slots: first every c, then
// the logits' gradients from the last pass down. The votes' gradient is the sum, over the first
// `terms` slots, of coefficient times the same slot's plane: the sums' gradient, or the key.
struct Slots {
  int first_pass, passes, terms, count;

  explicit Slots(const RouteParams& p)
      : first_pass(p.first_backward_pass()),
        passes(p.passes - first_pass),
        terms(p.detach ? 1 : 2 * passes - !p.query),
        count(p.grad_prior ? 2 * passes : terms) {}

  int coupling(int pass) const { return pass - first_pass; }
  int logit(int pass) const { return 2 * passes - 1 - coupling(pass); }
};

class Planner {
 public:
  Planner(const RouteParams& p, bool backward) : p_(p), backward_(backward), slots_(p) {}

  Plan best() const {
    Plan best{};
    const auto consider = [&](int spread, int along) {
      const int64_t tiles = ceil_div(p_.B * spread * along, kLanes);
      // Lanes with weights of their own cannot share them between tiles.
      const int64_t most = dense() && spread * along > 1 ? 1 : min(2 * tiles - 1, kMostTiles);
      for (int64_t chunk = 1; chunk <= most; chunk *= 2) {
        for (int keep = 0; keep <= (visits() > 1); ++keep) {
          const Plan plan = evaluate(spread, along, min(chunk, tiles), keep);
          if (plan.cycles > 0 && (best.cycles == 0 || plan.cycles < best.cycles)) best = plan;
        }
      }
    };
    for (int spread = 1; spread <= kLanes; spread *= 2) {
      if (!dense() || spread == 1 || p_.B * spread <= kLanes) consider(spread, 1);
    }
    consider(1, kLanes);
    return best;
  }

 private:
  static constexpr int64_t kMostTiles = 128;
  static constexpr int64_t kMostTasks = 64, kFewestSlices = 16;
  static constexpr int64_t kLongestSum = 1024;  // steps; rounding errors grow with it
  static constexpr double kTaskCycles = 16e3, kBarrierCycles = 12e3;
  static constexpr double kWaiting = 0.12;  // of a shared phase, for its slowest thread
  static constexpr double kMegabyte = 1 << 20, kVectorBytes = 4 * kLanes;
  static constexpr double kCoreCache = 0.4 * kMegabyte, kSharedCache = 24 * kMegabyte;
  static constexpr double kScratchBytes = 12 * kMegabyte;  // for a chunk, unless weights are larger
  static constexpr double kSliceBytes = 2 * kMegabyte;     // for the chunk of each thread
  static constexpr double kPartialBytes =
      8 * kMegabyte;  // for slices' weight gradients, unless u is larger

  bool dense() const { return p_.votes == Votes::kDense; }

  // Passes that need the votes.
  int visits() const {
    if (!backward_) return p_.passes;
    return slots_.passes - !(p_.has_query(slots_.first_pass) || p_.grad_prior);
  }

  // Cycles to stream `bytes` from the level of memory that holds `footprint`.
  static double traffic(double bytes, double footprint) {
    return bytes * (footprint <= kCoreCache ? 0.01 : footprint <= kSharedCache ? 0.04 : 0.2);
  }

  // A power of two, which divides evenly among the usual numbers of cores.
  static int64_t tasks_worth(double cycles) {
    int64_t tasks = 1;
    while (tasks < kMostTasks && 2 * tasks * kTaskCycles <= cycles) tasks *= 2;
    return tasks;
  }

  static double idleness(int64_t tasks, int64_t cores) {
    return static_cast<double>(ceil_div(tasks, cores) * cores) / tasks;
  }

  double weight_bytes() const { return dense() ? 4.0 * p_.I * p_.J * p_.D * p_.K : 0; }

  // Cycles to make one vector of votes.
  double make_cycles(const Plan& plan) const {
    if (dense()) {
      const int sets = plan.spread * plan.along;  // of weights
      const double read = traffic(4.0 * p_.K * sets / plan.chunk, weight_bytes());
      if (plan.along > 1) return read + 20 + p_.K * kLanes / 4.0 + (p_.K % 4) * kLanes;
      return read + 1 + p_.K * (plan.spread > 1 ? kLanes / 4.0 : plan.chunk > 1 ? 0.52 : 0.65);
    }
    const bool adjacent = plan.spread == (p_.u.stride_i == 1 ? kLanes : 1);
    const double bytes = kVectorBytes * plan.tiles * plan.steps * plan.vote_vectors;
    if (plan.along > 1) {
      const double scalars = p_.u.stride_d == 1 ? 10 + 2 * (p_.K % kLanes) : 4 * p_.K;
      return 1 + scalars / plan.routed + traffic(kVectorBytes, bytes);
    }
    if (p_.u.stride_d <= 1) return 2.5 + traffic(kVectorBytes, bytes);
    return (adjacent ? 1 : kLanes) + traffic(kVectorBytes + 256.0 / plan.group, bytes);
  }

  // Its cycles are 0 if it needs too much memory.
  Plan evaluate(int spread, int along, int64_t chunk, bool keep_votes) const {
    Plan plan{};
    const int64_t routed = plan.routed = ceil_div(p_.routed_size(), along);
    const int64_t output = plan.output = ceil_div(p_.D, along);
    const bool same_votes = p_.votes == Votes::kShared || (!dense() && p_.u.stride_j == 0);
    plan.spread = spread;
    plan.along = along;
    plan.tiles = ceil_div(p_.B * spread * along, kLanes);
    plan.steps = ceil_div(p_.I, spread);
    plan.columns = p_.J * routed;
    plan.vote_vectors = same_votes ? routed : plan.columns;
    plan.keep_votes = keep_votes;
    plan.chunk = chunk;
    plan.by_weights = (dense()     ? weight_bytes()
                       : p_.weight ? 4.0 * p_.J * p_.D * p_.K
                                   : 0) > kSharedCache / 3;
    plan.group = min<int64_t>(chunk, dense() ? 2 : p_.u.stride_d > 1 ? 64 / kLanes : 1);

    const double steps = plan.steps, columns = plan.columns, passes = p_.passes;
    const double votes = steps * plan.vote_vectors;
    const double kept_bytes = keep_votes ? chunk * votes * kVectorBytes : 0;
    const double planes = p_.J * max(output, routed) * (backward_ ? 3 * passes + 1 : 2);
    const double coefficients = backward_ ? steps * p_.J * slots_.count : 0;
    const double other_bytes = chunk * (planes + coefficients) * kVectorBytes;
    const double budget = max(kScratchBytes, 2 * weight_bytes());
    if (kept_bytes > budget || (chunk > 1 && other_bytes > budget / (keep_votes ? 3 : 1))) {
      return plan;
    }
    const double state_bytes = kept_bytes + other_bytes;

    // Cycles for one tile: its sweeps, and what lies between them.
    double sweeps = votes * make_cycles(plan) * (keep_votes ? 1 : visits()) +
                    steps * passes * (1.5 * columns + (along > 1 ? 12.0 : 8.0) * p_.J + 40);
    if (keep_votes) sweeps += traffic(votes * kVectorBytes * visits(), state_bytes);
    if (backward_) {
      sweeps +=
          steps * columns *
          (0.7 * slots_.terms + (dense() ? (spread * along > 1 ? kLanes / 2.0 : 1.1) * p_.K : 0));
      // A block of the votes' gradient spans the chunk, and outgrows the first-level cache with it.
      if (dense()) sweeps += steps * columns * 1.2 * max(0, 62 - __builtin_clzll(chunk));
      sweeps += traffic(2 * coefficients * kVectorBytes, state_bytes);
      sweeps += traffic(3 * weight_bytes() / chunk, 2 * weight_bytes());
      if (dense())
        sweeps += traffic(steps * planes * kVectorBytes / 8, chunk * planes * kVectorBytes);
    }
    double finish =
        passes * p_.J * (40 + 8 * output + routed * __builtin_ctz(spread) + (along > 1 ? 60 : 0));
    if (p_.votes == Votes::kShared) {
      const double product = p_.D * (along > 1 ? 3 + 1.5 * routed : 0.6 * p_.K);
      finish += (backward_ ? 4 : 2) * passes * p_.J * product;
    }

    const int64_t chunks = ceil_div(plan.tiles, chunk), groups = ceil_div(chunk, plan.group);
    const int64_t blocks = ceil_div(plan.steps, kBlockSteps);
    const int64_t worth = tasks_worth(plan.tiles * (sweeps + finish));
    plan.pieces = ceil_div(plan.steps, kLongestSum);
    plan.slices = plan.column_parts = plan.output_parts = 1;
    double overhead = 500;
    const double partial_budget = max(kPartialBytes, 8.0 * p_.B * p_.I * p_.K);
    const double gradient_bytes = p_.grad_weight ? weight_bytes() : 0;
    int64_t slices = worth;
    while ((slices - 1) * gradient_bytes > partial_budget) slices /= 2;
    slices = min(chunks, slices);
    const double partial_bytes = (slices - 1) * gradient_bytes;
    const int64_t shared_tasks = tasks_worth(chunk * sweeps / passes);
    if (state_bytes <= kSliceBytes && slices >= min(shared_tasks, kFewestSlices)) {
      plan.slices = plan.tasks = slices;
      overhead += traffic(2 * partial_bytes, partial_bytes) / chunks;
    } else {
      // Adjacent tasks read the same piece of the weights, which should stay in cache meanwhile.
      const auto for_cache =
          plan.by_weights && groups > 1 ? static_cast<int64_t>(weight_bytes() / kMegabyte) : 0;
      const int64_t wanted = max(ceil_div(shared_tasks, groups), min(for_cache, kMostTasks));
      plan.pieces = max(plan.pieces, min(wanted, blocks));
      plan.tasks = groups * plan.pieces;
      if (dense() && 2 * blocks <= shared_tasks) {
        plan.column_parts = min(shared_tasks / blocks, ceil_div(plan.columns, 64));
        plan.tasks = max(plan.tasks, blocks * plan.column_parts);
      }
      const double between = chunk * (finish / passes + plan.pieces * columns);
      plan.output_parts = min(p_.J, tasks_worth(between));
      overhead += 2 * passes * kBarrierCycles + kWaiting * chunk * sweeps;
    }
    plan.run = p_.over_inputs || plan.pieces % 8 != 0 ? 1 : 8;
    // Partial sums and planes pass from core to core unless slices keep them apart.
    const double passed = (plan.pieces / plan.run + 2) * columns * kVectorBytes;
    finish += passes * (2 * plan.pieces * columns + (plan.slices > 1 ? 0.02 : 0.2) * passed);

    const double idle = 0.93 * idleness(plan.tasks, min<int64_t>(worth, 2)) +
                        0.06 * idleness(plan.tasks, min<int64_t>(worth, 16)) +
                        0.01 * idleness(plan.tasks, worth);
    plan.cycles = (plan.tiles * (sweeps + finish) + chunks * overhead) * idle;
    return plan;
  }

  const RouteParams& p_;
  const bool backward_;
  const Slots slots_;
};

}  // namespace fastcaps::cpu::FASTCAPS_ISA

// The state of one routing call: which sample and input each lane holds, and the scratch memory.
#pragma once

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

#include "cpu/plan.h"
#include "cpu/team.h"
#include "cpu/transfer.h"

namespace fastcaps::cpu::FASTCAPS_ISA {

// A tile's lanes and planes. A plane has one vector per column, and equal numbers in the lanes of
// one sample. Forward uses the first of each kind; backward has one per pass, or per slot.
struct Tile {
  Flags has_sample;
  uint32_t first_lanes;  // a bit for the first lane of each sample
  int64_t sample[kLanes];
  int64_t u_offset[kLanes], grad_u_offset[kLanes], prior_offset[kLanes], mask_offset[kLanes];

  Vec* planes;        // [slots][J][routed]: keys, and gradients of the sums
  Vec* s;             // [passes][J][D]
  Vec* total;         // [J][D]: forward V, backward the gradient of the earlier passes' v
  Vec* norms;         // [passes][3][J], over inputs: m, z, and the mean gradient of the couplings
  Vec* partials;      // [pieces][J * routed + 2 J]: sums, then over inputs their m and their mass
  Vec* votes;         // [steps][vote_vectors], if kept
  Vec* coefficients;  // [steps][slots][J]
};

struct Chunk {
  int64_t first_tile, size;
  Tile* tiles;
  Vec* grad_u_parts;  // [column_parts][steps][K][size], if the columns are split
};

// One thread's own memory.
struct Worker {
  Vec* votes;     // [group][kBlockSteps][vote_vectors], if not kept; or the gradient of given votes
  Vec* logits;    // [kBlockSteps][J], then two rows of J for passing use
  Vec* u;         // [K][group] packed, or [kBlockSteps][samples][K in whole vectors] as rows
  Vec* grad_u;    // [kBlockSteps][K][chunk]
  Vec* grad;      // [kBlockSteps][column_block][chunk]: the votes' gradient
  Vec* weights;   // a block of weights, or of their gradient
  Vec* capsules;  // three planes for a few outputs
};

// Hands out parts of one allocation. Without memory it only adds up their sizes.
struct Arena {
  char* memory;
  size_t used = 0;

  template <class T = Vec>
  T* take(int64_t count) {
    T* part = memory ? reinterpret_cast<T*>(memory + used) : nullptr;
    used += (count * sizeof(T) + 63) / 64 * 64;
#ifdef __SANITIZE_ADDRESS__  // which could not otherwise see one part run into the next
    if (memory) __asan_poison_memory_region(memory + used, 256);
    used += 256;
#endif
    return part;
  }
};

class Job {
 public:
  Job(const RouteParams& params, bool is_backward, Context& context)
      : p(params),
        backward(is_backward),
        plan(Planner(p, backward).best()),
        slots(p),
        team(context, max(plan.tasks, plan.slices > 1 ? 1 : plan.chunk * plan.output_parts)),
        pieces_a_task(plan.slices > 1 || plan.tasks >= 4 * plan.run * team.size() ? plan.run : 1),
        routed(plan.routed),
        vote_stride(plan.vote_vectors == plan.columns ? routed : 0),
        step_stride(plan.vote_vectors + (plan.vote_vectors % 64 == 0 ? 6 : 0)),
        partial_size(plan.columns + 2 * p.J),
        column_block(min(plan.columns, max<int64_t>(96, 2560 / (kLanes * plan.chunk)))),
        weight_block(max<int64_t>(1, 2048 / (kLanes * p.K))),
        output_block(min(p.J, max<int64_t>(1, 128 / max(plan.output, routed)))) {
    Arena sizes{nullptr};
    carve(sizes);
    Arena arena{static_cast<char*>(context.allocate(sizes.used))};
    carve(arena);
    weight = float_weights(context);
  }

  // Points the lanes of the worker's chunk at the samples of chunk `index`.
  const Chunk& start_chunk(int64_t index, int worker) const {
    Chunk& chunk = chunks_[worker];
    chunk.first_tile = index * plan.chunk;
    chunk.size = min(plan.chunk, plan.tiles - chunk.first_tile);
    for (int64_t t = 0; t < chunk.size; ++t) {
      Tile& tile = chunk.tiles[t];
      tile.first_lanes = 0;
      for (int lane = 0; lane < kLanes; ++lane) {
        const int64_t own =
            ((chunk.first_tile + t) * kLanes + lane) >> __builtin_ctz(plan.spread * plan.along);
        const int64_t sample = tile.sample[lane] = min(own, p.B - 1);
        tile.has_sample[lane] = own < p.B ? -1 : 0;
        tile.first_lanes |= static_cast<uint32_t>(own < p.B && input_in_step(lane) == 0) << lane;
        tile.u_offset[lane] = p.sample_offset(p.u, sample);
        if (p.grad_u.data) tile.grad_u_offset[lane] = p.sample_offset(p.grad_u, sample);
        if (p.prior.data) tile.prior_offset[lane] = p.sample_offset(p.prior, sample);
        if (p.mask.data) tile.mask_offset[lane] = p.sample_offset(p.mask, sample);
      }
    }
    return chunk;
  }

  int input_in_step(int lane) const { return lane & (plan.spread - 1); }

  // Each lane's row in a tensor [..., I, ...] whose samples start at `sample_offset`.
  Rows input_rows(const Tile& tile, const int64_t* sample_offset, int64_t stride_i,
                  int64_t step) const {
    Rows rows;
    rows.owners = 0;
    FASTCAPS_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
      const int64_t input = step * plan.spread + input_in_step(lane);
      rows.offset[lane] = sample_offset[lane] + min(input, p.I - 1) * stride_i;
      rows.owners |= static_cast<uint32_t>(input < p.I && tile.has_sample[lane]) << lane;
    }
    return rows;
  }

  // Between a span of whole capsules, each of `size` numbers, and vectors in this job's layout.
  void read(Span span, int64_t size, const Rows& rows, Flags present, Vec* to) const {
    if (plan.along == 1) return pack(span, rows, present, to);
    each_capsule(span, size, rows, [&](const Span& capsule, int64_t at) {
      present[0] ? read_row(capsule, to + at)
                 : fill(to + at, ceil_div(capsule.count, kLanes), Vec{});
    });
  }

  // Overwrites `from` if the row is absent.
  void write(Span span, int64_t size, const Rows& rows, Flags present, Vec* from) const {
    if (plan.along == 1) return unpack(span, rows, present, from);
    each_capsule(span, size, rows, [&](const Span& capsule, int64_t at) {
      if (!present[0]) fill(from + at, ceil_div(capsule.count, kLanes), Vec{});
      write_row(capsule, from + at);
    });
  }

  // Each lane's row in a contiguous tensor [B, size].
  static Rows sample_rows(const Tile& tile, int64_t size) {
    Rows rows;
    for (int lane = 0; lane < kLanes; ++lane) rows.offset[lane] = tile.sample[lane] * size;
    rows.owners = tile.first_lanes;
    return rows;
  }

  // The lanes that hold an input in this step: not padding, and not masked.
  FASTCAPS_INLINE Flags present(const Tile& tile, int64_t step) const {
    Flags flags;
    FASTCAPS_UNROLL for (int lane = 0; lane < kLanes; ++lane) flags[lane] = lane;
    const auto inputs_left = static_cast<int32_t>(p.I - step * plan.spread);
    flags = tile.has_sample & ((flags & (plan.spread - 1)) < inputs_left);
    if (!p.mask.data) return flags;
    const Rows rows = input_rows(tile, tile.mask_offset, p.mask.stride_i, step);
    Flags bytes = {};
    FASTCAPS_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
      bytes[lane] = static_cast<const uint8_t*>(p.mask.data)[rows.offset[lane]];
    }
    return flags & (bytes != 0);
  }

  Vec* key(const Tile& tile, int pass) const {
    return tile.planes + (backward ? slots.logit(pass) : 0) * plan.columns;
  }
  Vec* grad_sums(const Tile& tile, int pass) const {
    return tile.planes + slots.coupling(pass) * plan.columns;
  }
  Vec* coefficients(const Tile& tile, int64_t step, int slot) const {
    return tile.coefficients + (step * slots.count + slot) * p.J;
  }
  Range piece(int64_t index) const { return part_of(plan.steps, plan.pieces, index, kBlockSteps); }
  int64_t weight_count() const { return (p.votes == Votes::kDense ? p.I : 1) * p.J * p.D * p.K; }

  // Whether a backward pass has a use for the gradient of its key.
  bool wants_key_gradient(int pass) const {
    return !p.detach && (pass > 0 || (p.query && (p.grad_query || p.grad_keys)));
  }

  const RouteParams& p;
  const bool backward;
  const Plan plan;
  const Slots slots;
  const Team team;
  const int64_t pieces_a_task;  // a whole run, if that leaves every thread enough tasks
  const int64_t routed;
  const int64_t vote_stride;  // from one output's votes to the next's
  const int64_t step_stride;  // of votes; padded, or a block's steps would share cache sets
  const int64_t partial_size;
  // How many columns, or outputs, go through the first-level cache at a time.
  const int64_t column_block, weight_block, output_block;
  const float* weight;
  Worker* workers;

 private:
  template <class Body>
  static void each_capsule(Span span, int64_t size, const Rows& rows, Body body) {
    if (size % kLanes == 0) size = span.count;  // no padding lies between them
    const int64_t first = span.first + rows.offset[0];
    for (int64_t k = 0, at = 0; k < span.count; k += size, at += ceil_div(size, kLanes)) {
      body(Span{span.data, span.dtype, first + k * span.stride, span.stride, size}, at);
    }
  }

  void carve(Arena& arena) {
    const bool dense = p.votes == Votes::kDense;
    const int64_t chunk_count = plan.slices > 1 ? team.size() : 1, outputs = p.J * plan.output;
    chunks_ = arena.take<Chunk>(chunk_count);
    for (int64_t c = 0; c < chunk_count; ++c) {
      Chunk chunk{};
      chunk.tiles = arena.take<Tile>(plan.chunk);
      if (backward && plan.column_parts > 1) {
        chunk.grad_u_parts = arena.take(plan.column_parts * plan.steps * p.K * plan.chunk);
      }
      for (int64_t t = 0; t < plan.chunk; ++t) {
        Tile unplaced, &tile = arena.memory ? chunk.tiles[t] : unplaced;
        tile.planes = arena.take((backward ? 2 * slots.passes : 1) * plan.columns);
        tile.s = arena.take(backward ? slots.passes * outputs : 0);
        tile.total = arena.take(outputs);
        tile.norms = arena.take(backward && p.over_inputs ? slots.passes * 3 * p.J : 0);
        tile.partials = arena.take(plan.pieces * partial_size);
        tile.votes = arena.take(plan.keep_votes ? plan.steps * step_stride : 0);
        tile.coefficients = arena.take(backward ? plan.steps * slots.count * p.J : 0);
      }
      if (arena.memory) chunks_[c] = chunk;
    }
    workers = arena.take<Worker>(team.size());
    const int64_t block = min<int64_t>(kBlockSteps, plan.steps), row = ceil_div(p.K, kLanes);
    const int64_t grad_tiles = backward && dense ? plan.chunk : 0;
    for (int w = 0; w < team.size(); ++w) {
      Worker unplaced, &worker = arena.memory ? workers[w] : unplaced;
      const int64_t made = plan.keep_votes ? 0 : step_stride;
      const int64_t returned = !backward || dense ? 0 : p.weight ? routed : plan.columns;
      worker.votes = arena.take(plan.group * block * max(made, returned));
      worker.logits = arena.take((kBlockSteps + 2) * p.J);
      worker.u = arena.take(dense ? max(p.K * plan.group, block * grad_tiles * kLanes * row) : 0);
      worker.grad_u = arena.take(block * p.K * grad_tiles);
      worker.grad = arena.take(block * column_block * grad_tiles);
      worker.weights =
          arena.take(dense ? max(weight_block * p.K, 2 * column_block * plan.along * row)
                     : p.weight && plan.along > 1 ? p.D * row + 1
                                                  : 0);
      worker.capsules = arena.take(3 * output_block * max(plan.output, routed));
    }
  }

  const float* float_weights(Context& context) const {
    if (!p.weight || p.u.dtype == DType::kFloat32) return static_cast<const float*>(p.weight);
    const int64_t count = weight_count();
    Vec* wide = static_cast<Vec*>(context.allocate(ceil_div(count, kLanes) * sizeof(Vec)));
    team.for_each(team.size(), [&](int64_t index, int) {
      const Range part = part_of(count, team.size(), index, kLanes);
      read_row({const_cast<void*>(p.weight), p.u.dtype, part.begin, 1, part.size()},
               wide + part.begin / kLanes);
    });
    return reinterpret_cast<const float*>(wide);
  }

  Chunk* chunks_;
};

template <int kCount>
struct Steps {
  static constexpr int value = kCount;
};

// Calls body(Steps<n>, first step) for blocks that cover the range.
template <class Body>
FASTCAPS_INLINE void for_blocks(Range steps, Body body) {
  int64_t step = steps.begin;
  for (; step + kBlockSteps <= steps.end; step += kBlockSteps) body(Steps<kBlockSteps>{}, step);
  for (; step < steps.end; ++step) body(Steps<1>{}, step);
}

}  // namespace fastcaps::cpu::FASTCAPS_ISA

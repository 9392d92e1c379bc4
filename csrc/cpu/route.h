// The order of a routing call's phases, and their tasks.
#pragma once

#include "cpu/finish.h"
#include "cpu/grad.h"
#include "cpu/sweep.h"
#include "cpu/votes.h"

namespace fastcaps::cpu::FASTCAPS_ISA {

// Takes one chunk through all its passes, on one thread or on all of them.
class ChunkRun {
 public:
  ChunkRun(const Job& job, const Chunk& chunk, const Team& team)
      : job_(job), p_(job.p), plan_(job.plan), chunk_(chunk), team_(team) {}

  void forward() {
    if (p_.query) each_output([](const Outputs& outputs) { outputs.before_forward(); });
    for (int pass = 0; pass < p_.passes; ++pass) {
      sweep(pass, true);
      each_output([=](const Outputs& outputs) { outputs.after_forward(pass); });
    }
  }

  void backward(float* grad_weight, bool is_first) {
    each_output([](const Outputs& outputs) { outputs.before_backward(); });
    const bool wants_coefficients = p_.grad_u.data || grad_weight || p_.grad_prior;
    for (int pass = p_.passes - 1; pass >= job_.slots.first_pass; --pass) {
      const bool has_sum = job_.wants_key_gradient(pass);
      if (has_sum || wants_coefficients) sweep(pass, p_.has_query(pass) || p_.grad_prior);
      if (has_sum) each_output([=](const Outputs& outputs) { outputs.after_backward(pass); });
    }
    const bool dense = p_.votes == Votes::kDense;
    if (dense && (p_.grad_u.data || grad_weight)) dense_gradients(grad_weight, is_first);
    if (p_.grad_prior || (!dense && p_.grad_u.data)) other_gradients(!dense && p_.grad_u.data);
  }

 private:
  // Calls body(first tile, number of tiles, piece, worker).
  template <class Body>
  void each_piece(Body body) const {
    const int64_t groups = ceil_div(chunk_.size, plan_.group);
    const int64_t together = job_.pieces_a_task, parts = plan_.pieces / together;
    team_.for_each(groups * parts, [&](int64_t task, int worker) {
      const int64_t first = (plan_.by_weights ? task % groups : task / parts) * plan_.group;
      const int64_t part = plan_.by_weights ? task / groups : task % parts;
      for (int64_t piece = part * together; piece < (part + 1) * together; ++piece) {
        body(chunk_.tiles + first, min(plan_.group, chunk_.size - first), piece,
             job_.workers[worker]);
      }
    });
  }

  // Calls body(steps, columns, index of the columns, worker), for all tiles at once.
  template <class Body>
  void each_weight_part(Body body) const {
    const int64_t parts = plan_.column_parts;
    const int64_t ranges = min(ceil_div(plan_.steps, kBlockSteps), plan_.tasks);
    team_.for_each(ranges * parts, [&](int64_t task, int worker) {
      body(part_of(plan_.steps, ranges, task / parts, kBlockSteps),
           part_of(plan_.columns, parts, task % parts, 16), task % parts, job_.workers[worker]);
    });
  }

  template <class Body>
  void each_output(Body body) const {
    const int64_t parts = plan_.output_parts, tiles = chunk_.size;
    const bool by_weights = plan_.by_weights && p_.votes == Votes::kShared;
    team_.for_each(parts * tiles, [&](int64_t task, int worker) {
      const Range part = part_of(p_.J, parts, by_weights ? task / tiles : task % parts);
      const Tile& tile = chunk_.tiles[by_weights ? task % tiles : task / parts];
      for (int64_t j = part.begin; j < part.end; j += job_.output_block) {
        body(Outputs(job_, tile, {j, min(part.end, j + job_.output_block)}, job_.workers[worker]));
      }
    });
  }

  void make_kept_votes(const Tile* tiles, int64_t count, int64_t step, Range columns,
                       const Worker& worker) const {
    make_votes(job_, tiles, count, step, columns, tiles->votes + step * job_.step_stride,
               count > 1 ? tiles[1].votes - tiles[0].votes : 0, worker);
  }

  void make_votes_by_columns() {
    each_weight_part([&](Range steps, Range columns, int64_t, const Worker& worker) {
      for (int64_t step = steps.begin; step < steps.end; ++step) {
        for (int64_t t = 0; t < chunk_.size; t += plan_.group) {
          make_kept_votes(chunk_.tiles + t, min(plan_.group, chunk_.size - t), step, columns,
                          worker);
        }
      }
    });
    has_votes_ = true;
  }

  void sweep(int pass, bool needs_votes) {
    if (needs_votes && !has_votes_ && plan_.keep_votes && plan_.column_parts > 1) {
      make_votes_by_columns();
    }
    const bool makes_votes = needs_votes && !has_votes_;
    const int64_t size = job_.step_stride;
    const Range all{0, plan_.columns};
    each_piece([&](const Tile* tiles, int64_t count, int64_t piece, const Worker& worker) {
      // A task's later pieces share one place, and are added to its first as they are done.
      const int64_t later = piece % job_.pieces_a_task, place = piece - later + (later > 0);
      const auto partial = [&](int64_t t) { return tiles[t].partials + place * job_.partial_size; };
      const bool has_sum = !job_.backward || job_.wants_key_gradient(pass);
      for (int64_t t = 0; has_sum && t < count; ++t) {
        fill(partial(t), p_.over_inputs ? job_.partial_size : plan_.columns, Vec{});
        if (p_.over_inputs) fill(partial(t) + plan_.columns, p_.J, splat(kLowest));
      }
      for_blocks(job_.piece(piece), [&](auto steps, int64_t step) {
        constexpr int N = steps.value;
        for (int n = 0; makes_votes && n < N; ++n) {
          plan_.keep_votes ? make_kept_votes(tiles, count, step + n, all, worker)
                           : make_votes(job_, tiles, count, step + n, all, worker.votes + n * size,
                                        N * size, worker);
        }
        for (int64_t t = 0; t < count; ++t) {
          const Vec* votes =
              plan_.keep_votes ? tiles[t].votes + step * size : worker.votes + t * N * size;
          const Block<N> block(job_, tiles[t], step, votes, worker);
          job_.backward ? block.backward(pass, partial(t)) : block.forward(pass, partial(t));
        }
      });
      for (int64_t t = 0; has_sum && later && t < count; ++t) {
        Vec *from = partial(t), *to = from - job_.partial_size;
        for (int64_t k = 0; k < plan_.columns; ++k) to[k] += from[k];
      }
    });
    has_votes_ |= needs_votes && plan_.keep_votes;
  }

  void dense_gradients(float* grad_weight, bool is_first) const {
    const int64_t size = p_.K * chunk_.size, part_size = plan_.steps * size;
    const bool is_split = plan_.column_parts > 1;
    each_weight_part([&](Range steps, Range columns, int64_t part, const Worker& worker) {
      const DenseGradients gradients(job_, chunk_, grad_weight, is_first, worker);
      for_blocks(steps, [&](auto block, int64_t step) {
        Vec* grad_u =
            is_split ? chunk_.grad_u_parts + part * part_size + step * size : worker.grad_u;
        gradients.block<block.value>(step, columns, grad_u);
        for (int n = 0; p_.grad_u.data && !is_split && n < block.value; ++n) {
          gradients.write_inputs(step + n, grad_u + n * size);
        }
      });
    });
    if (!is_split || !p_.grad_u.data) return;
    team_.for_each(plan_.steps, [&](int64_t step, int worker) {
      Vec* sum = chunk_.grad_u_parts + step * size;
      for (int64_t part = 1; part < plan_.column_parts; ++part) {
        for (int64_t k = 0; k < size; ++k) sum[k] += sum[part * part_size + k];
      }
      DenseGradients(job_, chunk_, nullptr, false, job_.workers[worker]).write_inputs(step, sum);
    });
  }

  void other_gradients(bool of_inputs) const {
    each_piece([&](const Tile* tiles, int64_t count, int64_t piece, const Worker& worker) {
      for_blocks(job_.piece(piece), [&](auto block, int64_t step) {
        if (of_inputs) input_gradient<block.value>(job_, tiles, count, step, worker);
        for (int64_t t = 0; p_.grad_prior && t < count; ++t) {
          for (int n = 0; n < block.value; ++n) prior_gradient(job_, tiles[t], step + n, worker);
        }
      });
    });
  }

  const Job& job_;
  const RouteParams& p_;
  const Plan& plan_;
  const Chunk& chunk_;
  const Team& team_;
  bool has_votes_ = false;
};

// Calls body(run, slice, whether it is the slice's first chunk) for every chunk.
template <class Body>
void each_chunk(const Job& job, Body body) {
  const int64_t chunks = ceil_div(job.plan.tiles, job.plan.chunk), slices = job.plan.slices;
  const auto run_slice = [&](int64_t slice, int worker, const Team& team) {
    const Range mine = part_of(chunks, slices, slice);
    for (int64_t index = mine.begin; index < mine.end; ++index) {
      body(ChunkRun(job, job.start_chunk(index, worker), team), slice, index == mine.begin);
    }
  };
  if (slices == 1) return run_slice(0, 0, job.team);
  job.team.for_each(slices, [&](int64_t slice, int w) { run_slice(slice, w, Team(w)); });
}

inline void route_forward(const RouteParams& p, Context& context) {
  const Job job(p, false, context);
  each_chunk(job, [](ChunkRun run, int64_t, bool) { run.forward(); });
}

inline void route_backward(const RouteParams& p, Context& context) {
  const Job job(p, true, context);
  // Slices after the first sum their weight gradients apart, to be added in order.
  const int64_t count = job.weight_count(), extra = p.grad_weight ? job.plan.slices - 1 : 0;
  float* partials = extra ? static_cast<float*>(context.allocate(extra * count * 4)) : nullptr;
  each_chunk(job, [&](ChunkRun run, int64_t slice, bool is_first) {
    run.backward(extra && slice ? partials + (slice - 1) * count : p.grad_weight, is_first);
  });
  if (!extra) return;
  const int64_t parts = ceil_div(count, max<int64_t>(256, 32768 / extra));
  job.team.for_each(parts, [&](int64_t index, int) {
    const Range part = part_of(count, parts, index);
    for (const float* partial = partials; partial < partials + extra * count; partial += count) {
      for (int64_t k = part.begin; k < part.end; ++k) p.grad_weight[k] += partial[k];
    }
  });
}

}  // namespace fastcaps::cpu::FASTCAPS_ISA

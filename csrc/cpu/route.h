// The order of a routing call's phases, and their tasks.
#pragma once

#include "cpu/dense_grad.h"
#include "cpu/finish.h"
#include "cpu/sweep.h"
#include "cpu/votes.h"

namespace fastcaps::cpu::FASTCAPS_ISA {

// Takes one chunk through all its passes, on one thread or on all of them.
class ChunkRun {
 public:
  ChunkRun(const Job& job, const Chunk& chunk, const Team& team)
      : job_(job),
        p_(job.p),
        plan_(job.plan),
        chunk_(chunk),
        team_(team),
        has_votes_(plan_.in_place || (job.backward && p_.saved_votes)) {}

  void forward() {
    if (p_.query) each_output([](const Outputs& outputs) { outputs.before_forward(); });
    for (int pass = 0; pass < p_.passes; ++pass) {
      sweep(pass);
      each_output([=](const Outputs& outputs) { outputs.after_forward(pass); });
    }
  }

  void backward(float* grad_weight, bool is_first) {
    each_output([](const Outputs& outputs) { outputs.before_backward(); });
    const bool dense = p_.votes == Votes::kDense;
    const bool wants_coefficients = p_.grad_u.data || (dense && grad_weight) || p_.grad_prior;
    for (int pass = p_.passes - 1; pass >= job_.slots.first_pass; --pass) {
      const bool has_sum = job_.wants_key_gradient(pass);
      if (has_sum || (wants_coefficients && !is_uniform(p_, pass))) sweep(pass);
      if (has_sum) each_output([=](const Outputs& outputs) { outputs.after_backward(pass); });
    }
    if (job_.has_factors()) shared_weight_gradient(grad_weight, is_first);
    if (dense && (p_.grad_u.data || grad_weight)) dense_gradients(grad_weight, is_first);
    if (!dense && p_.grad_u.data) input_gradient();
    if (p_.grad_prior) prior_gradients();
  }

 private:
  // Calls body(first tile, number of tiles, piece, worker).
  template <class Body>
  void each_piece(Body body) const {
    const int64_t groups = ceil_div(chunk_.size, plan_.group);
    const int64_t together = job_.pieces_a_task, parts = plan_.pieces / together;
    // A thread that keeps to its inputs keeps its memory too, whatever the size of the chunk.
    const bool by_inputs = plan_.by_weights || plan_.pieces > 2 * groups;
    team_.for_each(groups * parts, [&](int64_t task, int worker) {
      const int64_t first = (by_inputs ? task % groups : task / parts) * plan_.group;
      const int64_t part = by_inputs ? task / groups : task % parts;
      for (int64_t piece = part * together; piece < (part + 1) * together; ++piece) {
        body(chunk_.tiles + first, min(plan_.group, chunk_.size - first), piece,
             job_.scratch.workers[worker]);
      }
    });
  }

  // Calls body(steps, outputs, index of the outputs, worker), for all tiles at once.
  template <class Body>
  void each_weight_part(int64_t parts, Body body) const {
    // All inputs add to the same gradient of tied weights.
    const int64_t ranges = p_.tied ? 1 : min(ceil_div(plan_.steps, plan_.block), plan_.tasks);
    team_.for_each(ranges * parts, [&](int64_t task, int worker) {
      body(part_of(plan_.steps, ranges, task % ranges, plan_.block),
           part_of(p_.J, parts, task / ranges), task / ranges, job_.scratch.workers[worker]);
    });
  }

  // Calls body(tile, outputs, worker).
  template <class Body>
  void each_output_part(Body body) const {
    const int64_t parts = plan_.output_parts, tiles = chunk_.size;
    // Threads keep to their outputs where that lets them keep to their weights.
    const bool by_outputs = (plan_.by_weights && p_.votes == Votes::kShared) || (plan_.by_outputs && p_.votes == Votes::kDense && parts > 2 * tiles);
    team_.for_each(parts * tiles, [&](int64_t task, int worker) {
      body(chunk_.tiles[by_outputs ? task % tiles : task / parts],
           part_of(p_.J, parts, by_outputs ? task / tiles : task % parts),
           job_.scratch.workers[worker]);
    });
  }

  template <class Body>
  void each_output(Body body) const {
    const int64_t block = job_.scratch.output_block;
    each_output_part([&](const Tile& tile, Range part, const Worker& worker) {
      for (int64_t j = part.begin; j < part.end; j += block) {
        body(Outputs(job_, chunk_, tile, {j, min(part.end, j + block)}, worker));
      }
    });
  }

  void make_kept_votes(const Tile* tiles, int64_t count, Range steps, Range outputs,
                       const Worker& worker) const {
    const int64_t tile_stride = count > 1 ? tiles[1].votes - tiles[0].votes : 0;
    make_votes(job_, tiles, count, steps, outputs,
               {tiles->votes + steps.begin * plan_.step_stride, tile_stride, 1}, worker);
  }

  void make_votes_by_outputs() {
    const bool dense = p_.votes == Votes::kDense;
    const int64_t parts = dense ? plan_.column_parts : plan_.along ? 1 : plan_.output_parts;
    each_weight_part(parts, [&](Range steps, Range outputs, int64_t, const Worker& worker) {
      job_.for_blocks(steps, [&](auto block, int64_t step) {
        for (int64_t t = 0; t < chunk_.size; t += plan_.group) {
          make_kept_votes(chunk_.tiles + t, min(plan_.group, chunk_.size - t),
                          {step, step + block.value}, outputs, worker);
        }
      });
    });
    has_votes_ = true;
  }

  bool has_sum(int pass) const { return !job_.backward || job_.wants_key_gradient(pass); }

  void sweep(int pass) {
    const bool makes_votes = !has_votes_ && (!job_.backward || p_.has_query(pass) || p_.grad_prior);
    if (makes_votes && plan_.keep_votes && (plan_.column_parts > 1 || plan_.by_outputs)) {
      make_votes_by_outputs();
    }
    plan_.by_outputs ? sweep_by_outputs(pass) : sweep_by_inputs(pass, makes_votes && !has_votes_);
    has_votes_ |= makes_votes && plan_.keep_votes;
  }

  void sweep_by_inputs(int pass, bool makes_votes) const {
    const int64_t size = plan_.step_stride, partial_size = job_.scratch.partial_size;
    // Equal votes under equal couplings have equal sums, so only the first is made.
    const Range all{0, p_.J}, summed{0, plan_.same_votes && is_uniform(p_, pass) ? 1 : p_.J};
    const int64_t sums = has_sum(pass) ? summed.end * plan_.routed : 0;
    each_piece([&](const Tile* tiles, int64_t count, int64_t piece, const Worker& worker) {
      // A task's later pieces share one place, and are added to its first as they are done.
      const int64_t later = piece % job_.pieces_a_task, place = piece - later + (later > 0);
      const auto partial = [&](int64_t t) { return tiles[t].partials + place * partial_size; };
      for (int64_t t = 0; sums && t < count; ++t) {
        fill(partial(t), p_.over_inputs ? partial_size : sums, Vec{});
        if (p_.over_inputs) fill(partial(t) + plan_.columns, p_.J, splat(kLowest));
      }
      job_.for_blocks(job_.piece(piece), [&](auto steps, int64_t step) {
        constexpr int N = steps.value;
        if (makes_votes) {
          plan_.keep_votes ? make_kept_votes(tiles, count, {step, step + N}, all, worker)
                           : make_votes(job_, tiles, count, {step, step + N}, all,
                                        {worker.votes, N * size, 1}, worker);
        }
        for (int64_t t = 0; t < count; ++t) {
          const Vec* votes =
              plan_.keep_votes ? tiles[t].votes + step * size : worker.votes + t * N * size;
          const Block<N> block(job_, tiles[t], step, pass, votes, worker);
          block.agree(all);
          block.couple(summed, partial(t));
          if (sums) block.accumulate(summed, partial(t));
        }
      });
      for (int64_t t = 0; sums && t < count; ++t) {
        Vec *own = partial(t), *first = own - partial_size * (later > 0);
        for (int64_t k = 0, end = later ? sums : 0; k < end; ++k) first[k] += own[k];
        const bool is_last = later == job_.pieces_a_task - 1;
        for (int64_t k = sums; is_last && k < plan_.columns; ++k) first[k] = first[k - sums];
      }
    });
  }

  // Each stage is a phase of its own, and only the softmax is split by inputs.
  void sweep_by_outputs(int pass) const {
    const auto each_block = [&](const Tile& tile, Range steps, const Worker& worker, auto stage) {
      job_.for_blocks(steps, [&](auto block, int64_t step) {
        stage(Block<block.value>(job_, tile, step, pass, tile.votes + step * plan_.step_stride,
                                 worker));
      });
    };
    const Range steps{0, plan_.steps};
    each_output_part([&](const Tile& tile, Range outputs, const Worker& worker) {
      each_block(tile, steps, worker, [=](const auto& block) { block.agree(outputs); });
    });
    team_.for_each(chunk_.size * plan_.steps, [&](int64_t task, int worker) {
      const int64_t step = task % plan_.steps;
      each_block(chunk_.tiles[task / plan_.steps], {step, step + 1}, job_.scratch.workers[worker],
                 [&](const auto& block) { block.couple({0, p_.J}, nullptr); });
    });
    if (!has_sum(pass)) return;
    each_output_part([&](const Tile& tile, Range outputs, const Worker& worker) {
      fill(tile.partials + outputs.begin * plan_.routed, outputs.size() * plan_.routed, Vec{});
      each_block(tile, steps, worker,
                 [&](const auto& block) { block.accumulate(outputs, tile.partials); });
    });
  }

  void dense_gradients(float* grad_weight, bool is_first) const {
    const int64_t size = job_.scratch.input_vectors * chunk_.size, part_size = plan_.steps * size;
    const bool is_split = plan_.column_parts > 1;
    each_weight_part(
        plan_.column_parts, [&](Range steps, Range outputs, int64_t part, const Worker& worker) {
          const DenseGradients gradients(job_, chunk_, grad_weight, is_first, worker);
          job_.for_blocks(steps, [&](auto block, int64_t step) {
            Vec* grad_u =
                is_split ? chunk_.grad_u_parts + part * part_size + step * size : worker.grad_u;
            gradients.block<block.value>(step, outputs, grad_u);
            if (p_.grad_u.data && !is_split)
              gradients.write_inputs({step, step + block.value}, grad_u);
          });
        });
    if (!is_split || !p_.grad_u.data) return;
    team_.for_each(plan_.steps, [&](int64_t step, int worker) {
      Vec* sum = chunk_.grad_u_parts + step * size;
      for (int64_t part = 1; part < plan_.column_parts; ++part) {
        for (int64_t k = 0; k < size; ++k) sum[k] += sum[part * part_size + k];
      }
      DenseGradients(job_, chunk_, nullptr, false, job_.scratch.workers[worker])
          .write_inputs({step, step + 1}, sum);
    });
  }

  void shared_weight_gradient(float* grad_weight, bool is_first) const {
    const Scratch& scratch = job_.scratch;
    const int64_t D = p_.D, K = p_.K, depth = job_.samples_in(chunk_) * job_.slots.terms;
    team_.for_each(p_.J, [&](int64_t j, int worker) {
      for (int64_t first = 0; first < depth; first += 128) {
        const int64_t left = scratch.left_row * kLanes, right = scratch.right_row * kLanes;
        outer_products({grad_weight + j * D * K, D, K, is_first && first == 0},
                       {chunk_.left + first * left + j * D, 1, left},
                       {chunk_.right + first * right + j * K, right, 1},
                       min<int64_t>(128, depth - first), scratch.workers[worker].weights);
      }
    });
  }

  void input_gradient() const {
    const auto of_votes = [&](const Tile* tiles, int64_t count, Range steps, Range outputs,
                              const Worker& worker) {
      job_.for_blocks(steps, [&](auto block, int64_t step) {
        given_votes_gradient<block.value>(job_, tiles, count, step, outputs, worker);
      });
    };
    if (plan_.by_outputs) {
      return each_output_part([&](const Tile& tile, Range outputs, const Worker& worker) {
        of_votes(&tile, 1, {0, plan_.steps}, outputs, worker);
      });
    }
    each_piece([&](const Tile* tiles, int64_t count, int64_t piece, const Worker& worker) {
      p_.weight ? shared_input_gradient(job_, tiles, count, job_.piece(piece), worker)
                : of_votes(tiles, count, job_.piece(piece), {0, p_.J}, worker);
    });
  }

  void prior_gradients() const {
    team_.for_each(chunk_.size * plan_.steps, [&](int64_t task, int worker) {
      prior_gradient(job_, chunk_.tiles[task / plan_.steps], task % plan_.steps,
                     job_.scratch.workers[worker]);
    });
  }

  const Job& job_;
  const RouteParams& p_;
  const Plan& plan_;
  const Chunk& chunk_;
  const Team& team_;
  bool has_votes_;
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

// The last phase of backward. The votes' gradient, the sum over passes of c gs + gb V, is formed a
// block at a time from the stored coefficients, and goes straight into the gradients of u and W.
#pragma once

#include "cpu/votes.h"

namespace fastcaps::cpu::FASTCAPS_ISA {

// grad(n, d) (+)= sum over kTerms slots of coefficients(n, slot) planes(slot, d). The coefficients
// stay in registers.
template <int N, int kTerms, bool kAdd>
FASTCAPS_INLINE void mix_planes(Matrix<const Vec> coefficients, Matrix<const Vec> planes,
                                int64_t count, Matrix<Vec> grad) {
  Vec c[N][kTerms];
  FASTCAPS_UNROLL for (int k = 0; k < N * kTerms; ++k) {
    c[k / kTerms][k % kTerms] = coefficients(k / kTerms, k % kTerms);
  }
  for (int64_t d = 0; d < count; ++d) {
    Vec sums[N];
    FASTCAPS_UNROLL for (int slot = 0; slot < kTerms; ++slot) {
      const Vec x = planes(slot, d);
      FASTCAPS_UNROLL for (int n = 0; n < N; ++n) {
        sums[n] = slot == 0 ? c[n][0] * x : sums[n] + c[n][slot] * x;
      }
    }
    FASTCAPS_UNROLL for (int n = 0; n < N; ++n) grad(n, d) = kAdd ? grad(n, d) + sums[n] : sums[n];
  }
}

// grad(n, column - columns.begin) for N steps of a tile, from the slots that start at `slot`.
template <int N, int kTerms, bool kAdd>
void mix_slots(const Job& job, const Tile& tile, int64_t step, int slot, Range columns,
               Matrix<Vec> grad) {
  constexpr int kTogether = N == 1 ? 1 : 2;
  const int64_t J = job.p.J, D = job.routed, plane = job.plan.columns, stride = job.slots.count * J;
  const Vec* coefficients = job.coefficients(tile, step, slot) + columns.begin / D;
  const Vec* planes = tile.planes + slot * plane + columns.begin;
  for (int64_t left = columns.size(), count = D - columns.begin % D; left > 0; count = D) {
    count = min(count, left);
    _Pragma("GCC unroll 1") for (int n = 0; n < N; n += kTogether) {
      mix_planes<kTogether, kTerms, kAdd>({coefficients + n * stride, stride, J},
                                          {planes, plane, 1}, count,
                                          {&grad(n, 0), grad.row_stride, grad.column_stride});
    }
    ++coefficients, planes += count, grad.data += count * grad.column_stride, left -= count;
  }
}

// There are 1, 2 or an odd number of terms.
template <int N>
void vote_gradient(const Job& job, const Tile& tile, int64_t step, Range columns,
                   Matrix<Vec> grad) {
  const int terms = job.slots.terms;
  const auto first = terms == 1   ? mix_slots<N, 1, false>
                     : terms == 2 ? mix_slots<N, 2, false>
                     : terms == 3 ? mix_slots<N, 3, false>
                                  : mix_slots<N, 5, false>;
  first(job, tile, step, 0, columns, grad);
  for (int slot = 5; slot < terms; slot += 2)
    mix_slots<N, 2, true>(job, tile, step, slot, columns, grad);
}

// With shared weights u is every output's vote, so its gradient also sums over the outputs.
template <int N>
void shared_input_gradient(const Job& job, const Tile& tile, int64_t step, Vec* grad) {
  const int64_t K = job.routed, stride = job.slots.count * job.p.J,
                depth = job.slots.terms * job.p.J;
  fill(grad, N * K, Vec{});
  for (int64_t first = 0; first < depth; first += 128) {
    const Vec* coefficients = job.coefficients(tile, step, 0) + first;
    const Vec* planes = tile.planes + first * K;
    sum_rows<N, N == 1 ? 8 : 2>(
        0, 0, K, min<int64_t>(128, depth - first),
        [=](int64_t n, int64_t k, int64_t term)
            FASTCAPS_LAMBDA { return coefficients[n * stride + term] * planes[term * K + k]; },
        [=](int64_t n, int64_t k, Vec sum) FASTCAPS_LAMBDA { grad[n * K + k] += sum; });
  }
}

// For shared weights and given votes.
template <int N>
void input_gradient(const Job& job, const Tile* tiles, int64_t tile_count, int64_t step,
                    const Worker& worker) {
  const int64_t size = job.p.weight ? job.routed : job.plan.columns;
  for (int64_t t = 0; t < tile_count; ++t) {
    Vec* grad = worker.votes + t * N * size;
    job.p.weight ? shared_input_gradient<N>(job, tiles[t], step, grad)
                 : vote_gradient<N>(job, tiles[t], step, {0, size}, {grad, size, 1});
  }
  for (int n = 0; n < N; ++n) {
    move_step(job, job.p.grad_u, &Tile::grad_u_offset, tiles, tile_count, step + n,
              job.p.weight ? 1 : job.p.J,
              [&](const Span& span, const Rows& rows, Flags present, int64_t t, int64_t column) {
                job.write(span, job.p.K, rows, present, worker.votes + (t * N + n) * size + column);
              });
  }
}

inline void prior_gradient(const Job& job, const Tile& tile, int64_t step, const Worker& worker) {
  const int64_t J = job.p.J;
  Vec* sum = worker.logits;
  fill(sum, J, Vec{});
  for (int slot = job.slots.passes; slot < job.slots.count; ++slot) {
    const Vec* gb = job.coefficients(tile, step, slot);
    for (int64_t j = 0; j < J; ++j) sum[j] += gb[j];
  }
  const Rows samples = Job::sample_rows(tile, job.p.I * J);
  unpack(float_span(job.p.grad_prior, 0, J), job.input_rows(tile, samples.offset, J, step),
         job.present(tile, step), sum);
}

// du = W^T grad, and dW = grad u^T summed over the chunk's samples. For dW the lanes run along K,
// so that it comes out in the weights' own layout.
class DenseGradients {
 public:
  // The first chunk sets `grad_weight`, and later ones add to it.
  DenseGradients(const Job& job, const Chunk& chunk, float* grad_weight, bool is_first,
                 const Worker& worker)
      : job_(job),
        p_(job.p),
        chunk_(chunk),
        worker_(worker),
        grad_weight_(grad_weight),
        is_first_(is_first),
        tiles_(chunk.size),
        row_(ceil_div(p_.K, kLanes)),
        samples_(job.plan.along > 1
                     ? 1
                     : min(tiles_ * kLanes / job.plan.spread, p_.B - chunk.first_tile * kLanes)) {}

  // Leaves these columns' share of du in grad_u, [N][K][tiles].
  template <int N>
  void block(int64_t step, Range columns, Vec* grad_u) const {
    const int64_t step_size = job_.column_block * tiles_, rows_size = tiles_ * kLanes * row_;
    if (p_.grad_u.data) fill(grad_u, N * p_.K * tiles_, Vec{});
    for (int n = 0; grad_weight_ && n < N; ++n) read_inputs(step + n, worker_.u + n * rows_size);
    for (int64_t first = columns.begin; first < columns.end; first += job_.column_block) {
      const Range part{first, min(columns.end, first + job_.column_block)};
      for (int64_t t = 0; t < tiles_; ++t) {
        vote_gradient<N>(job_, chunk_.tiles[t], step, part, {worker_.grad + t, step_size, tiles_});
      }
      for (int n = 0; n < N; ++n) {
        const Vec* grad = worker_.grad + n * step_size;
        if (p_.grad_u.data) add_to_inputs(step + n, part, grad, grad_u + n * p_.K * tiles_);
        if (grad_weight_) add_to_weights(step + n, part, grad, worker_.u + n * rows_size);
      }
    }
  }

  void write_inputs(int64_t step, Vec* grad_u) const {
    const View& view = p_.grad_u;
    for (int64_t k = 0; job_.plan.along > 1 && k < p_.K; ++k)
      grad_u[k] = sum_lanes(grad_u[k], kLanes);
    for (int64_t t = 0; t < tiles_; ++t) {
      const Tile& tile = chunk_.tiles[t];
      unpack({view.data, view.dtype, 0, view.stride_d, p_.K},
             job_.input_rows(tile, tile.grad_u_offset, view.stride_i, step),
             job_.present(tile, step), grad_u + t, tiles_);
    }
  }

 private:
  // One row of u for each lane of each tile; zeros for an absent one.
  void read_inputs(int64_t step, Vec* to) const {
    for (int64_t t = 0; t < tiles_; ++t) {
      const Tile& tile = chunk_.tiles[t];
      const Rows rows = job_.input_rows(tile, tile.u_offset, p_.u.stride_i, step);
      const Flags present = job_.present(tile, step);
      for (int lane = 0; lane * job_.plan.along < kLanes && tile.has_sample[lane];
           ++lane, to += row_) {
        present[lane]
            ? read_row({p_.u.data, p_.u.dtype, rows.offset[lane], p_.u.stride_d, p_.K}, to)
            : fill(to, row_, Vec{});
      }
    }
  }

  void add_to_inputs(int64_t step, Range columns, const Vec* grad, Vec* grad_u) const {
    const int64_t K = p_.K;
    if (job_.plan.spread * job_.plan.along == 1) {
      const float* weight = job_.weight + (step * job_.plan.columns + columns.begin) * K;
      return multiply<true>({grad_u, tiles_, 1}, {weight, 1, K}, grad, K, tiles_, columns.size());
    }
    with_lane_weights(
        job_, *chunk_.tiles, step, columns, worker_, [&](int64_t first, int64_t count) {
          const Vec *weights = worker_.weights, *from = grad + (first - columns.begin);
          sum_rows<1, 8>(
              0, 0, K, count,
              [=](int64_t, int64_t k, int64_t c)
                  FASTCAPS_LAMBDA { return weights[c * K + k] * from[c]; },
              [=](int64_t, int64_t k, Vec sum) FASTCAPS_LAMBDA { grad_u[k] += sum; });
        });
  }

  void add_to_weights(int64_t step, Range columns, const Vec* grad, const Vec* u) const {
    const auto* scalars = reinterpret_cast<const float*>(grad);
    const int spread = job_.plan.spread;
    if (job_.plan.along == 1) {
      for (int lane = 0; lane < spread && step * spread + lane < p_.I; ++lane) {
        add_to_rows((step * spread + lane) * job_.plan.columns + columns.begin, columns.size(),
                    {scalars + lane, tiles_ * kLanes, spread}, u + lane * row_);
      }
      return;
    }
    for (int64_t column = columns.begin, size = job_.routed; column < columns.end;) {
      const int64_t j = column / size, end = min(columns.end, (j + 1) * size);
      const int64_t d = (column - j * size) * kLanes;
      add_to_rows((step * p_.J + j) * p_.D + d, min((end - column) * kLanes, p_.D - d),
                  {scalars + (column - columns.begin) * kLanes, 1, 1}, u);
      column = end;
    }
  }

  void add_to_rows(int64_t first, int64_t count, Matrix<const float> grad, const Vec* u) const {
    using Narrow = float __attribute__((vector_size(kLanes == 16 ? 32 : 4 * kLanes)));
    float* to = grad_weight_ + first * p_.K;
    const auto* rows = reinterpret_cast<const float*>(u);
    p_.K <= 8 ? outer_products<Narrow>(to, grad, rows, count)
              : outer_products<Vec>(to, grad, rows, count);
  }

  template <class V>
  void outer_products(float* to, Matrix<const float> grad, const float* u, int64_t count) const {
    constexpr int kWidth = sizeof(V) / 4;
    const int64_t K = p_.K, vectors = ceil_div(K, kWidth), padded = vectors * kWidth;
    const int64_t u_stride = job_.plan.spread * row_ * kLanes;
    if (padded == K) {
      const auto product = is_first_ ? multiply<V, false> : multiply<V, true>;
      return product({to, K, kWidth}, grad, u, u_stride, count, vectors, samples_);
    }
    // Rows that end inside a vector are made apart, then closed up: each overwrites the padding of
    // the one before.
    float *wide = reinterpret_cast<float*>(worker_.weights), *closed = wide + count * padded;
    multiply<V, false>({wide, padded, kWidth}, grad, u, u_stride, count, vectors, samples_);
    for (int64_t c = 0; c < count; ++c) {
      for (int64_t k = 0; k < K; k += kWidth) {
        store(closed + c * K + k, load<V>(wide + c * padded + k));
      }
    }
    if (is_first_) return void(std::memcpy(to, closed, count * K * sizeof(float)));
    for (int64_t k = 0; k < count * K; ++k) to[k] += closed[k];
  }

  const Job& job_;
  const RouteParams& p_;
  const Chunk& chunk_;
  const Worker& worker_;
  float* const grad_weight_;
  const bool is_first_;
  const int64_t tiles_, row_, samples_;
};

}  // namespace fastcaps::cpu::FASTCAPS_ISA

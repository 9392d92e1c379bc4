// One pass over a block of N steps of one tile. Each lane is its own (sample, input) pair, so the
// softmax over outputs needs no shuffles.
//
// Forward adds c_ij vote_ij to a piece's partial sum. Backward stores c and the logits' gradient
// gb = c (gc - mean gc), where gc = vote . gs, and adds gb_ij vote_ij to the key's gradient.
#pragma once

#include "cpu/job.h"
#include "cpu/products.h"

namespace fastcaps::cpu::FASTCAPS_ISA {

template <int N>
class Block {
 public:
  Block(const Job& job, const Tile& tile, int64_t step, const Vec* votes, const Worker& worker)
      : job_(job), p_(job.p), tile_(tile), step_(step), votes_(votes), worker_(worker) {}

  void forward(int pass, Vec* partial) const {
    const Matrix<Vec> c{worker_.logits, p_.J, 1};
    if (is_uniform(pass)) {
      uniform_couplings(c);
      return accumulate(c, partial);
    }
    if (p_.has_query(pass)) dot_with(job_.key(tile_, pass), c);
    complete_logits(pass, c);
    p_.over_inputs ? running_softmax(c, partial) : softmax_over_outputs(c);
    accumulate(c, partial);
  }

  void backward(int pass, Vec* partial) const {
    const Slots& slots = job_.slots;
    const int64_t J = p_.J, stride = slots.count * J;
    const Matrix<Vec> c{job_.coefficients(tile_, step_, slots.coupling(pass)), stride, 1};
    const Matrix<Vec> gb{job_.coefficients(tile_, step_, slots.logit(pass)), stride, 1};
    const bool wants_gb = slots.logit(pass) < slots.count;
    const Vec *key = job_.key(tile_, pass), *grad_sums = job_.grad_sums(tile_, pass);
    if (p_.has_query(pass) && wants_gb) {
      dot_with_both(key, c, grad_sums, gb);
    } else if (p_.has_query(pass) || wants_gb) {
      dot_with(wants_gb ? grad_sums : key, wants_gb ? gb : c);
    }

    if (is_uniform(pass)) {
      uniform_couplings(c);
    } else {
      complete_logits(pass, c);
      if (!p_.over_inputs) softmax_over_outputs(c);
    }
    if (p_.over_inputs) {
      const Vec* norms = tile_.norms + slots.coupling(pass) * 3 * J;
      for (int64_t j = 0; j < J; ++j) {
        FASTCAPS_UNROLL for (int n = 0; n < N; ++n) {
          c(n, j) = exp_of_negative(c(n, j) - norms[j]) * norms[J + j];
          if (wants_gb) gb(n, j) = c(n, j) * (gb(n, j) - norms[2 * J + j]);
        }
      }
    } else if (wants_gb) {
      Vec mean[N] = {};
      sum_outputs(mean, [&](int n, int64_t j) FASTCAPS_LAMBDA { return c(n, j) * gb(n, j); });
      each_pair([&](int n, int64_t j)
                    FASTCAPS_LAMBDA { gb(n, j) = c(n, j) * (gb(n, j) - mean[n]); });
    }
    if (job_.wants_key_gradient(pass)) accumulate(gb, partial);
  }

 private:
  template <class Body>
  FASTCAPS_INLINE void each_pair(Body body) const {
    for (int64_t j = 0, J = p_.J; j < J; ++j) {
      FASTCAPS_UNROLL for (int n = 0; n < N; ++n) body(n, j);
    }
  }

  // Adds in runs, because rounding errors pile up in a long sum of nearly equal terms.
  template <class Term>
  FASTCAPS_INLINE void sum_outputs(Vec (&totals)[N], Term term) const {
    for (int64_t first = 0, J = p_.J; first < J; first += 32) {
      sum_block<N, 1>(
          0, 0, min<int64_t>(32, J - first),
          [&](int n, int64_t, int64_t j) FASTCAPS_LAMBDA { return term(n, first + j); },
          [&](int n, int64_t, Vec sum) FASTCAPS_LAMBDA { totals[n] += sum; });
    }
  }

  bool is_uniform(int pass) const {
    return !p_.has_query(pass) && !p_.prior.data && !p_.over_inputs;
  }

  void uniform_couplings(Matrix<Vec> c) const {
    const Vec share = splat(1.0f / static_cast<float>(p_.J + p_.leaky));
    for (int n = 0; n < N; ++n) fill(&c(n, 0), p_.J, keep(job_.present(tile_, step_ + n), share));
  }

  // dots(n, j) = vote(n, j) . plane(j)
  void dot_with(const Vec* plane, Matrix<Vec> dots) const {
    const int64_t size = job_.routed, step_stride = job_.step_stride;
    const Vec* votes = votes_;
    const auto run = [=](int64_t vote_stride) FASTCAPS_LAMBDA {
      sum_rows<N, N == 1 ? 4 : 2>(
          0, 0, p_.J, size,
          [=](int64_t n, int64_t j, int64_t d) FASTCAPS_LAMBDA {
            return votes[n * step_stride + j * vote_stride + d] * plane[j * size + d];
          },
          [=](int64_t n, int64_t j, Vec dot) FASTCAPS_LAMBDA { dots(n, j) = dot; });
    };
    job_.vote_stride ? run(size) : run(0);
    complete_dots(dots);
  }

  void complete_dots(Matrix<Vec> dots) const {
    if (job_.plan.along == 1) return;
    each_pair([&](int n, int64_t j)
                  FASTCAPS_LAMBDA { dots(n, j) = sum_lanes(dots(n, j), kLanes); });
  }

  void dot_with_both(const Vec* first, Matrix<Vec> first_dots, const Vec* second,
                     Matrix<Vec> second_dots) const {
    const int64_t size = job_.routed, step_stride = job_.step_stride;
    const Vec* votes = votes_;
    for (int64_t j = 0, J = p_.J, vote_stride = job_.vote_stride; j < J; ++j) {
      sum_block<N, 2>(
          0, 0, size,
          [=](int64_t n, int64_t which, int64_t d)
              FASTCAPS_LAMBDA { return votes[n * step_stride + d] * (which ? second : first)[d]; },
          [=](int64_t n, int64_t which, Vec dot)
              FASTCAPS_LAMBDA { (which ? second_dots : first_dots)(n, j) = dot; });
      votes += vote_stride, first += size, second += size;
    }
    complete_dots(first_dots);
    complete_dots(second_dots);
  }

  // Adds the prior to the agreements, and switches off absent lanes.
  void complete_logits(int pass, Matrix<Vec> b) const {
    const int64_t J = p_.J;
    const bool is_full =
        !p_.mask.data && tile_.has_sample[kLanes - 1] && (step_ + N) * job_.plan.spread <= p_.I;
    for (int n = 0; n < N; ++n) {
      Vec* logits = &b(n, 0);
      if (!p_.has_query(pass)) fill(logits, J, Vec{});
      if (const View& prior = p_.prior; prior.data) {
        read_columns<Float32>({prior.data, prior.dtype, 0, prior.stride_j, J},
                              job_.input_rows(tile_, tile_.prior_offset, prior.stride_i, step_ + n),
                              [=](int64_t j, Vec x) FASTCAPS_LAMBDA { logits[j] += x; });
      }
      if (is_full) continue;
      const Flags present = job_.present(tile_, step_ + n);
      for (int64_t j = 0; j < J; ++j) logits[j] = present ? logits[j] : splat(kMinusInfinity);
    }
  }

  // A finite floor under the maximum gives couplings of 0, not NaN, where every logit is -inf.
  void softmax_over_outputs(Matrix<Vec> c) const {
    Vec peak[N], mass[N];
    for (int n = 0; n < N; ++n) peak[n] = splat(p_.leaky ? 0.0f : kLowest);
    each_pair([&](int n, int64_t j) FASTCAPS_LAMBDA { peak[n] = max(peak[n], c(n, j)); });
    for (int n = 0; n < N; ++n) mass[n] = p_.leaky ? exp_of_negative(-peak[n]) : Vec{};
    sum_outputs(mass, [&](int n, int64_t j)
                          FASTCAPS_LAMBDA { return c(n, j) = exp_of_negative(c(n, j) - peak[n]); });
    for (int n = 0; n < N; ++n) mass[n] = reciprocal_or_zero(mass[n]);
    each_pair([&](int n, int64_t j) FASTCAPS_LAMBDA { c(n, j) *= mass[n]; });
  }

  // Over inputs, a piece sums exp(logit - m) under its own running maximum m, and is normalised
  // when the pieces are merged. Leaves the factors that bring its sums so far to the new m.
  void running_softmax(Matrix<Vec> c, Vec* partial) const {
    const int64_t J = p_.J;
    Vec *peaks = partial + job_.plan.columns, *masses = peaks + J;
    for (int64_t j = 0; j < J; ++j) {
      Vec peak = peaks[j];
      FASTCAPS_UNROLL for (int n = 0; n < N; ++n) peak = max(peak, c(n, j));
      Vec mass = masses[j] * (rescale()[j] = exp_of_negative(peaks[j] - peak));
      FASTCAPS_UNROLL for (int n = 0; n < N; ++n) mass += c(n, j) = exp_of_negative(c(n, j) - peak);
      peaks[j] = peak;
      masses[j] = mass;
    }
  }

  Vec* rescale() const { return worker_.logits + kBlockSteps * p_.J; }

  // sums(j) += weights(n, j) vote(n, j)
  void accumulate(Matrix<Vec> weights, Vec* sums) const {
    const int64_t size = job_.routed, step_stride = job_.step_stride;
    const auto run = [&](auto earlier) FASTCAPS_LAMBDA {
      const Vec* votes = votes_;
      for (int64_t j = 0, J = p_.J, vote_stride = job_.vote_stride; j < J; ++j) {
        Vec w[N];
        FASTCAPS_UNROLL for (int n = 0; n < N; ++n) w[n] = weights(n, j);
        _Pragma("GCC unroll 2") for (int64_t d = 0; d < size; ++d) {
          Vec sum = earlier(sums[d], j);

          FASTCAPS_UNROLL for (int n = 0; n < N; ++n) sum += w[n] * votes[n * step_stride + d];
          sums[d] = sum;
        }
        votes += vote_stride, sums += size;
      }
    };
    if (p_.over_inputs && !job_.backward) {
      run([factors = rescale()](Vec sum, int64_t j) FASTCAPS_LAMBDA { return sum * factors[j]; });
    } else {
      run([](Vec sum, int64_t) FASTCAPS_LAMBDA { return sum; });
    }
  }

  const Job& job_;
  const RouteParams& p_;
  const Tile& tile_;
  const int64_t step_;
  const Vec* const votes_;
  const Worker& worker_;
};

}  // namespace fastcaps::cpu::FASTCAPS_ISA

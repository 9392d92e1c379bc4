// Squash and its gradient on capsules packed into vectors, and the operator that squashes alone.
#pragma once

#include "common/squash.h"
#include "cpu/rows.h"
#include "cpu/team.h"
#include "cpu/transfer.h"

namespace fastcaps::cpu::FASTCAPS_ISA {

// Summed in blocks, so that rounding errors stay small in a long capsule.
template <class Term>
FASTCAPS_INLINE Vec long_sum(int64_t count, Term term) {
  Vec total = {};
  for (int64_t begin = 0; begin < count; begin += 64) {
    Vec sum = {};
    for (int64_t d = begin, end = min(count, begin + 64); d < end; ++d) sum += term(d);
    total += sum;
  }
  return total;
}

// Squashes `count` capsules of `size` vectors each, or with `grad` gives the gradient of s. A lane
// holds a capsule, or capsules lie along the lanes. The result may overwrite an argument.
template <bool kAlong>
void squash_packed(const Vec* s, const Vec* grad, Vec* result, int64_t count, int64_t size) {
  // Several capsules go through each stage together, to hide the latency of its divisions. Those
  // that lie along share them too, a lane each.
  constexpr int kBatch = kAlong ? kLanes : 8;
  for (int64_t first = 0; first < count;
       first += kBatch, s += kBatch * size, result += kBatch * size) {
    const int batch = static_cast<int>(min<int64_t>(kBatch, count - first)),
              vectors = kAlong ? 1 : batch;
    const auto reduce = [=](Vec* to, auto combine, auto of_capsule) FASTCAPS_LAMBDA {
      for (int c = 0; c < batch; ++c) to[c] = of_capsule(c);
      if constexpr (kAlong) {
        fill(to + batch, kBatch - batch, Vec{});
        to[0] = combine_each(to, combine);
      }
    };
    const auto own = [](const Vec* all, int c)
                         FASTCAPS_LAMBDA { return kAlong ? splat(all[0][c]) : all[c]; };
    Vec scales[kBatch], squares[kBatch], gains[kBatch], alongs[kBatch];
    reduce(scales, Larger{}, [=](int c) FASTCAPS_LAMBDA {
      Vec peak = {};
      for (int64_t d = 0; d < size; ++d) peak = max(peak, abs(s[c * size + d]));
      return peak;
    });
    for (int c = 0; c < vectors; ++c) scales[c] = squash_scale(scales[c]);
    reduce(squares, Add{}, [&](int c) FASTCAPS_LAMBDA {
      const Vec *x = s + c * size, scale = own(scales, c);
      return long_sum(size, [=](int64_t d) { return (x[d] * scale) * (x[d] * scale); });
    });
    const Vec* grads = grad ? grad + first * size : nullptr;
    if (grads) {
      reduce(alongs, Add{}, [&](int c) FASTCAPS_LAMBDA {
        const Vec *x = s + c * size, *g = grads + c * size, scale = own(scales, c);
        return long_sum(size, [=](int64_t d) { return x[d] * scale * g[d]; });
      });
    }
    for (int c = 0; c < vectors; ++c) {
      const SquashFactors<Vec> factors = squash_factors(scales[c], sqrt(squares[c]));
      gains[c] = grads ? factors.across : factors.gain;
      if (grads) alongs[c] *= factors.along;
    }
    for (int c = 0; c < batch; ++c) {
      const Vec *x = s + c * size, scale = own(scales, c), gain = own(gains, c);
      Vec* to = result + c * size;
      if (!grads) {
        for (int64_t d = 0; d < size; ++d) to[d] = x[d] * scale * gain;
        continue;
      }
      const Vec *g = grads + c * size, along = own(alongs, c);
      for (int64_t d = 0; d < size; ++d) to[d] = gain * g[d] + along * (x[d] * scale);
    }
  }
}

inline void squash_packed(const Vec* s, const Vec* grad, Vec* result, int64_t count, int64_t size,
                          bool along) {
  (along ? squash_packed<true> : squash_packed<false>)(s, grad, result, count, size);
}

// The lanes hold separate capsules, or the numbers of one if it is long and contiguous.
inline void squash(const SquashParams& p, Context& context) {
  const bool along_lanes = p.inner == 1 && p.size >= 8 * kLanes;
  const int64_t capsules = p.outer * p.inner;
  const int64_t size = along_lanes ? ceil_div(p.size, kLanes) : p.size;
  const int64_t units = along_lanes ? capsules : ceil_div(capsules, kLanes);
  const int64_t batch = max<int64_t>(1, min<int64_t>(16, 256 / size));
  const int64_t parts = min(ceil_div(units, batch), ceil_div(units * size, 1024));
  const Team team(context, parts);
  Vec* scratch = static_cast<Vec*>(context.allocate(team.size() * 2 * batch * size * sizeof(Vec)));

  team.for_each(team.size(), [&](int64_t part, int worker) {
    Vec *x = scratch + worker * 2 * batch * size, *grad = p.grad ? x + batch * size : nullptr;
    const Range mine = part_of(units, team.size(), part);
    Rows rows[16];
    int64_t inner = mine.begin * kLanes % p.inner;
    int64_t offset = mine.begin * kLanes / p.inner * p.size * p.inner + inner;
    const auto next_rows = [&](int64_t unit, int64_t length, Rows& next) {
      const int owners = static_cast<int>(min<int64_t>(kLanes, capsules - unit * kLanes));
      next.owners = (1u << owners) - 1;
      for (int lane = 0; lane < kLanes; ++lane) {
        next.offset[lane] = lane < owners ? offset++ : next.offset[0];
        if (++inner == p.inner) inner = 0, offset += (length - 1) * p.inner;
      }
    };
    for (int64_t first = mine.begin; first < mine.end; first += batch) {
      const int64_t count = min(batch, mine.end - first);
      // Where capsules lie end to end, a lane takes `count` of them as one row.
      const bool is_run = !along_lanes && p.inner == 1 && (first + count) * kLanes <= capsules;
      const int64_t moves = is_run ? 1 : count, length = is_run ? count * p.size : p.size;
      for (int64_t c = 0; !along_lanes && c < moves; ++c) next_rows(first + c, length, rows[c]);
      const auto span = [&](const void* data, int64_t c) {
        return Span{const_cast<void*>(data), p.dtype, along_lanes ? (first + c) * p.size : 0,
                    p.inner, length};
      };
      const auto read = [&](const void* from, Vec* to) {
        for (int64_t c = 0; c < moves; ++c) {
          along_lanes ? read_row(span(from, c), to + c * size)
                      : pack(span(from, c), rows[c], ~Flags{}, to + c * size);
        }
      };
      read(p.x, x);
      if (grad) read(p.grad, grad);
      squash_packed(x, grad, x, count, size, along_lanes);
      for (int64_t c = 0; c < moves; ++c) {
        along_lanes ? write_row(span(p.result, c), x + c * size)
                    : unpack(span(p.result, c), rows[c], ~Flags{}, x + c * size);
      }
    }
  });
}

}  // namespace fastcaps::cpu::FASTCAPS_ISA

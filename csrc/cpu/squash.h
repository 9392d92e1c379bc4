// Squash and its gradient on capsules packed into vectors, and the operator that squashes alone.
#pragma once

#include "common/squash.h"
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
// holds a capsule, or `width` lanes hold one between them. The result may overwrite an argument.
inline void squash_packed(const Vec* s, const Vec* grad, Vec* result, int64_t count, int64_t size,
                          int width = 1) {
  // Several capsules go through each stage together, to hide the latency of its divisions.
  constexpr int kBatch = 8;
  for (int64_t first = 0; first < count; first += kBatch) {
    const int batch = static_cast<int>(min<int64_t>(kBatch, count - first));
    Vec scales[kBatch], norms[kBatch];
    SquashFactors<Vec> factors[kBatch];
    for (int c = 0; c < batch; ++c) {
      const Vec* x = s + (first + c) * size;
      Vec peak = {};
      for (int64_t d = 0; d < size; ++d) peak = max(peak, abs(x[d]));
      scales[c] = squash_scale(max_lanes(peak, width));
    }
    for (int c = 0; c < batch; ++c) {
      const Vec *x = s + (first + c) * size, scale = scales[c];
      const auto square = [=](int64_t d) { return (x[d] * scale) * (x[d] * scale); };
      norms[c] = sqrt(sum_lanes(long_sum(size, square), width));
    }
    for (int c = 0; c < batch; ++c) factors[c] = squash_factors(scales[c], norms[c]);
    for (int c = 0; c < batch; ++c) {
      const int64_t at = (first + c) * size;
      const Vec *x = s + at, scale = scales[c];
      const SquashFactors<Vec> f = factors[c];
      if (!grad) {
        for (int64_t d = 0; d < size; ++d) result[at + d] = x[d] * scale * f.gain;
        continue;
      }
      const Vec* g = grad + at;
      const auto product = [=](int64_t d) { return x[d] * scale * g[d]; };
      const Vec along = f.along * sum_lanes(long_sum(size, product), width);
      for (int64_t d = 0; d < size; ++d) result[at + d] = f.across * g[d] + along * (x[d] * scale);
    }
  }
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
      squash_packed(x, grad, x, count, size, along_lanes ? kLanes : 1);
      for (int64_t c = 0; c < moves; ++c) {
        along_lanes ? write_row(span(p.result, c), x + c * size)
                    : unpack(span(p.result, c), rows[c], ~Flags{}, x + c * size);
      }
    }
  });
}

}  // namespace fastcaps::cpu::FASTCAPS_ISA

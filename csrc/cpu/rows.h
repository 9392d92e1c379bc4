// Products whose lanes run along rows of floats that lie in place, at any address and of any
// length.
#pragma once

#include "cpu/products.h"

namespace fastcaps::cpu::FASTCAPS_ISA {

// A row's length: some whole vectors, then a last one that is read no further than the row goes.
template <bool kRagged>
struct RowSize {
  int64_t numbers, whole;
  Flags in_last;

  FASTCAPS_INLINE Vec last(const float* row) const {
    return kRagged ? load_where(in_last, row + whole * kLanes) : load<Vec>(row + whole * kLanes);
  }
};

template <class Body>
FASTCAPS_INLINE void with_row_size(int64_t numbers, Body body) {
  const int64_t whole = (numbers - 1) / kLanes;
  if (numbers % kLanes == 0) return body(RowSize<false>{numbers, whole, {}});
  body(RowSize<true>{numbers, whole, first_lanes(numbers % kLanes)});
}

// The even or the odd runs of kRun lanes of two vectors, within each stretch of kStretch lanes.
template <int kRun, int kStretch, int kOdd>
struct Alternate {
  static constexpr int at(int lane) {
    const int place = (lane % kStretch / kRun * 2 + kOdd) * kRun + lane % kRun;
    return place / kStretch * kLanes + lane / kStretch * kStretch + place % kStretch;
  }
};

template <int kRun, int kStretch, class Combine>
FASTCAPS_INLINE Vec fold(Vec a, Vec b, Combine combine) {
  return combine(shuffle<Alternate<kRun, kStretch, 0>>(a, b),
                 shuffle<Alternate<kRun, kStretch, 1>>(a, b));
}

// Shuffles within quads are the cheap ones, so four vectors are first folded into one.
template <class Combine>
FASTCAPS_INLINE Vec fold_four(const Vec* x, Combine combine) {
  return fold<1, 4>(fold<1, 4>(x[0], x[1], combine), fold<1, 4>(x[2], x[3], combine), combine);
}

template <int kCount, class Combine>
FASTCAPS_INLINE Vec fold_quads(const Vec* x, Combine combine) {
  if constexpr (kCount == 1) {
    return *x;
  } else {
    return fold<4, kLanes>(fold_quads<kCount / 2>(x, combine),
                           fold_quads<kCount / 2>(x + kCount / 2, combine), combine);
  }
}

// Lane l of the result combines all lanes of x[l].
template <class Combine>
FASTCAPS_INLINE Vec combine_each(const Vec* x, Combine combine) {
  Vec quads[kLanes / 4];
  FASTCAPS_UNROLL for (int q = 0; q < kLanes / 4; ++q) quads[q] = fold_four(x + 4 * q, combine);
  return fold_quads<kLanes / 4>(quads, combine);
}

// Lane l of dots[m] is row(l) . x[m], where x is padded with zeros.
template <int kCount, class Row, class Size>
FASTCAPS_INLINE void dot_rows(Row row, Size size, const Vec* const* x, Vec* dots) {
  constexpr int kRows = kLanes < 8 / kCount ? kLanes : 8 / kCount;
  Vec quads[kCount][kLanes / 4];
  FASTCAPS_UNROLL for (int first = 0; first < kLanes; first += kRows) {
    Vec sums[kCount][kRows];
    FASTCAPS_UNROLL for (int r = 0; r < kRows; ++r) {
      const Vec numbers = size.last(row(first + r));
      FASTCAPS_UNROLL for (int m = 0; m < kCount; ++m) sums[m][r] = numbers * x[m][size.whole];
    }
    for (int64_t k = 0; k < size.whole; ++k) {
      FASTCAPS_UNROLL for (int r = 0; r < kRows; ++r) {
        const Vec numbers = load<Vec>(row(first + r) + k * kLanes);
        FASTCAPS_UNROLL for (int m = 0; m < kCount; ++m) sums[m][r] += numbers * x[m][k];
      }
    }
    FASTCAPS_UNROLL for (int m = 0; m < kCount; ++m) {
      FASTCAPS_UNROLL for (int r = 0; r < kRows; r += 4) {
        quads[m][(first + r) / 4] = fold_four(sums[m] + r, Add{});
      }
    }
  }
  FASTCAPS_UNROLL for (int m = 0; m < kCount; ++m) dots[m] =
      fold_quads<kLanes / 4>(quads[m], Add{});
}

// y = matrix x, with zeros up to a whole vector.
inline void matrix_times(const float* matrix, int64_t rows, int64_t columns, const Vec* x, Vec* y) {
  with_row_size(columns, [&](auto size) FASTCAPS_LAMBDA {
    for (; rows >= kLanes; rows -= kLanes, matrix += kLanes * columns) {
      dot_rows<1>([=](int l) FASTCAPS_LAMBDA { return matrix + l * columns; }, size, &x, y++);
    }
    if (rows == 0) return;
    dot_rows<1>([=](int l) FASTCAPS_LAMBDA { return matrix + min<int64_t>(l, rows - 1) * columns; },
                size, &x, y);
    *y = keep(first_lanes(rows), *y);
  });
}

// Rows take turns among kSums sums, because one sum would wait for itself.
template <int kSums, class Size>
FASTCAPS_INLINE void add_rows(const float* matrix, int64_t rows, Size size, const float* x,
                              Vec* y) {
  const int64_t depth = rows / kSums, stride = size.numbers;
  const auto add = [=](int64_t, int64_t k, Vec sum) FASTCAPS_LAMBDA { y[k] += sum; };
  if (depth > 0) {
    sum_rows<kSums, 2>(
        0, 0, size.whole, depth,
        [=](int64_t m, int64_t k, int64_t r) FASTCAPS_LAMBDA {
          return x[r * kSums + m] * load<Vec>(matrix + (r * kSums + m) * stride + k * kLanes);
        },
        add);
    sum_block<kSums, 1>(
        0, size.whole, depth,
        [=](int64_t m, int64_t, int64_t r) FASTCAPS_LAMBDA {
          return x[r * kSums + m] * size.last(matrix + (r * kSums + m) * stride);
        },
        add);
  }
  if constexpr (kSums > 1) {
    add_rows<1>(matrix + depth * kSums * stride, rows % kSums, size, x + depth * kSums, y);
  }
}

// y += x matrix
inline void add_times_matrix(const float* x, const float* matrix, int64_t rows, int64_t columns,
                             Vec* y) {
  with_row_size(columns, [=](auto size) FASTCAPS_LAMBDA { add_rows<4>(matrix, rows, size, x, y); });
}

// Copies rows that are padded to whole vectors V so that they lie end to end. Each overwrites the
// padding of the one before.
template <class V>
FASTCAPS_INLINE void close_up(const float* from, int64_t row_stride, int64_t rows, int64_t size,
                              float* to) {
  constexpr int kWidth = sizeof(V) / 4;
  const int64_t padded = ceil_div(size, kWidth) * kWidth;
  const float* const end = to + rows * size;
  for (; end - to >= padded; to += size, from += row_stride) {
    for (int64_t k = 0; k < size; k += kWidth) store(to + k, load<V>(from + k));
  }
  for (; to < end; to += size, from += row_stride) std::memcpy(to, from, size * sizeof(float));
}

}  // namespace fastcaps::cpu::FASTCAPS_ISA

// Products whose lanes run along rows of floats that lie in place, at any address and of any
// length.
#pragma once

#include "cpu/short_rows.h"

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

// Whether `count` vectors x are enough to pay for transposing a matrix of this width.
inline bool shares_columns(int64_t count, int64_t columns) {
  return columns <= kShortRow || 3 * count > __builtin_ctz(kLanes) * ceil_div(columns, kLanes);
}

// y(t) (+)= the sum over k of columns[k] x(t, k)
template <int kColumns>
FASTCAPS_INLINE void combine_columns(const Vec* columns, bool is_first, const float* x,
                                     int64_t x_stride, int64_t count, Vec* y, int64_t y_stride) {
  for (; count > 0; --count, x += x_stride, y += y_stride) {
    Vec halves[2] = {is_first ? Vec{} : *y, Vec{}};
    FASTCAPS_UNROLL for (int k = 0; k < kColumns; ++k) halves[k % 2] += columns[k] * x[k];
    *y = halves[0] + halves[1];
  }
}

// The same for `count` vectors x that lie end to end. Each result is a row of y.
inline void matrix_times_each(const float* matrix, int64_t rows, int64_t columns, const Vec* x,
                              int64_t count, Vec* y, int64_t y_stride, bool transposes) {
  const int64_t size = ceil_div(columns, kLanes);
  const auto* numbers = reinterpret_cast<const float*>(x);
  const auto each_group = [&](auto body) FASTCAPS_LAMBDA {
    for (; rows >= kLanes; rows -= kLanes, matrix += kLanes * columns, ++y) body();
  };
  if (transposes && columns <= kShortRow) {
    with_short_row(columns, [&](auto length) FASTCAPS_LAMBDA {
      constexpr int K = length;
      each_group([&]() FASTCAPS_LAMBDA {
        prefetch_ahead<K * kLanes>(matrix);
        with_columns<K>(matrix, [&](const Vec* all) FASTCAPS_LAMBDA {
          combine_columns<K>(all, true, numbers, kLanes, count, y, y_stride);
        });
      });
    });
  } else if (transposes) {
    each_group([&]() FASTCAPS_LAMBDA {
      for (int64_t k = 0; k < columns; k += kLanes) {
        const Flags in_row = first_lanes(columns - k);
        prefetch_ahead<kLanes * kLanes>(matrix + kLanes * (columns + k));
        Vec square[kLanes];
        FASTCAPS_UNROLL for (int l = 0; l < kLanes; ++l) {
          square[l] = load_where(in_row, matrix + l * columns + k);
        }
        transpose(square);
        combine_columns<kLanes>(square, k == 0, numbers + k, size * kLanes, count, y, y_stride);
      }
    });
  }
  for (int64_t t = 0; rows > 0 && t < count; ++t) {
    matrix_times(matrix, rows, columns, x + t * size, y + t * y_stride);
  }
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

// y += x matrix. The lanes beyond the last column get anything.
inline void add_times_matrix(const float* x, const float* matrix, int64_t rows, int64_t columns,
                             Vec* y) {
  if (const int64_t done = rows / kLanes * kLanes; done && columns <= kShortRow) {
    with_short_row(columns, [=](auto K) FASTCAPS_LAMBDA {
      add_times_short_rows<K.value>(x, matrix, done / kLanes, y);
    });
    x += done, matrix += done * columns, rows -= done;
    if (rows == 0) return;
  }
  with_row_size(columns, [=](auto size) FASTCAPS_LAMBDA { add_rows<4>(matrix, rows, size, x, y); });
}

// The same for each row of x and of y.
inline void add_each_times_matrix(const float* x, int64_t x_stride, int64_t count,
                                  const float* matrix, int64_t rows, int64_t columns, Vec* y,
                                  int64_t y_stride) {
  if (count > 2 && columns > kShortRow && rows > 1) {
    // Whole vectors run into the next row, which the last one lacks.
    const int64_t done = rows - (columns % kLanes != 0);
    multiply<true>({reinterpret_cast<float*>(y), y_stride * kLanes, kLanes}, {x, x_stride, 1},
                   matrix, columns, count, ceil_div(columns, kLanes), done,
                   {matrix + max(kAhead, rows * columns), 1.0f * kLanes / count});
    x += done, matrix += done * columns, rows -= done;
  }
  for (int64_t t = 0; rows > 0 && t < count; ++t) {
    add_times_matrix(x + t * x_stride, matrix, rows, columns, y + t * y_stride);
  }
}

// Copies rows that are padded to whole vectors so that they lie end to end. Each overwrites the
// padding of the one before.
FASTCAPS_INLINE void close_up(const float* from, int64_t row_stride, int64_t rows, int64_t size,
                              float* to) {
  const int64_t padded = ceil_div(size, kLanes) * kLanes;
  const float* const end = to + rows * size;
  for (; end - to >= padded; to += size, from += row_stride) {
    for (int64_t k = 0; k < size; k += kLanes) store(to + k, load<Vec>(from + k));
  }
  for (; to < end; to += size, from += row_stride) std::memcpy(to, from, size * sizeof(float));
}

}  // namespace fastcaps::cpu::FASTCAPS_ISA

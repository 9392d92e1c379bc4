// Sums of outer products, which is what every gradient of weights is. The lanes run along the rows
// of the result, so that it comes out in the weights' own layout.
#pragma once

#include "cpu/rows.h"

namespace fastcaps::cpu::FASTCAPS_ISA {

// A contiguous matrix that is set, or else added to.
struct Total {
  float* data;
  int64_t rows, columns;
  bool is_first;
};

// Rows that end inside a vector are made apart, this many at a time, in twice their space.
inline int64_t rows_made_apart(int64_t columns) {
  return 24 * max<int64_t>(1, 96 / (kLanes * ceil_div(columns, kLanes)));
}

template <class V>
void outer_products_in(Total total, Matrix<const float> left, Matrix<const float> right,
                       int64_t depth, float* spare) {
  constexpr int kWidth = sizeof(V) / 4;
  auto [to, count, size, is_first] = total;
  const int64_t whole = size / kWidth, padded = ceil_div(size, kWidth) * kWidth,
                stride = right.row_stride;
  if (padded == size && !is_first) {
    return multiply<V, true>({to, size, kWidth}, left, right.data, stride, count, whole, depth);
  }
  if (is_first) {
    // Setting a number twice does no harm: a long row's last vector overlaps the one before it, and
    // a short row runs into the next.
    const int64_t rows = whole ? count : max<int64_t>(0, count - (kWidth - 1) / size);
    multiply<V, false>({to, size, kWidth}, left, right.data, stride, rows, max<int64_t>(whole, 1),
                       depth);
    if (whole && padded > size) {
      multiply<V, false>({to + size - kWidth, size, kWidth}, left, right.data + size - kWidth,
                         stride, rows, 1, depth);
    }
    count -= rows, to += rows * size, left.data += rows * left.row_stride;
  }
  while (count > 0) {
    const int64_t rows = min(rows_made_apart(size), count);
    float* closed = spare + rows * padded;
    multiply<V, false>({spare, padded, kWidth}, left, right.data, stride, rows, padded / kWidth,
                       depth);
    close_up<V>(spare, padded, rows, size, is_first ? to : closed);
    for (int64_t k = 0; !is_first && k < rows * size; ++k) to[k] += closed[k];
    count -= rows, to += rows * size, left.data += rows * left.row_stride;
  }
}

// total (+)= left right. The rows of `right` are read up to a whole vector, whatever lies there.
inline void outer_products(Total total, Matrix<const float> left, Matrix<const float> right,
                           int64_t depth, Vec* spare) {
  using Narrow = float __attribute__((vector_size(kLanes == 16 ? 32 : 4 * kLanes)));
  (total.columns <= 8
       ? outer_products_in<Narrow>
       : outer_products_in<Vec>)(total, left, right, depth, reinterpret_cast<float*>(spare));
}

}  // namespace fastcaps::cpu::FASTCAPS_ISA

// Register-tiled sums of products: the one inner loop of votes, logits and every gradient.
#pragma once

#include "cpu/vec.h"

namespace fastcaps::cpu::FASTCAPS_ISA {

// For kRows x kColumns places from (row, column): put(m, n, sum over k of term(m, n, k)). The sums
// stay in registers, and the compiler shares the loads that the terms have in common.
template <int kRows, int kColumns, class Term, class Put>
FASTCAPS_INLINE void sum_block(int64_t row, int64_t column, int64_t depth, Term term, Put put) {
  decltype(term(0, 0, 0)) sums[kRows][kColumns] = {};
  int64_t k = 0;
  do {
    FASTCAPS_UNROLL for (int m = 0; m < kRows; ++m) {
      FASTCAPS_UNROLL for (int n = 0; n < kColumns; ++n) sums[m][n] += term(row + m, column + n, k);
    }
  } while (++k < depth);
  FASTCAPS_UNROLL for (int m = 0; m < kRows; ++m) {
    FASTCAPS_UNROLL for (int n = 0; n < kColumns; ++n) put(row + m, column + n, sums[m][n]);
  }
}

// The same for kRows rows and any number of columns.
template <int kRows, int kColumns, class Term, class Put>
FASTCAPS_INLINE void sum_rows(int64_t row, int64_t column, int64_t columns, int64_t depth,
                              Term term, Put put) {
  for (; column + kColumns <= columns; column += kColumns) {
    sum_block<kRows, kColumns>(row, column, depth, term, put);
  }
  if constexpr (kColumns > 1) sum_rows<kRows, kColumns / 2>(row, column, columns, depth, term, put);
}

template <class T>
struct Matrix {
  T* data;
  int64_t row_stride, column_stride;

  FASTCAPS_INLINE T& operator()(int64_t row, int64_t column) const {
    return data[row * row_stride + column * column_stride];
  }
};

// c (+)= a b, where a holds scalars, and b and c hold vectors V at strides counted in floats.
template <class V, int kRows, int kColumns>
FASTCAPS_INLINE void multiply_rows(Matrix<float> c, Matrix<const float> a, Matrix<const float> b,
                                   int64_t rows, int64_t columns, int64_t depth, bool add) {
  // Two blocks of 4 keep the multipliers busier than one of 6 and one of 2.
  for (; rows >= kRows && !(kRows == 6 && rows == 8); rows -= kRows) {
    for (int64_t column = 0; column < columns; column += kColumns) {
      const auto term = [=](int64_t m, int64_t n, int64_t k) FASTCAPS_LAMBDA {
        return a(m, k) * load<V>(&b(k, column) + n * (sizeof(V) / 4));
      };
      float* const corner = &c(0, column);
      sum_block<kRows, kColumns>(0, 0, depth, term, [=](int64_t m, int64_t n, V x) FASTCAPS_LAMBDA {
        float* to = corner + m * c.row_stride + n * c.column_stride;
        store(to, add ? x + load<V>(to) : x);
      });
    }
    a.data += kRows * a.row_stride;
    c.data += kRows * c.row_stride;
  }
  if constexpr (kRows > 1) {
    multiply_rows<V, (kRows > 4 ? 4 : kRows / 2), kColumns>(c, a, b, rows, columns, depth, add);
  }
}

// The columns of b are adjacent vectors, `b_stride` floats from row to row.
template <class V, bool kAdd>
__attribute__((noinline)) void multiply(Matrix<float> c, Matrix<const float> a, const float* b,
                                        int64_t b_stride, int64_t rows, int64_t columns,
                                        int64_t depth) {
  constexpr int kWidth = sizeof(V) / 4;
  const int64_t paired = columns / 2 * 2;
  const auto run = [&](Matrix<const float> scalars) FASTCAPS_LAMBDA {
    if (paired)
      multiply_rows<V, 6, 2>(c, scalars, {b, b_stride, kWidth}, rows, paired, depth, kAdd);
    if (paired == columns) return;
    c.data = &c(0, paired);
    multiply_rows<V, 8, 1>(c, scalars, {b + paired * kWidth, b_stride, kWidth}, rows, 1, depth,
                           kAdd);
  };
  // A stride known to be 1 frees the registers that the other rows' addresses need.
  if (a.column_stride == 1) return run({a.data, a.row_stride, 1});
  a.row_stride == 1 ? run({a.data, 1, a.column_stride}) : run(a);
}

// c (+)= a b on whole vectors, with b dense.
template <bool kAdd = false>
FASTCAPS_INLINE void multiply(Matrix<Vec> c, Matrix<const float> a, const Vec* b, int64_t rows,
                              int64_t columns, int64_t depth) {
  multiply<Vec, kAdd>(
      {reinterpret_cast<float*>(c.data), c.row_stride * kLanes, c.column_stride * kLanes}, a,
      reinterpret_cast<const float*>(b), columns * kLanes, rows, columns, depth);
}

}  // namespace fastcaps::cpu::FASTCAPS_ISA

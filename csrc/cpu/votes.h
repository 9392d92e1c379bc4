// Makes one step's votes for a group of tiles: a vector per column, a lane per sample and input.
// Absent lanes get 0. With shared weights, u itself stands in for every output's vote.
#pragma once

#include "cpu/job.h"
#include "cpu/products.h"

namespace fastcaps::cpu::FASTCAPS_ISA {

constexpr int kLargestGroup = 64 / kLanes;

// Moves a step between vectors and a tensor [..., I, outputs, size]. `move` is pack or unpack.
// Tiles take turns within each output, because in a channels-first tensor they share cache lines.
template <class Move>
FASTCAPS_INLINE void move_step(const Job& job, const View& view, int64_t (Tile::*offsets)[kLanes],
                               const Tile* tiles, int64_t tile_count, int64_t step, int64_t outputs,
                               Move move) {
  Rows rows[kLargestGroup];
  Flags present[kLargestGroup];
  for (int64_t t = 0; t < tile_count; ++t) {
    rows[t] = job.input_rows(tiles[t], tiles[t].*offsets, view.stride_i, step);
    present[t] = job.present(tiles[t], step);
  }
  int64_t size = job.p.K;
  if (view.stride_d == 1 && view.stride_j == size) size *= outputs, outputs = 1;
  for (int64_t j = 0; j < outputs; ++j) {
    const Span span{view.data, view.dtype, j * view.stride_j, view.stride_d, size};
    for (int64_t t = 0; t < tile_count; ++t) move(span, rows[t], present[t], t, j * job.routed);
  }
}

// Where lanes hold different inputs or numbers they need different weights: calls use(first column,
// count) for blocks of the columns, with worker.weights holding [count][K] vectors.
template <class Use>
FASTCAPS_INLINE void with_lane_weights(const Job& job, const Tile& tile, int64_t step,
                                       Range columns, const Worker& worker, Use use) {
  const int64_t K = job.p.K, origin[kLanes] = {};
  const Rows rows = job.input_rows(tile, origin, job.plan.columns * K, step);
  Vec* const weights = worker.weights;
  for (int64_t first = columns.begin; first < columns.end; first += job.weight_block) {
    const int64_t count = min(job.weight_block, columns.end - first);
    if (job.plan.along == 1) {
      read_columns<Float32>(float_span(job.weight, first * K, count * K), rows,
                            [=](int64_t k, Vec w) FASTCAPS_LAMBDA { weights[k] = w; });
    } else {
      int64_t j = first / job.routed, index = first % job.routed;
      for (int64_t c = 0; c < count; ++c) {
        const int64_t D = job.p.D, row = (step * job.p.J + j) * D;
        Rows numbers;
        Flags exists;
        for (int lane = 0; lane < kLanes; ++lane) {
          numbers.offset[lane] = (row + min(index * kLanes + lane, D - 1)) * K;
          exists[lane] = index * kLanes + lane < D ? -1 : 0;
        }
        pack(float_span(job.weight, 0, K), numbers, exists, weights + c * K);
        if (++index == job.routed) index = 0, ++j;
      }
    }
    use(first, count);
  }
}

// Tile t's votes go to votes + t * tile_stride. Only dense weights can make part of the columns.
inline void make_votes(const Job& job, const Tile* tiles, int64_t tile_count, int64_t step,
                       Range columns, Vec* votes, int64_t tile_stride, const Worker& worker) {
  const RouteParams& p = job.p;
  const bool dense = p.votes == Votes::kDense;
  const int64_t K = p.K;
  Vec* const u = worker.u;
  move_step(job, p.u, &Tile::u_offset, tiles, tile_count, step, dense || !job.vote_stride ? 1 : p.J,
            [&](const Span& span, const Rows& rows, Flags present, int64_t t, int64_t column) {
              dense ? pack(span, rows, present, u + t, tile_count)
                    : job.read(span, K, rows, present, votes + t * tile_stride + column);
            });
  if (!dense) return;

  if (job.plan.spread * job.plan.along == 1) {
    const float* weight = job.weight + (step * job.plan.columns + columns.begin) * K;
    multiply({votes + columns.begin, 1, tile_stride}, {weight, K, 1}, u, columns.size(), tile_count,
             K);
    return;
  }
  with_lane_weights(job, *tiles, step, columns, worker, [&](int64_t first, int64_t count) {
    const Vec* weights = worker.weights;
    Vec* to = votes + first;
    sum_rows<1, 8>(
        0, 0, count, K,
        [=](int64_t, int64_t c, int64_t k) FASTCAPS_LAMBDA { return weights[c * K + k] * u[k]; },
        [=](int64_t, int64_t c, Vec vote) FASTCAPS_LAMBDA { to[c] = vote; });
  });
}

}  // namespace fastcaps::cpu::FASTCAPS_ISA

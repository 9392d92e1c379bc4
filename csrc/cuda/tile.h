// Moving a tile of votes, or of their gradient, between a block and a tensor in any strides.
#pragma once

#include <algorithm>
#include <array>
#include <cstdlib>

#include "cuda/stream.h"

namespace fastcaps::cuda {

// The inputs and outputs that a block has in hand. At the edges they are fewer than the shape's.
struct Tile {
  int64_t first_i;
  int first_j, inputs, outputs;
};

// Numbers a tile's elements in the order of a tensor's strides, so that neighbouring threads touch
// neighbouring memory.
struct Walk {
  struct Axis {
    Divisor step, size;
    __device__ __forceinline__ int of(int n) const { return size.remainder(step.quotient(n)); }
  };

  View view;
  Axis i, j, d;
  int count;
  bool in_quads;  // d counts quads
  bool samples_innermost;

  static Walk of(const Job& job, const StreamShape& shape, const View& view, int outputs,
                 int size) {
    Walk walk{view, {}, {}, {}, 1, moves_in_packs(view, size, 4), has_samples_innermost(job, view)};
    struct Entry {
      int64_t stride;
      int size;
      Axis* axis;
    };
    std::array<Entry, 3> axes{{{view.stride_d, job.pitch / (walk.in_quads ? 4 : 1), &walk.d},
                               {view.stride_j, outputs, &walk.j},
                               {view.stride_i, shape.tile_inputs, &walk.i}}};
    std::sort(axes.begin(), axes.end(), [](const Entry& a, const Entry& b) {
      return std::abs(a.stride) < std::abs(b.stride);
    });
    for (const Entry& entry : axes) {
      *entry.axis = {Divisor::of(walk.count), Divisor::of(entry.size)};
      walk.count *= entry.size;
    }
    return walk;
  }

  __device__ __forceinline__ int64_t offset(const Tile& tile, int at_i, int at_j, int at_d) const {
    return (tile.first_i + at_i) * view.stride_i + (tile.first_j + at_j) * view.stride_j +
           at_d * view.stride_d;
  }
};

// Which of the block's samples a thread works on, and as which of its threads.
struct Share {
  int local, thread;
  int b;      // in the job
  bool idle;  // past the batch

  __device__ __forceinline__ Share(const Job& job, const StreamShape& shape, int first_sample,
                                   bool samples_innermost) {
    const unsigned inner = samples_innermost ? shape.samples : shape.threads;
    const int low = threadIdx.x & (inner - 1), high = threadIdx.x / inner;
    local = samples_innermost ? low : high;
    thread = samples_innermost ? high : low;
    idle = first_sample + local >= job.samples;
    b = idle ? first_sample : first_sample + local;
  }
};

// Fills a sample's tile with floats: 0 for masked inputs and for padding.
template <class T, int kWidth>
__device__ __forceinline__ void load_tile(const Job& job, const StreamShape& shape,
                                          const Walk& walk, const Share& share, const Tile& tile,
                                          float* votes) {
  constexpr int kInFlight = 4;
  const RouteParams& p = job.p;
  const bool stored = p.votes == Votes::kDense;
  const int size = stored ? job.pitch : p.routed_size();
  const SampleOptions options(p, job.first + share.b);
  const T* data =
      static_cast<const T*>(walk.view.data) +
      (stored ? share.b * p.I * job.columns : p.sample_offset(walk.view, job.first + share.b));
#pragma unroll 1
  for (int first = share.thread; first < walk.count; first += kInFlight * shape.threads) {
    Pack<T, kWidth> values[kInFlight] = {};
    int targets[kInFlight];
#pragma unroll
    for (int load_index = 0; load_index < kInFlight; ++load_index) {
      const int n = first + load_index * shape.threads;
      const int i = walk.i.of(n), j = walk.j.of(n), d = walk.d.of(n) * kWidth;
      const bool inside = n < walk.count && i < tile.inputs && j < tile.outputs;
      targets[load_index] = inside ? (i * walk.j.size.value + j) * job.pitch + d : -1;
      if (inside && d < size && options.is_present(tile.first_i + i)) {
        values[load_index] = load<Pack<T, kWidth>>(data + walk.offset(tile, i, j, d));
      }
    }
#pragma unroll
    for (int load_index = 0; load_index < kInFlight; ++load_index) {
      const int target = targets[load_index];
      if (target >= 0) store(votes + target, convert<float>(values[load_index]));
    }
  }
}

// The whole block calls this. `regions` is the first sample's.
__device__ __forceinline__ void load_tiles(const Job& job, const StreamShape& shape,
                                           const Walk& walk, int first_sample, const Tile& tile,
                                           float* regions) {
  const Share share(job, shape, first_sample, walk.samples_innermost);
  if (share.idle) return;
  float* votes = regions + share.local * shape.region;
  with_element_type(walk.view.dtype, [&](auto type) {
    using T = decltype(type);
    walk.in_quads ? load_tile<T, 4>(job, shape, walk, share, tile, votes)
                  : load_tile<T, 1>(job, shape, walk, share, tile, votes);
  });
}

// One sample's planes, laid out [I, J], and its vectors.
template <class Index>
struct GradientSource {
  const float* planes;
  Index stride_plane;
  const float* state;
};

// Writes a tile of grad_u. With shared weights an input's gradient is the sum over all outputs.
template <int kWidth, class Index>
__device__ __forceinline__ void spread_tile(const Job& job, const StreamShape& shape,
                                            const Walk& walk, const Terms& terms,
                                            const Share& share, const Tile& tile,
                                            const GradientSource<Index>& source) {
  using Elements = Pack<float, kWidth>;
  const RouteParams& p = job.p;
  const int outputs = p.J, summed = p.votes == Votes::kShared ? outputs : 1;
  const SampleOptions options(p, job.first + share.b);
  const int64_t sample = p.sample_offset(walk.view, job.first + share.b);
#pragma unroll 1
  for (int n = share.thread; n < walk.count; n += shape.threads) {
    const int i = walk.i.of(n), j = walk.j.of(n), d = walk.d.of(n) * kWidth;
    if (i >= tile.inputs || j >= tile.outputs || d >= p.routed_size()) continue;
    const float* by = source.planes + Index(tile.first_i + i) * outputs + tile.first_j + j;
    const float* vector = source.state + (tile.first_j + j) * job.pitch + d;
    Elements gradient{};
#pragma unroll 1
    for (int left = options.is_present(tile.first_i + i) ? summed : 0; left > 0; --left) {
      Elements part{};
      if (terms.constant != 0.0f) add_scaled(part, terms.constant, load<Elements>(vector));
#pragma unroll 4
      for (int term = 0; term < terms.count; ++term) {
        add_scaled(part, by[term * source.stride_plane],
                   load<Elements>(vector + Index{terms.first_vector + term} * job.columns));
      }
      add_scaled(gradient, 1.0f, part);
      by += 1;
      vector += job.pitch;
    }
    write_elements(walk.view.data, walk.view.dtype, sample + walk.offset(tile, i, j, d), gradient);
  }
}

}  // namespace fastcaps::cuda

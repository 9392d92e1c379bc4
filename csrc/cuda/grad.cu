#include <algorithm>

#include "cuda/grad.h"

namespace fastcaps::cuda {
namespace {

constexpr int kMostWarps = 12;
constexpr int kStride = 16;  // of the sum, in one turn of the loop
constexpr int kLongestPiece = 16384;

struct GradArgs {
  Job job;
  GradShape shape;
  Terms terms;
  Target target;
  Divisor pitch;
  float* pieces;  // [pieces, I, rows, depth]
  bool pairs;     // the gradient's rows can be written two elements at a time
};

FASTCAPS_INLINE int row_count(const Job& job, Target target) {
  return target == Target::kInput ? job.samples : job.columns;
}
FASTCAPS_INLINE int sum_length(const Job& job, Target target) {
  return target == Target::kInput ? job.columns : job.samples;
}

// One row of du or of dW, for any input.
class GradientRow {
 public:
  __device__ __forceinline__ GradientRow(const GradArgs& a, Target target, int row) : a_(a) {
    const RouteParams& p = a.job.p;
    if (target == Target::kInput) {
      offset_ = p.sample_offset(p.grad_u, a.job.first + row);
      if (p.mask.data) mask_offset_ = p.sample_offset(p.mask, a.job.first + row);
    } else {
      const int j = a.pitch.quotient(row), d = row - j * a.job.pitch;
      offset_ = d < p.D ? (j * p.D + d) * p.K : -1;
    }
  }

  __device__ __forceinline__ void write_input(int64_t i, int k, Pair value) const {
    const RouteParams& p = a_.job.p;
    const auto* mask = static_cast<const uint8_t*>(p.mask.data);
    if (mask && !mask[mask_offset_ + i * p.mask.stride_i]) value = {};
    write(p.grad_u.data, p.grad_u.dtype, offset_ + i * p.grad_u.stride_i, p.grad_u.stride_d, k,
          value);
  }

  // Chunks of the batch after the first add to the gradient.
  __device__ __forceinline__ void write_weight(int64_t i, int k, Pair value) const {
    const RouteParams& p = a_.job.p;
    if (offset_ < 0) return;
    const int64_t row = offset_ + i * p.J * p.D * p.K;
    if (a_.job.first > 0) {
      if (k < p.K) value[0] += p.grad_weight[row + k];
      if (k + 1 < p.K) value[1] += p.grad_weight[row + k + 1];
    }
    write(p.grad_weight, DType::kFloat32, row, 1, k, value);
  }

  __device__ __forceinline__ void write(Target target, int64_t i, int k, Pair value) const {
    target == Target::kInput ? write_input(i, k, value) : write_weight(i, k, value);
  }

 private:
  __device__ __forceinline__ void write(void* data, DType dtype, int64_t row, int64_t stride, int k,
                                        Pair value) const {
    if (k >= a_.job.p.K) return;
    if (a_.pairs) return write_elements(data, dtype, row + k, value);
    write_element(data, dtype, row + k * stride, value[0]);
    if (k + 1 < a_.job.p.K) write_element(data, dtype, row + (k + 1) * stride, value[1]);
  }

  const GradArgs& a_;
  int64_t offset_, mask_offset_ = 0;
};

// The gradients of the votes of 4 samples and 4 columns, for each of a warp's inputs, as rows of
// the target. `inputs` are offsets in a plane.
template <Target kTarget, int kInputs>
__device__ __forceinline__ void form_gradients(const GradArgs& a, int sample, int column,
                                               const int64_t (&inputs)[kInputs],
                                               GradientTile (&tiles)[kInputs]) {
  const Job& job = a.job;
  const auto element = [&](int input, int m, int c) -> float& {
    return kTarget == Target::kInput ? tiles[input][m][c] : tiles[input][c][m];
  };
  const float* vector = job.state + sample * job.state_size + column;
#pragma unroll
  for (int m = 0; m < 4; ++m) {
    const Quad x = a.terms.constant != 0.0f ? load<Quad>(vector + m * job.state_size) : Quad{};
#pragma unroll
    for (int n = 0; n < 4 * kInputs; ++n) element(n / 4, m, n % 4) = a.terms.constant * x[n % 4];
  }

  vector += int64_t{a.terms.first_vector} * job.columns;
  const float* plane = job.planes.data + a.pitch.quotient(column) * job.planes.stride_j + sample;
#pragma unroll 1
  for (int term = 0; term < a.terms.count; ++term) {
    Quad x[4];
#pragma unroll
    for (int m = 0; m < 4; ++m) x[m] = load<Quad>(vector + m * job.state_size);
#pragma unroll
    for (int input = 0; input < kInputs; ++input) {
      const Quad by = load<Quad>(plane + inputs[input]);
#pragma unroll
      for (int n = 0; n < 16; ++n) {
        float& gradient = element(input, n / 4, n % 4);
        gradient = fmaf(by[n / 4], x[n / 4][n % 4], gradient);
      }
    }
    vector += job.columns;
    plane += job.planes.stride_plane;
  }
}

// du = gradient of the votes times W, or dW = its transpose times u. A lane forms 4 x 4 gradients
// of votes for each input and contracts them at once. Warps share nothing but the cache. Indices
// past the end repeat the last ones, and meet a factor of 0 or are not written.
template <class P, Target kTarget>
__global__ void __launch_bounds__(kMostWarps* kWarp, 1)
    grad_kernel(const __grid_constant__ GradArgs a) {
  constexpr int kInputs = P::kGradCapsules;
  constexpr bool kToInput = kTarget == Target::kInput;
  const Job& job = a.job;
  const int rows = row_count(job, kTarget), length = sum_length(job, kTarget);

  int64_t task = int64_t{blockIdx.x} * a.shape.block_warps + threadIdx.x / kWarp;
  if (task >= a.shape.warps) return;
  const auto take = [&task](int64_t count) {
    const int64_t index = task % count;
    task /= count;
    return index;
  };
  const int k = take(job.depth / kStep) * kStep;
  const int64_t first_input = take(a.shape.input_groups) * kInputs;
  const int piece = take(a.shape.pieces);
  const int row = task * kWarp + 4 * lane_g();

  using T = typename P::Element;
  const int64_t factor_stride = kToInput ? job.depth : job.operands.sample_stride;
  const int64_t input_stride = kToInput ? int64_t{job.columns} * job.depth : job.depth;
  const T* factor = static_cast<const T*>(kToInput ? job.operands.weight : job.operands.u) +
                    first_input * input_stride + k;
  const int inputs = min(int64_t{kInputs}, job.p.I - first_input);
  int64_t in_plane[kInputs];
#pragma unroll
  for (int n = 0; n < kInputs; ++n) {
    in_plane[n] = (first_input + min(n, inputs - 1)) * job.planes.stride_i;
  }

  typename P::Sum sums[kInputs] = {};
  const int end = min(length, (piece + 1) * a.shape.piece_length);
#pragma unroll 1
  for (int start = piece * a.shape.piece_length; start < end; start += kStride) {
    const int at = start + 4 * lane_t();
    typename P::Factor factors[kInputs];
#pragma unroll
    for (int n = 0; n < kInputs; ++n) {
      factors[n] = P::fetch(factor + n * input_stride + at * factor_stride, factor_stride,
                            n < inputs ? end - at : 0);
    }
    const int row_quad = min(row, (rows - 1) & ~3), sum_quad = min(at, (length - 1) & ~3);
    GradientTile tiles[kInputs];
    form_gradients<kTarget>(a, kToInput ? row_quad : sum_quad, kToInput ? sum_quad : row_quad,
                            in_plane, tiles);
#pragma unroll
    for (int n = 0; n < kInputs; ++n) P::contract(tiles[n], factors[n], sums[n]);
  }

  const int pair = k + 2 * lane_t();
#pragma unroll
  for (int m = 0; m < 4; ++m) {
    const GradientRow gradient(a, kTarget, min(row + m, rows - 1));
#pragma unroll
    for (int n = 0; n < kInputs; ++n) {
      const Pair value = P::result(sums[n], m);
      const int64_t i = first_input + n;
      if (row + m >= rows || n >= inputs) continue;
      if (a.shape.pieces == 1) {
        gradient.write(kTarget, i, pair, value);
      } else {
        store(a.pieces + piece * a.shape.piece_floats + (i * rows + row + m) * job.depth + pair,
              value);
      }
    }
  }
}

// Adds the pieces in order. A thread holds two elements of the gradient.
__global__ void __launch_bounds__(Queue::kStridedThreads, 4)
    join_pieces_kernel(const __grid_constant__ GradArgs a) {
  const int rows = row_count(a.job, a.target), depth = a.job.depth;
  for_each_strided(a.job.p.I * rows * depth / 2, [&](int64_t n) {
    Pair sum{};
#pragma unroll 8
    for (int piece = 0; piece < a.shape.pieces; ++piece) {
      add_scaled(sum, 1.0f, load<Pair>(a.pieces + piece * a.shape.piece_floats + 2 * n));
    }
    const int64_t row = 2 * n / depth;
    GradientRow(a, a.target, row % rows).write(a.target, row / rows, 2 * n % depth, sum);
  });
}

int64_t warps_per_piece(const Job& job, Target target, int64_t input_groups) {
  return ceil_div(row_count(job, target), kWarp) * input_groups * (job.depth / kStep);
}

}  // namespace

GradShape plan_grad(const Device& device, const Job& job, Primitive primitive, Target target) {
  GradShape shape{};
  shape.input_groups = ceil_div(
      job.p.I, with_primitive(primitive, [](auto type) { return decltype(type)::kGradCapsules; }));
  const int64_t warps = warps_per_piece(job, target, shape.input_groups);
  const int length = sum_length(job, target);
  // Pieces cost a launch, so a sum is cut only if it is long and the GPU at most half full.
  const int64_t room = int64_t{kMostWarps} * device.multiprocessors / warps;
  const int64_t pieces = length > 16 * kStride ? std::max<int64_t>(room, 1) : 1;
  shape.piece_length =
      std::clamp<int64_t>(round_up(ceil_div(length, pieces), kStride), 4 * kStride, kLongestPiece);
  shape.pieces = ceil_div(length, shape.piece_length);
  shape.piece_floats = shape.pieces > 1 ? job.p.I * row_count(job, target) * job.depth : 0;
  // One wave of equal blocks if there is no more work than that; else small ones, which pack well.
  const int64_t share = ceil_div(warps * shape.pieces, device.multiprocessors);
  shape.block_warps = share <= kMostWarps ? share : 4;
  return shape;
}

void launch_grad(const Queue& queue, const Job& job, Primitive primitive, Target target,
                 const GradShape& shape, float* pieces) {
  const RouteParams& p = job.p;
  const View weight{p.grad_weight, DType::kFloat32, {}, 0, 0, 1};
  const bool pairs = moves_in_packs(target == Target::kInput ? p.grad_u : weight, p.K, 2);
  GradArgs a{job, shape, Terms::of(job), target, Divisor::of(job.pitch), pieces, pairs};
  // The last chunk of the batch may be shorter than was planned.
  a.shape.pieces = ceil_div(sum_length(job, target), shape.piece_length);
  a.shape.warps = warps_per_piece(job, target, shape.input_groups) * a.shape.pieces;

  const auto kernel = with_primitive(primitive, [target](auto type) -> void (*)(GradArgs) {
    using P = decltype(type);
    return target == Target::kInput ? grad_kernel<P, Target::kInput>
                                    : grad_kernel<P, Target::kWeight>;
  });
  queue.launch("grad", kernel,
               {ceil_div(a.shape.warps, shape.block_warps), shape.block_warps * kWarp}, a);
  if (a.shape.pieces > 1) {
    queue.launch("join pieces", join_pieces_kernel, queue.strided_grid(shape.piece_floats / 2), a);
  }
}

}  // namespace fastcaps::cuda

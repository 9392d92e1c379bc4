// What one call hands to the kernels, on any device. Symbols are the paper's: B samples, I inputs u
// of size K, J outputs v of size D, R passes. V is the sum of the earlier passes' v, and the logit
// of a pair is prior + vote . V.
#pragma once

#include <cstdint>

#if defined(__CUDACC__)
#define FASTCAPS_INLINE __host__ __device__ __forceinline__
#else
#define FASTCAPS_INLINE inline __attribute__((always_inline))
#endif

namespace fastcaps {

enum class DType : int32_t { kFloat32, kBFloat16, kFloat16, kBool };

enum class Votes : int32_t {
  kDense,   // W_ij u_i, from weight [I, J, D, K]
  kShared,  // W_j u_i, from weight [J, D, K]; never formed: u is routed against the keys W_j^T V_j
  kGiven,   // u holds the votes, and K == D
};

constexpr int kMaxBatchAxes = 4;

// A tensor [..., i, j, d] in any strides, counted in elements. An absent or broadcast axis has
// stride 0, and an absent tensor has no data.
struct View {
  void* data;
  DType dtype;
  int64_t batch_stride[kMaxBatchAxes];
  int64_t stride_i, stride_j, stride_d;
};

// Plain pointers are to contiguous tensors, aligned to one element only. Outputs arrive
// uninitialised, and null where they are not wanted. Every size is at least 1.
struct RouteParams {
  Votes votes;
  int64_t batch_size[kMaxBatchAxes];  // outermost first, padded in front with 1; the product is B
  int64_t B, I, J, K, D;
  int32_t passes;
  bool over_inputs;  // the softmax runs over i
  bool leaky;        // one more output, with logit 0, takes part in the softmax
  bool squash;       // false only with one pass, whose s is then the output
  bool detach;       // the agreements vote . V are constants to the gradient
  bool allow_tf32;
  bool tied;  // shared weights that run as dense ones, because Kernels::prefers_votes() said so

  View u;              // [..., I, K], or the votes [..., I, J, D]
  const void* weight;  // in u's dtype
  const float* query;  // [B, J, D]: the first pass's V; only without squash
  const float* bias;   // [J, D]
  View prior;          // [..., I, J], float32
  View mask;           // [..., I], bool

  // Forward writes these; backward reads all but out.
  float* out;    // [B, J, D]
  float* sums;   // [B, R, J, routed_size()]: the sum over i of c_ij times what is routed; no bias
  float* norms;  // [B, R, J, 2], over inputs only: m and z with c = exp(logit - m) * z
  float* saved_votes;  // Kernels::votes_worth_saving() numbers in the kernels' own order, or null

  const float* grad_out;  // [B, J, D]
  View grad_u;            // u's shape and dtype, exactly 0 for masked inputs
  float* grad_weight;     // the weights' shape; for shared ones see Kernels::sums_shared_weights
  float* grad_query;      // [B, J, D]; never wanted with detach
  float* grad_prior;      // [B, I, J]
  // Per-pass factors, from which the caller sums the gradients of the bias and of shared weights.
  // They hold 0 for a pass that has no V, or that detaching leaves out.
  float* grad_s;     // [B, R, J, D]
  float* queries;    // [B, R, J, D]: each pass's V; wanted with grad_keys, never with detach
  float* grad_keys;  // [B, R, J, K]: the gradient of W_j^T V_j

  void tie() { votes = Votes::kDense, tied = true; }

  FASTCAPS_INLINE int64_t routed_size() const { return votes == Votes::kShared ? K : D; }

  FASTCAPS_INLINE int64_t sample_offset(const View& view, int64_t sample) const {
    int64_t offset = 0;
    for (int axis = kMaxBatchAxes - 1; axis > 0; --axis) {
      if (batch_size[axis] == 1) continue;
      offset += sample % batch_size[axis] * view.batch_stride[axis];
      sample /= batch_size[axis];
    }
    return offset + sample * view.batch_stride[0];
  }

  // Whether a pass's logits hold an agreement, which the first pass of the loop lacks.
  FASTCAPS_INLINE bool has_query(int pass) const { return pass > 0 || query != nullptr; }

  // Backward visits the passes from the last down to this one.
  FASTCAPS_INLINE int first_backward_pass() const { return detach ? passes - 1 : 0; }
};

// Squash along the middle axis of contiguous [outer, size, inner] tensors, all of one dtype.
struct SquashParams {
  DType dtype;
  int64_t outer, size, inner;
  const void* x;
  const void* grad;  // null for forward
  void* result;      // squash(x), or with grad the gradient of x
};

}  // namespace fastcaps

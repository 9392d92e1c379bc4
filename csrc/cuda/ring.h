// A warp's pipeline from global memory to tiles of votes.
#pragma once

#include "cuda/job.h"
#include "cuda/primitives.h"

namespace fastcaps::cuda {

// A few stages of shared memory that belong to one warp. A stage holds one step of one input: 32
// rows of u, then 4 slots of W. Rows past the batch or the tile are not copied, and give votes that
// no one uses.
template <class P>
class VoteRing {
  using T = typename P::Element;
  static constexpr int kChunk = 16 / sizeof(T);
  static constexpr int kRowChunks = kStep / kChunk;
  static constexpr int kRoundRows = kWarp / kRowChunks;  // rows that the warp copies at once
  static constexpr int kWeightsAt = kWarp * kStep;
  static constexpr int kStageSize = kWeightsAt + kWarpSlots * P::kSlotRows * kStep;

 public:
  // After its last tile, a ring has room for a tile of floats.
  static constexpr int kFloats = P::kStages * kStageSize * sizeof(T) / sizeof(float);
  static_assert(kFloats * sizeof(float) >= kWarp * sizeof(VoteTile));

  __device__ __forceinline__ VoteRing(const Job& job, float* memory, int first_sample,
                                      int first_slot, int end_slot, int64_t first_input, int inputs)
      : job_(job), stages_(reinterpret_cast<T*>(memory)), inputs_left_(inputs) {
    const int row = threadIdx.x % kWarp / kRowChunks, k = threadIdx.x % kRowChunks * kChunk;
    // Row g + 8 m holds sample 4 g + m, so a lane's samples are neighbours.
    const int sample = first_sample + row % 8 * 4 + row / 8, column = first_slot * kStep + row;
    u_ = static_cast<const T*>(job.operands.u) + sample * job.operands.sample_stride +
         first_input * job.depth + k;
    w_ = static_cast<const T*>(job.operands.weight) +
         (first_input * job.columns + column) * job.depth + k;
    u_to_ = row * kStep + k;
    w_to_ = kWeightsAt + (row / kStep * P::kSlotRows + row % kStep) * kStep + k;
#pragma unroll
    for (int round = 0; round < kRowChunks; ++round) {
      has_u_[round] = sample + round * kRoundRows / 8 < job.samples;
      has_w_[round] = column + round * kRoundRows < end_slot * kStep;
    }
#pragma unroll
    for (int stage = 0; stage < P::kStages - 1; ++stage) fill(stage * kStageSize);
  }

  // The next input's votes.
  __device__ __forceinline__ void next(VoteTile& votes) {
    step<false>(votes);
#pragma unroll 1
    for (int k = kStep; k < job_.depth; k += kStep) step<true>(votes);
  }

 private:
  template <bool kAdd>
  __device__ __forceinline__ void step(VoteTile& votes) {
    wait_for_copies<P::kStages - 2>();
    __syncwarp();  // every lane's copies have landed, and the stage before this one has been read
    fill(free_);
    free_ = free_ == (P::kStages - 1) * kStageSize ? 0 : free_ + kStageSize;
    P::template votes<kAdd>(stages_ + free_, stages_ + free_ + kWeightsAt, votes);
  }

  __device__ __forceinline__ void fill(int stage) {
#pragma unroll
    for (int round = 0; round < kRowChunks; ++round) {
      const int rows = round * kRoundRows;
      if (inputs_left_ > 0 && has_u_[round]) {
        copy_async(stages_ + stage + u_to_ + rows * kStep,
                   u_ + rows / 8 * job_.operands.sample_stride);
      }
      if (inputs_left_ > 0 && has_w_[round]) {
        copy_async(stages_ + stage + w_to_ + rows * P::kSlotRows, w_ + int64_t{rows} * job_.depth);
      }
    }
    commit_copies();
    u_ += kStep;
    w_ += kStep;
    k_ += kStep;
    if (k_ == job_.depth) {
      k_ = 0;
      w_ += int64_t{job_.columns - 1} * job_.depth;
      --inputs_left_;
    }
  }

  const Job& job_;
  T* const stages_;
  const T *u_, *w_;
  int u_to_, w_to_;
  bool has_u_[kRowChunks], has_w_[kRowChunks];
  int inputs_left_, k_ = 0;
  int free_ = (P::kStages - 1) * kStageSize;  // the stage that the next step refills
};

}  // namespace fastcaps::cuda

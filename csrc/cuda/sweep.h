// Sweep: a pass over dense weights that forms each vote in registers.
#pragma once

#include "cuda/device.h"
#include "cuda/job.h"
#include "cuda/primitives.h"

namespace fastcaps::cuda {

// A block takes 32 samples, a tile of slots and a range of inputs, which its teams divide.
struct SweepShape {
  int tile_slots;  // whole outputs, where the sweep computes logits
  int team_warps, teams;
  int lanes;        // that share a sample's softmax, with 4 outputs each
  int part_floats;  // of one part of the exchange
  int shared_bytes;
  int tiles, ranges;
  int64_t team_inputs;

  bool fits() const { return teams > 0; }
};

SweepShape plan_sweep(const Device& device, const Job& job, Primitive primitive, Steps steps);

void launch_sweep(const Queue& queue, const Job& job, Primitive primitive, const SweepShape& shape,
                  Steps steps, int pass);

// Writes job.votes, in the shape that was planned for Steps::kSum.
void launch_votes(const Queue& queue, const Job& job, Primitive primitive, const SweepShape& shape);

}  // namespace fastcaps::cuda

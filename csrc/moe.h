// A fused MoE layer: all its experts in one call, for when they are resident and the tokens are
// few.
#pragma once

#include "routing.h"

namespace tightfit {

// The weights of all of a layer's experts, as a list of slices for each expert.
struct ExpertBank {
  std::vector<std::vector<const Slice*>> gate_up, down;
  Gate gate;
  bool interleaved;
};

// The intermediate buffers. Each has tokens * top rows. `gate_up` is as wide as an expert's first
// projections, and `expert_outputs` as its output.
struct MoeBuffers {
  View gate_up, expert_outputs;
  std::span<Byte> scratch;
};

// Runs the chosen experts as one wave, and writes the weighted sum of their outputs to `out`.
void fused_moe(Machine& machine, const ExpertBank& bank, const Routing& routing, View x,
               const MoeBuffers& buffers, View out);

}  // namespace tightfit

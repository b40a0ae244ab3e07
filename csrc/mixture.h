// All of a layer's experts in one call, for when they are in memory and the tokens are few.
#pragma once

#include "routing.h"

namespace tightfit {

// Each expert's slices.
struct Bank {
  std::vector<std::vector<const Slice*>> gate_up, down;
  Gate gate;
  bool interleaved;
};

// `both` is [tokens * top, 2 * width], and `choices` [tokens * top, hidden].
struct MixtureBuffers {
  View both, choices;
  std::span<Byte> scratch;
};

void mixture(Machine& machine, const Bank& bank, const Routing& routing, View x,
             const MixtureBuffers& buffers, View out);

}  // namespace tightfit

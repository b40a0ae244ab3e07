// The CPU's decode graph: the operations of one decode step, captured so that they can be replayed
// for later tokens with no Python between them.
#pragma once

#include <functional>
#include <vector>

#include "kernels.h"

namespace tightfit {

// Each step is told how many positions the tokens have advanced since the capture. Everything that
// a step points to must outlive the graph.
struct DecodeGraph {
  std::vector<std::function<void(Size shift)>> steps;

  void replay(Size shift) const {
    for (const auto& step : steps) step(shift);
  }
};

}  // namespace tightfit

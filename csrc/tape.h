// Operations as they were called, to be run again for later tokens with no Python between them.
#pragma once

#include <functional>
#include <vector>

#include "kernels.h"

namespace tightfit {

// A step is told how many positions the tokens have moved on. All that it points to must live.
struct Tape {
  std::vector<std::function<void(Size shift)>> steps;

  void play(Size shift) const {
    for (const auto& step : steps) step(shift);
  }
};

}  // namespace tightfit

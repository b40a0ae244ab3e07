// The CPU's decode graph: the operations of one decode step, captured so that they can be replayed
// for later tokens with no Python between them.
#pragma once

#include <deque>
#include <functional>
#include <vector>

#include "kernels.h"

namespace tightfit {

// One sequence's block table in one layer, and the position of its token at a shift of 0. A step
// reads them from here, so that the sequence can get another table while the graph lives on.
struct BoundTable {
  const void* pages;
  Size position;
};

// Each step is told how many positions the tokens have advanced since the capture. Everything that
// a step points to must outlive the graph, or be rebound before the next replay.
struct DecodeGraph {
  std::vector<std::function<void(Size shift)>> steps;
  std::deque<BoundTable> tables;  // a deque, because steps point to these

  void replay(Size shift) const {
    for (const auto& step : steps) step(shift);
  }
};

}  // namespace tightfit

// Divides attention's work among threads, along the keys where there are too few blocks of queries.
// The schedule depends on the thread count, but no result depends on the schedule.
#pragma once

#include <functional>

#include "machine.h"

namespace tightfit {

// What the schedule must know of a block of queries.
struct BlockShape {
  Size queries;
  Phase phase;
  Interval loaded, seen;  // see KVHead
  Size split_floats;      // what one query's softmax over one split takes
};

// Some consecutive pages of one block. Unless `softmaxes` has no splits, threads fill it first, and
// then share the block's queries to merge it.
struct BlockPart {
  Size block;
  Interval pages;
  SplitSoftmaxes softmaxes;
};

// Returns the floats of splits' softmaxes that may wait to be merged, for each thread.
constexpr Size waiting_floats(Size max_dim) { return 2 * kQueryBlock * (kCarriedFloats + max_dim); }

// Calls `run_wave` with parts whose softmaxes fit in the machine's shared scratch together, until
// all loaded pages are covered. A block has at most one part in a wave, and its parts come in
// order.
void each_wave(Machine& machine, std::span<const BlockShape> blocks, Size max_dim,
               const std::function<void(std::span<const BlockPart>)>& run_wave);

}  // namespace tightfit

#include "attention_schedule.h"

namespace tightfit {
namespace {

// With this many tasks for each thread, the threads end nearly together.
constexpr Size kTasksPerThread = 4;
// A block that costs less than this is done about as soon as other threads could have joined in.
constexpr Size kLeastSplitCost = 24;

Size cost_of(const BlockShape& block) { return block.queries * block.loaded.size(); }

// Returns the splits of which everything that the block sees is loaded.
Interval whole_splits(const BlockShape& block) {
  const auto [first, end] = block.loaded;
  return {first == block.seen.first ? first / kSplitPages : ceil_div(first, kSplitPages),
          end == block.seen.end ? ceil_div(end, kSplitPages) : end / kSplitPages};
}

}  // namespace

void each_wave(Machine& machine, std::span<const BlockShape> blocks, Size max_dim,
               const std::function<void(std::span<const BlockPart>)>& run_wave) {
  const Size threads = machine.pool.threads(), capacity = threads * waiting_floats(max_dim);
  Size total_cost = 0;
  for (const BlockShape& block : blocks) total_cost += cost_of(block);
  const auto is_worth_splitting = [&](const BlockShape& block) {
    return threads > 1 && block.phase == Phase::decode && whole_splits(block).size() > 1 &&
           cost_of(block) >= kLeastSplitCost &&
           cost_of(block) * kTasksPerThread * threads > total_cost;
  };

  std::vector<BlockPart> wave;
  wave.reserve(blocks.size());
  for (Size index = 0; index < std::ssize(blocks); ++index)
    if (!is_worth_splitting(blocks[index])) wave.push_back({index, blocks[index].loaded, {}});

  Size used = 0;
  for (Size index = 0; index < std::ssize(blocks); ++index) {
    const BlockShape& block = blocks[index];
    if (!is_worth_splitting(block)) continue;
    const Interval splits = whole_splits(block);
    const Size split_stride = block.queries * block.split_floats;
    for (Size first = splits.first; first < splits.end;) {
      if (used + split_stride > capacity) {
        run_wave(wave);
        wave.clear();
        used = 0;
      }
      const Size end = std::min(splits.end, first + (capacity - used) / split_stride);
      // The first and the last part also take the loaded pages of any split that is not whole.
      const Interval pages{first == splits.first ? block.loaded.first : first * kSplitPages,
                           end == splits.end ? block.loaded.end : end * kSplitPages};
      float* data = machine.shared_scratch(capacity) + used;
      wave.push_back({index, pages, {data, {first, end}, split_stride, block.split_floats}});
      used += (end - first) * split_stride;
      first = end;
    }
  }
  run_wave(wave);
}

}  // namespace tightfit

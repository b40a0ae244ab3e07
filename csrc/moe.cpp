#include "moe.h"

#include "rowwise.h"

namespace tightfit {
namespace {

// Returns the slices of some experts. A model has too many for any to be in the cache, so they are
// all fetched at once, and the matmul does not wait for each in turn.
std::vector<std::vector<const Slice*>> slices_of(
    const std::vector<std::vector<const Slice*>>& by_expert, std::span<const Size> experts) {
  for (Size expert : experts) __builtin_prefetch(by_expert.at(expert).data());
  std::vector<std::vector<const Slice*>> found;
  found.reserve(experts.size());
  for (Size expert : experts)
    for (const Slice* slice : found.emplace_back(by_expert[expert]))
      for (std::size_t offset = 0; offset < sizeof(Slice); offset += sizeof(CacheLine))
        __builtin_prefetch(reinterpret_cast<const Byte*>(slice) + offset);
  return found;
}

}  // namespace

void fused_moe(Machine& machine, const ExpertBank& bank, const Routing& routing, View x,
               const MoeBuffers& buffers, View out) {
  const auto loads = routing.loads();
  std::vector<Size> experts(loads.size());
  std::ranges::transform(loads, experts.begin(), &std::pair<Size, Size>::first);
  const auto gate_up = slices_of(bank.gate_up, experts);
  const auto down = slices_of(bank.down, experts);
  const auto [gather, scatter] = routing.wave(experts);
  const auto [hidden, expert_outputs, scratch] = buffers;
  const View inner{hidden.data, hidden.rows, hidden.columns / bank.gate.projections(),
                   hidden.stride};
  Matmul(machine, gather, x, hidden, scratch).run(gate_up);
  gate(machine, bank.gate, bank.interleaved, hidden);
  Matmul(machine, scatter, inner, expert_outputs, scratch).run(down);
  routing.combine(machine, expert_outputs, out);
}

}  // namespace tightfit

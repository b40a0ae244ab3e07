#include "mixture.h"

#include "rowwise.h"

namespace tightfit {

void mixture(Machine& machine, const Bank& bank, const Routing& routing, View x,
             const MixtureBuffers& buffers, View out) {
  std::vector<Size> experts;
  std::vector<std::vector<const Slice*>> gate_up, down;
  for (const auto& [expert, load] : routing.loads()) {
    experts.push_back(expert);
    gate_up.push_back(bank.gate_up.at(expert)), down.push_back(bank.down.at(expert));
  }
  const auto [inward, outward] = routing.wave(experts);
  const auto [both, choices, scratch] = buffers;
  const View inner{both.data, both.rows, both.columns / 2, both.stride};
  Product(machine, inward, x, both, scratch).run(gate_up);
  gate(machine, bank.gate, bank.interleaved, both);
  Product(machine, outward, inner, choices, scratch).run(down);
  routing.combine(machine, choices, out);
}

}  // namespace tightfit

#include "moe.h"

#include "rowwise.h"

namespace tightfit {

void fused_moe(Machine& machine, const ExpertBank& bank, const Routing& routing, View x,
               const MoeBuffers& buffers, View out) {
  std::vector<Size> experts;
  std::vector<std::vector<const Slice*>> gate_up, down;
  for (const auto& [expert, load] : routing.loads()) {
    experts.push_back(expert);
    gate_up.push_back(bank.gate_up.at(expert)), down.push_back(bank.down.at(expert));
  }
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

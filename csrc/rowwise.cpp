#include "rowwise.h"

#include <algorithm>
#include <cmath>
#include <span>

namespace tightfit {

void rms_norm(Machine& machine, View x, View weight, float eps, Size stride, View out) {
  require(weight.rows == 1 && 0 < weight.columns && weight.columns <= stride &&
              x.columns % stride == 0 && out.rows == x.rows && out.columns == x.columns,
          "the norm does not fit");
  each_row(machine, x.rows, x.columns, [&](Size row) {
    for (Size k = 0; k < x.columns; k += stride)
      machine.kernels.rms_norm(x[row] + k, weight.data, eps, weight.columns, out[row] + k);
  });
}

void add(Machine& machine, View y, View x, float scale) {
  require(x.columns == y.columns && x.rows == y.rows, "the terms do not fit");
  each_row(machine, y.rows, y.columns,
           [&](Size row) { machine.kernels.add_scaled(y[row], x[row], scale, y.columns); });
}

// One multiplication rounds alike on every instruction set, so this needs no kernel.
void scale(Machine& machine, View x, float factor) {
  each_row(machine, x.rows, x.columns, [=](Size row) {
    for (float& value : std::span(x[row], x.columns)) value *= factor;
  });
}

void add_gated(Machine& machine, View y, View x, View gate) {
  require(x.columns == y.columns && x.rows == y.rows && gate.rows == y.rows && gate.columns == 1,
          "the terms do not fit");
  each_row(machine, y.rows, y.columns, [&](Size row) {
    machine.kernels.add_scaled(y[row], x[row], 1 / (1 + std::exp(-*gate[row])), y.columns);
  });
}

void gate(Machine& machine, const Gate& how, bool interleaved, View x) {
  const Size width = x.columns / 2;
  each_row(machine, x.rows, x.columns, [&](Size row) {
    float* gate_up = x[row];
    if (!interleaved) return machine.kernels.gate(how, gate_up, gate_up + width, width, gate_up);
    constexpr Size kRun = 256;
    for (Size first = 0; first < width; first += kRun) {
      const Size count = std::min(kRun, width - first);
      float gates[kRun], ups[kRun];
      for (Size i = 0; i < count; ++i)
        gates[i] = gate_up[2 * (first + i)], ups[i] = gate_up[2 * (first + i) + 1];
      machine.kernels.gate(how, gates, ups, count, gate_up + first);
    }
  });
}

}  // namespace tightfit

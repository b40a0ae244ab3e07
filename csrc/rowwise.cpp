#include "rowwise.h"

#include <algorithm>
#include <span>

#include "scalar_math.h"

namespace tightfit {
namespace {

// Returns `x` as a view of `rows` rows, which repeats its row if it has only one.
View broadcast(View x, Size rows) {
  require(x.rows == rows || x.rows == 1, "the rows do not fit");
  return {x.data, rows, x.columns, x.rows == 1 ? 0 : x.stride};
}

}  // namespace

void rms_norm(Machine& machine, View x, std::optional<View> weight, float eps, Size stride,
              View out, Size size) {
  require(0 < size && size <= stride && x.columns % stride == 0 && out.rows == x.rows &&
              out.columns == x.columns &&
              (!weight ||
               (weight->rows == 1 && (weight->columns == size || weight->columns == x.columns))),
          "the norm does not fit");
  each_row(machine, x.rows, x.columns, [&](Size row) {
    for (Size k = 0; k < x.columns; k += stride) {
      const float* own = !weight ? nullptr : weight->data + (weight->columns == size ? 0 : k);
      machine.kernels.rms_norm(x[row] + k, own, eps, size, out[row] + k);
    }
  });
}

void layer_norm(Machine& machine, View x, View weight, std::optional<View> bias, float eps,
                View out) {
  require(weight.rows == 1 && weight.columns == x.columns && out.rows == x.rows &&
              out.columns == x.columns &&
              (!bias || (bias->rows == 1 && bias->columns == x.columns)),
          "the norm does not fit");
  each_row(machine, x.rows, x.columns, [&](Size row) {
    machine.kernels.layer_norm(x[row], weight.data, bias ? bias->data : nullptr, eps, x.columns,
                               out[row]);
  });
}

void copy(Machine& machine, View y, View x) {
  require(x.columns == y.columns, "the columns do not fit");
  x = broadcast(x, y.rows);
  each_row(machine, y.rows, y.columns, [&](Size row) { std::copy_n(x[row], y.columns, y[row]); });
}

void add(Machine& machine, View y, View x, float scale) {
  require(x.columns == y.columns, "the terms do not fit");
  x = broadcast(x, y.rows);
  each_row(machine, y.rows, y.columns,
           [&](Size row) { machine.kernels.add_scaled(y[row], x[row], scale, y.columns); });
}

void multiply(Machine& machine, View y, View x) {
  require(x.columns > 0 && y.columns % x.columns == 0, "the factors do not fit");
  x = broadcast(x, y.rows);
  const Size run = y.columns / x.columns;
  each_row(machine, y.rows, y.columns, [=](Size row) {
    float* values = y[row];
    const float* factors = x[row];
    if (run == 1)
      return void(std::transform(values, values + y.columns, factors, values, std::multiplies()));
    for (Size k = 0; k < x.columns; ++k) {
      const float factor = factors[k];
      for (float& value : std::span(values + k * run, run)) value *= factor;
    }
  });
}

void soft_cap(Machine& machine, View x, float cap) {
  require(cap > 0, "a cap must be positive");
  each_row(machine, x.rows, x.columns,
           [&](Size row) { machine.kernels.soft_cap(x[row], cap, x.columns); });
}

void softmax(Machine& machine, View x) {
  each_row(machine, x.rows, x.columns,
           [&](Size row) { softmax_in_place({x[row], std::size_t(x.columns)}); });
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
    machine.kernels.add_scaled(y[row], x[row], sigmoid(*gate[row]), y.columns);
  });
}

void gate(Machine& machine, const Gate& how, bool interleaved, View x) {
  const Size width = x.columns / 2;
  if (!how.gated || !interleaved) {
    constexpr Size kCost = 6;
    const auto activate = [&](Size row, Size first, Size count) {
      float* gates = x[row] + first;
      machine.kernels.gate(how, gates, how.gated ? gates + width : nullptr, count, gates);
    };
    return each_piece(machine, x.rows, how.gated ? width : x.columns, kCost, activate);
  }
  each_row(machine, x.rows, x.columns, [&](Size row) {
    float* gate_up = x[row];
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

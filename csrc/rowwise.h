// The small operations between matmuls (norms, sums, products and activations), on every row of a
// batch. Where an operand is said to broadcast, it may have one row, which serves all.
#pragma once

#include <optional>

#include "machine.h"

namespace tightfit {

// Norms `size` columns at every `stride`th column. `weight` has `size` columns, or as many as `x`.
void rms_norm(Machine& machine, View x, std::optional<View> weight, float eps, Size stride,
              View out, Size size);

void layer_norm(Machine& machine, View x, View weight, std::optional<View> bias, float eps,
                View out);

// y = x, which broadcasts.
void copy(Machine& machine, View y, View x);

// y += scale * x, which broadcasts.
void add(Machine& machine, View y, View x, float scale);

// y *= x, which broadcasts. Each of its columns serves an equal run of y's.
void multiply(Machine& machine, View y, View x);

// x *= factor
void scale(Machine& machine, View x, float factor);

// x = cap * tanh(x / cap)
void soft_cap(Machine& machine, View x, float cap);

// Applies a softmax to each row, in place. It is meant for a few columns.
void softmax(Machine& machine, View x);

// y += sigmoid(gate) * x, with one gate for each row.
void add_gated(Machine& machine, View y, View x, View gate);

// Overwrites the left half of `x` with f(gate) * up. Gate and up are the two halves of `x` or, if
// `interleaved`, its even and odd columns. With no gate, it overwrites all of `x` with f(x).
void gate(Machine& machine, const Gate& how, bool interleaved, View x);

}  // namespace tightfit

// The small operations between matmuls (RMS norm, residual add, scaling and gated activations), on
// every row of a batch.
#pragma once

#include "machine.h"

namespace tightfit {

// Norms as many columns as `weight` has, at every `stride`th column.
void rms_norm(Machine& machine, View x, View weight, float eps, Size stride, View out);

// y += scale * x
void add(Machine& machine, View y, View x, float scale);

// x *= factor
void scale(Machine& machine, View x, float factor);

// y += sigmoid(gate) * x, with one gate for each row.
void add_gated(Machine& machine, View y, View x, View gate);

// Overwrites the left half of `x` with f(gate) * up. Gate and up are the two halves of `x` or, if
// `interleaved`, its even and odd columns.
void gate(Machine& machine, const Gate& how, bool interleaved, View x);

}  // namespace tightfit

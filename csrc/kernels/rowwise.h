// The kernels for RMS norm, gated activations and scaled addition, each on one row.
#pragma once

#include "../kernels.h"
#include "../simd/simd.h"

namespace tightfit {
namespace {

// Calls body(offset, lanes in use) for each vector of a row.
template <class Body>
TF_INLINE void each_vector(Size size, Body body) {
  Size i = 0;
  for (; i + kLanes <= size; i += kLanes) body(i, kLanes);
  if (i < size) body(i, size - i);
}

void rms_norm(const float* x, const float* weight, float eps, Size size, float* out) {
  F squares{};
  each_vector(size, [&](Size i, Size n) {
    const F v = load_first(x + i, n);
    squares = fma(v, v, squares);
  });
  const float inverse = 1.0f / __builtin_sqrtf(sum_lanes(squares) / size + eps);
  each_vector(size, [&](Size i, Size n) {
    const F normed = load_first(x + i, n) * inverse;
    store_first(out + i, weight ? normed * load_first(weight + i, n) : normed, n);
  });
}

void gate(const Gate& how, const float* gate, const float* up, Size size, float* out) {
  const auto apply = [&](auto function) {
    each_vector(size, [&](Size i, Size n) {
      store_first(out + i, function(load_first(gate + i, n), load_first(up + i, n)), n);
    });
  };
  switch (how.kind) {
    case Gate::silu:
      return apply([](F g, F u) { return times_sigmoid(g, g) * u; });
    case Gate::gelu:  // the tanh form, by (1 + tanh(x)) / 2 = sigmoid(2x)
      return apply([](F g, F u) {
        return times_sigmoid(g, g * fma(g * g, splat(0.0713548163f), splat(1.59576912f))) * u;
      });
    case Gate::sigmoid:
      return apply([](F g, F u) { return times_sigmoid(u, g); });
    case Gate::clamped:
      return apply([&](F g, F u) {
        g = min(splat(how.limit), g);
        return times_sigmoid(g, g * how.sharpness) * (clamp(u, -how.limit, how.limit) + 1.0f);
      });
  }
}

void add_scaled(float* y, const float* x, float scale, Size size) {
  each_vector(size, [&](Size i, Size n) {
    store_first(y + i, fma(load_first(x + i, n), splat(scale), load_first(y + i, n)), n);
  });
}

}  // namespace
}  // namespace tightfit

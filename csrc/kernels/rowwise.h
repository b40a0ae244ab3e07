// The kernels for norms, activations, scaled addition and dot products, each on one row.
#pragma once

#include "../kernels.h"
#include "../simd/functions.h"

namespace tightfit {
namespace {

float dot(const float* a, const float* b, Size size) {
  F sums{};
  each_vector(
      size, [&](Size i, Size n) { sums = fma(load_first(a + i, n), load_first(b + i, n), sums); });
  return sum_lanes(sums);
}

void add_scaled(float* y, const float* x, float scale, Size size) {
  each_vector(size, [&](Size i, Size n) {
    store_first(y + i, fma(load_first(x + i, n), splat(scale), load_first(y + i, n)), n);
  });
}

void rms_norm(const float* x, const float* weight, float eps, Size size, float* out) {
  const float inverse = 1.0f / __builtin_sqrtf(dot(x, x, size) / size + eps);
  each_vector(size, [&](Size i, Size n) {
    const F normed = load_first(x + i, n) * inverse;
    store_first(out + i, weight ? normed * load_first(weight + i, n) : normed, n);
  });
}

void layer_norm(const float* x, const float* weight, const float* bias, float eps, Size size,
                float* out) {
  F sums{};
  each_vector(size, [&](Size i, Size n) { sums += load_first(x + i, n); });
  const float mean = sum_lanes(sums) / size;
  each_vector(size, [&](Size i, Size n) { store_first(out + i, load_first(x + i, n) - mean, n); });
  rms_norm(out, weight, eps, size, out);
  if (bias) add_scaled(out, bias, 1, size);
}

void gate(const Gate& how, const float* gate, const float* up, Size size, float* out) {
  const float limit = how.kind == Gate::situ ? 0 : how.limit;
  const auto apply = [&](auto function) {
    each_vector(size, [&](Size i, Size n) {
      F g = load_first(gate + i, n), u = up ? load_first(up + i, n) : splat(1.0f);
      if (limit) g = min(splat(limit), g);
      if (limit && up) u = clamp(u, -limit, limit);
      store_first(out + i, function(g, u), n);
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
      return apply([&](F g, F u) { return times_sigmoid(g, g * how.sharpness) * (u + 1.0f); });
    case Gate::exact_gelu:
      return apply([](F g, F u) { return g * normal_cdf(g) * u; });
    case Gate::relu:
      return apply([](F g, F u) { return max(F{}, g) * u; });
    case Gate::relu2:
      return apply([](F g, F u) { return max(F{}, g) * g * u; });
    case Gate::signed_sqrt:
      return apply([](F g, F u) { return signed_root(g) * u; });
    case Gate::situ:
      return apply([&](F g, F u) {
        return times_sigmoid(softly_capped(g, how.sharpness), g) *
               (how.limit && up ? softly_capped(u, how.limit) : u);
      });
  }
}

void soft_cap(float* x, float cap, Size size) {
  each_vector(size, [&](Size i, Size n) {
    store_first(x + i, softly_capped(load_first(x + i, n), cap), n);
  });
}

}  // namespace
}  // namespace tightfit

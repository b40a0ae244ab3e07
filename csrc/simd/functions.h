// The functions of a vector that activations and soft-capping need.
#pragma once

#include "simd.h"

namespace tightfit {
namespace {

// Calls body(offset, lanes in use) for each vector of a row.
template <class Body>
TF_INLINE void each_vector(Size size, Body body) {
  Size i = 0;
  for (; i + kLanes <= size; i += kLanes) body(i, kLanes);
  if (i < size) body(i, size - i);
}

// cap * tanh(x / cap). Near 0, where the exponential's form would cancel, it is Taylor's series.
TF_INLINE F softly_capped(F x, float cap) {
  const F y = x * (1 / cap), square = y * y;
  F series = splat(62.0f / 2835);
  constexpr float terms[] = {-17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f};
  TF_UNROLL
  for (float term : terms) series = fma(series, square, splat(term));
  return magnitude(y) < 0.3f ? x * series : (1.0f - 2.0f / (exp(y + y) + 1.0f)) * cap;
}

// The normal distribution's CDF, to 1e-7, by formula 26.2.17 of Abramowitz and Stegun.
TF_INLINE F normal_cdf(F x) {
  const F t = 1.0f / fma(magnitude(x), splat(0.2316419f), splat(1.0f));
  F series = splat(1.330274429f);
  constexpr float terms[] = {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f};
  TF_UNROLL
  for (float term : terms) series = fma(series, t, splat(term));
  const F tail = series * t * exp(x * x * -0.5f) * 0.39894228f;
  return x < 0.0f ? tail : 1.0f - tail;
}

// sign(x) * sqrt(max(|x|, 1e-6))
TF_INLINE F signed_root(F x) {
  const F bounded = max(splat(1e-6f), magnitude(x));
  const F root = vector_of<F>([&](int lane) { return __builtin_sqrtf(bounded[lane]); });
  return x < 0.0f ? -root : x == 0.0f ? F{} : root;
}

}  // namespace
}  // namespace tightfit

// Functions for the few values that are not worth a kernel.
#pragma once

#include <algorithm>
#include <cmath>
#include <span>

namespace tightfit {

inline float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

inline float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

inline void softmax_in_place(std::span<float> values) {
  float peak = -INFINITY, total = 0;
  for (float value : values) peak = std::max(peak, value);
  for (float& value : values) total += value = std::exp(value - peak);
  for (float& value : values) value /= total;
}

}  // namespace tightfit

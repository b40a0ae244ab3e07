// Gated DeltaNet's two scans over time: the causal convolution and the delta rule. Each takes a
// strip of channels through all of a chunk's tokens while its state stays in the first-level cache.
// The sums do not depend on where a chunk begins, so one kernel serves both phases.
#pragma once

#include "../kernels.h"
#include "../simd/simd.h"

namespace tightfit {
namespace {

constexpr int kStripVectors = kStrip / kLanes;

void convolve(float* x, Size tokens, Size stride, Size channels, const float* weights, Size taps,
              float* past) {
  float by_tap[kMaxTaps][kStrip] = {};
  for (Size channel = 0; channel < channels; ++channel)
    for (Size tap = 0; tap < taps; ++tap) by_tap[tap][channel] = weights[channel * taps + tap];
  for (Size t = 0; t < tokens; ++t, x += stride) {
    for (Size c = 0; c < channels; c += kLanes) {
      F newer = load_first(x + c, channels - c), sum = newer * load<F>(by_tap[taps - 1] + c);
      for (Size tap = taps - 2; tap >= 0; --tap) {
        const F older = load<F>(past + tap * kStrip + c);
        store(past + tap * kStrip + c, newer);
        sum = fma(older, load<F>(by_tap[tap] + c), sum), newer = older;
      }
      store_first(x + c, times_sigmoid(sum, sum), channels - c);
    }
  }
}

// For each token: S = decay * S;  S += key (x) rate * (value - S'key);  output = S'query.
// One sweep over S updates it, answers the query, and recalls what it holds for the next key.
void delta_rule(const DeltaStrip& strip) {
  const Size key_dim = strip.key_dim;
  float* state = strip.state;
  F recalled[kStripVectors] = {};
  for (Size d = 0; d < key_dim; ++d) {
    TF_UNROLL
    for (int v = 0; v < kStripVectors; ++v)
      recalled[v] = fma(load<F>(state + d * kStrip + v * kLanes), splat(strip.key[d]), recalled[v]);
  }
  for (Size t = 0; t < strip.tokens; ++t) {
    const Size at = t * strip.stride;
    const float *query = strip.query + at, *key = strip.key + at;
    const float* next_key = t + 1 < strip.tokens ? key + strip.stride : key;
    const F decay = splat(strip.decay[at]);
    F change[kStripVectors], answer[kStripVectors] = {};
    TF_UNROLL
    for (int v = 0; v < kStripVectors; ++v) {
      const Size left = strip.width - v * kLanes;
      const F value = left > 0 ? load_first(strip.value + at + v * kLanes, left) : F{};
      change[v] = fma(-decay, recalled[v], value) * strip.rate[at];
      recalled[v] = F{};
    }
    for (Size d = 0; d < key_dim; ++d) {
      const F written = splat(key[d]), asked = splat(query[d]), next = splat(next_key[d]);
      TF_UNROLL
      for (int v = 0; v < kStripVectors; ++v) {
        float* cell = state + d * kStrip + v * kLanes;
        const F updated = fma(written, change[v], load<F>(cell) * decay);
        store(cell, updated);
        answer[v] = fma(updated, asked, answer[v]);
        recalled[v] = fma(updated, next, recalled[v]);
      }
    }
    TF_UNROLL
    for (int v = 0; v < kStripVectors; ++v) {
      const Size left = strip.width - v * kLanes;
      if (left > 0)
        store_first(strip.output + t * strip.output_stride + v * kLanes, answer[v], left);
    }
  }
}

}  // namespace
}  // namespace tightfit

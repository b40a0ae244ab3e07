// The kernels of recurrent layers. The convolution and the scan take a strip of channels through
// all of a chunk's tokens while its state stays in the first-level cache. The sums do not depend on
// where a chunk begins, so one kernel serves both phases.
#pragma once

#include "../kernels.h"
#include "../simd/functions.h"

namespace tightfit {
namespace {

constexpr int kStripVectors = kStrip / kLanes;

void convolve(const ConvolutionStrip& strip) {
  const Size channels = strip.channels, taps = strip.taps, dilation = strip.dilation;
  float by_tap[kMaxTaps][kStrip] = {};
  for (Size channel = 0; channel < channels; ++channel)
    for (Size tap = 0; tap < taps; ++tap)
      by_tap[tap][channel] = strip.weights[channel * taps + tap];
  float* x = strip.x;
  for (Size t = 0; t < strip.tokens; ++t, x += strip.stride) {
    for (Size c = 0; c < channels; c += kLanes) {
      F moving = load_first(x + c, channels - c), sum = moving * load<F>(by_tap[taps - 1] + c);
      // Every past input moves one line back, and each `dilation`th meets a tap.
      for (Size tap = taps - 2; tap >= 0; --tap) {
        for (Size line = (tap + 1) * dilation - 1; line >= tap * dilation; --line) {
          const F older = load<F>(strip.past + line * kStrip + c);
          store(strip.past + line * kStrip + c, moving);
          moving = older;
        }
        sum = fma(moving, load<F>(by_tap[tap] + c), sum);
      }
      if (strip.bias) sum += load_first(strip.bias + c, channels - c);
      store_first(x + c, times_sigmoid(sum, sum), channels - c);
    }
  }
}

// For each token, one sweep over S updates it, answers the query and, for the delta rules, recalls
// what it holds for the next key.
template <ScanRule Rule>
void scan_with(const ScanStrip& strip) {
  constexpr bool kRecalls = Rule != ScanRule::mamba,
                 kByChannel = Rule == ScanRule::delta_by_channel;
  const Size key_dim = strip.key_dim;
  float* state = strip.state;
  // Row d's factor in the recall of the token at `at`. A decay for the whole head is applied later.
  const auto recall_factor = [&](Size at, Size d) TF_INLINE_LAMBDA {
    return splat(kByChannel ? strip.key[at + d] * strip.decay[at + d] : strip.key[at + d]);
  };
  F recalled[kStripVectors] = {};
  for (Size d = 0; kRecalls && d < key_dim; ++d) {
    TF_UNROLL
    for (int v = 0; v < kStripVectors; ++v)
      recalled[v] = fma(load<F>(state + d * kStrip + v * kLanes), recall_factor(0, d), recalled[v]);
  }
  for (Size t = 0; t < strip.tokens; ++t) {
    const Size at = t * strip.stride, next_at = t + 1 < strip.tokens ? at + strip.stride : at;
    const float *query = strip.query + at, *key = strip.key + at;
    const F head_decay = Rule == ScanRule::mamba ? exp(splat(strip.rate[at] * *strip.decay))
                         : kByChannel            ? splat(1.0f)
                                                 : splat(strip.decay[at]);
    F change[kStripVectors], answer[kStripVectors] = {};
    TF_UNROLL
    for (int v = 0; v < kStripVectors; ++v) {
      const Size left = strip.width - v * kLanes;
      const F value = left > 0 ? load_first(strip.value + at + v * kLanes, left) : F{};
      change[v] = fma(-head_decay, recalled[v], value) * strip.rate[at];
      recalled[v] = F{};
    }
    for (Size d = 0; d < key_dim; ++d) {
      const F written = splat(key[d]), asked = splat(query[d]), next = recall_factor(next_at, d);
      const F decay = kByChannel ? splat(strip.decay[at + d]) : head_decay;
      TF_UNROLL
      for (int v = 0; v < kStripVectors; ++v) {
        float* cell = state + d * kStrip + v * kLanes;
        const F updated = fma(written, change[v], load<F>(cell) * decay);
        store(cell, updated);
        answer[v] = fma(updated, asked, answer[v]);
        if constexpr (kRecalls) recalled[v] = fma(updated, next, recalled[v]);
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

void scan(const ScanStrip& strip) {
  switch (strip.rule) {
    case ScanRule::delta:
      return scan_with<ScanRule::delta>(strip);
    case ScanRule::delta_by_channel:
      return scan_with<ScanRule::delta_by_channel>(strip);
    case ScanRule::mamba:
      return scan_with<ScanRule::mamba>(strip);
  }
}

void pool(RunningMeans& means, const float* values, const float* gates, const float* bias,
          Size channels, float* out) {
  each_vector(channels, [&](Size c, Size lanes) {
    F logit = gates ? load_first(gates + c, lanes) : F{};
    if (bias) logit += load_first(bias + c, lanes);
    const F old_peak = load<F>(means.peak + c), old_total = load<F>(means.total + c);
    const F peak = old_total == 0.0f ? logit : max(old_peak, logit);
    const F decay = exp(old_peak - peak), weight = exp(logit - peak);
    const F total = fma(old_total, decay, weight);
    const F sum = fma(load_first(values + c, lanes), weight, load<F>(means.sum + c) * decay);
    store(means.peak + c, peak);
    store(means.total + c, total);
    store(means.sum + c, sum);
    if (out) store_first(out + c, sum / total, lanes);
  });
}

}  // namespace
}  // namespace tightfit

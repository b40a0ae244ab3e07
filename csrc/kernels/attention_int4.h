// Decode attention on evenly spaced 4-bit KV codes, in integers: 64 codes to an instruction, where
// floats take 16. The query and the softmax weights keep 14 bits, as two digits of one byte each.
#pragma once

#include "kv_pages.h"

namespace tightfit {
namespace {

// Numbers as (128 * high + low) * unit.
template <int Count>
struct Digits {
  Byte high[Count], low[Count];
  float unit, sum;

  TF_INLINE void set(const F (&numbers)[Count / kLanes], F sums) {
    constexpr float kLargest = 127 * 128;
    F peaks{};
    for (const F& each : numbers) peaks = max(peaks, magnitude(each));
    const float peak = max_lanes(peaks), inverse = peak > 1e-30f ? kLargest / peak : 0;
    for (int v = 0; v < Count / kLanes; ++v) {
      const I whole = nearest(numbers[v] * inverse), upper = (whole + 64) >> 7;
      store_i8(high + v * kLanes, upper), store_i8(low + v * kLanes, whole - upper * 128);
    }
    unit = peak * (1 / kLargest), sum = sum_lanes(sums);
  }

  // For each lane, the sum of 32 of the numbers times its codes, in units.
  TF_INLINE I dot(int first, const Byte* words, Size stride, Size ahead) const {
    I upper = open_nibbles(I{}), lower = open_nibbles(I{});
    TF_UNROLL
    for (int i = first; i < first + 32; i += 8, words += stride) {
      __builtin_prefetch(words + ahead, 0, 2);
      const U word = load<U>(words);
      TF_UNROLL
      for (int half = 0; half < 8; half += 4) {
        const I codes = (I)(word >> half & 0x0f0f0f0f);
        upper = dot_nibbles(upper, codes, splat(load<std::int32_t>(high + i + half)));
        lower = dot_nibbles(lower, codes, splat(load<std::int32_t>(low + i + half)));
      }
    }
    return close_nibbles(upper, I{}) * 128 + close_nibbles(lower, I{});
  }
};

constexpr float kNibbleStep = -15.0f / 255;

bool is_uniform_int4(const Coding& c) {
  return c.bits == 4 && c.scales >= 0 && !c.levels && !c.basis;
}

void query_digits(const float* query, Size width, Digits<32>* digits) {
  for (Size d = 0; d < width; d += 32) {
    F numbers[32 / kLanes], sums{};
    for (int v = 0; v < 32 / kLanes; ++v) sums += numbers[v] = load<F>(query + d + v * kLanes);
    digits[d / 32].set(numbers, sums * kNibbleStep);
  }
}

void score_int4_keys(const PageMatrix& keys, const Digits<32>* query, float* scores) {
  const Coding& c = keys.coding;
  keys.prefetch_tables();
  std::memset(scores, 0, kPageTokens * sizeof(float));
  for (Size d = 0, table = 0; d < c.width; table += kPageTokens) {
    for (const Size end = d + c.group; d < end; d += 32, ++query) {
      for (Size slot = 0; slot < kPageTokens; slot += kLanes) {
        const I dot =
            query->dot(0, keys.at(c.codes + 32 * d + 4 * slot), 4 * kPageTokens, keys.ahead);
        const F steps =
            fma(to_float(dot), splat(query->unit), keys.zeros(table + slot) * query->sum);
        store(scores + slot, fma(steps, keys.scales(table + slot), load<F>(scores + slot)));
      }
    }
  }
}

// Sums a page's values by their softmax weights, and calls out.finish(dimension, sums).
template <class Out>
void accumulate_int4_values(const PageMatrix& values, const float* weights, const Out& out) {
  const Coding& c = values.coding;
  values.prefetch_tables();
  for (Size d = 0, table = 0; d < c.width; table += kPageTokens) {
    F scaled[kPageTokens / kLanes], sums{};
    for (int v = 0; v < kPageTokens / kLanes; ++v) {
      scaled[v] = load<F>(weights + v * kLanes) * values.scales(table + v * kLanes);
      sums = fma(scaled[v], values.zeros(table + v * kLanes), sums);
    }
    Digits<kPageTokens> digits;
    digits.set(scaled, sums * kNibbleStep);
    for (const Size end = d + c.group, stride = 4 * c.width; d < end; d += kLanes) {
      const Byte* words = values.at(c.codes + 4 * d);
      const I dot = digits.dot(0, words, stride, values.ahead) +
                    digits.dot(32, words + 4 * stride, stride, values.ahead);
      out.finish(d, fma(to_float(dot), splat(digits.unit), splat(digits.sum)));
    }
  }
}

}  // namespace
}  // namespace tightfit

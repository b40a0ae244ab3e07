// The vector layer that the build chose, and the helpers that are written once on top of any layer.
#pragma once

#include <type_traits>

#include TF_LAYER

namespace tightfit {
namespace {

TF_INLINE Size lesser(Size a, Size b) { return a < b ? a : b; }
TF_INLINE Size greater(Size a, Size b) { return a > b ? a : b; }
TF_INLINE F magnitude(F v) { return (F)((I)v & 0x7fffffff); }
TF_INLINE F clamp(F v, float low, float high) { return min(splat(high), max(splat(low), v)); }

TF_INLINE F from_f16(Halves halves) { return load_f16(reinterpret_cast<const Byte*>(&halves)); }

// Transposes the 4 x 4 words that each 16 bytes of the four vectors make.
TF_INLINE void transpose_quads(I (&m)[4]) {
  const I a = zip_low(m[0], m[2]), b = zip_high(m[0], m[2]);
  const I c = zip_low(m[1], m[3]), d = zip_high(m[1], m[3]);
  m[0] = zip_low(a, c), m[1] = zip_high(a, c), m[2] = zip_low(b, d), m[3] = zip_high(b, d);
}

// Transposes one vector from each of rows [first, first + kLanes). Rows past `end` repeat the last.
template <class Load>
TF_INLINE void load_transposed(I (&m)[kLanes], Size first, Size end, Load load_row) {
  TF_UNROLL
  for (int i = 0; i < kLanes; ++i) m[i] = (I)load_row(lesser(first + i, end - 1));
  transpose(m);
}

// Returns `sum_lanes` of each of kLanes vectors, with the same bits, in far fewer instructions.
TF_INLINE F sum_each(const F* vectors) {
  I m[kLanes];
  TF_UNROLL
  for (int i = 0; i < kLanes; ++i) m[i] = (I)vectors[i];
  transpose(m);
  TF_UNROLL
  for (int half = kLanes / 2; half > 0; half /= 2) {
    TF_UNROLL
    for (int i = 0; i < half; ++i) m[i] = (I)((F)m[i] + (F)m[i + half]);
  }
  return (F)m[0];
}

// Zeroes the lanes from `count` on.
TF_INLINE F keep_first(F v, Size count) {
  return lane_numbers() < std::int32_t(lesser(count, kLanes)) ? v : F{};
}

TF_INLINE F load_first(const float* from, Size count) {
  if (count >= kLanes) return load<F>(from);
  F v{};
  std::memcpy(&v, from, count * sizeof(float));
  return v;
}

TF_INLINE void store_first(float* to, F v, Size count) {
  if (count >= kLanes) return store(to, v);
  const F copy = v;  // taking the address of `v` itself would keep it out of a register
  std::memcpy(to, &copy, count * sizeof(float));
}

// e^x = 2^n * e^r with |r| <= ln(2) / 2, by Taylor's series. Exactly 0 below -87, and 1 at 0.
TF_INLINE F exp(F x) {
  const F bounded = clamp(x, -87.0f, 88.0f);
  const I n = nearest(bounded * 1.44269504f);
  // ln(2) in two parts; the first is short, so that its product with n is exact.
  const F r =
      fma(to_float(n), splat(-1.42860682e-6f), fma(to_float(n), splat(-0x1.62e4p-1f), bounded));
  F series = splat(1.0f / 720);
  constexpr float terms[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  TF_UNROLL
  for (float term : terms) series = fma(series, r, splat(term));
  return x < -87.0f ? F{} : series * (F)((n + 127) << 23);
}

// value * sigmoid(x)
TF_INLINE F times_sigmoid(F value, F x) { return value / (1.0f + exp(-x)); }

// Calls `body` with `count`, which is from 1 to Most, as a compile-time constant.
template <int Most, class Body>
TF_INLINE void with_constant(Size count, Body body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_constant<Most - 1>(count, body);
  }
  body(std::integral_constant<int, Most>{});
}

// Covers [0, count) with calls of body(first, size), each size a constant of at most Most.
template <int Most, class Body>
TF_INLINE void in_tiles(Size count, Body body) {
  for (Size first = 0; first < count; first += Most)
    with_constant<Most>(count - first, [&](auto size) { body(first, size); });
}

}  // namespace
}  // namespace tightfit

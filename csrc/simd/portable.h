// The vector layer in portable C++. It defines what every other instruction set's layer must do.
#pragma once

#include <cmath>

constexpr int kLanes = 4;

#include "vectors.h"

namespace tightfit {
namespace {

// Register tiles, as vectors of outputs by tokens.
constexpr int kFloatTileVectors = 2, kFloatTileTokens = 4;
constexpr int kIntegerTileVectors = 2, kIntegerTileTokens = 2;
// The tile of 4-bit weights in decode, where a vector is columns of one row.
constexpr int kNibbleTileRows = 1, kNibbleTileTokens = 6;

// What `dot_bytes` wants added to a signed weight.
constexpr int kByteZero = 0;
// Whether `dot_nibbles` reads weights as unsigned bytes.
constexpr bool kUnsignedWeights = false;
// Whether `dot_nibbles` sums in 16 bits.
constexpr bool kNarrowSums = false;

TF_INLINE F fma(F a, F b, F c) { return a * b + c; }
TF_INLINE F max(F a, F b) { return a > b ? a : b; }
TF_INLINE F min(F a, F b) { return a < b ? a : b; }
// Adds the upper half of the lanes to the lower, until one is left.
TF_INLINE float sum_lanes(F v) { return (v[0] + v[2]) + (v[1] + v[3]); }
TF_INLINE float max_lanes(F v) { return std::fmax(std::fmax(v[0], v[1]), std::fmax(v[2], v[3])); }

// To the nearest integer, ties to even, for magnitudes under 2^22.
TF_INLINE I nearest(F v) { return (I)(v + 0x1.8p23f) - (I)splat(0x1.8p23f); }

TF_INLINE F permute(F v, I index) {
  return vector_of<F>([&](int lane) { return v[index[lane] & 3]; });
}

// The first two, or the last two, of every four lanes of `a` and `b`, interleaved.
TF_INLINE I zip_low(I a, I b) { return I{a[0], b[0], a[1], b[1]}; }
TF_INLINE I zip_high(I a, I b) { return I{a[2], b[2], a[3], b[3]}; }

TF_INLINE void transpose(I (&m)[kLanes]) {
  const I old[kLanes] = {m[0], m[1], m[2], m[3]};
  for (int i = 0; i < kLanes; ++i) m[i] = vector_of<I>([&](int lane) { return old[lane][i]; });
}

// Loads 16 bytes at `offset` from every fourth of the pointers, to fill a vector.
TF_INLINE I load_quads(const Byte* const* from, Size offset) { return load<I>(from[0] + offset); }

// Loads each lane's entry from a table of words.
TF_INLINE U gather_words(const Byte* table, const std::uint32_t* index) {
  return vector_of<U>([&](int lane) { return load<std::uint32_t>(table + 4 * Size(index[lane])); });
}

// The same for a table of pairs of words. Returns the first of each pair, and the second.
TF_INLINE TwoVectors gather_pairs(const Byte* table, const std::uint32_t* index) {
  const auto words = [&](const Byte* from) {
    return (F)vector_of<U>(
        [&](int lane) { return load<std::uint32_t>(from + 8 * Size(index[lane])); });
  };
  return {words(table), words(table + 4)};
}

// Negates each byte whose byte of `signs` is negative. None of those may be 0.
TF_INLINE U with_signs(U bytes, U signs) {
  return (U)((Bytes)signs > 127 ? -(Bytes)bytes : (Bytes)bytes);
}

// Returns `v`. Layers keep the compiler from loading it again for each use.
template <class Vector>
TF_INLINE Vector in_register(Vector v) {
  return v;
}

// A product with a constant. Layers keep the compiler from turning it into many shifts.
TF_INLINE U times(U words, std::uint32_t factor) { return words * factor; }

TF_INLINE U load_halves(const Byte* from) {
  return vector_of<U>([&](int lane) -> unsigned { return load<std::uint16_t>(from + 2 * lane); });
}

TF_INLINE F load_bf16(const Byte* from) { return (F)(load_halves(from) << 16); }

TF_INLINE F widen_f16(U half) {
  const U rest = (half & 0x7fff) << 13;
  // The product moves the exponent's bias from 15 to 127, subnormals included.
  const U magnitude = rest >= 0x0f800000 ? rest | 0x7f800000 : (U)((F)rest * 0x1p112f);
  return (F)(magnitude | (half & 0x8000) << 16);
}

TF_INLINE F load_f16(const Byte* from) { return widen_f16(load_halves(from)); }

TF_INLINE I load_u8(const Byte* from) {
  return vector_of<I>([&](int lane) -> int { return from[lane]; });
}

// FP8 values over 256, which is what their bits say when moved into a float16. The NaN code, which
// no weight holds, comes out as 480.
TF_INLINE TwoVectors load_e4m3(const Byte* from) {
  const auto widen = [](U code) { return widen_f16((code & 0x80) << 8 | (code & 0x7f) << 7); };
  return {widen((U)load_u8(from)), widen((U)load_u8(from + kLanes))};
}

// Replaces each byte, which is from 0 to 15, by that entry of the table.
TF_INLINE I look_up(const Byte (&table)[16], I bytes) {
  Byte found[kVectorBytes];
  store(found, bytes);
  for (Byte& byte : found) byte = table[byte];
  return load<I>(found);
}

// For values that float16 can hold.
TF_INLINE void store_f16(void* to, F v) {
  const U magnitude = (U)v & 0x7fffffff;
  const U normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const U subnormal = (U)nearest((F)magnitude * 0x1p24f);
  const U half = ((F)magnitude < 0x1p-14f ? subnormal : normal) | ((U)v >> 16 & 0x8000);
  for (int lane = 0; lane < kLanes; ++lane)
    store(static_cast<Byte*>(to) + 2 * lane, std::uint16_t(half[lane]));
}

// For values that int8 can hold.
TF_INLINE void store_i8(Byte* to, I v) {
  for (int lane = 0; lane < kLanes; ++lane) to[lane] = Byte(v[lane]);
}

// Adds to each lane the dot product of its four bytes of weights and four signed bytes of x.
TF_INLINE I dot_bytes(I sums, I w, I x) {
  using Pairs = std::int16_t __attribute__((vector_size(kVectorBytes)));
  using Unsigned = std::uint16_t __attribute__((vector_size(kVectorBytes)));
  const auto even = [](I v) { return (Pairs)((Unsigned)v << 8) >> 8; };
  const I pairs = (I)(even(w) * even(x) + ((Pairs)w >> 8) * ((Pairs)x >> 8));
  return sums + (pairs >> 16) + ((I)((U)pairs << 16) >> 16);
}

// The same for weights from 0 to 15. Up to eight calls stand between `open` and `close`, which
// together add `offset`; in between, the sums may be held in any form. Weights may be twice as
// large if there are half as many calls, or without kNarrowSums.
TF_INLINE I open_nibbles(I offset) { return offset; }
TF_INLINE I dot_nibbles(I sums, I w, I x) { return dot_bytes(sums, w, x); }
TF_INLINE I close_nibbles(I sums, I) { return sums; }

}  // namespace
}  // namespace tightfit

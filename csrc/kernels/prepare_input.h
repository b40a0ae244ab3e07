// Preparation of a matmul's input: quantizes and reorders a row of activations to suit the stored
// weights, which are never rewritten whole.
#pragma once

#include "load_weights.h"

namespace tightfit {
namespace {

// A block is the columns whose scales fill one vector. Prepared rows are zero up to a whole block.
constexpr Size kBlock = kGroup * kLanes;

// Where the parts of an int8 row are: codes; then for each group a float scale; an int32 offset,
// which is what the weights' zero point adds to the group's dot product, negated; and a float sum.
//
// For 4-bit weights each 2 * kVectorBytes codes are stored as the even columns, then the odd ones,
// to meet the low and the high nibbles of one vector of weights. For decode, a block's codes are
// then passed through `transpose_quads`, and its numbers put in the order of `group_of_lane`.
struct Int8RowLayout {
  Size scales, offsets, sums;

  explicit Int8RowLayout(Size columns)
      : scales(round_up(columns, kBlock)),
        offsets(scales + scales / kGroup * 4),
        sums(offsets + scales / kGroup * 4) {}
};

// A group of 4-bit codes is four words. `transpose_quads` moves each group of a block into one lane
// of four vectors, so that its dot product is summed there, and is scaled once. This returns which.
TF_INLINE I group_of_lane() { return (lane_numbers() & 3) * (kLanes / 4) + (lane_numbers() >> 2); }

// Quantizes columns [first, first + kBlock) of a row, whose values are at `x`, to int8.
void quantize_block(const Matrix& w, Phase phase, const float* x, Size first, Byte* out) {
  const Size groups = lesser(kBlock, w.columns - first) / kGroup;
  constexpr int kVectors = kGroup / kLanes;
  // Reducing kLanes vectors by a transpose is far cheaper than one at a time.
  I peaks[kLanes] = {}, totals[kLanes] = {};
  for (Size g = 0; g < groups; ++g)
    for (int v = 0; v < kVectors; ++v)
      peaks[g] = (I)max((F)peaks[g], magnitude(load<F>(x + g * kGroup + v * kLanes)));
  transpose(peaks);
  F peak{};
  for (I lane : peaks) peak = max(peak, (F)lane);
  const F inverse = peak > 1e-30f ? 127.0f / peak : F{};

  alignas(64) Byte in_order[kBlock] = {};
  for (Size g = 0; g < groups; ++g) {
    for (int v = 0; v < kVectors; ++v) {
      const Size k = g * kGroup + v * kLanes;
      const I rounded = nearest(load<F>(x + k) * inverse[g]);
      store_i8(in_order + k, rounded);
      totals[g] = (I)((U)totals[g] + (U)rounded);
    }
  }
  transpose(totals);
  U total{};
  for (I lane : totals) total += (U)lane;
  const Int8RowLayout at(w.columns);
  const unsigned zero = w.type == Type::u4 ? 8 : w.type == Type::e2m1 ? kE2m1Zero : kByteZero;
  const F scale = peak / 127.0f;
  const bool grouped = bits_of(w.type) == 4 && phase == Phase::decode;
  const I order = grouped ? group_of_lane() : lane_numbers();
  store(out + at.scales + first / kGroup * 4, permute(scale, order));
  store(out + at.offsets + first / kGroup * 4, permute((F)(-total * zero), order));
  store(out + at.sums + first / kGroup * 4, permute(to_float((I)total) * scale, order));

  if (bits_of(w.type) == 8) return void(std::memcpy(out + first, in_order, kBlock));
  for (int odd = 0; odd < 2; ++odd) {
    I words[4];
    Byte* codes = reinterpret_cast<Byte*>(words);
    for (Size i = 0; i < kBlock / 2; ++i) codes[i] = in_order[2 * i + odd];
    if (grouped) transpose_quads(words);
    for (int v = 0; v < 4; ++v) store(out + first + (2 * v + odd) * kVectorBytes, words[v]);
  }
}

void prepare_integers(const Matrix& w, Phase phase, const float* x, Byte* out) {
  const Size columns = w.columns;
  for (Size first = 0; first < columns; first += kBlock) {
    float ordered[kBlock];
    for (Size k = first; w.order && k < lesser(first + kBlock, columns); ++k)
      ordered[k - first] = x[w.order[k]];
    quantize_block(w, phase, w.order ? ordered : x + first, first, out);
  }
}

void prepare_floats(const Matrix& w, Phase phase, const float* x, Byte* out) {
  const Size columns = w.columns;
  const bool splits = phase == Phase::decode && w.type == Type::bf16;  // see `load_half_step`
  for (Size k = 0; k < columns; k += kFloatStepColumns) {
    const Size left = columns - k;
    const F low = load_first(x + k, left);
    const F high = left > kLanes ? load_first(x + k + kLanes, left - kLanes) : F{};
    const auto every_other = [&](int first) {
      const I index = 2 * lane_numbers() + first;
      return index < kLanes ? permute(low, index) : permute(high, index - kLanes);
    };
    store(out + 4 * k, splits ? every_other(0) : low);
    store(out + 4 * (k + kLanes), splits ? every_other(1) : high);
  }
}

}  // namespace
}  // namespace tightfit

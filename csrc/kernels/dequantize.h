// Dequantization of a row to float32, for floats and for codes of 4 or 8 bits with a table of
// scales.
#pragma once

#include "load_weights.h"

namespace tightfit {
namespace {

// Reads kGroup codes from column `k` on, and subtracts the code for 0.
TF_INLINE void centred_codes(Type type, const Byte* row, Size k, std::int8_t (&codes)[kGroup]) {
  if (bits_of(type) == 8) {
    for (int i = 0; i < kGroup; ++i) codes[i] = std::int8_t(row[k + i] - zero_of(type));
    return;
  }
  for (int i = 0; i < kGroup / 2; ++i)
    codes[2 * i] = row[k / 2 + i] & 15, codes[2 * i + 1] = row[k / 2 + i] >> 4;
  if (type == Type::u4)
    for (std::int8_t& code : codes) code -= zero_of(Type::u4);
  else
    for (std::int8_t& code : codes) code = kE2m1[code] - kE2m1Zero;
}

template <Type T>
void dequantize_floats(const Matrix& w, Size row, float* out) {
  constexpr bool kScaled = T == Type::e4m3;
  const StoredRows stored(w);
  const Size group = kScaled ? w.group : w.columns;
  for (Size first = 0; first < w.columns; first += group) {
    const Size stop = lesser(first + group, w.columns);
    float scale = 1;
    if constexpr (kScaled)
      scale = load_number(w.scale_type, w.scales + w.line_of(row) * w.line_bytes(), first / group);
    for (Size k = first; k < stop; k += kLanes) {
      const F values = load_floats<T>(stored.row(row) + k * bits_of(T) / 8, stored.end);
      store_first(out + k, kScaled ? values * kE4m3Factor * scale : values, stop - k);
    }
  }
}

void dequantize_integers(const Matrix& w, Size row, float* out) {
  const Byte* from = StoredRows(w).row(row);
  const Size line = w.line_of(row) * w.line_bytes();
  const float unit = w.type == Type::e2m1 ? 0.5f : 1;  // kE2m1 counts in halves
  for (Size k = 0, group = 0; k < w.columns; ++group) {
    const Size stop = lesser(k + w.group, w.columns);
    const float scale = load_number(w.scale_type, w.scales + line, group) * unit;
    const float offset = w.offsets ? load_number(w.scale_type, w.offsets + line, group) : 0;
    const bool biased = w.offset == Offset::bias;
    const float steps = biased ? zero_of(w.type) : offset, bias = biased ? offset : 0;
    for (; k < stop; k += kGroup) {
      std::int8_t codes[kGroup];
      float values[kGroup];
      centred_codes(w.type, from, k, codes);
      for (int i = 0; i < kGroup; ++i) values[i] = (codes[i] + steps) * scale + bias;
      if (!w.order) std::memcpy(out + k, values, sizeof values);
      for (int i = 0; w.order && i < kGroup; ++i) out[w.order[k + i]] = values[i];
    }
  }
}

}  // namespace
}  // namespace tightfit

// Dequantization of weight rows to float32: for embeddings, and for the transposed matmul, which
// sums across the stored rows.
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

void dequantize_row(const Matrix& w, Size row, float* out) {
  const StoredRows stored(w);
  const Byte* from = stored.row(row);
  if (is_float(w.type)) {
    return with_float_type(w.type, [&](auto type) {
      for (Size k = 0; k < w.columns; k += kLanes) {
        const F values = load_floats<type()>(from + k * bits_of(type) / 8, stored.end);
        store_first(out + k, values, w.columns - k);
      }
    });
  }
  const Size line = w.line_of(row) * w.line_bytes();
  for (Size k = 0, group = 0; k < w.columns; ++group) {
    const Size stop = lesser(k + w.group, w.columns);
    const float scale = load_number(w.scale_type, w.scales + line, group);
    for (; w.type == Type::e4m3 && k < stop; k += kLanes) {
      const F codes = load_floats<Type::e4m3>(from + k, stored.end) * kE4m3Factor;
      store_first(out + k, codes * scale, stop - k);
    }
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

// Each output is summed in the order of the weight's rows, whatever the tile.
void matmul_transposed(const Matrix& w, const Row* rows, Size count) {
  constexpr Size kDepth = 16;
  constexpr int kVectors = kFloatTileVectors;
  alignas(64) float panel[kDepth][kMaxHeadDim + 16] = {};
  for (Size first = 0; first < w.rows; first += kDepth) {
    const Size depth = lesser(kDepth, w.rows - first);
    for (Size n = 0; n < depth; ++n) dequantize_row(w, first + n, panel[n]);
    in_tiles<4>(count, [&](Size token, auto tokens) {
      constexpr int Tokens = decltype(tokens)::value;
      const Row* tile = rows + token;
      for (Size k = 0; k < w.columns; k += kVectors * kLanes) {
        const auto left = [&](int v) { return w.columns - k - v * kLanes; };
        F sums[Tokens][kVectors] = {};
        TF_UNROLL
        for (int t = 0; t < Tokens; ++t) {
          TF_UNROLL
          for (int v = 0; v < kVectors; ++v)
            if (first && left(v) > 0)
              sums[t][v] = load_first(tile[t].output + k + v * kLanes, left(v));
        }
        for (Size n = 0; n < depth; ++n) {
          TF_UNROLL
          for (int t = 0; t < Tokens; ++t) {
            const F x = splat(load<float>(tile[t].input + 4 * (first + n)));
            TF_UNROLL
            for (int v = 0; v < kVectors; ++v)
              sums[t][v] = fma(x, load<F>(&panel[n][k + v * kLanes]), sums[t][v]);
          }
        }
        TF_UNROLL
        for (int t = 0; t < Tokens; ++t) {
          TF_UNROLL
          for (int v = 0; v < kVectors; ++v)
            if (left(v) > 0) store_first(tile[t].output + k + v * kLanes, sums[t][v], left(v));
        }
      }
    });
  }
}

}  // namespace
}  // namespace tightfit

// The transposed matmul, which sums across the stored rows. It dequantizes a few at a time.
#pragma once

#include "weight_kernels.h"

namespace tightfit {
namespace {

// Each output is summed in the order of the weight's rows, whatever the tile.
void matmul_transposed(const Matrix& w, const Row* rows, Size count) {
  constexpr Size kDepth = 16;
  constexpr int kVectors = kFloatTileVectors;
  alignas(64) float panel[kDepth][kMaxTransposedColumns + 16] = {};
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

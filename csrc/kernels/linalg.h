// The float32 matmul kernel, from which Hessians, their factors and GPTQ's error feedback are
// computed.
#pragma once

#include "../simd/simd.h"

namespace tightfit {
namespace {

constexpr Size kTileWidth = kFloatTileVectors * kLanes;
static_assert(kRowPanel % kTileWidth == 0);

// c [Rows, width] += a [Rows, depth] b [depth, kTileWidth]. The sums go on from what is in `c`, one
// term at a time, so they do not depend on how the depth is divided among calls.
template <int Rows>
[[gnu::noinline]] void accumulate_tile(float* c, Size stride, Size width, Strided a, const float* b,
                                       Size depth) {
  F sums[Rows][kFloatTileVectors];
  TF_UNROLL
  for (int m = 0; m < Rows; ++m) {
    TF_UNROLL
    for (int v = 0; v < kFloatTileVectors; ++v) {
      const Size left = width - v * kLanes;
      sums[m][v] = left > 0 ? load_first(c + m * stride + v * kLanes, left) : F{};
    }
  }
  for (const float* end = b + depth * kTileWidth; b != end; b += kTileWidth, a.data += a.across) {
    TF_UNROLL
    for (int m = 0; m < Rows; ++m) {
      const F factor = splat(a.data[m * a.down]);
      TF_UNROLL
      for (int v = 0; v < kFloatTileVectors; ++v)
        sums[m][v] = fma(factor, load<F>(b + v * kLanes), sums[m][v]);
    }
  }
  TF_UNROLL
  for (int m = 0; m < Rows; ++m) {
    TF_UNROLL
    for (int v = 0; v < kFloatTileVectors; ++v)
      if (const Size left = width - v * kLanes; left > 0)
        store_first(c + m * stride + v * kLanes, sums[m][v], left);
  }
}

void accumulate(const MatmulBlock& block) {
  constexpr Size kDepth = 128, kPadded = kBlockRows + 16;
  alignas(64) float panel[kDepth][kTileWidth], transposed[kDepth][kPadded];
  for (Size first = 0; first < block.depth; first += kDepth) {
    const Size depth = lesser(kDepth, block.depth - first);
    Strided a = block.a.from(0, first);
    if (a.down == 1) {  // its columns are far apart, often by a power of two
      for (Size k = 0; k < depth; ++k)
        std::memcpy(transposed[k], a.from(0, k).data, block.rows * sizeof(float));
      a = {transposed[0], 1, kPadded};
    }
    for (Size column = 0; column < block.columns; column += kTileWidth) {
      const Size width = lesser(kTileWidth, block.columns - column);
      const Size rows = lesser(block.rows, column + width + block.below);
      for (Size k = 0; rows > 0 && k < depth; ++k) {
        const float* from = block.b.from(first + k, column).data;
        for (Size n = 0; n < kTileWidth; n += kLanes)
          store(&panel[k][n], n < width ? load_first(from + n, width - n) * block.scale : F{});
      }
      in_tiles<kFloatTileTokens>(rows, [&](Size row, auto count) {
        accumulate_tile<count()>(block.c + row * block.stride + column, block.stride, width,
                                 a.from(row, 0), panel[0], depth);
      });
    }
  }
}

}  // namespace
}  // namespace tightfit

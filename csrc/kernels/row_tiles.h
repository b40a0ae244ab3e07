// What the quantization kernels share. They work on a tile of kTileWidth rows, transposed into a
// panel: each line is one column, in the order of the Hessian's factor, and each lane has a row.
#pragma once

#include "linalg.h"

namespace tightfit {
namespace {

// Returns `values` as they will read back once stored as `type`.
TF_INLINE F as_stored(F values, Type type) {
  if (type == Type::f32) return values;
  if (type == Type::bf16) return (F)(((U)values + 0x7fff + ((U)values >> 16 & 1)) & 0xffff0000);
  alignas(64) Byte halves[kVectorBytes];
  store_f16(halves, clamp(values, -65504, 65504));
  return load_f16(halves);
}

TF_INLINE F reciprocal(F v) { return magnitude(v) > 1e-30f ? 1.0f / v : F{}; }

// Some rows of a matrix, at most kTileWidth, and the way between them and a panel.
struct RowTile {
  Size rows, columns;
  const std::int32_t* inverse_order;  // each column's line

  // Fills a panel from row-major weights. Returns false if one is not finite.
  bool read(const float* weights, float* panel) const {
    F poison{};
    for (Size row = 0; row < kTileWidth; row += kLanes) {
      for (Size column = 0; column < columns; column += kLanes) {
        I square[kLanes];
        for (int i = 0; i < kLanes; ++i)
          square[i] = row + i < rows ? load<I>(weights + (row + i) * columns + column) : I{};
        transpose(square);
        for (int i = 0; i < kLanes; ++i) {
          store(panel + inverse_order[column + i] * kTileWidth + row, square[i]);
          poison += (F)square[i] * 0.0f;
        }
      }
    }
    return sum_lanes(poison) == 0;
  }

  // The way back: takes vectors from load_at(index in the panel), and gives them to
  // store_at(index in the rows, vector).
  TF_INLINE void write_with(auto load_at, auto store_at) const {
    for (Size row = 0; row < rows; row += kLanes) {
      for (Size column = 0; column < columns; column += kLanes) {
        I square[kLanes];
        for (int i = 0; i < kLanes; ++i)
          square[i] = load_at(inverse_order[column + i] * kTileWidth + row);
        transpose(square);
        for (int i = 0; i < lesser(kLanes, rows - row); ++i)
          store_at((row + i) * columns + column, square[i]);
      }
    }
  }

  void write(const float* panel, float* weights) const {
    write_with([&](Size at) { return load<I>(panel + at); },
               [&](Size at, I values) { store(weights + at, values); });
  }
};

// Adds the feedback of `depth` lines of errors to `count` lines of targets. `factor` has a row for
// each target, and a column for each error.
inline void add_feedback(float* targets, Size count, Strided factor, const float* errors,
                         Size depth) {
  constexpr Size kDepth = 128;  // of errors that stay in the first-level cache
  for (Size k = 0; k < depth; k += kDepth) {
    in_tiles<kFloatTileTokens>(count, [&](Size m, auto lines) {
      accumulate_tile<lines()>(targets + m * kTileWidth, kTileWidth, kTileWidth, factor.from(m, k),
                               errors + k * kTileWidth, lesser(kDepth, depth - k));
    });
  }
}

}  // namespace
}  // namespace tightfit

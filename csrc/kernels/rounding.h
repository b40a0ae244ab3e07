// The weight quantization kernel: round-to-nearest, or GPTQ's feedback of each column's error.
//
// With H = U' D U for a unit upper triangle U, a row's loss e H e' is the sum over columns k of
// D[k] (t[k] - q[k])^2, where t[k] = w[k] + the sum over j > k of U[k, j] e[j], and e = w - q. So
// going from the last column to the first, each q[k] is the code nearest to t[k]. That is GPTQ's
// result (see QuIP, arXiv 2307.13304), with no inverse. Each lane of a vector has a row of its own.
#pragma once

#include "row_tiles.h"

namespace tightfit {
namespace {

constexpr int kGridsAtOnce =
    6;  // grids tried at once, which hides each one's chain of dependencies

// value = code * scale + offset, for codes from 0 to `top`.
struct Levels {
  F scale, offset;

  static TF_INLINE Levels covering(F low, F high, float clip, const Grid& grid) {
    const float top = float((1 << grid.bits) - 1), half = (top + 1) / 2;
    if (grid.offset != Offset::bias) low = min(low, F{}), high = max(high, F{});
    if (grid.offset == Offset::none) {
      // There is one more code below zero than above. The scale's sign gives it to the longer side.
      const F scale = as_stored((high > -low ? -high : -low) / half * clip, grid.scale_type);
      return {scale, scale * -half};
    }
    const F step = high / top - low / top, scale = as_stored(step * clip, grid.scale_type);
    if (grid.offset == Offset::bias)
      return {scale, as_stored((low / 2 + high / 2) - scale * (top / 2), grid.scale_type)};
    return {scale, -scale * to_float(nearest(clamp(-low * reciprocal(step), 0, top)))};
  }
};

// One group of one vector of rows. Lines of `weights`, `targets` and `codes` are kTileWidth apart.
struct Group {
  float* weights;
  const float* targets;  // the weights, plus the feedback of all later groups
  Byte* codes;
  Strided factor;  // the group's own triangle; its data is null if there is no feedback
  F* errors;       // [size, kTogether]
};

// Rounds the group on each grid, and writes their losses. If Keep, errors overwrite the weights.
template <int Grids, bool Keep>
TF_INLINE void sweep(const Group& group, const Grid& grid, const Levels* levels, F* losses) {
  const float top = float((1 << grid.bits) - 1);
  F inverses[Grids];
  for (int g = 0; g < Grids; ++g) inverses[g] = reciprocal(levels[g].scale), losses[g] = F{};
  for (Size k = grid.group; k-- > 0;) {
    const float* feedback = group.factor.data ? group.factor.from(k, 0).data : nullptr;
    F targets[Grids];
    TF_UNROLL
    for (F& target : targets) target = load<F>(group.targets + k * kTileWidth);
    for (Size j = grid.group - 1; feedback && j > k; --j) {
      TF_UNROLL
      for (int g = 0; g < Grids; ++g)
        targets[g] = fma(splat(feedback[j]), group.errors[j * Grids + g], targets[g]);
    }
    const F weight = load<F>(group.weights + k * kTileWidth);
    const float importance = feedback ? feedback[k] : 1;
    TF_UNROLL
    for (int g = 0; g < Grids; ++g) {
      const I code = nearest(clamp((targets[g] - levels[g].offset) * inverses[g], 0, top));
      const F value = fma(to_float(code), levels[g].scale, levels[g].offset);
      const F miss = targets[g] - value;
      losses[g] = fma(miss * importance, miss, losses[g]);
      group.errors[k * Grids + g] = weight - value;
      if constexpr (Keep) {
        store(group.weights + k * kTileWidth, weight - value);
        store_i8(group.codes + k * kTileWidth, code - (1 << (grid.bits - 1)));
      }
    }
  }
}

// Tries each clip on the whole group, feedback and all, and keeps each row's best.
Levels round_group(const Group& group, const Grid& grid, const float* clips, Size count) {
  F low = load<F>(group.targets), high = low;
  for (Size k = 1; k < grid.group; ++k) {
    const F values = load<F>(group.targets + k * kTileWidth);
    low = min(low, values), high = max(high, values);
  }
  Levels best = Levels::covering(low, high, clips[0], grid);
  F least = splat(__builtin_inff()), losses[kGridsAtOnce];
  for (Size first = 0; first < count; first += kGridsAtOnce) {
    Levels levels[kGridsAtOnce];
    for (int g = 0; g < kGridsAtOnce; ++g)
      levels[g] = Levels::covering(low, high, clips[lesser(first + g, count - 1)], grid);
    sweep<kGridsAtOnce, false>(group, grid, levels, losses);
    for (int g = 0; g < kGridsAtOnce; ++g) {
      const I better = losses[g] < least;
      best = {better ? levels[g].scale : best.scale, better ? levels[g].offset : best.offset};
      least = better ? losses[g] : least;
    }
  }
  sweep<1, true>(group, grid, &best, losses);
  return best;
}

bool round_tile(const RoundingJob& job, Size first, Size rows, Byte* scratch) {
  const Grid& grid = job.grid;
  const Size columns = job.columns, groups = columns / grid.group;
  float* panel = reinterpret_cast<float*>(scratch);  // [columns, kTileWidth], in the factor's order
  float* targets = panel + columns * kTileWidth;
  F* errors = reinterpret_cast<F*>(targets + grid.group * kTileWidth);
  Byte* codes = reinterpret_cast<Byte*>(errors + grid.group * kGridsAtOnce);
  const RowTile tile{rows, columns, job.inverse_order};
  if (!tile.read(job.weights + first * columns, panel)) return false;

  for (Size index = 0; index < groups; ++index) {
    const Size stop = columns - index * grid.group, start = stop - grid.group;
    std::memcpy(targets, panel + start * kTileWidth, grid.group * kTileWidth * sizeof(float));
    const Strided factor{job.factor ? job.factor + start * (columns + 1) : nullptr, columns, 1};
    if (job.factor)
      add_feedback(targets, grid.group, factor.from(0, grid.group), panel + stop * kTileWidth,
                   columns - stop);
    for (Size row = 0; row < rows; row += kLanes) {
      const Size at = start * kTileWidth + row;
      const Levels levels = round_group({panel + at, targets + row, codes + at, factor, errors},
                                        grid, job.clips, job.clip_count);
      for (int i = 0; i < lesser(kLanes, rows - row); ++i) {
        const Size to = (first + row + i) * groups + job.order[start] / grid.group;
        job.scales[to] = levels.scale[i], job.offsets[to] = levels.offset[i];
      }
    }
  }

  tile.write(panel, job.weights + first * columns);
  tile.write_with([&](Size at) { return (load_u8(codes + at) ^ 128) - 128; },
                  [&](Size at, I values) { store_i8(job.codes + first * columns + at, values); });
  return true;
}

bool round_rows(const RoundingJob& job, Size begin, Size end, Byte* scratch) {
  for (Size first = begin; first < end; first += kTileWidth)
    if (!round_tile(job, first, lesser(kTileWidth, end - first), scratch)) return false;
  return true;
}

}  // namespace
}  // namespace tightfit

// Chooses the codes of one group of a block, given its scale and offset, and measures GPTQ's loss.
// rounding.h explains the loss, and why columns are taken from the last to the first.
#pragma once

#include "../encoder_kernels.h"
#include "blocks/table_quants.h"
#include "row_tiles.h"

namespace tightfit {
namespace {

// As `clamp`, but a NaN gives a value that `nearest` keeps in any range that includes 0.
TF_INLINE F bounded(F v, float low, float high) { return min(max(v, splat(low)), splat(high)); }

// weight = the code's value * scale + offset
struct Scaled {
  F scale, offset;
};

// The part of the Hessian's factor that lies within one group.
struct Triangle {
  bool has_feedback;
  float entries[kMaxBlockGroup][kMaxBlockGroup];  // the diagonal has each column's importance

  Triangle(Strided factor, Size size) : has_feedback(factor.data) {
    for (Size k = 0; k < size; ++k)
      for (Size j = k; j < size; ++j)
        entries[k][j] = factor.data ? *factor.from(k, j).data : j == k;
  }
};

// One group of one vector of rows.
struct BlockGroup {
  const EncodingJob& job;
  const Triangle& triangle;
  const std::int32_t* columns;
  F weights[kMaxBlockGroup];
  F targets[kMaxBlockGroup];  // the weights, plus the feedback of all later groups
};

// Where a group's result goes. Lines are kTileWidth apart.
struct GroupResult {
  float* errors;
  std::int32_t* codes;

  TF_INLINE void keep(Size k, F error, I code) const {
    store(errors + k * kTileWidth, error);
    store(codes + k * kTileWidth, code);
  }
};

struct NearestCode {
  I code;
  F value;
};

TF_INLINE NearestCode nearest_integer(F x, const BlockCode& code) {
  const I value = nearest(bounded(x, code.lowest, code.highest));
  return {value - code.lowest, to_float(value)};
}

TF_INLINE NearestCode nearest_iq4(F x, const BlockCode&) {
  // Each of these intervals, 14 long, holds just one of the midpoints between two values.
  const I below = nearest(bounded(fma(x, splat(1.0f / 14), splat(7.37f)), 0, 14));
  const U pair = (U)((Bytes)look_up(kIq4, below | (below + 1) << 8) - Byte(kIq4Zero));
  const F lower = to_float((I)(pair << 24) >> 24), upper = to_float((I)(pair << 16) >> 24);
  const I up = x + x > lower + upper;
  return {below - up, up ? upper : lower};
}

// Encodes a group in which each weight has a code of its own.
template <NearestCode (*Nearest)(F, const BlockCode&)>
struct ScalarEncoder {
  static constexpr int kTrialsAtOnce = 8;  // which hides each one's chain of dependencies

  // Writes the loss of each trial. If Keep, it also writes the result of the only one.
  template <int Trials, bool Keep>
  static void sweep(const BlockGroup& group, const Scaled* trials, F* losses, GroupResult result) {
    const BlockCode code = group.job.code;
    F inverses[Trials], sums[Trials] = {}, errors[kMaxBlockGroup][Trials];
    for (int t = 0; t < Trials; ++t) inverses[t] = reciprocal(trials[t].scale);
    for (Size k = code.group; k-- > 0;) {
      const float* feedback = group.triangle.entries[k];
      F targets[Trials];
      TF_UNROLL
      for (F& target : targets) target = group.targets[k];
      for (Size j = group.triangle.has_feedback ? code.group - 1 : k; j > k; --j) {
        TF_UNROLL
        for (int t = 0; t < Trials; ++t)
          targets[t] = fma(splat(feedback[j]), errors[j][t], targets[t]);
      }
      TF_UNROLL
      for (int t = 0; t < Trials; ++t) {
        const NearestCode found = Nearest((targets[t] - trials[t].offset) * inverses[t], code);
        const F value = fma(found.value, trials[t].scale, trials[t].offset);
        const F miss = targets[t] - value;
        sums[t] = fma(miss * feedback[k], miss, sums[t]);
        errors[k][t] = group.weights[k] - value;
        if constexpr (Keep) result.keep(k, errors[k][t], found.code);
      }
    }
    for (int t = 0; t < Trials; ++t) losses[t] = sums[t];
  }
};

// Encodes a group in which each `Width` weights share an entry of a grid. The entries that the
// `GridIndex` lists are compared by their loss, with the feedback within the entry.
template <int Width>
class GridEncoder {
 public:
  static constexpr int kTrialsAtOnce = 1;

  template <int Trials, bool Keep>
  static void sweep(const BlockGroup& group, const Scaled* trial, F* loss, GroupResult result) {
    GridEncoder encoder(group, trial->scale);
    const Size run = group.job.grid.even_signs ? kSignRun : Width;
    *loss = F{};
    for (Size first = group.job.code.group - Width; first >= 0; first -= Width) {
      if ((first + Width) % run == 0) encoder.choose_signs(first + Width - run, first + Width);
      const U entry = encoder.best_entry(first);
      F errors[Width];
      *loss += encoder.measure(first, entry, errors);
      encoder.feed_back(first, errors);
      for (int i = 0; Keep && i < Width; ++i)
        result.keep(first + i, errors[i],
                    (I)(entry >> 16 << 1 | (U)encoder.signs_[first + i] >> 31));
    }
  }

 private:
  static constexpr int kFieldBits = 16 / Width;

  const BlockGroup& group_;
  const GridIndex& grid_;
  const F scale_;
  F targets_[kMaxBlockGroup];  // with the feedback of the entries chosen so far
  F signs_[kMaxBlockGroup];    // 1 or -1

  GridEncoder(const BlockGroup& group, F scale)
      : group_(group), grid_(group.job.grid), scale_(scale) {
    for (Size k = 0; k < group.job.code.group; ++k) targets_[k] = group.targets[k];
  }

  TF_INLINE float factor(Size k, Size j) const { return group_.triangle.entries[k][j]; }
  TF_INLINE int place_in_entry(Size k) const { return group_.columns[k] & (Width - 1); }

  // Gives each column its target's sign. If they must be even, the cheapest to change is changed.
  TF_INLINE void choose_signs(Size begin, Size end) {
    F product = splat(1.0f), least = splat(__builtin_inff());
    I cheapest = splat(std::int32_t(begin));
    for (Size k = begin; k < end; ++k) {
      signs_[k] = targets_[k] < 0 ? splat(-1.0f) : splat(1.0f);
      product *= signs_[k];
      const F cost = magnitude(targets_[k]) * factor(k, k);
      cheapest = cost < least ? splat(std::int32_t(k)) : cheapest;
      least = min(cost, least);
    }
    for (Size k = begin; grid_.even_signs && k < end; ++k)
      signs_[k] = cheapest == std::int32_t(k) ? signs_[k] * product : signs_[k];
  }

  // Returns the target of column `i` of an entry, given the errors of its later columns.
  TF_INLINE F target(Size first, int i, const F* errors) const {
    F sum = targets_[first + i];
    TF_UNROLL
    for (int j = Width - 1; j > i; --j)
      sum = fma(splat(factor(first + i, first + j)), errors[j], sum);
    return sum;
  }

  // Rounds as if every combination of magnitudes were an entry, and returns that one's list.
  TF_INLINE I find_list(Size first) const {
    const F pitch = scale_ * grid_.pitch, inverse = reciprocal(pitch);
    F errors[Width];
    I cells[Width];
    TF_UNROLL
    for (int i = Width - 1; i >= 0; --i) {
      const F sign = signs_[first + i];
      const F position = fma(target(first, i, errors), sign * inverse, splat(-0.5f));
      const I cell = nearest(bounded(position, 0, grid_.cells - 1));
      errors[i] = group_.weights[first + i] - (to_float(cell) + 0.5f) * (sign * pitch);
      cells[place_in_entry(first + i)] = cell;
    }
    I list{};
    for (const I& cell : cells) list = list * grid_.cells + cell;
    return list;
  }

  // Returns the loss of an entry, and writes its errors.
  TF_INLINE F measure(Size first, U entry, F* errors) const {
    F loss{};
    TF_UNROLL
    for (int i = Width - 1; i >= 0; --i) {
      const U field = entry >> kFieldBits * place_in_entry(first + i) & ((1 << kFieldBits) - 1);
      const F value = to_float(look_up(grid_.magnitudes, (I)field)) * (signs_[first + i] * scale_);
      const F miss = target(first, i, errors) - value;
      loss = fma(miss * factor(first + i, first + i), miss, loss);
      errors[i] = group_.weights[first + i] - value;
    }
    return loss;
  }

  TF_INLINE U best_entry(Size first) const {
    const I list = find_list(first);
    const Byte* lists[kLanes];
    for (int lane = 0; lane < kLanes; ++lane)
      lists[lane] = reinterpret_cast<const Byte*>(grid_.lists + list[lane] * grid_.listed);
    I best{};
    F least = splat(__builtin_inff());
    for (Size n = 0; n < group_.job.neighbors; n += 4) {
      I entries[4];
      TF_UNROLL
      for (int i = 0; i < 4; ++i) entries[i] = load_quads(lists + i, 4 * n);
      transpose_quads(entries);
      if (n == 0) best = entries[0];  // in case every loss overflows
      for (const I& entry : entries) {
        F errors[Width];
        const F loss = measure(first, (U)entry, errors);
        best = loss < least ? entry : best;
        least = min(loss, least);
      }
    }
    return (U)best;
  }

  TF_INLINE void feed_back(Size first, const F* errors) {
    for (Size k = 0; group_.triangle.has_feedback && k < first; ++k) {
      TF_UNROLL
      for (int j = 0; j < Width; ++j)
        targets_[k] = fma(splat(factor(k, first + j)), errors[j], targets_[k]);
    }
  }
};

}  // namespace
}  // namespace tightfit

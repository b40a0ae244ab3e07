// The int8 form of a matmul's input for the block types, and the arithmetic on one group of it.
#pragma once

#include "blocks/block.h"

namespace tightfit {
namespace {

// How a type's codes are multiplied. Types that agree in this share their prefill kernel.
//
// A run is the steps whose products are summed before the sum is widened to 32 bits. With
// kNarrowSums it has 16, and may wrap around on the way. It starts from an offset that takes the
// codes' centre out again, so only the sum of (code - centre) * x has to fit.
struct Arithmetic {
  int scale_steps, run_steps;
  bool centred, shifted, exact_bytes;

  constexpr int parts() const { return kGroupSteps / scale_steps; }

  // A prepared group is its 32 codes; its float scale; if centred, each run's offset; and if
  // shifted, the float sum of the inputs under each scale.
  static constexpr Size kScaleAt = kGroup, kOffsetsAt = kScaleAt + 4;
  constexpr Size sums_at() const {
    return kOffsetsAt + (centred ? 4 * kGroupSteps / run_steps : 0);
  }
  constexpr Size group_bytes() const { return sums_at() + (shifted ? 4 * parts() : 0); }
};

constexpr int kNarrowLimit = 32767;

// Returns the code that is multiplied as 0. A type with shifts may choose it, to keep sums small.
constexpr int centre_of(const Codes& codes) {
  return kNarrowSums && codes.shifted && codes.highest > 16 ? (codes.highest + 1) / 2 : codes.zero;
}

// Returns how far a code can be from the centre.
constexpr int reach_of(const Codes& codes) {
  const int moved = centre_of(codes) - codes.zero;
  return moved - codes.lowest > codes.highest - moved ? moved - codes.lowest
                                                      : codes.highest - moved;
}

constexpr Arithmetic arithmetic_of(const Codes& codes) {
  const int scale_steps = codes.scale_columns / 4;
  const bool may_overflow =
      kNarrowSums && !codes.exact_bytes && 2 * scale_steps * reach_of(codes) * 127 > kNarrowLimit;
  return {scale_steps, may_overflow ? 4 : scale_steps, centre_of(codes) != 0, codes.shifted,
          codes.exact_bytes};
}

// Returns the step between the int8 values of each lane's group, whose columns are in the order of
// the codes. It is the peak over 127, unless a 16-bit sum could then overflow. That takes codes as
// large as IQ4's, and a group with no outlier, which can best afford a coarser step.
F input_step(const Codes& codes, const F (&x)[kGroup]) {
  F peak{};
  for (F column : x) peak = max(peak, magnitude(column));
  F step = peak / 127.0f;
  const int run_steps = arithmetic_of(codes).run_steps, terms = 2 * run_steps;
  if (!kNarrowSums || codes.exact_bytes || terms * reach_of(codes) * 127 <= kNarrowLimit)
    return step;

  // Each half of a word has its own sum. Rounding may add half a step to each term.
  const float run_limit = kNarrowLimit / reach_of(codes) - terms / 2;
  const float pair_limit = kNarrowLimit / (codes.zero + codes.highest) - 1;
  F largest_run{}, largest_pair{};  // a pair's sum saturates, and cannot wrap around
  for (int first = 0; first < kGroup; first += 4 * run_steps) {
    for (int half = 0; half < 4; half += 2) {
      F run{};
      for (int k = first + half; k < first + 4 * run_steps; k += 4) {
        run += magnitude(x[k]) + magnitude(x[k + 1]);
        largest_pair = max(largest_pair, magnitude(x[k] + x[k + 1]));
      }
      largest_run = max(largest_run, run);
    }
  }
  return max(step, max(largest_run / run_limit, largest_pair / pair_limit));
}

// Quantizes a row of activations, kLanes groups at a time, one in each lane.
void prepare_for_codes(const Codes& codes, Size columns, const float* input, Byte* out) {
  const Arithmetic how = arithmetic_of(codes);
  const Size groups = columns / kGroup, group_words = how.group_bytes() / 4;
  const I centre = splat(std::int32_t(in_each_byte(centre_of(codes))));
  int place_of[kGroup];
  for (int place = 0; place < kGroup; ++place)
    place_of[column_of(codes, place / 4, place % 4)] = place;

  for (Size first = 0; first < groups; first += kLanes) {
    F x[kGroup];
    for (int k = 0; k < kGroup; k += kLanes) {
      I m[kLanes];
      load_transposed(m, first, groups, [&](Size g) { return load<F>(input + g * kGroup + k); });
      TF_UNROLL
      for (int i = 0; i < kLanes; ++i) x[place_of[k + i]] = (F)m[i];
    }
    const F step = input_step(codes, x);
    const F inverse = step > 1e-32f ? 1.0f / step : F{};

    I words[16] = {};  // of a prepared group
    I totals[2] = {};
    words[Arithmetic::kScaleAt / 4] = (I)step;
    for (int i = 0; i < kGroupSteps; ++i) {
      U word{}, total{};
      TF_UNROLL
      for (int byte = 0; byte < 4; ++byte) {
        const U rounded = (U)nearest(x[4 * i + byte] * inverse);
        word |= (rounded & 0xff) << 8 * byte;
        total += rounded;
      }
      words[i] = (I)word;
      totals[i >= how.scale_steps] = (I)((U)totals[i >= how.scale_steps] + total);
      if (!how.centred) continue;
      I& offset = words[Arithmetic::kOffsetsAt / 4 + (i >= how.run_steps)];
      offset = dot_nibbles(offset, centre, (I)(-(Bytes)word));
    }
    for (int part = 0; how.shifted && part < how.parts(); ++part)
      words[how.sums_at() / 4 + part] = (I)(to_float(totals[part]) * step);

    // All 16 words are written, and the next group covers the unused ones. A prepared row has room
    // for the last group's.
    I by_lane[16 / kLanes][kLanes];
    std::memcpy(by_lane, words, sizeof words);
    for (auto& square : by_lane) transpose(square);
    for (Size lane = 0; lane < lesser(kLanes, groups - first); ++lane)
      for (int v = 0; v < 16 / kLanes; ++v)
        store(out + 4 * ((first + lane) * group_words + v * kLanes), by_lane[v][lane]);
  }
}

// Moves the centre into a group's shifts, if it is not the code for 0.
TF_INLINE void move_centre(const Codes& codes, CodeGroup& group) {
  const float moved = centre_of(codes) - codes.zero;
  for (int part = 0; moved && part < kGroup / codes.scale_columns; ++part)
    group.shifts[part] = fma(group.scales[part], splat(moved), group.shifts[part]);
}

// Adds the products of one group of columns to a tile of sums. Each lane's result is the same
// whatever the tile's size. `weights` has `step`, `scale` and `shift` for each vector of outputs,
// and `at` is the group's offset in the prepared rows.
template <Arithmetic How, int Tokens, int Vectors>
TF_INLINE void add_group(const auto& weights, const Row* rows, Size at,
                         F (&sums)[Tokens][Vectors]) {
  const auto input_word = [&](int t, Size offset) {
    return splat(load<std::int32_t>(rows[t].input + at + offset));
  };
  constexpr int kParts = How.parts();
  TF_UNROLL
  for (int part = 0; part < kParts; ++part) {
    I dots[Tokens][Vectors] = {};
    TF_UNROLL
    for (int first = part * How.scale_steps; first < (part + 1) * How.scale_steps;
         first += How.run_steps) {
      I run[Tokens][Vectors] = {};
      TF_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        if constexpr (How.centred)
          for (I& sum : run[t]) sum = input_word(t, How.kOffsetsAt + 4 * (first / How.run_steps));
      }
      TF_UNROLL
      for (int step = first; step < first + How.run_steps; ++step) {
        TF_UNROLL
        for (int t = 0; t < Tokens; ++t) {
          const I x = input_word(t, 4 * step);
          TF_UNROLL
          for (int v = 0; v < Vectors; ++v) {
            const I codes = (I)weights.step(step, v);
            run[t][v] =
                How.exact_bytes ? dot_bytes(run[t][v], codes, x) : dot_nibbles(run[t][v], codes, x);
          }
        }
      }
      TF_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        TF_UNROLL
        for (int v = 0; v < Vectors; ++v)
          dots[t][v] += How.exact_bytes ? run[t][v] : close_nibbles(run[t][v], I{});
      }
    }
    TF_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      const F input_scale = (F)input_word(t, How.kScaleAt);
      TF_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        sums[t][v] = fma(to_float(dots[t][v]), weights.scale(part, v) * input_scale, sums[t][v]);
        if constexpr (How.shifted)
          sums[t][v] =
              fma(weights.shift(part, v), (F)input_word(t, How.sums_at() + 4 * part), sums[t][v]);
      }
    }
  }
}

}  // namespace
}  // namespace tightfit

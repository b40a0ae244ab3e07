// The register tile of integer panels for Arm's i8mm, which multiplies eight columns of two outputs
// by two tokens in one instruction. Each sum gets the same terms in the same order as on NEON.
#pragma once

#include "../simd/simd.h"

#ifdef TF_BYTE_MATRICES

namespace tightfit {
namespace {

// Takes two steps, each four columns of four outputs. Leaves all eight columns of the first two
// outputs in `first`, and those of the other two in `second`.
template <class Vector>
TF_INLINE void pair_steps(Vector& first, Vector& second) {
  const I a = (I)first, b = (I)second;
  first = (Vector)zip_low(a, b);
  second = (Vector)zip_high(a, b);
}

// Sums in squares: a vector holds two outputs of one token, and then the same two of the next. An
// odd last token is its own pair.
template <int Tokens, int Vectors>
struct PairedTile {
  static constexpr int kPairs = (Tokens + 1) / 2;

  const Row* rows;
  F squares[kPairs][Vectors][2] = {};

  // Adds the scaled products of Steps steps. `step(index, v)` is as `pair_steps` left it. The other
  // arguments are places in a prepared row: of the codes, of their scale, and of what their dot
  // product starts from, if `centred`.
  template <int Steps>
  TF_INLINE void add_products(auto step, auto scales, Size codes_at, Size scale_at, bool centred,
                              Size offset_at) {
    I x[kPairs][Steps / 2], offsets[kPairs];
    F input_scales[kPairs];
    TF_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) {
      TF_UNROLL
      for (int i = 0; i < Steps / 2; ++i) {
        const Size at = codes_at + i / 2 * kVectorBytes;
        x[pair][i] = join_halves(load<I>(input(pair, 0) + at), load<I>(input(pair, 1) + at), i % 2);
      }
      offsets[pair] = centred ? input_words(pair, offset_at) : I{};
      input_scales[pair] = (F)input_words(pair, scale_at);
    }
    each_square([&](int pair, int v, int half) TF_INLINE_LAMBDA {
      I dots = offsets[pair];
      TF_UNROLL
      for (int i = 0; i < Steps / 2; ++i)
        dots = dot_halves(dots, (I)step(2 * i + half, v), x[pair][i]);
      F& square = squares[pair][v][half];
      square = fma(to_float(dots), twice(scales(v), half) * input_scales[pair], square);
    });
  }

  // Adds each output's shift, times the float at `sum_at` in each prepared row.
  TF_INLINE void add_shifts(auto shifts, Size sum_at) {
    F totals[kPairs];
    TF_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) totals[pair] = (F)input_words(pair, sum_at);
    each_square([&](int pair, int v, int half) TF_INLINE_LAMBDA {
      F& square = squares[pair][v][half];
      square = fma(twice(shifts(v), half), totals[pair], square);
    });
  }

  // Writes the sums with one output in each lane.
  TF_INLINE void unpair(F (&sums)[Tokens][Vectors]) const {
    TF_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      TF_UNROLL
      for (int v = 0; v < Vectors; ++v)
        sums[t][v] = (F)join_halves((I)squares[t / 2][v][0], (I)squares[t / 2][v][1], t % 2);
    }
  }

 private:
  TF_INLINE const Byte* input(int pair, int member) const {
    return rows[lesser(2 * pair + member, Tokens - 1)].input;
  }

  TF_INLINE I input_words(int pair, Size at) const {
    const auto word = [&](int member) {
      return splat(load<std::int32_t>(input(pair, member) + at));
    };
    return join_halves(word(0), word(1), false);
  }

  static TF_INLINE F twice(F outputs, int half) {
    return (F)join_halves((I)outputs, (I)outputs, half);
  }

  static TF_INLINE void each_square(auto body) {
    TF_UNROLL
    for (int i = 0; i < 2 * Vectors * kPairs; ++i) body(i % kPairs, i / kPairs / 2, i / kPairs % 2);
  }
};

}  // namespace
}  // namespace tightfit

#endif

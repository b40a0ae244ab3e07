// Decoders of GGUF's K-quants and ternary types, whose blocks have 256 columns.
//
// In a K-quant, each 16 or 32 columns have a small integer scale, which multiplies the block's f16
// scale. Codes are stored in planes: 32 bytes hold one field of two or more groups, a column in
// each byte.
#pragma once

#include "block.h"

namespace tightfit {
namespace {

using Plane = Words<kGroupSteps>;

// Sets a group's codes to the fields at bit `first` of a plane's bytes.
TF_INLINE void take_fields(const Plane& plane, int first, int count, CodeGroup& group) {
  TF_UNROLL
  for (int i = 0; i < kGroupSteps; ++i) group.steps[i] = byte_fields(plane[i], first, count);
}

// Puts such fields at bit `to` of a group's codes.
TF_INLINE void add_fields(const Plane& plane, int first, int count, int to, CodeGroup& group) {
  TF_UNROLL
  for (int i = 0; i < kGroupSteps; ++i) {
    const U moved = first < to ? plane[i] << (to - first) : plane[i] >> (first - to);
    group.steps[i] |= moved & in_each_byte(((1 << count) - 1) << to);
  }
}

// 16 bytes, each with a 4-bit scale and a 4-bit minimum; two planes of 2-bit codes; and an f16 for
// the scales and one for the minimums.
struct Q2_K {
  static constexpr Type kType = Type::q2_k;
  static constexpr Codes kCodes{0, 0, 3, 16, true};

  static TF_INLINE void decode(const Block& block, auto emit) {
    const Words<4> numbers = block.words<4>(0);
    const F scale = block.f16(80), minimum = -block.f16(82);
    for (int half = 0; half < 2; ++half) {
      const Plane codes = block.words<8>(16 + 32 * half);
      TF_UNROLL
      for (int g = 0; g < 4; ++g) {
        CodeGroup group;
        take_fields(codes, 2 * g, 2, group);
        for (int part = 0; part < 2; ++part) {
          const int index = 8 * half + 2 * g + part;
          group.scales[part] = scale * to_float(numbers.field(2 * index, 4));
          group.shifts[part] = minimum * to_float(numbers.field(2 * index + 1, 4));
        }
        emit(group);
      }
    }
  }
};

// A plane of third bits; two planes of the low two; sixteen 6-bit scales, as 8 bytes of low nibbles
// and 4 of high pairs; and an f16.
struct Q3_K {
  static constexpr Type kType = Type::q3_k;
  static constexpr Codes kCodes{4, -4, 3, 16};

  static TF_INLINE void decode(const Block& block, auto emit) {
    const Words<4> stored = block.words<4>(92);  // the first word is not a scale's
    Words<4> scales;
    TF_UNROLL
    for (int i = 0; i < 4; ++i)
      scales.words[i] =
          byte_fields(stored[1 + i % 2], i / 2 * 4, 4) | byte_fields(stored[3], 2 * i, 2) << 4;
    const F scale = block.f16(108);
    Plane third_bits = block.words<8>(0);
    for (int half = 0; half < 2; ++half) {
      const Plane codes = block.words<8>(32 + 32 * half);
      TF_UNROLL
      for (int g = 0; g < 4; ++g) {
        CodeGroup group;
        take_fields(codes, 2 * g, 2, group);
        add_fields(third_bits, g, 1, 2, group);
        for (int part = 0; part < 2; ++part)
          group.scales[part] = scale * to_float(scales.field(8 * half + 2 * g + part, 8) - 32);
        emit(group);
      }
      for (U& word : third_bits.words) word >>= 4;
    }
  }
};

// An f16 for the scales and one for the minimums; eight 6-bit scales and eight 6-bit minimums in 12
// bytes; with 5 bits, a plane of fifth bits; and four planes of nibbles.
template <Type T, int Bits>
struct ShiftedKQuant {
  static constexpr Type kType = T;
  static constexpr Codes kCodes{0, 0, (1 << Bits) - 1, kGroup, true};

  static TF_INLINE void decode(const Block& block, auto emit) {
    constexpr Size kNibblesAt = traits_of(T).block_bytes - 128;
    const Words<4> header = block.words<4>(0);
    const F scale = block.f16(0), minimum = -block.f16(2);
    // The first four numbers of each kind lie whole in the low bits of a word's bytes. The other
    // four have their top bits above those, and their nibbles in the last word.
    Words<1> scales{byte_fields(header[1], 0, 6)}, minimums{byte_fields(header[2], 0, 6)};
    Plane fifth_bits;
    if constexpr (Bits == 5) fifth_bits = block.words<8>(16);
    for (int half = 0; half < 2; ++half) {
      TF_UNROLL
      for (int pair = 0; pair < 2; ++pair) {
        const Plane codes = block.words<8>(kNibblesAt + 64 * half + 32 * pair);
        TF_UNROLL
        for (int nibble = 0; nibble < 2; ++nibble) {
          const int g = 2 * pair + nibble;
          CodeGroup group;
          take_fields(codes, 4 * nibble, 4, group);
          if constexpr (Bits == 5) add_fields(fifth_bits, g, 1, 4, group);
          group.scales[0] = scale * to_float(scales.field(g, 8));
          group.shifts[0] = minimum * to_float(minimums.field(g, 8));
          emit(group);
        }
      }
      scales = {byte_fields(header[3], 0, 4) | byte_fields(header[1], 6, 2) << 4};
      minimums = {byte_fields(header[3], 4, 4) | byte_fields(header[2], 6, 2) << 4};
      if constexpr (Bits == 5)
        for (U& word : fifth_bits.words) word >>= 4;
    }
  }
};

using Q4_K = ShiftedKQuant<Type::q4_k, 4>;
using Q5_K = ShiftedKQuant<Type::q5_k, 5>;

// Four planes of nibbles; two planes of the top two bits; sixteen signed bytes of scales; an f16.
struct Q6_K {
  static constexpr Type kType = Type::q6_k;
  static constexpr Codes kCodes{32, -32, 31, 16};

  static TF_INLINE void decode(const Block& block, auto emit) {
    const Words<4> scales = block.words<4>(192);
    const F scale = block.f16(208);
    for (int half = 0; half < 2; ++half) {
      const Plane nibbles[2] = {block.words<8>(64 * half), block.words<8>(64 * half + 32)};
      const Plane top_bits = block.words<8>(128 + 32 * half);
      TF_UNROLL
      for (int g = 0; g < 4; ++g) {
        CodeGroup group;
        take_fields(nibbles[g % 2], g / 2 * 4, 4, group);
        add_fields(top_bits, 2 * g, 2, 4, group);
        for (int part = 0; part < 2; ++part) {
          const int byte = 2 * (g % 2) + part;
          const I signed_byte = (I)(scales[2 * half + g / 2] << (24 - 8 * byte)) >> 24;
          group.scales[part] = scale * to_float(signed_byte);
        }
        emit(group);
      }
    }
  }
};

// Two planes of 2-bit codes, and an f16.
struct TQ2_0 {
  static constexpr Type kType = Type::tq2_0;
  static constexpr Codes kCodes{1, -1, 2};

  static TF_INLINE void decode(const Block& block, auto emit) {
    CodeGroup group;
    group.scales[0] = block.f16(64);
    for (int half = 0; half < 2; ++half) {
      const Plane codes = block.words<8>(32 * half);
      for (int g = 0; g < 4; ++g) {
        take_fields(codes, 2 * g, 2, group);
        emit(group);
      }
    }
  }
};

// A byte is a fraction of 256, whose digits in base 3 are codes. 32 bytes hold five digits each, of
// columns 0 to 159; 16 bytes hold five, of the next 80; and 4 bytes hold four. Then comes an f16.
struct TQ1_0 {
  static constexpr Type kType = Type::tq1_0;
  static constexpr Codes kCodes{1, -1, 1};

  // Removes the leading digit of each byte, and returns it.
  static TF_INLINE U next_digits(U& fractions) {
    const Bytes bytes = (Bytes)fractions;
    fractions = (U)(bytes + bytes + bytes);
    return (U)(-(bytes > 85) - (bytes > 170));
  }

  static TF_INLINE void decode(const Block& block, auto emit) {
    CodeGroup group;
    group.scales[0] = block.f16(52);
    Plane first = block.words<8>(0);
    for (int g = 0; g < 5; ++g) {
      TF_UNROLL
      for (int i = 0; i < kGroupSteps; ++i) group.steps[i] = next_digits(first.words[i]);
      emit(group);
    }
    Words<5> rest = block.words<5>(32);
    TF_UNROLL
    for (int g = 5; g < 8; ++g) {
      TF_UNROLL
      for (int i = 0; i < kGroupSteps; ++i)
        group.steps[i] = next_digits(rest.words[g == 7 && i >= 4 ? 4 : i % 4]);
      emit(group);
    }
  }
};

}  // namespace
}  // namespace tightfit

// Decoders of GGUF's types with blocks of 32 evenly spaced codes.
#pragma once

#include "block.h"

namespace tightfit {
namespace {

// An f16 scale, and 32 signed bytes.
struct Q8_0 {
  static constexpr Type kType = Type::q8_0;
  static constexpr Codes kCodes{kByteZero, -128, 127, kGroup, false, true};

  static TF_INLINE void decode(const Block& block, auto emit) {
    const Words<8> stored = block.words<8>(2);
    CodeGroup group;
    TF_UNROLL
    for (int i = 0; i < kGroupSteps; ++i) group.steps[i] = stored[i] ^ in_each_byte(kByteZero);
    group.scales[0] = block.f16(0);
    emit(group);
  }
};

// An f16 scale; with Shifted, an f16 shift; with 5 bits, a word of each code's fifth bit; and 16
// bytes of nibbles.
template <Type T, int Bits, bool Shifted>
struct SmallBlock {
  static constexpr Type kType = T;
  static constexpr int kZero = Shifted ? 0 : 1 << (Bits - 1);
  static constexpr Codes kCodes{kZero, -kZero, (1 << Bits) - 1 - kZero, kGroup, Shifted};

  static TF_INLINE void decode(const Block& block, auto emit) {
    constexpr Size kNibblesAt = traits_of(T).block_bytes - 16;
    CodeGroup group;
    split_nibbles(block.words<4>(kNibblesAt), group);
    if constexpr (Bits == 5) {
      const U fifth_bits = block.word(kNibblesAt - 4);
      TF_UNROLL
      for (int i = 0; i < kGroupSteps; ++i) group.steps[i] |= spread_bits(fifth_bits, 4 * i, 4);
    }
    group.scales[0] = block.f16(0);
    if constexpr (Shifted) group.shifts[0] = block.f16(2);
    emit(group);
  }
};

using Q4_0 = SmallBlock<Type::q4_0, 4, false>;
using Q4_1 = SmallBlock<Type::q4_1, 4, true>;
using Q5_0 = SmallBlock<Type::q5_0, 5, false>;
using Q5_1 = SmallBlock<Type::q5_1, 5, true>;

}  // namespace
}  // namespace tightfit

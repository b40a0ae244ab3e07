// Decoders of GGUF's 4-bit types whose codes stand for unevenly spaced values: IQ4 and FP4.
#pragma once

#include "block.h"

namespace tightfit {
namespace {

// IQ4's values take a whole byte, so they are made positive only where the multiplier needs that.
constexpr int kIq4Zero = kUnsignedWeights ? 127 : 0;
constexpr Codes kIq4Codes{kIq4Zero, -127, 113};

constexpr Byte iq4(int value) { return Byte(kIq4Zero + value); }
constexpr Byte kIq4[16] = {iq4(-127), iq4(-104), iq4(-83), iq4(-65), iq4(-49), iq4(-35),
                           iq4(-22),  iq4(-10),  iq4(1),   iq4(13),  iq4(25),  iq4(38),
                           iq4(53),   iq4(69),   iq4(89),  iq4(113)};

// An f16 scale, and 16 bytes of nibbles.
struct IQ4_NL {
  static constexpr Type kType = Type::iq4_nl;
  static constexpr Codes kCodes = kIq4Codes;

  static TF_INLINE void decode(const Block& block, auto emit) {
    CodeGroup group;
    split_nibbles(block.words<4>(2), group);
    look_up_codes(kIq4, group);
    group.scales[0] = block.f16(0);
    emit(group);
  }
};

// An f16; eight 6-bit scales, as 2 bytes of high pairs and 4 of low nibbles; and 16 bytes of
// nibbles for each group.
struct IQ4_XS {
  static constexpr Type kType = Type::iq4_xs;
  static constexpr Codes kCodes = kIq4Codes;

  static TF_INLINE void decode(const Block& block, auto emit) {
    const Words<4> header = block.words<4>(0);
    const F scale = block.f16(0);
    U high_pairs = header[0] >> 12, low_nibbles = header[1];
    for (int g = 0; g < 8; ++g, high_pairs >>= 2, low_nibbles >>= 4) {
      CodeGroup group;
      split_nibbles(block.words<4>(8 + 16 * g), group);
      look_up_codes(kIq4, group);
      group.scales[0] = scale * to_float(((low_nibbles & 15) | (high_pairs & 0x30)) - 32);
      emit(group);
    }
  }
};

// FP4 codes are twice their values, so their scales are halved.
constexpr Codes fp4_codes(int scale_columns, int per_byte = 1) {
  return {kE2m1Zero, -12, 12, scale_columns, false, false, per_byte};
}

// A byte with the exponent of the scale, and 16 bytes of nibbles.
struct MXFP4 {
  static constexpr Type kType = Type::mxfp4;
  static constexpr Codes kCodes = fp4_codes(kGroup);

  static TF_INLINE void decode(const Block& block, auto emit) {
    CodeGroup group;
    split_nibbles(block.words<4>(1), group);
    look_up_codes(kE2m1, group);
    const I exponent = (I)(block.word(0) & 0xff);
    const I subnormal = (exponent + 1) << 21;
    group.scales[0] = (F)(exponent < 2 ? subnormal : (exponent - 1) << 23);
    emit(group);
  }
};

// Returns half the magnitude of the FP8 number in each lane's low byte.
TF_INLINE F half_of_e4m3(U words) {
  const I code = (I)(words & 0x7f);
  return code < 8 ? to_float(code) * 0x1p-10f : (F)((code << 20) + (119 << 23));
}

// Four FP8 scales, and 8 bytes for each, which hold 8 columns in their low nibbles and then 8 in
// their high ones.
struct NVFP4 {
  static constexpr Type kType = Type::nvfp4;
  static constexpr Codes kCodes = fp4_codes(16);

  static TF_INLINE void decode(const Block& block, auto emit) {
    const Words<1> scales = block.words<1>(0);
    for (int g = 0; g < 2; ++g) {
      const Words<4> stored = block.words<4>(4 + 16 * g);
      CodeGroup group;
      TF_UNROLL
      for (int i = 0; i < kGroupSteps; ++i)
        group.steps[i] = byte_fields(stored[i / 4 * 2 + i % 2], i / 2 % 2 * 4, 4);
      look_up_codes(kE2m1, group);
      for (int part = 0; part < 2; ++part) {
        const U code = scales.field(2 * g + part, 8);
        const F scale = code == 0x7f ? F{} : half_of_e4m3(code);  // GGUF reads FP8's NaN as 0
        group.scales[part] = with_global_scale(block.w, scale);
      }
      emit(group);
    }
  }
};

}  // namespace
}  // namespace tightfit

// Decoders of the safetensors types that have no kernels of their own: MLX's 2, 3, 5 and 6 bits,
// and NVFP4. A row is one stream of bits, and its scales are in a table. A block is 32 columns.
#pragma once

#include "table_quants.h"

namespace tightfit {
namespace {

// Sets a group's codes from a stream of `Bits`-bit fields.
template <int Bits>
TF_INLINE void take_stream(const Block& block, CodeGroup& group) {
  const Words<Bits> stream = block.words<Bits>(0);
  TF_UNROLL
  for (int i = 0; i < kGroupSteps; ++i) {
    if constexpr (8 % Bits == 0) {
      group.steps[i] = byte_fields(stream[i * Bits / 8], i * Bits % 8, Bits);
    } else {
      const int word = 4 * Bits * i / 32, bit = 4 * Bits * i % 32;
      U four = stream[word] >> bit;
      if (bit + 4 * Bits > 32) four |= stream[word + 1] << (32 - bit);
      // Two codes move to each half of the word, and then one to each byte.
      constexpr std::uint32_t kPair = (1 << 2 * Bits) - 1, kCode = ((1 << Bits) - 1) * 0x10001;
      const U pairs = (four & kPair) | (four << (16 - 2 * Bits) & kPair << 16);
      group.steps[i] = (pairs & kCode) | (pairs << (8 - Bits) & kCode << 8);
    }
  }
}

TF_INLINE F load_numbers(Type type, LanePointers lines, Size index) {
  if (type == Type::f16) return lines.f16(2 * index);
  return (F)(type == Type::bf16 ? lines.half_word(2 * index) << 16 : lines.word(4 * index));
}

// value = code * scale + bias
template <Type T>
struct Affine {
  static constexpr Type kType = T;
  static constexpr int kBits = bits_of(T);
  static constexpr Codes kCodes{0, 0, (1 << kBits) - 1, kGroup, true, false, kBits == 2 ? 4 : 1};

  static TF_INLINE void decode(const Block& block, auto emit) {
    const Matrix& w = block.w;
    const Size index = std::uint32_t(block.column) / std::uint32_t(w.group);
    CodeGroup group;
    take_stream<kBits>(block, group);
    group.scales[0] = load_numbers(w.scale_type, {block.scale_lines, 0}, index);
    group.shifts[0] = load_numbers(w.scale_type, {block.scale_lines, w.offsets - w.scales}, index);
    emit(group);
  }
};

// FP4 codes with an FP8 scale for each 16 columns.
struct E2m1By16 {
  static constexpr Type kType = Type::e2m1_by_16;
  static constexpr Codes kCodes = fp4_codes(16, 2);

  static TF_INLINE void decode(const Block& block, auto emit) {
    CodeGroup group;
    take_stream<4>(block, group);
    look_up_codes(kE2m1, group);
    const U both = LanePointers{block.scale_lines, 0}.half_word(block.column / 16);
    for (int part = 0; part < 2; ++part) {
      const U code = both >> 8 * part;
      const F scale = (F)((U)half_of_e4m3(code) | (code & 0x80) << 24);
      group.scales[part] = with_global_scale(block.w, scale);
    }
    emit(group);
  }
};

}  // namespace
}  // namespace tightfit

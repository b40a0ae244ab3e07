// Decoders of GGUF's I-quants of 1 to 3 bits. A block has 256 columns, and each 4 or 8 of them are
// one entry of the type's grid, which the matrix's `codebook` holds. Every block but IQ1_M's starts
// with an f16 scale.
#pragma once

#include "block.h"

namespace tightfit {
namespace {

constexpr Codes grid_codes(int largest, int scale_columns) {
  return {Codebook::kZero, -largest, largest, scale_columns};
}

// Sets a group's codes from its four entries of 8 weights, or its eight of 4, and from a word whose
// bits say which columns are negative. `index_of(n)` gives the place of entry n in the grid.
template <int Width>
TF_INLINE void look_up_signed(const Block& block, auto index_of, U signs, CodeGroup& group) {
  const Codebook& codebook = *block.w.codebook;
  TF_UNROLL
  for (int n = 0; n < kGroup / Width; ++n) {
    const U entry = gather(codebook.entries, index_of(n));
    TF_UNROLL
    for (int nibble = 0; nibble < Width / 4; ++nibble) {
      const int step = n * Width / 4 + nibble;
      const U values = Width == 4 ? entry : byte_fields(entry, 4 * nibble, 4);
      group.steps[step] = look_up(codebook.codes, values | spread_bits(signs, 4 * step, 3));
    }
  }
}

// Some types store seven signs of each eight. The last makes the number of negative weights even.
TF_INLINE U with_eighth_signs(U bytes) {
  U parity = bytes ^ bytes >> 4;
  parity ^= parity >> 2;
  parity ^= parity >> 1;
  return bytes | byte_fields(parity, 0, 1) << 7;
}

// Returns a group's signs from the low 28 bits of a word.
TF_INLINE U unpack_signs(U word) {
  return with_eighth_signs((word & 0x7f) | (word << 1 & 0x7f00) | (word << 2 & 0x7f0000) |
                           (word << 3 & 0x7f000000));
}

TF_INLINE F plus_half(U scale) { return to_float(scale) + 0.5f; }
TF_INLINE F odd(U scale) { return to_float(2 * scale + 1); }

// For each group, 4 bytes of entries and a word of signs, whose top nibble is the scale.
struct IQ2_XXS {
  static constexpr Type kType = Type::iq2_xxs;
  static constexpr Codes kCodes = grid_codes(43, kGroup);

  static TF_INLINE void decode(const Block& block, auto emit) {
    const F scale = block.f16(0);
    const Words<16> stored = block.words<16>(2);
    for (int g = 0; g < 8; ++g) {
      const Words<1> entries{stored[2 * g]};
      const U last = stored[2 * g + 1];
      CodeGroup group;
      look_up_signed<8>(
          block, [&](int n) { return entries.field(n, 8); }, unpack_signs(last), group);
      group.scales[0] = scale * plus_half(last >> 28) * 0.25f;
      emit(group);
    }
  }
};

// For each 8 columns, 9 bits of entry and 7 of signs. Then a 4-bit scale for each 16.
struct IQ2_XS {
  static constexpr Type kType = Type::iq2_xs;
  static constexpr Codes kCodes = grid_codes(43, 16);

  static TF_INLINE void decode(const Block& block, auto emit) {
    const F scale = block.f16(0);
    const Words<16> stored = block.words<16>(2);
    const Words<2> scales = block.words<2>(66);
    for (int g = 0; g < 8; ++g) {
      const Words<2> pairs{stored[2 * g], stored[2 * g + 1]};
      U signs{};
      for (int n = 0; n < 4; ++n) signs |= pairs.field(n, 16) >> 9 << 8 * n;
      CodeGroup group;
      look_up_signed<8>(
          block, [&](int n) { return pairs.field(n, 16) & 511; }, with_eighth_signs(signs), group);
      for (int part = 0; part < 2; ++part)
        group.scales[part] = scale * plus_half(scales.field(2 * g + part, 4)) * 0.25f;
      emit(group);
    }
  }
};

// The low bytes of 32 entries; 32 bytes of signs; the entries' top two bits; and a 4-bit scale for
// each 16 columns.
struct IQ2_S {
  static constexpr Type kType = Type::iq2_s;
  static constexpr Codes kCodes = grid_codes(43, 16);

  static TF_INLINE void decode(const Block& block, auto emit) {
    const F scale = block.f16(0);
    const Words<8> entries = block.words<8>(2), signs = block.words<8>(34);
    const Words<4> tail = block.words<4>(66);
    for (int g = 0; g < 8; ++g) {
      const Words<1> low{entries[g]}, top{tail.field(g, 8)}, scales{tail.field(8 + g, 8)};
      CodeGroup group;
      look_up_signed<8>(
          block, [&](int n) { return low.field(n, 8) | top.field(n, 2) << 8; }, signs[g], group);
      for (int part = 0; part < 2; ++part)
        group.scales[part] = scale * plus_half(scales.field(part, 4)) * 0.25f;
      emit(group);
    }
  }
};

// 64 bytes of entries. Then for each group a word of signs, whose top nibble is the scale.
struct IQ3_XXS {
  static constexpr Type kType = Type::iq3_xxs;
  static constexpr Codes kCodes = grid_codes(62, kGroup);

  static TF_INLINE void decode(const Block& block, auto emit) {
    const F scale = block.f16(0);
    const Words<16> entries = block.words<16>(2);
    const Words<8> signs = block.words<8>(66);
    for (int g = 0; g < 8; ++g) {
      const Words<2> own{entries[2 * g], entries[2 * g + 1]};
      CodeGroup group;
      look_up_signed<4>(
          block, [&](int n) { return own.field(n, 8); }, unpack_signs(signs[g]), group);
      group.scales[0] = scale * plus_half(signs[g] >> 28) * 0.5f;
      emit(group);
    }
  }
};

// The low bytes of 64 entries; their ninth bits; 32 bytes of signs; and eight 4-bit scales.
struct IQ3_S {
  static constexpr Type kType = Type::iq3_s;
  static constexpr Codes kCodes = grid_codes(15, kGroup);

  static TF_INLINE void decode(const Block& block, auto emit) {
    const F scale = block.f16(0);
    const Words<16> entries = block.words<16>(2);
    const Words<2> ninth_bits = block.words<2>(66);
    const Words<8> signs = block.words<8>(74);
    const Words<1> scales = block.words<1>(106);
    for (int g = 0; g < 8; ++g) {
      const Words<2> low{entries[2 * g], entries[2 * g + 1]};
      const Words<1> top{ninth_bits.field(g, 8)};
      CodeGroup group;
      look_up_signed<4>(
          block, [&](int n) { return low.field(n, 8) | top.field(n, 1) << 8; }, signs[g], group);
      group.scales[0] = scale * odd(scales.field(g, 4));
      emit(group);
    }
  }
};

// An IQ1 weight is -1, 0 or 1, plus or minus an eighth. Its code counts eighths from -9.
constexpr Codes iq1_codes(int scale_columns) { return {9, -9, 9, scale_columns}; }

// Sets the codes of a group's entry `n`. `minus` is 1 if the eighth is subtracted.
TF_INLINE void look_up_iq1(const Block& block, int n, U index, U minus, CodeGroup& group) {
  const U entry = gather(block.w.codebook->entries, index);
  const U eighths = (minus - 1) & in_each_byte(2);
  group.steps[2 * n] = (entry << 3 & in_each_byte(24)) | eighths;
  group.steps[2 * n + 1] = (entry >> 1 & in_each_byte(24)) | eighths;
}

// The low bytes of 32 entries. Then 16 bits for each group: the top three bits of its four entries,
// a 3-bit scale, and the sign of the eighth.
struct IQ1_S {
  static constexpr Type kType = Type::iq1_s;
  static constexpr Codes kCodes = iq1_codes(kGroup);

  static TF_INLINE void decode(const Block& block, auto emit) {
    const F scale = block.f16(0);
    const Words<8> entries = block.words<8>(2);
    const Words<4> tails = block.words<4>(34);
    for (int g = 0; g < 8; ++g) {
      const Words<1> low{entries[g]}, tail{tails.field(g, 16)};
      CodeGroup group;
      TF_UNROLL
      for (int n = 0; n < 4; ++n)
        look_up_iq1(block, n, low.field(n, 8) | tail.field(n, 3) << 8, tail[0] >> 15, group);
      group.scales[0] = scale * odd(tail.field(4, 3)) * 0.125f;
      emit(group);
    }
  }
};

// The low bytes of 32 entries; for each a nibble, with its top three bits and the sign of its
// eighth; and four times 16 bits, each with four 3-bit scales and a quarter of the block's f16.
struct IQ1_M {
  static constexpr Type kType = Type::iq1_m;
  static constexpr Codes kCodes = iq1_codes(16);

  static TF_INLINE void decode(const Block& block, auto emit) {
    const Words<8> entries = block.words<8>(0);
    const Words<4> nibbles = block.words<4>(32);
    const Words<2> scales = block.words<2>(48);
    U f16{};
    for (int quarter = 0; quarter < 4; ++quarter)
      f16 |= scales.field(quarter, 16) >> 12 << 4 * quarter;
    const F scale = from_f16(__builtin_convertvector(f16, Halves));
    for (int g = 0; g < 8; ++g) {
      const Words<1> low{entries[g]}, top{nibbles.field(g, 16)};
      const Words<1> own_scales{scales.field(g / 2, 16) >> g % 2 * 6};
      CodeGroup group;
      TF_UNROLL
      for (int n = 0; n < 4; ++n) {
        const U nibble = top.field(n, 4);
        look_up_iq1(block, n, low.field(n, 8) | (nibble & 7) << 8, nibble >> 3, group);
      }
      for (int part = 0; part < 2; ++part)
        group.scales[part] = scale * odd(own_scales.field(part, 3)) * 0.125f;
      emit(group);
    }
  }
};

}  // namespace
}  // namespace tightfit

// Decoders of GGUF's I-quants of 1 to 3 bits. A block has 256 columns, and each 4 or 8 of them are
// one entry of the matrix's `grid`. Every block but IQ1_M's starts with an f16 scale.
#pragma once

#include "block.h"

namespace tightfit {
namespace {

constexpr int kGridGroups = 8;  // in a block

// The numbers of a block's entries, each of which is `Width` weights. They are all found before any
// is used, because most instruction sets must read them back from memory one at a time.
template <int Width>
struct Entries {
  static constexpr int kInGroup = kGroup / Width;
  alignas(kVectorBytes) std::uint32_t numbers[kGridGroups * kInGroup][kLanes];

  TF_INLINE explicit Entries(auto number_of) {
    TF_UNROLL
    for (int n = 0; n < kGridGroups * kInGroup; ++n) store(numbers[n], number_of(n));
  }

  // Returns group `g`, with the grid's values as its steps.
  TF_INLINE CodeGroup look_up(const Block& block, int g) const {
    CodeGroup group;
    TF_UNROLL
    for (int n = 0; n < kInGroup; ++n) {
      if constexpr (Width == 4) {
        group.steps[n] = gather_words(block.w.grid, numbers[g * kInGroup + n]);
      } else {
        const auto [first, second] = gather_pairs(block.w.grid, numbers[g * kInGroup + n]);
        group.steps[2 * n] = (U)first;
        group.steps[2 * n + 1] = (U)second;
      }
    }
    return group;
  }
};

// The grids of IQ2 and IQ3 hold magnitudes, and the signs are stored apart.
constexpr int kSignedZero = 64;
constexpr Codes signed_codes(int largest, int scale_columns) {
  return {kSignedZero, -largest, largest, scale_columns};
}

// Turns a group's magnitudes into codes. Bit k of `signs` says whether column k is negative.
TF_INLINE void apply_signs(U signs, CodeGroup& group) {
  // The product has a nibble's bits at the top of its four bytes. Bit 4 keeps each from being 0.
  const Words<2> nibbles{byte_fields(signs, 0, 4) | in_each_byte(16),
                         byte_fields(signs, 4, 4) | in_each_byte(16)};
  TF_UNROLL
  for (int i = 0; i < kGroupSteps; ++i) {
    const U negative = times(nibbles.field(i % 2 * 4 + i / 2, 8), 0x10204081);
    group.steps[i] = (U)((Bytes)with_signs(group.steps[i], negative) + kSignedZero);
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
  const U halves = (word & 0x3fff) | (word << 2 & 0x3fff0000);
  return with_eighth_signs(halves + (halves & 0x3f803f80));  // the sum moves those bits up by one
}

TF_INLINE F plus_half(U scale) { return to_float(scale) + 0.5f; }
TF_INLINE F odd(U scale) { return to_float(2 * scale + 1); }

// For each group, 4 bytes of entries and a word of signs, whose top nibble is the scale.
struct IQ2_XXS {
  static constexpr Type kType = Type::iq2_xxs;
  static constexpr Codes kCodes = signed_codes(43, kGroup);

  static TF_INLINE void decode(const Block& block, auto emit) {
    const F scale = block.f16(0);
    const Words<16> stored = block.words<16>(2);
    const Entries<8> entries([&](int n) { return stored.field(n / 4 * 8 + n % 4, 8); });
    for (int g = 0; g < kGridGroups; ++g) {
      CodeGroup group = entries.look_up(block, g);
      apply_signs(unpack_signs(stored[2 * g + 1]), group);
      group.scales[0] = scale * plus_half(stored[2 * g + 1] >> 28) * 0.25f;
      emit(group);
    }
  }
};

// For each 8 columns, 9 bits of entry and 7 of signs. Then a 4-bit scale for each 16.
struct IQ2_XS {
  static constexpr Type kType = Type::iq2_xs;
  static constexpr Codes kCodes = signed_codes(43, 16);

  static TF_INLINE void decode(const Block& block, auto emit) {
    const F scale = block.f16(0);
    const Words<16> stored = block.words<16>(2);
    const Words<2> scales = block.words<2>(66);
    const Entries<8> entries([&](int n) { return stored[n / 2] >> n % 2 * 16 & 511; });
    const auto two_signs = [](U word) { return (word >> 9 & 0x7f) | (word >> 17 & 0x7f00); };
    for (int g = 0; g < kGridGroups; ++g) {
      CodeGroup group = entries.look_up(block, g);
      const U signs = two_signs(stored[2 * g]) | two_signs(stored[2 * g + 1]) << 16;
      apply_signs(with_eighth_signs(signs), group);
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
  static constexpr Codes kCodes = signed_codes(43, 16);

  static TF_INLINE void decode(const Block& block, auto emit) {
    const F scale = block.f16(0);
    const Words<8> low = block.words<8>(2), signs = block.words<8>(34);
    const Words<4> tail = block.words<4>(66);
    const Entries<8> entries([&](int n) { return low.field(n, 8) | tail.field_at(n, 2, 8); });
    for (int g = 0; g < kGridGroups; ++g) {
      CodeGroup group = entries.look_up(block, g);
      apply_signs(signs[g], group);
      for (int part = 0; part < 2; ++part)
        group.scales[part] = scale * plus_half(tail.field(16 + 2 * g + part, 4)) * 0.25f;
      emit(group);
    }
  }
};

// 64 bytes of entries. Then for each group a word of signs, whose top nibble is the scale.
struct IQ3_XXS {
  static constexpr Type kType = Type::iq3_xxs;
  static constexpr Codes kCodes = signed_codes(62, kGroup);

  static TF_INLINE void decode(const Block& block, auto emit) {
    const F scale = block.f16(0);
    const Words<16> stored = block.words<16>(2);
    const Words<8> signs = block.words<8>(66);
    const Entries<4> entries([&](int n) { return stored.field(n, 8); });
    for (int g = 0; g < kGridGroups; ++g) {
      CodeGroup group = entries.look_up(block, g);
      apply_signs(unpack_signs(signs[g]), group);
      group.scales[0] = scale * plus_half(signs[g] >> 28) * 0.5f;
      emit(group);
    }
  }
};

// The low bytes of 64 entries; their ninth bits; 32 bytes of signs; and eight 4-bit scales.
struct IQ3_S {
  static constexpr Type kType = Type::iq3_s;
  static constexpr Codes kCodes = signed_codes(15, kGroup);

  static TF_INLINE void decode(const Block& block, auto emit) {
    const F scale = block.f16(0);
    const Words<16> low = block.words<16>(2);
    const Words<2> top = block.words<2>(66);
    const Words<8> signs = block.words<8>(74);
    const Words<1> scales = block.words<1>(106);
    const Entries<4> entries([&](int n) { return low.field(n, 8) | top.field_at(n, 1, 8); });
    for (int g = 0; g < kGridGroups; ++g) {
      CodeGroup group = entries.look_up(block, g);
      apply_signs(signs[g], group);
      group.scales[0] = scale * odd(scales.field(g, 4));
      emit(group);
    }
  }
};

// An IQ1 weight is -1, 0 or 1, plus or minus an eighth. Its grid and its codes count in eighths.
constexpr Codes iq1_codes(int scale_columns) { return {9, -9, 9, scale_columns}; }

// Turns the values of a group's entry `n` into codes. `minus` is 1 if the eighth is subtracted.
TF_INLINE void add_eighth(int n, U minus, CodeGroup& group) {
  const Bytes added = (Bytes)(in_each_byte(8) | ((minus - 1) & in_each_byte(2)));
  for (int i = 2 * n; i < 2 * n + 2; ++i) group.steps[i] = (U)((Bytes)group.steps[i] + added);
}

// The low bytes of 32 entries. Then 16 bits for each group: the top three bits of its four entries,
// a 3-bit scale, and the sign of the eighth.
struct IQ1_S {
  static constexpr Type kType = Type::iq1_s;
  static constexpr Codes kCodes = iq1_codes(kGroup);

  static TF_INLINE void decode(const Block& block, auto emit) {
    const F scale = block.f16(0);
    const Words<8> low = block.words<8>(2);
    const Words<4> tails = block.words<4>(34);
    const Entries<8> entries([&](int n) {
      return low.field(n, 8) | move_bits(tails[n / 8], n / 4 % 2 * 16 + n % 4 * 3, 3, 8);
    });
    for (int g = 0; g < kGridGroups; ++g) {
      const U tail = tails.field(g, 16);
      CodeGroup group = entries.look_up(block, g);
      TF_UNROLL
      for (int n = 0; n < 4; ++n) add_eighth(n, tail >> 15, group);
      group.scales[0] = scale * odd(tail >> 12 & 7) * 0.125f;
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
    const Words<8> low = block.words<8>(0);
    const Words<4> nibbles = block.words<4>(32);
    const Words<2> scales = block.words<2>(48);
    U f16{};
    for (int quarter = 0; quarter < 4; ++quarter)
      f16 |= scales.field(quarter, 16) >> 12 << 4 * quarter;
    const F scale = from_f16(__builtin_convertvector(f16, Halves));
    const Entries<8> entries(
        [&](int n) { return low.field(n, 8) | move_bits(nibbles[n / 8], n % 8 * 4, 3, 8); });
    for (int g = 0; g < kGridGroups; ++g) {
      const U own_nibbles = nibbles.field(g, 16);
      const U own_scales = scales.field(g / 2, 16) >> g % 2 * 6;
      CodeGroup group = entries.look_up(block, g);
      TF_UNROLL
      for (int n = 0; n < 4; ++n) add_eighth(n, own_nibbles >> (4 * n + 3) & 1, group);
      for (int part = 0; part < 2; ++part)
        group.scales[part] = scale * odd(own_scales >> 3 * part & 7) * 0.125f;
      emit(group);
    }
  }
};

}  // namespace
}  // namespace tightfit

// What the decoders of block types share.
//
// A decoder works on kLanes blocks at once, one in each lane, and usually one from each of kLanes
// rows. It therefore reads like scalar code on 32-bit words, and is the same for every instruction
// set. It has:
//
//     kType     its weight type
//     kCodes    the range of its codes, and how they are scaled
//     decode    a function that calls `emit` with each `CodeGroup` of a block in turn
#pragma once

#include "../load_weights.h"

namespace tightfit {
namespace {

constexpr int kGroupSteps = kGroup / 4;  // a step multiplies four columns, which fill a word

// What a decoder's codes are. A weight is (code - zero) * scale + shift.
struct Codes {
  int zero;
  int lowest, highest;  // of code - zero
  int scale_columns = kGroup;
  bool shifted = false;
  bool exact_bytes = false;  // whether they are for `dot_bytes`, which takes any int8 input
  int per_byte = 1;          // stored codes in a byte, if they are neighbours. See `column_of`.
};

// 32 columns of each lane's row, with one code in each byte.
struct CodeGroup {
  U steps[kGroupSteps];
  F scales[2], shifts[2];  // the second of each is for columns 16 to 31, if they have their own
};

// Returns which column of a group is in this byte of this step. Where a stored byte holds
// neighbouring codes, a step takes one from each byte, and the input is reordered to match.
constexpr int column_of(const Codes& codes, int step, int byte) {
  return (step / codes.per_byte * 4 + byte) * codes.per_byte + step % codes.per_byte;
}

constexpr std::uint32_t in_each_byte(std::uint32_t value) { return value * 0x01010101; }

// Returns the field of `count` bits that starts at bit `first` of each byte.
TF_INLINE U byte_fields(U words, int first, int count) {
  return words >> first & in_each_byte((1 << count) - 1);
}

// Returns bits [first, first + count) of a word, moved to bit `to`.
TF_INLINE U move_bits(U words, int first, int count, int to) {
  return (first < to ? words << (to - first) : words >> (first - to)) & ((1u << count) - 1) << to;
}

// Moves bits [first, first + 4) of a word to bit `to` of its four bytes.
TF_INLINE U spread_bits(U words, int first, int to) {
  return times(words >> first & 15, 0x00204081u << to) & in_each_byte(1 << to);
}

TF_INLINE F to_float(U value) { return to_float((I)value); }
TF_INLINE U look_up(const Byte (&table)[16], U bytes) { return (U)look_up(table, (I)bytes); }

// Consecutive 32-bit words of each lane's block.
template <int Count>
struct Words {
  U words[Count];

  TF_INLINE U operator[](int index) const { return words[index]; }

  // Returns field number `index`, where they are `bits` wide and none crosses a word.
  TF_INLINE U field(unsigned index, unsigned bits) const {
    return words[index * bits / 32] >> index * bits % 32 & ((1u << bits) - 1);
  }

  // The same, moved to bit `to`.
  TF_INLINE U field_at(unsigned index, unsigned bits, int to) const {
    return move_bits(words[index * bits / 32], index * bits % 32, bits, to);
  }
};

// A place in each lane's row.
struct LanePointers {
  const Byte* const* rows;  // [kLanes]
  Size start;

  template <class T, class Vector>
  TF_INLINE Vector each(Size offset) const {
    return vector_of<Vector>([&](int lane) { return load<T>(rows[lane] + start + offset); });
  }

  TF_INLINE U word(Size offset) const { return each<std::uint32_t, U>(offset); }
  TF_INLINE U half_word(Size offset) const { return each<std::uint16_t, U>(offset); }
  TF_INLINE U byte(Size offset) const { return each<Byte, U>(offset); }
  TF_INLINE F f16(Size offset) const { return from_f16(each<std::uint16_t, Halves>(offset)); }

  template <int Count>
  TF_INLINE Words<Count> words(Size offset) const {
    Words<Count> found;
    constexpr int kInFours = Count / 4 * 4;
    TF_UNROLL
    for (int first = 0; first < kInFours; first += 4) {
      I m[4];
      TF_UNROLL
      for (int i = 0; i < 4; ++i) m[i] = load_quads(rows + i, start + offset + 4 * first);
      transpose_quads(m);
      TF_UNROLL
      for (int i = 0; i < 4; ++i) found.words[first + i] = (U)m[i];
    }
    TF_UNROLL
    for (int i = kInFours; i < Count; ++i) found.words[i] = word(offset + 4 * i);
    return found;
  }
};

// One block of each lane. For types whose scales are in tables, also where those are.
struct Block : LanePointers {
  const Matrix& w;
  const Byte* const* scale_lines;  // [kLanes]
  Size column;                     // the first, counted from where `scale_lines` point
};

// Sets a group's steps from 16 bytes that hold columns 0 to 15 in their low nibbles, and the rest
// in their high ones.
TF_INLINE void split_nibbles(const Words<4>& stored, CodeGroup& group) {
  TF_UNROLL
  for (int i = 0; i < 4; ++i) {
    group.steps[i] = byte_fields(stored[i], 0, 4);
    group.steps[i + 4] = byte_fields(stored[i], 4, 4);
  }
}

// Replaces each 4-bit code by its entry in a table.
TF_INLINE void look_up_codes(const Byte (&table)[16], CodeGroup& group) {
  TF_UNROLL
  for (U& step : group.steps) step = look_up(table, step);
}

}  // namespace
}  // namespace tightfit

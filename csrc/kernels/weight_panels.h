// Panels for the prefill matmul: cache-sized parts of a weight, transposed. A lane is one output,
// and holds the 32 bits that one step multiplies: a float, two bfloat16s or four bytes.
#pragma once

#include "load_weights.h"
#include "paired_tile.h"
#include "prepare_input.h"

namespace tightfit {
namespace {

// Float weights, widened to float32 or, with Pairs, left as they are.
template <bool Pairs>
struct FloatPanel {
  static constexpr int kVectors = kFloatTileVectors, kTokens = kFloatTileTokens;
  static constexpr Size kSteps = 512, kStepColumns = Pairs ? 2 : 1, kDepth = kSteps * kStepColumns;

  I steps[kSteps][kVectors];
  Size start, count;

  void pack(const Matrix& w, Size first, Size end, Size column) {
    start = column / kStepColumns;
    count = lesser(kDepth, w.columns - column) / kStepColumns;
    if constexpr (Pairs) return pack_as<Type::bf16>(w, first, end);
    if (w.type == Type::e4m3) return pack_as<Type::e4m3>(w, first, end);
    with_float_type(w.type, [&](auto type) { pack_as<type()>(w, first, end); });
  }

  template <Type T>
  void pack_as(const Matrix& w, Size first, Size end) {
    const StoredRows stored(w);
    for (int v = 0; v < kVectors; ++v) {
      F scales{};
      for (Size step = 0, group_end = 0; step < count; step += kLanes) {
        const Size column = (start + step) * kStepColumns;
        if (T == Type::e4m3 && column >= group_end) {
          scales = e4m3_scales(w, first + v * kLanes, end, column / w.group);
          group_end = round_up(column + 1, w.group);
        }
        I m[kLanes];
        load_transposed(m, first + v * kLanes, end, [&](Size n) {
          const Byte* from = stored.row(n) + column * bits_of(T) / 8;
          return Pairs ? load_words(from, stored.end) : (I)load_floats<T>(from, stored.end);
        });
        TF_UNROLL
        for (int i = 0; i < kLanes; ++i)
          steps[step + i][v] = T == Type::e4m3 ? (I)((F)m[i] * scales) : m[i];
      }
    }
  }

  static F e4m3_scales(const Matrix& w, Size first, Size end, Size group) {
    const Size line_bytes = w.line_bytes();
    F scales{};
    for (int i = 0; i < kLanes; ++i) {
      const Byte* line = w.scales + w.line_of(lesser(first + i, end - 1)) * line_bytes;
      scales[i] = load_number(w.scale_type, line, group);
    }
    return scales * kE4m3Factor;
  }

  template <int Tokens>
  TF_INLINE void multiply(const Row* rows, F (&sums)[Tokens][kVectors]) const {
    for (Size step = 0; step < count; ++step) {
      TF_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        const Byte* x = rows[t].input + 4 * (start + step);
        TF_UNROLL
        for (int v = 0; v < kVectors; ++v) {
#ifdef TF_BF16_PAIRS
          if constexpr (Pairs)
            sums[t][v] = dot_pairs(sums[t][v], steps[step][v], splat(load<std::int32_t>(x)));
#endif
          if constexpr (!Pairs)
            sums[t][v] = fma((F)steps[step][v], splat(load<float>(x)), sums[t][v]);
        }
      }
    }
  }
};

// Integer weights, one code a byte. A group is eight steps in integers, then one in floats.
// i8 stands for u8 too.
template <Type T>
struct IntegerPanel {
  static constexpr bool Nibbles = bits_of(T) == 4;
  static constexpr int kVectors = kIntegerTileVectors, kTokens = kIntegerTileTokens;
  static constexpr int kGroupSteps = kGroup / 4;
  static constexpr int kRounds = T == Type::e2m1 && kNarrowSums ? 2 : 1;  // in a group
  static constexpr Size kDepth = 1024, kGroups = kDepth / kGroup;

  I steps[kGroups * kGroupSteps][kVectors];
  F scales[kGroups][kVectors], shifts[kGroups][kVectors];
  Size start, count, columns;  // the first two in groups
  bool shifted;

  void pack(const Matrix& w, Size first, Size end, Size column) {
    constexpr int kWordSteps = Nibbles ? 2 : 1;
    const StoredRows stored(w);
    const I flip = byte_flip(w.type);
    columns = w.columns, shifted = w.offsets;
    start = column / kGroup;
    count = lesser(kDepth, columns - column) / kGroup;
    for (int v = 0; v < kVectors; ++v) {
      I m[kLanes];
      for (Size step = 0; step < count * kGroupSteps; step += kWordSteps * kLanes) {
        const Size offset = (column + 4 * step) / kWordSteps;
        load_transposed(m, first + v * kLanes, end,
                        [&](Size n) { return load_words(stored.row(n) + offset, stored.end); });
        TF_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          steps[step + kWordSteps * i][v] = Nibbles ? low_nibbles<T>(m[i]) : m[i] ^ flip;
          if constexpr (Nibbles) steps[step + 2 * i + 1][v] = high_nibbles<T>(m[i]);
        }
      }
#ifdef TF_BYTE_MATRICES
      for (Size step = 0; step < count * kGroupSteps; step += kGroupSteps)
        for (int i = 0; i < kGroupSteps; i += 2)
          pair_steps(steps[step + step_at(i)][v], steps[step + step_at(i + 1)][v]);
#endif
      pack_numbers(w, w.scales, first + v * kLanes, end, scales, v);
      if (!shifted) continue;
      pack_numbers(w, w.offsets, first + v * kLanes, end, shifts, v);
      for (Size g = 0; g < count; ++g) shifts[g][v] = shift_of(w, scales[g][v], shifts[g][v]);
    }
  }

  void pack_numbers(const Matrix& w, const Byte* data, Size first, Size end,
                    F (&to)[kGroups][kVectors], int v) {
    const auto pack_as = [&](auto type) {
      const Scales<type()> source(w, data);
      for (Size group = 0; group < count; group += kLanes) {
        I m[kLanes];
        load_transposed(m, first, end,
                        [&](Size n) { return source.load(source.row(n), start + group); });
        for (int i = 0; i < kLanes; ++i) to[group + i][v] = (F)m[i];
      }
    };
    with_scale_type<T>(w, pack_as);
  }

  // Where a group's codes begin in a prepared row, and each step's among them.
  static TF_INLINE Size group_offset(Size group) {
    constexpr Size kShared = Nibbles ? 2 * kVectorBytes / kGroup : 1;
    return group / kShared * kShared * kGroup + group % kShared * kGroup / 2;
  }
  static constexpr Size step_offset(int step) {
    return Nibbles ? step / 2 * 4 + step % 2 * kVectorBytes : step * 4;
  }

#ifdef TF_BYTE_MATRICES
  // Returns the step that meets word `index` of a group's codes in a prepared row.
  static constexpr int step_at(int index) { return Nibbles ? index % 4 * 2 + index / 4 : index; }

  template <int Tokens>
  TF_INLINE void multiply(const Row* rows, F (&sums)[Tokens][kVectors]) const {
    const Int8RowLayout at(columns);
    PairedTile<Tokens, kVectors> tile{rows};
    for (Size g = 0, group = start; g < count; ++g, ++group) {
      tile.template add_products<kGroupSteps>(
          [&](int index, int v) { return steps[g * kGroupSteps + step_at(index)][v]; },
          [&](int v) { return scales[g][v]; }, group_offset(group), at.scales + 4 * group, Nibbles,
          at.offsets + 4 * group);
    }
    for (Size g = 0; shifted && g < count; ++g)
      tile.add_shifts([&](int v) { return shifts[g][v]; }, at.sums + 4 * (start + g));
    tile.unpair(sums);
  }
#else
  template <int Tokens>
  TF_INLINE void multiply(const Row* rows, F (&sums)[Tokens][kVectors]) const {
    const Int8RowLayout at(columns);
    for (Size g = 0; g < count; ++g) {
      TF_UNROLL
      for (int round = 0; round < kRounds; ++round) add_round(rows, at, g, round, sums);
    }
    for (Size g = 0; shifted && g < count; ++g) {
      TF_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        const F total = splat(load<float>(rows[t].input + at.sums + 4 * (start + g)));
        TF_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[t][v] = fma(shifts[g][v], total, sums[t][v]);
      }
    }
  }

  template <int Tokens>
  TF_INLINE void add_round(const Row* rows, Int8RowLayout at, Size g, int round,
                           F (&sums)[Tokens][kVectors]) const {
    constexpr int kSteps = kGroupSteps / kRounds;
    const Size group = start + g, codes = group_offset(group);
    const auto offset = [&](int t) {
      return round ? I{} : splat(load<std::int32_t>(rows[t].input + at.offsets + 4 * group));
    };
    I dots[Tokens][kVectors];
    TF_UNROLL
    for (int t = 0; t < Tokens; ++t)
      for (I& dot : dots[t]) dot = Nibbles ? open_nibbles(offset(t)) : offset(t);
    TF_UNROLL
    for (int i = 0; i < kSteps; ++i) {
      const int step = round * kSteps + i;
      TF_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        const I x = splat(load<std::int32_t>(rows[t].input + codes + step_offset(step)));
        TF_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const I weights = steps[g * kGroupSteps + step][v];
          dots[t][v] =
              Nibbles ? dot_nibbles(dots[t][v], weights, x) : dot_bytes(dots[t][v], weights, x);
        }
      }
    }
    TF_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      const F scale = splat(load<float>(rows[t].input + at.scales + 4 * group));
      TF_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const I dot = Nibbles ? close_nibbles(dots[t][v], offset(t)) : dots[t][v];
        sums[t][v] = fma(to_float(dot), scales[g][v] * scale, sums[t][v]);
      }
    }
  }
#endif
};

}  // namespace
}  // namespace tightfit

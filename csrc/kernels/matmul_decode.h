// The matmul kernels for decode, where there are few tokens. Memory bandwidth is the limit, so the
// weights are read once, front to back. A vector holds neighbouring columns of one row, and its
// lanes are summed at the row's end.
#pragma once

#include "load_weights.h"
#include "prepare_input.h"

namespace tightfit {
namespace {

constexpr int kDecodeTokens = 4, kNibbleTokens = 8;  // in a tile
constexpr Size kPrefetchBytes = 4096;

template <Size Bytes>
TF_INLINE void prefetch_ahead(const Byte* from) {
  TF_UNROLL
  for (Size line = 0; line < Bytes; line += 64) __builtin_prefetch(from + kPrefetchBytes + line);
}

// FP8 is summed a group at a time, and each sum is scaled. Other floats are one group.
template <Type T, int Tokens>
void decode_float_tile(const Matrix& w, Size begin, Size end, const Row* rows) {
  constexpr bool kScaled = T == Type::e4m3;
  constexpr Size kBytes = bits_of(T) / 8, kStep = kScaled ? 128 : 32;
  constexpr int kChains = kStep / kLanes < 4 ? 2 : 4;
  const StoredRows stored(w);
  const Size columns = w.columns, group = kScaled ? w.group : columns, line_bytes = w.line_bytes();
  const Type scale_type = w.scale_type;
  for (Size n = begin; n < end; ++n) {
    const Byte *from = stored.row(n), *line = kScaled ? w.scales + w.line_of(n) * line_bytes : from;
    F totals[Tokens] = {};

    const auto add_group = [&](Size k, Size width, Size index) __attribute__((always_inline)) {
      F sums[Tokens][kChains] = {};
      const auto add = [&](F weights, Size k, int chain) __attribute__((always_inline)) {
        TF_UNROLL
        for (int t = 0; t < Tokens; ++t)
          sums[t][chain] = fma(weights, load<F>(rows[t].input + 4 * k), sums[t][chain]);
      };
      for (; width >= kStep; k += kStep, width -= kStep) {
        prefetch_ahead<kStep * kBytes>(from + k * kBytes);
        TF_UNROLL
        for (int v = 0; v < kStep / kLanes; v += 2) {
          const auto [first, second] = load_two<T>(from + (k + v * kLanes) * kBytes);
          add(first, k + v * kLanes, v % kChains);
          add(second, k + (v + 1) * kLanes, (v + 1) % kChains);
        }
      }
      for (; width > 0; k += kLanes, width -= kLanes)
        add(keep_first(load_floats<T>(from + k * kBytes, stored.end), width), k, 0);
      TF_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        TF_UNROLL
        for (int chain = 1; chain < kChains; ++chain) sums[t][0] += sums[t][chain];
        totals[t] = kScaled
                        ? fma(sums[t][0], splat(load_number(scale_type, line, index)), totals[t])
                        : sums[t][0];
      }
    };
    Size k = 0, index = 0;
    if (kScaled && group == kStep)  // the usual block, without loops inside
      for (; k + kStep <= columns; k += kStep) add_group(k, kStep, index++);
    for (; k < columns; k += group) add_group(k, lesser(group, columns - k), index++);
    TF_UNROLL
    for (int t = 0; t < Tokens; ++t)
      rows[t].output[n] = sum_lanes(totals[t]) * (kScaled ? kE4m3Factor : 1);
  }
}

// Adds one block of 4-bit codes. Each group's dot product comes out in a lane of its own.
template <Type T, int Tokens>
TF_INLINE void add_nibbles(I (&words)[4], F scales, const Row* rows, Size k, Int8RowLayout at,
                           F (&sums)[Tokens]) {
  constexpr int kRound = T == Type::e2m1 && kNarrowSums ? 4 : 8;  // steps before a sum may overflow
  transpose_quads(words);  // each group of the block into one lane
  I steps[8];
  TF_UNROLL
  for (int v = 0; v < 4; ++v)
    steps[2 * v] = low_nibbles<T>(words[v]), steps[2 * v + 1] = high_nibbles<T>(words[v]);
  TF_UNROLL
  for (int t = 0; t < Tokens; ++t) {
    const Byte *x = rows[t].input + k, *numbers = rows[t].input + k / kGroup * 4;
    I dots = load<I>(numbers + at.offsets);
    TF_UNROLL
    for (int first = 0; first < 8; first += kRound) {
      I open = open_nibbles(dots);
      TF_UNROLL
      for (int step = first; step < first + kRound; ++step)
        open = dot_nibbles(open, steps[step], load<I>(x + step * kVectorBytes));
      dots = close_nibbles(open, dots);
    }
    sums[t] = fma(to_float(dots), scales * load<F>(numbers + at.scales), sums[t]);
  }
}

// Adds one block of 8-bit codes. A group is spread over eight lanes.
template <int Tokens>
TF_INLINE void add_bytes(I (&words)[8], F scales, const Row* rows, Size k, Int8RowLayout at,
                         F (&sums)[Tokens]) {
  TF_UNROLL
  for (int t = 0; t < Tokens; ++t) {
    const Byte *x = rows[t].input + k, *numbers = rows[t].input + k / kGroup * 4;
    const F both = scales * load<F>(numbers + at.scales);
    F block = kByteZero ? both * to_float(load<I>(numbers + at.offsets)) : F{};
    TF_UNROLL
    for (int v = 0; v < 8; ++v) {
      const I dots = dot_bytes(I{}, words[v], load<I>(x + v * kVectorBytes));
      block = fma(to_float(dots), permute(both, (lane_numbers() + v * kLanes) / 8), block);
    }
    sums[t] += block;
  }
}

// i8 stands for u8 too.
template <Type T, Type ScaleType, int Tokens>
void decode_integer_tile(const Matrix& w, Size begin, Size end, const Row* rows) {
  constexpr bool Nibbles = bits_of(T) == 4;
  constexpr int kVectors = Nibbles ? 4 : 8;  // of codes in a block
  const StoredRows stored(w);
  const Scales<ScaleType> scales(w, w.scales), offsets(w, w.offsets);
  const Int8RowLayout at(w.columns);
  const Size columns = w.columns;
  const I flip = Nibbles ? I{} : byte_flip(w.type);
  const auto in_order = [](F numbers) {
    return Nibbles ? permute(numbers, group_of_lane()) : numbers;
  };

  for (Size n = begin; n < end; ++n) {
    const Byte *codes = stored.row(n), *row_scales = scales.row(n);
    const Byte* row_offsets = T != Type::e2m1 && w.offsets ? offsets.row(n) : nullptr;
    __builtin_prefetch(row_scales + kPrefetchBytes / 4);
    if (row_offsets) __builtin_prefetch(row_offsets + kPrefetchBytes / 4);
    F sums[Tokens] = {};

    const auto add_block = [&](Size k, auto whole) __attribute__((always_inline)) {
      const Size group = k / kGroup;
      const F weight_scales = scales.load(row_scales, group);
      if (row_offsets) {
        const F shifts = in_order(shift_of(w, weight_scales, offsets.load(row_offsets, group)));
        TF_UNROLL
        for (int t = 0; t < Tokens; ++t)
          sums[t] = fma(shifts, load<F>(rows[t].input + at.sums + 4 * group), sums[t]);
      }
      prefetch_ahead<kVectors * kVectorBytes>(codes);
      I words[kVectors];
      TF_UNROLL
      for (int v = 0; v < kVectors; ++v, codes += kVectorBytes)
        words[v] = (whole ? load<I>(codes) : load_words(codes, stored.end)) ^ flip;
      if constexpr (Nibbles) {
        add_nibbles<T>(words, in_order(weight_scales), rows, k, at, sums);
      } else {
        add_bytes(words, weight_scales, rows, k, at, sums);
      }
    };
    Size k = 0;
    for (; k + kBlock <= columns; k += kBlock) add_block(k, std::true_type{});
    if (k < columns) add_block(k, std::false_type{});
    TF_UNROLL
    for (int t = 0; t < Tokens; ++t) rows[t].output[n] = sum_lanes(sums[t]);
  }
}

// Runs a kernel on tiles of at most Most tokens. `kernel` returns the function for a tile's size.
template <int Most, class Kernel>
void decode_tiles(const Matrix& w, Size begin, Size end, const Row* rows, Size count,
                  Kernel kernel) {
  // Tokens past the first tile find their weights in the cache.
  const Size step = count <= Most ? end - begin : 16;
  for (Size n = begin; n < end; n += step) {
    in_tiles<Most>(count, [&](Size first, auto tokens) {
      kernel(tokens)(w, n, lesser(n + step, end), rows + first);
    });
  }
}

template <Type T>
void decode_floats(const Matrix& w, Size begin, Size end, const Row* rows, Size count) {
  decode_tiles<kDecodeTokens>(w, begin, end, rows, count,
                              [](auto tokens) { return &decode_float_tile<T, tokens()>; });
}

template <Type T>
void decode_integers(const Matrix& w, Size begin, Size end, const Row* rows, Size count) {
  constexpr int kMost = bits_of(T) == 4 ? kNibbleTokens : kDecodeTokens;
  decode_tiles<kMost>(w, begin, end, rows, count, [&](auto tokens) {
    constexpr int Tokens = tokens();
    return with_scale_type<T>(w, [](auto type) { return &decode_integer_tile<T, type(), Tokens>; });
  });
}

}  // namespace
}  // namespace tightfit

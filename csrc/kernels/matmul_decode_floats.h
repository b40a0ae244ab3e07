// The decode kernel for float weights. A register tile is several rows by several tokens, so each
// weight is widened once for all its tokens, and each input is loaded once for all its rows.
#pragma once

#include "matmul_decode.h"

namespace tightfit {
namespace {

// A segment is the columns that are summed in registers before they join a row's sum. It also ends
// where an FP8 scale does, and before a last, partial step.
constexpr Size kSegmentColumns = 512;

// Returns the end of the segment that begins at `start`, in a scale's group that ends at `limit`.
TF_INLINE Size segment_end(Size start, Size limit) {
  const Size columns = lesser(kSegmentColumns, limit - start);
  return start + (columns < kFloatStepColumns ? columns : columns & -kFloatStepColumns);
}

// Prefetches weights in the order in which they lie, which memory serves fastest.
struct PacedPrefetcher {
  const Byte* next;
  Size pace;  // bytes for each cache line that is multiplied

  // Returns one with which the tiles of a band fetch the next band, each an equal share.
  static PacedPrefetcher for_next_band(const StoredRows& stored, const Band& band) {
    if (band.is_last) return {stored.row(band.first), 0};
    const Size share = kBandRows * stored.stride / band.tiles;
    return {stored.row(band.first + kBandRows) + band.tile * share, ceil_div(64, band.tiles)};
  }

  // Call it for every `Bytes` that are multiplied.
  template <Size Bytes>
  TF_INLINE void advance() {
    TF_UNROLL
    for (Size line = 0; line < Bytes; line += 64, next += pace) __builtin_prefetch(next);
  }
};

// Copies the last weights of a row, which do not fill a step, and returns the copy.
[[gnu::noinline, gnu::cold]] const Byte* pad_with_zeros(const Byte* from, Size bytes, Byte* to,
                                                        Size padded_bytes) {
  std::memset(to, 0, padded_bytes);
  std::memcpy(to, from, bytes);
  return to;
}

// Adds the products of one step: the weights at `offset` in `rows`, and the inputs from column `k`.
template <Type T, int Rows, int Tokens>
TF_INLINE void add_float_step(const Byte* const (&rows)[Rows], Size offset,
                              const Byte* const (&inputs)[Tokens], Size k,
                              F (&sums)[Tokens][Rows]) {
  TF_UNROLL
  for (int half = 0; half < 2; ++half) {
    F weights[Rows];
    TF_UNROLL
    for (int r = 0; r < Rows; ++r) weights[r] = load_half_step<T>(rows[r] + offset, half);
    TF_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      const F x = in_register(load<F>(inputs[t] + 4 * (k + half * kLanes)));
      TF_UNROLL
      for (int r = 0; r < Rows; ++r) sums[t][r] = fma(weights[r], x, sums[t][r]);
    }
    // Loading the weights again is cheaper than the registers that would keep them.
    if constexpr (T == Type::bf16 && Tokens > 2) asm volatile("" ::: "memory");
  }
}

template <Type T, int Tokens>
[[gnu::noinline]] void add_float_band(const Matrix& w, const Band& band, const Row* tokens,
                                      BandSums* totals) {
  // Memory is the limit for so few tokens. They take whole rows, and prefetch only the next ones.
  constexpr bool kStreams = Tokens <= 2;
  constexpr int kRows = kStreams ? 4 : kFloatTileVectors;
  constexpr Size kBytes = bits_of(T) / 8, kStepBytes = kFloatStepColumns * kBytes;
  constexpr bool kScaled = T == Type::e4m3;
  const StoredRows stored(w);
  const Size columns = w.columns, group_columns = kScaled ? w.group : columns;
  const Size strip_columns = kStreams ? columns : kSegmentColumns;
  const Type scale_type = w.scale_type;
  PacedPrefetcher prefetcher = kStreams ? PacedPrefetcher{stored.row(band.first + kRows), 64}
                                        : PacedPrefetcher::for_next_band(stored, band);
  const Byte *inputs[Tokens], *scale_lines[kBandRows];
  for (int t = 0; t < Tokens; ++t) inputs[t] = tokens[t].input;
  for (int n = 0; kScaled && n < kBandRows; ++n)
    scale_lines[n] = w.scales + w.line_of(band.row(n)) * w.line_bytes();

  // Adds the segments that begin in a strip, for rows [n, n + kRows). Returns where the last ends.
  const auto add_strip = [&](Size n, Size k, Size strip_end, Size group) TF_INLINE_LAMBDA {
    const Byte* rows[kRows];
    for (int r = 0; r < kRows; ++r) rows[r] = stored.row(band.row(n + r));
    while (k < strip_end) {
      const Size group_end = lesser((group + 1) * group_columns, columns);
      const Size stop = segment_end(k, group_end);
      Size offset = k * kBytes;
      Byte padded[kRows][kStepBytes];
      if (stop - k < kFloatStepColumns) {
        TF_UNROLL
        for (int r = 0; r < kRows; ++r)
          rows[r] = pad_with_zeros(rows[r] + offset, (stop - k) * kBytes, padded[r], kStepBytes);
        offset = 0;
      }
      F sums[Tokens][kRows] = {};
      do {
        prefetcher.advance<kRows * kStepBytes>();
        add_float_step<T>(rows, offset, inputs, k, sums);
        offset += kStepBytes;
        k += kFloatStepColumns;
      } while (k < stop);
      TF_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const float scale =
            kScaled ? load_number(scale_type, scale_lines[n + r], group) * kE4m3Factor : 1;
        TF_UNROLL
        for (int t = 0; t < Tokens; ++t) {
          F& total = totals[t][n + r];
          total = kScaled ? fma(sums[t][r], splat(scale), total) : sums[t][r] + total;
        }
      }
      if (stop == group_end) ++group;
    }
    return k;
  };
  for (Size start = 0, stop = 0; start < columns; start = stop) {
    const Size group = kScaled ? start / group_columns : 0;
    for (Size n = 0; n < band.rows; n += kRows)
      stop = add_strip(n, start, lesser(start + strip_columns, columns), group);
  }
}

template <Type T>
void decode_floats(const Matrix& w, Size begin, Size end, const Row* rows, Size count) {
  // Widening FP8 takes more registers.
  constexpr int kTokens = T == Type::e4m3 ? 4 : kFloatTileTokens;
  decode_in_bands<kTokens>(w, begin, end, rows, count,
                           [](auto tokens) { return add_float_band<T, tokens()>; });
}

}  // namespace
}  // namespace tightfit

// The decode kernels for codes of 4 and 8 bits with a table of scales. A few tokens read the
// weights front to back, since memory is their limit. More take 4-bit codes in bands. Both ways add
// the same blocks in the same order.
#pragma once

#include "matmul_decode.h"
#include "prepare_input.h"

namespace tightfit {
namespace {

constexpr Size kPrefetchBytes = 4096;
constexpr Size kIntegerStripColumns = 2048;

template <Type T>
constexpr Size code_bytes(Size columns) {
  return bits_of(T) == 4 ? columns >> 1 : columns;
}

// kBlock columns of one row.
template <int Vectors>
struct WeightBlock {
  I words[Vectors];
  F scales;
};

// A row's next codes, and its first scale and offset.
struct IntegerRow {
  const Byte *codes, *scales, *offsets;
};

// Reads a matrix block by block. i8 stands for u8 too.
template <Type T, Type ScaleType>
struct IntegerWeights {
  static constexpr bool kNibbles = bits_of(T) == 4;
  static constexpr int kVectors = kNibbles ? 4 : 8;  // of stored codes in a block
  using Block = WeightBlock<kVectors>;

  const Matrix& w;
  const StoredRows stored{w};
  const Scales<ScaleType> scales{w, w.scales}, offsets{w, w.offsets};
  const Int8RowLayout input_layout{w.columns};
  const bool shifted = T != Type::e2m1 && w.offsets;
  const I flip = kNibbles ? I{} : byte_flip(w.type);

  TF_INLINE IntegerRow row(Size n) const {
    return {stored.row(n), scales.row(n), shifted ? offsets.row(n) : nullptr};
  }

  // Loads the block at column `k`, moves the row's `codes` past it, and passes its groups' shifts,
  // if any, to `add_shifts`. It is `whole` if the row has all of its columns.
  TF_INLINE Block load_block(IntegerRow& row, Size k, bool whole, auto add_shifts) const {
    const auto in_order = [](F numbers) {
      return kNibbles ? permute(numbers, group_of_lane()) : numbers;
    };
    Block block;
    const Size group = std::size_t(k) / kGroup;
    const F row_scales = scales.load(row.scales, group, whole);
    block.scales = in_order(row_scales);
    if (shifted)
      add_shifts(in_order(shift_of(w, row_scales, offsets.load(row.offsets, group, whole))));

    TF_UNROLL
    for (int v = 0; v < kVectors; ++v, row.codes += kVectorBytes)
      block.words[v] = (whole ? load<I>(row.codes) : load_words(row.codes, stored.end)) ^ flip;
    if constexpr (kNibbles) transpose_quads(block.words);  // each group of the block into one lane
    return block;
  }
};

// One block of a token's prepared input.
struct InputBlock {
  const Byte *codes, *numbers;
  Int8RowLayout at;

  TF_INLINE InputBlock(const Row& row, Size k, Int8RowLayout at)
      : codes(row.input + k), numbers(row.input + std::size_t(k) / kGroup * 4), at(at) {}

  TF_INLINE I step(int index) const { return load<I>(codes + index * kVectorBytes); }
  TF_INLINE F scales() const { return load<F>(numbers + at.scales); }
  TF_INLINE I offsets() const { return load<I>(numbers + at.offsets); }
  TF_INLINE F sums() const { return load<F>(numbers + at.sums); }
};

// Adds blocks of 4-bit codes. Each group's dot product comes out in a lane of its own.
template <Type T, int Rows, int Tokens>
TF_INLINE void add_nibbles(const WeightBlock<4> (&blocks)[Rows], auto input, auto sum) {
  constexpr int kRound = T == Type::e2m1 && kNarrowSums ? 4 : 8;  // steps before a sum may overflow
  I dots[Tokens][Rows], open[Tokens][Rows];
  TF_UNROLL
  for (int t = 0; t < Tokens; ++t)
    for (I& dot : dots[t]) dot = input(t).offsets();
  TF_UNROLL
  for (int step = 0; step < 8; ++step) {
    I codes[Rows];
    TF_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const I words = blocks[r].words[step / 2];
      codes[r] = step % 2 ? high_nibbles<T>(words) : low_nibbles<T>(words);
    }
    TF_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      const I x = Rows > 1 ? in_register(input(t).step(step)) : input(t).step(step);
      TF_UNROLL
      for (int r = 0; r < Rows; ++r) {
        if (step % kRound == 0) open[t][r] = open_nibbles(dots[t][r]);
        open[t][r] = dot_nibbles(open[t][r], codes[r], x);
        if ((step + 1) % kRound == 0) dots[t][r] = close_nibbles(open[t][r], dots[t][r]);
      }
    }
  }
  TF_UNROLL
  for (int t = 0; t < Tokens; ++t) {
    const F scales = input(t).scales();
    TF_UNROLL
    for (int r = 0; r < Rows; ++r)
      sum(t, r) = fma(to_float(dots[t][r]), blocks[r].scales * scales, sum(t, r));
  }
}

// Returns the products of a block of 8-bit codes. A group is spread over eight lanes.
TF_INLINE F multiply_bytes(const WeightBlock<8>& block, InputBlock input) {
  const F both = block.scales * input.scales();
  F products = kByteZero ? both * to_float(input.offsets()) : F{};
  TF_UNROLL
  for (int v = 0; v < 8; ++v) {
    const I dots = dot_bytes(I{}, block.words[v], input.step(v));
    products = fma(to_float(dots), permute(both, (lane_numbers() + v * kLanes) / 8), products);
  }
  return products;
}

// Adds the products of Rows rows and Tokens tokens, in the block at column `k`, to sum(token, row).
template <int Rows, int Tokens, Type T, Type ScaleType>
TF_INLINE void add_block(const IntegerWeights<T, ScaleType>& weights, IntegerRow* rows,
                         const Row* tokens, Size k, bool whole, auto sum) {
  const auto input = [&](int t) { return InputBlock(tokens[t], k, weights.input_layout); };
  typename IntegerWeights<T, ScaleType>::Block blocks[Rows];
  TF_UNROLL
  for (int r = 0; r < Rows; ++r) {
    blocks[r] = weights.load_block(rows[r], k, whole, [&](F shifts) TF_INLINE_LAMBDA {
      TF_UNROLL
      for (int t = 0; t < Tokens; ++t) sum(t, r) = fma(shifts, input(t).sums(), sum(t, r));
    });
  }
  if constexpr (bits_of(T) == 4) {
    add_nibbles<T, Rows, Tokens>(blocks, input, sum);
  } else {
    TF_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      TF_UNROLL
      for (int r = 0; r < Rows; ++r) sum(t, r) += multiply_bytes(blocks[r], input(t));
    }
  }
}

template <Type T, Type ScaleType, int Tokens>
[[gnu::noinline]] void decode_in_order(const Matrix& w, Size begin, Size end,
                                       const Row* shared_tokens) {
  const IntegerWeights<T, ScaleType> weights{w};
  const Size columns = w.columns;
  Row tokens[Tokens];  // a copy, which stays in registers
  for (int t = 0; t < Tokens; ++t) tokens[t] = shared_tokens[t];
  for (Size n = begin; n < end; ++n) {
    IntegerRow row = weights.row(n);
    __builtin_prefetch(row.scales + kPrefetchBytes / 4);
    if (weights.shifted) __builtin_prefetch(row.offsets + kPrefetchBytes / 4);
    F sums[Tokens] = {};
    const auto add = [&](Size k, bool whole) TF_INLINE_LAMBDA {
      prefetch<code_bytes<T>(kBlock)>(row.codes + kPrefetchBytes);
      add_block<1, Tokens>(weights, &row, tokens, k, whole,
                           [&](int t, int) -> F& { return sums[t]; });
    };
    Size k = 0;
    for (; k + kBlock <= columns; k += kBlock) add(k, true);
    if (k < columns) add(k, false);
    TF_UNROLL
    for (int t = 0; t < Tokens; ++t) tokens[t].output[n] = sum_lanes(sums[t]);
  }
}

template <Type T, Type ScaleType, int Tokens>
[[gnu::noinline]] void add_nibble_band(const Matrix& w, const Band& band, const Row* shared_tokens,
                                       BandSums* sums) {
  constexpr int kRows = kNibbleTileRows;
  constexpr Size kLead = 4;  // rows between the prefetch and the product
  const IntegerWeights<T, ScaleType> weights{w};
  const Size columns = w.columns, stride = weights.stored.stride;
  Row tokens[Tokens];  // a copy, which no store to `sums` can change
  for (int t = 0; t < Tokens; ++t) tokens[t] = shared_tokens[t];

  for (Size start = 0; start < columns; start += kIntegerStripColumns) {
    const Size stop = lesser(start + kIntegerStripColumns, columns);
    // From this strip of a row past the band's end, to the strip that is read in its place.
    const Size wrap =
        stop < columns ? code_bytes<T>(stop - start) - kBandRows * stride : -code_bytes<T>(start);
    const Size next_band_scales =
        kBandRows * weights.scales.stride + start / w.group * weights.scales.kBytes;
    for (Size n = 0; n < band.rows; n += kRows) {
      IntegerRow rows[kRows];
      TF_UNROLL
      for (int r = 0; r < kRows; ++r) {
        constexpr Size kScaleBytes = kIntegerStripColumns / kGroup * bits_of(ScaleType) / 8;
        rows[r] = weights.row(band.row(n + r));
        rows[r].codes += code_bytes<T>(start);
        prefetch<kScaleBytes>(rows[r].scales + next_band_scales);
        if (weights.shifted) prefetch<kScaleBytes>(rows[r].offsets + next_band_scales);
      }
      const Size ahead = kLead * stride + (n + kLead < kBandRows ? 0 : wrap);
      const auto add = [&](Size k, bool whole) TF_INLINE_LAMBDA {
        TF_UNROLL
        for (int r = 0; r < kRows; ++r) prefetch<code_bytes<T>(kBlock)>(rows[r].codes + ahead);
        add_block<kRows, Tokens>(weights, rows, tokens, k, whole,
                                 [&](int t, int r) -> F& { return sums[t][n + r]; });
      };
      Size k = start;
      for (; k + kBlock <= stop; k += kBlock) add(k, true);
      if (k < stop) add(k, false);
    }
  }
}

template <Type T, Type ScaleType>
void decode_nibbles(const Matrix& w, Size begin, Size end, const Row* rows, Size count) {
  if (count == 1) return decode_in_order<T, ScaleType, 1>(w, begin, end, rows);
  if (count == 2) return decode_in_order<T, ScaleType, 2>(w, begin, end, rows);
  decode_in_bands<kNibbleTileTokens>(w, begin, end, rows, count, [](auto tokens) {
    // Equal tiles of more than two tokens have at least three each.
    static_assert(kNibbleTileTokens >= 5);
    return add_nibble_band<T, ScaleType, (tokens() < 3 ? 3 : tokens())>;
  });
}

// 8-bit codes take more arithmetic for each input that is loaded, and are no faster in strips.
template <Type T, Type ScaleType>
void decode_bytes(const Matrix& w, Size begin, Size end, const Row* rows, Size count) {
  constexpr int kTokens = 4;
  // Tokens past the first tile find their weights in the cache.
  const Size step = count <= kTokens ? end - begin : kBandRows;
  for (Size n = begin; n < end; n += step) {
    in_tiles<kTokens>(count, [&](Size first, auto tokens) {
      decode_in_order<T, ScaleType, tokens()>(w, n, lesser(n + step, end), rows + first);
    });
  }
}

template <Type T>
void decode_integers(const Matrix& w, Size begin, Size end, const Row* rows, Size count) {
  with_scale_type<T>(w, [&](auto type) {
    if constexpr (bits_of(T) == 4) {
      decode_nibbles<T, type()>(w, begin, end, rows, count);
    } else {
      decode_bytes<T, type()>(w, begin, end, rows, count);
    }
  });
}

}  // namespace
}  // namespace tightfit

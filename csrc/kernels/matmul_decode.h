// What the matmul kernels for decode share. A vector holds neighbouring columns of one row of the
// weights, which are therefore used as they lie, and an output's lanes are summed at the row's end.
//
// A band of rows meets one tile of tokens at a time, in strips of columns so narrow that the tile's
// inputs stay in the first-level cache for the whole band. Each lane adds its terms in the same
// order whatever the tile, so a token's result is the same alone.
#pragma once

#include "load_weights.h"

namespace tightfit {
namespace {

constexpr int kBandRows = 16;

// One token's running sums, for each row of a band.
using BandSums = F[kBandRows];

// Rows [first, first + rows) of a matrix, as one of the tiles of tokens meets them.
struct Band {
  Size first, rows;
  bool is_last;  // of this thread's range
  Size tile, tiles;

  // A kernel that asks for a row past the band's end gets the last again.
  TF_INLINE Size row(Size index) const { return first + lesser(index, rows - 1); }
};

template <Size Bytes>
TF_INLINE void prefetch(const Byte* from) {
  TF_UNROLL
  for (Size line = 0; line < Bytes; line += 64) __builtin_prefetch(from + line);
}

// Computes outputs [begin, end) of `count` tokens, in equal tiles of at most MaxTokens. Given a
// tile's size as a constant, `kernel` returns the function that adds a band's products to its sums.
template <int MaxTokens>
void decode_in_bands(const Matrix& w, Size begin, Size end, const Row* rows, Size count,
                     auto kernel) {
  const Size tiles = ceil_div(count, MaxTokens);
  for (Size first = begin; first < end; first += kBandRows) {
    for (Size tile = 0; tile < tiles; ++tile) {
      const Band band{first, lesser(kBandRows, end - first), first + kBandRows >= end, tile, tiles};
      const Size token = tile * count / tiles, tokens = (tile + 1) * count / tiles - token;
      BandSums sums[MaxTokens];
      for (Size t = 0; t < tokens; ++t) {
        TF_UNROLL
        for (F& sum : sums[t]) sum = in_register(F{});  // or this becomes a slow `rep stos`
      }
      with_constant<MaxTokens>(tokens,
                               [&](auto size) { kernel(size)(w, band, rows + token, sums); });
      for (Size t = 0; t < tokens; ++t)
        for (Size n = 0; n < band.rows; n += kLanes)
          store_first(rows[token + t].output + first + n, sum_each(sums[t] + n), band.rows - n);
    }
  }
}

}  // namespace
}  // namespace tightfit

// The matmul kernel for prefill, where there are many tokens. Arithmetic is the limit, so each
// panel of the weights is packed on the fly and then multiplied by every token.
#pragma once

#include "weight_panels.h"

namespace tightfit {
namespace {

// One register tile: outputs [first, first + width) of a few tokens, over the panel's columns.
template <int Tokens, class Panel>
[[gnu::noinline]] void multiply_tile(const Panel& panel, const Row* rows, Size first, Size width) {
  constexpr int kVectors = Panel::kVectors;
  for (int t = 0; t < Tokens; ++t)
    for (Size n = 0; n < kVectors * kLanes; n += 16)
      __builtin_prefetch(rows[t].output + first + n, 1);
  F sums[Tokens][kVectors] = {};
  panel.template multiply<Tokens>(rows, sums);
  TF_UNROLL
  for (int t = 0; t < Tokens; ++t) {
    TF_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Size left = width - v * kLanes;
      float* to = rows[t].output + first + v * kLanes;
      if (left > 0)
        store_first(to, panel.start ? sums[t][v] + load_first(to, left) : sums[t][v], left);
    }
  }
}

// Pulls a range of bytes into the cache a little at a time, behind other work.
struct Lookahead {
  const Byte *next, *end;
  Size stride;

  Lookahead(const Byte* from, Size bytes, Size calls)
      : next(from), end(from + bytes), stride(ceil_div(bytes, 64 * calls)) {}

  TF_INLINE void advance() {
    for (Size line = 0; line < stride && next < end; ++line, next += 64)
      __builtin_prefetch(next, 0, 2);
  }
};

template <class Panel>
void prefill_with(Panel& panel, const Matrix& w, Size begin, Size end, const Row* rows,
                  Size count) {
  constexpr Size kWidth = Panel::kVectors * kLanes;
  const StoredRows stored(w);
  const Size tiles = ceil_div(w.columns, Panel::kDepth) * ceil_div(count, Panel::kTokens);
  for (Size first = begin; first < end; first += kWidth) {
    const Size next = lesser(first + kWidth, end);
    Lookahead lookahead(stored.row(next), lesser(kWidth, end - next) * stored.stride, tiles);
    for (Size column = 0; column < w.columns; column += Panel::kDepth) {
      panel.pack(w, first, end, column);
      in_tiles<Panel::kTokens>(count, [&](Size token, auto tokens) {
        lookahead.advance();
        multiply_tile<tokens()>(panel, rows + token, first, next - first);
      });
    }
  }
}

template <class Panel>
void prefill(const Matrix& w, Size begin, Size end, const Row* rows, Size count) {
  Panel panel;
  prefill_with(panel, w, begin, end, rows, count);
}

}  // namespace
}  // namespace tightfit

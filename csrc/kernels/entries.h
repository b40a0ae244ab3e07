// The kernels on cached entries: an indexer's scores, and attention over compressed tokens. A
// result depends only on the order of the entries, and not on how many of them a call takes.
#pragma once

#include "../simd/functions.h"
#include "kv_pages.h"

namespace tightfit {
namespace {

constexpr int kEntryTileHeads = 4, kEntryTileVectors = 2;
using EntryTile = float[kEntryTileHeads][kPageTokens];

void store_entry(const float* entry, Size dim, Byte* row) {
  std::memset(row, 0, 2 * padded(dim));
  each_vector(dim, [&](Size d, Size lanes) {
    store_f16(row + 2 * d, clamp(load_first(entry + d, lanes), -kFloat16Max, kFloat16Max));
  });
}

// Lays out the entries as a panel [padded(dim), 64], in whole tiles.
void entries_as_keys(const EntryRows& entries, float* panel) {
  fill_key_panel(round_up(entries.count, kEntryTileVectors * kLanes), entries.dim, panel,
                 [&](Size slot, Size d) {
                   return load_f16(entries.rows[lesser(slot, entries.count - 1)] + 2 * d);
                 });
}

// Writes the dot product of each of a few queries with each entry of the panel.
template <int Heads>
void dot_entries(const EntryRows& entries, const float* queries, const float* panel,
                 EntryTile& dots) {
  const Size dim = entries.dim;
  for (Size slot = 0; slot < entries.count; slot += kEntryTileVectors * kLanes) {
    F sums[Heads][kEntryTileVectors] = {};
    for (Size d = 0; d < dim; ++d) {
      TF_UNROLL
      for (int v = 0; v < kEntryTileVectors; ++v) {
        const F keys = load<F>(panel + d * kPageTokens + slot + v * kLanes);
        TF_UNROLL
        for (int h = 0; h < Heads; ++h)
          sums[h][v] = fma(splat(queries[h * dim + d]), keys, sums[h][v]);
      }
    }
    TF_UNROLL
    for (int h = 0; h < Heads; ++h) {
      TF_UNROLL
      for (int v = 0; v < kEntryTileVectors; ++v) store(dots[h] + slot + v * kLanes, sums[h][v]);
    }
  }
}

void index_entries(const EntryRows& entries, const float* queries, const float* weights, Size heads,
                   float* scores, float* panel) {
  entries_as_keys(entries, panel);
  F totals[kPageTokens / kLanes] = {};
  in_tiles<kEntryTileHeads>(heads, [&](Size first, auto count) {
    EntryTile dots;
    dot_entries<decltype(count)::value>(entries, queries + first * entries.dim, panel, dots);
    for (int h = 0; h < count(); ++h) {
      const F weight = splat(weights ? weights[first + h] : 1.0f);
      for (Size v = 0; v * kLanes < entries.count; ++v)
        totals[v] = fma(max(F{}, load<F>(dots[h] + v * kLanes)), weight, totals[v]);
    }
  });
  std::memcpy(scores, totals, entries.count * sizeof(float));
}

// Turns one query's dot products into weights, in place, and writes the factor by which its sum
// decays before each entry. Returns a bit for each entry at which that is not 1.
std::uint64_t weigh_entries(float* weights, float* decays, Size count, float scale,
                            float* softmax) {
  float peak = softmax[0], total = softmax[1];
  std::uint64_t rises = 0;
  for (Size e = 0; e < count; ++e) {
    const float score = weights[e] * scale, before = peak;
    if (score > peak) {
      peak = score;
      rises |= std::uint64_t{1} << e;
    }
    decays[e] = before - peak;
    weights[e] = score - peak;
  }
  each_vector(count, [&](Size e, Size lanes) {
    store(decays + e, exp(load_first(decays + e, lanes)));
    store(weights + e, exp(load_first(weights + e, lanes)));
  });
  for (Size e = 0; e < count; ++e) total = total * decays[e] + weights[e];
  softmax[0] = peak;
  softmax[1] = total;
  return rises;
}

// Adds the weighted entries, one after another, to `Vectors` vectors of each query's sum.
template <int Heads, int Vectors>
void sum_entries(const EntryRows& entries, const EntryTile& weights, const EntryTile& decays,
                 std::uint64_t rises, Size first, float* out) {
  const auto each_sum = [&](auto body) TF_INLINE_LAMBDA {
    TF_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      TF_UNROLL
      for (int h = 0; h < Heads; ++h) body(h, v, first + v * kLanes);
    }
  };
  const Size dim = entries.dim;
  F sums[Heads][Vectors];
  each_sum([&](int h, int v, Size d)
               TF_INLINE_LAMBDA { sums[h][v] = load_first(out + h * dim + d, dim - d); });
  for (Size e = 0; e < entries.count; ++e) {
    if (rises >> e & 1)
      each_sum([&](int h, int v, Size) TF_INLINE_LAMBDA { sums[h][v] *= decays[h][e]; });
    each_sum([&](int h, int v, Size d) TF_INLINE_LAMBDA {
      sums[h][v] = fma(splat(weights[h][e]), load_f16(entries.rows[e] + 2 * d), sums[h][v]);
    });
  }
  each_sum([&](int h, int v, Size d)
               TF_INLINE_LAMBDA { store_first(out + h * dim + d, sums[h][v], dim - d); });
}

void attend_entries(const EntryRows& entries, const EntryQueries& heads, float scale,
                    float* panel) {
  const Size dim = entries.dim;
  entries_as_keys(entries, panel);
  in_tiles<kEntryTileHeads>(heads.count, [&](Size first, auto count) {
    constexpr int Heads = decltype(count)::value;
    EntryTile weights, decays;
    dot_entries<Heads>(entries, heads.queries + first * dim, panel, weights);
    std::uint64_t rises = 0;
    for (int h = 0; h < Heads; ++h)
      rises |= weigh_entries(weights[h], decays[h], entries.count, scale,
                             heads.softmaxes + 2 * (first + h));
    in_tiles<kEntryTileVectors>(ceil_div(dim, kLanes), [&](Size vector, auto vectors) {
      sum_entries<Heads, decltype(vectors)::value>(entries, weights, decays, rises, vector * kLanes,
                                                   heads.sums + first * dim);
    });
  });
}

}  // namespace
}  // namespace tightfit

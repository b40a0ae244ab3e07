// A layer's second cache, of entries: one vector for each group of tokens. An indexer scores them
// to choose what attention sees (DeepSeek's sparse attention), and DeepSeek-V4 attends to them.
#pragma once

#include "attention.h"

namespace tightfit {

// The shape of a cache of entries. A page covers kPageTokens tokens, as a KV page does, and holds
// the entries of the groups that end in it, as rows of float16.
struct Entries {
  Size dim, ratio;                 // `ratio` tokens make a group
  std::vector<float> frequencies;  // RoPE's. An entry is rotated to its group's first position
  float amplitude = 1;
  bool adjacent = false;
  Size first_rotated = 0;

  Size row_bytes() const { return 2 * padded(dim); }
  Size page_bytes() const { return round_up(ceil_div(kPageTokens, ratio) * row_bytes(), 64); }
  Rotary rotary() const { return {first_rotated, std::ssize(frequencies), adjacent}; }
  void check() const;
};

// One sequence's pages of entries in one layer. A page that is spilled is null.
struct EntryPages {
  Entries entries;
  std::vector<Byte*> pages;
};

// Consecutive rows of the batch, which are consecutive tokens of one sequence.
struct EntrySpan {
  const EntryPages* pages;
  Size first_row, rows, position;
};

constexpr Size kIndexChunk = 1024;  // entries that are scored before the best are kept

// Returns the floats that an indexer works in for each row.
constexpr Size index_work_floats(Size top) { return kIndexChunk + 2 * top; }

// The buffers of an indexer for a batch, each with a row for each token.
struct IndexBatch {
  View queries;  // [heads, dim], which are overwritten
  View keys;     // only the last row of a group is read, as that group's entry
  std::optional<View> head_weights;
  View work;
  // The numbers of the best complete groups, ascending, and then -1. Ties go to the lower number.
  View out;
};

// The buffers of attention over entries for a batch, each with a row for each token.
struct EntryAttentionBatch {
  View queries, keys;  // as an indexer's, but left as they are
  float scale;
  const float* sinks;
  std::optional<View> selection;  // an indexer's output; without it, all complete groups
  View out;                       // unfinished softmaxes, as `AttentionBatch::prior` takes them
};

// These two store the spans' entries, and then fill their rows of `out`. With a `range`, they do
// the part that concerns it, for one span. Its ranges must come in order, from page 0 to the last
// row's.
void index_entries(Machine& machine, const IndexBatch& batch, std::span<const EntrySpan> spans,
                   const PageRange* range);
void attend_entries(Machine& machine, const EntryAttentionBatch& batch,
                    std::span<const EntrySpan> spans, const PageRange* range);

}  // namespace tightfit

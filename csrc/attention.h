// Paged attention for one layer: apply RoPE, append keys and values to the KV cache, and attend.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "machine.h"

namespace tightfit {

// The shape and settings of a layer's attention heads.
struct Heads {
  Size queries, kv, dim;
  float scale;
  Size window;                     // positions that a query sees, itself included; 0 for all
  std::vector<float> frequencies;  // RoPE's, one for each pair of rotated dimensions
  float amplitude;                 // scales RoPE's cosines and sines
  bool adjacent = false;           // whether a pair is neighbours, or one from each half
  bool gated = false;              // whether each query is followed by a gate for its output
  // MLA, if not 0: a key's first `latent` dimensions are also its value, and the rest are rotated.
  Size latent = 0;
  float softcap = 0;  // of the scores, unless 0
  // Queries are multiplied by 1 + query_growth * ln(1 + position / growth_period).
  float query_growth = 0;
  Size growth_period = 0;
  bool rotated_values = false;  // a latent's value is its whole key, and outputs are rotated back

  Size value_dim() const { return latent && !rotated_values ? latent : dim; }
  Size query_stride() const { return gated ? 2 * dim : dim; }
  Size query_width() const { return queries * query_stride(); }
  Size inputs() const { return query_width() + (latent ? 1 : 2) * kv * dim; }
  Size outputs() const { return queries * value_dim(); }
  Size first_seen(Size position) const {
    return window && position >= window ? position + 1 - window : 0;
  }
  Rotary rotary() const { return {latent, std::ssize(frequencies), adjacent}; }
};

// One sequence's block table in one layer, with the pools that it points into. It is validated
// once, and serves every call until the table changes.
class Pages {
 public:
  struct TableEntry {
    std::int32_t encoded;
    std::int32_t slot;   // -1 if the page is spilled, or was freed behind a sliding window
    std::int32_t shift;  // how many positions its keys were rotated beyond their position here
  };

  // The exact pool's codings are set here: they are the float16 layout that `append` writes.
  Pages(const Heads& heads, PagePool exact, PagePool encoded, std::span<const TableEntry> table);
  Pages(const Pages&) = delete;

  const Heads heads;
  PagePool exact, encoded;
  std::vector<PageEntry> entries;
  Size max_dim;           // see KVHead
  Size last_absent = -1;  // the last page that is not in a pool

 private:
  std::vector<std::vector<float>> rotations_;
};

// Consecutive rows of the batch, which are consecutive tokens of one sequence and phase.
struct Span {
  const Pages* pages;
  Size first_row, rows, position;
  Phase phase = Phase::prefill;
};

// What one row of a batch sees, where attention is not causal: [0, prefix) and [first, last].
struct RowMask {
  std::int32_t rope_position, prefix, first, last;
};

// The buffers of one layer's attention for a batch, each with a row for each token.
struct AttentionBatch {
  View qkv;  // [queries | keys | values], which are overwritten
  View out;
  const float* sinks = nullptr;  // an attention sink's score for each query head
  std::span<const RowMask> mask = {};
  // The groups of tokens that each row sees: see `Selected`. A row that has no more complete groups
  // than this has columns sees them all.
  std::optional<View> selection = {};
  Size selection_ratio = 1;
  bool selects_tail = false;
  // Softmaxes over other keys to go on from: each head's weighted sum, and then each head's peak
  // and total.
  std::optional<View> prior = {};
  // The two halves of the work. All spans store before any attends. A layer that reads another's
  // pages only attends, and then `qkv` may end after the queries.
  bool stores = true;   // rotates the keys, and appends them and the values
  bool attends = true;  // rotates the queries, and attends
};

// Runs attention for the rows in `spans`.
void attention(Machine& machine, const AttentionBatch& batch, std::span<const Span> spans);

// Consecutive pages of one sequence, of which those that are spilled have been read into `window`.
struct PageRange {
  Size first_page;
  std::span<const std::int64_t> offsets;  // of each page in `window`, or -1 if it is in its pool
  std::span<Byte> window;
  // Each row's softmaxes between ranges: see kCarriedFloats. In decode, those of its open splits
  // follow them.
  View carried;
};

// Returns the bytes of one page of a range: in its window if it is spilled, or else `resident`.
Byte* page_in_range(const PageRange& range, Size page, Byte* resident, Size page_bytes);

// Does the part of `attention` that concerns one range of pages, for consecutive spans of one
// sequence. The ranges must come in order, from the first page that the rows see to the last. The
// first of them also rotates and stores the rows, whose own pages must be in the exact pool.
void attention_in_range(Machine& machine, const AttentionBatch& batch, std::span<const Span> spans,
                        const PageRange& range);

// Returns the most that any kind of attention allocates for each thread. See KVHead for `max_dim`.
Size attention_bytes(Size max_dim);

// Writes RoPE's cosines and then its sines for a position.
void rotation_at(Size position, std::span<const float> frequencies, float amplitude, float* out);

// Attention with no cache and no positions, in which each query sees every key. With `lengths`, the
// rows are consecutive texts that see only themselves.
void attend_all(Machine& machine, View queries, View keys, View values, Size heads, float scale,
                std::span<const Size> lengths, View out);

}  // namespace tightfit

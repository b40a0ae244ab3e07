// Paged attention for one layer: apply RoPE, append keys and values to the KV cache, and attend.
#pragma once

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

  Size value_dim() const { return latent ? latent : dim; }
  Size query_stride() const { return gated ? 2 * dim : dim; }
  Size inputs() const { return queries * query_stride() + (latent ? 1 : 2) * kv * dim; }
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

// Runs attention for the rows in `spans`. `qkv` is [tokens, queries | keys | values]. Those rows of
// it are overwritten, and those of `out` are filled. `sinks` is null, or has an attention sink's
// score for each query head.
void attention(Machine& machine, View qkv, const float* sinks, std::span<const Span> spans,
               View out);

// Consecutive pages of one sequence, of which those that are spilled have been read into `window`.
struct PageRange {
  Size first_page;
  std::span<const std::int64_t> offsets;  // of each page in `window`, or -1 if it is in its pool
  std::span<Byte> window;
  View carried;  // each row's softmaxes between ranges: see kCarriedFloats
};

// Does the part of `attention` that concerns one range of pages, for consecutive spans of one
// sequence. The ranges must come in order, from the first page that the first row sees to the last
// row's page. The first of them also appends the rows, whose own pages must be in the exact pool.
void attention_in_range(Machine& machine, View qkv, const float* sinks, std::span<const Span> spans,
                        const PageRange& range, View out);

}  // namespace tightfit

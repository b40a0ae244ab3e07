#include "entries.h"

#include <algorithm>
#include <cmath>

#include "top_entries.h"

namespace tightfit {
namespace {

// Heads that attend together. The more they are, the less often the entries are laid out.
constexpr Size kLeastHeadBlock = 4, kHeadBlock = 16;
// The scores that may wait in the shared scratch, for each thread.
constexpr Size kWaitingScores = 8192;

// Returns where an entry lies: its page, and its offset there.
std::pair<Size, Size> place_of(const Entries& entries, Size entry) {
  const Size last_token = (entry + 1) * entries.ratio - 1;
  return {last_token / kPageTokens, last_token % kPageTokens / entries.ratio * entries.row_bytes()};
}

// A span, and the pages of its sequence that this call reads.
struct LoadedSpan : EntrySpan {
  Size first_page;
  std::vector<const Byte*> loaded;

  const Entries& entries() const { return pages->entries; }
  Size end_page() const { return first_page + std::ssize(loaded); }
  Size complete_groups(Size token) const { return (position + token + 1) / entries().ratio; }
  // The entries here that a token may see are [first_entry(), end_entry(token)).
  Size first_entry() const { return first_page * kPageTokens / entries().ratio; }
  Size end_entry(Size token) const {
    return std::min(complete_groups(token), end_page() * kPageTokens / entries().ratio);
  }
  const Byte* row_of(Size entry) const {
    const auto [page, offset] = place_of(entries(), entry);
    return loaded[page - first_page] + offset;
  }
};

// Checks the spans against a batch's queries and keys, and finds their pages.
std::vector<LoadedSpan> load_spans(std::span<const EntrySpan> spans, const PageRange* range,
                                   View queries, View keys) {
  require(!range || spans.size() == 1, "a range is of one sequence");
  std::vector<LoadedSpan> found;
  for (const EntrySpan& span : spans) {
    require(span.pages && span.rows > 0 && span.first_row >= 0 &&
                span.first_row + span.rows <= queries.rows,
            "no such rows");
    const auto& [entries, pages] = *span.pages;
    require(keys.rows == queries.rows && keys.columns == entries.dim && queries.columns > 0 &&
                queries.columns % entries.dim == 0,
            "the buffers do not fit the entries");
    const Size used = ceil_div(span.position + span.rows, kPageTokens);
    const Size first = range ? range->first_page : 0,
               end = range ? first + std::ssize(range->offsets) : used;
    require(span.position >= 0 && first >= 0 && std::max(used, end) <= std::ssize(pages),
            "a sequence has too few pages");
    for (Size page = range ? span.position / kPageTokens : 0; page < used; ++page)
      require(pages[page], "a page is not in memory");
    LoadedSpan& own = found.emplace_back(LoadedSpan{span, first, {}});
    for (Size page = first; page < end; ++page)
      own.loaded.push_back(range ? page_in_range(*range, page, pages[page], entries.page_bytes())
                                 : pages[page]);
  }
  return found;
}

// Applies RoPE to `count` consecutive vectors.
void rotate(const Kernels& kernels, const Entries& entries, Size position, float* vectors,
            Size count) {
  float rotation[kMaxHeadDim];
  rotation_at(position, entries.frequencies, entries.amplitude, rotation);
  for (Size i = 0; i < count; ++i)
    kernels.rotate(vectors + i * entries.dim, entries.rotary(), rotation);
}

// Stores a token's row of `keys`, if the token completes a group.
void store_entry(const Kernels& kernels, const EntrySpan& span, Size token, View keys) {
  const Entries& entries = span.pages->entries;
  const Size end = span.position + token + 1;
  if (end % entries.ratio) return;
  float key[kMaxHeadDim];
  std::copy_n(keys[span.first_row + token], entries.dim, key);
  rotate(kernels, entries, end - entries.ratio, key, 1);
  const auto [page, offset] = place_of(entries, end / entries.ratio - 1);
  kernels.store_entry(key, entries.dim, span.pages->pages[page] + offset);
}

std::span<Candidate> best_of(const IndexBatch& batch, Size row) {
  return {reinterpret_cast<Candidate*>(batch.work[row] + kIndexChunk),
          std::size_t(batch.out.columns)};
}

// The entries that every token scores before its best are kept, and a row for each token's scores.
struct Chunk {
  Size first;  // from the first loaded entry on
  View scores;
};

// Returns the entries that a token scores in a chunk. It scores none if it may keep them all.
Interval entries_to_score(const LoadedSpan& span, Size token, const Chunk& chunk, Size top) {
  const Size first = span.first_entry() + chunk.first;
  if (span.complete_groups(token) <= top) return {first, first};
  return {first, std::min(first + chunk.scores.columns, span.end_entry(token))};
}

void score_block(const Kernels& kernels, const IndexBatch& batch, const LoadedSpan& span,
                 Size token, const Chunk& chunk, Size block) {
  const auto [first, end] = entries_to_score(span, token, chunk, batch.out.columns);
  const Size skipped = block * kPageTokens, row = span.first_row + token, dim = batch.keys.columns;
  if (first + skipped >= end) return;
  EntryRows rows{.count = std::min(kPageTokens, end - first - skipped), .dim = dim};
  for (Size i = 0; i < rows.count; ++i) rows.rows[i] = span.row_of(first + skipped + i);
  auto* panel = reinterpret_cast<float*>(thread_scratch(entry_panel_bytes(dim)));
  kernels.index_entries(rows, batch.queries[row],
                        batch.head_weights ? (*batch.head_weights)[row] : nullptr,
                        batch.queries.columns / dim, chunk.scores[row] + skipped, panel);
}

// Returns a row for each token's scores. A few tokens get rows in the shared scratch, which are
// longer than their own, so that there are blocks of entries for every thread.
View score_rows(Machine& machine, const IndexBatch& batch) {
  const Size rows = batch.work.rows, floats = machine.pool.threads() * kWaitingScores;
  const Size columns = floats / rows / kPageTokens * kPageTokens;
  if (columns <= kIndexChunk) return {batch.work.data, rows, kIndexChunk, batch.work.stride};
  return {machine.shared_scratch(floats), rows, columns, columns};
}

void write_selection(const IndexBatch& batch, const LoadedSpan& span, Size token) {
  const Size row = span.first_row + token, top = batch.out.columns,
             complete = span.complete_groups(token);
  float* out = batch.out[row];
  for (Size i = 0; i < top; ++i)
    out[i] = complete > top ? best_of(batch, row)[i].entry : i < complete ? i : -1;
}

void start_softmaxes(const EntryAttentionBatch& batch, Size row) {
  float* softmaxes = std::fill_n(batch.out[row], batch.queries.columns, 0.0f);
  for (Size head = 0; head < batch.queries.columns / batch.keys.columns; ++head) {
    softmaxes[2 * head] = batch.sinks ? batch.sinks[head] : -1e30f;
    softmaxes[2 * head + 1] = batch.sinks ? 1 : 0;
  }
}

void attend_block(const Kernels& kernels, const EntryAttentionBatch& batch, const LoadedSpan& span,
                  Size token, Size first_head, Size block_heads) {
  const Size row = span.first_row + token, dim = batch.keys.columns;
  const Size count = std::min(block_heads, batch.queries.columns / dim - first_head);
  auto* panel =
      reinterpret_cast<float*>(thread_scratch(entry_panel_bytes(dim) + 4 * kHeadBlock * dim));
  float* queries = panel + entry_panel_bytes(dim) / 4;
  std::copy_n(batch.queries[row] + first_head * dim, count * dim, queries);
  rotate(kernels, span.entries(), span.position + token, queries, count);
  const EntryQueries heads{queries, batch.out[row] + first_head * dim,
                           batch.out[row] + batch.queries.columns + 2 * first_head, count};

  EntryRows rows{.count = 0, .dim = dim};
  const auto flush = [&] {
    if (rows.count) kernels.attend_entries(rows, heads, batch.scale, panel);
    rows.count = 0;
  };
  const auto take = [&](Size entry) {
    rows.rows[rows.count++] = span.row_of(entry);
    if (rows.count == kPageTokens) flush();
  };
  const Size first = span.first_entry(), end = span.end_entry(token);
  if (batch.selection) {
    for (float entry : std::span((*batch.selection)[row], batch.selection->columns))
      if (first <= entry && entry < end) take(Size(entry));
  } else {
    for (Size entry = first; entry < end; ++entry) take(entry);
  }
  flush();
}

// Calls body(span, token, part) for `parts` parts of each token, in parallel.
template <class Body>
void each_part(Machine& machine, std::span<const LoadedSpan> spans, Size parts, const Body& body) {
  std::vector<std::pair<const LoadedSpan*, Size>> tokens;
  for (const LoadedSpan& span : spans)
    for (Size token = 0; token < span.rows; ++token) tokens.emplace_back(&span, token);
  machine.pool.run(std::ssize(tokens) * parts, 1, [&](Size begin, Size end) {
    for (Size job = begin; job < end; ++job)
      body(*tokens[job / parts].first, tokens[job / parts].second, job % parts);
  });
}

}  // namespace

void Entries::check() const {
  require(0 < dim && dim <= kMaxHeadDim && ratio > 0 && first_rotated >= 0 &&
              first_rotated + 2 * std::ssize(frequencies) <= dim,
          "these entries are not supported");
}

void index_entries(Machine& machine, const IndexBatch& batch, std::span<const EntrySpan> given,
                   const PageRange* range) {
  const std::vector<LoadedSpan> spans = load_spans(given, range, batch.queries, batch.keys);
  if (spans.empty()) return;
  const Size rows = batch.queries.rows, heads = batch.queries.columns / batch.keys.columns,
             top = batch.out.columns;
  require(top > 0 && batch.out.rows == rows && batch.work.rows == rows &&
              batch.work.columns == index_work_floats(top) &&
              (!batch.head_weights ||
               (batch.head_weights->rows == rows && batch.head_weights->columns == heads)),
          "the buffers do not fit the indexer");
  const Kernels& kernels = machine.kernels;
  if (spans[0].first_page == 0) {
    each_token(machine, given, batch.queries.columns, [&](const EntrySpan& span, Size token) {
      store_entry(kernels, span, token, batch.keys);
      rotate(kernels, span.pages->entries, span.position + token,
             batch.queries[span.first_row + token], heads);
    });
  }

  Size most_entries = 0;
  for (const LoadedSpan& span : spans)
    if (span.complete_groups(span.rows - 1) > top)
      most_entries = std::max(most_entries, span.end_entry(span.rows - 1) - span.first_entry());
  for (Chunk chunk{0, score_rows(machine, batch)}; chunk.first < most_entries;
       chunk.first += chunk.scores.columns) {
    const Size entries = std::min(chunk.scores.columns, most_entries - chunk.first);
    each_part(machine, spans, ceil_div(entries, kPageTokens),
              [&](const LoadedSpan& span, Size token, Size block) {
                score_block(kernels, batch, span, token, chunk, block);
              });
    each_part(machine, spans, 1, [&](const LoadedSpan& span, Size token, Size) {
      const Size row = span.first_row + token;
      const Interval scored = entries_to_score(span, token, chunk, top);
      if (scored.size() > 0)
        keep_best(best_of(batch, row), scored.first, std::span(chunk.scores[row], scored.size()));
    });
  }
  each_part(machine, spans, 1, [&](const LoadedSpan& span, Size token, Size) {
    const Size own_page = (span.position + token) / kPageTokens;
    if (span.first_page <= own_page && own_page < span.end_page())
      write_selection(batch, span, token);
  });
}

void attend_entries(Machine& machine, const EntryAttentionBatch& batch,
                    std::span<const EntrySpan> given, const PageRange* range) {
  const std::vector<LoadedSpan> spans = load_spans(given, range, batch.queries, batch.keys);
  if (spans.empty()) return;
  const Size rows = batch.queries.rows, heads = batch.queries.columns / batch.keys.columns;
  require(batch.out.rows == rows && batch.out.columns == batch.queries.columns + 2 * heads &&
              (!batch.selection || batch.selection->rows == rows),
          "the buffers do not fit the heads");
  if (spans[0].first_page == 0) {
    each_token(machine, given, batch.out.columns, [&](const EntrySpan& span, Size token) {
      store_entry(machine.kernels, span, token, batch.keys);
      start_softmaxes(batch, span.first_row + token);
    });
  }
  const Size thread_heads = rows * heads / machine.pool.threads();
  const Size block_heads =
      std::clamp(thread_heads / kLeastHeadBlock * kLeastHeadBlock, kLeastHeadBlock, kHeadBlock);
  each_part(machine, spans, ceil_div(heads, block_heads),
            [&](const LoadedSpan& span, Size token, Size block) {
              attend_block(machine.kernels, batch, span, token, block * block_heads, block_heads);
            });
}

}  // namespace tightfit

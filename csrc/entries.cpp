#include "entries.h"

#include <algorithm>
#include <cmath>

namespace tightfit {
namespace {

constexpr Size kHeadBlock = 16;  // heads that attend together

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

// An entry and its score. A row's best so far are a heap, with the worst of them on top.
struct Candidate {
  float score, entry;
};

bool is_better(const Candidate& a, const Candidate& b) {
  return a.score != b.score ? a.score > b.score : a.entry < b.entry;
}

std::span<Candidate> best_of(const IndexBatch& batch, Size row) {
  return {reinterpret_cast<Candidate*>(batch.work[row] + kIndexChunk),
          std::size_t(batch.out.columns)};
}

// Returns the entries that a token scores in a chunk. It scores none if it may keep them all.
std::pair<Size, Size> entries_to_score(const LoadedSpan& span, Size token, Size chunk, Size top) {
  const Size first = span.first_entry() + chunk * kIndexChunk;
  return {first, span.complete_groups(token) <= top
                     ? first
                     : std::min(first + kIndexChunk, span.end_entry(token))};
}

void score_block(const Kernels& kernels, const IndexBatch& batch, const LoadedSpan& span,
                 Size token, Size chunk, Size block) {
  const auto [first, end] = entries_to_score(span, token, chunk, batch.out.columns);
  const Size skipped = block * kPageTokens, row = span.first_row + token, dim = batch.keys.columns;
  if (first + skipped >= end) return;
  EntryRows rows{.count = std::min(kPageTokens, end - first - skipped), .dim = dim};
  for (Size i = 0; i < rows.count; ++i) rows.rows[i] = span.row_of(first + skipped + i);
  auto* panel = reinterpret_cast<float*>(thread_scratch(entry_panel_bytes(dim)));
  kernels.index_entries(rows, batch.queries[row],
                        batch.head_weights ? (*batch.head_weights)[row] : nullptr,
                        batch.queries.columns / dim, batch.work[row] + skipped, panel);
}

void keep_best(const IndexBatch& batch, const LoadedSpan& span, Size token, Size chunk) {
  const Size row = span.first_row + token, top = batch.out.columns;
  const auto [first, end] = entries_to_score(span, token, chunk, top);
  const std::span<Candidate> best = best_of(batch, row);
  for (Size entry = first; entry < end; ++entry) {
    const float score = batch.work[row][entry - first];
    const Candidate candidate{std::isnan(score) ? -INFINITY : score, float(entry)};
    if (entry >= top) {
      if (!is_better(candidate, best.front())) continue;
      std::pop_heap(best.begin(), best.end(), is_better);
    }
    const Size size = std::min(entry + 1, top);
    best[size - 1] = candidate;
    std::push_heap(best.begin(), best.begin() + size, is_better);
  }
}

void write_selection(const IndexBatch& batch, const LoadedSpan& span, Size token) {
  const Size row = span.first_row + token, top = batch.out.columns,
             complete = span.complete_groups(token);
  float* out = batch.out[row];
  for (Size i = 0; i < top; ++i)
    out[i] = complete > top ? best_of(batch, row)[i].entry : i < complete ? i : -1;
  if (complete > top) std::sort(out, out + top);
}

void start_softmaxes(const EntryAttentionBatch& batch, Size row) {
  float* softmaxes = std::fill_n(batch.out[row], batch.queries.columns, 0.0f);
  for (Size head = 0; head < batch.queries.columns / batch.keys.columns; ++head) {
    softmaxes[2 * head] = batch.sinks ? batch.sinks[head] : -1e30f;
    softmaxes[2 * head + 1] = batch.sinks ? 1 : 0;
  }
}

void attend_block(const Kernels& kernels, const EntryAttentionBatch& batch, const LoadedSpan& span,
                  Size token, Size first_head) {
  const Size row = span.first_row + token, dim = batch.keys.columns;
  const Size count = std::min(kHeadBlock, batch.queries.columns / dim - first_head);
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

  Size chunks = 0;
  for (const LoadedSpan& span : spans)
    if (span.complete_groups(span.rows - 1) > top)
      chunks = std::max(chunks,
                        ceil_div(span.end_entry(span.rows - 1) - span.first_entry(), kIndexChunk));
  for (Size chunk = 0; chunk < chunks; ++chunk) {
    each_part(machine, spans, kIndexChunk / kPageTokens,
              [&](const LoadedSpan& span, Size token, Size block) {
                score_block(kernels, batch, span, token, chunk, block);
              });
    each_part(machine, spans, 1, [&](const LoadedSpan& span, Size token, Size) {
      keep_best(batch, span, token, chunk);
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
  each_part(machine, spans, ceil_div(heads, kHeadBlock),
            [&](const LoadedSpan& span, Size token, Size block) {
              attend_block(machine.kernels, batch, span, token, block * kHeadBlock);
            });
}

}  // namespace tightfit

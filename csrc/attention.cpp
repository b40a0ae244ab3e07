#include "attention.h"

#include <algorithm>
#include <cmath>

namespace tightfit {
namespace {

void check(const Heads& heads) {
  const Size rotated = 2 * std::ssize(heads.frequencies);
  require(heads.kv > 0 && heads.queries % heads.kv == 0 && heads.value_dim() <= kMaxHeadDim &&
              rotated <= kMaxHeadDim && heads.latent >= 0 && heads.latent + rotated <= heads.dim,
          "these heads are not supported");
}

// Checks that all that the kernels will read is inside the record, a vector's overhang included.
void check(const Coding& c, Size dim, Size record_bytes, bool keys) {
  const auto inside = [&](Size offset, Size size) { return offset + size <= record_bytes; };
  require(c.width > 0 && c.group > 0 && c.segments > 0 && kPageTokens % (16 * c.segments) == 0 &&
              (c.bits == 16 || (c.group % 32 == 0 && c.width % c.group == 0 && c.segments == 1)) &&
              (c.bits == 16 || c.bits == 8 || (2 <= c.bits && c.bits <= 4)) &&
              (c.own_levels < 0 || c.bits <= 4),
          "no such coding");
  require(keys ? c.basis || c.own_basis >= 0 || (c.width >= dim && c.segments == 1)
               : c.width >= dim && c.width % 16 == 0 && c.own_basis < 0 && c.segments == 1,
          "a coding does not fit the heads");
  const Size groups = c.width / c.group;
  require(c.codes >= 0 && inside(c.codes, c.width * kPageTokens * c.bits / 8) &&
              (c.mean < 0 || inside(c.mean, 2 * padded(dim))) &&
              (c.own_basis < 0 || inside(c.own_basis, 2 * dim * c.segments * c.width + 32)) &&
              (c.own_levels < 0 || inside(c.own_levels, (2 * groups << c.bits) + 32)) &&
              (c.scales < 0 || inside(c.scales, 2 * groups * kPageTokens)) &&
              (c.zeros < 0 || inside(c.zeros, groups * kPageTokens)),
          "a coding does not fit its record");
}

// Queries [begin, end) of one KV head. They count through tokens, and within a token through the
// query heads that share the KV head.
struct Block {
  const Span* span;
  Size head, begin, end;
};

// Divides the queries into blocks, each of which decodes a page once for all its queries. A single
// token gets smaller blocks, so that there are enough for every thread.
std::vector<Block> blocks_of(const Heads& heads, std::span<const Span> spans) {
  std::vector<Block> blocks;
  for (const Span& span : spans) {
    const Size count = span.rows * heads.queries / heads.kv;
    const Size parts = ceil_div(count, span.rows > 1 ? kQueryBlock : kQueryBlock / 2);
    const Size size = round_up(ceil_div(count, parts), 6);
    for (Size head = 0; head < heads.kv; ++head)
      for (Size begin = 0; begin < count; begin += size)
        blocks.push_back({&span, head, begin, std::min(begin + size, count)});
  }
  return blocks;
}

// Applies RoPE to one token's queries and keys, and writes its keys and values to their page.
void rotate_and_append(const Kernels& kernels, const Pages& pages, Size position, float* row) {
  const Heads& heads = pages.heads;
  const Rotary rotary = heads.rotary();
  float rotation[kMaxHeadDim];
  for (Size i = 0; i < rotary.pairs; ++i) {
    const float angle = position * heads.frequencies[i];
    rotation[i] = std::cos(angle) * heads.amplitude;
    rotation[rotary.pairs + i] = std::sin(angle) * heads.amplitude;
  }
  for (Size head = 0; head < heads.queries; ++head)
    kernels.rotate(row + head * heads.query_stride(), rotary, rotation);
  const PageEntry& page = pages.entries[position / kPageTokens];
  for (Size head = 0; head < heads.kv; ++head) {
    float* key = row + heads.queries * heads.query_stride() + head * heads.dim;
    kernels.rotate(key, rotary, rotation);
    if (page.rotation) kernels.rotate(key, rotary, page.rotation);
    Byte* record = page.records + head * pages.exact.record_bytes;
    kernels.append(key, heads.latent ? nullptr : key + heads.kv * heads.dim, heads.dim,
                   position % kPageTokens, reinterpret_cast<std::uint16_t*>(record));
  }
}

// The pages that one call attends to, if not all. `carried` has a row for each from `first_row` on.
struct LoadedRange {
  Size first_page;
  std::vector<PageEntry> entries;
  View carried;
  Size first_row;
};

const Coding& encoded_values(const Pages& pages) {
  return pages.heads.latent ? pages.encoded.keys : pages.encoded.values;
}

Size carried_floats(const Pages& pages) {
  const Coding& values = encoded_values(pages);
  return kCarriedFloats + (values.basis ? values.width : 0);
}

void attend(const Kernels& kernels, const Block& block, const LoadedRange* range, View qkv,
            const float* sinks, View out) {
  const Pages& pages = *block.span->pages;
  const Heads& heads = pages.heads;
  const Size group_size = heads.queries / heads.kv, count = block.end - block.begin;
  Query queries[kQueryBlock];
  for (Size i = block.begin; i < block.end; ++i) {
    const Size row = block.span->first_row + i / group_size;
    const Size position = block.span->position + i / group_size;
    const Size head = block.head * group_size + i % group_size;
    queries[i - block.begin] = {
        .input = qkv[row] + head * heads.query_stride(),
        .output = out[row] + head * heads.value_dim(),
        .first = heads.first_seen(position),
        .last = position,
        .sink = sinks ? sinks + head : nullptr,
        .carried = range ? range->carried[row - range->first_row] + head * carried_floats(pages)
                         : nullptr};
  }
  thread_local std::vector<CacheLine> scratch;
  scratch.resize(
      std::max<Size>(std::ssize(scratch), attention_bytes(pages.max_dim) / sizeof(CacheLine)));
  const std::vector<PageEntry>& entries = range ? range->entries : pages.entries;
  const Size first_page = range ? range->first_page : 0;
  const KVHead kv{.pages = entries.data(),
                  .first_page = first_page,
                  .end_page = first_page + std::ssize(entries),
                  .encoded_values = &encoded_values(pages),
                  .head = block.head,
                  .key_dim = heads.dim,
                  .value_dim = heads.value_dim(),
                  .latent = heads.latent > 0,
                  .rotary = heads.rotary(),
                  .phase = block.span->phase,
                  .max_dim = pages.max_dim};
  kernels.attend(kv, queries, count, heads.scale, scratch[0].bytes);
  const Size last_page = queries[count - 1].last / kPageTokens;
  const bool finished = kv.first_page <= last_page && last_page < kv.end_page;
  for (const Query& query : std::span(queries, heads.gated && finished ? count : 0))
    kernels.gate({Gate::sigmoid}, query.input + heads.dim, query.output, heads.value_dim(),
                 query.output);
}

void check(std::span<const Span> spans, View qkv, View out) {
  for (const auto& [pages, first_row, rows, position, phase] : spans) {
    require(pages && pages->heads.queries == spans[0].pages->heads.queries &&
                pages->heads.kv == spans[0].pages->heads.kv &&
                qkv.columns == pages->heads.inputs() && out.columns == pages->heads.outputs() &&
                out.rows == qkv.rows,
            "the buffers do not fit the heads");
    require(rows > 0 && first_row >= 0 && first_row + rows <= qkv.rows, "no such rows");
    const Size used = ceil_div(position + rows, kPageTokens);
    require(position >= 0 && used <= std::ssize(pages->entries), "a sequence has too few pages");
    for (Size page = position / kPageTokens; page < used; ++page) {
      require(pages->entries[page].pool == &pages->exact, "an encoded page cannot be added to");
      require(pages->entries[page].records, "a page is not in memory");
    }
  }
}

void append_spans(Machine& machine, View qkv, std::span<const Span> spans) {
  std::vector<Size> starts{0};  // of each span, among all their rows
  for (const Span& span : spans) starts.push_back(starts.back() + span.rows);
  each_row(machine, starts.back(), qkv.columns, [&](Size number) {
    const Size index = std::ranges::upper_bound(starts, number) - starts.begin() - 1;
    const Span& span = spans[index];
    const Size token = number - starts[index];
    rotate_and_append(machine.kernels, *span.pages, span.position + token,
                      qkv[span.first_row + token]);
  });
}

void attend_spans(Machine& machine, View qkv, const float* sinks, std::span<const Span> spans,
                  const LoadedRange* range, View out) {
  const std::vector<Block> blocks = blocks_of(spans[0].pages->heads, spans);
  machine.pool.run(std::ssize(blocks), 1, [&](Size begin, Size end) {
    for (Size i = begin; i < end; ++i) attend(machine.kernels, blocks[i], range, qkv, sinks, out);
  });
}

Size first_page_seen(const Span& span) {
  return span.pages->heads.first_seen(span.position) / kPageTokens;
}

// Returns the entries of a range's pages, with those that are spilled pointing into its window.
std::vector<PageEntry> entries_of(const Pages& pages, const PageRange& range) {
  require(range.first_page >= 0 &&
              range.first_page + std::ssize(range.offsets) <= std::ssize(pages.entries),
          "no such pages");
  std::vector<PageEntry> entries;
  for (const std::int64_t offset : range.offsets) {
    PageEntry entry = pages.entries[range.first_page + std::ssize(entries)];
    if (offset >= 0) {
      require(offset <= std::ssize(range.window) - pages.heads.kv * entry.pool->record_bytes,
              "a page is outside the window");
      entry.records = range.window.data() + offset;
    }
    require(entry.records, "a page is not in memory");
    entries.push_back(entry);
  }
  return entries;
}

}  // namespace

Pages::Pages(const Heads& given, PagePool exact_pool, PagePool encoded_pool,
             std::span<const TableEntry> table)
    : heads(given), exact(exact_pool), encoded(encoded_pool), max_dim(padded(heads.dim)) {
  check(heads);
  exact.keys = {16, heads.dim, heads.dim, 1, 0};
  exact.values = {16, max_dim, max_dim, 1, 2 * kPageTokens * heads.dim};
  for (const PagePool* pool : {&exact, &encoded}) {
    check(pool->keys, heads.dim, pool->record_bytes, true);
    if (heads.latent)
      require(pool->keys.own_basis < 0 && pool->keys.width >= heads.dim, "a latent is a value too");
    else
      check(pool->values, heads.dim, pool->record_bytes, false);
    max_dim = std::max({max_dim, padded(pool->keys.segments * pool->keys.width),
                        heads.latent ? 0 : pool->values.width});
  }
  std::int32_t shift = 0;
  entries.reserve(table.size());
  for (const TableEntry& entry : table) {
    const PagePool& pool = entry.encoded ? encoded : exact;
    require(-1 <= entry.slot && entry.slot < pool.slots, "no such page");
    if (entry.slot < 0) last_absent = std::ssize(entries);
    if (entry.shift != shift) {  // in double precision, since a shift grows without end
      std::vector<float>& rotation = rotations_.emplace_back();
      shift = entry.shift;
      for (double frequency : heads.frequencies)
        rotation.push_back(float(std::cos(frequency * shift)));
      for (double frequency : heads.frequencies)
        rotation.push_back(float(std::sin(frequency * shift)));
    }
    Byte* records =
        entry.slot < 0 ? nullptr : pool.records + entry.slot * heads.kv * pool.record_bytes;
    entries.push_back({&pool, records, shift ? rotations_.back().data() : nullptr});
  }
}

void attention(Machine& machine, View qkv, const float* sinks, std::span<const Span> spans,
               View out) {
  check(spans, qkv, out);
  for (const Span& span : spans)
    require(span.pages->last_absent < first_page_seen(span), "a page is not in memory");
  append_spans(machine, qkv, spans);
  attend_spans(machine, qkv, sinks, spans, nullptr, out);
}

void attention_in_range(Machine& machine, View qkv, const float* sinks, std::span<const Span> spans,
                        const PageRange& range, View out) {
  check(spans, qkv, out);
  const Pages& pages = *spans[0].pages;
  const Size first_row = spans[0].first_row;
  for (const Span& span : spans)
    require(span.pages == &pages && span.first_row >= first_row &&
                span.first_row + span.rows <= first_row + range.carried.rows &&
                range.carried.columns >= pages.heads.queries * carried_floats(pages),
            "the carried softmaxes do not fit the rows");
  const LoadedRange loaded{range.first_page, entries_of(pages, range), range.carried, first_row};
  if (range.first_page == first_page_seen(spans[0])) append_spans(machine, qkv, spans);
  attend_spans(machine, qkv, sinks, spans, &loaded, out);
}

}  // namespace tightfit

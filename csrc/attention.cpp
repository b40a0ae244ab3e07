#include "attention.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "attention_schedule.h"

namespace tightfit {
namespace {

void check(const Heads& heads) {
  const Size rotated = 2 * std::ssize(heads.frequencies);
  require(heads.kv > 0 && heads.queries % heads.kv == 0 && heads.value_dim() <= kMaxHeadDim &&
              rotated <= kMaxHeadDim && heads.latent >= 0 && heads.latent + rotated <= heads.dim,
          "these heads are not supported");
  require(heads.softcap >= 0 && (!heads.query_growth || heads.growth_period > 0) &&
              (!heads.rotated_values || heads.latent),
          "these settings of attention do not go together");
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

// Returns how many of a span's first rows see all earlier tokens, whatever the selection.
Size dense_rows(const AttentionBatch& batch, const Span& span) {
  if (!batch.selection) return span.rows;
  if (batch.selection_ratio > 1 && !batch.selects_tail) return 0;
  const Size first_sparse = (batch.selection->columns + 1) * batch.selection_ratio - 1;
  return std::clamp<Size>(first_sparse - span.position, 0, span.rows);
}

// Divides the queries into blocks, each of which decodes a page once for all its queries. A single
// token gets smaller blocks, so that there are enough for every thread. Tokens that see a selection
// share no block.
std::vector<Block> blocks_of(const AttentionBatch& batch, std::span<const Span> spans) {
  const Heads& heads = spans[0].pages->heads;
  const Size group_size = heads.queries / heads.kv;
  std::vector<Block> blocks;
  blocks.reserve(spans.size() * heads.kv);
  for (const Span& span : spans) {
    const auto divide = [&](Size first_token, Size tokens) {
      const Size count = tokens * group_size, first = first_token * group_size;
      const Size parts = ceil_div(count, span.rows > 1 ? kQueryBlock : kQueryBlock / 2);
      const Size size = round_up(ceil_div(count, parts), 6);
      for (Size head = 0; head < heads.kv; ++head)
        for (Size begin = 0; begin < count; begin += size)
          blocks.push_back({&span, head, first + begin, first + std::min(begin + size, count)});
    };
    const Size dense = dense_rows(batch, span);
    if (dense) divide(0, dense);
    for (Size token = dense; token < span.rows; ++token) divide(token, 1);
  }
  return blocks;
}

// Returns the RoPE position and the mask of one of a span's tokens.
RowMask mask_of(const AttentionBatch& batch, const Span& span, Size token) {
  if (!batch.mask.empty()) return batch.mask[span.first_row + token];
  const auto position = std::int32_t(span.position + token);
  return {position, 0, std::int32_t(span.pages->heads.first_seen(position)), position};
}

// Applies RoPE to one token's keys of some KV heads and to their queries, and writes those keys and
// values to their page.
void rotate_and_append(const Kernels& kernels, const AttentionBatch& batch, const Span& span,
                       Size token, Interval kv_heads) {
  const Pages& pages = *span.pages;
  const Heads& heads = pages.heads;
  const Rotary rotary = heads.rotary();
  const Size slot = span.position + token, position = mask_of(batch, span, token).rope_position;
  float* row = batch.qkv[span.first_row + token];
  float rotation[kMaxHeadDim];
  rotation_at(position, heads.frequencies, heads.amplitude, rotation);
  const bool grows = heads.query_growth && position >= heads.growth_period;
  const float growth =
      grows ? 1 + heads.query_growth * std::log(float(1 + position / heads.growth_period)) : 1;
  const Size group_size = batch.attends ? heads.queries / heads.kv : 0;
  for (Size head = kv_heads.first * group_size; head < kv_heads.end * group_size; ++head) {
    float* query = row + head * heads.query_stride();
    kernels.rotate(query, rotary, rotation);
    for (Size d = 0; grows && d < heads.dim; ++d) query[d] *= growth;
  }
  if (!batch.stores) return;
  const PageEntry& page = pages.entries[slot / kPageTokens];
  for (Size head = kv_heads.first; head < kv_heads.end; ++head) {
    float* key = row + heads.query_width() + head * heads.dim;
    kernels.rotate(key, rotary, rotation);
    if (page.rotation) kernels.rotate(key, rotary, page.rotation);
    Byte* record = page.records + head * pages.exact.record_bytes;
    kernels.append(key, heads.latent ? nullptr : key + heads.kv * heads.dim, heads.dim,
                   slot % kPageTokens, reinterpret_cast<std::uint16_t*>(record));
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

Size split_floats(const Pages& pages) { return carried_floats(pages) + pages.heads.value_dim(); }

Selected selected_for(const AttentionBatch& batch, const Span& span, Size token) {
  if (token < dense_rows(batch, span)) return {};
  const Size complete = (span.position + token + 1) / batch.selection_ratio;
  return {(*batch.selection)[span.first_row + token], std::min(complete, batch.selection->columns),
          batch.selection_ratio, batch.selects_tail};
}

// Applies what follows the softmax to a block's outputs: the inverse of RoPE, and the gates.
void finish_outputs(const Kernels& kernels, const AttentionBatch& batch, const Block& block,
                    const Query* queries) {
  const Heads& heads = block.span->pages->heads;
  const Size group_size = heads.queries / heads.kv, pairs = std::ssize(heads.frequencies);
  float rotation[kMaxHeadDim];
  for (Size i = block.begin; i < block.end; ++i) {
    const Query& query = queries[i - block.begin];
    if (heads.rotated_values) {
      if (i == block.begin || i % group_size == 0) {
        rotation_at(mask_of(batch, *block.span, i / group_size).rope_position, heads.frequencies,
                    heads.amplitude, rotation);
        for (float& sine : std::span(rotation + pairs, pairs)) sine = -sine;
      }
      kernels.rotate(query.output, heads.rotary(), rotation);
    }
    if (heads.gated)
      kernels.gate({Gate::sigmoid}, query.input + heads.dim, query.output, heads.value_dim(),
                   query.output);
  }
}

// Runs attention for some spans, whose keys and values are stored, over all their pages or a range.
class SpanAttention {
 public:
  SpanAttention(Machine& machine, const AttentionBatch& batch, const LoadedRange* range)
      : machine_(machine), batch_(batch), range_(range) {}

  void run(std::span<const Span> spans) {
    const std::vector<Block> blocks = blocks_of(batch_, spans);
    blocks_.reserve(blocks.size());
    shapes_.reserve(blocks.size());
    for (const Block& block : blocks) {
      const BlockShape shape = shape_of(block);
      if (shape.loaded.size() <= 0) continue;
      blocks_.push_back(block);
      shapes_.push_back(shape);
      max_dim_ = std::max(max_dim_, block.span->pages->max_dim);
    }
    each_wave(machine_, shapes_, max_dim_, [&](std::span<const BlockPart> wave) {
      attend_wave(wave);
      merge_wave(wave);
    });
  }

 private:
  BlockShape shape_of(const Block& block) const {
    const Pages& pages = *block.span->pages;
    const Size group_size = pages.heads.queries / pages.heads.kv;
    Interval seen{std::ssize(pages.entries), 0};
    for (Size token = block.begin / group_size; token * group_size < block.end; ++token) {
      const RowMask mask = mask_of(batch_, *block.span, token);
      seen.first = std::min(seen.first, mask.prefix ? 0 : mask.first / kPageTokens);
      seen.end = std::max(seen.end, mask.last / kPageTokens + 1);
    }
    Interval loaded = seen;
    if (range_) {
      loaded.first = std::max(seen.first, range_->first_page);
      loaded.end = std::min(seen.end, range_->first_page + std::ssize(range_->entries));
    }
    return {block.end - block.begin, block.span->phase, loaded, seen, split_floats(pages)};
  }

  // Attends to the parts that are not split, and fills the softmaxes of those that are.
  void attend_wave(std::span<const BlockPart> wave) {
    std::vector<Size> starts(wave.size() + 1);  // of each part, among all their tasks
    for (Size i = 0; i < std::ssize(wave); ++i)
      starts[i + 1] = starts[i] + std::max<Size>(1, wave[i].softmaxes.splits.size());
    machine_.pool.run(starts.back(), 1, [&](Size begin, Size end) {
      Size index = std::ranges::upper_bound(starts, begin) - starts.begin() - 1;
      for (; begin < end; begin = starts[++index]) {
        const BlockPart& part = wave[index];
        const Size first = part.softmaxes.splits.first - starts[index];
        if (part.softmaxes.data)
          attend_splits(part, {first + begin, first + std::min(end, starts[index + 1])});
        else
          attend(part, {0, shapes_[part.block].queries}, nullptr);
      }
    });
  }

  // Merges the splits' softmaxes into their queries', a few queries at a time.
  void merge_wave(std::span<const BlockPart> wave) {
    Size queries = 0;
    for (const BlockPart& part : wave)
      if (part.softmaxes.data) queries += shapes_[part.block].queries;
    if (!queries) return;
    const Size task_queries = ceil_div(queries, 2 * machine_.pool.threads());

    struct Task {
      const BlockPart* part;
      Interval queries;
      float* carried;
    };
    std::vector<Task> tasks;
    tasks.reserve(queries / task_queries + wave.size());
    // Only a wave's first part can continue a block, and only its last can leave one unfinished.
    std::vector<float> continued = std::exchange(unfinished_, {});
    for (const BlockPart& part : wave) {
      if (!part.softmaxes.data) continue;
      const BlockShape& shape = shapes_[part.block];
      const bool continues = !range_ && part.pages.first > shape.loaded.first;
      float* carried = continues ? continued.data() : nullptr;
      if (!range_ && part.pages.end < shape.loaded.end) {
        if (continues) unfinished_.swap(continued);
        unfinished_.resize(shape.queries * carried_floats(*blocks_[part.block].span->pages));
        carried = unfinished_.data();
      }
      for (Size first = 0; first < shape.queries; first += task_queries)
        tasks.push_back({&part, {first, std::min(first + task_queries, shape.queries)}, carried});
    }
    machine_.pool.run(std::ssize(tasks), 1, [&](Size begin, Size end) {
      for (const Task& task : std::span(tasks).subspan(begin, end - begin))
        attend(*task.part, task.queries, task.carried);
    });
  }

  void attend_splits(const BlockPart& part, Interval splits) const {
    const Block& block = blocks_[part.block];
    Query queries[kQueryBlock];
    fill_queries(block, queries);
    SplitSoftmaxes out = part.softmaxes;
    out.data = part.softmaxes.of(splits.first, 0);
    out.splits = splits;
    machine_.kernels.attend_splits(kv_head(part), queries, block.end - block.begin, scale_of(block),
                                   out, scratch_for(block));
  }

  // Attends some of a block's queries to a part. `carried` has the whole block's softmaxes between
  // waves, unless the range has them.
  void attend(const BlockPart& part, Interval chosen, float* carried) const {
    const Block& whole = blocks_[part.block];
    const Block block{whole.span, whole.head, whole.begin + chosen.first, whole.begin + chosen.end};
    Query queries[kQueryBlock];
    fill_queries(block, queries);
    for (Size i = 0; carried && i < chosen.size(); ++i)
      queries[i].carried = carried + (chosen.first + i) * carried_floats(*block.span->pages);
    SplitSoftmaxes ready = part.softmaxes;
    ready.data += chosen.first * ready.query_stride;
    const KVHead kv = kv_head(part);
    machine_.kernels.attend(kv, queries, chosen.size(), scale_of(block), ready, scratch_for(block));
    if (kv.loaded.end == kv.seen.end) finish_outputs(machine_.kernels, batch_, block, queries);
  }

  void fill_queries(const Block& block, Query* queries) const {
    const Pages& pages = *block.span->pages;
    const Heads& heads = pages.heads;
    const Size group_size = heads.queries / heads.kv;
    for (Size i = block.begin; i < block.end; ++i) {
      const Size row = block.span->first_row + i / group_size;
      const Size head = block.head * group_size + i % group_size;
      const RowMask mask = mask_of(batch_, *block.span, i / group_size);
      const float* prior = batch_.prior ? (*batch_.prior)[row] : nullptr;
      float* carried = range_ ? range_->carried[row - range_->first_row] : nullptr;
      const bool carries_splits = carried && block.span->phase == Phase::decode;
      float* open_splits =
          carries_splits ? carried + heads.queries * carried_floats(pages) : nullptr;
      queries[i - block.begin] = {
          .input = batch_.qkv[row] + head * heads.query_stride(),
          .output = batch_.out[row] + head * heads.value_dim(),
          .prefix = mask.prefix,
          .first = mask.first,
          .last = mask.last,
          .sink = batch_.sinks ? batch_.sinks + head : nullptr,
          .carried = carried ? carried + head * carried_floats(pages) : nullptr,
          .open_split = open_splits ? open_splits + head * split_floats(pages) : nullptr,
          .prior = prior ? prior + heads.outputs() + 2 * head : nullptr,
          .prior_sum = prior ? prior + head * heads.value_dim() : nullptr};
    }
  }

  KVHead kv_head(const BlockPart& part) const {
    const Block& block = blocks_[part.block];
    const Pages& pages = *block.span->pages;
    const Heads& heads = pages.heads;
    const Size token = block.begin / (heads.queries / heads.kv);
    return {.pages = range_ ? &range_->entries[part.pages.first - range_->first_page]
                            : &pages.entries[part.pages.first],
            .loaded = part.pages,
            .seen = shapes_[part.block].seen,
            .encoded_values = &encoded_values(pages),
            .head = block.head,
            .key_dim = heads.dim,
            .value_dim = heads.value_dim(),
            .latent = heads.latent > 0,
            .rotary = heads.rotary(),
            .phase = block.span->phase,
            .max_dim = pages.max_dim,
            .selected = selected_for(batch_, *block.span, token)};
  }

  static ScoreScale scale_of(const Block& block) {
    return {block.span->pages->heads.scale, block.span->pages->heads.softcap};
  }

  static Byte* scratch_for(const Block& block) {
    return thread_scratch(attention_scratch_bytes(block.span->pages->max_dim));
  }

  Machine& machine_;
  const AttentionBatch& batch_;
  const LoadedRange* const range_;
  std::vector<Block> blocks_;
  std::vector<BlockShape> shapes_;
  Size max_dim_ = 0;
  std::vector<float> unfinished_;  // the softmaxes of the block that goes on in the next wave
};

void check(const AttentionBatch& batch, const Heads& heads) {
  const Size rows = batch.qkv.rows;
  require((batch.qkv.columns == heads.inputs() ||
           (!batch.stores && batch.qkv.columns == heads.query_width())) &&
              batch.out.columns == heads.outputs() && batch.out.rows == rows,
          "the buffers do not fit the heads");
  require(
      batch.mask.empty() || (std::ssize(batch.mask) == rows && !batch.selection && !heads.window),
      "a mask needs a line for each row, and goes with neither a selection nor a window");
  require(!batch.selection || (batch.selection->rows == rows && batch.selection_ratio > 0),
          "the selection does not fit the rows");
  require(!batch.prior || (batch.prior->rows == rows && !batch.sinks &&
                           batch.prior->columns == heads.outputs() + 2 * heads.queries),
          "the prior softmaxes do not fit the heads");
}

void check(const AttentionBatch& batch, std::span<const Span> spans) {
  for (const auto& [pages, first_row, rows, position, phase] : spans) {
    require(pages && pages->heads.queries == spans[0].pages->heads.queries &&
                pages->heads.kv == spans[0].pages->heads.kv,
            "the spans have different heads");
    check(batch, pages->heads);
    require(rows > 0 && first_row >= 0 && first_row + rows <= batch.qkv.rows, "no such rows");
    const Size used = ceil_div(position + rows, kPageTokens);
    require(position >= 0 && used <= std::ssize(pages->entries), "a sequence has too few pages");
    for (Size page = position / kPageTokens; batch.stores && page < used; ++page) {
      require(pages->entries[page].pool == &pages->exact, "an encoded page cannot be added to");
      require(pages->entries[page].records, "a page is not in memory");
    }
    if (batch.mask.empty() || !batch.attends) continue;
    for (const RowMask& mask : batch.mask.subspan(first_row, rows))
      require(0 <= mask.prefix && mask.prefix <= mask.first && mask.first <= mask.last &&
                  mask.last < kPageTokens * std::ssize(pages->entries),
              "a mask names tokens that are not there");
  }
}

// A key is a column of its page, so neighbouring tokens write to the same cache lines. One task
// therefore takes all of those. If that leaves threads idle, the KV heads are divided too.
void append_spans(Machine& machine, const AttentionBatch& batch, std::span<const Span> spans) {
  constexpr Size kLineTokens = sizeof(CacheLine) / 2, kSerialFloats = 4096;
  std::vector<std::pair<const Span*, Interval>> runs;  // of tokens
  Size tokens = 0;
  for (const Span& span : spans) {
    tokens += span.rows;
    for (Size first = 0, end = 0; first < span.rows; first = end) {
      end = std::min(span.rows, first + kLineTokens - (span.position + first) % kLineTokens);
      runs.push_back({&span, {first, end}});
    }
  }
  if (runs.empty()) return;
  // Each task works out its tokens' angles again, so heads are divided no further than needed.
  const Size kv = spans[0].pages->heads.kv;
  const bool is_small = tokens * batch.qkv.columns <= kSerialFloats;
  const Size parts = is_small ? 1 : std::min(kv, ceil_div(machine.pool.threads(), runs.size()));
  const Size tasks = std::ssize(runs) * parts;
  machine.pool.run(tasks, is_small ? tasks : 1, [&](Size begin, Size end) {
    for (Size task = begin; task < end; ++task) {
      const auto [span, run] = runs[task / parts];
      const Interval kv_heads{task % parts * kv / parts, (task % parts + 1) * kv / parts};
      for (Size token = run.first; token < run.end; ++token)
        rotate_and_append(machine.kernels, batch, *span, token, kv_heads);
    }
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
  for (Size page = range.first_page; page < range.first_page + std::ssize(range.offsets); ++page) {
    PageEntry& entry = entries.emplace_back(pages.entries[page]);
    entry.records =
        page_in_range(range, page, entry.records, pages.heads.kv * entry.pool->record_bytes);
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
    require(!entry.shift || !heads.rotated_values, "rotated values cannot be shifted");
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

Size attention_bytes(Size max_dim) {
  return attention_scratch_bytes(max_dim) + 4 * waiting_floats(max_dim);
}

void rotation_at(Size position, std::span<const float> frequencies, float amplitude, float* out) {
  for (std::size_t i = 0; i < frequencies.size(); ++i) {
    const float angle = position * frequencies[i];
    out[i] = std::cos(angle) * amplitude;
    out[frequencies.size() + i] = std::sin(angle) * amplitude;
  }
}

Byte* page_in_range(const PageRange& range, Size page, Byte* resident, Size page_bytes) {
  const std::int64_t offset = range.offsets[page - range.first_page];
  require(offset >= 0 || resident, "a page is not in memory");
  if (offset < 0) return resident;
  require(offset <= std::ssize(range.window) - page_bytes, "a page is outside the window");
  return range.window.data() + offset;
}

void attention(Machine& machine, const AttentionBatch& batch, std::span<const Span> spans) {
  check(batch, spans);
  for (const Span& span : spans)
    require(!batch.attends || span.pages->last_absent < first_page_seen(span),
            "a page is not in memory");
  append_spans(machine, batch, spans);
  if (batch.attends) SpanAttention(machine, batch, nullptr).run(spans);
}

void attention_in_range(Machine& machine, const AttentionBatch& batch, std::span<const Span> spans,
                        const PageRange& range) {
  check(batch, spans);
  const Pages& pages = *spans[0].pages;
  const Size first_row = spans[0].first_row;
  for (const Span& span : spans) {
    const Size floats =
        carried_floats(pages) + (span.phase == Phase::decode ? split_floats(pages) : 0);
    require(span.pages == &pages && span.first_row >= first_row &&
                span.first_row + span.rows <= first_row + range.carried.rows &&
                range.carried.columns >= pages.heads.queries * floats,
            "the carried softmaxes do not fit the rows");
  }
  const LoadedRange loaded{range.first_page, entries_of(pages, range), range.carried, first_row};
  if (range.first_page == first_page_seen(spans[0])) append_spans(machine, batch, spans);
  SpanAttention(machine, batch, &loaded).run(spans);
}

void attend_all(Machine& machine, View queries, View keys, View values, Size heads, float scale,
                std::span<const Size> lengths, View out) {
  const Size width = queries.columns;
  require(heads > 0 && width > 0 && width % heads == 0 && width / heads <= 2 * kMaxHeadDim &&
              keys.columns == width && values.columns == width && out.columns == width &&
              out.rows == queries.rows && values.rows == keys.rows && keys.rows > 0,
          "the buffers do not fit the heads");
  struct Job {
    Size first_query, queries, first_key, keys;
  };
  std::vector<Job> jobs;
  const auto divide = [&](Size first, Size query_count, Size key_count) {
    for (Size done = 0; done < query_count; done += kQueryBlock)
      jobs.push_back({first + done, std::min(kQueryBlock, query_count - done), first, key_count});
  };
  Size rows = 0;
  for (Size length : lengths) {
    require(0 < length && length <= keys.rows - rows, "the lengths do not fit the rows");
    divide(rows, length, length);
    rows += length;
  }
  require(lengths.empty() || (rows == queries.rows && rows == keys.rows),
          "the lengths do not fit the rows");
  if (lengths.empty()) divide(0, queries.rows, keys.rows);

  const Size dim = width / heads;
  machine.pool.run(std::ssize(jobs) * heads, 1, [&](Size begin, Size end) {
    for (Size number = begin; number < end; ++number) {
      const Job& job = jobs[number / heads];
      const Size column = number % heads * dim;
      Query block[kQueryBlock];
      for (Size i = 0; i < job.queries; ++i)
        block[i] = {queries[job.first_query + i] + column, out[job.first_query + i] + column};
      const KVRows kv{keys[job.first_key] + column,
                      values[job.first_key] + column,
                      keys.stride,
                      values.stride,
                      job.keys,
                      dim};
      machine.kernels.attend_rows(kv, block, job.queries, scale,
                                  thread_scratch(attention_scratch_bytes(padded(dim))));
    }
  });
}

}  // namespace tightfit

// Runs whole operations of random shapes on an instruction set and on the portable kernels, and
// compares the results. The Python tests hold the portable kernels to numpy.
#include <algorithm>
#include <cmath>
#include <utility>

#include "check.h"
#include "entries.h"
#include "recurrence.h"
#include "rowwise.h"
#include "streams.h"

namespace tightfit {
namespace {

using Result = std::vector<float>;

Result activation(Machine& machine) {
  Floats x(2, 2 * between(1, 50));
  const Gate how{Gate::Kind(between(0, Gate::situ)), 1.5f, float(between(0, 2)),
                 between(0, 1) == 1};
  gate(machine, how, false, x.view);
  soft_cap(machine, x.view, 3);
  return x.values;
}

Result norms_and_streams(Machine& machine) {
  const Size width = between(2, 300), streams = between(1, 4);
  Floats hidden(2, streams * width), x(2, width), weight(1, width), bias(1, width);
  Floats weights(2, streams), mixing(2, streams * streams);
  dot_streams(machine, hidden.view, hidden.view, 1.0f / width, weights.view);
  sum_streams(machine, hidden.view, weights.view, 0.5f, x.view);
  layer_norm(machine, x.view, weight.view, bias.view, 1e-3f, x.view);
  add_to_streams(machine, hidden.view, x.view, weights.view, mixing.view);
  rms_norm(machine, hidden.view, std::nullopt, 1e-3f, width, hidden.view, width);
  multiply(machine, hidden.view, weights.view);
  return hidden.values;
}

// Runs a sequence whose last row is tentative. `sizes` are those of the layer's vectors.
template <class Shape>
Result run_recurrent(Machine& machine, const Shape& shape, std::initializer_list<Size> sizes) {
  const Size tokens = between(2, 12);
  Floats x(tokens, shape.inputs()), separate_out(tokens, shape.outputs());
  const Floats& out = std::is_same_v<Shape, Convolution> ? x : separate_out;
  std::vector<Floats> owners;
  std::vector<View> vectors;
  owners.reserve(sizes.size());
  for (Size size : sizes) vectors.push_back(owners.emplace_back(1, size).view);
  std::vector<float> state(shape.state_floats(), NAN);
  const StateSpan span{tokens, 0, state.data(), 1};
  recur(machine, shape, {x.view, vectors, {&span, 1}, out.view});
  return out.values;
}

Result delta_by_channel(Machine& machine) {
  const DeltaHeads heads{1, 2, between(2, 30), between(2, 70), 3, 0.1f, false, true};
  return run_recurrent(machine, heads,
                       {heads.convolution().channels * 3, 2, heads.steps(), heads.value_dim});
}

Result mamba(Machine& machine) {
  const MambaHeads heads{4, between(2, 50), 2, between(1, 20), 4, 0.1f};
  const Size channels = heads.convolution().channels;
  return run_recurrent(machine, heads, {channels * 4, 4, 4, heads.outputs(), 4, channels});
}

Result dilated_convolution(Machine& machine) {
  const Convolution shape{between(1, 70), 3, between(1, 3)};
  return run_recurrent(machine, shape, {shape.channels * 3});
}

Result pooling(Machine& machine) {
  const Pooling shape{between(1, 70), between(1, 5), true, between(0, 1) == 1};
  return run_recurrent(machine, shape, {shape.ratio * shape.width()});
}

Result attention_with_no_cache(Machine& machine) {
  const Size width = 2 * between(1, 40), rows = between(1, 80);
  Floats queries(between(1, 9), width), keys(rows, width), values(rows, width),
      out(queries.view.rows, width);
  attend_all(machine, queries.view, keys.view, values.view, 2, 0.2f, {}, out.view);
  return out.values;
}

// One sequence's exact pages, at first full of NaNs. With no RoPE, they round alike everywhere.
struct ExactPages {
  Heads heads;
  Size record = 2 * kPageTokens * (heads.dim + (heads.latent ? 0 : padded(heads.dim)));
  std::vector<Byte> records = std::vector<Byte>(2 * record, 0xff);
  PagePool pool{records.data(),
                2,
                record,
                {16, heads.dim, heads.dim, 1, 0},
                {16, padded(heads.dim), 16, 1, 0}};
  Pages::TableEntry table[2] = {{0, 1, 0}, {0, 0, 0}};
  Pages pages{heads, pool, pool, table};
};

Result masked_attention(Machine& machine) {
  const Size tokens = between(2, 90);
  const ExactPages cache{
      {.queries = 2, .kv = 1, .dim = between(1, 30), .scale = 0.3f, .softcap = 2}};
  Floats qkv(tokens, cache.heads.inputs()), out(tokens, cache.heads.outputs());
  std::vector<RowMask> mask;
  for (Size token = 0; token < tokens; ++token) {
    const auto first = std::int32_t(between(0, tokens - 1));
    mask.push_back(
        {0, std::int32_t(between(0, first)), first, std::int32_t(between(first, tokens - 1))});
  }
  const Span span{&cache.pages, 0, tokens, 0};
  attention(machine, {.qkv = qkv.view, .out = out.view, .mask = mask}, {&span, 1});
  return out.values;
}

// An indexer's choice guides attention to entries, and then to tokens. Its inputs are whole
// numbers, so that its scores are exact, and it chooses alike everywhere.
Result sparse_attention(Machine& machine) {
  const Size tokens = between(2, 100), dim = between(1, 30), count = between(1, 5),
             top = between(1, 20);
  const Entries entries{dim, between(1, 3)};
  std::vector<Byte> first_page(entries.page_bytes(), 0xff), second_page = first_page;
  const EntryPages pages{entries, {first_page.data(), second_page.data()}};
  const EntrySpan entry_span{&pages, 0, tokens, 0};
  Floats queries(tokens, count * dim), keys(tokens, dim), work(tokens, index_work_floats(top)),
      chosen(tokens, top);
  for (Floats* inputs : {&queries, &keys})
    for (float& value : inputs->values) value = std::round(value);
  index_entries(machine, {queries.view, keys.view, {}, work.view, chosen.view}, {&entry_span, 1},
                nullptr);

  Floats prior(tokens, count * (dim + 2));
  attend_entries(machine, {queries.view, keys.view, 0.2f, nullptr, chosen.view, prior.view},
                 {&entry_span, 1}, nullptr);

  const ExactPages cache{
      {.queries = count, .kv = 1, .dim = dim, .scale = 0.3f, .latent = between(0, 1) * dim}};
  Floats qkv(tokens, cache.heads.inputs()), out(tokens, cache.heads.outputs());
  const Span span{&cache.pages, 0, tokens, 0};
  attention(machine,
            {.qkv = qkv.view,
             .out = out.view,
             .selection = chosen.view,
             .selection_ratio = entries.ratio,
             .selects_tail = true,
             .prior = prior.view},
            {&span, 1});
  return out.values;
}

}  // namespace

void compare_with_portable(Machine& machine, unsigned seed) {
  const std::mt19937 outer = std::exchange(generator, std::mt19937(seed));
  Machine portable(*supported_kernels().back(), 1);
  const auto compare = [&](Result (*operation)(Machine&), const char* what) {
    const std::mt19937 before = generator;
    const Result found = operation(machine);
    generator = before;
    const auto is_close = [](float a, float b) {
      return std::abs(a - b) <= 1e-4f * (1 + std::abs(b));
    };
    expect(std::ranges::equal(found, operation(portable), is_close), what);
  };
  for (int round = 0; round < 8; ++round) compare(activation, "activations");
  compare(norms_and_streams, "norms and streams");
  compare(delta_by_channel, "the delta rule by channel");
  compare(mamba, "Mamba-2");
  compare(dilated_convolution, "a dilated convolution");
  compare(pooling, "pooling");
  compare(attention_with_no_cache, "attention with no cache");
  compare(masked_attention, "masked attention");
  compare(sparse_attention, "sparse attention");
  generator = outer;
}

}  // namespace tightfit

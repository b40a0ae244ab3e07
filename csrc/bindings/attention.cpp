// The bindings of attention and of its KV pages.
#include "../attention.h"

#include "../kv_encoding.h"
#include "bindings.h"

namespace tightfit {
namespace {

using Basis = std::optional<Array<const float, 3>>;  // [1 or heads, lines, padded lanes]

// A `Coding` that keeps its arrays alive.
struct OwnedCoding : Coding {
  std::optional<Array<const float>> levels_owner;
  Basis basis_owner, back_owner;

  // The bases are not in the pages, so `Pages` cannot check their sizes.
  const Coding& checked(const Heads& heads) const {
    const auto fits = [&](const Basis& array, Size lines, Size lanes) {
      return array && (array->shape(0) == 1 || Size(array->shape(0)) == heads.kv) &&
             Size(array->shape(1)) == lines && Size(array->shape(2)) == padded(lanes);
    };
    require(!basis || (fits(basis_owner, heads.dim, width) && fits(back_owner, width, heads.dim)),
            "a basis does not fit the heads");
    return *this;
  }
};

void make_coding(OwnedCoding* self, int bits, Size width, Size group, Size segments, Size codes,
                 Size mean, Size own_basis, Size own_levels, Size scales, Size zeros,
                 std::optional<Array<const float>> levels, Basis basis, Basis back) {
  require(!levels || (bits <= 4 && levels->size() == 1u << bits), "each code needs a level");
  const auto data = [](const auto& array) { return array ? array->data() : nullptr; };
  const Size stride = basis && basis->shape(0) > 1 ? basis->stride(0) : 0;
  new (self) OwnedCoding{{bits, width, group, segments, codes, mean, own_basis, own_levels, scales,
                          zeros, data(levels), data(basis), data(back), stride},
                         levels,
                         basis,
                         back};
}

void make_pages(Pages* self, const Heads& heads, const Array<Byte, 3>& exact,
                const Array<Byte, 3>& encoded, const OwnedCoding& keys, const OwnedCoding& values,
                const Array<const std::int32_t, 2>& table) {
  const auto pool = [&](const Array<Byte, 3>& records) {
    require(Size(records.shape(1)) == heads.kv && table.shape(1) == 3, "the pages do not fit");
    return PagePool{records.data(), Size(records.shape(0)), Size(records.shape(2)),
                    keys.checked(heads), values.checked(heads)};
  };
  new (self) Pages(heads, pool(exact), pool(encoded),
                   {reinterpret_cast<const Pages::TableEntry*>(table.data()), table.shape(0)});
}

using SequenceRows = std::tuple<const Pages*, Size, Size, Size>;  // first row, rows, position

// Splits each sequence's rows into a span for each run of one phase.
std::vector<Span> spans_of(const Phases& phases, const std::vector<SequenceRows>& sequences) {
  std::vector<Span> spans;
  for (const auto& [pages, first, rows, position] : sequences) {
    require(pages && first >= 0 && first + rows <= std::ssize(phases.values), "no such rows");
    for (Size row = first; row < first + rows; ++row) {
      if (row == first || phases.values[row] != spans.back().phase)
        spans.push_back({pages, row, 0, position + row - first, phases.values[row]});
      ++spans.back().rows;
    }
  }
  require(!spans.empty(), "there are no rows");
  return spans;
}

// The parts of an `AttentionBatch` that few layers have. It keeps its mask alive.
struct AttentionOptions {
  std::optional<Array<const std::int32_t, 2>> mask = {};
  std::optional<View> selection = {};
  Size ratio = 1;
  bool tail = false;
  std::optional<View> prior = {};
  bool stores = true, attends = true;
};

AttentionBatch batch_of(View qkv, View out, const Rows* sinks, const Heads& heads,
                        const AttentionOptions* options) {
  AttentionBatch batch{qkv, out, one_row(sinks, heads.queries)};
  if (!options) return batch;
  if (const auto& mask = options->mask) {
    require(mask->shape(1) == 4, "a mask has four numbers for each row");
    batch.mask = {reinterpret_cast<const RowMask*>(mask->data()), mask->shape(0)};
  }
  batch.selection = options->selection;
  batch.selection_ratio = options->ratio;
  batch.selects_tail = options->tail;
  batch.prior = options->prior;
  batch.stores = options->stores;
  batch.attends = options->attends;
  return batch;
}

void attend(Machine& machine, View qkv, const Phases& phases,
            const std::vector<SequenceRows>& sequences, View out, const Rows* sinks,
            const AttentionOptions* options) {
  const std::vector<Span> spans = spans_of(phases, sequences);
  const AttentionBatch batch = batch_of(qkv, out, sinks, spans[0].pages->heads, options);
  machine.run_and_capture(
      spans, [=, &machine](std::span<const Span> moved) { attention(machine, batch, moved); });
}

void attend_in_range(Machine& machine, View qkv, const Phases& phases, const SequenceRows& sequence,
                     Size first_page, const Array<const std::int64_t>& offsets,
                     const Array<Byte>& window, View carried, View out, const Rows* sinks,
                     const AttentionOptions* options) {
  const std::vector<Span> spans = spans_of(phases, {sequence});
  const PageRange range{
      first_page, {offsets.data(), offsets.size()}, {window.data(), window.size()}, carried};
  attention_in_range(machine, batch_of(qkv, out, sinks, spans[0].pages->heads, options), spans,
                     range);
}

}  // namespace

void bind_attention(nb::module_& m, nb::class_<Machine>& machine) {
  m.attr("PAGE_TOKENS") = kPageTokens;
  m.attr("MAX_HEAD_DIM") = kMaxHeadDim;
  m.attr("CARRIED_FLOATS") = kCarriedFloats;
  m.def("attention_bytes", attention_bytes);

  nb::class_<Heads>(m, "Heads")
      .def(nb::init<Size, Size, Size, float, Size, std::vector<float>, float, bool, bool, Size,
                    float, float, Size, bool>(),
           "queries"_a, "kv"_a, "dim"_a, "scale"_a, "window"_a, "frequencies"_a, "amplitude"_a,
           "adjacent"_a = false, "gated"_a = false, "latent"_a = 0, "softcap"_a = 0,
           "query_growth"_a = 0, "growth_period"_a = 0, "rotated_values"_a = false)
      .def_prop_ro("query_width", &Heads::query_width)
      .def_prop_ro("inputs", &Heads::inputs)
      .def_prop_ro("outputs", &Heads::outputs)
      .def_ro("kv", &Heads::kv)
      .def_ro("queries", &Heads::queries)
      .def_ro("scale", &Heads::scale)
      .def_ro("window", &Heads::window)
      .def_ro("amplitude", &Heads::amplitude)
      .def_ro("gated", &Heads::gated)
      .def_ro("dim", &Heads::dim)
      .def_ro("latent", &Heads::latent)
      .def_ro("softcap", &Heads::softcap)
      .def_ro("query_growth", &Heads::query_growth)
      .def_ro("growth_period", &Heads::growth_period)
      .def_ro("rotated_values", &Heads::rotated_values)
      .def_ro("adjacent", &Heads::adjacent)
      .def_ro("frequencies", &Heads::frequencies);
  nb::class_<OwnedCoding>(m, "Coding")
      .def("__init__", make_coding, "bits"_a, "width"_a, "group"_a, "segments"_a, "codes"_a,
           "mean"_a = -1, "own_basis"_a = -1, "own_levels"_a = -1, "scales"_a = -1, "zeros"_a = -1,
           "levels"_a.noconvert() = nb::none(), "basis"_a.noconvert() = nb::none(),
           "back"_a.noconvert() = nb::none())
      .def_ro("bits", &OwnedCoding::bits)
      .def_ro("width", &OwnedCoding::width)
      .def_ro("group", &OwnedCoding::group)
      .def_ro("codes", &OwnedCoding::codes)
      .def_ro("mean", &OwnedCoding::mean)
      .def_ro("scales", &OwnedCoding::scales)
      .def_ro("zeros", &OwnedCoding::zeros);
  nb::class_<Pages>(m, "Pages")
      .def("__init__", make_pages, "heads"_a, "exact"_a.noconvert(), "encoded"_a.noconvert(),
           "keys"_a, "values"_a, "table"_a, nb::keep_alive<1, 3>(), nb::keep_alive<1, 4>(),
           nb::keep_alive<1, 5>(), nb::keep_alive<1, 6>());
  nb::class_<AttentionOptions>(m, "CpuAttentionOptions")
      .def(nb::init<decltype(AttentionOptions::mask), std::optional<View>, Size, bool,
                    std::optional<View>, bool, bool>(),
           "mask"_a.noconvert() = nb::none(), "selection"_a = nb::none(), "ratio"_a = 1,
           "tail"_a = false, "prior"_a = nb::none(), "stores"_a = true, "attends"_a = true);

  machine
      .def("attention", attend, "qkv"_a, "phases"_a, "spans"_a, "out"_a, "sinks"_a = nb::none(),
           "options"_a = nb::none(), Unlocked())
      .def("attention_in_range", attend_in_range, "qkv"_a, "phases"_a, "span"_a, "first_page"_a,
           "offsets"_a, "window"_a.noconvert(), "carried"_a, "out"_a, "sinks"_a = nb::none(),
           "options"_a = nb::none(), Unlocked())
      .def(
          "attend_all",
          [](Machine& machine, View queries, View keys, View values, Size heads, float scale,
             const std::vector<Size>& lengths,
             View out) { attend_all(machine, queries, keys, values, heads, scale, lengths, out); },
          Unlocked())
      .def(
          "encode_evenly",
          [](Machine& machine, const Pages& pages, Size page, bool keys, const Array<Byte>& to) {
            return encode_evenly(machine, pages, page, keys, {to.data(), to.size()});
          },
          Unlocked());
}

}  // namespace tightfit

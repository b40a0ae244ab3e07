// The bindings of indexers and of attention over compressed tokens.
#include "../entries.h"

#include "bindings.h"

namespace tightfit {
namespace {

using SequenceRows = std::tuple<const EntryPages*, Size, Size, Size>;  // first row, rows, position
using Range =
    std::tuple<Size, Array<const std::int64_t>, Array<Byte>>;  // first page, offsets, window

void make_pages(EntryPages* self, const Entries& entries, const Array<Byte, 3>& pool,
                const Array<const std::int32_t>& slots) {
  const Size page_bytes = entries.page_bytes();
  require(pool.shape(1) == 1 && Size(pool.shape(2)) == page_bytes, "the pages do not fit");
  std::vector<Byte*> pages;
  for (std::int32_t slot : std::span(slots.data(), slots.size())) {
    require(-1 <= slot && slot < Size(pool.shape(0)), "no such page");
    pages.push_back(slot < 0 ? nullptr : pool.data() + slot * page_bytes);
  }
  new (self) EntryPages{entries, std::move(pages)};
}

// Runs an operation on one range of pages, or else on all of them, which a decode graph captures.
template <class Batch>
void run(Machine& machine,
         void (*operation)(Machine&, const Batch&, std::span<const EntrySpan>, const PageRange*),
         const Batch& batch, const std::vector<SequenceRows>& sequences,
         const std::optional<Range>& range) {
  std::vector<EntrySpan> spans;
  for (const auto& [pages, first_row, rows, position] : sequences)
    spans.push_back({pages, first_row, rows, position});
  if (range) {
    const auto& [first_page, offsets, window] = *range;
    const PageRange pages{
        first_page, {offsets.data(), offsets.size()}, {window.data(), window.size()}, {}};
    return operation(machine, batch, spans, &pages);
  }
  machine.run_and_capture(spans, [=, &machine](std::span<const EntrySpan> moved) {
    operation(machine, batch, moved, nullptr);
  });
}

void select_entries(Machine& machine, View queries, View keys, std::optional<View> head_weights,
                    View work, View out, const std::vector<SequenceRows>& spans,
                    const std::optional<Range>& range) {
  run(machine, index_entries, IndexBatch{queries, keys, head_weights, work, out}, spans, range);
}

void attend(Machine& machine, View queries, View keys, float scale, const Rows* sinks,
            std::optional<View> selection, View out, const std::vector<SequenceRows>& spans,
            const std::optional<Range>& range) {
  require(keys.columns > 0, "the buffers do not fit the entries");
  const float* scores = one_row(sinks, queries.columns / keys.columns);
  run(machine, attend_entries, EntryAttentionBatch{queries, keys, scale, scores, selection, out},
      spans, range);
}

}  // namespace

void bind_entries(nb::module_& m, nb::class_<Machine>& machine) {
  m.def("index_work_floats", index_work_floats);
  nb::class_<Entries>(m, "Entries")
      .def(
          "__init__",
          [](Entries* self, Size dim, Size ratio, std::vector<float> frequencies, float amplitude,
             bool adjacent, Size first_rotated) {
            Entries entries{dim, ratio, std::move(frequencies), amplitude, adjacent, first_rotated};
            entries.check();
            new (self) Entries(std::move(entries));
          },
          "dim"_a, "ratio"_a, "frequencies"_a = nb::tuple(), "amplitude"_a = 1,
          "adjacent"_a = false, "first_rotated"_a = 0)
      .def_prop_ro("page_bytes", &Entries::page_bytes)
      .def_ro("dim", &Entries::dim)
      .def_ro("ratio", &Entries::ratio)
      .def_ro("frequencies", &Entries::frequencies)
      .def_ro("amplitude", &Entries::amplitude)
      .def_ro("adjacent", &Entries::adjacent)
      .def_ro("first_rotated", &Entries::first_rotated);
  nb::class_<EntryPages>(m, "CpuEntryPages")
      .def("__init__", make_pages, "entries"_a, "pool"_a.noconvert(), "slots"_a,
           nb::keep_alive<1, 3>());

  machine
      .def("index_entries", select_entries, "queries"_a, "keys"_a, "head_weights"_a.none(),
           "work"_a, "out"_a, "spans"_a, "pages"_a.none(), Unlocked())
      .def("attend_entries", attend, "queries"_a, "keys"_a, "scale"_a, "sinks"_a.none(),
           "selection"_a.none(), "out"_a, "spans"_a, "pages"_a.none(), Unlocked());
}

}  // namespace tightfit

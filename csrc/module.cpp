// The Python module tightfit.ops._native. bindings/ has its operations by area, and _native.pyi
// says what each does.
#include <nanobind/stl/string.h>

#include "bindings/bindings.h"
#include "sampling.h"

using namespace tightfit;

namespace {

void make_machine(Machine* self, const std::string& isa, int threads) {
  for (const Kernels* kernels : supported_kernels())
    if (isa == kernels->name) return void(new (self) Machine(*kernels, threads));
  require(false, "this CPU does not run that instruction set");
}

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // a model may well be alive at exit
  m.def("draw", [](const Array<const float>& scores, float floor, std::uint64_t seed,
                   std::uint64_t position) {
    return draw({scores.data(), scores.size()}, floor, seed, position);
  });
  m.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : supported_kernels()) names.push_back(kernels->name);
    return names;
  });

  nb::class_<View>(m, "View");
  nb::class_<Rows, View>(m, "Rows").def(nb::init<Floats>(), "array"_a.noconvert());
  nb::class_<Memory>(m, "Memory").def(nb::init<Array<Byte>>(), "array"_a.noconvert());
  nb::class_<RowMap>(m, "RowMap");
  nb::class_<DecodeGraph>(m, "CpuDecodeGraph")
      .def(nb::init<>())
      .def("replay", &DecodeGraph::replay, Unlocked());
  nb::class_<Phases>(m, "Phases")
      .def(nb::init<const std::vector<bool>&>())
      .def_ro("identity", &Phases::identity);
  nb::class_<Machine> machine(m, "Machine");
  machine.def("__init__", make_machine)
      .def(
          "capture", [](Machine& machine, DecodeGraph* graph) { machine.capturing = graph; },
          "graph"_a.none());

  bind_weights(m, machine);
  bind_rowwise(m, machine);
  bind_moe(m, machine);
  bind_attention(m, machine);
  bind_entries(m, machine);
  bind_recurrence(m, machine);
}

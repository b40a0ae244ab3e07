// The Python module tightfit.ops._native. bindings/ has its operations by area, and _native.pyi
// says what each does.
#include <nanobind/stl/string.h>

#include <unordered_map>
#include <utility>

#include "bindings/bindings.h"
#include "entries.h"
#include "sampling.h"

using namespace tightfit;

namespace {

void make_machine(Machine* self, const std::string& isa, int threads) {
  for (const Kernels* kernels : supported_kernels())
    if (isa == kernels->name) return void(new (self) Machine(*kernels, threads));
  require(false, "this CPU does not run that instruction set");
}

// Returns the address of the `Pages` or the `EntryPages` that Python holds.
const void* address_of(nb::handle pages) {
  if (nb::isinstance<Pages>(pages)) return nb::cast<const Pages*>(pages);
  return nb::cast<const EntryPages*>(pages);
}

// A table as the graph has it, the one that takes its place, and the position at a shift of 0.
using Rebinding = std::tuple<nb::handle, nb::handle, Size>;

void rebind(DecodeGraph& graph, const std::vector<Rebinding>& changes) {
  std::unordered_map<const void*, BoundTable> successors;
  for (const auto& [before, after, position] : changes) {
    require(before.type().is(after.type()), "a table cannot change its kind");
    successors[address_of(before)] = {address_of(after), position};
  }
  for (BoundTable& table : graph.tables) {
    const auto found = successors.find(table.pages);
    require(found != successors.end(), "each of the graph's tables needs a successor");
    table = found->second;
  }
}

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // a model may well be alive at exit
  m.def("draw", [](const Array<const float>& scores, float floor, std::uint64_t seed,
                   std::uint64_t position) {
    return draw({scores.data(), scores.size()}, floor, seed, position);
  });
  m.def("sampling_noise", sampling_noise);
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
      .def("__call__", &DecodeGraph::replay, Unlocked())
      .def("rebind", rebind);
  nb::class_<Phases>(m, "Phases")
      .def(nb::init<const std::vector<bool>&>())
      .def_ro("identity", &Phases::identity)
      .def("has_decode", [](const Phases& phases, Size first, Size end) {
        require(0 <= first && first <= end && end <= std::ssize(phases.values), "no such rows");
        return std::count(phases.values.begin() + first, phases.values.begin() + end,
                          Phase::decode) > 0;
      });
  nb::class_<Machine> machine(m, "Machine");
  machine.def("__init__", make_machine)
      .def(
          "capture", [](Machine& machine, DecodeGraph* graph) { machine.capturing = graph; },
          "graph"_a.none())
      .def("start_trace", [](Machine& machine) { machine.pool.trace.emplace(); })
      .def("stop_trace", [](Machine& machine) { return std::exchange(machine.pool.trace, {}); });

  bind_weights(m, machine);
  bind_block_encoding(m, machine);
  bind_rowwise(m, machine);
  bind_moe(m, machine);
  bind_attention(m, machine);
  bind_entries(m, machine);
  bind_recurrence(m, machine);
}

// The bindings of the recurrent layers and of their states.
#include "../delta_net.h"
#include "bindings.h"

namespace tightfit {
namespace {

struct States {
  Array<float, 3> pool;  // [slots, layers, floats]
  std::vector<std::tuple<Size, Size, std::optional<Size>, Size>> sequences;

  std::vector<StateSpan> spans(const DeltaHeads& heads, Size layer) const {
    const Size slots = pool.shape(0), layers = pool.shape(1), floats = pool.shape(2);
    std::vector<StateSpan> found;
    for (const auto& [rows, position, slot, tentative] : sequences) {
      require(!slot || (0 <= *slot && *slot < slots && 0 <= layer && layer < layers &&
                        floats >= heads.state_floats()),
              "no such state");
      found.push_back({rows, position,
                       slot ? pool.data() + (*slot * layers + layer) * floats : nullptr,
                       tentative});
    }
    return found;
  }
};

}  // namespace

void bind_recurrence(nb::module_& m, nb::class_<Machine>& machine) {
  m.attr("MAX_TAPS") = kMaxTaps;
  nb::class_<States>(m, "States")
      .def(nb::init<decltype(States::pool), decltype(States::sequences)>());
  nb::class_<DeltaHeads>(m, "DeltaHeads")
      .def(nb::init<Size, Size, Size, Size, Size, float, bool>(), "key_heads"_a, "value_heads"_a,
           "key_dim"_a, "value_dim"_a, "taps"_a, "eps"_a, "tiled"_a = false)
      .def_prop_ro("outputs", &DeltaHeads::values)
      .def_ro("key_heads", &DeltaHeads::key_heads)
      .def_ro("value_heads", &DeltaHeads::value_heads)
      .def_ro("key_dim", &DeltaHeads::key_dim)
      .def_ro("value_dim", &DeltaHeads::value_dim)
      .def_ro("taps", &DeltaHeads::taps)
      .def_ro("eps", &DeltaHeads::eps)
      .def_ro("tiled", &DeltaHeads::tiled)
      .def_prop_ro("state_bytes", [](const DeltaHeads& heads) { return 4 * heads.state_floats(); });

  machine.def(
      "delta_net",
      [](Machine& machine, const DeltaHeads& heads, View x, View convolution, View log_decay,
         View step_bias, View norm, const States& states, Size layer, View out) {
        machine.run_and_capture([=, &machine, spans = states.spans(heads, layer)](Size) {
          delta_net(machine, heads, {convolution, log_decay, step_bias, norm}, x, spans, out);
        });
      },
      Unlocked());
}

}  // namespace tightfit

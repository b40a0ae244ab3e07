// The bindings of the recurrent layers and of their states.
#include "../recurrence.h"

#include "bindings.h"

namespace tightfit {
namespace {

struct States {
  Array<float, 3> pool;  // [slots, layers, floats]
  std::vector<std::tuple<Size, Size, std::optional<Size>, Size>> sequences;

  std::vector<StateSpan> spans(Size state_floats, Size layer) const {
    const Size slots = pool.shape(0), layers = pool.shape(1), floats = pool.shape(2);
    std::vector<StateSpan> found;
    for (const auto& [rows, position, slot, tentative] : sequences) {
      require(!slot || (0 <= *slot && *slot < slots && 0 <= layer && layer < layers &&
                        floats >= state_floats),
              "no such state");
      found.push_back({rows, position,
                       slot ? pool.data() + (*slot * layers + layer) * floats : nullptr,
                       tentative});
    }
    return found;
  }
};

template <class Shape>
void recur_and_capture(Machine& machine, const Shape& shape, View x,
                       const std::vector<View>& vectors, const States& states, Size layer,
                       View out) {
  machine.run_and_capture(
      [=, &machine, spans = states.spans(shape.state_floats(), layer)](Size shift) {
        std::vector<StateSpan> moved = spans;
        for (StateSpan& span : moved) span.position += shift;
        recur(machine, shape, {x, vectors, moved, out});
      });
}

// Binds what every recurrent layer's shape has, and its overload of `Machine.recur`.
template <class Shape>
nb::class_<Shape> bind_shape(nb::module_& m, nb::class_<Machine>& machine, const char* name) {
  nb::class_<Shape> shape(m, name);
  shape.def_prop_ro("inputs", &Shape::inputs)
      .def_prop_ro("outputs", &Shape::outputs)
      .def_prop_ro("state_bytes", [](const Shape& own) { return 4 * own.state_floats(); });
  machine.def("recur", recur_and_capture<Shape>, Unlocked());
  return shape;
}

}  // namespace

void bind_recurrence(nb::module_& m, nb::class_<Machine>& machine) {
  m.attr("MAX_TAPS") = kMaxTaps;
  nb::class_<States>(m, "States")
      .def(nb::init<decltype(States::pool), decltype(States::sequences)>());
  bind_shape<DeltaHeads>(m, machine, "DeltaHeads")
      .def(nb::init<Size, Size, Size, Size, Size, float, bool, bool, float, Gate::Kind, bool>(),
           "key_heads"_a, "value_heads"_a, "key_dim"_a, "value_dim"_a, "taps"_a, "eps"_a,
           "tiled"_a = false, "by_channel"_a = false, "lower_bound"_a = 0,
           "output_gate"_a = Gate::silu, "interleaved"_a = false)
      .def_ro("key_heads", &DeltaHeads::key_heads)
      .def_ro("value_heads", &DeltaHeads::value_heads)
      .def_ro("key_dim", &DeltaHeads::key_dim)
      .def_ro("value_dim", &DeltaHeads::value_dim)
      .def_ro("taps", &DeltaHeads::taps)
      .def_ro("eps", &DeltaHeads::eps)
      .def_ro("tiled", &DeltaHeads::tiled)
      .def_ro("by_channel", &DeltaHeads::by_channel)
      .def_ro("lower_bound", &DeltaHeads::lower_bound)
      .def_ro("output_gate", &DeltaHeads::output_gate)
      .def_ro("interleaved", &DeltaHeads::interleaved);
  bind_shape<MambaHeads>(m, machine, "MambaHeads")
      .def(nb::init<Size, Size, Size, Size, Size, float, float, float>(), "heads"_a, "head_dim"_a,
           "groups"_a, "state_dim"_a, "taps"_a, "eps"_a, "min_step"_a = 0, "max_step"_a = INFINITY)
      .def_ro("heads", &MambaHeads::heads)
      .def_ro("head_dim", &MambaHeads::head_dim)
      .def_ro("groups", &MambaHeads::groups)
      .def_ro("state_dim", &MambaHeads::state_dim)
      .def_ro("taps", &MambaHeads::taps)
      .def_ro("eps", &MambaHeads::eps)
      .def_ro("min_step", &MambaHeads::min_step)
      .def_ro("max_step", &MambaHeads::max_step);
  bind_shape<Convolution>(m, machine, "Convolution")
      .def(nb::init<Size, Size, Size>(), "channels"_a, "taps"_a, "dilation"_a = 1)
      .def_ro("channels", &Convolution::channels)
      .def_ro("taps", &Convolution::taps)
      .def_ro("dilation", &Convolution::dilation);
  bind_shape<Pooling>(m, machine, "Pooling")
      .def(nb::init<Size, Size, bool, bool>(), "dim"_a, "ratio"_a, "gated"_a = false,
           "overlap"_a = false)
      .def_ro("dim", &Pooling::dim)
      .def_ro("ratio", &Pooling::ratio)
      .def_ro("gated", &Pooling::gated)
      .def_ro("overlap", &Pooling::overlap);
}

}  // namespace tightfit

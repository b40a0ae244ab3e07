// The bindings of the operations that treat each token alone.
#include "../rowwise.h"

#include "../streams.h"
#include "bindings.h"

namespace tightfit {

void bind_rowwise(nb::module_& m, nb::class_<Machine>& machine) {
  m.attr("MAX_STREAMS") = kMaxStreams;
  nb::enum_<Gate::Kind>(m, "GateKind")
      .value("silu", Gate::silu)
      .value("gelu", Gate::gelu)
      .value("sigmoid", Gate::sigmoid)
      .value("clamped", Gate::clamped)
      .value("exact_gelu", Gate::exact_gelu)
      .value("relu", Gate::relu)
      .value("relu2", Gate::relu2)
      .value("signed_sqrt", Gate::signed_sqrt)
      .value("situ", Gate::situ);
  nb::class_<Gate>(m, "Gate")
      .def(nb::init<Gate::Kind, float, float, bool>(), "kind"_a, "sharpness"_a = 1, "limit"_a = 0,
           "gated"_a = true)
      .def_ro("kind", &Gate::kind)
      .def_ro("sharpness", &Gate::sharpness)
      .def_ro("limit", &Gate::limit)
      .def_ro("gated", &Gate::gated)
      .def_prop_ro("projections", &Gate::projections);

  machine
      .def("rms_norm", captured(rms_norm), "x"_a, "weight"_a.none(), "eps"_a, "stride"_a, "out"_a,
           "size"_a, Unlocked())
      .def("layer_norm", captured(layer_norm), "x"_a, "weight"_a, "bias"_a.none(), "eps"_a, "out"_a,
           Unlocked())
      .def("copy", captured(copy), Unlocked())
      .def("add", captured(add), Unlocked())
      .def("add_gated", captured(add_gated), Unlocked())
      .def("multiply", captured(multiply), Unlocked())
      .def("scale", captured(scale), Unlocked())
      .def("soft_cap", captured(soft_cap), Unlocked())
      .def("softmax", captured(softmax), Unlocked())
      .def("gate", captured(gate), Unlocked())
      .def("sum_streams", captured(sum_streams), "x"_a, "weights"_a.none(), "scale"_a, "out"_a,
           Unlocked())
      .def("dot_streams", captured(dot_streams), Unlocked())
      .def("add_to_streams", captured(add_to_streams), "y"_a, "x"_a, "weights"_a, "mixing"_a.none(),
           Unlocked())
      .def("hyper_weights", captured(hyper_weights), Unlocked());
}

}  // namespace tightfit

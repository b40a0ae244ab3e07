// The bindings of routers and of the fused MoE layer.
#include "../moe.h"

#include "bindings.h"

namespace tightfit {
namespace {

RouterInputs router_inputs(View logits, const Rows* bias, const Rows* expert_scales,
                           std::optional<View> experts) {
  return {logits, one_row(bias, logits.columns), one_row(expert_scales, logits.columns), experts};
}

void route_and_run_experts(Machine& machine, const ExpertBank& bank, const Router& router,
                           View logits, const Rows* bias, const Phases& phases, View x,
                           View gate_up, View choices, const Memory& memory, Size scratch,
                           Size size, View out, const Rows* expert_scales,
                           std::optional<View> experts) {
  const MoeBuffers buffers{gate_up, choices, memory.at(scratch, size)};
  const RouterInputs inputs = router_inputs(logits, bias, expert_scales, experts);
  machine.run_and_capture([=, &machine, &bank, values = phases.values](Size) {
    fused_moe(machine, bank, Routing(router, inputs, values), x, buffers, out);
  });
}

}  // namespace

void bind_moe(nb::module_& m, nb::class_<Machine>& machine) {
  nb::enum_<Scoring>(m, "Scoring")
      .value("softmax", Scoring::softmax)
      .value("sigmoid", Scoring::sigmoid)
      .value("sqrt_softplus", Scoring::sqrt_softplus);
  nb::class_<Router>(m, "Router")
      .def(nb::init<Size, bool, Scoring, float, Size, Size>(), "top"_a, "renormalize"_a,
           "scoring"_a = Scoring::softmax, "scale"_a = 1, "groups"_a = 1, "top_groups"_a = 1)
      .def_ro("top", &Router::top)
      .def_ro("renormalize", &Router::renormalize)
      .def_ro("scoring", &Router::scoring)
      .def_ro("scale", &Router::scale)
      .def_ro("groups", &Router::groups)
      .def_ro("top_groups", &Router::top_groups);
  nb::class_<ExpertBank>(m, "CpuExpertBank")
      .def(nb::init<decltype(ExpertBank::gate_up), decltype(ExpertBank::down), Gate, bool>(),
           nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>());
  nb::class_<Routing>(m, "CpuRouting")
      .def(
          "__init__",
          [](Routing* self, const Router& router, View logits, const Phases& phases,
             const Rows* bias, const Rows* expert_scales, std::optional<View> experts) {
            new (self)
                Routing(router, router_inputs(logits, bias, expert_scales, experts), phases.values);
          },
          "router"_a, "logits"_a, "phases"_a, "bias"_a = nb::none(), "expert_scales"_a = nb::none(),
          "experts"_a = nb::none())
      .def("loads", &Routing::loads)
      .def("choices", &Routing::choices)
      .def("wave", &Routing::wave)
      .def(
          "combine",
          [](const Routing& routing, Machine& machine, const Rows& choices, const Rows& out) {
            routing.combine(machine, choices, out);
          },
          Unlocked());

  machine.def("fused_moe", route_and_run_experts, "bank"_a, "router"_a, "logits"_a, "bias"_a.none(),
              "phases"_a, "x"_a, "gate_up"_a, "choices"_a, "memory"_a, "scratch"_a, "size"_a,
              "out"_a, "expert_scales"_a = nb::none(), "experts"_a = nb::none(), Unlocked());
}

}  // namespace tightfit

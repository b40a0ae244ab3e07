"""The gated MLP, alone or as a mixture of experts."""

from dataclasses import replace

from tightfit import ops
from tightfit.checkpoint.config import Config
from tightfit.layers.block import branch_needs
from tightfit.memory.layer_weights import LayerWeights
from tightfit.memory.needs import BlockNeeds, ExpertsSpec, MatrixSpec, VectorSpec

_GATES = {
    **dict.fromkeys(("silu", "swish"), ops.GateKind.silu),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new"), ops.GateKind.gelu),
}


def read_gate(config: Config, key: str = "hidden_act") -> ops.Gate:
    kind = _GATES.get(config.text(key, "silu"))
    if kind is None:
        raise config.unsupported(key, f"These are: {', '.join(_GATES)}.")
    return ops.Gate(kind)


class GatedMlp:
    def __init__(
        self,
        config: Config,
        layer: int,
        name: str = "mlp",
        *,
        width: int | None = None,
        bias: bool = False,
        fused: bool = False,
        gate: ops.Gate | None = None,
    ) -> None:
        module, hidden = f"model.layers.{layer}.{name}", config.integer("hidden_size")
        self.gate, width = gate or read_gate(config), width or config.integer("intermediate_size")
        rows = {"gate_up": 2 * width} if fused else {"gate": width, "up": width}
        self.needs = branch_needs(hidden, 2 * width, inputs=width) | BlockNeeds(
            linears={
                "gate_up": tuple(MatrixSpec(f"{module}.{name}_proj", n, hidden, bias) for name, n in rows.items()),
                "down": (MatrixSpec(f"{module}.down_proj", hidden, width, bias),),
            }
        )

    def __call__(self, x: ops.Activation, weights: LayerWeights) -> ops.Activation:
        return weights.linear("down", ops.gate(weights.linear("gate_up", x), self.gate))


class MixtureOfExperts:
    def __init__(
        self,
        config: Config,
        layer: int,
        name: str = "mlp",
        *,
        count: int,
        width: int,
        router: ops.Router,
        router_name: str = "gate",
        choice_bias: bool = False,
        bias: bool = False,
        interleaved: bool = False,
        gate: ops.Gate | None = None,
        shared: GatedMlp | None = None,
        shared_gate: bool = False,
    ) -> None:
        """A `shared` expert sees every token. With `shared_gate`, it is weighted by a sigmoid of its own."""
        module, hidden = f"model.layers.{layer}.{name}", config.integer("hidden_size")
        self.router, self.choice_bias, self.gate = router, choice_bias, gate or read_gate(config)
        self.shared, self.shared_gate = shared, shared_gate

        def scratch(tokens: int) -> int:
            after = shared.needs.scratch[0](tokens) if shared else 0  # whose room for a norm takes the shared gate
            kept = ops.activation_bytes(tokens, hidden) + ops.activation_bytes(tokens, count)
            return kept + ops.MoeOp.scratch_bytes(tokens, router.top, hidden, width, after)

        needs = BlockNeeds(
            linears={"router": (MatrixSpec(f"{module}.{router_name}", count, hidden, bias, keep_float=True),)},
            experts=ExpertsSpec(module, count, router.top, hidden, width, bias, interleaved),
        )
        if choice_bias:
            needs |= BlockNeeds(
                vectors={"choice": VectorSpec(f"{module}.{router_name}.e_score_correction_bias", (count,))}
            )
        if shared_gate:
            needs |= BlockNeeds(
                {"shared_gate": (MatrixSpec(f"{module}.shared_expert_gate", 1, hidden, keep_float=True),)}
            )
        self.needs = replace(needs | shared.needs if shared else needs, scratch=(scratch,))

    def route(self, x: ops.Activation, weights: LayerWeights) -> ops.Routing:
        bias = weights.vector("choice") if self.choice_bias else None
        return ops.Routing(self.router, weights.linear("router", x), bias)

    def __call__(self, x: ops.Activation, weights: LayerWeights) -> ops.Activation:
        out = weights.experts(x, self.route(x, weights), self.gate)
        if self.shared and self.shared_gate:
            gate = weights.linear("shared_gate", x)
            ops.add_gated(out, self.shared(x, weights), gate)
        elif self.shared:
            ops.add(out, self.shared(x, weights))
        return out


def softmax_router(config: Config, count: int, renormalize: bool = True) -> ops.Router:
    """`renormalize` is the family's default for `norm_topk_prob`."""
    return ops.Router(config.integer("num_experts_per_tok", most=count), config.flag("norm_topk_prob", renormalize))

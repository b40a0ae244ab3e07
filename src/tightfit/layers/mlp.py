"""The dense gated MLP: SwiGLU or GeGLU."""

from tightfit import ops
from tightfit.checkpoint.config import Config
from tightfit.layers.interfaces import ForwardContext, scratch_needs
from tightfit.memory.layer_needs import BlockNeeds, MatrixSpec
from tightfit.memory.layer_weights import LayerWeights

_ACTIVATION_FUNCTIONS = {
    "silu": ops.GateKind.silu,
    "swish": ops.GateKind.silu,
    "gelu_pytorch_tanh": ops.GateKind.gelu,
    "gelu_new": ops.GateKind.gelu,
}


def read_act_fn(config: Config, key: str = "hidden_act") -> ops.Gate:
    """Returns the gated activation function that the config names under `key`. The default is SiLU."""
    kind = _ACTIVATION_FUNCTIONS.get(config.text(key, "silu"))
    if kind is None:
        raise config.unsupported(key, f"The supported functions are: {', '.join(_ACTIVATION_FUNCTIONS)}.")
    return ops.Gate(kind)


class GatedMlp:
    """A dense MLP that computes down(act_fn(gate(x)) * up(x)).

    Args:
        name: The module's name within the layer.
        width: The intermediate size. The default is the config's `intermediate_size`.
        fused_gate_up: The checkpoint has one `gate_up_proj` in place of `gate_proj` and `up_proj`.
        act_fn: The default is the config's `hidden_act`.
    """

    def __init__(
        self,
        config: Config,
        layer: int,
        name: str = "mlp",
        *,
        width: int | None = None,
        bias: bool = False,
        fused_gate_up: bool = False,
        act_fn: ops.Gate | None = None,
    ) -> None:
        module = f"model.layers.{layer}.{name}"
        hidden_size = config.integer("hidden_size")
        self._act_fn = act_fn or read_act_fn(config)
        width = width or config.integer("intermediate_size")

        projections = {"gate_up": 2 * width} if fused_gate_up else {"gate": width, "up": width}
        gate_up = tuple(
            MatrixSpec(f"{module}.{part}_proj", rows, hidden_size, bias=bias) for part, rows in projections.items()
        )
        down = MatrixSpec(f"{module}.down_proj", hidden_size, width, bias=bias)
        self.needs = BlockNeeds(linears={"gate_up": gate_up, "down": (down,)})
        self.needs |= scratch_needs(hidden_size, activation_widths=(2 * width,), widest_matmul_input=width)

    def __call__(self, x: ops.Activation, forward_context: ForwardContext, weights: LayerWeights) -> ops.Activation:
        gate_up = weights.linear("gate_up", x)
        return weights.linear("down", ops.gate(gate_up, self._act_fn))

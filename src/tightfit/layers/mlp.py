"""The dense MLP, with a gate as in SwiGLU and GeGLU, or without one."""

from collections.abc import Sequence

from tightfit import ops
from tightfit.checkpoint.config import Config
from tightfit.layers.interfaces import ForwardContext, scratch_needs
from tightfit.memory.layer_needs import BlockNeeds, MatrixSpec
from tightfit.memory.layer_weights import LayerWeights

_ACTIVATION_FUNCTIONS = {
    "silu": ops.GateKind.silu,
    "swish": ops.GateKind.silu,
    "gelu": ops.GateKind.exact_gelu,
    "gelu_pytorch_tanh": ops.GateKind.gelu,
    "gelu_new": ops.GateKind.gelu,
    "relu": ops.GateKind.relu,
    "relu2": ops.GateKind.relu2,
}


def read_act_fn(config: Config, key: str = "hidden_act", *, gated: bool = True, limit: float = 0) -> ops.Gate:
    """Returns the activation function that the config names under `key`. The default is SiLU.

    A `limit` caps the gate at that value, and clamps the up projection to that magnitude.
    """
    if config.text(key, "silu") == "situ" and gated and not limit:  # Kimi K3's, which caps the gate and up softly
        gate_cap = config.number("activation_situ_beta", 1.0)
        up_cap = config.number("activation_situ_linear_beta") if "activation_situ_linear_beta" in config else 0
        return ops.Gate(ops.GateKind.situ, sharpness=gate_cap, limit=up_cap)
    kind = _ACTIVATION_FUNCTIONS.get(config.text(key, "silu"))
    if kind is None:
        raise config.unsupported(key, f"The supported functions are: {', '.join(_ACTIVATION_FUNCTIONS)}.")
    return ops.Gate(kind, limit=limit, gated=gated)


def layer_module(layer: int, *names: str) -> str:
    """Returns the canonical name of a module within a layer. An empty name stands for no level at all."""
    return ".".join(["model", "layers", str(layer), *filter(None, names)])


class Mlp:
    """A dense MLP that computes down(act_fn(gate(x)) * up(x)), or down(act_fn(up(x))) if `act_fn` has no gate.

    Args:
        name: The module's name within the layer.
        width: The intermediate size. The default is the config's `intermediate_size`.
        projections: The names of its matrices: gate and up, as two or as one, and then down.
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
        projections: Sequence[str] = ("gate_proj", "up_proj", "down_proj"),
        act_fn: ops.Gate | None = None,
    ) -> None:
        hidden_size = config.integer("hidden_size")
        self._act_fn = act_fn or read_act_fn(config)
        width = width or config.integer("intermediate_size")
        projected_width = self._act_fn.projections * width

        *gate_up_modules, down_module = (layer_module(layer, name, projection) for projection in projections)
        rows = projected_width // len(gate_up_modules)
        gate_up = tuple(MatrixSpec(module, rows, hidden_size, bias=bias) for module in gate_up_modules)
        down = MatrixSpec(down_module, hidden_size, width, bias=bias)
        self.needs = BlockNeeds(linears={"gate_up": gate_up, "down": (down,)})
        self.needs |= scratch_needs(hidden_size, activation_widths=(projected_width,), widest_matmul_input=width)

    def __call__(self, x: ops.Activation, forward_context: ForwardContext, weights: LayerWeights) -> ops.Activation:
        gate_up = weights.linear("gate_up", x)
        return weights.linear("down", ops.gate(gate_up, self._act_fn))

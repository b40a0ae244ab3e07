"""Mamba-2 (arXiv 2405.21060), the state-space block of Nemotron-H and Granite 4."""

import math

from tightfit import ops
from tightfit.checkpoint.config import Config
from tightfit.errors import CheckpointError
from tightfit.kv.state_specs import RecurrentSpec
from tightfit.layers.interfaces import ForwardContext, scratch_needs
from tightfit.memory.layer_needs import BlockNeeds, MatrixSpec, VectorSpec
from tightfit.memory.layer_weights import LayerWeights


class Mamba2:
    """A recurrent block. In place of a KV cache, each head keeps a state [head_dim, state_dim] that decays.

    Args:
        name: The module's name within the layer.
        groups: The heads of a group share their B and C, and are normed together.
        bias: The input and output projections have biases.
        step_limits: The least and the greatest time step.
    """

    def __init__(
        self,
        config: Config,
        layer: int,
        name: str,
        *,
        heads: int,
        head_dim: int,
        groups: int,
        state_dim: int,
        conv_kernel_size: int,
        eps: float,
        bias: bool = False,
        conv_bias: bool = True,
        step_limits: tuple[float, float] = (0.0, math.inf),
    ) -> None:
        if heads % groups or max(head_dim, state_dim) > ops.MAX_HEAD_DIM or conv_kernel_size > ops.MAX_TAPS:
            raise CheckpointError(
                f"{config.name}: {heads} Mamba heads of size {head_dim} in {groups} groups, with a state size of "
                f"{state_dim} and a convolution of {conv_kernel_size}, are not supported. The groups must divide the "
                f"heads, the sizes can be at most {ops.MAX_HEAD_DIM}, and the convolution at most {ops.MAX_TAPS}."
            )
        module = f"model.layers.{layer}.{name}"
        hidden_size = config.integer("hidden_size")
        min_step, max_step = step_limits
        self._heads = ops.MambaHeads(
            heads, head_dim, groups, state_dim, conv_kernel_size, eps, min_step=min_step, max_step=max_step
        )
        inner_width = heads * head_dim
        conv_width = inner_width + 2 * groups * state_dim  # x, B and C
        in_proj = MatrixSpec(f"{module}.in_proj", inner_width + conv_width + heads, hidden_size, bias=bias)
        out_proj = MatrixSpec(f"{module}.out_proj", hidden_size, inner_width, bias=bias)

        # `MambaOp` takes the vectors in this order.
        vector_shapes: dict[str, tuple[int, ...]] = {
            "conv1d.weight": (conv_width, 1, conv_kernel_size),
            "A_log": (heads,),
            "dt_bias": (heads,),
            "norm.weight": (inner_width,),
            "D": (heads,),
        }
        if conv_bias:
            vector_shapes["conv1d.bias"] = (conv_width,)
        self._vector_names = list(vector_shapes)

        self.needs = BlockNeeds(
            linears={"in": (in_proj,), "out": (out_proj,)},
            vectors={name: VectorSpec(f"{module}.{name}", shape) for name, shape in vector_shapes.items()},
            states={"mamba": RecurrentSpec(self._heads.state_bytes)},
        )
        self.needs |= scratch_needs(
            hidden_size, activation_widths=(in_proj.rows, inner_width), widest_matmul_input=inner_width
        )

    def __call__(self, x: ops.Activation, forward_context: ForwardContext, weights: LayerWeights) -> ops.Activation:
        vectors = [weights.vector(name) for name in self._vector_names]
        recurrence = ops.MambaOp(weights.linear("in", x), self._heads, vectors)
        mixed = forward_context.states.run_recurrence(weights.state("mamba"), recurrence)
        return weights.linear("out", mixed)

"""RMSNorm, and a wrapper that applies it to a block's output."""

from typing import Any

from tightfit import ops
from tightfit.layers.interfaces import Block, ForwardContext
from tightfit.memory.layer_needs import BlockNeeds, VectorSpec
from tightfit.memory.layer_weights import LayerWeights


class RmsNorm:
    """RMSNorm with the weight of the checkpoint's `module`. With `plus_one` it scales by 1 + weight, as Gemma does."""

    def __init__(self, module: str, width: int, eps: float, *, plus_one: bool = False) -> None:
        self.module = module
        self.eps = eps
        self.needs = BlockNeeds(vectors={module: VectorSpec(f"{module}.weight", (width,), plus_one=plus_one)})

    def __call__(self, x: ops.Activation, weights: LayerWeights, into: Any = None) -> ops.Activation:
        """Returns the normed `x` as a new activation, or writes it `into` an array of the caller's."""
        return ops.rms_norm(x, weights.vector(self.module), self.eps, into)

    def in_place(self, x: ops.Activation, weights: LayerWeights, stride: int | None = None) -> ops.Activation:
        """Norms each head of `x` in place, and returns `x`.

        A head is as wide as the weight. Heads start `stride` columns apart, or by default follow one another.
        """
        return ops.norm_in_place(x, weights.vector(self.module), self.eps, stride)


class NormedOutput:
    """A block followed by a norm of its output."""

    def __init__(self, block: Block, norm: RmsNorm) -> None:
        self._block = block
        self._norm = norm
        self.needs = block.needs | norm.needs

    def __call__(self, x: ops.Activation, forward_context: ForwardContext, weights: LayerWeights) -> ops.Activation:
        return self._norm.in_place(self._block(x, forward_context, weights), weights)

"""RMSNorm and LayerNorm, and a wrapper that norms a block's output."""

from typing import Any

from tightfit import ops
from tightfit.layers.interfaces import Block, ForwardContext
from tightfit.memory.layer_needs import BlockNeeds, VectorSpec
from tightfit.memory.layer_weights import LayerWeights


class RmsNorm:
    """RMSNorm with the weight of the checkpoint's `module`.

    Args:
        plus_one: It scales by 1 + weight, as Gemma's does.
        group: Each run of this many columns is normed alone. The default is the weight's `width`.
        tensor: The weight's name within the module.
    """

    def __init__(
        self,
        module: str,
        width: int,
        eps: float,
        *,
        plus_one: bool = False,
        group: int | None = None,
        tensor: str = "weight",
    ) -> None:
        self.module = module
        self.eps = eps
        self._group = group
        self.needs = BlockNeeds(vectors={module: VectorSpec(f"{module}.{tensor}", (width,), plus_one=plus_one)})

    def __call__(self, x: ops.Activation, weights: LayerWeights, into: Any = None) -> ops.Activation:
        """Returns the normed `x` as a new activation, or writes it `into` an array of the caller's."""
        return ops.rms_norm(x, weights.vector(self.module), self.eps, into, group=self._group)

    def in_place(self, x: ops.Activation, weights: LayerWeights, stride: int | None = None) -> ops.Activation:
        """Norms each head of `x` in place, and returns `x`.

        A head is as wide as the weight. Heads start `stride` columns apart, or by default follow one another.
        """
        return ops.norm_in_place(x, weights.vector(self.module), self.eps, stride, group=self._group)


class LayerNorm:
    """LayerNorm with the weight and the bias of the checkpoint's `module`. It is called as `RmsNorm` is."""

    def __init__(self, module: str, width: int, eps: float) -> None:
        self.eps = eps
        self._weight = f"{module}.weight"
        self._bias = f"{module}.bias"
        self.needs = BlockNeeds(vectors={name: VectorSpec(name, (width,)) for name in (self._weight, self._bias)})

    def __call__(self, x: ops.Activation, weights: LayerWeights, into: Any = None) -> ops.Activation:
        return ops.layer_norm(x, weights.vector(self._weight), weights.vector(self._bias), self.eps, into)

    def in_place(self, x: ops.Activation, weights: LayerWeights) -> ops.Activation:
        return ops.layer_norm_in_place(x, weights.vector(self._weight), weights.vector(self._bias), self.eps)


class NoNorm:
    """Stands for the final norm of a model whose last layer has already normed its output."""

    needs = BlockNeeds()

    def __call__(self, x: ops.Activation, weights: LayerWeights, into: Any = None) -> ops.Activation:
        return ops.duplicate(x, into)

    def in_place(self, x: ops.Activation, weights: LayerWeights) -> ops.Activation:
        return x


class NormedOutput:
    """A block followed by a norm of its output."""

    def __init__(self, block: Block, norm: RmsNorm) -> None:
        self._block = block
        self._norm = norm
        self.needs = block.needs | norm.needs

    def __call__(self, x: ops.Activation, forward_context: ForwardContext, weights: LayerWeights) -> ops.Activation:
        return self._norm.in_place(self._block(x, forward_context, weights), weights)

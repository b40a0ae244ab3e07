"""What the blocks of a layer have in common."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from tightfit import ops
from tightfit.checkpoint.config import Config
from tightfit.kv.paged_cache import BatchKVCache
from tightfit.kv.recurrent_state import BatchStates, BranchingStates
from tightfit.memory.layer_weights import LayerWeights
from tightfit.memory.needs import BlockNeeds, VectorSpec


@dataclass(slots=True)
class ForwardContext:
    """A batch on its way through the layers."""

    hidden: ops.Activation
    kv_cache: BatchKVCache
    states: BatchStates | BranchingStates


class AttentionBlock(Protocol):
    """Lets tokens see earlier tokens."""

    needs: BlockNeeds

    def __call__(self, x: ops.Activation, forward_context: ForwardContext, weights: LayerWeights) -> ops.Activation: ...


class MlpBlock(Protocol):
    """Works on each token alone."""

    needs: BlockNeeds

    def __call__(self, x: ops.Activation, weights: LayerWeights) -> ops.Activation: ...


class RmsNorm:
    def __init__(self, module: str, width: int, eps: float, plus_one: bool = False) -> None:
        self.module, self.eps = module, eps
        self.needs = BlockNeeds(vectors={module: VectorSpec(f"{module}.weight", (width,), plus_one)})

    def __call__(self, x: ops.Activation, weights: LayerWeights, into: Any = None) -> ops.Activation:
        return ops.rms_norm(x, weights.vector(self.module), self.eps, into)

    def in_place(self, x: ops.Activation, weights: LayerWeights, stride: int | None = None) -> ops.Activation:
        return ops.norm_in_place(x, weights.vector(self.module), self.eps, stride)


class PostNorm:
    """A mixer or a feed-forward block, and a norm of its output."""

    def __init__(self, block: AttentionBlock | MlpBlock, norm: RmsNorm) -> None:
        self._block: Callable[..., ops.Activation] = block
        self._norm, self.needs = norm, block.needs | norm.needs

    def __call__(self, *arguments: Any, **_: Any) -> ops.Activation:
        return self._norm.in_place(self._block(*arguments), arguments[-1])


def branch_needs(hidden: int, *widths: int, inputs: int) -> BlockNeeds:
    """Scratch for a branch that pushes its norm, activations of these widths, and its output.

    `inputs` is the widest of them that a product takes in.
    """

    def scratch(tokens: int) -> int:
        kept = sum(ops.activation_bytes(tokens, width) for width in (hidden, *widths))
        return kept + ops.matmul_bytes(tokens, max(hidden, inputs), hidden)

    return BlockNeeds(scratch=(scratch,))


def is_full_attention(config: Config, layer: int, *, period: int, period_key: str | None = None) -> bool:
    """Whether `layer_types` says so or, without that list, the layer is the last of a `period`.

    `period_key` names the setting that overrides `period`. If the config has both it and the list, they must agree.
    """
    stated = period_key is not None and period_key in config
    periodic = (layer + 1) % (config.integer(period_key) if period_key and stated else period) == 0
    types = config.list_of("layer_types", str)
    if not types:
        return periodic
    listed = bool(types[layer] == "full_attention")
    if period_key and stated and listed != periodic:
        raise config.conflict(period_key, "layer_types", types)
    return listed

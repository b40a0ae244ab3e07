"""What a model needs from memory: its weights, its scratch and its state.

Each model family declares its needs, and the memory plan is a function of those and of the budget.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tightfit.kv.recurrent_state import BRANCH_DEPTH
from tightfit.kv.state_specs import AttentionSpec, RecurrentSpec, StateSpec
from tightfit.ops import Heads


class MatrixSpec(NamedTuple):
    """The name and shape of a module's weight matrix, [rows, columns], which is [outputs, inputs]."""

    module: str
    rows: int
    columns: int
    bias: bool = False
    stack: int | None = None
    """How many such matrices the module holds in one tensor."""
    fallback: "Linear" = ()
    """The matrices to use if the checkpoint does not have this module."""
    optional: bool = False
    """Whether the model loads without it."""
    unsplittable: bool = False
    """Whether its block needs all its rows at once, so that it cannot be streamed in chunks."""
    transposed: bool = False
    """Whether it is stored as [columns, rows] when it is not quantized."""
    keep_float: bool = False
    """Whether quantizing must leave it as it is."""


class VectorSpec(NamedTuple):
    """The name and shape of a small tensor, which stays resident as one row of float32."""

    tensor: str
    shape: tuple[int, ...]
    plus_one: bool = False
    """Whether its value is 1 plus what is stored, as in Gemma's norms."""


Linear = tuple[MatrixSpec, ...]
"""Matrices that take the same input, and whose outputs lie side by side, such as q, k and v."""


@dataclass(frozen=True)
class ExpertsSpec:
    """The experts of an MoE layer: gated MLPs under `module`, in whichever layout the checkpoint has them."""

    module: str
    count: int
    top_k: int
    hidden_size: int
    intermediate_size: int
    bias: bool = False
    interleaved: bool = False
    """Whether a tensor that holds both gate and up alternates their rows, and is stored transposed, as is `down`."""


@dataclass(frozen=True)
class BlockNeeds:
    """The needs of a layer, of a part of one, or of the head. The `|` operator joins those of consecutive parts."""

    linears: Mapping[str, Linear] = field(default_factory=dict)
    """In the order of their use, which is the order that they are prefetched in."""
    vectors: Mapping[str, VectorSpec] = field(default_factory=dict)
    experts: ExpertsSpec | None = None
    state: StateSpec | None = None
    """What it keeps for each sequence."""
    scratch: tuple[Callable[[int], int], ...] = ()
    """For each residual branch, a function from a number of tokens to the bytes of its activations."""

    @property
    def heads(self) -> Heads | None:
        """Its attention heads, if it keeps KV pages."""
        return self.state.heads if isinstance(self.state, AttentionSpec) else None

    def __or__(self, later: "BlockNeeds") -> "BlockNeeds":
        return BlockNeeds(
            linears={**self.linears, **later.linears},
            vectors={**self.vectors, **later.vectors},
            experts=self.experts or later.experts,
            state=self.state or later.state,
            scratch=self.scratch + later.scratch,
        )


class RecurrentLayers(NamedTuple):
    """How many layers keep recurrent state, and the size of one layer's state for one sequence."""

    layers: int
    bytes: int

    def blocks_per_sequence(self, *, stateless: bool) -> int:
        """Returns how many blocks of state a sequence takes.

        That is one for each layer. Stateless segments need the state of only the current layer, but they need a copy
        for each depth that they may branch to.
        """
        return BRANCH_DEPTH if stateless and self.layers else self.layers


@dataclass(frozen=True)
class ModelNeeds:
    """The needs of a range of layers. Only a model's first range has the embedding, and only its last has the head."""

    hidden_size: int
    embedding: MatrixSpec | None
    layers: tuple[BlockNeeds, ...]
    head: BlockNeeds | None
    head_rows: MatrixSpec | None = None
    """The head's matrix, if single rows of it may be asked for. It need not be among the linears of `head`."""

    @property
    def blocks(self) -> tuple[BlockNeeds, ...]:
        """The layers, and then the head if there is one."""
        return (*self.layers, self.head) if self.head else self.layers

    @property
    def attention_specs(self) -> list[AttentionSpec]:
        """The state spec of each layer that attends."""
        return [layer.state for layer in self.layers if isinstance(layer.state, AttentionSpec)]

    @property
    def heads(self) -> list[Heads]:
        """The attention heads of each layer that attends."""
        return [spec.heads for spec in self.attention_specs]

    @property
    def states(self) -> RecurrentLayers:
        sizes = [layer.state.bytes for layer in self.layers if isinstance(layer.state, RecurrentSpec)]
        return RecurrentLayers(layers=len(sizes), bytes=max(sizes, default=0))

    def state_index(self, block: int) -> int:
        """Returns a layer's number among those that keep the same kind of state: KV pages, or recurrent state."""
        is_recurrent = [isinstance(layer.state, RecurrentSpec) for layer in self.blocks]
        return is_recurrent[:block].count(is_recurrent[block])

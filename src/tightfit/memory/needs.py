"""What a model asks of memory. Families declare it, and the plan is a function of it and the budget."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tightfit.kv.recurrent_state import BRANCH_DEPTH
from tightfit.ops import Heads


class MatrixSpec(NamedTuple):
    """A module's weight, [rows, columns]."""

    module: str
    rows: int
    columns: int
    bias: bool = False
    stack: int | None = None
    """How many such matrices the module holds in one tensor."""
    fallback: "Linear" = ()
    """What to use if the checkpoint does not have this module."""
    optional: bool = False
    """Whether the model loads without it."""
    unsplittable: bool = False
    """Whether its user needs all its rows at once."""
    transposed: bool = False
    """Whether, as plain floats, it is stored transposed."""
    keep_float: bool = False
    """Whether quantizing must leave it alone."""


class VectorSpec(NamedTuple):
    """A small tensor, which is kept as one row of float32."""

    tensor: str
    shape: tuple[int, ...]
    plus_one: bool = False
    """Whether it stands for 1 + what is stored."""


Linear = tuple[MatrixSpec, ...]
"""Matrices with one input, whose outputs lie side by side."""


@dataclass(frozen=True)
class ExpertsSpec:
    """Gated MLPs under `module`, in whichever layout the checkpoint has them."""

    module: str
    count: int
    top_k: int
    hidden: int
    width: int
    bias: bool = False
    interleaved: bool = False
    """Whether a tensor that holds gate and up has them in turns, and is transposed like its `down`."""


@dataclass(frozen=True)
class BlockNeeds:
    linears: Mapping[str, Linear] = field(default_factory=dict)
    """In the order of their use, which is the order that they are read ahead in."""
    vectors: Mapping[str, VectorSpec] = field(default_factory=dict)
    experts: ExpertsSpec | None = None
    heads: Heads | None = None
    """Those that attend, and so keep KV pages."""
    state_bytes: int = 0
    """State of a fixed size for each sequence."""
    scratch: tuple[Callable[[int], int], ...] = ()
    """For each branch, the bytes of activations for a number of tokens."""

    def __or__(self, later: "BlockNeeds") -> "BlockNeeds":
        return BlockNeeds(
            {**self.linears, **later.linears},
            {**self.vectors, **later.vectors},
            self.experts or later.experts,
            self.heads or later.heads,
            max(self.state_bytes, later.state_bytes),
            self.scratch + later.scratch,
        )


class RecurrentStateSpec(NamedTuple):
    """Recurrent state: the layers that keep it, and the size of each one's."""

    layers: int
    bytes: int

    def blocks(self, passing: bool) -> int:
        """For a sequence. Passing texts need those of one layer only, but one for each depth that they branch to."""
        return BRANCH_DEPTH if passing and self.layers else self.layers


@dataclass(frozen=True)
class ModelNeeds:
    """The needs of a range of layers. Only the first range has the embedding, and only the last has the head."""

    width: int
    embedding: MatrixSpec | None
    layers: tuple[BlockNeeds, ...]
    head: BlockNeeds | None
    head_rows: MatrixSpec | None = None
    """The head's matrix, if single rows of it may be asked for. It need not be among `head`'s linears."""

    @property
    def blocks(self) -> tuple[BlockNeeds, ...]:
        return (*self.layers, self.head) if self.head else self.layers

    @property
    def heads(self) -> list[Heads]:
        return [layer.heads for layer in self.layers if layer.heads]

    @property
    def states(self) -> RecurrentStateSpec:
        sizes = [layer.state_bytes for layer in self.layers]
        return RecurrentStateSpec(sum(map(bool, sizes)), max(sizes, default=0))

    def state_index(self, block: int) -> int:
        """A layer's number among those that keep the same kind of state."""
        recurrent = [layer.state_bytes > 0 for layer in self.blocks]
        return recurrent[:block].count(recurrent[block])

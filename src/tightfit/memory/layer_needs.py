"""What a model needs from memory: its weights, its scratch and its state.

Each model family declares its needs, and the memory plan is a function of those and of the budget.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tightfit.kv.state_specs import AttentionSpec, EncodableSpec, EntriesSpec, RecurrentSpec, StateSpec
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
    integers: bool = False
    """Whether it is a table of whole numbers, such as ids. `module` is then the name of its one tensor."""


class VectorSpec(NamedTuple):
    """The name and shape of a small tensor, which stays resident as one row of float32."""

    tensor: str
    shape: tuple[int, ...]
    plus_one: bool = False
    """Whether its value is 1 plus what is stored, as in Gemma's norms."""
    may_be_padded: bool = False
    """Whether a tensor of one axis may have further values at its end, which mean nothing."""


Linear = tuple[MatrixSpec, ...]
"""Matrices that take the same input, and whose outputs lie side by side, such as q, k and v."""


@dataclass(frozen=True)
class ExpertsSpec:
    """The experts of an MoE layer: MLPs under `module`, in whichever layout the checkpoint has them."""

    module: str
    count: int
    top_k: int
    hidden_size: int
    intermediate_size: int
    bias: bool = False
    interleaved: bool = False
    """Whether a tensor that holds both gate and up alternates their rows, and is stored transposed, as is `down`."""
    projections: int = 2
    """An expert's projections of its input: 2 for gate and up, or 1 if it has no gate."""


@dataclass(frozen=True)
class BlockNeeds:
    """The needs of a layer, of a part of one, or of the head. The `|` operator joins those of consecutive parts."""

    linears: Mapping[str, Linear] = field(default_factory=dict)
    """In the order of their use, which is the order that they are prefetched in."""
    vectors: Mapping[str, VectorSpec] = field(default_factory=dict)
    experts: ExpertsSpec | None = None
    states: Mapping[str, StateSpec] = field(default_factory=dict)
    """What it keeps for each sequence."""
    scratch: tuple[Callable[[int], int], ...] = ()
    """For each residual branch, a function from a number of tokens to the bytes of its activations."""
    unused: tuple[str, ...] = ()
    """The prefixes of tensors that a checkpoint may have, although they have no part in the model."""

    @property
    def heads(self) -> Heads | None:
        """Its attention heads, if it keeps KV pages that take a codec."""
        return next((spec.heads for spec in self.states.values() if isinstance(spec, EncodableSpec)), None)

    def plus_scratch(self, more_bytes: Callable[[int], int]) -> "BlockNeeds":
        """Returns the needs of one residual branch with more scratch, which `more_bytes` gives for some tokens."""
        (own_bytes,) = self.scratch
        return replace(self, scratch=(lambda tokens: own_bytes(tokens) + more_bytes(tokens),))

    def __or__(self, later: "BlockNeeds") -> "BlockNeeds":
        return BlockNeeds(
            linears={**self.linears, **later.linears},
            vectors={**self.vectors, **later.vectors},
            experts=self.experts or later.experts,
            states={**self.states, **later.states},
            scratch=self.scratch + later.scratch,
            unused=self.unused + later.unused,
        )


@dataclass(frozen=True)
class ModelNeeds:
    """The needs of a range of layers. Only a model's first range has the embedding, and only its last has the head."""

    hidden_size: int
    embedding: MatrixSpec | None
    layers: tuple[BlockNeeds, ...]
    head: BlockNeeds | None
    head_rows: MatrixSpec | None = None
    """The head's matrix, if single rows of it may be asked for. It need not be among the linears of `head`."""
    carried_width: int = 0
    """The columns that travel beside the hidden states, in which layers hand values to later ones."""
    tables: Mapping[str, MatrixSpec] = field(default_factory=dict)
    """The embedding's other tables, which stay on disk. If one has a `fallback`, that has its rows in several parts."""

    @property
    def blocks(self) -> tuple[BlockNeeds, ...]:
        """The layers, and then the head if there is one."""
        return (*self.layers, self.head) if self.head else self.layers

    @property
    def state_width(self) -> int:
        """The width of what passes from one layer to the next."""
        return self.hidden_size + self.carried_width

    @property
    def attention_specs(self) -> list[AttentionSpec]:
        """Every state of the layers that is kept in pages."""
        return [spec for spec in self._state_specs(self.layers) if isinstance(spec, AttentionSpec)]

    @property
    def heads(self) -> list[Heads]:
        """The attention heads of each layer that attends to keys and values."""
        return [spec.heads for spec in self.attention_specs if not isinstance(spec, EntriesSpec)]

    @property
    def recurrent_bytes(self) -> list[int]:
        """The size of each recurrent state of the layers, for one sequence."""
        return [spec.bytes for spec in self._state_specs(self.layers) if isinstance(spec, RecurrentSpec)]

    def state_indices(self, block: int) -> dict[str, int]:
        """Returns, for each state of a block, its index in `attention_specs` or else in `recurrent_bytes`."""
        counts = Counter(isinstance(spec, RecurrentSpec) for spec in self._state_specs(self.layers[:block]))
        indices = {}
        for name, spec in self.blocks[block].states.items():
            is_recurrent = isinstance(spec, RecurrentSpec)
            indices[name] = counts[is_recurrent]
            counts[is_recurrent] += 1
        return indices

    @staticmethod
    def _state_specs(layers: Sequence[BlockNeeds]) -> list[StateSpec]:
        return [spec for layer in layers for spec in layer.states.values()]

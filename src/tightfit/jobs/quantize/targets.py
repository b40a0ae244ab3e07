"""What the solver knows of any output format: the matrices to quantize, and a place to write their codes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tightfit.formats.resolver import WeightResolver
from tightfit.formats.weight import Weight
from tightfit.jobs.quantize.recipe import Recipe
from tightfit.jobs.quantize.source_matrices import InputSite, Role
from tightfit.jobs.quantize.source_reader import SourceReader
from tightfit.memory.weight_map import WeightMap
from tightfit.ops.linalg import Floats, LinearAlgebra

Codes = Any
"""Quantized rows, as a kind of `QuantTarget` returns them and its `Output` takes them."""


class FactoredHessian(NamedTuple):
    """A Hessian's factor and the order of its columns, by which GPTQ feeds each column's error to the others."""

    factor: Floats
    order: NDArray[np.int32]


@dataclass(frozen=True, kw_only=True, eq=False)
class QuantTarget(ABC):
    """A matrix of the source that is quantized. Each subclass has the values that its codes can stand for."""

    source: Weight
    source_module: str
    role: Role
    site: InputSite | None
    """None for an embedding that is rounded with no regard to any input."""
    unit: str
    """The name under which it is reported and gets its bits. All a layer's experts share two: gate_up and down."""
    has_adapter: bool = False
    column_order: NDArray[np.intp] | None = None
    """The source's column for each of the output's, if the format rearranges them."""

    @property
    @abstractmethod
    def precision(self) -> dict[str, Any]:
        """What the report says of its codes: their `bits`, and any name that they have."""

    @property
    @abstractmethod
    def column_groups(self) -> tuple[int, ...]:
        """The sizes of the runs of columns that share a scale, the largest first."""

    @property
    @abstractmethod
    def thread_bytes(self) -> int:
        """The scratch that each thread needs to quantize it."""

    @abstractmethod
    def quantize(self, values: Floats, factored: FactoredHessian | None, algebra: LinearAlgebra) -> Codes | None:
        """Returns the codes of some rows, or None if one is not finite, and overwrites `values` with their errors.

        Given `factored`, this is GPTQ.
        """


TargetsByExpert = dict[int | None, list[QuantTarget]]
"""The matrices of one linear, grouped by the input that they share. Those of a dense linear are under None."""


class Output(Protocol):
    """The files of a checkpoint that is being written. Any part can be written at any time."""

    paths: list[Path]

    def write_others(self, source: SourceReader, advance: Callable[[int], None], *, done_bytes: int) -> None:
        """Writes the tensors that are no target's, and reports progress in bytes.

        It skips the `done_bytes` that an earlier call has reported.
        """

    def write_codes(self, target: QuantTarget, first_row: int, codes: Codes) -> None:
        """Writes a matrix's quantized rows from `first_row` on."""

    def write_adapter(self, target: QuantTarget, lora_a: Floats, lora_b: Floats) -> None:
        """Writes the LoRA term of a target that `has_adapter`."""

    def begin_block(self, block: int | None) -> WeightResolver:
        """Returns weights in which a block has its codes as soon as they are written. None is the embedding."""


class QuantizedDraft(Protocol):
    """A quickly quantized copy of a model, once it has been written."""

    def overlay(self, targets: Sequence[QuantTarget]) -> WeightResolver:
        """Returns the source's weights, with `targets` taken from the draft instead."""


class Layout(Protocol):
    """A checkpoint to be written, all of whose sizes are known before any weight is read."""

    weight_map: WeightMap
    """The source's."""
    recipe: Recipe

    @property
    def targets(self) -> Sequence[QuantTarget]:
        """In the order of their use."""

    @property
    def disk_bytes(self) -> int:
        """The size of its files, and of any that are kept beside them while they are written."""

    @property
    def other_bytes(self) -> int:
        """The progress that `Output.write_others` reports in all."""

    @property
    def other_weights(self) -> Sequence[Weight]:
        """The matrices that `Output.write_others` reads as floats."""

    @property
    def other_host_bytes(self) -> int:
        """The memory that creating the files takes, or `Output.write_others`."""

    def create_files(self, folder: Path) -> Output:
        """Creates the files at their full size. Data that a stopped job wrote to them is kept."""


class DraftLayout(Layout, Protocol):
    """The layout of a `QuantizedDraft`."""

    def open_draft(self, folder: Path) -> QuantizedDraft: ...


class FinalLayout(Layout, Protocol):
    """The layout of what the user asked for."""

    notes: list[str]

    @property
    def weight_files(self) -> Sequence[str]: ...

    @property
    def weight_bytes(self) -> int:
        """The size of all its safetensors or GGUF files."""

    @property
    def adapter_bytes(self) -> int: ...

    @property
    def side_weight_bytes(self) -> int:
        """The size of the weights that are copied as whole files, such as a decision model's head."""


class Allocator(Protocol):
    """Chooses each unit's precision for `--size`, so that the output fills `target_bytes`."""

    target_bytes: int

    @property
    def largest_layout(self) -> FinalLayout:
        """The output with each unit at its highest precision."""

    @property
    def draft(self) -> DraftLayout: ...

    @property
    def probed_targets(self) -> Sequence[QuantTarget]:
        """Those of the draft's targets whose precision it chooses."""

    def allocate(self, costs: Mapping[str, float]) -> FinalLayout:
        """Returns the best layout that fits, given the KL that each unit of the draft causes."""

"""The formats that can be written. Each says what tensors a matrix becomes, and what config.json says of them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tightfit.formats.compressed_tensors import METHOD
from tightfit.formats.weight import FLOATS, GROUP, Weight
from tightfit.jobs.quantize.recipe import Recipe
from tightfit.jobs.quantize.shards import Entry
from tightfit.memory.expert_layouts import Layout
from tightfit.memory.needs import MatrixSpec
from tightfit.memory.weight_map import WeightMap
from tightfit.ops.linalg import Floats, QuantGrid, QuantizedRows

Role = Literal["layer", "expert", "head", "embedding", "tied"]
Lines = tuple[str, int, NDArray[Any]]
"""A tensor's name, the first of some lines of it, and those lines."""

DTYPES = {type: dtype for dtype, type in FLOATS.items()}
REFUSED_STATUS = "tightfit-only"
"""As compressed-tensors' `quantization_status`. Its library knows no such status, so transformers raises."""


class Output(NamedTuple):
    """A quantized module: one matrix, or a stack."""

    name: str
    shape: tuple[int, ...]
    grid: QuantGrid
    role: Role

    def shape_by(self, columns: int, rows: int = 1) -> tuple[int, ...]:
        """Of a tensor that has one entry for so many columns and rows."""
        return *self.shape[:-2], -(-self.shape[-2] // rows), self.shape[-1] // columns


class Writer(ABC):
    usual_group = GROUP
    only_experts = False
    expert_layout: Layout | None = None
    """None keeps the source's."""

    def __init__(self, weight_map: WeightMap, recipe: Recipe) -> None:
        """Refuses a model or a recipe that the format cannot hold."""
        self.weight_map, self.recipe = weight_map, recipe
        self.group = recipe.group_size or self.usual_group

    @staticmethod
    def of(weight_map: WeightMap, recipe: Recipe) -> "Writer":
        writer: Writer = import_module(f"{__package__}.{recipe.format.replace('-', '_')}").WRITER(weight_map, recipe)
        return writer

    def group_for(self, columns: int, most: int) -> int | None:
        return next((size for size in range(most, 0, -GROUP) if columns % size == 0), None)

    def takes(self, matrix: MatrixSpec, role: Role) -> bool:
        """Not latent attention's stack of heads, as MLX stores it."""
        return role == "expert" or not matrix.stack

    @abstractmethod
    def grid(self, symmetric: QuantGrid, role: Role) -> QuantGrid: ...

    @abstractmethod
    def entries(self, output: Output) -> list[Entry]: ...

    @abstractmethod
    def encode(self, output: Output, first_row: int, codes: QuantizedRows) -> Iterator[Lines]: ...

    @abstractmethod
    def config(self, outputs: Sequence[Output], left: Mapping[str, Weight]) -> dict[str, Any]:
        """What is set in config.json."""

    @abstractmethod
    def notes(self, outputs: Sequence[Output], left: Mapping[str, Weight]) -> Iterator[str]:
        """Yields a note for each way in which other tools do not load the result."""

    def refused_by_transformers(self) -> dict[str, Any]:
        """Returns a `quantization_config` that makes transformers raise, and still describes the source's FP8."""
        settings = dict(self.weight_map.formats.checkpoint.config.text_model().section("quantization_config").values)
        if settings.get("quant_method") == METHOD:
            return settings | {"quantization_status": REFUSED_STATUS}
        settings.pop("quant_method", None)  # which transformers requires
        return settings | {"format": self.recipe.format}


def unsigned(codes: NDArray[np.int8], bits: int) -> NDArray[np.uint8]:
    return codes.view(np.uint8) + np.uint8(1 << (bits - 1))


def packed(codes: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """Along the last axis, from the low bits."""
    if bits == 8:
        return codes
    pairs = codes.view("<u2")
    return np.asarray(pairs | pairs >> 4, np.uint8)


def narrowed(values: Floats, type: str) -> NDArray[Any]:
    """The nearest floats of a type. bf16 is given as its bits."""
    if type != "bf16":
        return values.astype(np.float16 if type == "f16" else np.float32)
    bits = np.ascontiguousarray(values).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def has_fp8(left: Mapping[str, Weight]) -> bool:
    return any(weight.type == "e4m3" for weight in left.values())

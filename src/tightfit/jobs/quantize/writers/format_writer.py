"""`FormatWriter`, the interface of an output format, and the packing helpers that the formats share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tightfit.formats.compressed_tensors import METHOD
from tightfit.formats.weight import FLOATS, GROUP, Weight
from tightfit.jobs.quantize.recipe import Recipe
from tightfit.jobs.quantize.shards import TensorEntry
from tightfit.jobs.quantize.source_matrices import Role
from tightfit.memory.expert_layouts import ExpertLayout
from tightfit.memory.layer_needs import MatrixSpec
from tightfit.memory.weight_map import WeightMap
from tightfit.ops.linalg import Floats, QuantGrid, QuantizedRows

TensorRows = tuple[str, int, NDArray[Any]]
"""Consecutive rows of an output tensor: (its name, the first row's index, the rows)."""

SAFETENSORS_DTYPES = {float_type: dtype for dtype, float_type in FLOATS.items()}
REFUSED_STATUS = "tightfit-only"
"""A `quantization_status` that the compressed-tensors library does not know, so that transformers raises."""
WORD_BITS = 32
"""The size of the integers that codes are packed into."""


class QuantizedModule(NamedTuple):
    """A quantized module of the output: one matrix [rows, columns], or a stack of them [experts, rows, columns]."""

    name: str
    shape: tuple[int, ...]
    grid: QuantGrid
    role: Role
    canonical_name: str = ""
    """Its name in the model's code, which a checkpoint may spell otherwise."""

    def blocked_shape(self, *, columns: int, rows: int = 1) -> tuple[int, ...]:
        """Returns the shape of a tensor that has one entry for each block of so many `rows` and `columns`."""
        *stack, total_rows, total_columns = self.shape
        return *stack, math.ceil(total_rows / rows), total_columns // columns


class FormatWriter(ABC):
    """An output format. It says which tensors a quantized matrix becomes, and what config.json says of them."""

    default_group_size = GROUP
    only_experts = False
    """Whether the format can quantize nothing but routed experts."""
    expert_layout: ExpertLayout | None = None
    """How the format stores experts. None keeps the source's layout."""

    def __init__(self, weight_map: WeightMap, recipe: Recipe) -> None:
        """A subclass refuses here any model or recipe that its format cannot hold."""
        self.weight_map = weight_map
        self.recipe = recipe
        self.group_size = recipe.group_size or self.default_group_size

    def largest_group_size(self, columns: int, limit: int) -> int | None:
        """Returns the format's largest group size, up to `limit`, that divides `columns`, or None if none does."""
        return next((size for size in range(limit, 0, -GROUP) if columns % size == 0), None)

    def can_quantize(self, matrix: MatrixSpec, role: Role) -> bool:
        """Returns whether the format can hold a matrix. None can hold MLA's stack of heads, as MLX stores it."""
        return role == "expert" or not matrix.stack

    @abstractmethod
    def grid(self, symmetric: QuantGrid, role: Role) -> QuantGrid:
        """Returns the grid that the format uses in place of a `symmetric` one."""

    @abstractmethod
    def entries(self, module: QuantizedModule) -> list[TensorEntry]:
        """Returns the tensors that a module is stored as."""

    @abstractmethod
    def encode(self, module: QuantizedModule, first_row: int, codes: QuantizedRows) -> Iterator[TensorRows]:
        """Yields what to write to each of a module's tensors, for its quantized rows from `first_row` on."""

    @abstractmethod
    def config(self, modules: Sequence[QuantizedModule], unquantized: Mapping[str, Weight]) -> dict[str, Any]:
        """Returns the settings to put in config.json."""

    @abstractmethod
    def notes(self, modules: Sequence[QuantizedModule], unquantized: Mapping[str, Weight]) -> Iterator[str]:
        """Yields a note for each way in which other tools do not load the result."""

    def config_refused_by_transformers(self) -> dict[str, Any]:
        """Returns a `quantization_config` that makes transformers raise, and still describes the source's FP8."""
        source_config = self.weight_map.formats.checkpoint.config.text_model()
        settings = dict(source_config.section("quantization_config").values)
        if settings.get("quant_method") == METHOD:
            return settings | {"quantization_status": REFUSED_STATUS}
        settings.pop("quant_method", None)  # transformers requires it
        return settings | {"format": self.recipe.format}


def create_format_writer(weight_map: WeightMap, recipe: Recipe) -> FormatWriter:
    """Returns the writer for `recipe.format`: the `WRITER` of the module in this package that has its name."""
    module = import_module(f"{__package__}.{recipe.format.replace('-', '_')}")
    writer: FormatWriter = module.WRITER(weight_map, recipe)
    return writer


def to_unsigned(codes: NDArray[np.int8], bits: int) -> NDArray[np.uint8]:
    """Adds half their range to signed codes, so that they start at 0."""
    return codes.view(np.uint8) + np.uint8(1 << (bits - 1))


def pack_codes(codes: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """Packs unsigned codes into bytes along the last axis, with the first code in the low bits."""
    if bits == 8:
        return codes
    pairs = codes.view("<u2")
    return np.asarray(pairs | pairs >> 4, np.uint8)


def to_float_type(values: Floats, float_type: str) -> NDArray[Any]:
    """Rounds `values` to the nearest "f32", "f16" or "bf16". numpy has no bf16, so that is returned as its bits."""
    if float_type != "bf16":
        return values.astype(np.float16 if float_type == "f16" else np.float32)
    bits = np.ascontiguousarray(values).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)  # ties go to even


def has_fp8(weights: Mapping[str, Weight]) -> bool:
    return any(weight.type == "e4m3" for weight in weights.values())

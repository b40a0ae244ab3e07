"""A working copy of GGUF blocks in the source's own names and order, which the calibration tokens run through.

A GGUF file arranges some matrices differently from the source. This copy does not, so it can stand in for the source's
matrices, any few at a time, in the source's own forward pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tightfit.checkpoint.safetensors import TensorInfo
from tightfit.checkpoint.source import LocalFolder
from tightfit.formats.resolver import WeightResolver
from tightfit.formats.stored_module import tensors_of
from tightfit.formats.weight import FLOATS
from tightfit.jobs.quantize.source_matrices import SourceMatrix
from tightfit.jobs.quantize.targets import FactoredHessian, QuantTarget
from tightfit.ops.block_encoding import ENCODABLE_TYPES, encode_blocks, encoding_bytes
from tightfit.ops.linalg import Floats, LinearAlgebra
from tightfit.platform.arena import ALIGNMENT
from tightfit.platform.file_versions import UncheckedVersions
from tightfit.platform.files import Extent
from tightfit.sizes import round_up


class EncodedRows(NamedTuple):
    """Some rows of a matrix, for the GGUF file and for a `BlockCopy`."""

    blocks: NDArray[np.uint8]
    copied: NDArray[Any]
    """The same blocks or, if those have their columns in another order than the source, their values."""


@dataclass(frozen=True, kw_only=True, eq=False)
class BlockTarget(QuantTarget):
    """A matrix that becomes blocks of one of GGUF's types."""

    matrix: SourceMatrix
    type: str
    thorough: bool
    """Whether many scales are tried for each block, or only a few."""

    @property
    def precision(self) -> dict[str, Any]:
        shape = ENCODABLE_TYPES[self.type]
        return {"bits": 8 * shape.block_bytes / shape.block_weights, "type": self.type}

    @property
    def column_groups(self) -> tuple[int, ...]:
        return tuple(ENCODABLE_TYPES[self.type].nested)

    @property
    def thread_bytes(self) -> int:
        return encoding_bytes(self.source.columns, self.type)

    @property
    def copied_type(self) -> str:
        return self.type if self.column_order is None else "F32"

    def quantize(self, values: Floats, factored: FactoredHessian | None, algebra: LinearAlgebra) -> EncodedRows | None:
        factor, order = factored or (None, None)
        arranged = values if self.column_order is None else values.take(self.column_order, axis=1)
        blocks = encode_blocks(algebra, arranged, self.type, factor=factor, order=order, thorough=self.thorough)
        if blocks is None:
            return None
        if self.column_order is None:
            return EncodedRows(blocks, copied=blocks)
        weights = values.copy()
        values[:, self.column_order] = arranged
        weights -= values
        return EncodedRows(blocks, copied=weights)


def encoded_bytes(type: str, weights: int) -> int:
    shape = ENCODABLE_TYPES[type]
    return weights // shape.block_weights * shape.block_bytes


class BlockCopy:
    """A file with a tensor for each module of some targets. Those in a float type are as good as the source's."""

    def __init__(self, source_weights: WeightResolver, targets: Sequence[BlockTarget]) -> None:
        self._source = source_weights.checkpoint
        self._tensors: dict[str, TensorInfo] = {}
        """By the source's module."""
        self.file_bytes = 0
        for target in targets:
            if target.source_module not in self._tensors and target.type not in FLOATS:
                spec = target.matrix.spec
                shape = (spec.stack, spec.rows, spec.columns) if spec.stack else (spec.rows, spec.columns)
                size = encoded_bytes(target.copied_type, (spec.stack or 1) * spec.rows * spec.columns)
                extent = Extent(file=0, offset=self.file_bytes, size=size)
                name = f"{target.source_module}.weight"
                self._tensors[target.source_module] = TensorInfo(name, target.copied_type, shape, extent)
                self.file_bytes += round_up(size, ALIGNMENT)

    def create(self, path: Path) -> None:
        """Gives the file its size. What it holds already is kept."""
        with path.open("ab") as file:
            file.truncate(self.file_bytes)

    def write(self, path: Path, target: BlockTarget, first_row: int, encoded: EncodedRows) -> None:
        if tensor := self._tensors.get(target.source_module):
            if target.matrix.spec.stack:
                first_row += (target.matrix.expert or 0) * target.source.rows
            with path.open("r+b") as file:
                file.seek(tensor.extent.offset + first_row * encoded.copied[0].nbytes)
                file.write(encoded.copied.data)

    def overlay(self, path: Path, targets: Sequence[QuantTarget]) -> WeightResolver:
        """Returns the source's weights, with `targets` taken from the file instead."""
        modules = sorted({target.source_module for target in targets} & self._tensors.keys())
        added = [self._tensors[module] for module in modules]
        removed = [
            tensor.name
            for module in modules
            for kind, tensor in tensors_of(self._source.tensors, module).items()
            if kind != "bias"
        ]
        folder = LocalFolder(path.parent, UncheckedVersions())
        return WeightResolver(self._source.with_overlay(added, folder, [path.name], removed))

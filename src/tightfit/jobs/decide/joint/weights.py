"""The head's tensors. None is kept: each use reads a block of rows, which costs little beside the backbone's pass."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import BinaryIO, NamedTuple

import numpy as np

from tightfit import ops
from tightfit.checkpoint.safetensors import TensorInfo, read_tensors
from tightfit.checkpoint.source import CheckpointSource
from tightfit.errors import CheckpointError
from tightfit.jobs.decide.case import Floats
from tightfit.jobs.decide.joint.shape import BLOCK, Shape
from tightfit.ops.linalg import LinearAlgebra, blocks
from tightfit.runtime.model_loader import DECISION_HEAD_CONFIG, DECISION_HEAD_WEIGHTS

_STORED = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}
_EPSILON = 1e-5  # torch's, for LayerNorm


class Weights(NamedTuple):
    """The tensors whose names begin with `prefix`, in an open file."""

    file: BinaryIO
    tensors: Mapping[str, TensorInfo]
    shape: Shape
    algebra: LinearAlgebra
    """For products. numpy's take buffers that no budget counts, and sum in an order that depends on their threads."""
    prefix: str = ""

    def inside(self, module: str) -> "Weights":
        return self._replace(prefix=f"{self.prefix}{module}.")

    def linear(self, module: str, x: Floats) -> Floats:
        """torch's Linear: [rows, inputs] to [rows, outputs]."""
        return self._affine(f"{module}.", x, range(self.tensors[f"{self.prefix}{module}.weight"].shape[0]))

    def in_projection(self, part: int, x: Floats) -> Floats:
        """Of torch's MultiheadAttention, which stacks those of queries (0), keys (1) and values (2)."""
        return self._affine("in_proj_", x, range(part * self.shape.width, (part + 1) * self.shape.width))

    def norm(self, module: str, x: Floats) -> Floats:
        """torch's LayerNorm, of each row."""
        x = x.copy()
        x -= x.mean(-1, keepdims=True)
        x /= np.sqrt(np.square(x).mean(-1, keepdims=True) + _EPSILON)
        x *= self.read(f"{module}.weight")
        x += self.read(f"{module}.bias")
        return x

    def read(self, name: str, rows: range | None = None) -> Floats:
        """A tensor, or some consecutive rows of it."""
        _, dtype, shape, extent = self.tensors[self.prefix + name]
        values = np.empty(shape if rows is None else (len(rows), *shape[1:]), _STORED[dtype])
        self.file.seek(extent.offset + (rows.start * values.itemsize * math.prod(shape[1:]) if rows else 0))
        if self.file.readinto(values.reshape(-1)) < values.nbytes:  # type: ignore[attr-defined]
            raise CheckpointError(f"{self.file.name} ends inside {self.prefix}{name}: it was cut short.")
        if dtype == "BF16":  # the upper half of a float32
            return np.asarray(np.left_shift(values, 16, dtype=np.uint32)).view(np.float32)
        return values.astype(np.float32, copy=False)

    def _affine(self, stem: str, x: Floats, rows: range) -> Floats:
        """x W' + b, as (W x')' so that W is used as it is stored."""
        columns, out = x.T.copy(), np.zeros((len(rows), len(x)), np.float32)
        for block in blocks(len(rows), BLOCK):
            self.algebra.add_product(out[block], self.read(f"{stem}weight", rows[block]), columns)
        if f"{self.prefix}{stem}bias" in self.tensors:
            out += self.read(f"{stem}bias", rows)[:, None]
        return out.T.copy()


class HeadFile:
    def __init__(self, source: CheckpointSource, shape: Shape) -> None:
        """Checks the header against the config. A file on the Hub is not downloaded for that."""
        self._source, self._shape, self._where = source, shape, f"{source.name}/{DECISION_HEAD_WEIGHTS}"
        self._tensors = {tensor.name: tensor for tensor in read_tensors(source, DECISION_HEAD_WEIGHTS)}
        expected = shape.tensors()
        for name, sizes in expected.items():
            if (tensor := self._tensors.get(name)) is None:
                raise CheckpointError(f"{self._where} has no tensor {name}, which {DECISION_HEAD_CONFIG} calls for.")
            if tensor.shape != sizes:
                raise CheckpointError(
                    f"{self._where}: {name} has the shape {list(tensor.shape)}, "
                    f"but {DECISION_HEAD_CONFIG} implies {list(sizes)}."
                )
            if tensor.dtype not in _STORED:
                raise CheckpointError(f"{self._where}: {name} is {tensor.dtype}, and must be BF16, F16 or F32.")
        for name in sorted(self._tensors.keys() - expected.keys()):
            raise CheckpointError(f"{self._where} has {name}, for which {DECISION_HEAD_CONFIG} has no place.")

    @contextmanager
    def opened(self) -> Iterator[Weights]:
        (path,) = self._source.paths([DECISION_HEAD_WEIGHTS])
        try:
            with path.open("rb") as file:
                self._source.versions.check(path, file.fileno())
                yield Weights(
                    file, self._tensors, self._shape, LinearAlgebra.on(ops.Device(ops.instruction_set(), threads=1))
                )
                self._source.versions.check(path, file.fileno())
        except OSError as error:
            raise CheckpointError(f"Cannot read {self._where}: {error.strerror}.") from error

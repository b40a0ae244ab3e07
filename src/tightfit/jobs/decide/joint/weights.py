"""Reads the joint head's weights and applies them.

No tensor stays in memory. Each use reads one block of rows at a time, which costs little beside the backbone's pass.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import BinaryIO, Literal, NamedTuple

import numpy as np

from tightfit import ops
from tightfit.checkpoint.safetensors import TensorInfo, read_tensors
from tightfit.checkpoint.source import CheckpointSource
from tightfit.errors import CheckpointError
from tightfit.jobs.decide.interfaces import Floats
from tightfit.jobs.decide.joint.config import BLOCK_ROWS, JointHeadConfig
from tightfit.ops.linalg import LinearAlgebra, blocks
from tightfit.runtime.model_loader import DECISION_HEAD_CONFIG, DECISION_HEAD_WEIGHTS

_NUMPY_DTYPES = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}
_LAYER_NORM_EPS = 1e-5  # torch's default
_IN_PROJECTIONS = ("query", "key", "value")  # the order in which torch's MultiheadAttention stacks them


class JointHeadWeights(NamedTuple):
    """The weights of one module of the head, in an open file. The methods take names relative to `prefix`."""

    file: BinaryIO
    tensors: Mapping[str, TensorInfo]
    config: JointHeadConfig
    algebra: LinearAlgebra
    """Does the matmuls. numpy's take buffers that no budget counts, and sum in an order that depends on the threads."""
    prefix: str = ""

    def submodule(self, module: str) -> "JointHeadWeights":
        return self._replace(prefix=f"{self.prefix}{module}.")

    def linear(self, module: str, x: Floats) -> Floats:
        """Applies torch's Linear, from [rows, inputs] to [rows, outputs]."""
        outputs = self.tensors[f"{self.prefix}{module}.weight"].shape[0]
        return self._affine(f"{module}.", x, rows=range(outputs))

    def in_projection(self, part: Literal["query", "key", "value"], x: Floats) -> Floats:
        """Applies one of the three input projections of torch's MultiheadAttention."""
        start = _IN_PROJECTIONS.index(part) * self.config.width
        return self._affine("in_proj_", x, rows=range(start, start + self.config.width))

    def layer_norm(self, module: str, x: Floats) -> Floats:
        """Applies torch's LayerNorm to a copy of each row."""
        x = x.copy()
        x -= x.mean(-1, keepdims=True)
        x /= np.sqrt(np.square(x).mean(-1, keepdims=True) + _LAYER_NORM_EPS)
        x *= self.read(f"{module}.weight")
        x += self.read(f"{module}.bias")
        return x

    def read(self, name: str, rows: range | None = None) -> Floats:
        """Reads a tensor, or some consecutive rows of it, as float32."""
        _, dtype, shape, extent = self.tensors[self.prefix + name]
        stored_dtype = np.dtype(_NUMPY_DTYPES[dtype])
        offset = extent.offset
        if rows is not None:
            offset += rows.start * stored_dtype.itemsize * math.prod(shape[1:])
            shape = (len(rows), *shape[1:])
        values = np.empty(shape, stored_dtype)
        self.file.seek(offset)
        if self.file.readinto(values.reshape(-1)) < values.nbytes:  # type: ignore[attr-defined]
            raise CheckpointError(f"{self.file.name} ends inside {self.prefix}{name}: it was cut short.")
        if dtype == "BF16":  # the upper half of a float32
            return np.asarray(np.left_shift(values, 16, dtype=np.uint32)).view(np.float32)
        return values.astype(np.float32, copy=False)

    def _affine(self, stem: str, x: Floats, *, rows: range) -> Floats:
        """Returns x @ W.T + b for some rows of W. It is computed as (W @ x.T).T, so that W is used as it is stored."""
        x_transposed = x.T.copy()
        out = np.zeros((len(rows), len(x)), np.float32)
        for block in blocks(len(rows), BLOCK_ROWS):
            self.algebra.add_matmul(out[block], self.read(f"{stem}weight", rows[block]), x_transposed)
        if f"{self.prefix}{stem}bias" in self.tensors:
            out += self.read(f"{stem}bias", rows)[:, None]
        return out.T.copy()


class JointHeadFile:
    """The joint head's safetensors file.

    Creating it checks the file's header against the config. A file on the Hub is not downloaded for that.
    """

    def __init__(self, source: CheckpointSource, config: JointHeadConfig) -> None:
        self._source = source
        self._config = config
        self._name = f"{source.name}/{DECISION_HEAD_WEIGHTS}"
        self._tensors = {tensor.name: tensor for tensor in read_tensors(source, DECISION_HEAD_WEIGHTS)}
        self._check_tensors()

    @contextmanager
    def opened(self) -> Iterator[JointHeadWeights]:
        """Opens the file for one forward pass, and checks before and after it that the file has not changed."""
        (path,) = self._source.paths([DECISION_HEAD_WEIGHTS])
        try:
            with path.open("rb") as file:
                self._source.versions.check(path, file.fileno())
                algebra = LinearAlgebra.on(ops.Device(ops.instruction_set(), threads=1))
                yield JointHeadWeights(file=file, tensors=self._tensors, config=self._config, algebra=algebra)
                self._source.versions.check(path, file.fileno())
        except OSError as error:
            raise CheckpointError(f"Cannot read {self._name}: {error.strerror}.") from error

    def _check_tensors(self) -> None:
        expected = self._config.tensors()
        for name, shape in expected.items():
            tensor = self._tensors.get(name)
            if tensor is None:
                raise CheckpointError(f"{self._name} has no tensor {name}, which {DECISION_HEAD_CONFIG} calls for.")
            if tensor.shape != shape:
                raise CheckpointError(
                    f"{self._name}: {name} has the shape {list(tensor.shape)}, "
                    f"but {DECISION_HEAD_CONFIG} implies {list(shape)}."
                )
            if tensor.dtype not in _NUMPY_DTYPES:
                raise CheckpointError(f"{self._name}: {name} is {tensor.dtype}, and must be BF16, F16 or F32.")
        unexpected = self._tensors.keys() - expected.keys()
        if unexpected:
            raise CheckpointError(
                f"{self._name} has {min(unexpected)}, which {DECISION_HEAD_CONFIG} does not call for."
            )

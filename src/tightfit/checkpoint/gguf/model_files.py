"""`GgufModel`, which joins the headers of a model's splits, and refuses GGUF files that are not models."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tightfit.checkpoint.config import Config
from tightfit.checkpoint.gguf.field_reader import FieldReader
from tightfit.checkpoint.gguf.header import MAX_TENSORS, GgufHeader, read_header
from tightfit.checkpoint.gguf.splits import split_names
from tightfit.checkpoint.gguf.tensor_types import UNSUPPORTED_TYPES
from tightfit.checkpoint.safetensors import TensorInfo
from tightfit.checkpoint.source import CheckpointSource
from tightfit.errors import CheckpointError
from tightfit.platform.files import Extent

_MAX_SETTINGS_TENSOR_BYTES = 4096


class GgufModel:
    """The metadata and the tensors of a model in one GGUF file, or in several splits. No weight is read."""

    def __init__(self, source: CheckpointSource, file: str, *, name: str | None = None) -> None:
        """`file` is the model's file in `source`, or any of its splits. `name` names the model in errors."""
        self.name = name or source.location(file)
        self._source = source
        header = read_header(source, file, location=self.name)
        self.files = _find_splits(source, file, header)
        """The splits in order, as names in `source`."""

        def read_split(split: str) -> GgufHeader:
            return header if split == file else read_header(source, split, location=source.location(split))

        self._first = read_split(self.files[0])
        self.metadata = Config(self._first.values, self.name)
        """The scalar values and the short arrays, by key. Only the first split has them."""
        self.tensors: list[TensorInfo] = []
        """They have GGUF's names, and their type's name as dtype. Shapes are in numpy's order, and count weights."""
        self._add_tensors(self._first, 0)
        for number, split_header in enumerate(source.map_files(read_split, self.files[1:]), start=1):
            _check_split(split_header, number=number, first=self._first)
            self._add_tensors(split_header, number)
        self._check_tensors()

    def array_length(self, key: str) -> int | None:
        """Returns the number of items in an array, or None if there is no such array."""
        array = self._first.arrays.get(key)
        return None if array is None else array.length

    def read_array(self, key: str) -> Iterator[bytes] | NDArray[Any]:
        """Reads an array from the file: strings one at a time, or numbers all at once."""
        if key not in self._first.arrays:
            raise CheckpointError(f"{self.name} has no array {key}.")
        array = self._first.arrays[key]
        reader = FieldReader(self._source, self.files[0], location=self.name, start=array.start, stop=array.stop)
        if array.dtype is None:
            return reader.strings(array.length, key)
        return np.frombuffer(reader.read(array.stop - array.start), array.dtype)

    def integers_as_tensor(self, key: str) -> TensorInfo:
        """Describes an array of 64-bit integers in the metadata as a tensor, which is read where it lies."""
        array = self._first.arrays.get(key)
        if array is None or array.dtype is None or array.dtype.kind not in "iu" or array.dtype.itemsize != 8:
            raise CheckpointError(f"{self.name} should have {key}, as an array of 64-bit integers.")
        return TensorInfo(key, "I64", (array.length,), Extent(0, array.start, array.stop - array.start))

    def read_floats(self, name: str) -> list[float]:
        """Reads a tensor that is a short list of settings, such as RoPE's factors."""
        tensor = next((tensor for tensor in self.tensors if tensor.name == name), None)
        if tensor is None or tensor.dtype != "F32" or tensor.extent.size > _MAX_SETTINGS_TENSOR_BYTES:
            raise CheckpointError(f"{self.name} should have {name}, as a short tensor of F32.")
        file, offset, size = tensor.extent
        return list(np.frombuffer(self._source.read_range(self.files[file], offset, size), "<f4").tolist())

    def require_language_model(self) -> None:
        """Raises if the file is one of those that are published beside a model."""
        values = self.metadata.values
        kind = values.get("general.type")
        instead = "Name the model's own GGUF file."
        if kind in ("mmproj", "projector") or values.get("general.architecture") == "clip":
            raise CheckpointError(f"{self.name} is an mmproj file, a model's encoder of images or audio. {instead}")
        if kind == "imatrix" or "imatrix.chunk_count" in values:
            raise CheckpointError(f"{self.name} is an imatrix file, the statistics for quantizing a model. {instead}")
        if kind == "adapter" or "adapter.type" in values:
            raise CheckpointError(f"{self.name} is a LoRA adapter, not a model. {instead}")
        if values.get("general.architecture") == "controlvector":
            raise CheckpointError(f"{self.name} is a control vector, not a model. {instead}")
        if not self.tensors:
            holds = "only a vocabulary" if "tokenizer.ggml.tokens" in self._first.arrays else "only metadata"
            raise CheckpointError(f"{self.name} holds {holds}, and no weights. {instead}")

    def require_supported_types(self) -> None:
        for tensor in self.tensors:
            if tensor.dtype in UNSUPPORTED_TYPES:
                raise CheckpointError(
                    f"{self.name}: {tensor.name} has the type {tensor.dtype}, which is not supported. "
                    "Use a file of another type, such as Q4_K_M or IQ2_M."
                )

    def _add_tensors(self, header: GgufHeader, file_number: int) -> None:
        self.tensors += [tensor._replace(extent=tensor.extent._replace(file=file_number)) for tensor in header.tensors]
        if len(self.tensors) > MAX_TENSORS:
            raise CheckpointError(f"{self.name} is damaged: its splits claim more than {MAX_TENSORS:,} tensors.")

    def _check_tensors(self) -> None:
        for name, count in Counter(tensor.name for tensor in self.tensors).items():
            if count > 1:
                raise CheckpointError(f"{self.name} is damaged: it has the tensor {name} more than once.")
        if len(self.files) > 1:
            expected = self.metadata.integer("split.tensors.count", len(self.tensors), least=0)
            if len(self.tensors) != expected:
                raise CheckpointError(
                    f"The splits of {self.name} have {len(self.tensors):,} tensors instead of {expected:,}, so they "
                    "do not belong together. Download them again."
                )


def _split_position(header: GgufHeader) -> tuple[int, int]:
    """Returns a split's number, from 0, and the count of splits. A merged file may state a count of 0."""
    values = Config(header.values, header.location)
    return values.integer("split.no", 0, least=0), max(1, values.integer("split.count", 0, least=0))


def _find_splits(source: CheckpointSource, file: str, header: GgufHeader) -> list[str]:
    """Returns the files of the model to which `file` belongs. Its header says how many, and its name says which."""
    number, count = _split_position(header)
    if count == 1:
        return [file]
    files = split_names(file)
    if len(files) != count or files.index(file) != number:
        raise CheckpointError(
            f"{header.location} is split {number + 1} of {count}, and the others are found by its name. "
            f"Give it back a name that ends in -{number + 1:05}-of-{count:05}.gguf."
        )
    if missing := [split for split in files if source.size(split) is None]:
        others = f" So are {len(missing) - 1} more." if len(missing) > 1 else ""
        raise CheckpointError(
            f"{source.location(missing[0])} is missing.{others} All {count} splits of the model must be in one folder."
        )
    return files


def _check_split(header: GgufHeader, *, number: int, first: GgufHeader) -> None:
    """Raises unless a later split says that it is what its name says."""
    _, count = _split_position(first)
    if _split_position(header) != (number, count):
        raise CheckpointError(f"{header.location} is not split {number + 1} of {count}. Download it again.")

"""Reads and checks the header of one GGUF file.

A header has the magic, a version, two counts, the metadata, and a description of each tensor. The tensors' data begins
at the next multiple of `general.alignment`, and their offsets count from there. All numbers are little-endian.
"""

from typing import Any, NamedTuple

from tightfit.checkpoint.config import LFS_PROBE_BYTES, refuse_lfs_pointer
from tightfit.checkpoint.gguf.field_reader import FieldReader
from tightfit.checkpoint.gguf.metadata import ArrayLocation, MetadataParser, read_name
from tightfit.checkpoint.gguf.tensor_types import REUSED_TYPES, TENSOR_TYPES, describe_foreign_type
from tightfit.checkpoint.safetensors import TensorInfo
from tightfit.checkpoint.source import CheckpointSource
from tightfit.errors import CheckpointError
from tightfit.platform.files import Extent
from tightfit.sizes import round_up

MAGIC = b"GGUF"
GGML_MAGICS = (b"lmgg", b"fmgg", b"tjgg")
"""The magics of the formats that GGUF replaced."""
MAX_TENSORS = 1 << 14

_VERSIONS = (2, 3)
_DEFAULT_ALIGNMENT = 32
_MAX_KEYS = 1 << 12
_MAX_NAME_BYTES = 128
_MAX_DIMENSIONS = 4
_MAX_DIMENSION = 1 << 32
_USE_STANDARD_TYPES = "Use a file in one of llama.cpp's own types, such as Q4_K_M or IQ4_XS."


class GgufHeader(NamedTuple):
    """One file's header."""

    location: str
    """The file's name in errors."""
    values: dict[str, Any]
    """The scalars and the short arrays, by key."""
    arrays: dict[str, ArrayLocation]
    """Where each array is, short or long."""
    tensors: list[TensorInfo]
    """Their shapes are in numpy's order, and their extents are in file 0."""


def read_header(source: CheckpointSource, file: str, *, location: str) -> GgufHeader:
    """Reads a header, and checks that its tensors fill the file without a gap or an overlap."""
    reader = FieldReader(source, file, location=location)
    _read_magic_and_version(reader)
    tensor_count = _read_count(reader, "tensors", MAX_TENSORS)
    key_count = _read_count(reader, "metadata keys", _MAX_KEYS)

    metadata = MetadataParser(reader)
    for _ in range(key_count):
        metadata.read_entry()
    alignment = metadata.values.get("general.alignment", _DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise reader.damaged(f"general.alignment is {alignment!r:.40}, which is not a power of two")

    tensors = [_read_tensor(reader) for _ in range(tensor_count)]
    data_start = round_up(reader.position, alignment)
    for index, tensor in enumerate(tensors):
        tensors[index] = tensor._replace(extent=tensor.extent._replace(offset=data_start + tensor.extent.offset))
    _check_extents(reader, tensors, data_start=data_start, alignment=alignment)
    return GgufHeader(location=location, values=metadata.values, arrays=metadata.arrays, tensors=tensors)


def _read_magic_and_version(reader: FieldReader) -> None:
    location = reader.location
    start = reader.peek(LFS_PROBE_BYTES)
    refuse_lfs_pointer(start, location)
    if not start:
        raise CheckpointError(f"{location} is empty. Download it again.")
    if start.startswith(GGML_MAGICS):
        raise CheckpointError(f"{location} is in the GGML format, which GGUF replaced. Use a GGUF file of the model.")
    if not MAGIC.startswith(start[: len(MAGIC)]):
        raise CheckpointError(f"{location} is not a GGUF file: it begins with {start[:16]!r}. Download it again.")
    reader.skip(len(MAGIC))

    version_bytes = reader.read(4)
    if int.from_bytes(version_bytes, "big") in _VERSIONS:
        raise CheckpointError(f"{location} is a big-endian GGUF file. Use the little-endian file of the model.")
    version = int.from_bytes(version_bytes, "little")
    if version not in _VERSIONS:
        raise CheckpointError(f"{location} has GGUF version {version}, and only versions 2 and 3 are supported.")


def _read_count(reader: FieldReader, what: str, most: int) -> int:
    count = reader.uint64()
    if count > most:
        raise reader.damaged(f"it claims {count:,} {what}")
    return count


def _read_tensor(reader: FieldReader) -> TensorInfo:
    """Reads a tensor's description. Its offset still counts from the start of the data."""
    name = read_name(reader, "a tensor's name", _MAX_NAME_BYTES)
    dimension_count = reader.uint32()
    if dimension_count > _MAX_DIMENSIONS:
        raise reader.damaged(f"it claims {dimension_count:,} dimensions for {name}")
    fastest_first = [reader.uint64() for _ in range(dimension_count)]
    shape = tuple(reversed(fastest_first))
    type_id = reader.uint32()
    offset = reader.uint64()

    if any(size > _MAX_DIMENSION for size in shape):
        raise reader.damaged(f"it claims the shape {list(shape)} for {name}")
    if type_id not in TENSOR_TYPES:
        raise CheckpointError(
            f"{reader.location}: {name} has the type {describe_foreign_type(type_id)}. {_USE_STANDARD_TYPES}"
        )
    tensor_type = TENSOR_TYPES[type_id]
    tensor = TensorInfo(name, tensor_type.name, shape, Extent(0, offset, tensor_type.size(shape)))
    row_weights = shape[-1] if shape else 1
    if row_weights % tensor_type.block_weights:
        _refuse_reused_id(reader, tensor)
        raise reader.damaged(
            f"{name} has rows of {row_weights:,} weights, but {tensor.dtype} has blocks of {tensor_type.block_weights}"
        )
    return tensor


def _check_extents(reader: FieldReader, tensors: list[TensorInfo], *, data_start: int, alignment: int) -> None:
    """Checks that each tensor begins where the last one's padding ends. A file states no sizes, only these offsets."""
    previous = None
    end = data_start
    for tensor in sorted(tensors, key=lambda tensor: tensor.extent):
        offset = tensor.extent.offset
        expected = round_up(end, alignment)
        if previous and offset != expected:
            _refuse_reused_id(reader, previous)
            if offset < end:
                raise reader.damaged(f"{tensor.name} overlaps {previous.name}")
        if offset != expected:
            raise reader.damaged(f"{tensor.name} begins at byte {offset:,} instead of {expected:,}")
        previous = tensor
        end = offset + tensor.extent.size

    if previous is None:
        return
    if end > reader.file_size:
        raise CheckpointError(
            f"{reader.location} is truncated: it has {reader.file_size:,} of {end:,} bytes. Download it again."
        )
    if round_up(end, alignment) < reader.file_size:
        _refuse_reused_id(reader, previous)


def _refuse_reused_id(reader: FieldReader, tensor: TensorInfo) -> None:
    """Raises if a fork's type explains why a tensor does not have the size that its id has in llama.cpp."""
    if tensor.dtype in REUSED_TYPES:
        raise CheckpointError(
            f"{reader.location}: {tensor.name} has the id of {tensor.dtype} but not its size, so its type belongs to "
            f"a fork of llama.cpp. {_USE_STANDARD_TYPES}"
        )

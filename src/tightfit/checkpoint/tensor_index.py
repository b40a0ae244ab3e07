"""Finds a checkpoint's shards, and indexes their tensors by name."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from copy import copy
from fnmatch import fnmatch
from functools import partial
from pathlib import PurePosixPath

import numpy as np
import xxhash

from tightfit.checkpoint.config import Config
from tightfit.checkpoint.gguf.tensor_types import GRID_DTYPES, GRID_LIBRARY_BYTES
from tightfit.checkpoint.safetensors import TensorInfo, TensorKind, parse_header, read_header
from tightfit.checkpoint.source import CheckpointSource
from tightfit.errors import CheckpointError
from tightfit.platform.files import Extent

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
_AUTO_GPTQ_FILE = "gptq_model-*.safetensors"


class TensorIndex:
    """Every tensor of a checkpoint, sorted by name, for look-up by name or by prefix.

    The largest checkpoints have 200,000 tensors, so the index is two arrays, not a dict. `_names` has the names in
    UTF-8. Each row of `_records` has the number of a tensor's kind, and then its extent: file, offset and size.
    """

    def __init__(self, source_name: str, files: list[str], tensors: Sequence[TensorInfo] = ()) -> None:
        """The file numbers in the tensors' extents index `files`."""
        self._source_name = source_name
        self.files = files
        self._kinds: list[TensorKind] = []
        self._names = np.array([], "S")
        self._records = np.empty((0, 4), np.int64)
        self._change(tensors, removed=())

    @classmethod
    def of_safetensors(cls, source: CheckpointSource) -> "TensorIndex":
        """Finds a checkpoint's shards, and reads their headers."""
        files, file_of_tensor = _find_shards(source)
        index = cls(source.name, files)
        kinds: dict[TensorKind, int] = {}
        names = []
        records = []
        texts = source.map_files(partial(read_header, source), files)
        for file_number, (file, text) in enumerate(zip(files, texts, strict=True)):
            header = parse_header(source, file, text, kinds)
            # Where shards repeat a tensor, the index file says which copy counts.
            counted = np.array([not file_of_tensor or file_of_tensor.get(name) == file for name in header.names], bool)
            names.append(np.array([name.encode() for name in header.names], "S")[counted])
            records.append(np.insert(header.records[counted], 1, file_number, axis=1))
        del file_of_tensor  # it is large, so free it before the arrays are copied
        index._kinds = list(kinds)
        index._names = np.concatenate(names)
        order = index._names.argsort(kind="stable")  # a stable sort is quick on runs that are in order already
        index._names = index._names[order]
        index._records = np.concatenate(records)[order]
        return index

    def with_changes(self, added: Sequence[TensorInfo], removed: Collection[str] = ()) -> "TensorIndex":
        """Returns a copy with some tensors added and some removed. An added tensor replaces any of the same name."""
        other = copy(self)
        other._change(added, removed)
        return other

    def _change(self, added: Sequence[TensorInfo], removed: Collection[str]) -> None:
        kinds = {kind: number for number, kind in enumerate(self._kinds)}
        added_names = np.array([tensor.name.encode() for tensor in added], "S")
        added_records = []
        for tensor in added:
            kind = kinds.setdefault((tensor.dtype, tensor.shape), len(kinds))
            added_records.append((kind, *tensor.extent))

        kept = ~np.isin(self._names, [*added_names, *(name.encode() for name in removed)])
        names = np.concatenate([self._names[kept], added_names])
        order = names.argsort(kind="stable")
        self._kinds = list(kinds)
        self._names = names[order]
        self._records = np.concatenate([self._records[kept], np.array(added_records, np.int64).reshape(-1, 4)])[order]

    @property
    def own_bytes(self) -> int:
        """The memory that the index itself takes, and any library that its tensors' types need."""
        needs_grids = any(dtype in GRID_DTYPES for dtype, _ in self._kinds)
        return self._names.nbytes + self._records.nbytes + (GRID_LIBRARY_BYTES if needs_grids else 0)

    def digest(self) -> bytes:
        """Returns a hash of every tensor's name, dtype, shape and extent."""
        hasher = xxhash.xxh3_128(repr(self._kinds).encode())
        for array in (self._names, self._records):
            hasher.update(array.view(np.uint8).data)
        return hasher.digest()

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Iterator[TensorInfo]:
        return map(self._tensor_at, range(len(self)))

    def __getitem__(self, name: str) -> TensorInfo:
        tensor = next(self.with_prefix(name), None)
        if tensor is None or tensor.name != name:
            raise self.missing_error(name)
        return tensor

    def missing_error(self, name: str) -> CheckpointError:
        return CheckpointError(f"{self._source_name} has no tensor {name}, which its config calls for.")

    def has_prefix(self, prefix: str) -> bool:
        """Returns whether any tensor's name starts with `prefix`."""
        start, stop = self._prefix_range(prefix)
        return start < stop

    def with_prefix(self, prefix: str) -> Iterator[TensorInfo]:
        """Yields the tensors whose names start with `prefix`."""
        return map(self._tensor_at, range(*self._prefix_range(prefix)))

    def names(self, prefix: str, without: Sequence[str] = ()) -> Iterator[str]:
        """Yields the names that start with `prefix`, and with none of the prefixes in `without`."""
        wanted = np.zeros(len(self), bool)
        wanted[slice(*self._prefix_range(prefix))] = True
        for excluded in without:
            wanted[slice(*self._prefix_range(excluded))] = False
        return (self._names[position].decode() for position in np.flatnonzero(wanted))

    def first_with_suffix(self, suffix: str) -> TensorInfo | None:
        positions = np.flatnonzero(np.strings.endswith(self._names, suffix.encode()))
        return self._tensor_at(int(positions[0])) if len(positions) else None

    def signature(self, prefix: str) -> tuple[bytes, bytes]:
        """Returns a value that is equal for prefixes whose tensors agree in dtype, shape and the rest of the name."""
        start, stop = self._prefix_range(prefix)
        names = b"\n".join(self._names[start:stop].tolist())
        kinds = self._records[start:stop, 0]
        return names.replace(prefix.encode(), b""), kinds.tobytes()

    def _prefix_range(self, prefix: str) -> tuple[int, int]:
        """Returns the positions [start, stop) of the names that start with `prefix`, by binary search."""
        lowest = prefix.encode()
        width = self._names.itemsize
        if len(lowest) > width:  # nothing can match, and numpy would widen every name to compare
            return 0, 0
        highest = lowest.ljust(width, b"\xff")  # a byte that UTF-8 never has
        return int(self._names.searchsorted(lowest)), int(self._names.searchsorted(highest, "right"))

    def _tensor_at(self, position: int) -> TensorInfo:
        kind, file, offset, size = self._records[position].tolist()
        dtype, shape = self._kinds[kind]
        return TensorInfo(self._names[position].decode(), dtype, shape, Extent(file, offset, size))


def _find_shards(source: CheckpointSource) -> tuple[list[str], Mapping[str, str]]:
    """Returns the files that hold the weights and, if an index file says so, the file of each tensor.

    Any other safetensors files are ignored.
    """
    if source.size(SINGLE_FILE) is not None:  # it wins over an index file, as in transformers
        return [SINGLE_FILE], {}
    if source.size(INDEX_FILE) is None:
        gptq_files = [file for file in source.files() if fnmatch(file, _AUTO_GPTQ_FILE)]
        if len(gptq_files) != 1:
            raise _no_weights_error(source)
        return gptq_files, {}

    (index_path,) = source.paths([INDEX_FILE])
    file_of_tensor = Config.read(index_path).section("weight_map").values
    all_are_text = all(type(file) is str for file in file_of_tensor.values())
    files = sorted(set(file_of_tensor.values())) if all_are_text else []
    if not files or not all(file.isprintable() for file in files):
        raise CheckpointError(f"{source.name}/{INDEX_FILE} does not map tensors to file names.")
    for file in files:
        if not stays_inside(file):
            raise CheckpointError(f"{source.name}/{INDEX_FILE} names {file}, which is outside the checkpoint's folder.")
    if all(source.size(file) is None for file in files):
        # MLX's converter can leave the original model's index file beside shards of its own.
        shards = _numbered_shards(source)
        if shards:
            return shards, {}
    return files, file_of_tensor


def _numbered_shards(source: CheckpointSource) -> list[str]:
    """Returns the files that are named like shards if they form one complete set, and otherwise nothing."""
    found = [file for file in source.files() if fnmatch(file, "model-*-of-*.safetensors")]
    expected = [shard_name(number, len(found)) for number in range(1, len(found) + 1)]
    return found if found == expected else []


def shard_name(number: int, count: int) -> str:
    """Returns the name that transformers gives a shard. Numbers start at 1."""
    return f"model-{number:05}-of-{count:05}.safetensors"


def stays_inside(name: str) -> bool:
    """Returns whether a path is relative and never climbs out of the folder that it starts from."""
    path = PurePosixPath(name)
    return not path.is_absolute() and ".." not in path.parts


def _no_weights_error(source: CheckpointSource) -> CheckpointError:
    suffixes = {PurePosixPath(file).suffix.lower() for file in source.files()}
    if ".safetensors" in suffixes:
        return CheckpointError(f"{source.name} has safetensors files, but neither {SINGLE_FILE} nor {INDEX_FILE}.")
    refuse_pickles(source.name, suffixes)
    return CheckpointError(f"{source.name} has no {SINGLE_FILE}.")


def refuse_pickles(name: str, suffixes: set[str]) -> None:
    """Raises if the suffixes of a model's files show pickled weights."""
    if suffixes & {".bin", ".pt", ".pth"}:
        raise CheckpointError(
            f"{name} holds pickled weights (.bin), which can run code and are never opened. "
            "Use a safetensors copy: transformers' save_pretrained writes one."
        )

"""Every tensor of a checkpoint, by name. It is held in arrays, since the largest have 200,000 tensors."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from copy import copy
from fnmatch import fnmatch
from functools import partial
from pathlib import PurePosixPath

import numpy as np
import xxhash

from tightfit.checkpoint.config import Config
from tightfit.checkpoint.safetensors import Kind, TensorInfo, parse_header, read_header
from tightfit.checkpoint.source import CheckpointSource
from tightfit.errors import CheckpointError
from tightfit.platform.files import Extent

INDEX_FILE, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
_AUTO_GPTQ_FILE = "gptq_model-*.safetensors"


class TensorIndex:
    def __init__(self, source: CheckpointSource) -> None:
        self._source_name = source.name
        self.files, owners = _find_shards(source)
        kinds: dict[Kind, int] = {}
        names, records = [], []
        texts = source.map_files(partial(read_header, source), self.files)
        for number, (file, text) in enumerate(zip(self.files, texts, strict=True)):
            header = parse_header(source, file, text, kinds)
            # Where shards repeat a tensor, the index says which one counts.
            counted = np.array([not owners or owners.get(name) == file for name in header.names], bool)
            names.append(np.array([name.encode() for name in header.names], "S")[counted])
            records.append(np.insert(header.records[counted], 1, number, axis=1))
        del owners
        self._kinds = list(kinds)
        self._names = np.concatenate(names)
        order = self._names.argsort(kind="stable")  # which is quick on runs that are in order already
        self._names, self._records = self._names[order], np.concatenate(records)[order]

    def changed(self, added: Sequence[TensorInfo], removed: Collection[str] = ()) -> "TensorIndex":
        """A copy, in which what is added takes the place of any tensor of its name."""
        other, kinds = copy(self), {kind: number for number, kind in enumerate(self._kinds)}
        names = np.array([tensor.name.encode() for tensor in added], "S")
        records = [(kinds.setdefault((dtype, shape), len(kinds)), *extent) for _, dtype, shape, extent in added]
        kept = ~np.isin(self._names, [*names, *(name.encode() for name in removed)])
        names = np.concatenate([self._names[kept], names])
        order = names.argsort(kind="stable")
        other._kinds, other._names = list(kinds), names[order]
        other._records = np.concatenate([self._records[kept], np.array(records, np.int64).reshape(-1, 4)])[order]
        return other

    @property
    def own_bytes(self) -> int:
        return self._names.nbytes + self._records.nbytes

    def digest(self) -> bytes:
        """Of the names, the kinds and the places."""
        hashed = xxhash.xxh3_128(repr(self._kinds).encode())
        for each in (self._names, self._records):
            hashed.update(each.view(np.uint8).data)
        return hashed.digest()

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Iterator[TensorInfo]:
        return (self._tensor(name.decode(), position) for position, name in enumerate(self._names))

    def __getitem__(self, name: str) -> TensorInfo:
        tensor = next(self.starting(name), None)
        if tensor is None or tensor.name != name:
            raise self.missing(name)
        return tensor

    def missing(self, name: str) -> CheckpointError:
        return CheckpointError(f"{self._source_name} has no tensor {name}, which its config.json calls for.")

    def has_starting(self, prefix: str) -> bool:
        first, stop = self._range(prefix)
        return first < stop

    def starting(self, prefix: str) -> Iterator[TensorInfo]:
        return (self._tensor(self._names[at].decode(), at) for at in range(*self._range(prefix)))

    def names(self, prefix: str, without: Sequence[str] = ()) -> Iterator[str]:
        """Yields the names that start with `prefix`, and with none of `without`."""
        wanted = np.zeros(len(self), bool)
        wanted[slice(*self._range(prefix))] = True
        for other in without:
            wanted[slice(*self._range(other))] = False
        return (self._names[at].decode() for at in np.flatnonzero(wanted))

    def first_ending(self, suffix: str) -> TensorInfo | None:
        found = np.flatnonzero(np.strings.endswith(self._names, suffix.encode()))
        return self[self._names[found[0]].decode()] if len(found) else None

    def signature(self, prefix: str) -> tuple[bytes, bytes]:
        """Equal for prefixes whose tensors agree in the rest of their names, and in dtype and shape."""
        first, stop = self._range(prefix)
        names = b"\n".join(self._names[first:stop].tolist())
        return names.replace(prefix.encode(), b""), self._records[first:stop, 0].tobytes()

    def _range(self, prefix: str) -> list[int]:
        key, longest = prefix.encode(), self._names.itemsize
        if len(key) > longest:  # numpy would widen every name to compare
            return [0, 0]
        last = key.ljust(longest, b"\xff")  # a byte that UTF-8 never has
        return [int(self._names.searchsorted(key)), int(self._names.searchsorted(last, "right"))]

    def _tensor(self, name: str, position: int) -> TensorInfo:
        kind, *extent = self._records[position].tolist()
        dtype, shape = self._kinds[kind]
        return TensorInfo(name, dtype, shape, Extent(*extent))


def _find_shards(source: CheckpointSource) -> tuple[list[str], Mapping[str, str]]:
    """The files that hold the weights and, if there is an index, each tensor's file. Others are ignored."""
    if source.size(SINGLE_FILE) is not None:  # before an index, as in transformers
        return [SINGLE_FILE], {}
    if source.size(INDEX_FILE) is None:
        lone = [file for file in source.files() if fnmatch(file, _AUTO_GPTQ_FILE)]
        if len(lone) != 1:
            raise no_weights(source)
        return lone, {}
    owners = Config.read(*source.paths([INDEX_FILE])).section("weight_map").values
    files = sorted(set(owners.values())) if set(map(type, owners.values())) == {str} else []
    if not files or not all(file.isprintable() for file in files):
        raise CheckpointError(f"{source.name}/{INDEX_FILE} does not map tensors to file names.")
    for file in files:
        if not stays_inside(file):
            raise CheckpointError(f"{source.name}/{INDEX_FILE} names {file}, which is outside the checkpoint's folder.")
    # MLX's converter can leave the original model's index beside shards of its own.
    if all(source.size(file) is None for file in files) and (numbered := _whole_set(source)):
        return numbered, {}
    return files, owners


def _whole_set(source: CheckpointSource) -> list[str]:
    """The numbered shards that are there, if they are one set with none missing."""
    found = [file for file in source.files() if fnmatch(file, "model-*-of-*.safetensors")]
    return found if found == [shard_name(number, len(found)) for number in range(1, len(found) + 1)] else []


def shard_name(number: int, count: int) -> str:
    return f"model-{number:05}-of-{count:05}.safetensors"


def stays_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return not path.is_absolute() and ".." not in path.parts


def no_weights(source: CheckpointSource) -> CheckpointError:
    suffixes = {PurePosixPath(file).suffix.lower() for file in source.files()}
    if ".safetensors" in suffixes:
        return CheckpointError(f"{source.name} has safetensors files, but neither {SINGLE_FILE} nor {INDEX_FILE}.")
    return other_format(source.name, suffixes) or CheckpointError(f"{source.name} has no {SINGLE_FILE}.")


def other_format(name: str, suffixes: set[str]) -> CheckpointError | None:
    if ".gguf" in suffixes:
        return CheckpointError(f"{name} is GGUF, and tightfit reads safetensors. Use the model that it was made from.")
    if suffixes & {".bin", ".pt", ".pth"}:
        return CheckpointError(
            f"{name} holds pickled weights (.bin), which can run code and are never opened. "
            "Use a safetensors copy: transformers' save_pretrained writes one."
        )
    return None

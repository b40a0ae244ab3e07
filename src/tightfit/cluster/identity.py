"""How a client names a model to a worker, and how they know that they have the same one."""

import os
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import xxhash

import tightfit
from tightfit.checkpoint.checkpoint import NO_ADAPTER, Checkpoint
from tightfit.checkpoint.source import FREE_DISK, CheckpointSource, LocalFolder
from tightfit.config import EngineConfig
from tightfit.runtime.model_loader import ModelSpec, open_model

_SAMPLES, _SAMPLE_BYTES = 32, 256


@cache
def build() -> str:
    """The version, and a hash of the source, which tells commits of one version apart."""
    files = sorted(Path(tightfit.__file__).parent.rglob("*.py"))
    hashes = "".join(xxhash.xxh3_64_hexdigest(path.read_bytes()) for path in files)
    return f"{version('tightfit')}+{xxhash.xxh32_hexdigest(hashes.encode())}"


class ModelName(NamedTuple):
    model: str
    revision: str | None = None
    subfolder: str | None = None
    adapter: str | None = None

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "ModelName":
        """By its commit, or by its whole path."""
        source = checkpoint.source
        adapter = NO_ADAPTER if checkpoint.merged else None
        if checkpoint.asked_adapter:
            adapter = _place(checkpoint.asked_adapter)
        return cls(_place(source), source.commit, source.subfolder, adapter)

    @classmethod
    def from_config(cls, config: EngineConfig) -> "ModelName":
        adapter = None if config.adapter is None else os.fspath(config.adapter)
        return cls(os.fspath(config.model), config.revision, config.subfolder, adapter)

    def open(self, *, disk: int | str | None, threads: int | None = None) -> ModelSpec:
        """Opens the model on a node. One on the Hub is never downloaded whole."""
        config = EngineConfig(**self._asdict(), disk=disk or FREE_DISK, threads=threads)
        return open_model(config, layers_only=True)


class Fingerprint(NamedTuple):
    shape: str
    """Of the config, and the tensors' names, types and shapes."""
    commit: str | None
    """On the Hub."""
    sample: str | None
    """Of some of the weights' bytes, in a folder."""
    adapters: str

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Fingerprint":
        source, tensors = checkpoint.source, checkpoint.tensors
        shape = xxhash.xxh3_64_hexdigest(repr(checkpoint.config.values).encode() + tensors.digest())
        sample = _sample(source.paths(tensors.files)) if isinstance(source, LocalFolder) else None
        adapters = [each.source.paths([each.file])[0] for each in checkpoint.adapters]
        scales = [list(each.scales.values()) for each in checkpoint.adapters]
        return cls(shape, source.commit, sample, _sample(adapters) + xxhash.xxh32_hexdigest(repr(scales).encode()))

    def difference(self, ours: "Fingerprint") -> str | None:
        if self.commit and ours.commit and self.commit != ours.commit:
            return f"it has commit {self.commit:.12} of the model, and this is {ours.commit:.12}"
        if self.shape != ours.shape:
            return "it has another model: the config or the tensors differ"
        if self.sample and ours.sample and self.sample != ours.sample:
            return "its copy of the model has other weights"
        return "it has another adapter" if self.adapters != ours.adapters else None


def machine() -> str:
    """Equal for processes that share their cores, and so gain nothing by working at once."""
    cores: object = None
    with suppress(AttributeError):  # only Linux has it
        cores = sorted(os.sched_getaffinity(0))
    return xxhash.xxh32_hexdigest(f"{os.uname().nodename} {cores}".encode())


def _place(source: CheckpointSource) -> str:
    return os.path.abspath(source.name) if isinstance(source, LocalFolder) else source.name


def _sample(paths: list[Path]) -> str:
    digest = xxhash.xxh3_64()
    for path in paths:
        with path.open("rb", buffering=0) as file:
            step = path.stat().st_size // _SAMPLES
            for number in range(_SAMPLES):
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, number * step + step // 2))
    return digest.hexdigest()

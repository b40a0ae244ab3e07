"""Names and hashes by which a client and its nodes check that they run the same code and the same model."""

import os
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import xxhash

import tightfit
from tightfit.checkpoint.checkpoint import NO_ADAPTER, Checkpoint
from tightfit.checkpoint.ollama import OLLAMA_PREFIX
from tightfit.checkpoint.source import AUTO_DISK_CAP, CheckpointSource, LocalFolder
from tightfit.config import EngineConfig
from tightfit.runtime.model_loader import ModelSpec, open_model

_SAMPLES_PER_FILE = 32
_SAMPLE_BYTES = 256


@cache
def build_id() -> str:
    """Returns tightfit's version with a hash of the source, which tells commits of one version apart."""
    files = sorted(Path(tightfit.__file__).parent.rglob("*.py"))
    hashes = "".join(xxhash.xxh3_64_hexdigest(path.read_bytes()) for path in files)
    return f"{version('tightfit')}+{xxhash.xxh32_hexdigest(hashes.encode())}"


class ModelName(NamedTuple):
    """What a node needs to find a model. The fields are those of `EngineConfig`."""

    model: str
    revision: str | None = None
    subfolder: str | None = None
    adapter: str | None = None

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "ModelName":
        """Names an open checkpoint exactly: by its commit on the Hub, its absolute path, or its name in ollama."""
        source = checkpoint.source
        adapter = NO_ADAPTER if checkpoint.adapter_is_merged else None
        if checkpoint.requested_adapter:
            adapter = _absolute_name(checkpoint.requested_adapter)
        return cls(_absolute_name(source), source.commit, source.subfolder, adapter)

    @classmethod
    def from_config(cls, config: EngineConfig) -> "ModelName":
        adapter = None if config.adapter is None else os.fspath(config.adapter)
        return cls(os.fspath(config.model), config.revision, config.subfolder, adapter)

    def open(self, *, disk: int | str | None, threads: int | None = None) -> ModelSpec:
        """Opens the model on a node. One on the Hub is never downloaded whole."""
        config = EngineConfig(**self._asdict(), disk=disk or AUTO_DISK_CAP, threads=threads)
        return open_model(config, layers_only=True)


class Fingerprint(NamedTuple):
    """Hashes that tell two copies of a model apart, without reading all of their weights."""

    structure: str
    """A hash of the config, and of the tensors' names, types and shapes."""
    commit: str | None
    """Set only for a model on the Hub."""
    weight_sample: str | None
    """A hash of some of the weights' bytes. Set only for a model on this machine."""
    adapters: str
    """A hash of the adapters' scales, and of some of their bytes."""

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Fingerprint":
        source = checkpoint.source
        tensors = checkpoint.tensors
        weight_sample = _hash_samples(source.paths(tensors.files)) if isinstance(source, LocalFolder) else None
        adapter_paths = [adapter.source.paths([adapter.file])[0] for adapter in checkpoint.adapters]
        adapter_scales = [list(adapter.scales.values()) for adapter in checkpoint.adapters]
        return cls(
            structure=xxhash.xxh3_64_hexdigest(repr(checkpoint.config.values).encode() + tensors.digest()),
            commit=source.commit,
            weight_sample=weight_sample,
            adapters=_hash_samples(adapter_paths) + xxhash.xxh32_hexdigest(repr(adapter_scales).encode()),
        )

    def difference(self, ours: "Fingerprint") -> str | None:
        """Returns a clause that says how this node's model differs from the client's, `ours`, or None if they match."""
        if self.commit and ours.commit and self.commit != ours.commit:
            return f"it has commit {self.commit:.12} of the model, and this is {ours.commit:.12}"
        if self.structure != ours.structure:
            return "it has another model: the config or the tensors differ"
        if self.weight_sample and ours.weight_sample and self.weight_sample != ours.weight_sample:
            return "its copy of the model has other weights"
        if self.adapters != ours.adapters:
            return "it has another adapter"
        return None


def machine_id() -> str:
    """Returns an id that is equal for processes that share their cores, and so gain nothing by working at once."""
    cores: object = None
    with suppress(AttributeError):  # only Linux has it
        cores = sorted(os.sched_getaffinity(0))
    return xxhash.xxh32_hexdigest(f"{os.uname().nodename} {cores}".encode())


def _absolute_name(source: CheckpointSource) -> str:
    is_path = isinstance(source, LocalFolder) and not source.name.startswith(OLLAMA_PREFIX)
    return os.path.abspath(source.name) if is_path else source.name


def _hash_samples(paths: list[Path]) -> str:
    """Hashes a few short, evenly spaced pieces of each file."""
    digest = xxhash.xxh3_64()
    for path in paths:
        with path.open("rb", buffering=0) as file:
            stride = path.stat().st_size // _SAMPLES_PER_FILE
            for index in range(_SAMPLES_PER_FILE):
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, index * stride + stride // 2))
    return digest.hexdigest()

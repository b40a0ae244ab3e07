"""What `--prompt-cache` needs of a model: the checks, the memory, and the key under which its prefixes are kept."""

import platform
from collections.abc import Iterator
from hashlib import blake2b, file_digest
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.config import EngineConfig
from tightfit.errors import TightfitError
from tightfit.kv.cache_config import KVCacheConfig
from tightfit.kv.options import KVOptions
from tightfit.ops import PAGE_TOKENS, _native
from tightfit.runtime.model_loader import ModelSpec
from tightfit.runtime.prompt_cache.entry_file import VERSION
from tightfit.runtime.prompt_cache.store import BUFFER_BYTES, PromptStore, default_folder
from tightfit.sizes import MB, parse_size

_BOOKKEEPING_BYTES = 6 * MB  # modules, a snapshot's block tables, entries' names, and an eviction's candidates
_PAGE_COPIES = 2
_FLOAT16_BYTES = 2


class PromptCacheOptions(NamedTuple):
    """Where the prompt cache is, and how large it may grow."""

    folder: Path
    cap_bytes: int

    @classmethod
    def from_config(cls, config: EngineConfig) -> "PromptCacheOptions | None":
        """Returns the checked options, or None if the cache is off."""
        if config.prompt_cache is None:
            return None
        cap_bytes = parse_size(config.prompt_cache)
        if cap_bytes < MB:
            raise TightfitError(f"--prompt-cache is a size on disk, such as 5GB, and {cap_bytes:,} bytes is too small.")
        folder = default_folder()
        if folder is None:
            raise TightfitError("There is no home folder to keep --prompt-cache in. Set XDG_CACHE_HOME to a folder.")
        return cls(folder, cap_bytes)

    def open_store(self, spec: ModelSpec) -> PromptStore:
        from tightfit.cluster.fingerprints import ModelName

        return PromptStore(self.folder, ModelName.of(spec.base_checkpoint).model, cap_bytes=self.cap_bytes)


def prompt_cache_bytes(spec: ModelSpec) -> int:
    """Returns the memory outside the arena that saving and restoring take."""
    values_per_token = max((2 * heads.kv * heads.dim for heads in spec.weight_map.needs.heads), default=0)
    page_bytes = PAGE_TOKENS * values_per_token * _FLOAT16_BYTES
    return BUFFER_BYTES + _BOOKKEEPING_BYTES + _PAGE_COPIES * page_bytes


def model_key(spec: ModelSpec, kv: KVOptions, cache_config: KVCacheConfig) -> bytes:
    """Returns a digest of all that decides the bits of a sequence's state. The budget and the threads do not.

    Call it before the weights are read. If a file is replaced in between, no later run then has this key.
    """
    from tightfit.cluster.fingerprints import Fingerprint, build_id

    checkpoint = spec.base_checkpoint
    facts = {
        "format": VERSION,
        "build": build_id(),
        "kernels": _describe_kernels(spec),
        "model": Fingerprint.of(checkpoint),
        "names": (checkpoint.source.subfolder, checkpoint.tensors.files),
        "files": [_file_version(path) for path in _local_weight_files(checkpoint)],
        "rope": [(heads.frequencies, heads.amplitude) for heads in spec.weight_map.needs.heads],  # see `--context`
        "kv": kv.arguments(),
        "sticky": spec.sticky_experts is not None,  # it adds to the state, but no margin changes a prompt's
        "sliding": [cache_config.slides(layer) for layer in cache_config.shape.layers],  # not in a short context
    }
    return blake2b(repr(facts).encode(), digest_size=32).digest()


def _describe_kernels(spec: ModelSpec) -> list[object]:
    """Returns the native library, the hardware, and the libraries that compute: numpy encodes pages, for one."""
    with open(_native.__file__, "rb") as library:
        library_digest = file_digest(library, "blake2b").hexdigest()
    facts: list[object] = [library_digest, spec.device.instruction_set, _native.instruction_sets()]
    facts += [np.__version__, platform.libc_ver()]
    if gpu := spec.device.gpu:
        facts += [gpu.name, gpu.label, _installed_version("torch"), _installed_version("triton")]
    return facts


def _local_weight_files(checkpoint: Checkpoint) -> Iterator[Path]:
    """Yields the files of the weights and the adapters. Weights that stay on the Hub are known by their commit."""
    if not checkpoint.is_remote:
        yield from checkpoint.source.paths(checkpoint.tensors.files)
    for adapter in checkpoint.adapters:
        yield from adapter.source.paths([adapter.file])


def _file_version(path: Path) -> tuple[int, ...]:
    """Includes the time of the last change, which, unlike the modification time, no copy can carry over."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _installed_version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None

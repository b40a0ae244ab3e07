"""`Checkpoint`, which opens a model by its name and knows where each tensor's bytes are."""

import os
from collections.abc import Collection, Sequence
from copy import copy
from functools import cached_property
from itertools import groupby
from pathlib import Path

from tightfit.checkpoint.adapter import COMPENSATION, CONFIG_FILE, Adapter
from tightfit.checkpoint.config import Config
from tightfit.checkpoint.gguf.architectures import translate
from tightfit.checkpoint.gguf.tensor_names import transpositions
from tightfit.checkpoint.locator import LocatedModel, is_gguf_file, locate_model, open_source
from tightfit.checkpoint.safetensors import TensorInfo
from tightfit.checkpoint.source import CheckpointSource, LocalFolder, RemoteShards
from tightfit.checkpoint.tensor_index import TensorIndex
from tightfit.config import PathOrRepo
from tightfit.errors import CheckpointError
from tightfit.platform.file_versions import UncheckedVersions
from tightfit.platform.files import Extent, FileSet, JoinedFiles, LocalFiles
from tightfit.platform.transposed_files import TransposedFiles, Transposition
from tightfit.sizes import parse_size

NO_ADAPTER = "none"
"""Given as the adapter, this says that the weights already include the adapter that lies beside them."""


class Checkpoint:
    """A model's files, config and adapters. Opening one reads configs and headers, but no weight."""

    def __init__(
        self,
        model: PathOrRepo,
        revision: str | None = None,
        subfolder: str | None = None,
        disk: int | str | None = None,
        adapter: PathOrRepo | None = None,
        config: Config | None = None,
    ) -> None:
        """With `disk`, a Hub model is not downloaded: byte ranges are fetched into a disk cache of at most that size.

        `config` is for a checkpoint that is still being written, which has no config.json and whose files may change.
        """
        if config:
            located = LocatedModel(open_source(model))
            located.source.versions = UncheckedVersions()
        else:
            disk_bytes = None if disk is None else parse_size(disk)
            located = locate_model(model, revision=revision, subfolder=(subfolder or "").strip("/"), disk=disk_bytes)
        self.source = located.source
        self.gguf = located.gguf
        """The GGUF files' own metadata and tensors, or None for safetensors."""
        self.modelfile = located.modelfile
        """What ollama's store says beside the GGUF file, or None for a model from anywhere else."""
        self._transpositions: list[Transposition] = []
        if self.gguf:
            self.config, tensors = translate(self.gguf)
            self._transpositions = transpositions(self.gguf, self.config)
            self.tensors = TensorIndex(self.source.name, self.gguf.files, tensors)
        else:
            self.config = config or self._read_config()

        self.adapter_is_merged = adapter == NO_ADAPTER
        """Whether the user said that the weights already include any adapter that lies beside them."""
        self.requested_adapter: CheckpointSource | None = None
        """The files of the adapter that the user requested."""
        if not self.adapter_is_merged:
            if adapter is not None:
                self.requested_adapter = _open_adapter(adapter, model, self.source)
            _refuse_unexplained_adapter(self.source, self.requested_adapter)
        self.adapters = _read_adapters(self.source, self.requested_adapter)
        """The adapters to apply: the checkpoint's own compensation adapter, and then the requested one."""
        self._overlay_files: list[tuple[CheckpointSource, str]] = []  # numbered after the shards

    @cached_property
    def tensors(self) -> TensorIndex:
        return TensorIndex.of_safetensors(self.source)

    @property
    def on_hub(self) -> bool:
        """Whether the model or one of its adapters comes from the Hub."""
        sources = [self.source] + [adapter.source for adapter in self.adapters]
        return not all(isinstance(source, LocalFolder) for source in sources)

    def fingerprint(self) -> str:
        """Returns a value that changes when the config or the weights do."""
        config_files = [] if self.source.size("config.json") is None else ["config.json"]
        return self.source.fingerprint(config_files + self.tensors.files)

    def file(self, name: str) -> Path | None:
        """Returns a file's local path, after downloading it if need be, or None if there is no such file."""
        if self.source.size(name) is None:
            return None
        return self.source.paths([name])[0]

    def optional_config(self, name: str) -> Config:
        """Reads a JSON file of the checkpoint. One that does not exist gives an empty config."""
        path = self.file(name)
        return Config.read(path) if path else Config({}, name)

    @cached_property
    def remote_shards(self) -> RemoteShards:
        return self.source.remote_shards(self.tensors.files)

    @property
    def is_remote(self) -> bool:
        """Whether weights are fetched over the network as they are used."""
        return self.remote_shards.bytes > 0 and self.remote_shards.cap is not None

    def with_changes(self, added: Sequence[TensorInfo], removed: Collection[str]) -> "Checkpoint":
        """Returns a view of the same files, with some tensors added and some left out."""
        view = copy(self)
        view.tensors = self.tensors.with_changes(added, removed)
        return view

    def with_overlay(
        self,
        tensors: Sequence[TensorInfo],
        source: CheckpointSource,
        files: Sequence[str],
        removed: Collection[str] = (),
        transpositions: Sequence[Transposition] = (),
    ) -> "Checkpoint":
        """Returns a view with `tensors` added and `removed` left out. The tensors' file numbers index `files`.

        So do those of `transpositions`, which reorder parts of those files as they are read.
        """
        first_file = len(self.tensors.files) + len(self._overlay_files)

        def renumber(extent: Extent) -> Extent:
            return extent._replace(file=first_file + extent.file)

        view = self.with_changes([tensor._replace(extent=renumber(tensor.extent)) for tensor in tensors], removed)
        renumbered = [transposition._replace(extent=renumber(transposition.extent)) for transposition in transpositions]
        view._transpositions = self._transpositions + renumbered
        view._overlay_files = self._overlay_files + [(source, file) for file in files]
        return view

    def download(self) -> None:
        """Downloads now what `open_shards` would, for a caller that is about to show progress of its own."""
        if not self.is_remote:
            self.source.paths(self.tensors.files)
        for source, file in self._overlay_files:
            source.paths([file])

    def open_shards(self) -> FileSet:
        """Returns the files that the tensors' extents refer to. Unless `is_remote`, this downloads them first."""
        files = self.source.open_shards(self.tensors.files)
        count = len(self.tensors.files)
        for source, group in groupby(self._overlay_files, key=lambda pair: pair[0]):
            paths = source.paths([file for _, file in group])
            files = JoinedFiles(files, count, LocalFiles(paths, source.versions))
            count += len(paths)
        return TransposedFiles(files, self._transpositions) if self._transpositions else files

    def _read_config(self) -> Config:
        """Reads config.json. Without one, raises an error that says what the folder holds instead."""
        if path := self.file("config.json"):
            return Config.read(path)
        name = self.source.name
        if self.source.size(CONFIG_FILE) is not None:
            raise CheckpointError(f"{name} is an adapter. Name the model that it is for, and add --adapter {name}.")
        raise CheckpointError(f"{name} has no config.json and no GGUF file, so it is not a checkpoint.")


def _open_adapter(name: PathOrRepo, model_name: PathOrRepo, model: CheckpointSource) -> CheckpointSource:
    """Returns an adapter's files. An adapter with the model's own name shares its revision and subfolder."""
    if name == model_name and model.size(CONFIG_FILE) is not None:
        return model
    if isinstance(name, str | os.PathLike) and os.path.isfile(os.path.expanduser(name)):
        if is_gguf_file(name):
            raise CheckpointError(f"The adapter {name} is GGUF. Use the LoRA in PEFT's format that it was made from.")
        raise CheckpointError(f"The adapter {name} is a file. Name the folder that holds {CONFIG_FILE}.")
    try:
        return open_source(name)
    except CheckpointError as error:
        raise CheckpointError(f"Cannot open the adapter {str(name)!r:.200}. {error}") from error


def _refuse_unexplained_adapter(model: CheckpointSource, requested: CheckpointSource | None) -> None:
    """Refuses an adapter beside the weights unless it was requested. No file says whether they already include it."""
    if model.size(CONFIG_FILE) is None or requested is model:
        return
    if isinstance(model, LocalFolder) and isinstance(requested, LocalFolder) and model.path.samefile(requested.path):
        return
    raise CheckpointError(
        f"{model.name} has an adapter beside its weights, which may already include it. If they do, add "
        f"--adapter {NO_ADAPTER}. If they do not, add --adapter {model.name}. To use the model as a reference, or with "
        f"another adapter, move {CONFIG_FILE} out of its folder."
    )


def _read_adapters(model: CheckpointSource, requested: CheckpointSource | None) -> list[Adapter]:
    """Returns the model's compensation adapter and the requested adapter. If they are the same, it counts once."""
    adapters = []
    if model.size(COMPENSATION + CONFIG_FILE) is not None:
        adapters.append(Adapter(model, COMPENSATION))
    if requested:
        adapters.append(Adapter(requested))
    by_location = {os.path.realpath(adapter.location): adapter for adapter in adapters}
    return list(by_location.values())

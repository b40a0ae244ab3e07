"""`Checkpoint`, which opens a model by folder or Hub id and knows where each tensor's bytes are."""

import os
from collections.abc import Collection, Sequence
from copy import copy
from functools import cached_property
from itertools import groupby
from pathlib import Path

from tightfit.checkpoint.adapter import COMPENSATION, CONFIG_FILE, Adapter
from tightfit.checkpoint.config import Config
from tightfit.checkpoint.gguf.architectures import translate
from tightfit.checkpoint.gguf.model_files import GgufModel
from tightfit.checkpoint.safetensors import TensorInfo
from tightfit.checkpoint.source import CheckpointSource, LocalFolder, RemoteShards
from tightfit.checkpoint.tensor_index import TensorIndex, other_format_error, stays_inside
from tightfit.errors import CheckpointError
from tightfit.platform.file_versions import UncheckedVersions
from tightfit.platform.files import FileSet, JoinedFiles, LocalFiles
from tightfit.sizes import parse_size

FolderOrHubId = str | os.PathLike[str]
NO_ADAPTER = "none"
"""Given as the adapter, this says that the weights already include the adapter that lies beside them."""


class Checkpoint:
    """A model's files, config and adapters. Opening one reads configs and headers, but no weight."""

    def __init__(
        self,
        model: FolderOrHubId,
        revision: str | None = None,
        subfolder: str | None = None,
        disk: int | str | None = None,
        adapter: FolderOrHubId | None = None,
        config: Config | None = None,
    ) -> None:
        """With `disk`, a Hub model is not downloaded: byte ranges are fetched into a disk cache of at most that size.

        `config` is for a checkpoint that is still being written, which has no config.json and whose files may change.
        """
        self.gguf: GgufModel | None = None
        """The GGUF files' own metadata and tensors, or None for safetensors."""
        self.source: CheckpointSource
        if isinstance(model, str | os.PathLike) and os.path.isfile(path := Path(model).expanduser()):
            folder = LocalFolder(path.parent)
            self.gguf = GgufModel(folder, path.name, name=str(path))
            self.gguf.require_language_model()
            self.source = folder.narrowed(self.gguf.files, self.gguf.name)
        else:
            self.source = _open_source(
                model,
                revision=revision,
                subfolder=(subfolder or "").strip("/"),
                disk=None if disk is None else parse_size(disk),
            )
        if config:
            self.source.versions = UncheckedVersions()
        if self.gguf:
            self.config, tensors = translate(self.gguf)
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

    def with_overlay(
        self,
        tensors: Sequence[TensorInfo],
        source: CheckpointSource,
        files: Sequence[str],
        removed: Collection[str] = (),
    ) -> "Checkpoint":
        """Returns a view with `tensors` added and `removed` left out. The tensors' file numbers index `files`."""
        first_file = len(self.tensors.files) + len(self._overlay_files)
        renumbered = []
        for tensor in tensors:
            extent = tensor.extent._replace(file=first_file + tensor.extent.file)
            renumbered.append(tensor._replace(extent=extent))
        view = copy(self)
        view.tensors = self.tensors.with_changes(renumbered, removed)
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
        return files

    def _read_config(self) -> Config:
        """Reads config.json. Without one, raises an error that says what the folder holds instead."""
        if path := self.file("config.json"):
            return Config.read(path)
        name = self.source.name
        top_level = [file for file in self.source.files() if "/" not in file]
        if CONFIG_FILE in top_level:
            raise CheckpointError(f"{name} is an adapter. Name the model that it is for, and add --adapter {name}.")
        suffixes = {Path(file).suffix.lower() for file in top_level}
        if error := other_format_error(name, suffixes & {".gguf"}):
            raise error
        raise CheckpointError(f"{name} has no config.json, so it is not a Hugging Face checkpoint.")


def _open_adapter(name: FolderOrHubId, model_name: FolderOrHubId, model: CheckpointSource) -> CheckpointSource:
    """Returns an adapter's files. An adapter with the model's own name shares its revision and subfolder."""
    if name == model_name and model.size(CONFIG_FILE) is not None:
        return model
    if isinstance(name, str | os.PathLike) and os.path.isfile(os.path.expanduser(name)):
        raise CheckpointError(f"The adapter {name} is a file. Name the folder that holds {CONFIG_FILE}.")
    try:
        return _open_source(name)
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


def _open_source(
    name: FolderOrHubId, *, revision: str | None = None, subfolder: str = "", disk: int | None = None
) -> CheckpointSource:
    """Opens a local folder if there is one of that name, and otherwise a repo on the Hub."""
    if not isinstance(name, str | os.PathLike):
        raise CheckpointError(f"A model is named by a folder or a Hub id, not by {name!r:.80}.")
    model = os.fspath(name)
    if not model:
        raise CheckpointError("The model's name is empty. Give a folder or a Hub id.")
    if not stays_inside(subfolder):
        raise CheckpointError(f"The subfolder {subfolder} is outside the checkpoint.")

    path = Path(os.path.expanduser(model))
    if os.path.isdir(path):
        if revision is not None:
            raise CheckpointError(f"{model} is a folder, and only a model on the Hub has revisions.")
        if not os.path.isdir(path / subfolder):
            raise CheckpointError(f"{model} has no subfolder {subfolder}.")
        return LocalFolder(path / subfolder)
    if os.path.exists(path):
        if format_error := other_format_error(model, {path.suffix.lower()}):
            raise format_error
        raise CheckpointError(f"{model} is a file. Name the folder that holds config.json and the weights.")
    if model.startswith((".", "/", "~")):
        raise CheckpointError(f"There is no folder {model}.")

    try:
        # Importing huggingface_hub takes a third of a second and 20 MB, which a local folder does not need.
        from tightfit.checkpoint.hub import HubRepo
    except ValueError as error:  # huggingface_hub reads the environment as it is imported
        raise CheckpointError(f"HF_ENDPOINT or another HF_ variable is not valid: {error}.") from error

    return HubRepo(model, revision=revision, subfolder="/".join(Path(subfolder).parts), disk=disk)

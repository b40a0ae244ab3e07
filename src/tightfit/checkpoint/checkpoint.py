"""Where a checkpoint's bytes are. Opening one reads its config and its headers, and no weight."""

import os
from collections.abc import Collection, Sequence
from copy import copy
from functools import cached_property
from itertools import groupby
from pathlib import Path

from tightfit.checkpoint.adapter import COMPENSATION, CONFIG_FILE, Adapter
from tightfit.checkpoint.config import Config
from tightfit.checkpoint.safetensors import TensorInfo
from tightfit.checkpoint.source import CheckpointSource, LocalFolder, RemoteShards
from tightfit.checkpoint.tensor_index import TensorIndex, other_format, stays_inside
from tightfit.errors import CheckpointError
from tightfit.platform.file_versions import UncheckedVersions
from tightfit.platform.files import FileSet, JoinedFiles, LocalFiles
from tightfit.sizes import parse_size

Name = str | os.PathLike[str]
NO_ADAPTER = "none"
"""As the adapter's name: the weights already include the adapter that lies beside them."""


class Checkpoint:
    def __init__(
        self,
        model: Name,
        revision: str | None = None,
        subfolder: str | None = None,
        disk: int | str | None = None,
        adapter: Name | None = None,
        config: Config | None = None,
    ) -> None:
        """`disk` caps a cache of ranges, in place of a download. A model that is on this machine needs none.

        A checkpoint that is still being written has no config.json, and is given its `config`.
        """
        self.source = _find(model, revision, (subfolder or "").strip("/"), None if disk is None else parse_size(disk))
        if config:
            self.source.versions = UncheckedVersions()
        self.config = config or self._read_config()
        self.merged = adapter == NO_ADAPTER
        """Whether the user said to leave out an adapter that lies beside the weights."""
        self.asked_adapter = None if adapter is None or self.merged else _find_adapter(adapter, model, self.source)
        if not self.merged:
            _refuse_unexplained_adapter(self.source, self.asked_adapter)
        self.adapters = _adapters(self.source, self.asked_adapter)
        """Its compensation, and the one that was asked for."""
        self._laid_over: list[tuple[CheckpointSource, str]] = []

    @cached_property
    def tensors(self) -> TensorIndex:
        return TensorIndex(self.source)

    @property
    def on_hub(self) -> bool:
        sources = (self.source, *(adapter.source for adapter in self.adapters))
        return not all(isinstance(source, LocalFolder) for source in sources)

    def file(self, name: str) -> Path | None:
        return None if self.source.size(name) is None else self.source.paths([name])[0]

    def optional_config(self, name: str) -> Config:
        path = self.file(name)
        return Config.read(path) if path else Config({}, name)

    @cached_property
    def remote_shards(self) -> RemoteShards:
        return self.source.remote_shards(self.tensors.files)

    @property
    def is_remote(self) -> bool:
        """Whether weights are fetched as they are used."""
        return self.remote_shards.bytes > 0 and self.remote_shards.cap is not None

    def with_overlay(
        self,
        tensors: Sequence[TensorInfo],
        source: CheckpointSource,
        files: Sequence[str],
        removed: Collection[str] = (),
    ) -> "Checkpoint":
        """A view that also has these tensors, whose extents count through `files`."""
        other, first = copy(self), len(self.tensors.files) + len(self._laid_over)
        moved = [each._replace(extent=each.extent._replace(file=first + each.extent.file)) for each in tensors]
        other.tensors = self.tensors.changed(moved, removed)
        other._laid_over = self._laid_over + [(source, file) for file in files]
        return other

    def download(self) -> None:
        """What `shards` would, for a caller that wants it over before it shows progress of its own."""
        if not self.is_remote:
            self.source.paths(self.tensors.files)
        for source, file in self._laid_over:
            source.paths([file])

    def open_shards(self) -> FileSet:
        """The files that extents count through. Unless they are `remote`, this is what downloads them."""
        joined = self.source.open_shards(self.tensors.files)
        count = len(self.tensors.files)
        for source, group in groupby(self._laid_over, key=lambda pair: pair[0]):
            paths = source.paths([file for _, file in group])
            joined = JoinedFiles(joined, count, LocalFiles(paths, source.versions))
            count += len(paths)
        return joined

    def _read_config(self) -> Config:
        if path := self.file("config.json"):
            return Config.read(path)
        name, files = self.source.name, [file for file in self.source.files() if "/" not in file]
        if CONFIG_FILE in files:
            raise CheckpointError(f"{name} is an adapter. Name the model that it is for, and add --adapter {name}.")
        raise other_format(name, {Path(file).suffix.lower() for file in files} & {".gguf"}) or CheckpointError(
            f"{name} has no config.json, so it is not a Hugging Face checkpoint."
        )


def _find_adapter(name: Name, model_name: Name, model: CheckpointSource) -> CheckpointSource:
    """Returns an adapter's files. One that is named like the model is that of the model's revision and subfolder."""
    if name == model_name and model.size(CONFIG_FILE) is not None:
        return model
    if isinstance(name, str | os.PathLike) and os.path.isfile(os.path.expanduser(name)):
        raise CheckpointError(f"The adapter {name} is a file. Name the folder that holds {CONFIG_FILE}.")
    try:
        return _find(name, None, "", None)
    except CheckpointError as error:
        raise CheckpointError(f"Cannot open the adapter {str(name)!r:.200}. {error}") from error


def _refuse_unexplained_adapter(model: CheckpointSource, asked: CheckpointSource | None) -> None:
    """Refuses an adapter beside the weights unless it was asked for. No file says whether they already include it."""
    if model.size(CONFIG_FILE) is None or asked is model:
        return
    if isinstance(model, LocalFolder) and isinstance(asked, LocalFolder) and model.path.samefile(asked.path):
        return
    raise CheckpointError(
        f"{model.name} has an adapter beside its weights, which may already include it. If they do, add "
        f"--adapter {NO_ADAPTER}. If they do not, add --adapter {model.name}. To use the model as a reference, or with "
        f"another adapter, move {CONFIG_FILE} out of its folder."
    )


def _adapters(model: CheckpointSource, asked: CheckpointSource | None) -> list[Adapter]:
    """One that is found twice counts once."""
    found = [] if model.size(COMPENSATION + CONFIG_FILE) is None else [Adapter(model, COMPENSATION)]
    found += [Adapter(asked)] if asked else []
    return list({os.path.realpath(adapter.place): adapter for adapter in found}.values())


def _find(name: Name, revision: str | None, subfolder: str, disk: int | None) -> CheckpointSource:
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
        raise other_format(model, {path.suffix.lower()}) or CheckpointError(
            f"{model} is a file. Name the folder that holds config.json and the weights."
        )
    if model.startswith((".", "/", "~")):
        raise CheckpointError(f"There is no folder {model}.")

    try:
        from tightfit.checkpoint.hub import HubRepo  # a third of a second and 20 MB, which a folder is spared
    except ValueError as error:  # its library reads the environment as it is imported
        raise CheckpointError(f"HF_ENDPOINT or another HF_ variable is not valid: {error}.") from error

    return HubRepo(model, revision, "/".join(Path(subfolder).parts), disk)

"""Lists and removes the models that are in huggingface_hub's cache, or in the disk cache. It asks no server.

In huggingface_hub's cache, `models--ORG--REPO/snapshots/COMMIT/` links to files in `blobs/`. Several commits and
files may link to one blob. The library's own scan would leave out every repo that has a fault.
"""

import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from huggingface_hub import constants, scan_cache_dir

from tightfit.checkpoint.gguf.splits import is_gguf_name, split_names
from tightfit.checkpoint.gguf.variants import label_models
from tightfit.checkpoint.hub import cached_tree
from tightfit.checkpoint.remote.cache_index import CacheIndex, default_folder, hub_folder
from tightfit.checkpoint.remote.download import partial_path

_REPO_PREFIX = "models--"
_STAT_BLOCK_BYTES = 512


@dataclass
class DownloadedModel:
    """All that this machine has of one model, over all of its commits."""

    name: str
    """`ORG/REPO` for all that is not a GGUF model, and `ORG/REPO:TYPE` for each one that is."""
    repo_folder: Path | None = None
    """In huggingface_hub's cache."""
    files: dict[Path, str] = field(default_factory=dict)
    """Its files in the snapshots, each with its path in the repo."""
    partial_files: set[Path] = field(default_factory=set)
    cached_bytes: int = 0
    """What `--disk` has fetched of it."""
    cached_at: float = 0.0

    @property
    def is_gguf(self) -> bool:
        return ":" in self.name

    @property
    def has_weights(self) -> bool:
        """False for the config and the tokenizer that `plan` leaves, and for a repo of some other program's."""
        return bool(self._shards or self.partial_files or self.cached_bytes)

    @property
    def is_complete(self) -> bool:
        """Whether it has weights, and every shard that their names tell of."""
        return bool(self._shards) and all(self._shards.issuperset(split_names(shard)) for shard in self._shards)

    @property
    def bytes(self) -> int:
        return sum(self._stored_sizes().values()) + self.cached_bytes

    @property
    def modified(self) -> float:
        return max([self.cached_at, *(path.stat().st_mtime for path in self._stored_sizes())])

    def remove(self) -> int:
        """Deletes its files, except for blobs that another model links to. Returns the bytes that were freed."""
        sizes = self._stored_sizes()
        if self.repo_folder:
            _remove_files(self.repo_folder, self.files.keys() | self.partial_files)
        freed_bytes = sum(size for path, size in sizes.items() if not path.exists())
        if self.cached_bytes:
            freed_bytes += CacheIndex(default_folder()).clear(self.name, with_types=False)
        return freed_bytes

    @property
    def _shards(self) -> set[str]:
        """The names of its files of weights. Without its extension, a safetensors shard is named as a GGUF split is."""
        names = (name for path, name in self.files.items() if path.exists())
        return {name.removesuffix(".safetensors") for name in names if self.is_gguf or name.endswith(".safetensors")}

    def _stored_sizes(self) -> dict[Path, int]:
        """Returns the size of each file that holds its bytes. A partial file has holes."""
        sizes = {path.resolve(): path.stat().st_size for path in self.files if path.exists()}
        return sizes | {path: _STAT_BLOCK_BYTES * path.stat().st_blocks for path in self.partial_files}


def downloads_folder() -> Path:
    return hub_folder(constants.HF_HUB_CACHE)


def find_downloaded_models() -> list[DownloadedModel]:
    """Returns the models in both caches, also those that have no weights."""
    folders = sorted(downloads_folder().glob(f"{_REPO_PREFIX}*/"))
    models = {model.name: model for folder in folders for model in _models_of_repo(folder)}
    for cached in CacheIndex(default_folder()).cached_models():
        model = models.setdefault(cached.repo, DownloadedModel(cached.repo))
        model.cached_bytes += cached.bytes
        model.cached_at = max(model.cached_at, cached.last_used)
    return list(models.values())


def _models_of_repo(folder: Path) -> Iterable[DownloadedModel]:
    repo = folder.name.removeprefix(_REPO_PREFIX).replace("--", "/")
    models: dict[str, DownloadedModel] = {}

    def model_of(label: str | None) -> DownloadedModel:
        name = f"{repo}:{label}" if label else repo
        return models.setdefault(name, DownloadedModel(name, repo_folder=folder))

    model_of(None)
    for snapshot in folder.glob("snapshots/*/"):
        files = {path.relative_to(snapshot).as_posix(): path for path in _files_in(snapshot)}
        tree = cached_tree(repo, snapshot)
        # A label depends on the repo's other files too, whether or not they have been downloaded.
        labels = {file: label for label, splits in label_models(sorted({*files, *tree})).items() for file in splits}
        for name, path in files.items():
            # What goes with any of the GGUF models, such as a projector, can only be named by itself.
            label = labels.get(name) or (name if is_gguf_name(name) else None)
            model_of(label).files[path] = name
        for name, file in tree.items():
            if (partial := partial_path(folder, file)).exists():
                model_of(labels.get(name)).partial_files.add(partial)
    return models.values()


def _files_in(folder: Path) -> Iterator[Path]:
    """Yields the files at any depth, also links that lead nowhere."""
    for parent, _, names in os.walk(folder):
        yield from (Path(parent, name) for name in names)


def _blob_of(file: Path) -> Path | None:
    """Returns the blob that a file links to. That may be a link too, into a store that all repos share."""
    if not file.is_symlink():
        return None
    target = file.parent / file.readlink()
    return target.parent.resolve() / target.name


def _remove_files(repo_folder: Path, files: Collection[Path]) -> None:
    """Removes files of a repo and their blobs. The folder goes too, once it holds nothing of any model."""
    kept_files = [file for file in _files_in(repo_folder / "snapshots") if file not in files]
    blobs_folder = (repo_folder / "blobs").resolve()
    unused_blobs = set(map(_blob_of, files)) - set(map(_blob_of, kept_files))
    own_blobs = {blob.name for blob in unused_blobs if blob and blob.parent == blobs_folder and os.path.lexists(blob)}
    # The library knows when a blob in the shared store has lost its last link.
    no_deletion = scan_cache_dir().delete_revisions()
    cache_blobs_folder = repo_folder.parent.resolve() / repo_folder.name / "blobs"
    for file in files:
        file.unlink(missing_ok=True)
    replace(no_deletion, blobs=frozenset(cache_blobs_folder / name for name in own_blobs)).execute()

    if not kept_files and not any(blobs_folder.glob("*")) and not repo_folder.is_symlink():
        shutil.rmtree(repo_folder)

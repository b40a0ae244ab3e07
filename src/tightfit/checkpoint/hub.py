"""A checkpoint on the Hugging Face Hub, pinned to one commit.

Its small files are downloaded into the Hub's own cache. So are its weights, unless there is a `disk` cache for ranges.
"""

import logging
import mmap
import shutil
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import get_session, httpx, tqdm  # type: ignore[attr-defined]

from tightfit.checkpoint.remote.cache_index import cache_path, default_folder
from tightfit.checkpoint.remote.disk_cache import DiskCache
from tightfit.checkpoint.remote.download import Download
from tightfit.checkpoint.remote.range_client import RangeClient
from tightfit.checkpoint.remote.remote_files import CachedRanges, RemoteFiles
from tightfit.checkpoint.remote.retry import RangesNotSupported, RetryPolicy, explain_write_failure
from tightfit.checkpoint.source import FREE_DISK, LocalFolder, RemoteShards
from tightfit.checkpoint.tensor_index import INDEX_FILE
from tightfit.errors import CheckpointError
from tightfit.platform.files import FileSet, LocalFiles
from tightfit.sizes import MB, MIB, format_size

T = TypeVar("T")

_SNAPSHOT_LOG = logging.getLogger("huggingface_hub._snapshot_download")
_WORTH_A_BAR = 20 * MB
_SMALL_FILES = (
    *("config.json", "generation_config.json", "quantize_config.json", INDEX_FILE, "chat_template.jinja"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "tiktoken.model", "tokenization_kimi.py"),
    *("chat_template.json", "additional_chat_templates/default.jinja", "additional_chat_templates/tool_use.jinja"),
)
_HEADERS_AT_ONCE, _FREE_SHARE = 8, 0.8


class _Silent(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]


class HubRepo:
    def __init__(self, repo: str, revision: str | None, subfolder: str, disk: int | None = None) -> None:
        self.name, self.subfolder, self._disk = repo, subfolder or None, disk
        self._prefix = f"{subfolder}/" if subfolder else ""
        self._patience = RetryPolicy(repo)
        # This resolves the revision and lists its files, or finds both in the cache when offline. It is given no file
        # to download, since Ctrl-C would have to wait for its threads.
        find = partial(hub.snapshot_download, repo, revision=revision, allow_patterns=[], tqdm_class=_Silent)
        cache_path(constants.HF_HUB_CACHE)
        with _within_bounds(), self._patience.probing():
            self._snapshot = snapshot = Path(str(self._patience(find)))
        self.commit = commit = snapshot.name
        self._local = LocalFolder(snapshot / subfolder)
        self.versions = self._local.versions
        self._tree = tree = _tree(repo, snapshot)
        sizes = {path: file.size for path, file in tree.items()}
        sizes = sizes or {file: (snapshot / file).stat().st_size for file in LocalFolder(snapshot).files()}
        self._earlier = {  # shards that were downloaded with another commit, and have not changed since
            path: other / path
            for other in snapshot.parent.glob("*")
            for path, file in (_tree(repo, other) if other != snapshot else {}).items()
            if path.endswith(".safetensors") and path in tree and tree[path].blob_id == file.blob_id
            if (other / path).is_file()
        }
        self._sizes = {
            file.removeprefix(self._prefix): size for file, size in sizes.items() if file.startswith(self._prefix)
        }
        if subfolder and not self._sizes:
            raise CheckpointError(f"{repo} has no subfolder {subfolder}.")
        self._ranges = RangeClient(repo, self.commit, sizes, self._patience)
        self._cached: CachedRanges | None = None
        self._headers_left_out: dict[str, int] = {}
        if disk == FREE_DISK:
            disk = self._disk = int(_FREE_SHARE * DiskCache(default_folder(), repo, commit, FREE_DISK).available())
        if disk is not None:
            small = sum(self._sizes.get(file, 0) for file in _SMALL_FILES)
            self._cached = CachedRanges(self._ranges, DiskCache(default_folder(), repo, self.commit, disk, small))

    @property
    def bytes_fetched(self) -> int:
        return self._ranges.bytes_fetched

    def cancel_requests(self) -> None:
        self._patience.cancel_all()

    def files(self) -> list[str]:
        return sorted(self._sizes)

    def stamp(self, files: Sequence[str]) -> str:
        return f"{self.commit}/{self._prefix}"

    def size(self, file: str) -> int | None:
        local = self._local.size(file)
        return self._sizes.get(file) if local is None else local

    def read_prefix(self, file: str, size: int) -> bytes:
        if path := self._here(file):
            return LocalFolder(path.parent, self.versions).read_prefix(path.name, size)
        if not (size := min(size, self._sizes[file])):
            return b""
        data = memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE))
        if self._cached is None:
            self._ranges.fetch(self._prefix + file, 0, [data])
        elif not self._cached.read(self._prefix + file, 0, data, always=True):
            self._headers_left_out[file] = size
        return bytes(data)

    def map_files(self, read: Callable[[str], T], files: Sequence[str]) -> Iterator[T]:
        """On threads that nothing waits for at exit, unlike an executor's."""

        def run(file: str, future: Future[T]) -> None:
            try:
                future.set_result(read(file))
            except Exception as error:
                future.set_exception(error)

        running: deque[Future[T]] = deque()
        for file in files:
            running.append(Future())
            threading.Thread(target=run, args=(file, running[-1]), daemon=True).start()
            if len(running) == _HEADERS_AT_ONCE:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()

    def remote_shards(self, files: Sequence[str]) -> RemoteShards:
        missing = [file for file in files if not self._here(file)]
        if self._cached and (size := sum(self._sizes[file] for file in missing)):
            return RemoteShards(size, self._cached.cache.available(), self._disk, self._cached.cache.room)
        return RemoteShards(self._bytes_to_download(missing), _free_for_downloads())

    def paths(self, files: Sequence[str]) -> list[Path]:
        missing = [file for file in files if not self._here(file)]
        needed, free = self._bytes_to_download(missing), _free_for_downloads()
        if needed > free:
            raise CheckpointError(
                f"{self.name} needs {format_size(needed)} more on disk, and {format_size(free)} is free. "
                f"Add --disk {format_size(free / 2)} to fetch only what is used, into a cache of that size."
            )
        if shards := [file for file in missing if file.endswith(".safetensors")]:
            self._download_shards(shards)
        for file in missing:
            if not self._here(file):  # a small file, or a shard from a server that has no ranges
                self._download_in_one_request(file)
        return [self._here(file) or self._local.path / file for file in files]

    def open_shards(self, files: Sequence[str]) -> FileSet:
        self._patience.assume_online()
        absent = self.remote_shards(files).bytes
        if self._cached is None or not absent:
            return LocalFiles(self.paths(files), self.versions)
        names, here = [self._prefix + file for file in files], [*map(self._here, files)]
        if not constants.HF_HUB_OFFLINE:  # when nothing could be fetched again, nothing is evicted
            if self._cached.cache.over_cap():
                self._ranges.fetch(names[here.index(None)], 1, [memoryview(bytearray(1))])  # so find out
            self._cached.cache.claim(absent)
            left_out, self._headers_left_out = self._headers_left_out, {}
            deque(
                self.map_files(lambda file: self.read_prefix(file, left_out[file]), list(left_out)), 0
            )  # for a run offline
        return RemoteFiles(names, here, self._cached)

    def _download(self, file: str) -> Download:
        return Download(self._ranges, self._snapshot, self._tree[self._prefix + file])

    def _bytes_to_download(self, files: Sequence[str]) -> int:
        return sum(self._download(file).missing_bytes() for file in files)

    def _download_shards(self, files: Sequence[str]) -> None:
        """Downloads the files resumably, under one progress bar. Stops early if the server has no ranges."""
        total = sum(self._sizes[file] for file in files)
        with _progress_bar(self.name, total=total, done=total - self._bytes_to_download(files)) as bar:
            for download in map(self._download, files):
                try:
                    download.run(advance=bar.update)
                except OSError as error:
                    raise CheckpointError(explain_write_failure(self.name, error)) from error
                except CheckpointError as error:
                    if not isinstance(error.__cause__, RangesNotSupported):
                        raise
                    download.discard_partial()
                    return

    def _download_in_one_request(self, file: str) -> None:
        bar = None if self._sizes[file] > _WORTH_A_BAR else _Silent
        download = partial(hub.hf_hub_download, self.name, self._prefix + file, revision=self.commit, tqdm_class=bar)
        with _within_bounds():
            self._patience(download, file)

    def _here(self, file: str) -> Path | None:
        return self._earlier.get(self._prefix + file) if self._local.size(file) is None else self._local.path / file


def _tree(repo: str, snapshot: Path) -> dict[str, hub.RepoFile]:
    """A commit's files, if their list is in the cache."""
    try:
        return {file.path: file for file in hub.get_cached_repo_tree(repo, revision=snapshot.name)}
    except errors.CachedRepoTreeNotFoundError:
        return {}


def _progress_bar(label: str, *, total: int, done: int) -> tqdm:
    """Returns a bar like the library's own, which shows only at a terminal."""
    kind = tqdm if total > _WORTH_A_BAR else _Silent
    return kind(desc=label, total=total, initial=done, unit="B", unit_scale=True, disable=None)  # type: ignore[no-untyped-call]


def _free_for_downloads() -> int:
    return shutil.disk_usage(constants.HF_HUB_CACHE).free


def _is_news(record: logging.LogRecord) -> bool:
    return not record.getMessage().startswith("No files matched")


@contextmanager
def _within_bounds() -> Iterator[None]:
    """Keeps the library's downloads inside the budget (hf_xet buffers gigabytes), and its calls from hanging."""

    def limit_time(request: httpx.Request) -> None:
        if request.extensions.get("timeout", {}).get("read") is None:
            request.extensions["timeout"] = httpx.Timeout(constants.HF_HUB_DOWNLOAD_TIMEOUT).as_dict()

    before, hooks = (constants.HF_HUB_DISABLE_XET, constants.DOWNLOAD_CHUNK_SIZE), get_session().event_hooks["request"]
    constants.HF_HUB_DISABLE_XET, constants.DOWNLOAD_CHUNK_SIZE = True, MIB
    hooks.append(limit_time)
    _SNAPSHOT_LOG.addFilter(_is_news)
    try:
        yield
    finally:
        _SNAPSHOT_LOG.removeFilter(_is_news)
        hooks.remove(limit_time)
        constants.HF_HUB_DISABLE_XET, constants.DOWNLOAD_CHUNK_SIZE = before

"""`HubRepo`, the source of a checkpoint that is on the Hugging Face Hub.

Small files are downloaded into huggingface_hub's own cache. So are the shards, unless `--disk` is given: then byte
ranges of them are fetched on demand, into tightfit's disk cache.
"""

import logging
import mmap
import shutil
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import get_session, httpx, tqdm  # type: ignore[attr-defined]

from tightfit.checkpoint.gguf.splits import is_gguf_name
from tightfit.checkpoint.remote.cache_index import default_folder, hub_folder
from tightfit.checkpoint.remote.disk_cache import DiskCache
from tightfit.checkpoint.remote.download import Download
from tightfit.checkpoint.remote.range_client import RangeClient
from tightfit.checkpoint.remote.remote_files import CachedRanges, RemoteFiles
from tightfit.checkpoint.remote.retry import RangesNotSupported, RetryPolicy, explain_write_failure
from tightfit.checkpoint.source import AUTO_DISK_CAP, LocalFolder, RemoteShards
from tightfit.checkpoint.tensor_index import INDEX_FILE
from tightfit.errors import CheckpointError
from tightfit.platform.files import CACHE_BLOCK_BYTES, FileSet, LocalFiles
from tightfit.sizes import MB, MIB, format_size

T = TypeVar("T")

_SNAPSHOT_LOG = logging.getLogger("huggingface_hub._snapshot_download")
_PROGRESS_BAR_THRESHOLD = 20 * MB
_CONCURRENT_HEADERS = 8
_AUTO_CAP_SHARE = 0.8  # of the free disk
# These are always downloaded whole, and count against the disk cache's cap.
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "quantize_config.json",
    INDEX_FILE,
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "tiktoken.model",
    "tekken.json",
    "tokenization_kimi.py",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/default.jinja",
    "additional_chat_templates/tool_use.jinja",
)


class _HiddenProgressBar(tqdm):
    """A progress bar that never shows."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        options["disable"] = True
        super().__init__(*arguments, **options)  # type: ignore[no-untyped-call]


class HubRepo:
    """A `CheckpointSource` for one commit of a repo on the Hub. A branch or a tag is resolved once, on opening."""

    def __init__(self, repo: str, revision: str | None, subfolder: str, disk: int | None = None) -> None:
        """`disk` is the disk cache's cap in bytes. Without it, shards are downloaded whole."""
        self.name = repo
        self._repo = repo
        self.subfolder = subfolder or None
        self._prefix = f"{subfolder}/" if subfolder else ""  # turns a name in the checkpoint into a path in the repo
        self._retry = RetryPolicy(repo)
        self._snapshot = self._resolve_snapshot(revision)
        self.commit = self._snapshot.name
        self._local = LocalFolder(self._snapshot / subfolder)
        self.versions = self._local.versions

        self._tree = cached_tree(repo, self._snapshot)
        repo_sizes = _file_sizes(self._snapshot, self._tree)
        self._shards_of_other_commits = _find_unchanged_shards(repo, self._snapshot, self._tree)
        self._sizes = {
            path.removeprefix(self._prefix): size for path, size in repo_sizes.items() if path.startswith(self._prefix)
        }
        if subfolder and not self._sizes:
            raise CheckpointError(f"{repo} has no subfolder {subfolder}.")

        self._client = RangeClient(repo, self.commit, repo_sizes, self._retry)
        self._cap = self._automatic_cap() if disk == AUTO_DISK_CAP else disk
        self._cached_ranges = self._open_cache()
        self._serves_ranges = True
        # The offset and size of each part of a header for which the cache had no free space.
        self._uncached_headers: dict[str, list[tuple[int, int]]] = {}

    @property
    def bytes_fetched(self) -> int:
        return self._client.bytes_fetched

    def cancel_requests(self) -> None:
        self._retry.cancel_all()

    def files(self) -> list[str]:
        return sorted(self._sizes)

    def location(self, file: str) -> str:
        return f"{self._repo}/{self._prefix}{file}"

    def narrowed(self, files: Sequence[str], name: str) -> "HubRepo":
        view = copy(self)
        view.name = name
        view._local = self._local.narrowed(files, name)
        view._sizes = {file: self._sizes[file] for file in files if file in self._sizes}
        view._cached_ranges = view._open_cache()
        return view

    def fingerprint(self, files: Sequence[str]) -> str:
        gguf_files = ",".join(filter(is_gguf_name, files))  # one folder may hold several GGUF models
        return f"{self.commit}/{self._prefix}{gguf_files}"

    def size(self, file: str) -> int | None:
        local_size = self._local.size(file)
        return self._sizes.get(file) if local_size is None else local_size

    def read_range(self, file: str, offset: int, size: int) -> bytes:
        if path := self._local_path(file):
            return LocalFolder(path.parent, self.versions).read_range(path.name, offset, size)
        size = min(size, self._sizes[file] - offset)
        if size <= 0:
            return b""
        # For the cache's direct I/O, each block of the file must be aligned in memory. A mapping's start is.
        padding = offset % CACHE_BLOCK_BYTES
        buffer = memoryview(mmap.mmap(-1, padding + size, mmap.MAP_PRIVATE))[padding:]
        if self._cached_ranges is None:
            self._fetch_uncached(self._prefix + file, offset, buffer)
        else:
            is_cached = self._cached_ranges.read(self._prefix + file, offset, buffer, always=True)
            if not is_cached:
                self._uncached_headers.setdefault(file, []).append((offset, size))
        return bytes(buffer)

    def map_files(self, read: Callable[[str], T], files: Sequence[str]) -> Iterator[T]:
        """Reads several files at a time. It uses daemon threads, since an executor's would delay the exit."""

        def run(file: str, future: Future[T]) -> None:
            try:
                future.set_result(read(file))
            except Exception as error:
                future.set_exception(error)

        running: deque[Future[T]] = deque()
        for file in files:
            running.append(Future())
            threading.Thread(target=run, args=(file, running[-1]), daemon=True).start()
            if len(running) == _CONCURRENT_HEADERS:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()

    def remote_shards(self, files: Sequence[str]) -> RemoteShards:
        missing = [file for file in files if not self._local_path(file)]
        if self._cached_ranges:
            cache = self._cached_ranges.cache
            if missing_bytes := sum(self._sizes[file] for file in missing):
                return RemoteShards(missing_bytes, cache.available_bytes(), self._cap, cache.capacity)
        return RemoteShards(self._bytes_to_download(missing), _free_download_bytes())

    def paths(self, files: Sequence[str]) -> list[Path]:
        missing = [file for file in files if not self._local_path(file)]
        needed = self._bytes_to_download(missing)
        free = _free_download_bytes()
        if needed > free:
            raise CheckpointError(
                f"{self.name} needs {format_size(needed)} more on disk, and {format_size(free)} is free. "
                f"Add --disk {format_size(free / 2)} to fetch only what is used, into a cache of that size."
            )
        if shards := [file for file in missing if _is_shard(file)]:
            self._download_shards(shards)
        for file in missing:
            if not self._local_path(file):  # a small file, or a shard from a server that does not serve ranges
                self._download_in_one_request(file)
        return [self._local_path(file) or self._local.path / file for file in files]

    def open_shards(self, files: Sequence[str]) -> FileSet:
        self._retry.assume_online()
        remote_bytes = self.remote_shards(files).bytes
        if self._cached_ranges is None or not remote_bytes:
            return LocalFiles(self.paths(files), self.versions)

        repo_paths = [self._prefix + file for file in files]
        local_paths = [self._local_path(file) for file in files]
        if not constants.HF_HUB_OFFLINE:  # offline, nothing is evicted, because it could not be fetched again
            cache = self._cached_ranges.cache
            if cache.is_over_cap():
                # Before evicting, fetch one byte to prove that the server is reachable and serves ranges.
                remote_path = repo_paths[local_paths.index(None)]
                self._client.fetch(remote_path, offset=1, buffers=[memoryview(bytearray(1))])
            cache.reserve(remote_bytes)
            self._cache_headers()
        return RemoteFiles(repo_paths, local_paths, self._cached_ranges)

    def _resolve_snapshot(self, revision: str | None) -> Path:
        """Resolves a revision, caches its list of files, and returns its folder. Offline, both come from the cache."""
        hub_folder(constants.HF_HUB_CACHE)  # raises if there is no home folder
        # It is given no file to download, since Ctrl-C would have to wait for its threads.
        resolve = partial(
            hub.snapshot_download, self.name, revision=revision, allow_patterns=[], tqdm_class=_HiddenProgressBar
        )
        with _limit_hub_library(), self._retry.detect_connectivity():
            snapshot = Path(str(self._retry(resolve)))
        # Offline, the folder must exist, and a GGUF model that is fetched by the range puts no file there.
        with suppress(OSError):
            snapshot.mkdir(parents=True, exist_ok=True)
        return snapshot

    def _open_cache(self) -> CachedRanges | None:
        """Opens the disk cache if there is a cap. It knows a model by `name`, so one GGUF type can evict another."""
        if self._cap is None:
            return None
        small_bytes = sum(self._sizes.get(file, 0) for file in _SMALL_FILES)
        cache = DiskCache(default_folder(), self.name, self.commit, cap=self._cap, other_bytes=small_bytes)
        return CachedRanges(self._client, cache)

    def _automatic_cap(self) -> int:
        uncapped = DiskCache(default_folder(), self.name, self.commit, cap=AUTO_DISK_CAP)
        return int(_AUTO_CAP_SHARE * uncapped.available_bytes())

    def _fetch_uncached(self, path: str, offset: int, buffer: memoryview) -> None:
        """Fetches part of a header. From a server without ranges, the bytes before it come too, and are dropped."""
        if self._serves_ranges:
            try:
                self._client.fetch(path, offset, [buffer])
                return
            except CheckpointError as error:
                if not isinstance(error.__cause__, RangesNotSupported):
                    raise
                self._serves_ranges = False
        scratch = memoryview(bytearray(MIB))
        dropped = [scratch[: offset - start] for start in range(0, offset, MIB)]
        self._client.fetch(path, 0, [*dropped, buffer])

    def _cache_headers(self) -> None:
        """Fetches again the headers that the cache could not keep before it might evict. An offline run needs them."""
        ranges = self._uncached_headers.copy()
        self._uncached_headers.clear()

        def read_again(file: str) -> None:
            for offset, size in ranges[file]:
                self.read_range(file, offset, size)

        for _ in self.map_files(read_again, list(ranges)):
            pass

    def _download_for(self, file: str) -> Download:
        return Download(self._client, self._snapshot, self._tree[self._prefix + file])

    def _bytes_to_download(self, files: Sequence[str]) -> int:
        return sum(self._download_for(file).missing_bytes() for file in files)

    def _download_shards(self, files: Sequence[str]) -> None:
        """Downloads the files resumably, under one progress bar. Stops early if the server does not serve ranges."""
        total = sum(self._sizes[file] for file in files)
        with _progress_bar(self.name, total=total, done=total - self._bytes_to_download(files)) as bar:
            for file in files:
                download = self._download_for(file)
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
        bar = None if self._sizes[file] > _PROGRESS_BAR_THRESHOLD else _HiddenProgressBar
        download = partial(hub.hf_hub_download, self._repo, self._prefix + file, revision=self.commit, tqdm_class=bar)
        with _limit_hub_library():
            self._retry(download, file)

    def _local_path(self, file: str) -> Path | None:
        """Returns where a file is on this machine, or None if it has not been downloaded."""
        if self._local.size(file) is not None:
            return self._local.path / file
        return self._shards_of_other_commits.get(self._prefix + file)


def _is_shard(file: str) -> bool:
    return file.endswith(".safetensors") or is_gguf_name(file)


def cached_tree(repo: str, snapshot: Path) -> dict[str, hub.RepoFile]:
    """Returns a commit's files by path, or nothing if huggingface_hub has not cached their list."""
    try:
        return {file.path: file for file in hub.get_cached_repo_tree(repo, revision=snapshot.name)}
    except errors.CachedRepoTreeNotFoundError:
        return {}


def _file_sizes(snapshot: Path, tree: Mapping[str, hub.RepoFile]) -> dict[str, int]:
    """Returns the size of each file in the tree or, without a tree, of each file that has been downloaded."""
    if tree:
        return {path: file.size for path, file in tree.items()}
    return {path: (snapshot / path).stat().st_size for path in LocalFolder(snapshot).files()}


def _find_unchanged_shards(repo: str, snapshot: Path, tree: Mapping[str, hub.RepoFile]) -> dict[str, Path]:
    """Finds the shards that were downloaded with another commit and are the same in this one."""
    shards = {}
    for other_snapshot in snapshot.parent.glob("*"):
        if other_snapshot == snapshot:
            continue
        for path, file in cached_tree(repo, other_snapshot).items():
            is_unchanged = path in tree and tree[path].blob_id == file.blob_id
            if is_unchanged and _is_shard(path) and (other_snapshot / path).is_file():
                shards[path] = other_snapshot / path
    return shards


def _progress_bar(label: str, *, total: int, done: int) -> tqdm:
    """Returns a bar like huggingface_hub's own, which shows only at a terminal."""
    bar_class = tqdm if total > _PROGRESS_BAR_THRESHOLD else _HiddenProgressBar
    return bar_class(desc=label, total=total, initial=done, unit="B", unit_scale=True, disable=None)  # type: ignore[no-untyped-call]


def _free_download_bytes() -> int:
    return shutil.disk_usage(constants.HF_HUB_CACHE).free


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Filters out the warning that `snapshot_download` gives when it is asked for no files."""
    return not record.getMessage().startswith("No files matched")


@contextmanager
def _limit_hub_library() -> Iterator[None]:
    """Keeps huggingface_hub's downloads inside the budget (hf_xet buffers gigabytes), and its calls from hanging."""

    def add_timeout(request: httpx.Request) -> None:
        if request.extensions.get("timeout", {}).get("read") is None:
            request.extensions["timeout"] = httpx.Timeout(constants.HF_HUB_DOWNLOAD_TIMEOUT).as_dict()

    request_hooks = get_session().event_hooks["request"]
    xet_was_disabled = constants.HF_HUB_DISABLE_XET
    chunk_size = constants.DOWNLOAD_CHUNK_SIZE
    constants.HF_HUB_DISABLE_XET = True
    constants.DOWNLOAD_CHUNK_SIZE = MIB
    request_hooks.append(add_timeout)
    _SNAPSHOT_LOG.addFilter(_is_worth_logging)
    try:
        yield
    finally:
        _SNAPSHOT_LOG.removeFilter(_is_worth_logging)
        request_hooks.remove(add_timeout)
        constants.HF_HUB_DISABLE_XET = xet_was_disabled
        constants.DOWNLOAD_CHUNK_SIZE = chunk_size

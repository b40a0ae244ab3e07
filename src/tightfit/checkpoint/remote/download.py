"""Downloads a large file into huggingface_hub's cache, over several connections, and resumes an earlier attempt.

huggingface_hub cannot do this inside a budget: its Xet client buffers gigabytes, and its HTTP client uses one
connection, never resumes, and refuses files over 50 GB. So the file is written here, in the library's own layout.
"""

import glob
import hashlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from huggingface_hub import RepoFile
from huggingface_hub.file_download import are_symlinks_supported
from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

from tightfit.checkpoint.remote.partial_file import PartialFile
from tightfit.checkpoint.remote.range_client import RangeClient
from tightfit.errors import CheckpointError
from tightfit.sizes import KIB

CONNECTIONS = 8
_SAVE_INTERVAL_SECONDS = 0.5
_POLL_SECONDS = 0.02
_HASH_CHUNK_BYTES = 256 * KIB


def partial_path(repo_folder: Path, file: RepoFile) -> Path:
    """Returns where a file is until it is whole. `hf cache prune` removes files with this ending."""
    return repo_folder / "blobs" / f"{file.blob_id}.tightfit.incomplete"


class Download:
    """The download of one file of a commit. `snapshot` is that commit's folder in huggingface_hub's cache."""

    def __init__(self, client: RangeClient, snapshot: Path, file: RepoFile) -> None:
        self._client = client
        self._file = file
        self._repo_folder = snapshot.parents[1]
        self._destination = snapshot / file.path
        self._partial_path = partial_path(self._repo_folder, file)

    def missing_bytes(self) -> int:
        return PartialFile(self._partial_path, self._file.size).missing_bytes

    def run(self, advance: Callable[[int], object]) -> None:
        """Downloads the file into the snapshot. `advance` is called with the number of new bytes as they arrive."""
        etag = self._client.etag(self._file.path)
        blob = self._repo_folder / "blobs" / etag
        # This is the lock that huggingface_hub takes for the same blob.
        lock = self._repo_folder.parent / ".locks" / self._repo_folder.name / f"{etag}.lock"
        for path in (blob, lock, self._destination):
            path.parent.mkdir(parents=True, exist_ok=True)
        with WeakFileLock(lock):
            if self._destination.exists():
                return
            # huggingface_hub leaves these when it is killed, and never uses them again.
            for abandoned in blob.parent.glob(f"{glob.escape(etag)}.????????.incomplete"):
                if abandoned != self._partial_path:
                    abandoned.unlink(missing_ok=True)
            if not blob.exists():
                partial = PartialFile(self._partial_path, self._file.size)
                sha256 = etag if _is_published_hash(etag, self._file) else None
                _ParallelDownload(self._client, self._file.path, partial, sha256=sha256).run(advance)
                partial.finish(blob)
            self.discard_partial()
            self._link(blob)

    def discard_partial(self) -> None:
        self._partial_path.unlink(missing_ok=True)

    def _link(self, blob: Path) -> None:
        """Puts the blob in the snapshot as huggingface_hub does: by a relative link, or else by moving it there."""
        if are_symlinks_supported(self._repo_folder):
            self._destination.unlink(missing_ok=True)  # a link whose blob was deleted
            self._destination.symlink_to(os.path.relpath(blob, self._destination.parent))
        else:
            blob.replace(self._destination)


def _is_published_hash(etag: str, file: RepoFile) -> bool:
    """Returns whether `etag` is the SHA-256 in the commit's Git LFS pointer. A mirror may send a tag of its own."""
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{etag}\nsize {file.size}\n".encode()
    git_object = b"blob %d\0%b" % (len(pointer), pointer)
    return hashlib.sha1(git_object, usedforsecurity=False).hexdigest() == file.blob_id


class _ParallelDownload:
    """The threads that fill a `PartialFile`.

    They take its pieces in order. Meanwhile the caller's thread saves their progress and hashes what has arrived.
    """

    def __init__(self, client: RangeClient, name: str, partial: PartialFile, *, sha256: str | None) -> None:
        self._client = client
        self._name = name
        self._partial = partial
        self._sha256 = sha256
        self._waiting_pieces = deque(
            index for index, piece in enumerate(partial.pieces) if partial.filled[index] < len(piece)
        )
        self._errors: list[Exception] = []
        self._stopped = False
        self._digest = hashlib.sha256()
        self._hashed_bytes = 0

    def run(self, advance: Callable[[int], object]) -> None:
        """Fills the file, and checks it against its SHA-256 if that is known."""
        partial = self._partial
        partial.save()
        try:
            self._supervise(advance)
        finally:
            self._stopped = True
            with suppress(OSError):  # a failure to save must not hide the error that ended the transfer
                partial.save()
        if self._sha256 and self._digest.hexdigest() != self._sha256:
            partial.path.unlink()
            raise CheckpointError(
                f"{self._name} does not match its published SHA-256, so it was discarded. Run the command again."
            )

    def _supervise(self, advance: Callable[[int], object]) -> None:
        """Starts the threads, and saves and reports their progress until the file is complete and hashed."""
        partial = self._partial
        missing = partial.missing_bytes
        for _ in range(min(CONNECTIONS, len(self._waiting_pieces))):
            # Unlike an executor's threads, these do not make Ctrl-C wait for a stalled request.
            threading.Thread(target=self._fill_pieces, name="tightfit-download", daemon=True).start()
        while missing or (self._sha256 and self._hashed_bytes < partial.size):
            self._hash_until(time.monotonic() + _SAVE_INTERVAL_SECONDS)
            if self._errors:
                raise self._errors[0]
            missing_before = missing
            missing = partial.missing_bytes
            partial.save()
            advance(missing_before - missing)

    def _hash_until(self, deadline: float) -> None:
        """Hashes bytes as they arrive, until the deadline passes, a thread fails, or nothing is left to do."""
        while time.monotonic() < deadline and not self._errors:
            if self._hash_more():
                continue
            if not self._partial.missing_bytes:
                return
            time.sleep(_POLL_SECONDS)

    def _hash_more(self) -> bool:
        """Hashes the next bytes, and returns False if there were none."""
        size = min(_HASH_CHUNK_BYTES, self._partial.leading_bytes - self._hashed_bytes)
        if not (self._sha256 and size):
            return False
        with self._partial.path.open("rb", buffering=0) as file:
            self._digest.update(os.pread(file.fileno(), size, self._hashed_bytes))
        self._hashed_bytes += size
        return True

    def _fill_pieces(self) -> None:
        """Runs one thread, until no piece is waiting or a request fails."""
        try:
            while (index := self._next_piece()) is not None:
                self._fill(index)
        except Exception as error:
            self._errors.append(error)

    def _next_piece(self) -> int | None:
        with suppress(IndexError):
            return self._waiting_pieces.popleft()
        return None

    def _fill(self, index: int) -> None:
        piece = self._partial.pieces[index]
        filled = self._partial.filled
        with self._partial.path.open("r+b") as file:

            def write(data: memoryview) -> None:
                file.write(data)
                file.flush()
                filled[index] += len(data)

            start = file.seek(piece.start + filled[index])
            self._client.stream(self._name, start, piece.stop, write=write, cancelled=lambda: self._stopped)

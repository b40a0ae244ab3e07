"""Downloads a large file into the Hub's cache, over several connections, from wherever an earlier run stopped.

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
_SAVE_SECONDS, _POLL_SECONDS = 0.5, 0.02
_HASH_BYTES = 256 * KIB


class Download:
    """One file of a commit. `snapshot` is that commit's folder in the Hub's cache."""

    def __init__(self, ranges: RangeClient, snapshot: Path, file: RepoFile) -> None:
        self._ranges, self._file = ranges, file
        self._storage = snapshot.parents[1]
        self._destination = snapshot / file.path
        # `hf cache prune` removes files with this ending.
        self._partial_path = self._storage / "blobs" / f"{file.blob_id}.tightfit.incomplete"

    def missing_bytes(self) -> int:
        return PartialFile(self._partial_path, self._file.size).missing_bytes

    def run(self, advance: Callable[[int], object]) -> None:
        """Returns once the file is in the snapshot. `advance` is told of the bytes as they arrive."""
        etag = self._ranges.etag(self._file.path)
        blob = self._storage / "blobs" / etag
        lock = self._storage.parent / ".locks" / self._storage.name / f"{etag}.lock"  # the one that the library takes
        for path in (blob, lock, self._destination):
            path.parent.mkdir(parents=True, exist_ok=True)
        with WeakFileLock(lock):
            if self._destination.exists():
                return
            # The library leaves these when it is killed, and never uses them again.
            for abandoned in blob.parent.glob(f"{glob.escape(etag)}.????????.incomplete"):
                if abandoned != self._partial_path:
                    abandoned.unlink(missing_ok=True)
            if not blob.exists():
                partial = PartialFile(self._partial_path, self._file.size)
                sha256 = etag if _is_published_hash(etag, self._file) else None
                _Transfer(self._ranges, self._file.path, partial, sha256).run(advance)
                partial.finish(blob)
            self.discard_partial()
            self._link(blob)

    def discard_partial(self) -> None:
        self._partial_path.unlink(missing_ok=True)

    def _link(self, blob: Path) -> None:
        """Puts the blob in the snapshot as the library does: by a relative link, or else by moving it there."""
        if are_symlinks_supported(self._storage):
            self._destination.unlink(missing_ok=True)  # a link whose blob was deleted
            self._destination.symlink_to(os.path.relpath(blob, self._destination.parent))
        else:
            blob.replace(self._destination)


def _is_published_hash(etag: str, file: RepoFile) -> bool:
    """Whether `etag` is the SHA-256 in the commit's Git LFS pointer. A mirror may send a tag of its own."""
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{etag}\nsize {file.size}\n".encode()
    return hashlib.sha1(b"blob %d\0%b" % (len(pointer), pointer), usedforsecurity=False).hexdigest() == file.blob_id


class _Transfer:
    """Threads fill the pieces in order. Meanwhile the caller's thread saves their progress and hashes what came."""

    def __init__(self, ranges: RangeClient, name: str, partial: PartialFile, sha256: str | None) -> None:
        self._ranges, self._name, self._partial, self._sha256 = ranges, name, partial, sha256
        self._waiting = deque(index for index, piece in enumerate(partial.pieces) if partial.filled[index] < len(piece))
        self._errors: list[Exception] = []
        self._stopped = False
        self._digest = hashlib.sha256()
        self._hashed = 0

    def run(self, advance: Callable[[int], object]) -> None:
        partial = self._partial
        partial.save()
        try:
            self._supervise(advance)
        finally:
            self._stopped = True
            with suppress(OSError):  # which must not hide the error that ended the transfer
                partial.save()
        if self._sha256 and self._digest.hexdigest() != self._sha256:
            partial.path.unlink()
            raise CheckpointError(
                f"{self._name} does not match its published SHA-256, so it was discarded. Run the command again."
            )

    def _supervise(self, advance: Callable[[int], object]) -> None:
        partial = self._partial
        missing = partial.missing_bytes
        for _ in range(min(CONNECTIONS, len(self._waiting))):
            # Unlike an executor's threads, these do not make Ctrl-C wait for a stalled request.
            threading.Thread(target=self._fill_pieces, name="tightfit-download", daemon=True).start()
        while missing or (self._sha256 and self._hashed < partial.size):
            deadline = time.monotonic() + _SAVE_SECONDS
            while time.monotonic() < deadline and not self._errors:
                if not self._hash_more():
                    if not partial.missing_bytes:
                        break
                    time.sleep(_POLL_SECONDS)
            if self._errors:
                raise self._errors[0]
            before, missing = missing, partial.missing_bytes
            partial.save()
            advance(before - missing)

    def _hash_more(self) -> bool:
        """Hashes the next bytes, and returns False if there were none."""
        size = min(_HASH_BYTES, self._partial.leading_bytes - self._hashed)
        if not (self._sha256 and size):
            return False
        with self._partial.path.open("rb", buffering=0) as file:
            self._digest.update(os.pread(file.fileno(), size, self._hashed))
        self._hashed += size
        return True

    def _fill_pieces(self) -> None:
        try:
            while (index := self._next_piece()) is not None:
                self._fill(index)
        except Exception as error:
            self._errors.append(error)

    def _next_piece(self) -> int | None:
        with suppress(IndexError):
            return self._waiting.popleft()
        return None

    def _fill(self, index: int) -> None:
        piece, filled = self._partial.pieces[index], self._partial.filled
        with self._partial.path.open("r+b") as file:

            def write(data: memoryview) -> None:
                file.write(data)
                file.flush()
                filled[index] += len(data)

            start = file.seek(piece.start + filled[index])
            self._ranges.stream(self._name, start, piece.stop, write, cancelled=lambda: self._stopped)

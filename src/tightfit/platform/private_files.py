"""Folders and files that only their owner can read, for users' text."""

import errno
import fcntl
import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

PRIVATE_FILE_MODE = 0o600
_PRIVATE_FOLDER_MODE = 0o700
_LOCK_POLL_SECONDS = 0.002
_REPLACE_TIMEOUT_SECONDS = 10


def make_private_folder(folder: Path) -> None:
    """Creates a folder that only this user can enter, or makes one so. Raises `PermissionError` if it is another's."""
    folder.mkdir(mode=_PRIVATE_FOLDER_MODE, parents=True, exist_ok=True)
    status = folder.stat()
    if status.st_uid != os.geteuid():
        raise PermissionError(errno.EPERM, "it belongs to another user", str(folder))
    if stat.S_IMODE(status.st_mode) != _PRIVATE_FOLDER_MODE:
        folder.chmod(_PRIVATE_FOLDER_MODE)


@contextmanager
def locked_file(path: Path, *, timeout_seconds: float) -> Iterator[int]:
    """Yields the descriptor of a private file, which no other process or thread has locked meanwhile.

    The lock ends with the process, however that ends. filelock would do the same, but importing it takes 7 MB.
    """
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, PRIVATE_FILE_MODE)
    try:
        deadline = time.monotonic() + timeout_seconds
        while not _try_lock(descriptor):
            if time.monotonic() > deadline:
                raise TimeoutError(errno.ETIMEDOUT, "another process keeps it locked", str(path))
            time.sleep(_LOCK_POLL_SECONDS)
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def replacing_private_file(path: Path) -> Iterator[BinaryIO]:
    """Yields a new private file, which takes the place of `path` once it is whole and on disk.

    Writers in one folder take turns, so the block may read the old file without losing another's change.
    """
    make_private_folder(path.parent)
    partial = path.with_name(".partial")  # what a killed process leaves of it is overwritten by the next
    with locked_file(path.with_name(".lock"), timeout_seconds=_REPLACE_TIMEOUT_SECONDS):
        try:
            with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, PRIVATE_FILE_MODE), "wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True

"""Notices when a file's contents change while a job is using it."""

import os
from pathlib import Path

from tightfit.base.errors import CheckpointError


class FileChangedError(CheckpointError):
    """A file no longer holds what it held when the job first read it."""


class FileVersions:
    """Remembers each file's status at its first read, so that later reads can be checked against it."""

    def __init__(self) -> None:
        self._known: dict[Path, os.stat_result] = {}

    def check(self, path: Path, descriptor: int) -> None:
        """Raises if the open file is not the version that `path` first had.

        Call it after reading: a writer updates the file's times before its bytes.
        """
        now = os.fstat(descriptor)
        before = self._known.setdefault(path, now)
        if (now.st_size, now.st_mtime_ns) == (before.st_size, before.st_mtime_ns):
            if now.st_ctime_ns == before.st_ctime_ns:
                return
            # `cp -p` can restore the modification time, so a new change time needs another explanation.
            if _only_metadata_changed(path, before, now):
                self._known[path] = now
                return
        how = "was cut short" if now.st_size < before.st_size else "changed"
        raise FileChangedError(f"{path} {how} while it was in use. Start again to load it as it is now.")


class UncheckedVersions(FileVersions):
    """For files that the job itself is still writing."""

    def check(self, path: Path, descriptor: int) -> None:
        """Accepts any change."""


def _only_metadata_changed(path: Path, before: os.stat_result, now: os.stat_result) -> bool:
    """Whether chmod, chown, a link, an unlink or a rename accounts for a new change time."""
    if not os.path.samestat(before, now):
        return False
    if any(getattr(before, field) != getattr(now, field) for field in ("st_mode", "st_uid", "st_gid", "st_nlink")):
        return True
    try:
        return not os.path.samestat(now, path.stat())
    except OSError:
        return True

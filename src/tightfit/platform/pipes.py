"""Tells a pipeline's input from a pipe that a parent process merely left open."""

import os
import select
import socket
import stat
import struct
import sys
from contextlib import suppress
from pathlib import Path

import psutil

_CREDENTIALS = struct.Struct("3i")  # the process, user and group at a socket's other end


def is_redirected(descriptor: int) -> bool:
    """Says whether this is a file, a pipe or a socket: not a terminal, not /dev/null, and not closed."""
    try:
        mode = os.fstat(descriptor).st_mode
    except OSError:
        return False
    return stat.S_ISREG(mode) or stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)


def is_ready(descriptor: int, seconds: float) -> bool:
    """Waits for data or the end of the input, and says whether either came in time."""
    return bool(select.select([descriptor], [], [], seconds)[0])


def is_held_by_ancestor(descriptor: int) -> bool:
    """Says whether a parent process, or one of its parents, has the other end. Only Linux tells.

    A shell closes its own copies of a pipeline's pipes, so this is false however slow the command before ours is.
    """
    if sys.platform != "linux":
        return False
    ancestors = [process.pid for process in psutil.Process().parents()]
    ours = os.fstat(descriptor)
    if stat.S_ISSOCK(ours.st_mode):  # which Node gives its children in place of a pipe
        with socket.socket(fileno=os.dup(descriptor)) as link:
            peer, _, _ = _CREDENTIALS.unpack(link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
        return peer in ancestors
    for pid in ancestors:
        with suppress(OSError):  # the process has ended, or is another user's
            if any(_writes_to(link, ours) for link in Path(f"/proc/{pid}/fd").iterdir()):
                return True
    return False


def _writes_to(link: Path, pipe: os.stat_result) -> bool:
    """The permissions of a link in /proc/PID/fd are the mode in which the file was opened."""
    try:
        return bool(link.lstat().st_mode & stat.S_IWUSR) and os.path.samestat(link.stat(), pipe)
    except OSError:  # it was closed meanwhile
        return False

"""Checks on standard input that tell a shell pipeline from a pipe that a parent process merely left open."""

import os
import select
import socket
import stat
import struct
import sys
from contextlib import suppress
from pathlib import Path

import psutil

_PEER_CREDENTIALS = struct.Struct("3i")  # the pid, uid and gid at a socket's other end


def is_redirected(descriptor: int) -> bool:
    """Returns whether the descriptor is a file, a pipe or a socket: not a terminal, not /dev/null, and not closed."""
    try:
        mode = os.fstat(descriptor).st_mode
    except OSError:
        return False
    return stat.S_ISREG(mode) or stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)


def is_ready(descriptor: int, seconds: float) -> bool:
    """Waits for data or the end of the input, and returns whether either came in time."""
    readable, _, _ = select.select([descriptor], [], [], seconds)
    return bool(readable)


def is_held_by_ancestor(descriptor: int) -> bool:
    """Returns whether an ancestor of this process holds the other end. It is always false except on Linux.

    A shell closes its own copies of a pipeline's pipes, so this is false however slow the command before ours is.
    """
    if sys.platform != "linux":
        return False
    ancestors = [process.pid for process in psutil.Process().parents()]
    status = os.fstat(descriptor)
    if stat.S_ISSOCK(status.st_mode):  # Node.js gives its children a socket in place of a pipe
        return _peer_pid(descriptor) in ancestors
    for pid in ancestors:
        with suppress(OSError):  # the process has ended, or is another user's
            if any(_writes_to(link, status) for link in Path(f"/proc/{pid}/fd").iterdir()):
                return True
    return False


def _peer_pid(descriptor: int) -> int:
    """Returns the id of the process at a Unix socket's other end."""
    with socket.socket(fileno=os.dup(descriptor)) as connection:
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER_CREDENTIALS.size)
    pid, _, _ = _PEER_CREDENTIALS.unpack(credentials)
    return int(pid)


def _writes_to(link: Path, pipe: os.stat_result) -> bool:
    """Returns whether a link in /proc/PID/fd is the pipe's writing end. Its permissions show how it was opened."""
    try:
        return bool(link.lstat().st_mode & stat.S_IWUSR) and os.path.samestat(link.stat(), pipe)
    except OSError:  # it was closed meanwhile
        return False

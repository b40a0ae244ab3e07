"""Measures an arena as the kernel sees it."""

from pathlib import Path

import numpy as np


def resident_bytes(arena):
    """Returns how much of an arena the process has, from the kernel's own table of its pages."""
    with Path("/proc/self/pagemap").open("rb") as file:
        file.seek(arena.bytes.ctypes.data // 4096 * 8)
        entries = np.frombuffer(file.read(len(arena.bytes) // 4096 * 8), np.uint64)
    return 4096 * int(np.count_nonzero(entries >> np.uint64(62)))  # one that the kernel is moving shows as swapped

"""Measures this process's memory, and the memory, cores and descriptors that the machine and its container allow."""

import ctypes
import math
import os
import resource
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import psutil

from tightfit.errors import check_integer
from tightfit.platform import topology
from tightfit.platform.system_files import read_fields, read_numbers, read_text
from tightfit.sizes import KIB, MIB

_MAX_THREADS = 1024
_MAPPED_BLOCK_BYTES = MIB
# The parameters of glibc's `mallopt`.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8


def resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def peak_resident_bytes() -> int:
    """Returns the largest resident size that this process has had. This is what the budget limits."""
    if sys.platform == "linux":
        # Unlike ru_maxrss, VmHWM does not start at the size of the parent.
        if kibibytes := read_fields(Path("/proc/self/status")).get("VmHWM:"):
            return kibibytes * KIB
        return resident_bytes()  # gVisor does not record the peak
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def return_freed_memory() -> None:
    """Makes glibc return its free heap to the system, such as what parsing a tokenizer or an index left behind."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


def keep_heap_returnable() -> None:
    """Makes glibc keep one heap for new threads, and map large blocks apart, so that all freed memory can be returned.

    `malloc_trim` does not shrink the top of a thread's own heap, which may hold twice the largest block ever freed.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_THRESHOLD, _MAPPED_BLOCK_BYTES)
        mallopt(_M_TRIM_THRESHOLD, 2 * _MAPPED_BLOCK_BYTES)


def private_bytes() -> int:
    """Returns the part of the resident size that no file backs, and that the kernel therefore cannot drop."""
    memory = psutil.Process().memory_info()
    return int(memory.rss - memory.shared) if sys.platform == "linux" else int(memory.rss)


def physical_bytes() -> int:
    return int(psutil.virtual_memory().total)


def available_bytes(root: Path = Path("/")) -> int:
    """Returns the memory that can be taken now, without swapping or exceeding a container's limit.

    Here and below, `root` is the folder that holds /proc and /sys. Tests give another.
    """
    return min([int(psutil.virtual_memory().available), *_container_headrooms(root)])


class Headroom(NamedTuple):
    """How much more memory this process can keep resident, and what sets that limit."""

    bytes: int
    limited_by: Literal["container", "machine"]


def headroom(root: Path = Path("/")) -> Headroom:
    """Returns the most that this process can still take before it is killed or throttled.

    Unlike `available_bytes`, it counts on other programs being swapped out.
    """
    machine = min(physical_bytes(), int(psutil.virtual_memory().available + psutil.swap_memory().free))
    container = min(_container_headrooms(root), default=machine)
    return Headroom(container, "container") if container < machine else Headroom(machine, "machine")


def free_descriptors() -> int:
    """Returns how many more files and sockets this process may open."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit == resource.RLIM_INFINITY:
        limit = sys.maxsize
    return limit - psutil.Process().num_fds()


def thread_count(requested: int | None) -> int:
    """Returns the number of compute threads: the one that was requested, or else one for each usable core."""
    if requested is None:
        return usable_cores()
    return check_integer("threads", requested, least=1, most=_MAX_THREADS)


def usable_cores(root: Path = Path("/")) -> int:
    """Returns how many of this process's cores are worth a thread, or fewer if a container's quota says so."""
    if sys.platform == "linux":
        cores = topology.compute_cores(root)
    else:
        cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    for cgroup in _cgroups(root, "cpu"):
        # Version 2 has both numbers in cpu.max, and version 1 has a file for each.
        numbers = read_numbers(cgroup / "cpu.max", cgroup / "cpu.cfs_quota_us", cgroup / "cpu.cfs_period_us")
        if len(numbers) == 2:
            quota, period = numbers
            cores = min(cores, math.ceil(quota / period))
    return cores


def _container_headrooms(root: Path) -> Iterator[int]:
    """Yields the bytes left in each enclosing cgroup that has a memory limit."""
    for cgroup in _cgroups(root, "memory"):
        # Past memory.max a process is killed, and past memory.high it is throttled.
        limits = read_numbers(cgroup / "memory.max", cgroup / "memory.high", cgroup / "memory.limit_in_bytes")
        usage = read_numbers(cgroup / "memory.current", cgroup / "memory.usage_in_bytes")
        if limits and usage:
            # Usage includes the page cache, which the kernel gives up on demand.
            yield max(0, min(limits) - usage[0] + _page_cache_bytes(cgroup))


def _page_cache_bytes(cgroup: Path) -> int:
    """Returns the cached file pages of a cgroup and its descendants. Version 1 prefixes those counts with `total_`."""
    stats = read_fields(cgroup / "memory.stat")
    return sum(stats.get(f"total_{key}", stats.get(key, 0)) for key in ("active_file", "inactive_file"))


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yields the folders of this process's cgroup and its ancestors, in version 2's tree and in version 1's."""
    for line in read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # version 2 lists no controllers
            own = Path(path.lstrip("/"))
            for cgroup in (own, *own.parents):
                yield root / "sys/fs/cgroup" / controllers / cgroup

"""What this process uses, and what the machine and its container leave for it."""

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

_MOST_THREADS = 1024


def resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def peak_resident_bytes() -> int:
    if sys.platform == "linux":
        # Unlike ru_maxrss, this does not start at the size of the parent.
        if kibibytes := _fields(Path("/proc/self/status")).get("VmHWM:"):
            return 1024 * kibibytes
        return resident_bytes()  # gVisor does not record the peak
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def return_freed_memory() -> None:
    """Has glibc hand back what parsing a tokenizer or an index left free in its heap."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def private_bytes() -> int:
    """Returns the part of the resident size that no file backs, and that the kernel therefore cannot drop."""
    memory = psutil.Process().memory_info()
    return int(memory.rss - memory.shared) if sys.platform == "linux" else int(memory.rss)


def physical_bytes() -> int:
    return int(psutil.virtual_memory().total)


def available_bytes(root: Path = Path("/")) -> int:
    """Returns the memory that can be taken now, without swapping or passing a container's limit."""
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
    """How many more files and sockets this process may open."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return (sys.maxsize if limit == resource.RLIM_INFINITY else limit) - psutil.Process().num_fds()


def thread_count(asked: int | None) -> int:
    return usable_cores() if asked is None else check_integer("threads", asked, 1, _MOST_THREADS)


def usable_cores(root: Path = Path("/")) -> int:
    """Physical cores, or fewer if the affinity mask or a container's quota says so."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if sys.platform == "linux":
        cores = min(cores, len(os.sched_getaffinity(0)))
    for group in _control_groups(root, "cpu"):
        quota = _numbers(group / "cpu.max", group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        if len(quota) == 2:
            cores = min(cores, math.ceil(quota[0] / quota[1]))
    return cores


def _container_headrooms(root: Path) -> Iterator[int]:
    """Yields what each enclosing control group with a limit has left."""
    for group in _control_groups(root, "memory"):
        # Past memory.max a process is killed, and past memory.high it crawls.
        limits = _numbers(group / "memory.max", group / "memory.high", group / "memory.limit_in_bytes")
        used = _numbers(group / "memory.current", group / "memory.usage_in_bytes")
        if limits and used:
            stat = _fields(group / "memory.stat")
            # Usage counts cached files, which the kernel gives up on demand.
            cached = sum(stat.get(f"total_{kind}", stat.get(kind, 0)) for kind in ("active_file", "inactive_file"))
            yield max(0, min(limits) - used[0] + cached)


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's control group and its ancestors, in version 2's tree and in version 1's."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                yield root / "sys/fs/cgroup" / controllers / group


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _numbers(*paths: Path) -> list[int]:
    """The numbers in these files. `max` and -1, which both mean no limit, are left out."""
    return [int(word) for path in paths for word in _text(path).split() if word.isdigit()]


def _fields(path: Path) -> dict[str, int]:
    lines = (line.split() for line in _text(path).splitlines())
    return {words[0]: int(words[1]) for words in lines if len(words) > 1 and words[1].isdigit()}

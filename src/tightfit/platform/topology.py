"""Reads from Linux how many cores are worth a thread, and spreads memory over the NUMA nodes that they are on.

Here, `root` is the folder that holds /proc and /sys. Tests give another.
"""

import ctypes
import os
import platform
import sys
from pathlib import Path

from tightfit.platform.system_files import read_numbers, read_text

# ARM's little cores have up to about half of the fastest core's capacity, and its middle cores two thirds or more.
_EFFICIENCY_CORE_CAPACITY = 0.6
_MPOL_INTERLEAVE = 3
_SYS_MBIND = {"x86_64": 237, "aarch64": 235}  # glibc has no function for it
_MASK_WORD_BITS = 64


def compute_cores(root: Path = Path("/")) -> int:
    """Returns how many of the affinity mask's cores are worth a thread. A core's hyperthreads count once.

    The thread pool gives a slow core less of each job, but the job still waits for that core's last range. So
    efficiency cores count only where they outnumber the performance cores, and so have much of the machine's speed.
    """
    cpus = os.sched_getaffinity(0)
    efficiency_cpus = cpus & _efficiency_cpus(root, cpus)
    performance_cores = _count_cores(root, cpus - efficiency_cpus)
    efficiency_cores = _count_cores(root, efficiency_cpus)
    return performance_cores + efficiency_cores if efficiency_cores > performance_cores else performance_cores


def interleaved_nodes(root: Path = Path("/")) -> set[int]:
    """Returns the NUMA nodes to spread the arena over: those with memory, and with a CPU of the affinity mask.

    There are none if that is a single node, or if the process was given a policy, as `numactl` gives one.
    """
    folder = root / "sys/devices/system/node"
    cpus = os.sched_getaffinity(0)
    nodes = {node for node in _read_list(folder / "has_memory") if cpus & _read_list(folder / f"node{node}/cpulist")}
    return nodes if len(nodes) > 1 and _has_default_memory_policy(root) else set()


def interleave(address: int, size: int, root: Path = Path("/")) -> None:
    """Asks that an untouched mapping's pages go to `interleaved_nodes` in turn.

    Each page would otherwise lie on the node of the thread that reads it from disk, and all threads would then share
    that node's bandwidth. A container may forbid the request, which changes only the speed.
    """
    if sys.platform != "linux" or platform.machine() not in _SYS_MBIND or not (nodes := interleaved_nodes(root)):
        return
    mask = (ctypes.c_uint64 * (max(nodes) // _MASK_WORD_BITS + 1))()
    for node in nodes:
        mask[node // _MASK_WORD_BITS] |= 1 << node % _MASK_WORD_BITS
    max_node = len(mask) * _MASK_WORD_BITS + 1  # the kernel reads one bit fewer
    call, *arguments = map(ctypes.c_ulong, (_SYS_MBIND[platform.machine()], address, size, _MPOL_INTERLEAVE))
    ctypes.CDLL(None).syscall(call, *arguments, mask, ctypes.c_ulong(max_node), ctypes.c_ulong(0))


def _count_cores(root: Path, cpus: set[int]) -> int:
    siblings = {cpu: _read_list(_cpu_folder(root, cpu) / "topology/thread_siblings_list") for cpu in cpus}
    return len({min(siblings[cpu], default=cpu) for cpu in cpus})


def _efficiency_cpus(root: Path, cpus: set[int]) -> set[int]:
    """Intel's hybrid CPUs list their efficiency cores. Others tell only each core's capacity."""
    if atom_cpus := _read_list(root / "sys/devices/cpu_atom/cpus"):
        return atom_cpus
    capacities = {cpu: sum(read_numbers(_cpu_folder(root, cpu) / "cpu_capacity")) for cpu in cpus}
    least = _EFFICIENCY_CORE_CAPACITY * max(capacities.values())
    return {cpu for cpu in cpus if capacities[cpu] < least}


def _has_default_memory_policy(root: Path) -> bool:
    """Each line of numa_maps is a mapping's address, and then its policy or else the process's."""
    try:
        with (root / "proc/self/numa_maps").open("rb", buffering=0) as maps:
            return maps.read(64).split()[1:2] == [b"default"]  # each further line costs a walk over its pages
    except OSError:
        return False


def _cpu_folder(root: Path, cpu: int) -> Path:
    return root / f"sys/devices/system/cpu/cpu{cpu}"


def _read_list(path: Path) -> set[int]:
    """Parses a list such as `0-3,8`. It is empty if the file is missing."""
    numbers: set[int] = set()
    for part in read_text(path).replace(",", " ").split():
        first, _, last = part.partition("-")
        numbers.update(range(int(first), int(last or first) + 1))
    return numbers

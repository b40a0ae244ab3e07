"""Asks the system to run a thread as soon as it wakes, even while arithmetic has every core."""

import ctypes
import os
import struct
import sys

_SHORTEST_SLICE_NS = 100_000
_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}  # glibc has no wrapper for this system call before 2.41
_SCHED_ATTR = struct.Struct("IIQiIQQQ")  # size, policy, flags, nice, priority, runtime, deadline and period


def use_short_time_slices() -> None:
    """Gives the calling thread the shortest time slice, and no greater share of the CPU.

    From Linux 6.12 on, a thread that wakes can preempt one with a longer slice, and need not wait some milliseconds for
    that to end. It needs no privilege. Earlier kernels ignore it.
    """
    if sys.platform != "linux" or os.sched_getscheduler(0) != os.SCHED_OTHER:
        return
    if number := _SCHED_SETATTR.get(os.uname().machine):
        nice = os.getpriority(os.PRIO_PROCESS, 0)
        attributes = _SCHED_ATTR.pack(_SCHED_ATTR.size, os.SCHED_OTHER, 0, nice, 0, _SHORTEST_SLICE_NS, 0, 0)
        ctypes.CDLL(None).syscall(number, 0, attributes, 0)

"""Asks the system to run a thread as soon as it wakes, even while arithmetic has every core."""

import ctypes
import os
import platform
import sys

_SHORTEST_SLICE_NS = 100_000
# sched_getattr and sched_setattr. glibc has no wrappers for them before 2.41, and musl has none.
_SYSTEM_CALLS = {"x86_64": (315, 314), "aarch64": (275, 274)}


class _SchedAttr(ctypes.Structure):
    """Linux's `struct sched_attr`."""

    _fields_ = (
        ("size", ctypes.c_uint32),
        ("policy", ctypes.c_uint32),
        ("flags", ctypes.c_uint64),
        ("nice", ctypes.c_int32),
        ("priority", ctypes.c_uint32),
        ("runtime", ctypes.c_uint64),
        ("deadline", ctypes.c_uint64),
        ("period", ctypes.c_uint64),
    )


def use_short_time_slices() -> None:
    """Gives the calling thread the shortest time slice, and no greater share of the CPU.

    From Linux 6.12 on, a thread that wakes can preempt one with a longer slice, and need not wait some milliseconds for
    that to end. It needs no privilege. Earlier kernels ignore it and a sandbox may forbid it, which changes only the
    speed.
    """
    if sys.platform != "linux" or platform.machine() not in _SYSTEM_CALLS:
        return
    get_attributes, set_attributes = _SYSTEM_CALLS[platform.machine()]
    syscall = ctypes.CDLL(None).syscall
    attributes = _SchedAttr()
    is_known = syscall(get_attributes, 0, ctypes.byref(attributes), ctypes.sizeof(attributes), 0) == 0
    if is_known and attributes.policy == os.SCHED_OTHER:
        attributes.runtime = _SHORTEST_SLICE_NS
        syscall(set_attributes, 0, ctypes.byref(attributes), 0)

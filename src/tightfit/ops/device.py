"""Descriptions of the hardware that a model runs on: the CPU's instruction set and threads, and perhaps a GPU."""

import os
from collections.abc import Callable
from typing import NamedTuple

from tightfit.errors import BudgetError, TightfitError
from tightfit.ops._native import instruction_sets
from tightfit.sizes import MB, MIB, format_size, round_up

WORKSPACE = 256 * MIB
"""GPU memory that is set aside outside the arena, for torch's temporaries, the kernels' tables and a CUDA graph."""
STAND_IN = "stand-in"
"""The name of a device for tests, which runs the GPU code on the CPU."""


def instruction_set(sensitive: bool = False) -> str:
    """Returns the instruction set that TIGHTFIT_ISA names, or else the fastest that this CPU runs.

    avx512bf16 rounds a prompt's activations to bfloat16. So small an error can make a router choose another expert, or
    a decision head give another probability. Such `sensitive` models therefore do not get it by default.
    """
    supported = instruction_sets()
    suitable = [name for name in supported if not (sensitive and name == "avx512bf16")]
    chosen = os.environ.get("TIGHTFIT_ISA", "").strip().lower() or suitable[0]
    if chosen not in supported:
        raise TightfitError(f"TIGHTFIT_ISA is {chosen!r}, but this CPU runs only {', '.join(supported)}.")
    return chosen


class Gpu(NamedTuple):
    """A GPU, and this process's share of its memory. Sizes are in bytes."""

    name: str
    """torch's name for the device, such as `cuda:0`."""
    label: str
    """Its name in messages."""
    total: int
    available: int
    """What was free for this process when the GPU was opened."""
    requested_bytes: int | None
    """The value of `--gpu-memory`, if it was given."""
    driver: int
    """The GPU memory that the driver takes."""
    host_library_bytes: int
    """The host memory that torch and the driver take at first."""
    host_growth_bytes: int
    """The host memory that they add as kernels are loaded."""
    reserved: int = 0
    """The GPU memory that the caller keeps for its own use."""
    allocator_peak: Callable[[str], int] | None = None
    """Returns the peak of torch's allocator on the device of a given name. None if torch does not track it."""

    @property
    def budget(self) -> int:
        """The most GPU memory that this process may use."""
        if self.requested_bytes is None:
            return self.available
        return min(self.available, self.requested_bytes)

    @property
    def overhead(self) -> int:
        """The part of the budget that is not for the arena."""
        return self.driver + WORKSPACE + self.reserved

    def with_reserved(self, size: int) -> "Gpu":
        """Returns a copy with `size` more bytes reserved for the caller."""
        return self._replace(reserved=self.reserved + size)

    def require(self, minimum: int, remedy: str = "") -> None:
        """Raises `BudgetError` unless the budget is at least `minimum`. `remedy` is more advice for the message."""
        if minimum <= self.budget:
            return
        minimum = round_up(minimum, MB)
        total = format_size(self.total)
        needed = format_size(minimum)
        alternatives = f"{remedy} --device cpu needs no GPU.".strip()
        if minimum <= self.available:
            message = (
                f"A GPU budget of {format_size(self.budget)} is too small. "
                f"The smallest that works is --gpu-memory {minimum // MB}MB. {remedy}"
            )
        elif minimum <= self.total:
            message = (
                f"{self.label} has only {format_size(self.available)} of its {total} free, and this needs {needed}. "
                f"Stop the other programs that use it. {alternatives}"
            )
        else:
            message = f"{self.label} is too small: it has {total}, and this needs {needed}. {alternatives}"
        raise BudgetError(message.strip(), minimum)

    def peak_bytes(self) -> int | None:
        """Returns the most GPU memory that this process has used, or None if that cannot be known."""
        if self.allocator_peak is None:
            return None
        return self.driver + self.allocator_peak(self.name)


class Device(NamedTuple):
    """The hardware that does a model's arithmetic."""

    instruction_set: str
    threads: int
    gpu: Gpu | None = None

    def with_reserved(self, size: int) -> "Device":
        """Returns a copy with `size` more bytes of the GPU's memory, if there is a GPU, reserved for the caller."""
        if self.gpu is None:
            return self
        return self._replace(gpu=self.gpu.with_reserved(size))

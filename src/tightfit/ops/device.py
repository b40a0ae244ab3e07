"""What does the arithmetic: this processor's threads, and perhaps a card."""

import os
import re
from typing import NamedTuple

from tightfit.errors import BudgetError, TightfitError
from tightfit.ops import _native
from tightfit.sizes import MB, MIB, format_size, parse_size, round_up

WORKSPACE = 256 * MIB
"""On a card, outside the arena: torch's temporaries, tables for the kernels, and a graph."""
STAND_IN = "stand-in"
"""A device for tests, whose card is the CPU."""


def instruction_set(sensitive: bool = False) -> str:
    """The fastest that this CPU runs, or the one that TIGHTFIT_ISA names.

    avx512bf16 rounds a prompt's activations to bfloat16. A router turns so small an error into another expert, and a
    decision head into another probability, so such `sensitive` models do not get it by default.
    """
    supported = _native.instruction_sets()
    fastest = next(name for name in supported if not (sensitive and name == "avx512bf16"))
    chosen = os.environ.get("TIGHTFIT_ISA", "").strip().lower() or fastest
    if chosen not in supported:
        raise TightfitError(f"TIGHTFIT_ISA is {chosen!r}, but this CPU runs only {', '.join(supported)}.")
    return chosen


class Gpu(NamedTuple):
    """A GPU, and this process's share of it. Sizes are in bytes."""

    name: str
    """As torch calls it."""
    label: str
    total: int
    available: int
    """To this process, when it was opened."""
    asked: int | None
    driver: int
    """What the driver takes there."""
    libraries: int
    growth: int
    """What torch and the driver take of the host's memory: at first, and more as kernels are loaded."""
    reserved: int = 0
    """For the caller's own use."""

    @property
    def budget(self) -> int:
        return min(self.available, self.available if self.asked is None else self.asked)

    @property
    def overhead(self) -> int:
        return self.driver + WORKSPACE + self.reserved

    def beside(self, size: int) -> "Gpu":
        return self._replace(reserved=self.reserved + size)

    def require(self, minimum: int, remedy: str = "") -> None:
        if minimum <= self.budget:
            return
        minimum = round_up(minimum, MB)
        needs, otherwise = f"this needs {format_size(minimum)}", f"{remedy} --device cpu needs no card.".strip()
        if minimum <= self.available:
            cause = f"A GPU budget of {format_size(self.budget)} is too small."
            raise BudgetError(
                f"{cause} The smallest that works is --gpu-memory {minimum // MB}MB. {remedy}".strip(), minimum
            )
        if minimum <= self.total:
            cause = f"{self.label} has only {format_size(self.available)} of its {format_size(self.total)} free"
            raise BudgetError(f"{cause}, and {needs}. Stop the other programs that use it. {otherwise}", minimum)
        raise BudgetError(
            f"{self.label} is too small: it has {format_size(self.total)}, and {needs}. {otherwise}", minimum
        )

    def peak_bytes(self) -> int | None:
        """The most that this process has had there, if that can be known."""
        from tightfit.ops.gpu.discovery import peak_bytes

        return peak_bytes(self)


class Device(NamedTuple):
    instruction_set: str
    threads: int
    gpu: Gpu | None = None

    def beside(self, size: int) -> "Device":
        """With so much of any card's memory kept for the caller."""
        return self._replace(gpu=self.gpu and self.gpu.beside(size))


def open_gpu(
    device: str | None, memory: int | str | None, cluster: str | None = None, *, whole_process: bool = False
) -> Gpu | None:
    """Opens the GPU that `--device` and `--gpu-memory` ask for. None stands for the CPU.

    A command owns the `whole_process`, so there torch's allocator is also made to refuse what would pass the budget.
    """
    name, asked = (
        "cpu" if device is None else str(device).strip().lower(),
        None if memory is None else parse_size(memory),
    )
    if not re.fullmatch(rf"cpu|mps|cuda(:[0-9]{{1,2}})?|{STAND_IN}", name):
        raise TightfitError(f"There is no device {name!r:.40}. There are: cpu, cuda, cuda:N and mps.")
    if name == "cpu":
        if memory is not None:
            raise TightfitError("--gpu-memory is for a GPU. Add --device cuda, or leave it out.")
        return None
    if cluster is not None:
        raise TightfitError("A cluster's workers compute on their CPUs. Leave out --device, or the cluster.")
    try:
        from tightfit.ops.gpu.discovery import cap_allocator, find_gpu

        gpu = find_gpu(name, asked)
    except ModuleNotFoundError as error:
        if error.name not in ("torch", "triton"):
            raise
        raise TightfitError(f"--device {name} needs {error.name}: pip install {error.name}") from error
    if whole_process:
        cap_allocator(gpu)
    return gpu

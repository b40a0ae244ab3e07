"""The ceiling, and the part of it that the process takes outside the arena."""

import logging

from tightfit.errors import BudgetError
from tightfit.ops import Gpu
from tightfit.platform import process
from tightfit.sizes import KIB, MB, format_size, parse_size, round_up

DEFAULT_SHARE = 0.8
"""Of the available memory, when no budget is given."""

# Resident bytes, each a little above what CPython 3.11 takes on x86-64 Linux.
_INTERPRETER = 66 * MB  # 10 of them for pydantic, which typer imports from version 0.29 on
_HUB_CLIENT = 26 * MB
_FETCHING = 12 * MB  # its threads and their connections, and the disk cache's index
_PER_INDEX_BYTE = 5
_THREAD = 384 * KIB
_GROWTH = 8 * MB  # code that is paged in, and the heap's churn, after the plan is made

_MEASURING_STEP = 8 * MB
_KERNEL_SHARE = 0.03  # page tables, thread stacks and socket buffers count against a limit, but not as resident

_log = logging.getLogger("tightfit")


def declared_overhead(*, threads: int, on_hub: bool, remote: int, tables: int) -> int:
    """Returns the overhead of a process that cannot be measured, such as a worker that does not exist yet."""
    return _INTERPRETER + on_hub * _HUB_CLIENT + tables + _later_bytes(threads=threads, remote=remote)


def _later_bytes(*, threads: int, remote: int) -> int:
    """Returns what a process takes after its plan is made."""
    return threads * _THREAD + remote * _FETCHING + _GROWTH


def opening_bytes(*, on_hub: bool, tables: int, index_bytes: int, tokenizer: int = 0) -> int:
    """The peak while the index and then the tokenizer are parsed."""
    return _INTERPRETER + on_hub * _HUB_CLIENT + tables + max(index_bytes * _PER_INDEX_BYTE, tokenizer)


def attainable(*, whole_process: bool) -> process.Headroom:
    """Returns the largest budget that this machine and any container around this process can back."""
    headroom = process.headroom()
    held = process.private_bytes() if whole_process else 0
    usable = int((1 - _KERNEL_SHARE) * (headroom.bytes + held))
    return headroom._replace(bytes=usable // MB * MB)


class HostBudgetError(BudgetError):
    """The budget that is too small is this process's own, and not a GPU's or a cluster node's."""


class Budget:
    """The most memory that a job may use: what was asked for, or less if the machine or its container has less."""

    def __init__(self, memory: int | str | None, *, whole_process: bool, hypothetical: bool = False) -> None:
        """A command's budget covers its `whole_process`; inside a user's program it covers the growth from now on.

        A `hypothetical` budget is for planning on behalf of another machine, so it is taken as it is given.
        """
        self._whole_process = whole_process
        self._baseline = 0 if whole_process else process.resident_bytes()
        self._lowered_by: str | None = None
        self.tolerance = 0
        """How much more than in this run the process may measure in the next."""
        self.is_explicit = memory is not None
        self.bytes = int(DEFAULT_SHARE * process.available_bytes()) if memory is None else parse_size(memory)
        if self.is_explicit and not hypothetical:
            self._lower_to(attainable(whole_process=whole_process))

    def overhead(self, *, threads: int, on_hub: bool, remote: int, tables: int = 0, gpu: Gpu | None = None) -> int:
        """What to set aside for everything but the arena. `remote` counts the models that are fetched by the range."""
        process.return_freed_memory()
        declared = _INTERPRETER + on_hub * _HUB_CLIENT + tables + (gpu.libraries if gpu else 0)
        resident = self.declared_or_measured(declared, process.resident_bytes() - self._baseline)
        return resident + _later_bytes(threads=threads, remote=remote) + (gpu.growth if gpu else 0)

    def opening_peak(self, *, on_hub: bool, tables: int, index_bytes: int, tokenizer: int = 0) -> int:
        """No budget is kept that is smaller than this."""
        declared = opening_bytes(on_hub=on_hub, tables=tables, index_bytes=index_bytes, tokenizer=tokenizer)
        return self.declared_or_measured(declared, process.peak_resident_bytes() if self._whole_process else 0)

    def declared_or_measured(self, declared: int, measured: int) -> int:
        """Returns the declared size, unless the process measures larger.

        Declared sizes are the same in every run, so the minimum that `plan` prints is the one that `run` needs.
        A measurement is not, so `reliable` allows for the next run measuring a little more.
        """
        if measured <= declared:
            return declared
        self.tolerance = _MEASURING_STEP
        return round_up(measured, _MEASURING_STEP)

    def with_tolerance(self, minimum: int) -> int:
        """Returns the budget to recommend for a job that needs `minimum` in this run."""
        return minimum + self.tolerance

    def too_small_error(self, minimum: int, remedy: str = "") -> BudgetError:
        budget = format_size(self.bytes)
        if self._lowered_by:
            lead = f"The {budget} that this {self._lowered_by} has left"
        elif self.is_explicit:
            lead = f"A budget of {budget}"
        else:
            lead = f"{DEFAULT_SHARE:.0%} of the available memory ({budget})"
        minimum = self.with_tolerance(minimum)
        message = f"{lead} is too small. The smallest that works is --memory {minimum // MB}MB. {remedy}"
        return HostBudgetError(message.rstrip(), minimum)

    def _lower_to(self, limit: process.Headroom) -> None:
        if limit.bytes < self.bytes:
            _log.warning(
                "This %s has only %s of memory left, so that is the budget, and not %s.",
                limit.limited_by,
                format_size(limit.bytes),
                format_size(self.bytes),
            )
            self.bytes = limit.bytes
            self._lowered_by = limit.limited_by

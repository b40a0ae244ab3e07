"""The memory budget, and the overhead that the process takes from it outside the arena.

The overhead is declared in constants rather than measured, so that `plan` and `run` agree to the byte. A measurement
counts only where it is larger. But what a command turns out not to use goes to its weights: see `unused_bytes`.

Several functions here take the same description of a job:

- `on_hub`: whether the Hub's client is imported.
- `remote`: how many models are fetched by HTTP range requests.
- `tables`: the bytes of whatever else the job has loaded and keeps, such as a tokenizer's tables.
"""

import logging

from tightfit.errors import BudgetError
from tightfit.ops import Gpu
from tightfit.platform import process
from tightfit.sizes import KIB, MB, format_size, parse_size, round_up

DEFAULT_SHARE = 0.8
"""The share of the available memory that is the budget when none is given."""

# Resident sizes, each above what CPython 3.11 takes on x86-64 Linux. That varies by a few MB between installations.
_INTERPRETER_BYTES = 74 * MB  # 66 measured, of which 10 are pydantic, which typer imports
_HUB_CLIENT_BYTES = 26 * MB
_REMOTE_MODEL_BYTES = 12 * MB  # the fetching threads, their connections, and the disk cache's index
_BYTES_PER_INDEX_BYTE = 5  # while a checkpoint's tensor index is parsed
_THREAD_BYTES = 384 * KIB
_GROWTH_BYTES = 8 * MB  # code that is paged in, and the heap's churn, after the plan is made

_MEASUREMENT_STEP_BYTES = 8 * MB
_UNUSED_MARGIN_BYTES = 8 * MB  # of what is declared and not yet used, this much stays set aside
_KERNEL_SHARE = 0.03  # page tables, thread stacks and socket buffers count against a limit, but not as resident

_log = logging.getLogger("tightfit")


def declared_overhead(*, threads: int, on_hub: bool, remote: int, tables: int) -> int:
    """Returns the overhead of a process that cannot be measured, such as a worker that does not exist yet."""
    return _bytes_before_planning(on_hub=on_hub, tables=tables) + _bytes_after_planning(threads=threads, remote=remote)


def thread_overhead_bytes(threads: int) -> int:
    """Returns what a further pool of threads takes, such as a decision head's."""
    return threads * _THREAD_BYTES


def opening_bytes(*, on_hub: bool, tables: int, index_bytes: int, tokenizer: int = 0) -> int:
    """Returns the declared peak of opening a model, which parses its tensor index and then its tokenizer.

    `tokenizer` is the most bytes that parsing the tokenizer takes.
    """
    parsing_bytes = max(index_bytes * _BYTES_PER_INDEX_BYTE, tokenizer)
    return _bytes_before_planning(on_hub=on_hub, tables=tables) + parsing_bytes


def max_attainable_budget(*, whole_process: bool) -> process.Headroom:
    """Returns the largest budget that this machine, and any container around this process, can back."""
    headroom = process.headroom()
    held_bytes = process.private_bytes() if whole_process else 0
    usable_bytes = int((1 - _KERNEL_SHARE) * (headroom.bytes + held_bytes))
    return headroom._replace(bytes=usable_bytes // MB * MB)


class HostBudgetError(BudgetError):
    """A `BudgetError` about this process's own budget, and not a GPU's or a cluster node's."""


class Budget:
    """The most memory that a job may use: what was asked for, or less if the machine or its container has less."""

    def __init__(self, memory: int | str | None, *, whole_process: bool, hypothetical: bool = False) -> None:
        """A command's budget covers its `whole_process`. Inside a user's program, it covers the growth from now on.

        A `hypothetical` budget is for planning on behalf of another machine, so it is never lowered.
        """
        self._whole_process = whole_process
        self._baseline_bytes = 0 if whole_process else process.resident_bytes()
        self._lowered_by: str | None = None
        self.tolerance_bytes = 0
        """How many bytes more than in this run the process may measure in the next."""
        self.accounted_bytes = 0
        """The resident size that the last `overhead_bytes` has allowed for, before anything that comes later."""
        self._measured_bytes = 0
        self.is_explicit = memory is not None
        self.bytes = int(DEFAULT_SHARE * process.available_bytes()) if memory is None else parse_size(memory)
        if self.is_explicit and not hypothetical:
            self._lower_to(max_attainable_budget(whole_process=whole_process))

    def overhead_bytes(
        self, *, threads: int, on_hub: bool, remote: int, tables: int = 0, gpu: Gpu | None = None
    ) -> int:
        """Returns the bytes to set aside for everything but the arena."""
        process.return_freed_memory()
        declared_bytes = _bytes_before_planning(on_hub=on_hub, tables=tables)
        later_bytes = _bytes_after_planning(threads=threads, remote=remote)
        if gpu:
            declared_bytes += gpu.host_library_bytes
            later_bytes += gpu.host_growth_bytes
        self._measured_bytes = process.resident_bytes() - self._baseline_bytes
        held_bytes = self.declared_or_measured(declared_bytes, self._measured_bytes)
        self.accounted_bytes = self._baseline_bytes + held_bytes
        return held_bytes + later_bytes

    def unused_bytes(self, *, library_bytes: int = 0) -> int:
        """Returns how much of `accounted_bytes` the process can do without, once all is imported and downloaded.

        `library_bytes` was declared for imports since then. A user's program is not measured, since what it frees
        would hide what the model takes.
        """
        if not self._whole_process:
            return 0
        process.return_freed_memory()
        used_bytes = max(self._measured_bytes, process.resident_bytes())  # a download may have pushed code out
        return max(0, self.accounted_bytes + library_bytes - used_bytes - _UNUSED_MARGIN_BYTES)

    def opening_peak_bytes(self, *, on_hub: bool, tables: int, index_bytes: int, tokenizer: int = 0) -> int:
        """Returns the peak that opening the model has already reached. A smaller budget can no longer be kept."""
        declared_bytes = opening_bytes(on_hub=on_hub, tables=tables, index_bytes=index_bytes, tokenizer=tokenizer)
        measured_bytes = process.peak_resident_bytes() if self._whole_process else 0
        return self.declared_or_measured(declared_bytes, measured_bytes)

    def declared_or_measured(self, declared: int, measured: int) -> int:
        """Returns the declared size, unless the process measures larger.

        Declared sizes are the same in every run, so the minimum that `plan` prints is the one that `run` needs.
        A measurement is not, so `with_tolerance` then allows for the next run measuring a little more.
        """
        if measured <= declared:
            return declared
        self.tolerance_bytes = _MEASUREMENT_STEP_BYTES
        return round_up(measured, _MEASUREMENT_STEP_BYTES)

    def with_tolerance(self, minimum: int) -> int:
        """Returns the budget to recommend for a job that needs `minimum` bytes in this run."""
        return minimum + self.tolerance_bytes

    def too_small_error(self, minimum: int, remedy: str = "") -> BudgetError:
        """Returns the error that refuses a job which needs `minimum` bytes, and names a budget that works."""
        budget = format_size(self.bytes)
        if self._lowered_by:
            subject = f"The {budget} that this {self._lowered_by} has left"
        elif self.is_explicit:
            subject = f"A budget of {budget}"
        else:
            subject = f"{DEFAULT_SHARE:.0%} of the available memory ({budget})"
        minimum = self.with_tolerance(minimum)
        message = f"{subject} is too small. The smallest that works is --memory {minimum // MB}MB. {remedy}"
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


def _bytes_before_planning(*, on_hub: bool, tables: int) -> int:
    """Returns what a process holds by the time that it makes its plan."""
    hub_bytes = _HUB_CLIENT_BYTES if on_hub else 0
    return _INTERPRETER_BYTES + hub_bytes + tables


def _bytes_after_planning(*, threads: int, remote: int) -> int:
    """Returns what a process adds outside the arena after it has made its plan."""
    return threads * _THREAD_BYTES + remote * _REMOTE_MODEL_BYTES + _GROWTH_BYTES

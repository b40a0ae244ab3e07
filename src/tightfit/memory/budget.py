"""The ceiling, and the part of it that the process takes outside the arena."""

from tightfit.base import process
from tightfit.base.errors import BudgetError
from tightfit.base.sizes import KIB, MB, format_size, parse_size, round_up
from tightfit.ops import Card

DEFAULT_SHARE = 0.8
"""Of the available memory, when no budget is given."""

# Resident bytes, each a little above what CPython 3.11 takes on x86-64 Linux.
_INTERPRETER = 66 * MB  # 10 of them for pydantic, which typer imports from version 0.29 on
_HUB_CLIENT = 26 * MB
_FETCHING = 12 * MB  # its threads and their connections, and the disk cache's index
_PER_INDEX_BYTE = 5
_THREAD = 384 * KIB
_GROWTH = 8 * MB  # code that is paged in, and the heap's churn, after the plan is made


def declared_or_measured(declared: int, measured: int) -> int:
    """Declared sizes are the same in every run, so the minimum that `plan` prints is the one that `run` needs.

    Where the process measures larger than they say, the measurement counts.
    """
    return declared if measured <= declared else round_up(measured, 8 * MB)


def declared_overhead(*, threads: int, on_hub: bool, remote: int, tables: int, measured: int = 0) -> int:
    declared = _INTERPRETER + on_hub * _HUB_CLIENT + tables
    return declared_or_measured(declared, measured) + threads * _THREAD + remote * _FETCHING + _GROWTH


def opening_bytes(*, on_hub: bool, tables: int, index_bytes: int, tokenizer: int = 0) -> int:
    """The peak while the index and then the tokenizer are parsed."""
    return _INTERPRETER + on_hub * _HUB_CLIENT + tables + max(index_bytes * _PER_INDEX_BYTE, tokenizer)


class Budget:
    def __init__(self, memory: int | str | None, *, whole_process: bool) -> None:
        """A command's budget covers its `whole_process`; inside a user's program it covers the growth from now on."""
        self._whole_process = whole_process
        self._baseline = 0 if whole_process else process.resident_bytes()
        self.given = memory is not None
        self.bytes = int(DEFAULT_SHARE * process.available_bytes()) if memory is None else parse_size(memory)

    def overhead(self, *, threads: int, on_hub: bool, remote: int, tables: int = 0, card: Card | None = None) -> int:
        """What to set aside for everything but the arena. `remote` counts the models that are fetched by the range."""
        process.return_freed_memory()
        measured = process.resident_bytes() - self._baseline
        tables, growth = (tables + card.libraries, card.growth) if card else (tables, 0)
        return growth + declared_overhead(
            threads=threads, on_hub=on_hub, remote=remote, tables=tables, measured=measured
        )

    def already_reached(self, *, on_hub: bool, tables: int, index_bytes: int, tokenizer: int = 0) -> int:
        """No budget is kept that is smaller than this."""
        declared = opening_bytes(on_hub=on_hub, tables=tables, index_bytes=index_bytes, tokenizer=tokenizer)
        return declared_or_measured(declared, process.peak_resident_bytes() if self._whole_process else 0)

    def refusal(self, minimum: int, remedy: str = "") -> BudgetError:
        budget = format_size(self.bytes)
        lead = f"A budget of {budget}" if self.given else f"{DEFAULT_SHARE:.0%} of the available memory ({budget})"
        message = f"{lead} is too small. The smallest that works is --memory {minimum // MB}MB. {remedy}"
        return BudgetError(message.rstrip(), minimum)

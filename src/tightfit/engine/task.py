"""A `Task` is what a caller asks of the engine: one or more scheduler requests that succeed or fail together."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from tightfit.engine.prompt_progress import PromptMeter
from tightfit.errors import TightfitError
from tightfit.runtime.request import Request
from tightfit.runtime.scheduler import Scheduler

HeadRows = Callable[[Sequence[int]], NDArray[np.float32]]
"""Reads the language-model head's rows [ids, width] for these tokens."""


class Task(ABC):
    """The engine calls `before_step`, `after_step` and `cancel`. The caller may be on another thread."""

    queue_slots = 1
    """How many slots of a server's queue it takes."""
    needs_grammar = False
    prompt_meter: PromptMeter | None = None
    """Set by a task that reports its prompts' progress."""

    def __init__(self) -> None:
        self.created_at = time.monotonic()
        self.first_token_seconds: float | None = None
        self.error: Exception | None = None
        self.is_validated = True
        """False while the engine has still to check a part of the request, as it does a large grammar."""
        self.refusal: TightfitError | None = None
        """The `error`, if it comes from that check, and so is the request's own fault."""
        self.is_aborted = False
        """Set by the caller, who wants no more of it."""
        self.is_done = False
        """Set by the engine, once it has no more work on it."""
        self.is_delivered = False
        """Set once the caller has taken all of its results."""

    @property
    @abstractmethod
    def requests(self) -> Iterable[Request]:
        """The task's requests that are in the scheduler."""

    @property
    def has_output(self) -> bool:
        """Whether a result is ready for the caller."""
        return self.is_done

    @property
    def loan_bytes(self) -> int:
        """What it needs outside the arena until the next `before_step`. The engine borrows that for it."""
        return 0

    def token_counts(self) -> dict[str, int]:
        """Returns what it adds to a server's counters, such as `prompt_tokens`."""
        return {}

    @abstractmethod
    def before_step(self, scheduler: Scheduler) -> None:
        """Adds the requests that are ready to run."""

    @abstractmethod
    def after_step(self, head_rows: HeadRows) -> bool:
        """Takes the results of the requests that have ended, and returns whether the task is complete."""

    def cancel(self) -> None:
        """Ends its requests, and frees what they hold."""
        for request in self.requests:
            request.cancel()


class PrefillTask(Task):
    """Computes one prompt for its logits or its hidden states, and samples nothing."""

    def __init__(self, request: Request) -> None:
        super().__init__()
        self._request = request
        self._is_scheduled = False

    @property
    def requests(self) -> Iterable[Request]:
        return [self._request]

    def before_step(self, scheduler: Scheduler) -> None:
        if not self._is_scheduled:
            self._is_scheduled = True
            scheduler.add(self._request)

    def after_step(self, head_rows: HeadRows) -> bool:
        raise_if_failed(self._request)
        return self._request.finish_reason is not None

    def cancel(self) -> None:
        super().cancel()
        self._request.logits_out = self._request.states_out = None  # the arrays are the caller's


def raise_if_failed(request: Request) -> None:
    """Raises the error of a request that the scheduler has ended before its time."""
    if request.error:
        raise request.error
    if request.finish_reason == "cancelled":
        raise cut_off_error()


def cut_off_error() -> TightfitError:
    return TightfitError("This answer was cut off by an earlier error.")

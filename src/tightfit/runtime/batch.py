"""What a runner is asked to do and what it answers, as plain data."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from tightfit.kv.paged_cache import KVCapacity, KVUsage

T = TypeVar("T")


class Segment(NamedTuple):
    """Consecutive tokens of one sequence."""

    sequence: int | None
    """The caller's number for it. None for a passing text, which no later batch continues, and so keeps no state."""
    position: int
    """Past 0, a passing segment branches off from the last one before it that ends there."""
    tokens: int
    system_tokens: int = 0
    """The tokens of the sequence's system prompt, which a cache with a limit keeps."""


@dataclass
class Batch:
    """The segments' tokens, one after another."""

    segments: Sequence[Segment]
    decode: Sequence[bool]
    """Each token's phase: true if it was sampled, false if it is of a prompt."""
    token_ids: Sequence[int] = ()
    hidden: NDArray[np.float32] | None = None
    """[tokens, width], in place of ids, for a stage that does not begin the model."""
    logits_for: Sequence[int] = ()
    """The tokens, by their place in the batch, whose logits are wanted."""
    logits_into: NDArray[np.float32] | None = None
    """Where to put them, if the caller has a place."""
    want_hidden: bool = False
    final_states: Sequence[tuple[int, NDArray[np.float32]]] = ()
    """Arrays [tokens, width] to fill with what the model's last norm gives, each from a place in the batch on."""
    tentative: Sequence[int] = ()
    """For each segment, the tokens at its end that leave no state behind. They may not begin a page."""


class BatchResult(NamedTuple):
    logits: NDArray[np.float32] | None
    """[len(logits_for), vocabulary]"""
    hidden: NDArray[np.float32] | None
    """[tokens, width], after the stage's last layer."""

    def result(self) -> "BatchResult":
        """One that is at hand need not be waited for."""
        return self


class PendingResult(Protocol):
    def result(self) -> BatchResult: ...


class IOCounters(NamedTuple):
    """What running has cost."""

    bytes_read: int = 0
    bytes_fetched: int = 0
    expert_hits: int = 0
    expert_misses: int = 0

    def plus(self, other: "IOCounters", times: int = 1) -> "IOCounters":
        return IOCounters(*(own + times * each for own, each in zip(self, other, strict=True)))


class Runner(Protocol):
    """Runs batches through some layers, and keeps their sequences' state. Calls take effect in their order."""

    capacity: KVCapacity
    chunk_tokens: int
    """The most tokens in a batch."""
    max_logits: int
    """The most of them whose logits may be wanted."""
    pipeline_depth: int
    """The batches that it can work on at once."""

    def submit(self, batch: Batch) -> PendingResult: ...

    def fork(self, parent: int, child: int) -> None: ...

    def truncate(self, sequence: int, length: int) -> None: ...

    def free(self, sequence: int) -> None: ...

    def usage(self, sequence: int) -> KVUsage: ...

    def head_rows(self, ids: Sequence[int]) -> NDArray[np.float32]:
        """[ids, width] of the language-model head."""

    def io_counters(self) -> IOCounters:
        """So far, with loading."""

    def close(self) -> None: ...


def run_pipelined(runner: Runner, jobs: Iterable[tuple[T, Batch | None]]) -> Iterator[tuple[T, BatchResult]]:
    """Keeps a runner busy with batches that do not depend on each other's results."""
    flying: deque[tuple[T, PendingResult]] = deque()
    for key, batch in jobs:
        flying.append((key, runner.submit(batch) if batch else BatchResult(None, None)))
        del key, batch
        while len(flying) >= runner.pipeline_depth:
            yield flying[0][0], flying.popleft()[1].result()
    for key, pending in flying:
        yield key, pending.result()

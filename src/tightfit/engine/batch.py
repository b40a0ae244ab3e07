"""What a runner is asked to do and what it answers, as plain data."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tightfit.kv.pages import Capacity, Usage


class Segment(NamedTuple):
    """Consecutive tokens of one sequence."""

    sequence: int | None
    """The caller's number for it. None for a passing text, which no later batch continues, and so keeps no state."""
    position: int
    """Past 0, a passing segment branches off from the last one before it that ends there."""
    tokens: int
    system: int = 0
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
    finals: Sequence[tuple[int, NDArray[np.float32]]] = ()
    """Arrays [tokens, width] to fill with what the model's last norm gives, each from a place in the batch on."""


class Result(NamedTuple):
    logits: NDArray[np.float32] | None
    """[len(logits_for), vocabulary]"""
    hidden: NDArray[np.float32] | None
    """[tokens, width], after the stage's last layer."""


class Runner(Protocol):
    """Runs batches through some layers, and keeps their sequences' state."""

    capacity: Capacity
    chunk_tokens: int
    """The most tokens in a batch."""

    def submit(self, batch: Batch) -> Future[Result]: ...

    def fork(self, parent: int, child: int) -> None: ...

    def truncate(self, sequence: int, length: int) -> None: ...

    def free(self, sequence: int) -> None: ...

    def usage(self, sequence: int) -> Usage: ...

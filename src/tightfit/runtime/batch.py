"""The `Runner` protocol, with the batches that a runner takes and the results that it returns, as plain data."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from tightfit.kv.masks import MaskRun
from tightfit.kv.paged_cache import KVCapacity, KVUsage
from tightfit.kv.sequence_export import ExportedPart, PartReader

Key = TypeVar("Key")


class Segment(NamedTuple):
    """Consecutive tokens of one sequence in a batch.

    A segment that directly follows another of the same sequence is a branch, as in a tree of draft tokens. The sequence
    goes back to its position, and forgets what came later. That is within this batch's tokens, unless the runner
    `can_truncate`.
    """

    sequence: int | None
    """The caller's id for the sequence. None makes the segment stateless: no later batch can continue it."""
    position: int
    """The position of its first token. A stateless segment that starts past 0 branches off from the last segment before
    it that ends at this position."""
    tokens: int
    system_tokens: int = 0
    """The length of the sequence's system prompt, which a KV cache with a limit never evicts."""


class InputEmbeddings(NamedTuple):
    """A vector for each token of a batch, as rows of a table, so that tokens with the same vector share it."""

    table: NDArray[np.float32]
    """[rows, hidden_size], or wider to reach the carried columns too."""
    rows: Sequence[int]


@dataclass
class Batch:
    """The input of one forward pass: its segments' tokens, one segment after another, and the outputs to compute."""

    segments: Sequence[Segment]
    decode: Sequence[bool]
    """Each token's phase: true for decode (a sampled or draft token), and false for prefill (a prompt's token)."""
    token_ids: Sequence[int] = ()
    hidden: NDArray[np.float32] | None = None
    """Hidden states [tokens, state_width] in place of `token_ids`, for a runner whose layers do not begin the model."""
    embeddings: InputEmbeddings | None = None
    """They are added to the embeddings of `token_ids`. Without ids, they are the input."""
    mask: Sequence[MaskRun] = ()
    """Runs that cover all the tokens, and say which tokens each sees and at which position. The default is causal.

    Every segment must then be a whole sequence: stateless, in prefill, and from position 0. If there is only one, it
    may be longer than the runner's `chunk_tokens`, up to the tokens that its KV cache holds.
    """
    logits_for: Sequence[int] = ()
    """The indices in the batch of the tokens whose logits are wanted."""
    logits_into: NDArray[np.float32] | None = None
    """The array to write those logits to. Without one, the runner allocates it."""
    want_hidden: bool = False
    """Whether to return the hidden states after the runner's last layer."""
    final_states: Sequence[tuple[int, NDArray[np.float32]]] = ()
    """Pairs of an index in the batch and an array [tokens, hidden_size]. Each array is filled with the output of the
    model's last norm, from that token on."""
    tentative: Sequence[int] = ()
    """For each segment, how many tokens at its sequence's end are computed but leave no state behind. These are draft
    tokens, for state that cannot be truncated. They may not begin a page. Of a tree, only the last branch has any."""


def bidirectional_mask(segments: Sequence[Segment]) -> list[MaskRun]:
    """Returns the mask with which each token sees the whole of its segment."""
    return [MaskRun(segment.tokens, position=0, end=segment.tokens) for segment in segments]


class BatchResult(NamedTuple):
    """The outputs that a batch asked for."""

    logits: NDArray[np.float32] | None
    """[len(logits_for), vocab_size]"""
    hidden: NDArray[np.float32] | None
    """[tokens, state_width], after the runner's last layer."""

    def result(self) -> "BatchResult":
        """Returns itself, so that a finished result is also a `PendingResult`."""
        return self


class PendingResult(Protocol):
    """The future of a batch that has been submitted."""

    def result(self) -> BatchResult:
        """Waits for the batch to finish."""


class IOCounters(NamedTuple):
    """The weights that a runner has read from disk or fetched over the network, and its expert cache's lookups."""

    bytes_read: int = 0
    bytes_fetched: int = 0
    expert_hits: int = 0
    expert_misses: int = 0

    def plus(self, other: "IOCounters", times: int = 1) -> "IOCounters":
        """Returns `self + times * other`, field by field."""
        return IOCounters(*(own + times * added for own, added in zip(self, other, strict=True)))


class Runner(Protocol):
    """Runs batches through a range of layers, and keeps their sequences' state. Calls take effect in their order."""

    capacity: KVCapacity
    chunk_tokens: int
    """The most tokens in a batch."""
    max_logits: int
    """The most tokens in a batch whose logits may be wanted."""
    pipeline_depth: int
    """How many batches it can have in flight."""

    def submit(self, batch: Batch) -> PendingResult:
        """Starts a forward pass."""

    def fork(self, parent: int, child: int) -> None:
        """Makes the new sequence `child` a copy of `parent`."""

    def truncate(self, sequence: int, length: int) -> None:
        """Drops the state of all but a sequence's first `length` tokens."""

    def free(self, sequence: int) -> None:
        """Drops all of a sequence's state."""

    def export_sequence(self, sequence: int, length: int) -> list[ExportedPart]:
        """Returns the state of a sequence's first `length` tokens, which are whole pages. Read it before the next call.

        If the runner `can_truncate`, there is a part for each page. Otherwise `length` must be the sequence's own.
        """

    def import_sequence(self, sequence: int, start: int, length: int, parts: Iterable[PartReader]) -> None:
        """Extends a sequence from `start` to `length` tokens, with parts that were exported at any budget.

        If the runner `can_truncate`, they are the pages that the sequence lacks. Otherwise they are all the parts, and
        the sequence is new. After an error, the sequence must be freed.
        """

    def usage(self, sequence: int) -> KVUsage:
        """Returns the size of a sequence's KV cache and recurrent state."""

    def head_rows(self, ids: Sequence[int]) -> NDArray[np.float32]:
        """Returns the language-model head's rows [ids, hidden_size] for these tokens."""

    def io_counters(self) -> IOCounters:
        """Returns the totals so far, which include loading the weights."""

    def close(self) -> None:
        """Frees the weights and every sequence."""


def run_pipelined(runner: Runner, jobs: Iterable[tuple[Key, Batch | None]]) -> Iterator[tuple[Key, BatchResult]]:
    """Yields each job's key and result in order, with as many batches in flight as the runner takes.

    No batch may depend on another's result. A job without a batch gets an empty result.
    """
    in_flight: deque[tuple[Key, PendingResult]] = deque()

    def finish_oldest() -> tuple[Key, BatchResult]:
        key, pending = in_flight.popleft()
        return key, pending.result()

    for key, batch in jobs:
        in_flight.append((key, runner.submit(batch) if batch else BatchResult(logits=None, hidden=None)))
        del key, batch  # so that their arrays are not held while the next job is built
        while len(in_flight) >= runner.pipeline_depth:
            yield finish_oldest()
    while in_flight:
        yield finish_oldest()

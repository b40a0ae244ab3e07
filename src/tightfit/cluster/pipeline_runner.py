"""A `Runner` whose layers are on other machines.

It keeps the tokens of every sequence. When a node is lost or joins, the layers are placed again, those tokens are
replayed, each in its own phase, and the batches that were under way are sent once more. So the caller cannot tell.
"""

import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from tightfit.cluster.link import Lost, patience
from tightfit.cluster.membership import Membership
from tightfit.cluster.messages import Edit, Reply, Setup
from tightfit.cluster.placement import Placement, spelled
from tightfit.cluster.session import Answer, Session
from tightfit.cluster.token_history import TokenHistory
from tightfit.errors import BudgetError, TightfitError
from tightfit.kv.paged_cache import KVCapacity, KVUsage
from tightfit.runtime.batch import Batch, BatchResult, IOCounters

T = TypeVar("T")

_MOST_LOSSES = 8  # in one batch, in case it is the batch that kills them
_MOST_EDITS, _WAITING_SECONDS = 2048, 0.25
_MIXED_KERNELS = "The nodes' kernels differ (%s), so the bits depend on the placement. TIGHTFIT_ISA evens that out."

_log = logging.getLogger("tightfit")


class _PendingBatch:
    def __init__(self, edits: list[Edit], batch: Batch | None, land: Callable[[], None]) -> None:
        self.edits, self.batch, self._land = edits, batch, land
        self.answer: Future[Answer] | None = None
        self.outcome: BatchResult | TightfitError | None = None

    def result(self) -> BatchResult:
        while self.outcome is None:
            self._land()
        if isinstance(self.outcome, TightfitError):
            raise self.outcome
        return self.outcome


class PipelineRunner:
    def __init__(
        self, membership: Membership, placement: Placement, capacity: KVCapacity, advance: Callable[[int], None]
    ) -> None:
        """`advance` is told of the tokens that have passed each layer."""
        self._membership, self._placement, self.capacity, self._advance = membership, placement, capacity, advance
        setup: Setup = placement.setup
        self.chunk_tokens, self.max_logits, self.pipeline_depth = setup.chunk_tokens, setup.max_logits, 1
        self._history, self._edits, self._flying = TokenHistory(), list[Edit](), deque[_PendingBatch]()
        self._usage, self._work = dict[int, KVUsage](), IOCounters()
        self._session: Session | None = None
        self._last: Session | None = None
        self._loss: Lost | None = None
        try:
            self._persist(lambda session: None)
        except BaseException:
            self.close()
            raise

    def submit(self, batch: Batch | None) -> _PendingBatch:
        if self._session and self._membership.has_grown():
            self._session = None
        flight, self._edits = _PendingBatch(self._edits, batch, self._land), []
        self._flying.append(flight)
        if self._session:
            flight.answer = self._session.step(flight.edits, batch)
        return flight

    def fork(self, parent: int, child: int) -> None:
        self._edit(Edit("fork", parent, child))

    def truncate(self, sequence: int, length: int) -> None:
        self._edit(Edit("truncate", sequence, length))

    def free(self, sequence: int) -> None:
        self._edit(Edit("free", sequence))

    def usage(self, sequence: int) -> KVUsage:
        """Of a sequence in the last batch."""
        return self._usage.get(sequence, KVUsage())

    def head_rows(self, ids: Sequence[int]) -> NDArray[np.float32]:
        def rows(first: int) -> NDArray[np.float32]:
            return self._persist(lambda on: on.rows(ids[first : first + self.chunk_tokens]).result()[1]["rows"])

        return np.concatenate([rows(first) for first in range(0, len(ids), self.chunk_tokens)])

    def io_counters(self) -> IOCounters:
        return self._work

    def close(self) -> None:
        self._drop(TightfitError("This model is closed."))
        if self._last:
            with suppress(TimeoutError):
                self._last.close().result(2)

    def _edit(self, edit: Edit) -> None:
        """Edits travel with the next batch."""
        self._edits.append(edit)
        if len(self._edits) == _MOST_EDITS:
            self.submit(None)

    def _land(self) -> None:
        flight = self._flying[0]
        try:
            reply, arrays = self._persist(lambda _: (flight.answer or Future[Answer]()).result())
        except TightfitError as error:
            return self._drop(error)
        self._flying.popleft()
        flight.answer, flight.outcome = None, BatchResult(arrays.get("logits"), arrays.get("hidden"))
        self._history.edit(flight.edits)
        self._count(reply)
        if batch := flight.batch:
            self._history.add(batch)
            self._usage = _usage(batch, reply)
            if batch.logits_into is not None:
                batch.logits_into[:] = arrays["logits"]
            first = 0
            for _, into in batch.final_states:
                into[:], first = arrays["finals"][first : first + len(into)], first + len(into)
            self._advance(len(batch.decode) * self._placement.layers)

    def _drop(self, error: TightfitError) -> None:
        """Fails the batches that are under way. The nodes may have run some of them, so their session is over."""
        self._session = None
        while self._flying:
            flight = self._flying.popleft()
            flight.outcome = error
            self._history.edit(flight.edits)
            if flight.answer:
                flight.answer.cancel()

    def _persist(self, work: Callable[[Session], T]) -> T:
        for _ in range(_MOST_LOSSES):
            try:
                return work(self._session or self._renew())
            except Lost as error:
                self._session, self._loss = None, error
                self._membership.lose(error)
                _log.warning("%s Recovering.", error)
        raise TightfitError(f"The cluster has failed {_MOST_LOSSES} times in a row. {self._loss}")

    def _renew(self) -> Session:
        for flight in self._flying:
            if flight.answer:
                flight.answer.cancel()
        # No sequence is replayed that is about to be freed.
        edits = self._flying[0].edits if self._flying else self._edits
        self._history.edit(edits)
        edits.clear()

        before, session = self._last, self._place()
        self._last, self.pipeline_depth = session, session.depth
        if before:
            shares = (f"{spelled(share.layers)} on {share.offer.name}" for share in session.shares)
            _log.warning("The layers are now %s.", ", ".join(shares))
        if len(kernels := {share.offer.instruction_set for share in session.shares}) > 1:
            _log.warning(_MIXED_KERNELS, ", ".join(sorted(kernels)))
        self._count(session.open().result())
        replaying = deque[Future[Answer]]()
        for edits, batch in self._history.replay(self.chunk_tokens):
            replaying.append(session.step(edits, batch))
            if len(replaying) == self.pipeline_depth:
                self._count(replaying.popleft().result()[0])
        for answer in replaying:
            self._count(answer.result()[0])
        for flight in self._flying:
            flight.answer = session.step(flight.edits, flight.batch)
        self._session, self._loss = session, None
        return session

    def _place(self) -> Session:
        """After a loss, it gives nodes as long to come back as it gave that one to answer."""
        deadline, membership = time.monotonic() + patience(), self._membership
        while True:
            try:
                if self._last:
                    membership.gather()
                shares = self._placement.of(membership.offers, fixed=membership.cluster_client.chained)
                return Session(membership, shares, self._placement.setup, self._placement.reply_bytes)
            except (Lost, BudgetError) as error:
                if not self._last:
                    raise
                if time.monotonic() > deadline:
                    causes = dict.fromkeys(str(each) for each in (self._loss, error) if each)
                    raise TightfitError(f"Too few nodes are left to go on. {' '.join(causes)}") from error
            time.sleep(_WAITING_SECONDS)
            membership.has_grown()

    def _count(self, reply: Reply) -> None:
        for tally in reply.tallies:
            self._work = self._work.plus(tally.work)


def _usage(batch: Batch, reply: Reply) -> dict[int, KVUsage]:
    attending, found = sum(tally.attending for tally in reply.tallies), {}
    for number, (sequence, *_) in enumerate(batch.segments):
        if sequence is not None:
            size = sum(tally.usage[number].bytes for tally in reply.tallies)
            bits = sum(tally.usage[number].bits_per_value * tally.attending for tally in reply.tallies)
            found[sequence] = KVUsage(size, bits / attending) if attending else KVUsage(size)
    return found

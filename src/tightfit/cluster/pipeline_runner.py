"""Pipeline parallelism: a `Runner` whose layers are on other machines, and that survives losing them.

It keeps the tokens of every sequence. When a node is lost or joins, the layers are placed again, those tokens are
replayed, each in its own phase, and the batches that were in flight are sent again. The caller sees the same results.
"""

import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NoReturn, TypeVar

import numpy as np
from numpy.typing import NDArray

from tightfit.cluster.client_session import PendingResponse, PipelineSession
from tightfit.cluster.membership import Membership
from tightfit.cluster.messages import Arrays, NodeResponse, SequenceEdit
from tightfit.cluster.node_connection import NodeLostError, heartbeat_timeout
from tightfit.cluster.placement import Placement, format_layers
from tightfit.cluster.startup_log import STARTUP_LOG
from tightfit.cluster.token_history import TokenHistory
from tightfit.errors import BudgetError, TightfitError
from tightfit.kv.paged_cache import KVCapacity, KVUsage
from tightfit.runtime.batch import Batch, BatchResult, IOCounters, PendingResult
from tightfit.runtime.long_sequence import is_long_sequence, split_batch

T = TypeVar("T")

_MAX_ATTEMPTS = 8  # at one batch, in case it is the batch that kills the nodes
_MAX_EDITS_PER_STEP = 2048
_RETRY_SECONDS = 0.25
_CLOSE_TIMEOUT_SECONDS = 2

_log = logging.getLogger("tightfit")


class _PendingBatch:
    """A batch in flight, with the edits that precede it. Both are kept so that they can be sent again."""

    def __init__(self, edits: list[SequenceEdit], batch: Batch | None, finish_oldest: Callable[[], None]) -> None:
        self.edits = edits
        self.batch = batch
        self._finish_oldest = finish_oldest
        self.response: PendingResponse | None = None
        """None until the batch is sent, and again once it has finished."""
        self.outcome: BatchResult | TightfitError | None = None

    def result(self) -> BatchResult:
        while self.outcome is None:
            self._finish_oldest()
        if isinstance(self.outcome, TightfitError):
            raise self.outcome
        return self.outcome


class PipelineRunner:
    """A `Runner` that sends each batch through a cluster's nodes."""

    def __init__(
        self, membership: Membership, placement: Placement, *, capacity: KVCapacity, on_progress: Callable[[int], None]
    ) -> None:
        """Places and loads the layers. `on_progress` gets each finished batch's tokens, times the model's layers."""
        self._membership = membership
        self._placement = placement
        self._on_progress = on_progress
        self.capacity = capacity
        self.chunk_tokens = placement.config.chunk_tokens
        self.max_logits = placement.config.max_logits
        self.pipeline_depth = 1

        self._history = TokenHistory()
        """The sequences as they are after the last finished batch."""
        self._unsent_edits: list[SequenceEdit] = []
        self._in_flight: deque[_PendingBatch] = deque()
        self._kv_usage: dict[int, KVUsage] = {}
        self._io_counters = IOCounters()

        self._session: PipelineSession | None = None
        """None whenever the layers must be placed again."""
        self._latest_session: PipelineSession | None = None
        """The last one that was started, even if it has failed since."""
        self._latest_loss: NodeLostError | None = None
        try:
            self._with_recovery(lambda session: None)  # starts the first session
        except BaseException:
            self.close()
            raise

    def submit(self, batch: Batch | None) -> PendingResult:
        """Sends the edits made since the last call, and then `batch`, if there is one."""
        if batch and batch.embeddings and any(segment.sequence is not None for segment in batch.segments):
            raise TightfitError("A cluster takes embeddings only for stateless segments, since it recovers from ids.")
        if batch and is_long_sequence(batch, self.chunk_tokens):
            return self._run_long_sequence(batch)
        if self._session and self._membership.poll_for_new_nodes():
            self._session = None
        pending = _PendingBatch(self._unsent_edits, batch, self._finish_oldest)
        self._unsent_edits = []
        self._in_flight.append(pending)
        if self._session:
            pending.response = self._session.step(pending.edits, batch)
        return pending

    def fork(self, parent: int, child: int) -> None:
        self._queue_edit(SequenceEdit("fork", parent, child))

    def truncate(self, sequence: int, length: int) -> None:
        self._queue_edit(SequenceEdit("truncate", sequence, length))

    def free(self, sequence: int) -> None:
        self._queue_edit(SequenceEdit("free", sequence))

    def usage(self, sequence: int) -> KVUsage:
        """Returns the KV cache that a sequence uses on all nodes, if it was in the last finished batch."""
        return self._kv_usage.get(sequence, KVUsage())

    def export_sequence(self, sequence: int, length: int) -> NoReturn:
        raise TightfitError("A cluster's sequences cannot be exported.")

    def import_sequence(self, sequence: int, start: int, length: int, parts: object) -> NoReturn:
        raise TightfitError("A sequence cannot be imported into a cluster.")

    def head_rows(self, ids: Sequence[int]) -> NDArray[np.float32]:
        def fetch(chunk: Sequence[int]) -> NDArray[np.float32]:
            _, arrays = self._with_recovery(lambda session: session.head_rows(chunk).result())
            return arrays["rows"]

        starts = range(0, len(ids), self.chunk_tokens)
        return np.concatenate([fetch(ids[start : start + self.chunk_tokens]) for start in starts])

    def io_counters(self) -> IOCounters:
        return self._io_counters

    def close(self) -> None:
        self._fail_in_flight(TightfitError("This model is closed."))
        if self._latest_session:
            with suppress(TimeoutError):
                self._latest_session.close().result(_CLOSE_TIMEOUT_SECONDS)

    def _queue_edit(self, edit: SequenceEdit) -> None:
        """Queues an edit to travel with the next batch, or without one if the message would grow too large."""
        self._unsent_edits.append(edit)
        if len(self._unsent_edits) == _MAX_EDITS_PER_STEP:
            self.submit(None)

    def _run_long_sequence(self, batch: Batch) -> BatchResult:
        """Moves a long sequence from node to node, a piece at a time. If a node is lost, it starts again."""
        self.submit(None).result()  # so that the edits are made, and nothing is in flight

        def run(session: PipelineSession) -> None:
            for boundary in (0, *(stage.layers.stop for stage in session.stages)):
                for piece in split_batch(batch, self.chunk_tokens):
                    response, arrays = session.step([], piece, boundary=boundary).result()
                    self._count_io(response)
                    if boundary == self._placement.layer_count:
                        _copy_outputs(piece, arrays)

        self._with_recovery(run)
        self._on_progress(len(batch.decode) * self._placement.layer_count)
        return BatchResult(logits=None, hidden=None)

    def _finish_oldest(self) -> None:
        """Waits for the oldest batch in flight, and records its outcome."""
        pending = self._in_flight[0]

        def wait(session: PipelineSession) -> tuple[NodeResponse, Arrays]:
            assert pending.response  # starting a session sends every batch in flight
            return pending.response.result()

        try:
            response, arrays = self._with_recovery(wait)
        except TightfitError as error:
            self._fail_in_flight(error)
            return
        self._in_flight.popleft()
        pending.response = None
        pending.outcome = BatchResult(logits=arrays.get("logits"), hidden=arrays.get("hidden"))
        self._history.edit(pending.edits)
        self._count_io(response)
        batch = pending.batch
        if batch:
            self._history.add(batch)
            self._kv_usage = _total_kv_usage(batch, response)
            _copy_outputs(batch, arrays)
            self._on_progress(len(batch.decode) * self._placement.layer_count)

    def _fail_in_flight(self, error: TightfitError) -> None:
        """Fails every batch in flight. The nodes may have run some of them, so the session ends too."""
        self._session = None
        while self._in_flight:
            pending = self._in_flight.popleft()
            pending.outcome = error
            self._history.edit(pending.edits)
            if pending.response:
                pending.response.cancel()

    def _with_recovery(self, work: Callable[[PipelineSession], T]) -> T:
        """Calls `work` with a live session. Whenever a node is lost, it starts a new session and tries again."""
        for _ in range(_MAX_ATTEMPTS):
            try:
                return work(self._session or self._start_session())
            except NodeLostError as error:
                self._session = None
                self._latest_loss = error
                self._membership.mark_lost(error)
                _log.warning("%s Recovering.", error)
        raise TightfitError(f"The cluster has failed {_MAX_ATTEMPTS} times in a row. {self._latest_loss}")

    def _start_session(self) -> PipelineSession:
        """Places and loads the layers, replays every sequence, and sends the batches in flight again."""
        for pending in self._in_flight:
            if pending.response:
                pending.response.cancel()
        # The next edits are applied first, so that no sequence is replayed that is about to be freed.
        next_edits = self._in_flight[0].edits if self._in_flight else self._unsent_edits
        self._history.edit(next_edits)
        next_edits.clear()

        session = self._place_layers()
        is_first = self._latest_session is None
        self._latest_session = session
        self.pipeline_depth = session.pipeline_depth
        _log_placement(session, is_first=is_first)

        started_at = time.monotonic()
        self._count_io(session.open().result())
        if is_first:
            STARTUP_LOG.info("ready, after loading for %.1f s.", time.monotonic() - started_at)
        self._replay_history(session)
        for pending in self._in_flight:
            pending.response = session.step(pending.edits, pending.batch)
        self._session = session
        self._latest_loss = None
        return session

    def _place_layers(self) -> PipelineSession:
        """Returns a session on the nodes that are left. If they are too few, it waits one timeout for others."""
        membership = self._membership
        placement = self._placement
        is_first = self._latest_session is None
        deadline = time.monotonic() + heartbeat_timeout()
        while True:
            try:
                if not is_first:
                    membership.refresh()
                stages = placement.assign(membership.nodes, fixed=membership.cluster_client.is_relay_chain)
                return PipelineSession(
                    membership, stages, config=placement.config, max_response_bytes=placement.max_response_bytes
                )
            except (NodeLostError, BudgetError) as error:
                if is_first:
                    raise
                if time.monotonic() > deadline:
                    causes = str(error)
                    if self._latest_loss and str(self._latest_loss) != causes:
                        causes = f"{self._latest_loss} {causes}"
                    raise TightfitError(f"Too few nodes are left to go on. {causes}") from error
            time.sleep(_RETRY_SECONDS)
            membership.poll_for_new_nodes()  # this is how a lost node is seen to be back

    def _replay_history(self, session: PipelineSession) -> None:
        """Computes every sequence's state again, with the pipeline kept full."""
        replaying: deque[PendingResponse] = deque()
        for edits, batch in self._history.replay(self.chunk_tokens):
            replaying.append(session.step(edits, batch))
            if len(replaying) == self.pipeline_depth:
                self._count_io(replaying.popleft().result()[0])
        for response in replaying:
            self._count_io(response.result()[0])

    def _count_io(self, response: NodeResponse) -> None:
        for stats in response.stats:
            self._io_counters = self._io_counters.plus(stats.io_counters)


def _log_placement(session: PipelineSession, *, is_first: bool) -> None:
    """Says where the layers are. It warns if they have moved, or if the nodes' kernels differ."""
    stages = ", ".join(f"{format_layers(stage.layers)} on {stage.node.name}" for stage in session.stages)
    if is_first:
        STARTUP_LOG.info("loading layers %s.", stages)
    else:
        _log.warning("The layers are now %s.", stages)
    instruction_sets = {stage.node.instruction_set for stage in session.stages}
    if len(instruction_sets) > 1:
        _log.warning(
            "The nodes' kernels differ (%s), so the logits' last bits depend on the placement. "
            "To avoid that, set TIGHTFIT_ISA alike on every node.",
            ", ".join(sorted(instruction_sets)),
        )


def _copy_outputs(batch: Batch, arrays: Arrays) -> None:
    """Copies the last node's arrays into the buffers that the batch's caller gave."""
    if batch.logits_into is not None:
        batch.logits_into[:] = arrays["logits"]
    start = 0
    for _, out in batch.final_states:
        out[:] = arrays["final_states"][start : start + len(out)]
        start += len(out)


def _total_kv_usage(batch: Batch, response: NodeResponse) -> dict[int, KVUsage]:
    """Returns each sequence's KV usage on all nodes: its bytes summed, and its bits averaged over the layers."""
    kv_layers = sum(stats.kv_layers for stats in response.stats)
    totals = {}
    for index, segment in enumerate(batch.segments):
        if segment.sequence is None:
            continue
        total_bytes = sum(stats.kv_usage[index].bytes for stats in response.stats)
        bits = sum(stats.kv_usage[index].bits_per_value * stats.kv_layers for stats in response.stats)
        totals[segment.sequence] = KVUsage(total_bytes, bits / kv_layers) if kv_layers else KVUsage(total_bytes)
    return totals

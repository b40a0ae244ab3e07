"""The client's side of a session: it turns batches into requests, and sends them through the nodes in order."""

import asyncio
import itertools
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress

import numpy as np

from tightfit.cluster.membership import Membership
from tightfit.cluster.messages import (
    Action,
    Arrays,
    CloseAction,
    LmHeadRowsAction,
    NodeRequest,
    NodeResponse,
    OpenAction,
    SequenceEdit,
    SessionConfig,
    StepAction,
)
from tightfit.cluster.node_connection import Transport
from tightfit.cluster.placement import StageAssignment
from tightfit.runtime.batch import Batch

PendingResponse = Future[tuple[NodeResponse, Arrays]]

_CLOSE_TIMEOUT_SECONDS = 1

_session_numbers = itertools.count(1)


class PipelineSession:
    """One placement of the layers, from when its nodes load them until one node is lost. No method blocks."""

    def __init__(
        self,
        membership: Membership,
        stages: Sequence[StageAssignment],
        *,
        config: SessionConfig,
        max_response_bytes: int,
    ) -> None:
        self.stages = stages
        machines = {stage.node.machine for stage in stages}
        self.pipeline_depth = min(config.pipeline_depth, len(machines))
        self._config = config
        self._model_name = membership.model_name
        self._client = membership.cluster_client
        self._transports = self._client.transports([stage.node for stage in stages], max_response_bytes)
        self._number = next(_session_numbers)
        self._serials = itertools.count()

    def open(self) -> Future[NodeResponse]:
        """Has every node load its layers. Workers do so at the same time."""

        async def open_all() -> NodeResponse:
            openings = []
            # A chain of relays has only one transport, and its nodes know their own layers.
            for transport, stage in zip(self._transports, self.stages, strict=False):
                layers = (stage.layers.start, stage.layers.stop)
                action = OpenAction(model=self._model_name, layers=layers, config=self._config)
                openings.append(transport(self._request(action)))
            combined = NodeResponse()
            for response, _ in await asyncio.gather(*openings):
                combined = combined.followed_by(response)
            return combined

        return self._client.run(open_all())

    def step(self, edits: list[SequenceEdit], batch: Batch | None, *, boundary: int | None = None) -> PendingResponse:
        """Sends edits, and then any batch, through all the nodes. See `StepAction` for `boundary`."""
        batch = batch or Batch(segments=[], decode=[])
        step = StepAction(
            serial=next(self._serials),
            edits=edits,
            segments=list(batch.segments),
            logits_for=list(batch.logits_for),
            final_spans=[(start, start + len(out)) for start, out in batch.final_states],
            want_hidden=batch.want_hidden,
            tentative=list(batch.tentative),
            mask=list(batch.mask),
            boundary=boundary,
        )
        arrays = {"ids": np.array(batch.token_ids, np.uint32), "decode": np.array(batch.decode, np.bool_)}
        if batch.embeddings:
            arrays["embeddings"] = np.ascontiguousarray(batch.embeddings.table, np.float32)
            arrays["embedding_rows"] = np.array(batch.embeddings.rows, np.uint32)
        return self._client.run(_send_through(self._transports, self._request(step), arrays))

    def head_rows(self, ids: Sequence[int]) -> PendingResponse:
        """Asks the last node for rows of the language-model head."""
        arrays = {"ids": np.array(ids, np.uint32)}
        return self._client.run(_send_through(self._transports[-1:], self._request(LmHeadRowsAction()), arrays))

    def close(self) -> Future[None]:
        """Tells the nodes that the session is over, so that the next client need not wait. Failures are ignored."""

        async def close_all() -> None:
            closings = [transport(self._request(CloseAction())) for transport in self._transports]
            with suppress(TimeoutError):
                await asyncio.wait_for(asyncio.gather(*closings, return_exceptions=True), _CLOSE_TIMEOUT_SECONDS)

        return self._client.run(close_all())

    def _request(self, action: Action) -> NodeRequest:
        return NodeRequest(client=self._client.client_id, session=self._number, action=action)


async def _send_through(
    transports: Sequence[Transport], request: NodeRequest, arrays: Arrays
) -> tuple[NodeResponse, Arrays]:
    """Sends a request to each node in turn, with the arrays that the node before it returned."""
    combined = NodeResponse()
    for transport in transports:
        response, arrays = await transport(request, arrays)
        combined = combined.followed_by(response)
    return combined, arrays

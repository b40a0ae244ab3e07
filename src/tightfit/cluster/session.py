"""One placement of the layers, from when its nodes are opened until one of them is lost."""

import asyncio
import itertools
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress

import numpy as np

from tightfit.cluster.link import Link
from tightfit.cluster.membership import Membership
from tightfit.cluster.messages import Action, Arrays, Call, Close, Edit, Open, Reply, Rows, Setup, Step
from tightfit.cluster.placement import Share
from tightfit.runtime.batch import Batch

Answer = tuple[Reply, Arrays]

_CLOSING_SECONDS = 1
_numbers = itertools.count(1)


class Session:
    def __init__(self, membership: Membership, shares: Sequence[Share], setup: Setup, most_bytes: int) -> None:
        self.shares, self._setup, self._membership, self._run = shares, setup, membership, membership.cluster_client.run
        self.depth = min(setup.depth, len({share.offer.machine for share in shares}))
        self._links = membership.cluster_client.route([share.offer for share in shares], most_bytes)
        self._number, self._serials = next(_numbers), itertools.count()

    def open(self) -> Future[Reply]:
        """All the nodes load at once."""

        async def every() -> Reply:
            spans = ((share.layers.start, share.layers.stop) for share in self.shares)
            calls = (self._call(Open(model=self._membership.naming, layers=span, setup=self._setup)) for span in spans)
            answers = await asyncio.gather(*(link(call) for link, call in zip(self._links, calls, strict=False)))
            return Reply(tallies=[tally for reply, _ in answers for tally in reply.tallies])

        return self._run(every())

    def step(self, edits: list[Edit], batch: Batch | None) -> Future[Answer]:
        batch = batch or Batch([], [])
        step = Step(
            serial=next(self._serials),
            edits=edits,
            segments=list(batch.segments),
            logits_for=list(batch.logits_for),
            finals=[(first, first + len(into)) for first, into in batch.final_states],
            want_hidden=batch.want_hidden,
            tentative=list(batch.tentative),
        )
        arrays = {"ids": np.array(batch.token_ids, np.uint32), "decode": np.array(batch.decode, np.bool_)}
        return self._run(_through(self._links, self._call(step), arrays))

    def rows(self, ids: Sequence[int]) -> Future[Answer]:
        return self._run(_through(self._links[-1:], self._call(Rows()), {"ids": np.array(ids, np.uint32)}))

    def close(self) -> Future[None]:
        """So that the next client need not wait."""

        async def every() -> None:
            with suppress(TimeoutError):
                closing = asyncio.gather(*(link(self._call(Close())) for link in self._links), return_exceptions=True)
                await asyncio.wait_for(closing, _CLOSING_SECONDS)

        return self._run(every())

    def _call(self, action: Action) -> Call:
        return Call(client=self._membership.cluster_client.client, session=self._number, action=action)


async def _through(links: Sequence[Link], call: Call, arrays: Arrays) -> Answer:
    replies = Reply()
    for link in links:
        reply, arrays = await link(call, arrays)
        replies = replies.then(reply)
    return replies, arrays

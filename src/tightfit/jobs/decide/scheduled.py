"""One record through the scheduler, beside whatever else is running. Its paths share their state as any prompts do."""

from collections import deque
from itertools import accumulate, chain

import numpy as np

from tightfit.errors import TightfitError
from tightfit.jobs.decide.case import DecisionCase, HeadRows
from tightfit.runtime.block_manager import page_marks
from tightfit.runtime.request import SOLE_OWNER, CacheOwner, Request
from tightfit.runtime.scheduler import Scheduler

AT_ONCE = 8
"""Paths that are requests at a time, since each has a copy of the state's tokens."""


class ScheduledDecision:
    def __init__(self, case: DecisionCase, width: int, owner: CacheOwner = SOLE_OWNER) -> None:
        self.case, self._width, self._owner = case, width, owner
        self.requests: dict[Request, int] = {}
        """Those under way, with the numbers of their paths."""
        self._later = deque(enumerate(case.paths))

    @property
    def done(self) -> bool:
        return not self.requests and not self._later

    def feed(self, scheduler: Scheduler) -> None:
        while self._later and len(self.requests) < AT_ONCE:
            number, path = self._later.popleft()
            request = Request(
                list(chain(*path.pieces)),
                states_out=np.empty((path.wanted, self._width), np.float32),
                use_prefix_cache=path.wanted < path.tokens,
                snapshot_lengths={*accumulate(map(len, path.pieces[1:-1]), initial=len(path.pieces[0]))}
                - {path.tokens},
                owner=self._owner,
            )
            if number == 0 and self._owner is not SOLE_OWNER:  # so that a later call can reuse the state's pages
                request.snapshot_lengths |= page_marks(request.snapshot_lengths)
            self.requests[request] = number
            scheduler.add(request)

    def collect(self, head: HeadRows) -> None:
        for request in [request for request in self.requests if request.finish_reason]:
            if request.error:
                raise request.error
            if request.remaining_tokens:
                raise TightfitError("This decision was cut off by an earlier error.")
            assert request.states_out is not None
            self.case.take(self.requests.pop(request), request.states_out, head)

    def cancel(self) -> None:
        for request in self.requests:
            request.finish_reason = request.finish_reason or "cancelled"

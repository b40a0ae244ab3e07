"""One record through the scheduler, beside whatever else is running. Its paths share their state as any prompts do."""

from collections import deque
from itertools import accumulate, chain

import numpy as np

from tightfit.base.errors import TightfitError
from tightfit.decide.case import Case, HeadRows
from tightfit.engine.request import SOLE_OWNER, Owner, Request
from tightfit.engine.scheduler import Scheduler
from tightfit.engine.sequences import page_marks

AT_ONCE = 8
"""Paths that are requests at a time, since each has a copy of the state's tokens."""


class Deciding:
    def __init__(self, case: Case, width: int, owner: Owner = SOLE_OWNER) -> None:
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
                states=np.empty((path.wanted, self._width), np.float32),
                shares=path.wanted < path.tokens,
                marks={*accumulate(map(len, path.pieces[1:-1]), initial=len(path.pieces[0]))} - {path.tokens},
                owner=self._owner,
            )
            if number == 0 and self._owner is not SOLE_OWNER:  # so that a later call can reuse the state's pages
                request.marks |= page_marks(request.marks)
            self.requests[request] = number
            scheduler.add(request)

    def collect(self, head: HeadRows) -> None:
        for request in [request for request in self.requests if request.finish_reason]:
            if request.error:
                raise request.error
            if request.left:
                raise TightfitError("This decision was cut off by an earlier error.")
            assert request.states is not None
            self.case.take(self.requests.pop(request), request.states, head)

    def cancel(self) -> None:
        for request in self.requests:
            request.finish_reason = request.finish_reason or "cancelled"

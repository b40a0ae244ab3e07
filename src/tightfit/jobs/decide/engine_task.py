"""Decides one record on a running engine, beside whatever else it is doing.

Each of the record's prompts becomes a request. Causal ones share the state's tokens through the prefix cache.
"""

from collections import deque
from collections.abc import Iterable
from itertools import accumulate, chain

import numpy as np

from tightfit.engine.task import HeadRows, Task, raise_if_failed
from tightfit.jobs.decide.interfaces import DecisionCase, PromptPath
from tightfit.jobs.decide.questions import Decision
from tightfit.runtime.block_manager import page_aligned_lengths
from tightfit.runtime.request import SOLE_OWNER, CacheOwner, Request
from tightfit.runtime.scheduler import Scheduler

_MAX_REQUESTS = 8  # how many are scheduled at once, since each has its own copy of the state's token ids
_TOKENS_PER_PATH = 100  # a path's own objects take as much memory as this many token ids


class DecisionTask(Task):
    """An engine task that decides one record. Its `decision` is set once the task is done."""

    decision: Decision

    def __init__(self, case: DecisionCase, *, hidden_size: int, owner: CacheOwner = SOLE_OWNER) -> None:
        super().__init__()
        self._case = case
        self._hidden_size = hidden_size
        self._owner = owner
        self._unscheduled = deque(enumerate(case.paths))
        self._path_numbers: dict[Request, int] = {}

    @property
    def requests(self) -> Iterable[Request]:
        return self._path_numbers

    @property
    def held_tokens(self) -> int:
        """The most token ids that it holds at once: those of its tree, and a copy of each prompt that is scheduled."""
        paths = self._case.paths
        tree_tokens = {id(piece): len(piece) for path in paths for piece in path.pieces}
        scheduled_tokens = min(len(paths), _MAX_REQUESTS) * max(path.tokens for path in paths)
        return sum(tree_tokens.values()) + len(paths) * _TOKENS_PER_PATH + scheduled_tokens

    @property
    def loan_bytes(self) -> int:
        state_bytes = sum(request.states_out.nbytes for request in self.requests if request.states_out is not None)
        return state_bytes + self._case.working_bytes

    def token_counts(self) -> dict[str, int]:
        return {"prompt_tokens": self.decision.input_tokens} if self.is_delivered else {}

    def before_step(self, scheduler: Scheduler) -> None:
        while self._unscheduled and len(self._path_numbers) < _MAX_REQUESTS:
            number, path = self._unscheduled.popleft()
            request = self._request_for(path)
            if number == 0 and self._owner is not SOLE_OWNER:  # so that a later call can reuse the state's pages
                request.snapshot_lengths |= page_aligned_lengths(request.snapshot_lengths)
            self._path_numbers[request] = number
            scheduler.add(request)

    def after_step(self, head_rows: HeadRows) -> bool:
        for request in [request for request in self._path_numbers if request.finish_reason]:
            raise_if_failed(request)
            assert request.states_out is not None
            self._case.add_states(self._path_numbers.pop(request), request.states_out, head_rows)
        if self._path_numbers or self._unscheduled:
            return False
        self.decision = self._case.decision()
        return True

    def _request_for(self, path: PromptPath) -> Request:
        states = np.empty((path.output_tokens, self._hidden_size), np.float32)
        if path.mask:
            prompt = path.masked_prompt()
            return Request(prompt.token_ids, masked_prompt=prompt, states_out=states, owner=self._owner)
        branch_points = set(accumulate(map(len, path.pieces))) - {path.tokens}
        return Request(
            list(chain(*path.pieces)),
            states_out=states,
            use_prefix_cache=path.output_tokens < path.tokens,
            snapshot_lengths=branch_points,
            owner=self._owner,
        )

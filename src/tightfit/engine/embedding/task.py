"""The task of embedding some texts."""

from array import array
from collections import deque
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from tightfit.engine.embedding.embedder import MAX_REQUESTS, MAX_STATE_ROWS, REQUEST_BYTES
from tightfit.engine.embedding.pooler import Floats
from tightfit.engine.engine import Engine
from tightfit.engine.task import HeadRows, Task, raise_if_failed
from tightfit.runtime.request import Request
from tightfit.runtime.scheduler import Scheduler

_ARRAY_BYTES = 96


class EmbeddingTask(Task):
    """Gives the scheduler about one batch of texts at a time, and pools the hidden states of each that has run."""

    def __init__(
        self,
        engine: Engine,
        texts: Sequence["array[int]"],
        *,
        on_embedding: Callable[[Floats], object],
        prompt_tokens: int = 0,
        dimensions: int | None = None,
    ) -> None:
        """`on_embedding` gets each text's vector in order, on the engine's thread. See `Pooler` for the options."""
        super().__init__()
        self.engine = engine
        self.tokens = sum(map(len, texts))
        self.held_bytes = sum(map(queued_bytes, texts))
        """The memory of its texts' ids."""
        self._embedder = engine.planner.require_embedder()
        self._unscheduled = deque(texts)
        self._scheduled: deque[Request] = deque()
        self._on_embedding = on_embedding
        self._prompt_tokens = prompt_tokens
        self._dimensions = dimensions

    @property
    def requests(self) -> Iterable[Request]:
        return self._scheduled

    @property
    def loan_bytes(self) -> int:
        return self.held_bytes + sum(_states(request).nbytes + REQUEST_BYTES for request in self._scheduled)

    def token_counts(self) -> dict[str, int]:
        return {"prompt_tokens": self.tokens} if self.is_delivered else {}

    def before_step(self, scheduler: Scheduler) -> None:
        """Adds texts until the tasks together fill a batch. Each gets an equal share, so a large one holds up none."""
        tasks = [task for task in self.engine.tasks if isinstance(task, EmbeddingTask)]
        requests = [request for task in tasks for request in task.requests]
        count = len(requests)
        tokens = sum(request.prompt_tokens for request in requests)
        rows = sum(len(_states(request)) for request in requests)
        own_tokens = sum(request.prompt_tokens for request in self._scheduled)
        max_tokens = scheduler.step_tokens

        while self._unscheduled and own_tokens * len(tasks) < max_tokens:
            ids = self._unscheduled[0]
            own_rows = len(ids) if self._embedder.pooler.needs_all_states else 1
            fits_batch = tokens + len(ids) <= max_tokens
            fits_reserve = rows + own_rows <= MAX_STATE_ROWS and count < MAX_REQUESTS
            if (own_tokens and not fits_batch) or (count and not fits_reserve):
                return
            request = Request(ids, states_out=np.empty((own_rows, self._embedder.hidden_size), np.float32))
            self._scheduled.append(request)
            self._unscheduled.popleft()
            scheduler.add(request)
            count += 1
            tokens += len(ids)
            own_tokens += len(ids)
            rows += own_rows

    def after_step(self, head_rows: HeadRows) -> bool:
        while self._scheduled and self._scheduled[0].finish_reason:
            request = self._scheduled.popleft()
            raise_if_failed(request)
            vector = self._embedder.pooler(
                _states(request), prompt_tokens=self._prompt_tokens, dimensions=self._dimensions
            )
            self._on_embedding(vector)
        return not self._scheduled and not self._unscheduled


def queued_bytes(ids: "array[int]") -> int:
    """Returns what a text's ids take while they wait."""
    return _ARRAY_BYTES + len(ids) * ids.itemsize


def _states(request: Request) -> Floats:
    assert request.states_out is not None
    return request.states_out

"""The scheduler of an encoder, whose prompts each run whole and leave no state behind."""

from collections import deque
from itertools import accumulate, chain

from tightfit.runtime.batch import Batch, Segment
from tightfit.runtime.request import Request
from tightfit.runtime.scheduler import Scheduler


class EncoderScheduler(Scheduler):
    """Runs requests for hidden states in their order of arrival, as many in each batch as it holds."""

    def step(self) -> bool:
        self._drop_finished()
        requests = self._next_requests()
        if not requests:
            return False
        try:
            self._runner.submit(_build_batch(requests)).result()
        except Exception as error:
            for request in requests:
                request.fail(error)
        for request in requests:
            request.finish_reason = request.finish_reason or "length"
        self._drop_finished()
        return True

    def _drop_finished(self) -> None:
        self.waiting = deque(request for request in self.waiting if not request.finish_reason)

    def _next_requests(self) -> list[Request]:
        requests: list[Request] = []
        tokens = 0
        for request in self.waiting:
            tokens += request.prompt_tokens
            if requests and tokens > self.step_tokens:
                break
            requests.append(request)
        return requests


def _build_batch(requests: list[Request]) -> Batch:
    token_ids = list(chain.from_iterable(request.tokens for request in requests))
    final_states = []
    for request, end in zip(requests, accumulate(request.prompt_tokens for request in requests), strict=True):
        if request.states_out is not None:
            final_states.append((end - len(request.states_out), request.states_out))
    return Batch(
        segments=[Segment(sequence=None, position=0, tokens=request.prompt_tokens) for request in requests],
        decode=[False] * len(token_ids),
        token_ids=token_ids,
        final_states=final_states,
    )

"""Sources of guesses at the next tokens. A wrong guess costs time, and can change no answer."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from tightfit.runtime.batch import Runner
from tightfit.runtime.request import Request
from tightfit.runtime.scheduler import Scheduler
from tightfit.runtime.speculation.speculator import GRADES, DraftToken

_LOOKED_BACK, _LONGEST_MATCH = 32768, 8
_FEW_TOKENS = 16  # that the decode kernels take faster than the prefill ones


class NgramProposer:
    """Guesses that the text goes on as it did the last time that it ended like this."""

    def __init__(self) -> None:
        self._texts: dict[Request, NDArray[np.int32]] = {}

    def guess(self, requests: Sequence[Request], most: int) -> list[DraftToken | None]:
        return [self._guess(request) for request in requests]

    def stop(self) -> None:
        self._texts.clear()

    def _guess(self, request: Request) -> DraftToken | None:
        text = self._texts.setdefault(request, np.array(request.tokens[-_LOOKED_BACK:], np.int32))
        after, length = np.arange(1, len(text)), 0  # the places that follow a match of that length
        while length < _LONGEST_MATCH:
            longer = after[after > length]
            longer = longer[text[longer - length - 1] == text[len(text) - length - 1]]
            if not len(longer):
                break
            after, length = longer, length + 1
        if not length:
            return None
        self._texts[request] = np.append(text, token := text[after[-1]])
        return DraftToken(int(token), length.bit_length() - 1)


class DraftModelProposer:
    """Guesses by generating. Its scheduler finds what it has computed of a text before, as it does for any prompt."""

    def __init__(self, runner: Runner, vocabulary: int, target_vocabulary: int) -> None:
        """`vocabulary` counts the ids that both models have, and `target_vocabulary` those of the larger model."""
        self._scheduler, self._vocabulary, self._target_vocabulary = Scheduler(runner), vocabulary, target_vocabulary
        self._own: dict[Request, Request] = {}
        self._guesses: dict[Request, DraftToken] = {}

    def guess(self, requests: Sequence[Request], most: int) -> list[DraftToken | None]:
        for request in requests:
            if request not in self._own:
                self._start(request, most)
        self._guesses.clear()
        while True:
            for request, own in self._own.items():
                own.paused = request not in requests or request in self._guesses
            if len(self._guesses) == len(requests) or not self._scheduler.step():
                break
        for request, own in self._own.items():
            if own.error:
                request.fail(own.error)
        return [self._guesses.get(request) for request in requests]

    def stop(self) -> None:
        for own in self._own.values():
            own.finish_reason = own.finish_reason or "cancelled"
        self._own.clear()

    def _start(self, request: Request, most: int) -> None:
        ids = np.minimum(request.tokens, self._vocabulary - 1).tolist()
        most = min(most, request.prompt_tokens + request.max_tokens - len(ids))
        own = Request(
            ids,
            most,
            partial(self._choose, request),
            use_prefix_cache=True,
            snapshot_lengths={len(ids)},
            system_tokens=request.system_tokens,
        )
        own.owner = request.owner
        own.decode_start = max(request.prompt_tokens, len(ids) - _FEW_TOKENS)
        self._scheduler.add(self._own.setdefault(request, own))

    def _choose(self, request: Request, logits: NDArray[np.float32], history: Sequence[int], _: int) -> int:
        """With the request's own noise, so that a draft which is near the model samples the same token."""
        assert request.sampler
        # The sampler may name any id of the target's, as in a bias. The draft never guesses one that it lacks.
        missing = self._target_vocabulary - self._vocabulary
        logits = np.pad(logits[: self._vocabulary], (0, missing), constant_values=-np.inf)
        token = request.sampler(logits, history, request.prompt_tokens)
        chance = 1 / np.exp(np.minimum(logits - logits[token], 30)).sum()
        self._guesses[request] = DraftToken(token, min(GRADES - 1, int(GRADES * chance)))
        return token

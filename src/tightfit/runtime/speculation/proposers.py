"""The proposers of draft tokens: n-gram lookup, and a draft model. A wrong draft costs time, but changes no answer."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from tightfit.runtime.batch import Runner
from tightfit.runtime.request import Request
from tightfit.runtime.scheduler import Scheduler
from tightfit.runtime.speculation.speculator import CONFIDENCE_LEVELS, DraftToken

_LOOKUP_WINDOW = 32768  # the latest tokens, in which n-grams are looked up
_MAX_NGRAM = 8
_MAX_DECODED_TOKENS = 16  # so few new tokens run faster through the decode kernels than through the prefill ones
_MAX_LOGIT_GAP = 30  # so that its exponential cannot overflow


class NgramProposer:
    """Proposes the token that followed the latest earlier occurrence of the text's longest matching suffix."""

    def __init__(self) -> None:
        self._texts: dict[Request, NDArray[np.int32]] = {}  # each request's tokens, with its draft so far

    def propose(self, requests: Sequence[Request], max_tokens: int) -> list[DraftToken | None]:
        return [self._propose_for(request) for request in requests]

    def reset(self) -> None:
        self._texts.clear()

    def _propose_for(self, request: Request) -> DraftToken | None:
        if request not in self._texts:
            self._texts[request] = np.array(request.tokens[-_LOOKUP_WINDOW:], np.int32)
        text = self._texts[request]

        match_length = 0
        match_ends = np.arange(1, len(text))  # the positions that follow a match of that length
        while match_length < _MAX_NGRAM:
            candidates = match_ends[match_ends > match_length]
            previous_token = text[len(text) - match_length - 1]
            longer_ends = candidates[text[candidates - match_length - 1] == previous_token]
            if not len(longer_ends):
                break
            match_ends = longer_ends
            match_length += 1
        if not match_length:
            return None

        token = text[match_ends[-1]]
        self._texts[request] = np.append(text, token)
        confidence = match_length.bit_length() - 1  # one level for each doubling of the match
        return DraftToken(int(token), confidence)


class DraftModelProposer:
    """Proposes the tokens that a small model generates.

    Each draft is a new request to that model's own scheduler, whose prefix cache holds the text from the draft before.
    """

    def __init__(self, runner: Runner, shared_vocab_size: int, target_vocab_size: int) -> None:
        """`shared_vocab_size` counts the ids that both models have, and `target_vocab_size` the target model's."""
        self._scheduler = Scheduler(runner)
        self._shared_vocab_size = shared_vocab_size
        self._target_vocab_size = target_vocab_size
        self._draft_requests: dict[Request, Request] = {}  # by the target model's request
        self._proposals: dict[Request, DraftToken] = {}

    def propose(self, requests: Sequence[Request], max_tokens: int) -> list[DraftToken | None]:
        for request in requests:
            if request not in self._draft_requests:
                self._start_draft(request, max_tokens)
        self._proposals.clear()
        while True:
            for request, draft_request in self._draft_requests.items():
                draft_request.paused = request not in requests or request in self._proposals
            if len(self._proposals) == len(requests) or not self._scheduler.step():
                break
        for request, draft_request in self._draft_requests.items():
            if draft_request.error:
                request.fail(draft_request.error)
        return [self._proposals.get(request) for request in requests]

    def reset(self) -> None:
        for draft_request in self._draft_requests.values():
            draft_request.cancel()
        self._draft_requests.clear()

    def _start_draft(self, request: Request, max_tokens: int) -> None:
        ids = np.minimum(request.tokens, self._shared_vocab_size - 1).tolist()
        draft_request = Request(
            ids,
            max_tokens=min(max_tokens, request.max_tokens - request.generated_tokens),
            select_token=partial(self._select_token, request),
            use_prefix_cache=True,
            snapshot_lengths={len(ids)},
            system_tokens=request.system_tokens,
            owner=request.owner,
        )
        draft_request.decode_start = max(request.prompt_tokens, len(ids) - _MAX_DECODED_TOKENS)
        self._draft_requests[request] = draft_request
        self._scheduler.add(draft_request)

    def _select_token(self, request: Request, logits: NDArray[np.float32], tokens: Sequence[int], _: int) -> int:
        # The sampler may name any id of the target's, as in a bias. The draft model never proposes one that it lacks.
        missing_ids = self._target_vocab_size - self._shared_vocab_size
        logits = np.pad(logits[: self._shared_vocab_size], (0, missing_ids), constant_values=-np.inf)
        self._proposals[request] = sample_draft_token(request, logits, tokens)
        return self._proposals[request].token


def sample_draft_token(request: Request, logits: NDArray[np.float32], tokens: Sequence[int]) -> DraftToken:
    """Samples with the request's own noise, so that a draft that is near the target picks the same token."""
    assert request.sampler
    token = request.sampler(logits, tokens, request.prompt_tokens)
    probability = 1 / np.exp(np.minimum(logits - logits[token], _MAX_LOGIT_GAP)).sum()
    return DraftToken(token, confidence=min(CONFIDENCE_LEVELS - 1, int(CONFIDENCE_LEVELS * probability)))

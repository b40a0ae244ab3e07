"""An answer: token by token as it is made, and whole once it has ended."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tightfit.errors import TightfitError
from tightfit.ops import Gpu
from tightfit.platform import process
from tightfit.runtime.batch import IOCounters
from tightfit.runtime.request import Request
from tightfit.text.detokenizer import Detokenizer


@dataclass(frozen=True)
class Token:
    id: int
    text: str
    """May be empty while a character or a stop string is incomplete. Joined, the texts are the answer."""


@dataclass(frozen=True)
class Stats:
    prompt_tokens: int
    cached_tokens: int
    """Of the prompt's, those that an earlier turn had already computed."""
    generated_tokens: int
    prefill_tokens_per_s: float
    decode_tokens_per_s: float
    peak_memory_bytes: int
    """Of the whole process, since it began."""
    peak_gpu_memory_bytes: int | None
    """Likewise: torch's peak, and what is set aside for the driver. None without an NVIDIA card."""
    bytes_read: int
    """Weights read for this answer. The model's first also counts what loading read."""
    bytes_fetched: int
    """Weights that came over the network, counted likewise."""
    expert_hit_rate: float | None
    """None for a model without experts."""
    kv_bytes: int
    """What this sequence's cache held at the end, with any recurrent state."""
    kv_bits_per_value: float
    """Of the pages that have left the exact window, with their scales and means."""
    drafted_tokens: int
    accepted_tokens: int
    """Guesses that were checked, and those of them that were right."""


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list[int]
    """Without the token that ended the answer."""
    finish_reason: str
    """`stop` at an end token or a stop string, `length` at `max_tokens` or a full context."""
    stats: Stats


class Stream(Iterator[Token]):
    """An iterator of tokens. Dropping or closing it ends the answer."""

    def __init__(
        self, request: Request, detokenizer: Detokenizer, advance: Callable[[Request, int], IOCounters], gpu: Gpu | None
    ) -> None:
        """`advance` works until the request has more than a number of tokens, or has ended."""
        self._request, self._detokenizer, self._advance, self._gpu = request, detokenizer, advance, gpu
        self._made: list[Token] = []
        self._seconds: list[float] = []  # of each step: the prompt's, then the sampled tokens'
        self._decoded = 0  # in those later steps
        self._work = IOCounters()
        self._ahead: int | None = None
        self._ended = False

    def __next__(self) -> Token:
        id = None if self._ended else self._take()
        if id is None:
            self.close()
            raise StopIteration
        text = self._detokenizer.add(id)
        # Text that is held back has to come out with the last token, so look whether this is the last.
        if self._detokenizer.holding:
            self._ahead = self._fetch(len(self._made) + 1)
            if self._ahead is None:
                text += self._detokenizer.finish()
        self._made.append(Token(id, text))
        if self._detokenizer.stopped:
            self._request.finish_reason, self._ended = "stop", True
        return self._made[-1]

    def close(self) -> None:
        self._ended = True
        self._request.finish_reason = self._request.finish_reason or "cancelled"

    __del__ = close

    def completion(self) -> Completion:
        """The whole answer, made now as far as it has not been."""
        for _ in self:
            pass
        request, work = self._request, self._work
        first, later = sum(self._seconds[:1]), self._seconds[1:]
        asked = work.expert_hits + work.expert_misses
        stats = Stats(
            prompt_tokens=request.prompt_tokens,
            cached_tokens=request.cached_tokens,
            generated_tokens=len(self._made),
            prefill_tokens_per_s=(request.prompt_tokens - request.cached_tokens) / first if first else 0.0,
            decode_tokens_per_s=self._decoded / sum(later) if later else 0.0,
            peak_memory_bytes=process.peak_resident_bytes(),
            peak_gpu_memory_bytes=self._gpu.peak_bytes() if self._gpu else None,
            bytes_read=work.bytes_read,
            bytes_fetched=work.bytes_fetched,
            expert_hit_rate=work.expert_hits / asked if asked else None,
            kv_bytes=request.kv_usage.bytes,
            kv_bits_per_value=request.kv_usage.bits_per_value,
            drafted_tokens=request.drafted_tokens,
            accepted_tokens=request.accepted_tokens,
        )
        text = "".join(token.text for token in self._made)
        return Completion(text, [token.id for token in self._made], str(request.finish_reason), stats)

    def _take(self) -> int | None:
        ahead, self._ahead = self._ahead, None
        return self._fetch(len(self._made)) if ahead is None else ahead

    def _fetch(self, index: int) -> int | None:
        """The answer's token at `index`, or None if it ends before that."""
        request = self._request
        position = request.prompt_tokens + index
        if position >= len(request.tokens) and not request.finish_reason:
            start, accepted = time.perf_counter(), request.accepted_tokens
            work = self._advance(request, position)
            self._decoded += bool(self._seconds) + request.accepted_tokens - accepted
            self._seconds.append(time.perf_counter() - start)
            self._work = self._work.plus(work)
        if position < len(request.tokens):
            return request.tokens[position]
        if request.finish_reason == "cancelled":
            raise request.error or TightfitError("This answer was cut off by an earlier error.")
        return None

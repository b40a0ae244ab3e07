"""From logits to a token.

Sampling adds Gumbel noise and takes the largest. The noise is a hash of the seed, the position and the token, so an
answer depends on nothing else: not on batching, and not on what was drawn before.
"""

import math
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tightfit import ops
from tightfit.errors import TightfitError

_OUT_OF_REACH = 41.0  # the noise spans less than this, so a token so far below the best cannot win
_MIN_LOGPROB = -9999.0
_MASK = (1 << 64) - 1


@dataclass(frozen=True)
class Sampler:
    """Samples a token. Biases and penalties come first, and then the filters in the order of these fields."""

    repetition_penalty: float = 1.0
    temperature: float = 0.7
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = field(default_factory=lambda: int.from_bytes(os.urandom(8)))
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    """As OpenAI defines them: taken off a logit if its token is in the answer, and for each time that it is."""
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    repeat_last_n: int | None = None
    """How many of the latest tokens `repetition_penalty` looks at. None means all."""
    banned: Sequence[Sequence[int]] = ()
    """Runs of tokens that the answer may not hold."""
    min_tokens: int = 0
    stop_ids: Collection[int] = ()
    """Tokens that are banned until the answer has `min_tokens`."""

    def __call__(self, logits: NDArray[np.float32], history: Sequence[int], prompt_tokens: int = 0) -> int:
        """The token to follow `history`. It may overwrite `logits` [vocabulary]."""
        if self.logit_bias:
            logits[list(self.logit_bias)] += list(self.logit_bias.values())
        if (self.presence_penalty or self.frequency_penalty) and len(history) > prompt_tokens:
            used, counts = np.unique(history[prompt_tokens:], return_counts=True)
            logits[used] -= self.presence_penalty + self.frequency_penalty * counts
        if self.repetition_penalty != 1 and self.repeat_last_n != 0:
            recent = history if self.repeat_last_n is None else history[-self.repeat_last_n :]
            seen = logits[recent]
            logits[recent] = np.where(seen > 0, seen / self.repetition_penalty, seen * self.repetition_penalty)
        if banned := [id for id in self._banned_next(history, prompt_tokens) if 0 <= id < len(logits)]:
            logits[banned] = -np.inf
            if logits.max() == -np.inf:
                raise TightfitError("No token can continue the answer: all that are allowed here are also banned.")
        best = int(logits.argmax())  # which finds a NaN first
        if not math.isfinite(logits[best]):
            raise TightfitError("The model's logits are not finite. Its weights are probably damaged.")
        if self.temperature < 1e-6:
            return best
        return ops.draw(*self.scores(logits, best), int(self.seed) & _MASK, len(history))

    def _banned_next(self, history: Sequence[int], prompt_tokens: int) -> Iterator[int]:
        """Yields the tokens that would complete a banned run, or end the answer too soon."""
        answered = len(history) - prompt_tokens
        if answered < self.min_tokens:
            yield from self.stop_ids
        for run in self.banned:
            begun = len(run) - 1
            if 0 <= begun <= answered and all(run[at] == history[at - begun] for at in range(begun)):
                yield run[-1]

    def scores(self, logits: NDArray[np.float32], best: int) -> tuple[NDArray[np.float32], float]:
        """Log-probabilities less the best one's, and the least that passes the filters."""
        scores = (logits - logits[best]) / np.float32(self.temperature)
        floor = -_OUT_OF_REACH
        if 0 < self.top_k < len(scores):
            floor = max(floor, float(np.partition(scores, -self.top_k)[-self.top_k]))
        if self.top_p < 1:
            falling = np.sort(scores[scores >= floor])[::-1]
            mass = np.exp(falling).cumsum(dtype=np.float64)
            floor = float(falling[np.searchsorted(mass, self.top_p * mass[-1])])
        if self.min_p:
            floor = max(floor, math.log(self.min_p))
        return scores, floor


class TokenLogprobs(NamedTuple):
    """The model's own log-probabilities, before any penalty, temperature or grammar."""

    ids: NDArray[np.intp]
    """The token that was chosen, then the likeliest ones in order."""
    logprobs: NDArray[np.float32]

    def pairs(self) -> list[tuple[int, float]]:
        """Returns each id with its log-probability, which is finite so that JSON can hold it."""
        return list(zip(self.ids.tolist(), self.logprobs.clip(_MIN_LOGPROB).tolist(), strict=True))


def token_logprobs(logits: NDArray[np.float32], chosen: int, alternatives: int) -> TokenLogprobs:
    count = min(alternatives, len(logits))
    best = np.sort(np.argpartition(logits, -count)[-count:]) if count else np.zeros(0, np.intp)
    ids, shifted = np.append(chosen, best[np.argsort(-logits[best], kind="stable")]), logits - logits.max()
    return TokenLogprobs(ids, shifted[ids] - np.log(np.exp(shifted).sum()))

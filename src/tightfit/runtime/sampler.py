"""The sampler, which picks a token from logits, and the logprobs that are reported with that token.

Sampling adds Gumbel noise to the logits and takes the largest. The noise is a hash of the seed, the position and the
token, so an answer depends on nothing else: not on batching, and not on earlier draws.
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

_NOISE_SPAN = 41.0  # the noise spans less than this, so a token that is further below the best cannot win
_GREEDY_TEMPERATURE = 1e-6  # below this, the likeliest token is taken
_MIN_LOGPROB = -9999.0
_SEED_MASK = (1 << 64) - 1
_GROUPS_PER_TOP_TOKEN = 16  # so that few of the top tokens share a group
_MIN_GROUPS = 512


def _random_seed() -> int:
    return int.from_bytes(os.urandom(8))


@dataclass(frozen=True)
class Sampler:
    """Samples a request's tokens. It keeps no state between them.

    The order is: biases, penalties, bans, temperature, top-k, top-p and min-p.
    """

    repetition_penalty: float = 1.0
    temperature: float = 0.7
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = field(default_factory=_random_seed)
    presence_penalty: float = 0.0
    """Subtracted from the logit of each token that the answer has, as OpenAI defines it."""
    frequency_penalty: float = 0.0
    """Subtracted from a token's logit for each time that the answer has it."""
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    repeat_last_n: int | None = None
    """How many of the latest tokens `repetition_penalty` looks at. None means all."""
    banned_sequences: Sequence[Sequence[int]] = ()
    """Sequences of tokens that the answer may not contain."""
    min_tokens: int = 0
    stop_ids: Collection[int] = ()
    """Tokens that are banned until the answer has `min_tokens`."""

    def __call__(self, logits: NDArray[np.float32], tokens: Sequence[int], prompt_tokens: int = 0) -> int:
        """Returns the token that follows `tokens`, of which the first `prompt_tokens` are the prompt.

        It may overwrite `logits` [vocab_size].
        """
        if self.logit_bias:
            logits[list(self.logit_bias)] += list(self.logit_bias.values())
        if (self.presence_penalty or self.frequency_penalty) and len(tokens) > prompt_tokens:
            self._apply_count_penalties(logits, answer=tokens[prompt_tokens:])
        if self.repetition_penalty != 1 and self.repeat_last_n != 0:
            self._apply_repetition_penalty(logits, tokens)
        if self.banned_sequences or self.min_tokens:
            self._apply_bans(logits, tokens, prompt_tokens)

        best = int(logits.argmax())  # which is a NaN's index, if there is one
        if not math.isfinite(logits[best]):
            raise TightfitError("The model's logits are not finite. Its weights are probably damaged.")
        if self.temperature < _GREEDY_TEMPERATURE:
            return best
        scores, cutoff = self.scores_and_cutoff(logits, best)
        return ops.draw(scores, cutoff, int(self.seed) & _SEED_MASK, len(tokens))

    def noise(self, ids: Sequence[int], position: int) -> NDArray[np.float64]:
        """Returns what the noise at a position adds to the logits of these tokens."""
        noise = np.array(ops.sampling_noise(ids, int(self.seed) & _SEED_MASK, position), np.float64)
        noise *= self.temperature
        return noise

    def scores_and_cutoff(self, logits: NDArray[np.float32], best: int) -> tuple[NDArray[np.float32], float]:
        """Returns each token's score, and the lowest score that passes top-k, top-p and min-p.

        A score is the token's logprob at this temperature, less that of the `best` token.
        """
        scores = logits - logits[best]
        scores /= np.float32(self.temperature)
        cutoff = -_NOISE_SPAN
        has_top_k = 0 < self.top_k < len(scores)
        if has_top_k:
            kth_best = scores[_top_ids(scores, self.top_k)].min()
            cutoff = max(cutoff, float(kth_best))
        if self.top_p < 1:
            cutoff = _top_p_cutoff(scores[scores >= cutoff] if has_top_k else scores, self.top_p)
        if self.min_p:
            cutoff = max(cutoff, math.log(self.min_p))
        return scores, cutoff

    def _apply_count_penalties(self, logits: NDArray[np.float32], answer: Sequence[int]) -> None:
        used_ids, counts = np.unique(answer, return_counts=True)
        logits[used_ids] -= self.presence_penalty + self.frequency_penalty * counts

    def _apply_repetition_penalty(self, logits: NDArray[np.float32], tokens: Sequence[int]) -> None:
        recent = tokens if self.repeat_last_n is None else tokens[-self.repeat_last_n :]
        seen = logits[recent]
        logits[recent] = np.where(seen > 0, seen / self.repetition_penalty, seen * self.repetition_penalty)

    def _apply_bans(self, logits: NDArray[np.float32], tokens: Sequence[int], prompt_tokens: int) -> None:
        banned_ids = [token for token in self._banned_next(tokens, prompt_tokens) if 0 <= token < len(logits)]
        if not banned_ids:
            return
        logits[banned_ids] = -np.inf
        if logits.max() == -np.inf:
            raise TightfitError(
                "No token can continue the answer: all that are allowed here are also banned. Ban fewer words."
            )

    def _banned_next(self, tokens: Sequence[int], prompt_tokens: int) -> Iterator[int]:
        """Yields the tokens that would end the answer too soon, or complete a banned sequence."""
        answer_tokens = len(tokens) - prompt_tokens
        if answer_tokens < self.min_tokens:
            yield from self.stop_ids
        for sequence in self.banned_sequences:
            prefix_length = len(sequence) - 1
            if not 0 <= prefix_length <= answer_tokens:
                continue
            if all(sequence[index] == tokens[index - prefix_length] for index in range(prefix_length)):
                yield sequence[-1]


def _top_ids(scores: NDArray[np.float32], count: int) -> NDArray[np.intp]:
    """Returns the ids of the `count` highest scores, in no order.

    Partitioning a whole vocabulary is slow. So it is dealt into groups, and only the groups with the highest maxima
    are searched, with the few ids that are left over.
    """
    groups = max(_MIN_GROUPS, _GROUPS_PER_TOP_TOKEN * count)
    dealt = len(scores) - len(scores) % groups
    ids = np.arange(dealt, len(scores))
    if dealt:
        maxima = scores[:dealt].reshape(-1, groups).max(axis=0)
        best_groups = np.argpartition(maxima, -count)[-count:]
        ids = np.append(np.arange(0, dealt, groups)[:, None] + best_groups, ids)
    return ids[np.argpartition(scores[ids], -count)[-count:]]


def _top_p_cutoff(scores: NDArray[np.float32], top_p: float) -> float:
    """Returns the lowest of the fewest scores that have `top_p` of the probability. The best score must be 0.

    Sorting a large vocabulary takes milliseconds, so the tokens that are too unlikely to matter are left out first:
    even all of them together would have less than the probability that top-p drops.
    """
    weights = np.maximum(scores, -_NOISE_SPAN)
    total = float(np.exp(weights, out=weights).sum(dtype=np.float64))
    floor = max(-_NOISE_SPAN, math.log((1 - top_p) * total / (2 * len(scores))))
    descending = np.sort(scores[scores >= floor])[::-1]
    cumulative = np.exp(descending).cumsum(dtype=np.float64)
    return float(descending[np.searchsorted(cumulative[:-1], top_p * total)])


class TokenLogprobs(NamedTuple):
    """The logprobs at one position. They are the model's own, before any penalty, temperature or grammar."""

    ids: NDArray[np.intp]
    """The token that was sampled, and then the likeliest tokens in descending order."""
    logprobs: NDArray[np.float32]

    def pairs(self) -> list[tuple[int, float]]:
        """Returns each id with its logprob, which is made finite so that JSON can hold it."""
        return list(zip(self.ids.tolist(), self.logprobs.clip(_MIN_LOGPROB).tolist(), strict=True))


def token_logprobs(logits: NDArray[np.float32], sampled: int, top_logprobs: int) -> TokenLogprobs:
    """Returns the logprobs of the `sampled` token and of the `top_logprobs` likeliest ones."""
    count = min(top_logprobs, len(logits))
    top_ids = np.sort(_top_ids(logits, count)) if count else np.zeros(0, np.intp)
    top_ids = top_ids[np.argsort(-logits[top_ids], kind="stable")]
    ids = np.append(sampled, top_ids)
    shifted = logits - logits.max()
    logprobs = shifted[ids]
    logprobs -= np.log(np.exp(shifted, out=shifted).sum())
    return TokenLogprobs(ids, logprobs)

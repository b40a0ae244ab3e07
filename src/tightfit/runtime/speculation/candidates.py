"""Turns a draft's logits into the probabilities of what the model will sample.

The model takes the token with the largest sum of logit and noise, and that noise is known beforehand. So the draft adds
the same noise, and what remains uncertain is only how far the model's logits are from its own.
"""

import numpy as np
from numpy.typing import NDArray

from tightfit.runtime.request import Request
from tightfit.runtime.speculation.calibration import Candidates
from tightfit.runtime.speculation.draft_tree import TokenPath

_MAX_CANDIDATES = 12
_LOGIT_ERROR = 0.6  # the scale of the difference between a small model's logits and a large one's
_OTHER_TOKENS_SHARE = 0.05
# Tokens that are further below the best are left out. The span grows with the temperature.
_LOGIT_SPAN = 5.0
_NOISE_SPAN = 4.0
_MAX_SCORED_TOKENS = 512
_SEED_MASK = (1 << 64) - 1


def likely_tokens(request: Request, logits: NDArray[np.float32], path: TokenPath) -> Candidates:
    """Returns the tokens that the model may sample after a request's text and `path`. It overwrites `logits`."""
    sampler = request.sampler
    assert sampler
    tokens = request.tokens[:]
    tokens.extend(path)
    sampled = sampler(logits, tokens, request.prompt_tokens)  # which also applies the penalties and biases

    ids = np.flatnonzero(logits >= logits.max() - _LOGIT_SPAN - _NOISE_SPAN * sampler.temperature)
    if len(ids) > _MAX_SCORED_TOKENS:
        ids = ids[np.argpartition(logits[ids], -_MAX_SCORED_TOKENS)[-_MAX_SCORED_TOKENS:]]
    ids = np.append(sampled, ids[ids != sampled])
    scores = logits[ids].astype(np.float64)
    if sampler.temperature:
        scores += sampler.temperature * sampling_noise(ids, seed=int(sampler.seed), position=len(tokens))
    # A token that beats the sampled one was cut off by top-k, top-p or min-p, and the model may cut it off too.
    scores = np.where(scores > scores[0], -_LOGIT_ERROR, scores - scores[0])

    weights = np.exp(scores / _LOGIT_ERROR)
    probabilities = weights * (1 - _OTHER_TOKENS_SHARE) / weights.sum()
    best = np.argsort(-weights, kind="stable")[:_MAX_CANDIDATES]
    return dict(zip(ids[best].tolist(), probabilities[best].tolist(), strict=True))


def sampling_noise(ids: NDArray[np.intp], *, seed: int, position: int) -> NDArray[np.float64]:
    """Returns the Gumbel noise that `ops.draw` adds to the scores of these tokens."""
    key = _split_mix(_split_mix(np.array([seed & _SEED_MASK], np.uint64)) + np.uint64(position + 1))
    uniform = ((_split_mix(ids.astype(np.uint64) + key) >> 12) + 0.5) * 2.0**-52
    noise: NDArray[np.float64] = -np.log(-np.log(uniform))
    return noise


def _split_mix(counters: NDArray[np.uint64]) -> NDArray[np.uint64]:
    state = counters * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ state >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ state >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    mixed: NDArray[np.uint64] = state ^ state >> np.uint64(31)
    return mixed

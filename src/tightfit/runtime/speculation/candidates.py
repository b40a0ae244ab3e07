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
        scores += sampler.noise(ids.tolist(), position=len(tokens))
    # A token that beats the sampled one was cut off by top-k, top-p or min-p, and the model may cut it off too.
    scores = np.where(scores > scores[0], -_LOGIT_ERROR, scores - scores[0])

    weights = np.exp(scores / _LOGIT_ERROR)
    probabilities = weights * (1 - _OTHER_TOKENS_SHARE) / weights.sum()
    best = np.argsort(-weights, kind="stable")[:_MAX_CANDIDATES]
    return dict(zip(ids[best].tolist(), probabilities[best].tolist(), strict=True))

"""The sampler's filters at a real vocabulary's size, where top-p sorts only the likely tokens."""

import numpy as np
import pytest

from tightfit.runtime.sampler import Sampler


@pytest.mark.parametrize("top_p", [1e-6, 0.5, 0.9, 0.999])
@pytest.mark.parametrize("spread", [0, 0.5, 3, 30])
def test_top_p_keeps_what_a_full_sort_keeps(top_p, spread):
    logits = np.random.default_rng(0).normal(scale=spread, size=50_000).astype(np.float32)
    logits[::7] = -np.inf  # as a grammar leaves them
    scores, cutoff = Sampler(temperature=1, top_p=top_p).scores_and_cutoff(logits, logits.argmax())
    descending = np.sort(scores)[::-1]
    cumulative = np.exp(descending).cumsum(dtype=np.float64)
    assert cutoff == descending[np.searchsorted(cumulative, top_p * cumulative[-1])]


def test_a_top_p_just_under_one_still_samples():
    logits = np.random.default_rng(0).normal(scale=9, size=50_000).astype(np.float32)
    assert Sampler(top_p=np.nextafter(1, 0), seed=1)(logits.copy(), [0]) == Sampler(seed=1)(logits, [0])

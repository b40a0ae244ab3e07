"""The sampler's filters at a real vocabulary's size, where they sort only the likely tokens."""

import numpy as np
import pytest

from tightfit.runtime.sampler import Sampler, token_logprobs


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


@pytest.mark.parametrize("count", [1, 20, 700, 40_000])
@pytest.mark.parametrize("kind", ["normal", "rising", "periodic", "ties", "few allowed"])
def test_top_k_and_logprobs_find_what_a_full_sort_finds(count, kind):
    noise = np.random.default_rng(0).normal(size=50_001)
    ids = np.arange(len(noise))
    logits = {
        "normal": noise,
        "rising": np.sort(noise),
        "periodic": noise + 9 * (ids % 512 == 7),
        "ties": noise.round(),
        "few allowed": np.where(ids % 9000 == 1, noise, -np.inf),
    }[kind].astype(np.float32)
    sampler = Sampler(temperature=1, top_k=count, seed=count)
    scores, cutoff = sampler.scores_and_cutoff(logits, logits.argmax())
    assert cutoff == max(-41, np.sort(scores)[-count])
    kept = ids[scores >= cutoff]
    assert sampler(logits, [0]) == kept[np.argmax(scores[kept] + sampler.noise(kept.tolist(), position=1))]

    top_ids = token_logprobs(logits, sampled=1, top_logprobs=count).ids[1:]
    assert len(set(top_ids)) == count
    np.testing.assert_array_equal(logits[top_ids], np.sort(logits)[::-1][:count])

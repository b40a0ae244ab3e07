"""Batches, sequences and sampling."""

import numpy as np
import pytest
import tiny
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from tightfit import TightfitError
from tightfit.runtime.batch import Batch, Segment
from tightfit.runtime.sampler import Sampler

A, B = tiny.ids(100, 1), tiny.ids(100, 2)
RECURRENT = ("qwen3_5_moe", "bf16")
FULL_ATTENTION = [("mixtral", "bf16"), ("mixtral", "int4"), ("deepseek_v3", "bf16")]


@pytest.fixture(params=[("qwen3_moe", "bf16"), ("qwen3_moe", "int4"), ("deepseek_v3", "bf16")], ids="-".join)
def stage(request, checkpoints):
    planner = tiny.planner(checkpoints(*request.param))
    stage = planner.load_runner(planner.plan(384))
    yield stage
    stage.store.close()


def feed(stage, *parts):
    """Each part is (sequence, position, ids, decode). Returns the last logits of each."""
    segments = [Segment(sequence, position, len(ids)) for sequence, position, ids, _ in parts]
    decode = [phase for *_, ids, phase in parts for _ in ids]
    ends = (np.cumsum([segment.tokens for segment in segments]) - 1).tolist()
    batch = Batch(segments, decode, [id for *_, ids, _ in parts for id in ids], logits_for=ends)
    return [row.tobytes() for row in stage.submit(batch).result().logits]


@pytest.mark.parametrize("stage", [RECURRENT], indirect=True)
def test_a_recurrent_state_forks_and_starts_over_but_does_not_rewind(stage):
    test_a_batch_may_mix_sequences_and_phases(stage)
    with pytest.raises(ValueError, match="cannot be rewound"):
        stage.truncate(0, 70)
    stage.truncate(0, 0)
    stage.free(1)
    assert feed(stage, (0, 0, B, False)) == feed(stage, (None, 0, B, False))


def test_a_batch_may_mix_sequences_and_phases(stage):
    feed(stage, (0, 0, A[:70], False))
    stage.fork(0, 1)
    alone = [
        feed(stage, (0, 70, [id], True) if at == 0 else (0, 70 + at, [id], True)) for at, id in enumerate(A[70:76])
    ]
    (prompt,) = feed(stage, (2, 0, B[:30], False))
    stage.free(2)
    together = feed(stage, (2, 0, B[:30], False), (1, 70, A[70:76], True), (None, 0, B[:30], False))
    assert together == [prompt, *alone[-1], prompt]


@pytest.mark.parametrize("stage", FULL_ATTENTION, indirect=True, ids="-".join)
def test_forks_and_truncations_do_not_disturb_each_other(stage):
    (expected,) = feed(stage, (None, 0, A, False))
    feed(stage, (0, 0, A[:80], False))
    stage.fork(0, 1)
    stage.truncate(1, 70)
    assert feed(stage, (1, 70, B[:20], False)) == feed(stage, (None, 0, A[:70] + B[:20], False))
    assert feed(stage, (0, 80, A[80:], False)) == [expected]


@pytest.mark.parametrize("stage", FULL_ATTENTION, indirect=True, ids="-".join)
def test_texts_that_will_not_continue_need_pages_for_one_layer_only(stage):
    feed(stage, (0, 0, tiny.ids(320), False))  # leaves one page in each of three layers
    assert len(set(feed(stage, *[(None, 0, A[:64], False)] * 3))) == 1
    with pytest.raises(TightfitError, match="KV cache is full"):
        feed(stage, (1, 0, A, False))
    stage.free(0)
    assert feed(stage, (1, 0, A, False)) == feed(stage, (None, 0, A, False))


@given(
    st.integers(0, 999),
    st.floats(0.2, 2),
    st.sampled_from([0, 1, 5, 40, 999]),
    st.sampled_from([0.1, 0.6, 0.95, 1.0]),
    st.sampled_from([0, 0.02, 0.3]),
)
def test_filters_keep_what_transformers_keeps(seed, temperature, top_k, top_p, min_p):
    logits = np.random.default_rng(seed).normal(size=60).astype(np.float32)
    scores = torch.tensor(logits)[None] / temperature
    for warper, value in ((transformers.TopKLogitsWarper, top_k), (transformers.TopPLogitsWarper, top_p)):
        scores = warper(value)(None, scores) if value else scores
    scores = transformers.MinPLogitsWarper(min_p)(None, scores)[0]
    own, floor = Sampler(1.0, temperature, top_k, top_p, min_p).scores_and_cutoff(logits, logits.argmax())
    ids = np.flatnonzero(own >= floor)
    assert ids.tolist() == scores.isfinite().nonzero()[:, 0].tolist()


@pytest.mark.parametrize("vary", ["seed", "position"])
def test_samples_follow_the_softmax(vary):
    wanted = np.array([0.5, 0.25, 0.15, 0.09, 0.01])
    logits = (0.7 * np.log(wanted)).astype(np.float32)
    cases = [(n, 3) if vary == "seed" else (3, n) for n in range(6000)]
    drawn = [Sampler(seed=seed)(logits, range(position)) for seed, position in cases]
    chi_squared = ((np.bincount(drawn) - 6000 * wanted) ** 2 / (6000 * wanted)).sum()
    assert chi_squared < 18.5  # passed by chance 999 times in 1,000


def test_openais_penalties_count_the_answer_alone_and_a_bias_is_added():
    logits = np.zeros(5, np.float32)
    sampler = Sampler(temperature=0, presence_penalty=0.5, frequency_penalty=0.25, logit_bias={2: 2.0, 4: -1.0})
    assert sampler(logits, [0, 0, 1, 2, 2, 2], 2) == 2
    assert logits.tolist() == [0, -0.75, 2 - 1.25, 0, -1]


def test_logits_that_are_not_finite_are_an_error():
    with pytest.raises(TightfitError, match="not finite"):
        Sampler(temperature=0)(np.array([1, np.nan, 2], np.float32), [0])

"""`--sticky-experts` follows its rule, reads less, and gives the same bits however a sequence is run."""

from contextlib import closing

import numpy as np
import pytest
import tiny
from commands import forked

import tightfit
from tightfit import TightfitError
from tightfit.config import EngineConfig
from tightfit.jobs.evaluate.job import EvalJob
from tightfit.memory.weight_store import WeightStore
from tightfit.runtime.batch import Batch, Segment

MARGIN = 0.8
CONTEXT = 256
PROMPT = tiny.ids(58)
SAMPLED = tiny.ids(20, seed=1)  # they cross into a new page
TEXT = PROMPT + SAMPLED
ANSWER = {"max_tokens": 24, "temperature": 1, "seed": 0, "ignore_eos": True, "logprobs": 0}
FAMILIES = [
    "granitemoe",  # a softmax
    "deepseek_v3",  # a sigmoid with a bias, in groups
    *(
        pytest.param(family, marks=pytest.mark.slow)
        for family in ("deepseek_v4", "gemma4", "gpt_oss", "nemotron_h", "qwen3_next")
    ),
]


def run(runner, *parts, tentative=()):
    """Runs each (sequence, start, end) of TEXT in one batch, and returns the logits of all their tokens."""
    positions = [position for _, start, end in parts for position in range(start, end)]
    batch = Batch(
        [Segment(sequence, start, end - start) for sequence, start, end in parts],
        decode=[position >= len(PROMPT) for position in positions],
        token_ids=[TEXT[position] for position in positions],
        logits_for=range(len(positions)),
        tentative=tentative,
    )
    return runner.submit(batch).logits


def token_by_token(runner, chunk=64):
    starts = [*range(0, len(PROMPT), chunk), *range(len(PROMPT), len(TEXT))]
    ends = [*starts[1:], len(TEXT)]
    return np.concatenate([run(runner, (0, start, end)) for start, end in zip(starts, ends, strict=True)])


def roomy(planner):
    return closing(planner.load_runner(planner.plan(CONTEXT)))


def outcome(completion):
    return completion.token_ids, completion.logprobs


@pytest.fixture(scope="module", params=FAMILIES)
def case(request, checkpoints):
    """A folder, its planner, and the logits of TEXT."""
    folder = checkpoints(request.param)
    planner = tiny.planner(folder, sticky_experts=MARGIN)
    with roomy(planner) as runner:
        return folder, planner, token_by_token(runner)


def test_only_an_answer_changes(case):
    folder, _, sticky = case
    with roomy(tiny.planner(folder)) as runner:
        own = token_by_token(runner)
    np.testing.assert_array_equal(sticky[: len(PROMPT)], own[: len(PROMPT)])
    assert np.abs(sticky - own).max() > 0.01


def test_streaming_and_prefetching_change_no_bit(case, monkeypatch):
    monkeypatch.setattr(WeightStore, "prefetches_experts", True)
    _, planner, expected = case
    with closing(planner.load_runner(tiny.tightest_plan(planner, CONTEXT))) as runner:
        np.testing.assert_array_equal(token_by_token(runner, chunk=min(runner.chunk_tokens, 13)), expected)
        assert runner.io_counters().expert_misses > 0


def test_a_recomputed_answer_in_a_mixed_batch_and_a_used_slot_has_the_same_bits(case):
    _, planner, expected = case
    with roomy(planner) as runner:
        run(runner, (0, 0, 70))
        runner.free(0)
        np.testing.assert_array_equal(run(runner, (1, 0, 65), (2, 0, 30)), np.vstack([expected[:65], expected[:30]]))
        runner.fork(2, 3)
        found = run(runner, (3, 30, 70), (1, 65, 78))
        np.testing.assert_array_equal(found, np.vstack([expected[30:70], expected[65:]]))


def test_draft_tokens_are_routed_as_sampled_ones_and_leave_no_trace(case):
    _, planner, expected = case
    with roomy(planner) as runner:
        run(runner, (0, 0, 66))
        np.testing.assert_array_equal(run(runner, (0, 66, 78), tentative=[11]), expected[66:])
        np.testing.assert_array_equal(run(runner, (0, 67, 78)), expected[67:])


@pytest.mark.slow
def test_the_gpu_back_end_routes_alike_and_replays_no_stale_choice(case):
    from gpu_models import on_gpu

    folder, _, expected = case
    with roomy(on_gpu(folder, sticky_experts=MARGIN)) as runner:
        found = token_by_token(runner)
        runner.free(0)
        np.testing.assert_array_equal(token_by_token(runner), found)
    errors = np.abs(found - expected).max(axis=1) / expected.std()
    assert np.median(errors[len(PROMPT) :]) < 0.02


def test_an_answer_is_the_same_from_a_cached_prefix_in_a_batch_and_with_drafts(checkpoints, slow_steps):
    folder = checkpoints("granitemoe")
    chat = [{"role": "user", "content": "Say it again and again. " * 6}]
    options = {"context": 512, "sticky_experts": MARGIN}
    with tightfit.load(folder, context=512, prompt_cache="50MB") as model:
        own = outcome(model.chat(chat, **ANSWER))
    with tightfit.load(folder, prompt_cache="50MB", **options) as model:
        first, second = (model.chat(chat, **ANSWER) for _ in range(2))
        assert first.stats.cached_tokens == 0 < second.stats.cached_tokens
        assert outcome(second) == outcome(first) != own
        assert outcome(model.batch([PROMPT, chat, TEXT], **ANSWER)[1]) == outcome(first)
    with tightfit.load(folder, prompt_cache="50MB", **options) as model:
        restored = model.chat(chat, **ANSWER)
        assert restored.stats.cached_tokens > 0 and outcome(restored) == outcome(first)
    with tightfit.load(folder, draft=folder, **options) as model:
        drafted = model.chat(chat, **ANSWER)
        assert drafted.stats.accepted_tokens > 0 and outcome(drafted) == outcome(first)


@pytest.mark.slow
def test_a_cluster_gives_the_same_answer(checkpoints):
    answers = []
    for cluster in (None, "local:2"):
        with tightfit.load(checkpoints("granitemoe"), context=CONTEXT, sticky_experts=MARGIN, cluster=cluster) as model:
            answers.append(outcome(model.generate(PROMPT, **ANSWER)))
    assert answers[0] == answers[1]


def test_eval_measures_what_decoding_token_by_token_gives(checkpoints, tmp_path):
    folder = checkpoints("granitemoe")
    prose = "The ferry crosses to the islands twice a day. In winter, it waits for the tide."
    (tmp_path / "prose.txt").write_text(prose)
    ids = tiny.byte_tokenizer().encode(prose).ids
    losses = []
    with roomy(tiny.planner(folder, sticky_experts=MARGIN)) as runner:
        for chunk in (ids[:32], ids[32:64]):
            for position, token in enumerate(chunk[:-1]):
                (logits,) = runner.submit(Batch([Segment(0, position, 1)], [True], [token], logits_for=[0])).logits
                if position >= 16:
                    losses.append(np.logaddexp.reduce(logits, dtype=np.float64) - logits[chunk[position + 1]])
            runner.free(0)

    config = EngineConfig(model=folder, sticky_experts=MARGIN)
    job = EvalJob(config, tiny.hardware(), reference=folder, texts=[tmp_path / "prose.txt"], chunks=2, chunk_tokens=32)
    (scores,) = job.run()
    assert scores.perplexity == pytest.approx(np.exp(np.mean(losses)), rel=1e-5)
    assert scores.kl > 1e-4


def test_a_dense_model_is_refused(checkpoints):
    with pytest.raises(TightfitError, match=r"is a dense model.* Leave out --sticky-experts"):
        tightfit.load(checkpoints("llama"), sticky_experts=0.15)
    assert "is a dense model" in forked("run", checkpoints("llama"), "Hi", "--sticky-experts", "0.15").refusal


@pytest.mark.parametrize("margin", [0, 1.01, -0.1, 15, float("nan"), float("inf"), True, "0.15"])
def test_a_margin_out_of_range_is_refused(margin):
    with pytest.raises(TightfitError, match="--sticky-experts takes a margin above 0 and up to 1"):
        EngineConfig(sticky_experts=margin)

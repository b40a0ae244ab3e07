"""Every kind of state gives the same bits however a sequence is cut, spilled, forked, drafted, saved or placed."""

from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import pytest
import tiny

import tightfit
from tightfit import TightfitError
from tightfit.kv.options import EXACT_KV, KVOptions
from tightfit.memory.planner import ArenaPlanner
from tightfit.runtime.batch import Batch, Segment
from tightfit.runtime.model_runner import ModelRunner

WITH_SPECIAL_PAGES = [
    "gemma4_text",
    "deepseek_v4",
    *(pytest.param(family, marks=pytest.mark.slow) for family in ("glm_moe_dsa", "qwen4_moe", "glm5_next")),
]
FAMILIES = [*WITH_SPECIAL_PAGES, pytest.param("nemotron_h", marks=pytest.mark.slow)]
CONTEXT = 1024
PROMPT = tiny.ids(635)
SAMPLED = tiny.ids(10, seed=1)  # they cross into a new page


def feed(runner, sequence, position, ids, *, decode=False, tentative=0, chunk=None):
    """Returns the logits after each token, if they are in decode, and else after the last."""
    chunk = chunk or runner.chunk_tokens
    for start in range(0, len(ids), chunk):
        part = ids[start : start + chunk]
        rows = range(len(part)) if decode else [len(part) - 1]
        segments = [Segment(sequence, position + start, len(part))]
        batch = Batch(segments, [decode] * len(part), part, logits_for=rows, tentative=[tentative] if tentative else ())
        logits = runner.submit(batch).logits
    return [row.tobytes() for row in logits]


def decode_each(runner, sequence):
    position = len(PROMPT)
    return [feed(runner, sequence, position + index, [token], decode=True)[0] for index, token in enumerate(SAMPLED)]


def roomy(planner):
    return closing(planner.load_runner(planner.plan(CONTEXT)))


def tight(planner):
    return closing(planner.load_runner(tiny.tightest_plan(planner, CONTEXT)))


class Part:
    def __init__(self, exported):
        self._bytes = b"".join(bytes(piece) for piece in exported.pieces())
        self.remaining = len(self._bytes)
        assert self.remaining == exported.size

    def read(self, size):
        self.remaining -= size
        return bytearray(self._bytes[len(self._bytes) - self.remaining - size :][:size])


@pytest.fixture(scope="module", params=FAMILIES)
def case(request, checkpoints):
    """A planner, the logits after the prompt, and those after each sampled token."""
    planner = tiny.planner(checkpoints(request.param))
    with roomy(planner) as runner:
        return planner, feed(runner, 0, 0, PROMPT), decode_each(runner, 0)


def test_spilling_and_odd_chunks_change_no_bit(case):
    planner, after_prompt, after_sampled = case
    with tight(planner) as runner:
        assert feed(runner, 0, 0, PROMPT, chunk=min(runner.chunk_tokens, 61)) == after_prompt
        assert runner.store.kv.spilled_bytes > 0
        assert decode_each(runner, 0) == after_sampled


def test_a_fork_and_wrong_drafts_leave_no_trace(case):
    planner, after_prompt, after_sampled = case
    with roomy(planner) as runner:
        feed(runner, 0, 0, PROMPT[:601])
        runner.fork(0, 1)
        feed(runner, 0, 601, tiny.ids(30, seed=2))
        assert feed(runner, 1, 601, PROMPT[601:]) == after_prompt

        draft = [*SAMPLED[:2], 5, 6, 7]
        if runner.capacity.can_truncate:
            assert feed(runner, 1, len(PROMPT), draft, decode=True)[:2] == after_sampled[:2]
            runner.truncate(1, len(PROMPT) + 1)
        else:
            assert feed(runner, 1, len(PROMPT), draft, decode=True, tentative=4)[:2] == after_sampled[:2]
        assert feed(runner, 1, len(PROMPT) + 1, SAMPLED[1:], decode=True) == after_sampled[1:]


def test_an_exported_sequence_goes_on_at_another_budget(case):
    planner, after_prompt, after_sampled = case
    with roomy(planner) as runner:
        feed(runner, 0, 0, PROMPT[:576])
        parts = [Part(part) for part in runner.export_sequence(0, 576)]
    with tight(planner) as runner:
        runner.import_sequence(3, 0, 576, parts)
        assert feed(runner, 3, 576, PROMPT[576:]) == after_prompt
        assert decode_each(runner, 3) == after_sampled


def test_each_layer_can_run_in_a_stage_of_its_own(case):
    planner, after_prompt, after_sampled = case
    spec = planner.spec

    def load(layers):
        weight_map = spec.weight_map.for_layers(layers)
        plan = ArenaPlanner(weight_map, EXACT_KV, overhead_bytes=0, vocab_size=0).plan(1 << 30, CONTEXT)
        return closing(ModelRunner.load(spec.decoder, layers, weight_map=weight_map, plan=plan, device=spec.device))

    class Stages:
        chunk_tokens = 256

        def submit(self, batch):
            for stage in stages:
                result = stage.submit(replace(batch, want_hidden=True))
                batch = replace(batch, token_ids=(), hidden=result.hidden)
            return result

    with ExitStack() as stack:
        stages = [stack.enter_context(load(range(index, index + 1))) for index in spec.layers]
        assert feed(Stages(), 0, 0, PROMPT) == after_prompt
        assert decode_each(Stages(), 0) == after_sampled


def test_stateless_segments_may_branch(case):
    planner, after_prompt, _ = case
    offline = planner.offline_planner(floats_per_token=0)
    segments = [Segment(None, 0, 301), Segment(None, 301, 50), Segment(None, 301, 334)]
    ids = PROMPT[:301] + tiny.ids(50, seed=3) + PROMPT[301:]
    with offline.load_runner(offline.minimum(704), 704) as runner:
        logits = runner.submit(Batch(segments, [False] * len(ids), ids, logits_for=[len(ids) - 1])).logits
    assert [logits[0].tobytes()] == after_prompt


@pytest.mark.parametrize("family", WITH_SPECIAL_PAGES)
def test_a_codec_gives_the_same_bits_at_every_budget_and_a_limit_is_refused(checkpoints, family):
    planner = tiny.planner(checkpoints(family), kv=KVOptions.parse("affine8"))
    results = []
    for load in (roomy, tight):
        with load(planner) as runner:
            results.append(feed(runner, 0, 0, PROMPT) + decode_each(runner, 0))
            assert runner.usage(0).bits_per_value != 16  # some pages are encoded
    assert results[0] == results[1]
    assert np.isfinite(np.frombuffer(results[0][-1], np.float32)).all()
    with pytest.raises(TightfitError, match="--kv-limit does not work with this model"):
        tiny.planner(checkpoints(family), kv_limit=256)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_chat_is_the_same_with_a_draft_and_from_the_prompt_cache(
    checkpoints, family, tmp_path, monkeypatch, slow_steps
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    messages = [{"role": "system", "content": "Be brief. " * 20}, {"role": "user", "content": "Hello"}]

    def chat(**options):
        with tightfit.load(checkpoints(family), context=512, **options) as model:
            return model.chat(messages, max_tokens=30, temperature=0, ignore_eos=True)

    expected = chat(prompt_cache="100MB")
    again = chat(prompt_cache="100MB", draft=checkpoints(family))
    assert again.token_ids == expected.token_ids
    assert again.stats.cached_tokens >= 192
    assert again.stats.accepted_tokens > 10


def test_a_codec_serves_a_window_whose_values_are_rotated(tmp_path):
    folder = tiny.save(tmp_path, "deepseek_v4", sliding_window=200)  # so that it reaches encoded pages
    exact = tiny.logits(folder, PROMPT[:400])
    for codec, most in (("affine8", 1e-4), ("rotated4", 0.02)):
        assert 0 < np.median(tiny.kl(exact, tiny.logits(folder, PROMPT[:400], kv=codec))[256:]) < most

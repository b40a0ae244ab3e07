"""A checkpoint's own multi-token-prediction head as the draft."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import mtp_models
import numpy as np
import pytest
import tiny
from llama_cpp_converter import convert

import tightfit
from tightfit import CheckpointError
from tightfit.runtime.speculation import mtp_proposer

ANSWER = {"max_tokens": 30, "temperature": 2, "seed": 1, "ignore_eos": True}  # noise makes a random head often right


@pytest.fixture(scope="module")
def with_head(tmp_path_factory):
    saved = {}

    def get(family):
        if family not in saved:
            saved[family] = mtp_models.save(tmp_path_factory.mktemp(family), family)
        return saved[family]

    return get


@pytest.fixture
def proposals(monkeypatch):
    """Records the text, the draft so far and the head's logits, for each token that is proposed."""
    recorded = []
    sample = mtp_proposer.likely_tokens

    def record(request, logits, path):
        recorded.append((list(request.tokens), list(path), logits.copy()))
        return sample(request, logits, path)

    monkeypatch.setattr(mtp_proposer, "likely_tokens", record)
    return recorded


@pytest.mark.parametrize(
    "family",
    ["deepseek_v3", "glm4_moe", "qwen3_5_moe", "qwen3_5_text"]
    + [pytest.param(family, marks=pytest.mark.slow) for family in ("glm_moe_dsa", "qwen3_next")],
)
def test_the_head_matches_torch_and_changes_no_token(with_head, slow_steps, proposals, family):
    folder = with_head(family)
    with tightfit.load(folder, context=256) as model:
        expected = model.generate(tiny.ids(50), **ANSWER)
    with tightfit.load(folder, context=256, draft="mtp") as model:
        answer = model.generate(tiny.ids(50), **ANSWER)
    assert answer.token_ids == expected.token_ids
    assert 5 < answer.stats.accepted_tokens < answer.stats.drafted_tokens

    reference = mtp_models.ReferenceHead(folder)
    latest_by_draft_length = {len(draft): (ids, draft, logits) for ids, draft, logits in proposals}
    for length in range(3):
        ids, draft, logits = latest_by_draft_length[length]
        np.testing.assert_allclose(logits, reference.logits(ids, draft), atol=0.01)


@pytest.mark.slow
def test_a_gguf_files_head_gives_the_same_drafts(with_head, slow_steps, proposals, tmp_path):
    files = {family: tmp_path / f"{family}.gguf" for family in ("glm4_moe", "qwen3_5_moe_text", "qwen3_5_text")}
    convert([(with_head(family), file, {}) for family, file in files.items()])
    for family, file in files.items():
        with tightfit.load(file, context=256, draft="mtp") as model:
            assert model.generate(tiny.ids(50), **ANSWER).stats.accepted_tokens > 5
        ids, draft, logits = proposals[-1]
        np.testing.assert_allclose(logits, mtp_models.ReferenceHead(with_head(family)).logits(ids, draft), atol=0.01)


def test_a_full_window_starts_again_from_the_latest_states(with_head, slow_steps, proposals, monkeypatch):
    monkeypatch.setattr(mtp_proposer, "WINDOW_TOKENS", 280)
    folder = with_head("deepseek_v3")
    with tightfit.load(folder, context=512, draft="mtp") as model:
        model.generate(tiny.ids(300), **ANSWER)
    reference = mtp_models.ReferenceHead(folder)
    first = None
    starts = set()
    for ids, _, logits in (each for each in proposals if not each[1]):
        if first is None or len(ids) - 1 - first > 280 - 16:
            first = len(ids) - 256
            starts.add(first)
            np.testing.assert_allclose(logits, reference.logits(ids, [], first), atol=0.01)
    assert len(starts) > 1


def test_it_serves_concurrent_chats_and_cached_prefixes_at_the_smallest_budget(with_head, slow_steps):
    def chats(model):
        def chat(seed):
            return model.chat([{"role": "user", "content": "Tell me a story. " * 6}], **ANSWER | {"seed": seed})

        with closing(model), ThreadPoolExecutor(3) as pool:
            return list(pool.map(chat, range(4)))

    folder = with_head("qwen3_5_moe")
    expected = chats(tightfit.load(folder, context=256))
    planner = tiny.planner(folder, "400MB", draft="mtp")
    assert planner.draft.weight_bytes < tiny.planner(folder, draft="mtp").draft.weight_bytes  # its experts stream
    answers = chats(tiny.model_with(planner, tiny.tightest_plan(planner, 256)))
    assert [each.token_ids for each in answers] == [each.token_ids for each in expected]
    assert all(each.stats.accepted_tokens for each in answers)


def test_it_stands_aside_when_a_draft_token_costs_as_much_as_a_step(with_head, proposals, set_step_seconds):
    set_step_seconds(lambda tokens: 1.0 * tokens)
    with tightfit.load(with_head("deepseek_v3"), context=256, draft="mtp") as model:
        model.generate(tiny.ids(20), max_tokens=100, temperature=0, ignore_eos=True)
    assert proposals
    assert max(len(ids) for ids, _, _ in proposals) < 30


@pytest.mark.parametrize(
    ("family", "message"),
    [
        ("deepseek_v3", r"has none \(no tensor model.layers.3.eh_proj.weight\)"),
        ("qwen3_5", r"has none \(no tensor mtp.fc.weight\)"),
        ("llama", "a llama model. It takes the multi-token-prediction heads of deepseek_v3"),
    ],
)
def test_a_checkpoint_without_a_head_is_refused(checkpoints, family, message):
    with pytest.raises(CheckpointError, match=message):
        tightfit.load(checkpoints(family), draft="mtp")

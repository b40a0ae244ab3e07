"""A draft changes no token, and is used as far as it pays."""

import json
import random
from array import array
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import tiny
from commands import forked
from commands import tightfit as command
from hypothesis import given
from hypothesis import strategies as st
from serving import PLAIN_COMPLETIONS, serving

import tightfit
from tightfit import BudgetError, CheckpointError
from tightfit.engine.engine import Engine
from tightfit.memory.workload import Workload
from tightfit.runtime.request import Request
from tightfit.runtime.sampler import Sampler
from tightfit.runtime.speculation import speculator
from tightfit.runtime.speculation.proposers import NgramProposer
from tightfit.runtime.speculation.speculator import MAX_DRAFT_TOKENS, DraftToken, Speculator, StepTimeModel

PROMPT = tiny.ids(50)
ANSWERS = [
    {"max_tokens": 150, "temperature": 0, "ignore_eos": True},
    {"max_tokens": 90, "temperature": 0.8, "seed": 1, "repetition_penalty": 1.2, "top_p": 0.9},
]


@pytest.fixture
def slow(monkeypatch):
    """A step seems to take long, however many tokens it has, as it does when weights stream."""
    add = StepTimeModel.add
    monkeypatch.setattr(StepTimeModel, "add", lambda self, tokens, seconds: add(self, tokens, 100.0))


def answers(folder, **options):
    with tightfit.load(folder, context=600, **options) as model:
        made = [model.generate(PROMPT, **each) for each in ANSWERS]
        made += [model.generate(tiny.ids(380), **ANSWERS[0])] if "kv_limit" in options or "kv" in options else []
    drafted, accepted = (
        sum(getattr(each.stats, key) for each in made) for key in ("drafted_tokens", "accepted_tokens")
    )
    return [(each.token_ids, each.finish_reason) for each in made], drafted, accepted


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("granitemoe", {}),
        ("kimi_k25", {}),
        ("qwen3_5_moe", {}),
        ("gemma3_text", {}),
        ("llama", {"kv": "affine4"}),
        ("gpt_oss", {"kv_limit": 256}),
    ],
    ids=str,
)
def test_no_draft_changes_a_token(checkpoints, slow, family, options):
    folder = checkpoints(family)
    expected, _, _ = answers(folder, **options)
    near, drafted, accepted = answers(folder, draft=checkpoints(family, "int4"), **options)
    assert near == expected and 30 < accepted < drafted
    for draft in (checkpoints("qwen3"), "lookup"):
        found, drafted, accepted = answers(folder, draft=draft, **options)
        assert found == expected and accepted < drafted


def test_a_smaller_draft_takes_a_bias_for_a_token_that_it_lacks(checkpoints, slow, tmp_path):
    draft = tiny.save(tmp_path, "llama", vocab_size=tiny.VOCABULARY - 10)
    planner, sampler = (
        tiny.planner(checkpoints("llama"), draft=draft),
        Sampler(logit_bias={tiny.VOCABULARY - 1: 99}),
    )
    with closing(Engine(planner, planner.plan(128))) as engine:
        scheduler = engine.scheduler
        scheduler.add(request := Request(PROMPT, 8, sampler, sampler=sampler))
        while scheduler.step():
            pass
    assert request.tokens[50:].tolist() == [tiny.VOCABULARY - 1] * 8 and request.drafted_tokens


def test_an_error_in_guessing_ends_only_its_own_request(checkpoints, slow):
    def fail(*_):
        raise IndexError("unlucky")

    planner, sampler = tiny.planner(checkpoints("llama"), draft=checkpoints("llama")), Sampler(seed=0)
    unlucky, other = Request(PROMPT, 20, sampler, sampler=fail), Request(PROMPT, 20, sampler, sampler=sampler)
    with closing(Engine(planner, planner.with_workload(Workload(2, 2)).plan(128))) as engine:
        scheduler = engine.scheduler
        scheduler.add(unlucky)
        scheduler.add(other)
        while scheduler.step():
            pass
    assert str(unlucky.error) == "unlucky"
    assert other.finish_reason == "length" and other.accepted_tokens


def test_a_model_agrees_with_itself_when_it_samples(checkpoints, slow):
    _, drafted, accepted = answers(checkpoints("qwen3_5_text"), draft=checkpoints("qwen3_5_text"))
    assert accepted > 0.9 * drafted > 100


@PLAIN_COMPLETIONS
def test_a_busy_server_gives_the_same_answers(checkpoints):
    def ask(server, number):
        grammar = {"response_format": {"type": "json_object"}} if number == 0 else {}
        options = {"max_tokens": 60, "temperature": 0.3, "seed": number, "logprobs": 1, "extra_body": grammar}
        choice = server.complete("ab " * (9 * number + 1), **options).choices[0]
        return choice.text, choice.logprobs.token_logprobs

    with serving(checkpoints("qwen3_5_text")) as server:
        expected = [ask(server, number) for number in range(6)]
    with serving(checkpoints("qwen3_5_text"), "--draft", "lookup") as server, ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda number: ask(server, number), range(6))) == expected
        assert server.metrics()["drafted_tokens_total"] > 0


def test_both_models_keep_one_budget(tmp_path):
    shape = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 4}
    model, draft = tiny.save(tmp_path / "model", "llama", **shape), tiny.save(tmp_path / "draft", "qwen3", **shape)
    asked = "--draft", draft, "--context", 256
    least = forked("plan", model, *asked, "--json").json["minimum_bytes"]
    assert least - forked("plan", model, *asked[2:], "--json").json["minimum_bytes"] > 40e6
    ran = command("run", model, "Hi " * 40, *asked, "--memory", least, "--max-tokens", 24, "--ignore-eos", "--json")
    assert ran.json["stats"]["generated_tokens"] == 24 and ran.peak <= least
    with pytest.raises(BudgetError, match="must be resident"):
        tightfit.load(model, draft=draft, memory=least - 10**7)


def test_another_vocabulary_is_refused(llama, checkpoints, tmp_path):
    tokenizer = json.loads((llama / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (llama / "tokenizer.json").write_text(json.dumps(tokenizer))
    for draft in (llama, tiny.save(tmp_path / "larger", "llama", vocab_size=400)):
        with pytest.raises(CheckpointError, match="another vocabulary"):
            tightfit.load(checkpoints("llama"), draft=draft)


@given(st.lists(st.integers(0, 2), min_size=1, max_size=30))
def test_lookup_continues_the_latest_of_the_longest_matches(text):
    def match(end):
        return next((n for n in range(min(8, end), 0, -1) if text[end - n : end] == text[-n:]), 0)

    best = max(range(len(text)), key=lambda end: (match(end), end))
    (guess,) = NgramProposer().propose([Request(array("i", text))], 1)
    assert (guess.token if guess else None) == (text[best] if match(best) else None)


def simulate(monkeypatch, right, step_seconds, guess_seconds, tokens=256):
    """The speed as a multiple of that without a draft, and the mean length of a draft, on a made-up clock."""
    clock, draw, request = [0.0], random.Random(0), Request([0])

    class Source:
        def propose(self, requests, most):
            clock[0] += guess_seconds
            return [DraftToken(0, draw.randrange(4))]

        def reset(self):
            pass

    monkeypatch.setattr(speculator.time, "perf_counter", lambda: clock[0])
    policy, made, lengths = Speculator(Source()), 0, []
    while made < tokens:
        draft = policy.propose_drafts({request: MAX_DRAFT_TOKENS}, 1, MAX_DRAFT_TOKENS)[request]
        policy.step_times.add(1 + len(draft), seconds := step_seconds(1 + len(draft)) * draw.uniform(0.9, 1.1))
        policy.record_acceptance(
            draft, accepted := next((n for n in range(len(draft)) if draw.random() >= right), len(draft))
        )
        clock[0], made = clock[0] + seconds, made + 1 + accepted
        lengths.append(len(draft))
    return made * step_seconds(1) / clock[0], np.mean(lengths)


def test_drafts_are_as_long_as_pays(monkeypatch):
    def streamed(tokens):
        return max(1, 0.08 * tokens)

    def resident(tokens):
        return 0.6 + 0.4 * tokens

    fast, long = simulate(monkeypatch, 0.8, streamed, 0.02)
    assert fast > 3 and long > 6
    gain, short = simulate(monkeypatch, 0.8, resident, 0.1)
    assert gain > 1 and short < 3
    for step_seconds, guess_seconds in ((streamed, 0.02), (resident, 0.1), (resident, 1), (resident, 0)):
        assert simulate(monkeypatch, 0, step_seconds, guess_seconds)[0] > 0.93

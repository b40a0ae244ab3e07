"""A draft changes no token, and is used as far as it pays."""

import json
import random
import tracemalloc
from array import array
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from copy import copy
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import tiny
from commands import forked
from commands import tightfit as command
from hypothesis import given
from hypothesis import strategies as st
from serving import PLAIN_COMPLETIONS, serving

import tightfit
from tightfit import BudgetError, CheckpointError, ops
from tightfit.cluster.token_history import TokenHistory
from tightfit.engine.engine import Engine
from tightfit.formats.rounded import RoundingResolver
from tightfit.kv.options import EXACT_KV, KVOptions
from tightfit.memory.budget import thread_overhead_bytes
from tightfit.memory.gpu_planner import planner_for
from tightfit.memory.workload import Workload
from tightfit.runtime.batch import Batch, Segment
from tightfit.runtime.model_runner import ModelRunner
from tightfit.runtime.request import Request
from tightfit.runtime.sampler import Sampler
from tightfit.runtime.speculation import speculator
from tightfit.runtime.speculation.draft_tree import TreeLayout
from tightfit.runtime.speculation.lookup import look_up
from tightfit.runtime.speculation.proposers import DraftModelProposer
from tightfit.runtime.speculation.speculator import MAX_DRAFT_DEPTH, Speculator

PROMPT = tiny.ids(50)
ANSWERS = [
    {"max_tokens": 150, "temperature": 0, "ignore_eos": True},
    {"max_tokens": 90, "temperature": 0.8, "seed": 1, "repetition_penalty": 1.2, "top_p": 0.9},
]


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
def test_no_draft_changes_a_token(checkpoints, slow_steps, family, options):
    folder = checkpoints(family)
    expected, _, _ = answers(folder, **options)
    near, drafted, accepted = answers(folder, draft=checkpoints(family, "int4"), **options)
    assert near == expected and 30 < accepted < drafted
    for draft in (checkpoints("qwen3"), "lookup"):
        found, drafted, accepted = answers(folder, draft=draft, **options)
        assert found == expected and accepted < drafted


def test_a_smaller_draft_takes_a_bias_for_a_token_that_it_lacks(checkpoints, slow_steps, tmp_path):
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


def test_an_error_in_guessing_ends_only_its_own_request(checkpoints, slow_steps):
    class Failing(Sampler):
        def __call__(self, *_):
            raise IndexError("unlucky")

    planner, sampler = tiny.planner(checkpoints("llama"), draft=checkpoints("llama")), Sampler(seed=0)
    unlucky, other = Request(PROMPT, 20, sampler, sampler=Failing()), Request(PROMPT, 20, sampler, sampler=sampler)
    with closing(Engine(planner, planner.with_workload(Workload(2, 2)).plan(128))) as engine:
        scheduler = engine.scheduler
        scheduler.add(unlucky)
        scheduler.add(other)
        while scheduler.step():
            pass
    assert str(unlucky.error) == "unlucky"
    assert other.finish_reason == "length" and other.accepted_tokens


@pytest.mark.parametrize(
    ("family", "draft_family"), [("llama", "gemma3_text"), ("gemma3_text", "llama"), ("qwen3_5_text", "qwen3_5_text")]
)
def test_requests_that_share_steps_get_the_logits_that_they_get_alone(
    checkpoints, set_step_seconds, family, draft_family
):
    def logits_of_each(draft):
        def start(number):
            sampler = Sampler(temperature=0.5 * number, seed=number, logit_bias=dict.fromkeys(range(5, 9), 9))

            def select_token(logits, *arguments):
                seen[number].append(logits.tobytes())
                return sampler(logits, *arguments)

            engine.scheduler.add(request := Request(tiny.ids(45 + 6 * number), 30, select_token, sampler=sampler))
            return request

        seen = [[], [], []]
        planner = tiny.planner(checkpoints(family), draft=draft, threads=1).with_workload(Workload(3, 3))
        with closing(Engine(planner, planner.plan(256))) as engine:
            requests = [start(number) for number in range(3)]
            while engine.scheduler.step():
                pass
        return seen, min(request.accepted_tokens for request in requests)

    draw = random.Random(0)  # so that trees of all sizes follow one another
    set_step_seconds(lambda tokens: draw.uniform(70, 130))
    expected, _ = logits_of_each("none")
    found, least_accepted = logits_of_each(checkpoints(draft_family))
    assert found == expected
    assert least_accepted > 0


def test_a_model_agrees_with_itself_when_it_samples(checkpoints, slow_steps):
    folder = checkpoints("qwen3_5_text", "int4")  # which is not rounded again as a draft
    with tightfit.load(folder, context=600, draft=folder) as model:
        stats = model.generate(PROMPT, **ANSWERS[1], ignore_eos=True).stats
    assert stats.accepted_tokens > 0.7 * stats.generated_tokens


TREE = {(1,): 0.5, (1, 2): 0.3, (1, 2, 3): 0.2, (1, 4): 0.1, (5,): 0.3, (5, 6): 0.2, (5, 6, 7): 0.1, (8,): 0.1}


@pytest.mark.parametrize(
    ("family", "options", "length"),
    [
        ("llama", {}, 637),  # its branches begin and give back a page
        ("llama", {}, 639),
        ("llama", {"kv": KVOptions.parse("affine4")}, 640),
        pytest.param("llama", {"device": "stand-in"}, 125, marks=pytest.mark.slow),
        ("gpt_oss", {"kv_limit": 256}, 600),
        ("gemma3_text", {}, 636),
        pytest.param("glm_moe_dsa", {}, 637, marks=pytest.mark.slow),
    ],
)
def test_each_node_of_a_tree_has_the_bits_of_its_own_chain(checkpoints, family, options, length):
    def start(runner):
        ids = tiny.ids(length)
        for position in range(0, length, runner.chunk_tokens):
            part = ids[position : position + runner.chunk_tokens]
            runner.submit(Batch([Segment(0, position, len(part))], [False] * len(part), part))

    def step(runner, position, token):
        return runner.submit(Batch([Segment(0, position, 1)], [True], [token], logits_for=[0])).logits[0]

    def assert_same(logits, expected):  # eager torch's last bits depend on the batch, with or without a tree
        np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-3 if gpu else 0)

    gpu = ops.open_gpu(options["device"], "1GB", None, whole_process=False) if "device" in options else None
    planner = tiny.planner(checkpoints(family), gpu=gpu, **options)
    expected = {}
    with closing(planner.load_runner(planner.plan(1024))) as runner:
        for leaf in ((1, 2, 3), (1, 4), (5, 6, 7), (8,)):
            start(runner)
            for depth, token in enumerate((9, *leaf)):
                expected[leaf[:depth]] = step(runner, length + depth, token)
            runner.free(0)

    layout = TreeLayout.likeliest_last(TREE)
    assert layout.last_path == (1, 2, 3)
    assert len(layout) == len(TREE)
    with closing(planner.load_runner(planner.plan(1024) if gpu else tiny.tightest_plan(planner, 1024))) as runner:
        start(runner)
        batch = Batch(layout.segments(Segment(0, length, 1)), [True] * 9, [9, *layout.token_ids], logits_for=range(9))
        if not runner.capacity.can_truncate:
            batch.tentative = layout.tentative()
        assert_same(runner.submit(batch).logits, [expected[path] for path in ((), *layout.rows)])
        if runner.capacity.can_truncate:
            runner.truncate(0, length + 2)
            assert_same(step(runner, length + 2, 4), expected[1, 4])
        else:
            assert_same(step(runner, length + 1, 5), expected[5,])


def test_a_single_tentative_token_is_not_replayed_for_good(checkpoints):
    planner = tiny.planner(checkpoints("gemma3_text"))
    with closing(planner.load_runner(planner.plan(128))) as runner:
        runner.submit(Batch([Segment(0, 0, 2)], [False] * 2, [1, 2]))
        runner.submit(Batch([Segment(0, 2, 1)], [True], [3]))
        runner.submit(Batch([Segment(0, 3, 1)], [True], [4], tentative=[1]))
        assert runner.store.kv.length(0) == 3


@pytest.mark.parametrize("is_tentative", [False, True])
def test_a_cluster_remembers_what_a_sequence_keeps_of_a_tree(is_tentative):
    layout = TreeLayout.likeliest_last(TREE)
    tentative = layout.tentative() if is_tentative else ()
    history = TokenHistory()
    history.add(Batch(layout.segments(Segment(0, 0, 1)), [True] * 9, [9, *layout.token_ids], tentative=tentative))
    ((_, replayed),) = history.replay(chunk_tokens=64)
    assert replayed.token_ids == ([9] if is_tentative else [9, 1, 2, 3])


def test_recurrent_state_refuses_a_tree(checkpoints):
    planner = tiny.planner(checkpoints("qwen3_5_text"))
    batch = Batch([Segment(0, 0, 2), Segment(0, 1, 1)], [True] * 3, [1, 2, 3])
    with closing(planner.load_runner(planner.plan(128))) as runner, pytest.raises(ValueError, match="cannot branch"):
        runner.submit(batch)


paths = st.lists(st.integers(0, 2), min_size=1, max_size=4).map(tuple)


@given(st.lists(paths, min_size=1, max_size=8, unique=True), paths)
def test_every_row_of_a_layout_sees_its_own_ancestors(wanted, stored):
    layout = TreeLayout(wanted, stored=stored)
    tokens = iter(layout.token_ids)
    seen = []
    for segment in layout.segments(Segment(0, 0, 0)):
        assert segment.position <= len(stored)
        for position in range(segment.position, segment.position + segment.tokens):
            stored = (*stored[:position], next(tokens))
            seen.append(stored)
    assert [seen[layout.rows[path]] for path in wanted] == wanted
    assert stored == layout.last_path


@given(st.integers(-(1 << 63), 1 << 64), st.integers(0, 1 << 20))
def test_a_draft_knows_the_samplers_noise(seed, position):
    logits = np.linspace(-1, 0, 150, dtype=np.float32)
    sampler = Sampler(temperature=0.5, seed=seed)
    assert (logits + sampler.noise(range(150), position)).argmax() == sampler(logits, range(position))


def test_a_long_text_reaches_the_draft_in_little_more_than_its_own_memory(checkpoints):
    planner = tiny.planner(checkpoints("llama"))
    text = array("i", [tiny.VOCABULARY - 1, tiny.VOCABULARY + 5] * 100_000)
    with closing(planner.load_runner(planner.plan(64))) as runner:
        proposer = DraftModelProposer(runner, target_vocab_size=tiny.VOCABULARY + 9, target_can_branch=True)
        tracemalloc.start()
        proposer._start_draft(Request(text, max_tokens=9))
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert set(proposer._scheduler.waiting[0].tokens) == {tiny.VOCABULARY - 1}
    assert peak_bytes < 4 * len(text) * text.itemsize


def test_the_budget_counts_a_draft_models_own_threads(checkpoints):
    def bytes_for_more_threads(draft):
        few, many = (tiny.planner(checkpoints("llama"), draft=draft, threads=count).opened for count in (1, 9))
        return many.working_bytes - few.working_bytes

    assert bytes_for_more_threads(checkpoints("llama")) - bytes_for_more_threads("lookup") > thread_overhead_bytes(8)


def test_lookup_is_the_default_only_where_weights_stream(checkpoints, slow_steps):
    def generate(model):
        with model:
            return model.generate(PROMPT[:4], max_tokens=20, logit_bias={7: 99})

    folder = checkpoints("llama")
    resident = generate(tightfit.load(folder, context=256))
    assert not resident.stats.drafted_tokens
    default, off = tiny.planner(folder), tiny.planner(folder, draft="none")
    for planner in (default, off):
        streamed = generate(tiny.model_with(planner, tiny.tightest_plan(planner, 256)))
        assert streamed.token_ids == resident.token_ids
        assert bool(streamed.stats.accepted_tokens) == (planner is default)


def test_the_default_adds_nothing_to_the_smallest_budget(checkpoints):
    planner = tiny.planner(checkpoints("llama"), "1MB")
    assert planner.draft.takes_memory(0)
    off = copy(planner)
    off.draft = None
    assert planner.minimum(256) == off.with_workload(Workload()).minimum(256)


@pytest.mark.parametrize(("type", "error"), [("q8_0", 0.01), ("q4_1", 0.1)])
def test_a_drafts_floats_are_rounded_as_they_are_read(checkpoints, type, error):
    def head(spec, shards=None):
        plan = planner_for(spec.device, spec.weight_map, EXACT_KV, overhead_bytes=0, vocab_size=0).plan(1 << 30, 64)
        options = {"weight_map": spec.weight_map, "plan": plan, "device": spec.device, "shards": shards and shards()}
        with closing(ModelRunner.load(spec.decoder, spec.layers, **options)) as runner:
            return runner.head_rows(range(tiny.VOCABULARY))

    stored = tiny.planner(checkpoints("llama")).spec
    resolver = RoundingResolver(stored.base_checkpoint, type)
    rounded = replace(stored, resolver=resolver)
    assert rounded.weight_map.types >= {type}
    assert rounded.weight_map.dense_bytes < 0.6 * stored.weight_map.dense_bytes
    exact = head(stored)
    assert 0 < np.linalg.norm(head(rounded, resolver.open_shards) - exact) < error * np.linalg.norm(exact)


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
        server.complete("ab", max_tokens=8, logit_bias={7: 99})  # before steps of two sizes are timed, drafts seem free
        assert list(pool.map(lambda number: ask(server, number), range(6))) == expected
        assert server.metrics()["drafted_tokens_total"] > 0


def test_both_models_keep_one_budget(tmp_path):
    shape = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 4}
    model, draft = tiny.save(tmp_path / "model", "llama", **shape), tiny.save(tmp_path / "draft", "qwen3", **shape)
    asked = "--draft", draft, "--context", 256
    least = forked("plan", model, *asked, "--json").json["minimum_bytes"]
    assert least - forked("plan", model, *asked[2:], "--json").json["minimum_bytes"] > 15e6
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


@given(st.lists(st.integers(0, 2), min_size=1, max_size=30), st.lists(st.integers(0, 2), max_size=3))
def test_lookup_offers_what_followed_the_last_token(text, path):
    last = [*text, *path][-1]
    candidates = look_up(array("i", text), tuple(path))
    assert set(candidates) == {token for before, token in pairwise(text) if before == last}
    assert sum(candidates.values()) < 1


def test_lookup_prefers_the_longer_match_and_then_the_later():
    assert list(look_up([1, 2, 3, 7, 9, 3, 8, 9, 3, 6, 1, 2], (3,))) == [7, 6, 8]


def simulate(monkeypatch, right, step_seconds, guess_seconds, tokens=256):
    """The speed as a multiple of that without a draft, and the mean size of a draft, on a made-up clock.

    The draft believes in its first, second and third guess as if `right` were 0.6. No token repeats.
    """
    clock = [0.0]
    draw = random.Random(0)
    request = Request([0])

    def guess(position, rank):
        return 4 * position + rank

    class Guesser:
        def propose(self, nodes):
            clock[0] += guess_seconds
            return [{guess(len(request.tokens) + len(path), n): 0.6 * 0.4**n for n in range(3)} for _, path in nodes]

        def reset(self):
            pass

    monkeypatch.setattr(speculator.time, "perf_counter", lambda: clock[0])
    policy = Speculator(Guesser(), logit_rows=60, can_branch=True)
    sizes = []
    while len(request.tokens) < tokens:
        draft = policy.propose_drafts({request: MAX_DRAFT_DEPTH}, 1, 63).get(request)
        nodes = draft.layout.rows if draft else {}
        seconds = step_seconds(1 + len(nodes)) * draw.uniform(0.9, 1.1)
        policy.step_times.add(1 + len(nodes), seconds)
        clock[0] += seconds
        sizes.append(len(nodes))
        sampled = ()
        while not sampled or sampled in nodes:
            rank = next((rank for rank in range(3) if draw.random() < right), 3)
            sampled += (guess(len(request.tokens) + len(sampled), rank),)
        request.tokens.extend(sampled)
        request.drafted_tokens += len(nodes)
        if draft:
            policy.record_sampled(draft, sampled)
    return request.generated_tokens * step_seconds(1) / clock[0], np.mean(sizes)


def test_trees_are_as_large_as_pays(monkeypatch):
    def streamed(knee):
        return lambda tokens: max(1, tokens / knee)

    def resident(tokens):
        return 0.6 + 0.4 * tokens

    for knee, least_gain in ((12, 2.4), (48, 3.2)):
        gain, size = simulate(monkeypatch, 0.6, streamed(knee), 0.01)
        assert gain > least_gain
        assert 0.5 * knee < size < 1.2 * knee
    gain, size = simulate(monkeypatch, 0.8, resident, 0.1)
    assert gain > 1
    assert size < 3
    gain, size = simulate(monkeypatch, 0, streamed(16), 0.035, tokens=64)
    assert gain > 0.95
    assert size < 2
    for step_seconds, guess_seconds in ((streamed(12), 0.02), (resident, 0.1), (resident, 1), (resident, 0)):
        assert simulate(monkeypatch, 0, step_seconds, guess_seconds)[0] > 0.93

"""Memory follows the work: the KV cache and loans take it from the weights, give it back, and change no answer."""

import errno
import json
import os
import re
import threading
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
from arena_pages import resident_bytes
from call_counting import counting
from commands import forked
from commands import tightfit as measured
from serving import serving, smallest_budget

import tightfit
from tightfit.config import EngineConfig
from tightfit.engine.loader import Hardware, create_planner
from tightfit.engine.plan_report import build_plan_report
from tightfit.kv.options import KVOptions
from tightfit.memory.budget import Budget
from tightfit.memory.loans import MemoryLoans
from tightfit.memory.planner import ArenaPlanner
from tightfit.memory.workload import Reserve, Workload
from tightfit.platform import process
from tightfit.platform.arena import Arena, Region
from tightfit.runtime.batch import Batch, Segment
from tightfit.runtime.decode_replay import DecodeReplay
from tightfit.sizes import MB, MIB

LONG_CONTEXT = 8192
IDS = tiny.ids(2048)


def snug_plan(planner, *, context=2048, loanable=0):
    """Returns about the smallest plan that holds all the weights during a short chat."""
    weight_map = planner.spec.weight_map
    arena_planner = ArenaPlanner(weight_map, planner.kv, 0, 0, workload=Workload(loanable=Reserve(loanable)))
    minimum = arena_planner.minimum(context)
    plans = (arena_planner.plan(budget, context) for budget in range(minimum, minimum + 20 * MB, 100_000))
    return next(plan for plan in plans if plan.is_resident(weight_map) and (weight_map.tied or plan.embedding_bytes))


def answer(runner, prompt_tokens, sampled=6, before_step=lambda step: None):
    """Returns the logits of some sampled tokens after a prompt, and the bytes that the last of them read."""
    for start in range(0, prompt_tokens, runner.chunk_tokens):
        ids = IDS[start : min(prompt_tokens, start + runner.chunk_tokens)]
        runner.submit(Batch([Segment(0, start, len(ids))], [False] * len(ids), ids))
    logits = []
    for position in range(prompt_tokens, prompt_tokens + sampled):
        before_step(position - prompt_tokens)
        read_before = runner.io_counters().bytes_read
        logits.append(runner.submit(Batch([Segment(0, position, 1)], [True], [IDS[position]], logits_for=[0])).logits)
    runner.free(0)
    return np.concatenate(logits).tobytes(), runner.io_counters().bytes_read - read_before


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_a_long_sequence_displaces_weights_which_then_come_back(family, tmp_path, monkeypatch):
    planner = tiny.planner(tiny.save(tmp_path, family, num_hidden_layers=16, num_key_value_heads=4))
    with closing(planner.load_runner(planner.plan(1024))) as ample:
        short, _ = answer(ample, 20)
        long, _ = answer(ample, 600)
    replays = counting(monkeypatch, DecodeReplay, "replay")
    with closing(planner.load_runner(snug_plan(planner, context=1024))) as runner:
        assert answer(runner, 20) == (short, 0)
        assert len(replays) == 5
        read_before = runner.io_counters().bytes_read
        logits, _ = answer(runner, 600)
        assert logits == long
        assert runner.io_counters().bytes_read > read_before  # any one token may find all its experts cached
        assert len(replays) == 5
        assert answer(runner, 20) == (short, 0)
        assert len(replays) == 10


def test_a_hole_stays_empty_beside_huge_pages():
    arena = Arena(16 * MIB)
    arena.bytes[:] = 1
    hole = Region(3 * MIB + 4096, 8 * MIB - 8192)
    arena.move_hole(hole)
    arena.bytes[: hole.start] = 2
    arena.bytes[hole.end :] = 2
    assert resident_bytes(arena) == 16 * MIB - hole.size
    arena.release()


def huge_page_bytes(arena):
    """Returns how much of an arena is in huge pages."""
    start = arena.bytes.ctypes.data
    mappings = re.findall(r"^(\w+)-\w+ .*?^AnonHugePages: +(\d+)", Path("/proc/self/smaps").read_text(), re.M | re.S)
    return sum(1024 * int(size) for address, size in mappings if 0 <= int(address, 16) - start < len(arena.bytes))


def test_an_arena_ends_in_huge_pages_and_mends_those_that_its_hole_has_left():
    arena = Arena(17 * MIB)
    arena.bytes[:] = 1
    assert resident_bytes(arena) == 17 * MIB and (arena.bytes.ctypes.data + 17 * MIB) % (2 * MIB) == 0
    assert arena.next_huge_page(2 * MIB) == arena.next_huge_page(3 * MIB) == 3 * MIB
    if huge_page_bytes(arena) < 16 * MIB or tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) < (6, 1):
        pytest.skip("This system gives no huge pages, or cannot put them together.")
    mapping = arena._mapping
    refusals = []

    def madvise(*arguments):
        try:
            mapping.madvise(*arguments)
        except OSError as error:
            refusals.append(error.errno)

    arena._mapping = SimpleNamespace(madvise=madvise)
    for start in (4 * MIB, 8 * MIB, 12 * MIB):
        arena.move_hole(Region(start, start + 4096))
    assert set(refusals) <= {errno.EAGAIN, errno.EBUSY, errno.ENOMEM}  # a busy system may have no huge page to give
    assert huge_page_bytes(arena) == (14 - 2 * len(refusals)) * MIB
    assert resident_bytes(arena) == 17 * MIB - 4096
    assert np.count_nonzero(arena.bytes) == 17 * MIB - 3 * 4096
    arena.release()


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("wide"), "llama", hidden_size=256, intermediate_size=2048)


@pytest.mark.threads
def test_a_loan_from_another_thread_leaves_the_process_at_once(wide):
    planner = tiny.planner(wide)
    plan = snug_plan(planner, loanable=6 * MB)
    loans = MemoryLoans(plan.loanable_bytes)
    with closing(planner.load_runner(plan, loans)) as runner:
        expected, _ = answer(runner, 20)
        arena = runner.store._host_arena
        assert resident_bytes(arena) > plan.arena_bytes - 5 * MB
        excesses = []

        def borrow_repeatedly():
            for size in (6 * MB, MB, 5 * MB) * 5:
                with loans.borrow(size), runner.store.lock:  # or the hole might move while its pages are counted
                    excesses.append(resident_bytes(arena) + size - plan.arena_bytes)

        borrower = threading.Thread(target=borrow_repeatedly)
        borrower.start()
        while borrower.is_alive():
            assert answer(runner, 20)[0] == expected
        assert len(excesses) == 15 and max(excesses) <= 8192

        with loans.borrow(6 * MB):
            logits, read_bytes = answer(runner, 20)
        assert logits == expected and read_bytes > 0
        assert answer(runner, 20) == (expected, 0)


@pytest.mark.threads
@pytest.mark.parametrize(("family", "kv"), [("llama", None), ("llama", "int8"), ("gemma3_text", None)])
def test_pages_in_an_unused_reserve_spill_when_it_is_borrowed(family, kv, checkpoints):
    planner = tiny.planner(checkpoints(family), kv=kv and KVOptions.parse(kv))
    with closing(planner.load_runner(planner.plan(1024))) as ample:
        expected, _ = answer(ample, 900, sampled=8)
    workload = Workload(loanable=Reserve(2 * MB))
    arena_planner = ArenaPlanner(planner.spec.weight_map, planner.kv, 0, 0, workload=workload)
    plan = arena_planner.plan(arena_planner.minimum(1024), 1024)
    loans = MemoryLoans(plan.loanable_bytes)
    with closing(planner.load_runner(plan, loans)) as runner:
        loan = loans.borrow(0)
        spilled = []

        def borrow_in_turn(step):
            borrower = threading.Thread(target=loan.resize, args=[2 * MB if step in (2, 3, 6) else 0])
            borrower.start()
            borrower.join()
            spilled.append(runner.store.kv.store.spilled_count > 0)
            assert resident_bytes(runner.store._host_arena) + loan.size <= plan.arena_bytes + 8192

        assert answer(runner, 900, sampled=8, before_step=borrow_in_turn)[0] == expected
        assert spilled == [False, False, True, True, True, False, True, True]


def test_a_loan_that_is_out_before_loading_is_honoured(wide):
    planner = tiny.planner(wide)
    plan = snug_plan(planner, loanable=6 * MB)
    loans = MemoryLoans(plan.loanable_bytes)
    with loans.borrow(6 * MB), closing(planner.load_runner(plan, loans)) as runner:
        answer(runner, 100)
        assert resident_bytes(runner.store._host_arena) <= plan.arena_bytes - 6 * MB + 8192
        with pytest.raises(ValueError, match="more than the 6,000,000 that were reserved"):
            loans.borrow(6 * MB + 1)


@pytest.mark.parametrize("family", ["llama", "granitemoe", "qwen3_5_moe", "gemma3_text"])
@pytest.mark.parametrize("serving", [False, True])
def test_every_plan_keeps_its_budget_and_what_it_guarantees(family, serving, checkpoints):
    planner = tiny.planner(checkpoints(family))
    workload = Workload(serving=serving, loanable=Reserve(300_000, per_context_token=100))
    arena_planner = ArenaPlanner(planner.spec.weight_map, planner.kv, 0, 0, workload=workload)
    for surplus in (0, *np.geomspace(10**4, 10**8, 25).astype(int).tolist()):
        budget = arena_planner.minimum(LONG_CONTEXT) + surplus
        plan = arena_planner.plan(budget, LONG_CONTEXT)
        assert plan.peak_bytes <= budget and plan.chunk_tokens >= 64 and plan.max_heap_bytes >= plan.kv.min_bytes
        assert plan.heap_limit(plan.loanable_bytes + plan.max_table_bytes) >= plan.kv.min_bytes
        if not plan.is_resident(planner.spec.weight_map):
            assert plan.peak_bytes > budget - 4096


def test_plan_says_from_which_length_weights_stream_and_the_cache_spills(wide, monkeypatch):
    planner = tiny.planner(wide)
    plan = snug_plan(planner, context=32768)
    monkeypatch.setattr(planner, "plan", lambda context: plan)
    report = build_plan_report(planner)
    assert not report.read_bytes_per_token and 256 < report.streams_from_tokens < report.spills_from_tokens
    assert plan.sequence_bytes(report.spills_from_tokens - 1) <= plan.max_heap_bytes < plan.sequence_bytes(32768)
    ample = build_plan_report(tiny.planner(wide))
    assert (ample.streams_from_tokens, ample.spills_from_tokens, ample.kv_spilled_bytes) == (None, None, 0)


def test_old_prefixes_make_way_for_weights_but_the_last_stays(checkpoints):
    planner = tiny.planner(checkpoints("llama"))
    with tiny.model_with(planner, replace(planner.plan(), idle_pages=3)) as model:

        def cached_tokens(letter, length):
            return model.chat([{"role": "user", "content": letter * length}], max_tokens=1).stats.cached_tokens

        assert [cached_tokens("a", 300), cached_tokens("a", 310) >= 300] == [0, True]
        assert cached_tokens("b", 70) < 64 and cached_tokens("c", 20) < 20
        assert cached_tokens("b", 70) >= 70
        assert cached_tokens("a", 300) < 64


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    """A model whose KV cache, of 12 MB for a full context, is more than its smallest budget can hold."""
    settings = {"hidden_size": 64, "head_dim": 96, "num_attention_heads": 2, "num_hidden_layers": 2}
    return tiny.save(tmp_path_factory.mktemp("long"), "llama", **settings, max_position_embeddings=LONG_CONTEXT)


def test_the_context_is_the_models_own_at_every_budget(long_model):
    minimum = tiny.planner(long_model).minimum(LONG_CONTEXT)
    with tightfit.load(long_model, memory=minimum) as model:
        assert (
            model.context == LONG_CONTEXT and model._engine.plan.heap_limit(model._engine.plan.loanable_bytes) < 2 * MB
        )


def named_minimum(*arguments):
    return int(re.search(r"--memory (\d+)MB", measured(*arguments, "--memory", 1).refusal)[1]) * MB


LONG_TEXT = tiny.LICENCE.read_text()[:6000]


@pytest.mark.slow
@pytest.mark.parametrize(("prompt", "tokens"), [("hi", 700), (LONG_TEXT, 100)], ids=["short", "long"])
def test_run_gives_the_same_answer_at_the_smallest_budget(long_model, prompt, tokens):
    arguments = "run", long_model, prompt, "--max-tokens", tokens, "--ignore-eos", "--seed", 0, "--json"
    minimum = named_minimum(*arguments)
    smallest = measured(*arguments, "--memory", minimum)
    assert smallest.peak <= minimum
    assert len(smallest.json["token_ids"]) == tokens
    assert smallest.json["token_ids"] == forked(*arguments, "--memory", "1GB").json["token_ids"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:deprecated")
def test_serve_gives_the_same_answer_at_the_smallest_budget(long_model):
    with tightfit.load(long_model, memory="1GB") as model:
        expected = model.generate(LONG_TEXT, max_tokens=100, seed=0, ignore_eos=True).text
    minimum = smallest_budget(long_model)
    with serving(long_model, "--memory", minimum) as server:
        found = server.complete(LONG_TEXT, max_tokens=100, seed=0, extra_body={"ignore_eos": True})
        assert found.usage.prompt_tokens >= 6000 and found.choices[0].text == expected
        assert server.peak() <= minimum


@pytest.mark.slow
def test_decide_gives_the_same_rows_at_the_smallest_budget(long_model, tmp_path):
    questions = {name: {"type": "noul", "instructions": f"Is it {name}?"} for name in ("long", "free")}
    records = tmp_path / "records.jsonl"
    states = ["Short.", LONG_TEXT, "Short again."]
    records.write_text("\n".join(json.dumps({"state": state, "questions": questions}) for state in states))
    arguments = "decide", long_model, records, "--logits", "--out"
    minimum = named_minimum(*arguments, tmp_path / "smallest.jsonl")
    smallest = measured(*arguments, tmp_path / "smallest.jsonl", "--memory", minimum)
    assert smallest.status == 0 and smallest.peak <= minimum, smallest.err
    assert forked(*arguments, tmp_path / "ample.jsonl", "--memory", "1GB").status == 0
    assert (tmp_path / "smallest.jsonl").read_text() == (tmp_path / "ample.jsonl").read_text()


@pytest.mark.usefixtures("slow_steps")
def test_a_draft_models_cache_grows_on_a_loan_and_spills(long_model):
    options = {"max_tokens": 12, "seed": 0, "ignore_eos": True}
    with tightfit.load(long_model) as model:
        expected = model.generate(IDS, **options).token_ids
    planner = tiny.planner(long_model, draft=long_model)
    planner.budget.bytes = planner.minimum(LONG_CONTEXT)
    plan = planner.plan()
    assert plan.draft_loan_bytes < plan.sequence_bytes(len(IDS))
    with tiny.model_with(planner, plan) as model:
        completion = model.generate(IDS, **options)
        assert completion.token_ids == expected and completion.stats.accepted_tokens
        assert model._engine.loans.borrowed_bytes > plan.draft_loan_bytes // 2


def test_a_servers_smallest_budget_has_fewer_sequences_in_a_long_context(checkpoints):
    planner = tiny.planner(checkpoints("llama"))
    workload = Workload(running=16, sequences=80, serving=True)
    arena_planner = ArenaPlanner(planner.spec.weight_map, planner.kv, 0, 0, workload=workload)
    short, long = 512, 1 << 20
    assert arena_planner.plan(arena_planner.minimum(short), short).sequences == 80
    assert 2 <= arena_planner.plan(arena_planner.minimum(long), long).sequences < 80
    assert arena_planner.minimum(long) - arena_planner.minimum(short) < 8 * MB
    assert arena_planner.plan(1000 * MB, long).sequences == 80


def test_overhead_that_a_command_does_not_use_goes_to_the_arena(tmp_path, monkeypatch):
    model = tiny.save(tmp_path, "llama", hidden_size=256, intermediate_size=2048, num_hidden_layers=12)

    def gain(*, surplus, unused_at_planning=12 * MB, unused_at_loading=12 * MB, whole_process=True):
        """Returns how much the arena grows, if so much of what is declared for the process is not in use."""
        monkeypatch.setattr(process, "peak_resident_bytes", lambda: 0)
        monkeypatch.setattr(process, "resident_bytes", lambda: 0)
        budget = Budget("1GB", whole_process=whole_process, hypothetical=True)
        create_planner(EngineConfig(model=model), Hardware(budget))
        declared = budget.accounted_bytes
        monkeypatch.setattr(process, "resident_bytes", lambda: declared - unused_at_planning)
        planner = create_planner(EngineConfig(model=model), Hardware(budget))
        budget.bytes = planner.minimum(planner.context()) + surplus
        plan = planner.plan()
        monkeypatch.setattr(process, "resident_bytes", lambda: declared - unused_at_loading)
        larger = planner.enlarge(plan)
        assert larger.peak_bytes <= budget.bytes and larger.context == plan.context
        return pytest.approx(larger.arena_bytes - plan.arena_bytes, abs=0.1 * MB)

    assert gain(surplus=10 * MB) == 4 * MB  # the other 8 MB are the margin
    assert gain(surplus=10 * MB, unused_at_loading=10 * MB) == 2 * MB
    assert gain(surplus=10 * MB, unused_at_loading=40 * MB) == 4 * MB
    assert gain(surplus=10 * MB, unused_at_loading=-5 * MB) == 0
    assert gain(surplus=10 * MB, whole_process=False) == 0
    assert gain(surplus=2 * MB) == MB
    assert gain(surplus=0) == 0

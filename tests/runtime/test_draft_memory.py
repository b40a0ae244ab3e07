"""A draft model that stands aside gives its memory to the model's streamed weights, and takes it back when it pays."""

from contextlib import closing
from itertools import count
from unittest.mock import Mock, call

import pytest
import tiny
from arena_pages import resident_bytes

from tightfit.engine.engine import Engine
from tightfit.memory.weight_store import WeightStore
from tightfit.memory.workload import Workload
from tightfit.runtime.request import Request
from tightfit.runtime.sampler import Sampler
from tightfit.runtime.speculation import draft_memory, proposers, speculator
from tightfit.runtime.speculation.calibration import Calibration
from tightfit.runtime.speculation.draft_memory import DraftMemory
from tightfit.sizes import MB

CONTEXT = 128


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("wide"), "llama", hidden_size=256, intermediate_size=4096)


def answer(engine, after_step=lambda: None):
    sampler = Sampler(temperature=0)
    engine.scheduler.add(request := Request(tiny.ids(20), 24, sampler, sampler=sampler))
    while engine.scheduler.step():
        after_step()
    assert not request.error
    return request


@pytest.mark.parametrize("streams_little", [False, True])
def test_the_memory_changes_hands_inside_the_budget(folder, set_step_seconds, monkeypatch, streams_little):
    set_step_seconds(lambda tokens: 1e6 * max(12, tokens))  # beside which loading takes no time
    planner = tiny.planner(folder, draft=folder, threads=1).with_workload(Workload(reserves_own_text=True))
    budgets = count(planner.arena_planner.minimum(CONTEXT) + 2 * MB, MB // 4)
    plans = (planner.arena_planner.plan(budget, CONTEXT) for budget in budgets)
    most_bytes = planner.draft.weight_bytes * (0.6 if streams_little else 2)
    plan = next(plan for plan in plans if planner.draft.shared_bytes(plan) < most_bytes)
    shared_bytes = planner.draft.shared_bytes(plan)
    assert shared_bytes > (MB if streams_little else 0.9 * planner.draft.weight_bytes)

    with closing(Engine(planner, plan)) as engine:
        policy = engine.scheduler._speculator
        target, draft = engine.runner.store, policy._proposer._runner.store
        planned_bytes = plan.arena_bytes + draft.plan.resident_bytes + draft.plan.vector_bytes
        planned_bytes += draft.plan.staging_bytes + draft.plan.repack_bytes

        def check_budget():
            assert resident_bytes(target._host_arena) + resident_bytes(draft._host_arena) <= planned_bytes + 16384

        def withhold(store, size, original=WeightStore.withhold):
            original(store, size)
            check_budget()

        def kept_bytes():
            return sum(chunk.footprint_bytes for chunk in target._weights._dense._chunks if chunk.loaded)

        monkeypatch.setattr(WeightStore, "withhold", withhold)
        first = answer(engine, check_budget)
        kept_beside_draft = kept_bytes()
        assert first.accepted_tokens > 10

        monkeypatch.setattr(speculator, "look_up", lambda *_: {})  # so that what is accepted is the draft's
        with monkeypatch.context() as wrong:
            wrong.setattr(proposers, "likely_tokens", lambda *_: {tiny.VOCABULARY - 1: 0.9})
            policy._proposer_calibration = Calibration()
            assert answer(engine, check_budget).tokens == first.tokens
        assert kept_bytes() > kept_beside_draft + shared_bytes // 2

        policy._proposer_calibration = Calibration()
        again = answer(engine, check_budget)
        assert again.tokens == first.tokens and again.accepted_tokens > 10


def test_a_model_that_streams_nothing_takes_none_of_it(folder):
    planner = tiny.planner(folder, draft=folder)
    assert planner.draft.shared_bytes(planner.plan(CONTEXT)) == 0


def test_it_changes_hands_once_waiting_has_cost_as_much_as_loading(monkeypatch):
    monkeypatch.setattr(draft_memory, "time", Mock(perf_counter=Mock(side_effect=[0, 2])))
    stores = Mock()
    memory = DraftMemory(draft=stores.draft, target=stores.target, shared_bytes=7, slowdown=0.125, load_seconds=2)
    for _ in range(2):  # a step that uses the draft starts the count again
        assert memory.claim(gain_seconds=0.1)
        for _ in range(16):
            memory.record_idle(step_seconds=1, reliability=1)
    assert not stores.mock_calls
    memory.record_idle(step_seconds=1, reliability=1)
    assert stores.mock_calls == [call.draft.withhold(7), call.target.withhold(0)]

    assert [memory.claim(gain_seconds=0.75) for _ in range(3)] == [False, False, True]
    assert stores.mock_calls[2:] == [call.target.withhold(7), call.draft.withhold(0)]
    memory.record_idle(step_seconds=1, reliability=0.02)  # one that is always wrong goes at once
    assert stores.mock_calls[4:] == stores.mock_calls[:2]

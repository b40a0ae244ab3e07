"""Batching, shared prefixes and giving pages back change no token, and never ask for more room than there is."""

import random
from contextlib import closing, contextmanager
from dataclasses import replace

import pytest
import tiny

from tightfit.engine.request import Request
from tightfit.engine.sampling import Sampler
from tightfit.engine.scheduler import Scheduler
from tightfit.kv.options import KvOptions
from tightfit.memory.plan import Demand

TEXT = tiny.ids(600)
KINDS = {
    "plain": ("llama", KvOptions()),
    "encoded": ("llama", KvOptions.parse("affine4")),
    "limited": ("llama", KvOptions.parse("int8", 320, "spectral")),
    "recurrent": ("qwen3_5_text", KvOptions()),
}


@pytest.fixture
def scheduling(checkpoints):
    @contextmanager
    def make(kind, sequences=4, pages=None, context=640, step_tokens=100):
        family, kv = KINDS[kind]
        blueprint = tiny.blueprint(checkpoints(family)).with_kv(kv).with_demand(Demand(4, sequences), 0)
        plan = blueprint.plan(context)
        assert plan.sequences == sequences
        stage = blueprint.stage(replace(plan, kv=plan.kv._replace(pages=pages or plan.kv.pages)))
        with closing(stage.store):
            yield Scheduler(stage, step_tokens)

    return make


def ask(prompt, max_tokens=4, seed=0, shares=True):
    """Its `seen` has a digest of every row of logits."""
    sampler, seen = Sampler(seed=seed), []

    def choose(logits, *rest):
        seen.append(hash(logits.tobytes()))
        return sampler(logits, *rest)

    request = Request(prompt, max_tokens, choose, shares=shares, marks={len(prompt) - 1} if shares else set())
    request.seen = seen
    return request


def run(scheduler, *requests):
    """Gives the number of steps."""
    for request in requests:
        scheduler.add(request)
    return sum(iter(scheduler.step, False))


@pytest.mark.parametrize(("sequences", "seed"), [(1, 0), (2, 1), (3, 2), (7, 3)])
@pytest.mark.parametrize("kind", KINDS)
def test_a_crowd_in_a_small_cache_gets_the_logits_that_each_would_alone(scheduling, kind, sequences, seed):
    draw = random.Random(seed)
    cases = [
        (
            TEXT[: draw.choice([0, 64, 130, 300])] + tiny.ids(draw.choice([1, 2, 63, 100]), n % 3),
            draw.choice([1, 9, 140]),
        )
        for n in range(12)
    ]
    crowd = [ask(*case) for case in cases]
    with scheduling(kind, sequences) as scheduler:
        arriving = list(crowd)
        while not all(request.finish_reason for request in crowd):
            if arriving and draw.random() < 0.3:
                scheduler.add(arriving.pop())
            for request in crowd:
                request.paused = draw.random() < (0.7 if request.paused else 0.02)
                if draw.random() < 0.0005:
                    request.finish_reason = request.finish_reason or "cancelled"
            scheduler.step()
        scheduler.step()
        assert (scheduler.running, list(scheduler.waiting), scheduler.sequences.pages(kept=False)) == ([], [], 0)
        for request, (prompt, _) in zip(crowd, cases, strict=True):
            if request.seen:
                run(scheduler, alone := ask(prompt, len(request.seen), shares=False))
                assert request.seen == alone.seen


@pytest.mark.parametrize("kind", ["plain", "encoded", "recurrent"])
def test_answers_that_outgrow_the_cache_take_turns(scheduling, kind):
    crowd, alone = ([ask(tiny.ids(20, n), 250) for n in range(3)] for _ in range(2))
    with scheduling(kind, pages=7, context=320) as scheduler:
        assert run(scheduler, *crowd) < 3 * 250 * 0.8
        assert scheduler.preemptions
        for request in alone:
            run(scheduler, request)
    assert [request.seen for request in crowd] == [request.seen for request in alone]


@pytest.mark.parametrize("kind", KINDS)
def test_several_conversations_each_go_on_from_their_last_prompt(scheduling, kind):
    prompts = [tiny.ids(100, n) for n in range(3)]
    with scheduling(kind, sequences=7, pages=40) as scheduler:
        run(scheduler, *map(ask, prompts))
        run(scheduler, *(later := [ask(prompt + TEXT[:30]) for prompt in prompts]))
    assert [request.cached for request in later] == [100 if kind == "plain" else 99] * 3


@pytest.mark.parametrize("kind", KINDS)
def test_a_beginning_that_requests_have_in_common_is_computed_once(scheduling, kind):
    crowd = [ask(TEXT[:200] + [n] * 10) for n in range(4)]
    with scheduling(kind, sequences=7, pages=40) as scheduler:
        run(scheduler, *crowd)
    assert [request.cached for request in crowd] == [0, 200, 200, 200]


def test_a_long_prompt_holds_up_neither_answers_nor_short_prompts(scheduling):
    answering, long, short = ask([1, 2], 50), ask(TEXT), ask([3, 4])
    with scheduling("plain", pages=20) as scheduler:
        for request in (answering, long, short):
            scheduler.add(request)
            scheduler.step()
        assert (len(answering.seen), long.computed, len(short.seen)) == (3, 99 + 97, 1)

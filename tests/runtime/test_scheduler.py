"""Batching, shared prefixes and giving pages back change no token, and never ask for more room than there is."""

import random
from contextlib import closing, contextmanager
from dataclasses import replace

import pytest
import tiny

from tightfit import CheckpointError
from tightfit.kv.options import KVOptions
from tightfit.memory.workload import Workload
from tightfit.runtime.model_runner import ModelRunner
from tightfit.runtime.request import SOLE_OWNER, CacheOwner, Request
from tightfit.runtime.sampler import Sampler
from tightfit.runtime.scheduler import Scheduler

TEXT = tiny.ids(600)
KINDS = {
    "plain": ("llama", KVOptions()),
    "encoded": ("llama", KVOptions.parse("affine4")),
    "limited": ("llama", KVOptions.parse("int8", 320, "spectral")),
    "sliding": ("gemma3_text", KVOptions()),
    "recurrent": ("qwen3_5_text", KVOptions()),
}
SEVERAL_STATES = {family: (family, KVOptions()) for family in ("gemma4_text", "glm_moe_dsa", "qwen4", "deepseek_v4")}


@pytest.fixture
def scheduling(checkpoints):
    @contextmanager
    def make(kind, sequences=4, pages=None, context=640, step_tokens=100):
        family, kv = (KINDS | SEVERAL_STATES)[kind]
        planner = tiny.planner(checkpoints(family)).with_kv(kv).with_workload(Workload(4, sequences))
        plan = planner.plan(context)
        assert plan.sequences == sequences
        kv = plan.kv._replace(pages=pages or plan.kv.pages)
        more_bytes = max(0, kv.max_bytes - plan.max_heap_bytes)
        plan = replace(plan, kv=kv, max_heap_bytes=kv.max_bytes, spare_bytes=plan.spare_bytes + more_bytes)
        stage = planner.load_runner(plan)
        with closing(stage.store):
            yield Scheduler(stage, step_tokens)

    return make


def ask(prompt, max_tokens=4, seed=0, shares=True, owner=SOLE_OWNER):
    """Its `seen` has a digest of every row of logits."""
    sampler, seen = Sampler(seed=seed), []

    def choose(logits, *rest):
        seen.append(hash(logits.tobytes()))
        return sampler(logits, *rest)

    request = Request(
        prompt, max_tokens, choose, use_prefix_cache=shares, snapshot_lengths={len(prompt) - 1} if shares else set()
    )
    request.seen, request.owner = seen, owner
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
    crowd = [ask(*case, owner=draw.choice([SOLE_OWNER, CacheOwner.new_group(b"")])) for case in cases]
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
        assert (
            scheduler.running,
            list(scheduler.waiting),
            scheduler.block_manager.count_pages(include_cached=False),
        ) == ([], [], 0)
        for request, (prompt, _) in zip(crowd, cases, strict=True):
            if request.seen:
                run(scheduler, alone := ask(prompt, len(request.seen), shares=False))
                assert request.seen == alone.seen


@pytest.mark.parametrize(
    "kind", ["plain", "encoded", "recurrent", *(pytest.param(kind, marks=pytest.mark.slow) for kind in SEVERAL_STATES)]
)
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
    assert [request.cached_tokens for request in later] == [100 if kind == "plain" else 99] * 3


@pytest.mark.parametrize("kind", KINDS)
def test_a_beginning_that_requests_have_in_common_is_computed_once(scheduling, kind):
    crowd = [ask(TEXT[:200] + [n] * 10) for n in range(4)]
    with scheduling(kind, sequences=7, pages=40) as scheduler:
        run(scheduler, *crowd)
    assert [request.cached_tokens for request in crowd] == [0, 200, 200, 200]


def test_a_long_prompt_holds_up_neither_answers_nor_short_prompts(scheduling):
    answering, long, short = ask([1, 2], 50), ask(TEXT), ask([3, 4])
    with scheduling("plain", pages=20) as scheduler:
        for request in (answering, long, short):
            scheduler.add(request)
            scheduler.step()
        assert (len(answering.seen), long.computed_tokens, len(short.seen)) == (3, 99 + 97, 1)


def stranger(prompt, scope=b""):
    return ask(prompt, owner=CacheOwner.new_group(scope))


@pytest.mark.parametrize("when", ["before", "beside", "after"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_steps_do_not_show_how_much_of_a_page_was_guessed(scheduling, kind, when):
    """Timing follows from the steps, so a right guess and a wrong one must make the same ones."""

    def observed(guess):
        victim, guesses = stranger(TEXT[:180]), [stranger(guess) for _ in range(2)]
        together = {
            "before": [guesses[:1], [victim]],
            "beside": [[victim, guesses[0]]],
            "after": [[victim], guesses[:1]],
        }
        steps = []
        with scheduling(kind, sequences=7, pages=40) as scheduler:
            for requests in (*together[when], guesses[1:]):
                for request in requests:
                    scheduler.add(request)
                while scheduler.step():
                    steps.append([(each.cached_tokens, each.computed_tokens) for each in guesses])
        return steps

    wrong = [token ^ 1 for token in TEXT]
    assert observed(TEXT[:160] + wrong[160:170]) == observed(TEXT[:128] + wrong[128:170])


@pytest.mark.parametrize("kind", KINDS)
def test_strangers_share_whole_pages_and_whole_prompts_but_only_in_one_scope(scheduling, kind):
    with scheduling(kind, sequences=9, pages=60) as scheduler:
        run(scheduler, *(crowd := [stranger(TEXT[:200] + [n] * 10) for n in range(3)]))
        run(scheduler, longer := stranger(TEXT[:200] + [2] * 20))
        run(scheduler, elsewhere := stranger(TEXT[:200] + [2] * 20, scope=b"other"))
    assert [request.cached_tokens for request in crowd] == [0, 192, 192]
    assert (longer.cached_tokens, elsewhere.cached_tokens) == (210 if kind == "plain" else 209, 0)


def test_a_guess_is_not_replaced_by_the_prompt_that_it_begins(scheduling):
    with scheduling("plain", sequences=7, pages=40) as scheduler:
        for request in (stranger(TEXT[:30]), stranger(TEXT[:50]), again := stranger(TEXT[:30])):
            run(scheduler, request)
    assert again.cached_tokens == 29


@pytest.mark.parametrize("where", ["sampler", "model"])
@pytest.mark.parametrize("kind", ["plain", "recurrent"])
def test_a_request_that_fails_ends_no_other(scheduling, monkeypatch, kind, where):
    def fail(*_):
        raise IndexError("unlucky")

    submit = ModelRunner.submit
    monkeypatch.setattr(
        ModelRunner, "submit", lambda stage, batch: (fail if 0 in batch.token_ids else submit)(stage, batch)
    )
    crowd, alone = ([ask(tiny.ids(20, n), 12) for n in range(3)] for _ in range(2))
    unlucky = Request([5, 6], 9, fail) if where == "sampler" else ask([5, 0])
    with scheduling(kind) as scheduler:
        for request in crowd:
            scheduler.add(request)
            scheduler.step()
        run(scheduler, unlucky)
        for request in alone:
            run(scheduler, request)
    assert str(unlucky.error) == "unlucky"
    assert [(each.seen, each.finish_reason) for each in crowd] == [(each.seen, "length") for each in alone]


def test_unreadable_weights_end_their_batch_at_once_and_later_requests_are_answered(scheduling, monkeypatch):
    def unreadable(stage, batch):
        reads.append(batch)
        raise CheckpointError("The Hub stopped answering.")

    reads, crowd = [], [ask(tiny.ids(20, n)) for n in range(3)]
    with scheduling("plain") as scheduler:
        run(scheduler, before := ask(TEXT[:20]))
        with monkeypatch.context() as patch:
            patch.setattr(ModelRunner, "submit", unreadable)
            run(scheduler, *crowd)
        run(scheduler, after := ask(TEXT[:20]))
    assert [type(request.error) for request in crowd] == [CheckpointError] * 3
    assert len(reads) == 1
    assert after.seen == before.seen


def test_paused_requests_give_way_to_a_preempted_one_that_they_may_be_waiting_for(scheduling):
    older, younger = (ask(tiny.ids(100, n), 200, shares=False) for n in range(2))
    with scheduling("plain", pages=6, context=320) as scheduler:
        scheduler.add(older)
        scheduler.add(younger)
        while not scheduler.preemptions:
            older.paused = len(older.tokens) > 190
            assert scheduler.step()
        assert older in scheduler.waiting
        older.paused, younger.paused = False, True
        run(scheduler)
        assert (older.finish_reason, younger.finish_reason) == ("length", None)

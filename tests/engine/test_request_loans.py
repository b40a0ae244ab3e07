"""A server's requests borrow their memory, wait when it is used up, and give it back."""

import asyncio
import json
import threading
from contextlib import closing

import pytest
import tiny

from tightfit import TightfitError
from tightfit.config import SamplingParams
from tightfit.engine import loan_pools
from tightfit.engine.async_engine import AsyncEngine
from tightfit.engine.engine import Engine
from tightfit.engine.grammar_slots import GRAMMAR_SLOT_BYTES, GrammarSlots
from tightfit.engine.incremental_json import encode_incrementally
from tightfit.engine.input_processor import Chat
from tightfit.engine.loan_pools import STANDING_BYTES, AsyncLoans, LoanPool
from tightfit.engine.spool import TextSpool
from tightfit.memory.loans import MemoryLoans
from tightfit.runtime.request import Request
from tightfit.server.limits import ServerLimits
from tightfit.sizes import MB
from tightfit.text.structured_output import COMPILATION_BYTES, MATCHER_BYTES, MATCHER_TOKEN_BYTES, index_bytes

LIMITS = ServerLimits(parallel=16, queue=64, ui=False)
HI = Chat([{"role": "user", "content": "Hi"}])
LETTERS = {"type": "string", "pattern": "^[a-z]{20}$"}


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 30))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


def server_planner(folder, *, context, spare_bytes):
    planner = tiny.planner(folder, context=context)
    planner.budget.bytes = LIMITS.minimum_bytes(planner) + spare_bytes
    return LIMITS.applied_to(planner)


def test_borrowers_wait_in_order_and_the_event_loop_goes_on(monkeypatch):
    class SlowLoans(MemoryLoans):
        def resize(self, loan, size):
            if size > loan.size:
                batch_ended.wait()
            super().resize(loan, size)

    async def borrow_in_turn():
        pool = LoanPool(async_loans, 20 * MB)
        (await pool.borrow(STANDING_BYTES)).release()  # which needs nothing from the arena
        first, cancelled, large, small = (asyncio.create_task(pool.borrow(size * MB)) for size in (15, 9, 10, 1))
        await asyncio.sleep(0.02)
        assert not first.done()
        batch_ended.set()
        with await first:
            assert loans.borrowed_bytes == 20 * MB
            cancelled.cancel()
            await asyncio.sleep(0.02)
            assert not large.done() and not small.done()
        with await large, await small:
            # The loan may have been resized between the two, and then has less than the whole advance.
            needed_bytes = 11 * MB - STANDING_BYTES
            await until(lambda: loans.borrowed_bytes <= needed_bytes + loan_pools._ADVANCE_BYTES)
            assert loans.borrowed_bytes >= needed_bytes
        await until(lambda: not loans.borrowed_bytes)
        await pool.borrow(20 * MB)

    monkeypatch.setattr(loan_pools, "_REPAYMENT_SECONDS", 0)
    batch_ended, loans = threading.Event(), SlowLoans(20 * MB)
    with closing(AsyncLoans(loans)) as async_loans:
        try:
            run(borrow_in_turn())
        finally:
            batch_ended.set()


def test_eight_answers_under_a_schema_share_a_batch_and_give_their_memory_back(checkpoints):
    planner = server_planner(checkpoints("llama"), context=256, spare_bytes=100 * MB)
    with closing(Engine(planner, planner.plan())) as engine:
        tasks = [engine.generate(HI, SamplingParams(response_format=LETTERS, seed=seed)) for seed in range(8)]
        while not all(task.generated_tokens for task in tasks):
            engine.step()
        before = [task.generated_tokens for task in tasks]
        engine.step()
        assert [task.generated_tokens for task in tasks] == [tokens + 1 for tokens in before]
        assert engine.loans.borrowed_bytes > 8 * MATCHER_BYTES
        while engine.tasks:
            engine.step()
        for task in tasks:
            assert len(json.loads("".join(output.delta.content for output in task.take_outputs()))) == 20
        assert engine.loans.borrowed_bytes == index_bytes(planner.spec.decoder.vocab_size)


def test_the_oldest_matcher_grows_to_the_context_while_the_others_wait_for_it():
    context = 50_000
    reserve = index_bytes(10) + COMPILATION_BYTES + MATCHER_BYTES + context * MATCHER_TOKEN_BYTES + GRAMMAR_SLOT_BYTES
    slots = GrammarSlots(MemoryLoans(reserve), count=2, max_running=16, vocab_size=10)
    oldest, second, third = (Request([0], max_tokens=context - 1) for _ in range(3))
    assert [slots.acquire(request) for request in (oldest, second, third)] == [True, True, False]
    second.tokens.extend([0] * 4000)
    assert slots.acquire(second)
    second.tokens.extend([0] * 200)
    oldest.tokens.extend([0] * (context - 2))
    assert not slots.acquire(second) and slots.acquire(oldest)
    oldest.cancel()
    slots.release_finished()
    assert slots.acquire(second) and slots.acquire(third)


def test_answers_take_turns_in_the_queues_memory_and_a_later_request_waits_for_it(tmp_path):
    async def ask(**options):
        params = SamplingParams(ignore_eos=True, stop_token_ids=list(range(0, 200, 2)), seed=1)
        return await engine.generate([HI], params, cache_scope=b"", **options)

    async def fill_the_queue():
        first = await ask(n=40)
        assert 1 < first.max_active < 40
        second = asyncio.create_task(ask(n=12))
        await asyncio.sleep(0.05)
        assert not second.done()
        while not first.is_delivered:
            await engine.next_outputs(first)
        assert all(len(answer.request.tokens) == first.prompt_tokens for answer in first.answers)
        engine.release(first)
        assert await engine.next_outputs(await second)

    folder = tiny.save(tmp_path, "llama", max_position_embeddings=131_072)
    planner = server_planner(folder, context=131_072, spare_bytes=0)
    with closing(AsyncEngine("model", planner, planner.plan())) as engine:
        run(fill_the_queue())


def test_a_server_gives_back_a_grammars_memory_whether_it_was_followed_or_refused(checkpoints):
    async def ask(schema):
        return await engine.generate([HI], SamplingParams(response_format=schema), cache_scope=b"")

    async def follow_and_refuse():
        with pytest.raises(TightfitError, match="schema"):
            await ask({"type": "integer", "minimum": 2, "maximum": 1})
        task = await ask(LETTERS)
        assert loans.borrowed_bytes >= COMPILATION_BYTES + held_bytes
        while not task.is_delivered:
            await engine.next_outputs(task)
        engine.release(task)
        await until(lambda: loans.borrowed_bytes < held_bytes + MB)

    planner = server_planner(checkpoints("llama"), context=256, spare_bytes=0)
    held_bytes = index_bytes(planner.spec.decoder.vocab_size)
    with closing(AsyncEngine("model", planner, planner.plan())) as engine:
        loans = engine._engine.loans
        run(follow_and_refuse())


def test_a_long_answer_waits_in_a_file_and_is_sent_as_one_string():
    piece = 'a"\\\n好😀'
    with closing(TextSpool(max_bytes_in_memory=1000)) as spool:
        spool.prefix = "Echo: "
        for _ in range(5000):
            spool.write(piece)
        fragments = list(encode_incrementally({"text": spool}, json.JSONEncoder(ensure_ascii=False)))
    assert json.loads("".join(fragments)) == {"text": "Echo: " + piece * 5000}
    assert max(map(len, fragments)) < 5000

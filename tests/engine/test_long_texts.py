"""What grows with a text is compact, borrowed or on disk, so the smallest budget need not grow with the context."""

import asyncio
import json
import re
import tracemalloc
from contextlib import closing

import pytest
import tiny
from commands import tightfit as measured
from starlette.requests import Request

from tightfit.config import SamplingParams
from tightfit.engine.async_engine import AsyncEngine
from tightfit.engine.input_processor import Chat, InputProcessor
from tightfit.engine.prompt_encoder import ContextLengthError
from tightfit.engine.text_memory import ID_BYTES, RENDERED_COPIES, measure_texts
from tightfit.server import request_body
from tightfit.server.errors import ApiError
from tightfit.server.limits import ServerLimits
from tightfit.server.protocol import ChatCompletionRequest
from tightfit.server.request_body import RequestBodyReader
from tightfit.sizes import MB
from tightfit.text.structured_output import MATCHER_TOKEN_BYTES

LONG = 131_072
LIMITS = ServerLimits(parallel=16, queue=64, ui=False)


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("long"), "llama", max_position_embeddings=LONG)


def user(content):
    return {"role": "user", "content": content}


def smallest_server(folder, context):
    planner = tiny.planner(folder, context=context)
    planner.budget.bytes = LIMITS.minimum_bytes(planner)
    return LIMITS.applied_to(planner)


def upload(chunks, size):
    """A request whose body comes from a queue. An empty chunk ends it."""

    async def receive():
        chunk = await chunks.get()
        return {"type": "http.request", "body": chunk, "more_body": bool(chunk)}

    return Request({"type": "http", "headers": [(b"content-length", b"%d" % size)]}, receive)


def whole_upload(data):
    chunks = asyncio.Queue()
    chunks.put_nowait(data)
    chunks.put_nowait(b"")
    return upload(chunks, len(data))


def test_the_loans_of_the_smallest_budget_grow_only_for_a_grammars_history(long_model):
    planner = tiny.planner(long_model)
    assert planner.smallest_plan(LONG).loanable_bytes == planner.smallest_plan(512).loanable_bytes

    short, long = (smallest_server(long_model, context).smallest_plan(context) for context in (512, LONG))
    assert long.loanable_bytes - short.loanable_bytes < LONG * (MATCHER_TOKEN_BYTES + 55)


def test_a_text_that_the_arena_cannot_lend_for_unloads_the_model_and_changes_no_answer(long_model):
    def answer_around_a_long_text(budget):
        planner = tiny.planner(long_model)
        planner.budget.bytes = budget or planner.arena_planner.minimum(LONG)
        plan = planner.plan() if budget else planner.arena_planner.plan(planner.budget.bytes, LONG)
        with tiny.model_with(planner, plan) as model:
            stream = model.stream("Hi", max_tokens=20, seed=1, ignore_eos=True)
            next(stream)
            with model._engine.encoding([user("a" * 200_000)]):
                stayed_loaded = model._engine.is_loaded
            return stayed_loaded, stream.completion().token_ids

    small, large = answer_around_a_long_text(None), answer_around_a_long_text(1000 * MB)
    assert (small[0], large[0]) == (False, True) and small[1] == large[1]


@pytest.mark.parametrize("kind", ["system", "user", "many"])
def test_encoding_a_chat_takes_no_more_than_its_estimate(long_model, kind):
    prompts = tiny.planner(long_model).prompts
    inputs = InputProcessor(prompts, context=LONG)
    inputs.process(Chat([user("So that the template is compiled.")]), SamplingParams())
    tracemalloc.start()
    messages = {
        "system": lambda: [{"role": "system", "content": "word " * 8000 + "😀</s> "}, user("a")],
        "user": lambda: [user("word " * 8000 + "😀</s> ")],
        "many": lambda: [user(f"{number} ") for number in range(500)],
    }[kind]()
    tokens = len(inputs.process(Chat(messages), SamplingParams()).ids)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    size = measure_texts(messages, prompts.tokenizer, context=LONG)
    assert peak_bytes < RENDERED_COPIES * size.rendered_bytes + size.object_bytes + tokens * ID_BYTES


def test_a_chat_of_countless_empty_messages_is_refused_before_it_is_rendered(long_model):
    with pytest.raises(ContextLengthError, match="so many messages"):
        tiny.planner(long_model).prompts.render([user("")] * 5000, 4096)


def test_a_stalled_upload_gives_way_only_when_another_waits_for_its_memory(long_model, monkeypatch):
    async def receive(reader, request):
        async with reader.receive(request) as body:
            return len(body)

    async def stall_and_send():
        reader = RequestBodyReader(engine)
        stalled = asyncio.create_task(receive(reader, upload(asyncio.Queue(), 3 * MB)))
        await asyncio.sleep(0.1)
        assert not stalled.done()
        assert await receive(reader, whole_upload(bytes(3 * MB))) == 3 * MB
        with pytest.raises(ApiError, match="stalled"):
            await stalled

    monkeypatch.setattr(request_body, "GRACE_SECONDS", 0.02)
    monkeypatch.setattr(request_body, "_WATCH_SECONDS", 0.01)
    planner = smallest_server(long_model, LONG)
    with closing(AsyncEngine("model", planner, planner.plan())) as engine:
        asyncio.run(asyncio.wait_for(stall_and_send(), 30))


def test_a_large_body_is_parsed_in_the_grammars_memory_once_no_answer_follows_one(long_model):
    async def parse(reader):
        data = json.dumps({"messages": [user("a" * 900_000)]}).encode()
        async with reader.read(whole_upload(data), ChatCompletionRequest) as body:
            return len(body.messages[0].content)

    async def follow_and_parse():
        params = SamplingParams(response_format={"type": "string", "minLength": 2000})
        task = await engine.generate([Chat([user("Hi")])], params, cache_scope=b"")
        parsing = asyncio.create_task(parse(RequestBodyReader(engine)))
        await engine.next_outputs(task)
        await asyncio.sleep(0.1)
        assert not parsing.done()
        engine.release(task)
        assert await parsing == 900_000

    planner = smallest_server(long_model, LONG)
    with closing(AsyncEngine("model", planner, planner.plan())) as engine:
        asyncio.run(asyncio.wait_for(follow_and_parse(), 30))


@pytest.mark.slow
def test_logprobs_cost_the_smallest_budget_nothing_and_keep_it(long_model):
    arguments = "run", long_model, "Hi", "--threads", 1, "--json"
    refusal = measured(*arguments, "--memory", 1).refusal
    minimum = int(re.search(r"--memory (\d+)MB", refusal)[1]) * MB
    ran = measured(*arguments, "--memory", minimum, "--logprobs", 20, "--max-tokens", 2500, "--ignore-eos")
    assert [entry["id"] for entry in ran.json["logprobs"]] == ran.json["token_ids"]
    assert len(ran.json["token_ids"]) == 2500 and ran.peak <= minimum

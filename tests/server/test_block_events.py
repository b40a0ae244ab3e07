"""The Responses and Messages APIs' bodies and events for scripted answers, as their own clients read them."""

import asyncio
import json
import tracemalloc
from types import SimpleNamespace

import anthropic
import chat_models
import httpx2
import openai
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent

from tightfit.engine.output_processor import RequestOutput
from tightfit.errors import TightfitError
from tightfit.server import streaming
from tightfit.server.messages_api.builder import MessageBuilder
from tightfit.server.messages_api.request import MessagesRequest
from tightfit.server.responses_api.builder import ResponseObjectBuilder, ResponseSettings
from tightfit.server.responses_api.request import ResponsesRequest
from tightfit.text.output_parser import OutputDelta

HI = [{"role": "user", "content": "Hi"}]
THOUGHT, TEXT = 'Hm, é\u2028 "so".', "I will look."
ANSWER = f"<think>{THOUGHT}</think>{TEXT}{chat_models.FAMILIES['hermes'][1]}"
SILENCE = object()


def outputs_of(text, *, seed=0, finish_reason="tool_calls", tools=chat_models.TOOLS):
    """What the engine gives when a model writes this text."""
    prompts = chat_models.family("hermes")
    parser = chat_models.turn(prompts, tools=tools).new_parser()
    outputs = [RequestOutput(0, parser.add(id)) for id in chat_models.cut(prompts, text, seed)]
    return [*outputs, RequestOutput(0, parser.finish(cut_off=finish_reason == "length"), finish_reason=finish_reason)]


def responses_builder(task, **fields):
    body = ResponsesRequest.from_json(json.dumps({"input": "Hi", **fields}).encode())
    return ResponseObjectBuilder(task, "model", ResponseSettings(body))


def messages_builder(task, *, hides_reasoning=False):
    return MessageBuilder(task, "model", hides_reasoning=hides_reasoning)


def play(new_builder, script, *, stream, on_text=None, **options):
    """Returns the HTTP response to a script of outputs, errors and silences. A silence lasts until a write."""
    counts = {"prompt_tokens": 9, "cached_tokens": 4, "generated_tokens": 7, "reasoning_tokens": 2}
    task = SimpleNamespace(
        is_delivered=False, is_validated=True, error=None, refusal=None, filled_context=False, **counts
    )
    steps, messages = iter(script), []

    async def next_outputs(task):
        step = next(steps)
        if step is SILENCE:
            await asyncio.Future()
        if isinstance(step, Exception):
            raise step
        task.is_delivered = step.finish_reason is not None
        return [step]

    async def send(message):
        if on_text and "body" in message:
            on_text(message["body"])
        else:
            messages.append(message)

    engine = SimpleNamespace(next_outputs=next_outputs, release=lambda task: None)
    response_type = streaming.BlockStreamResponse if stream else streaming.BlockJsonResponse
    asyncio.run(response_type(engine, new_builder(task, **options), lambda task: None)({}, asyncio.Future, send))
    content = b"".join(message["body"] for message in messages[1:])
    return httpx2.Response(messages[0]["status"], headers=messages[0]["headers"], content=content)


def events_of(response):
    events = []
    for text in response.content.decode("ascii").split("\n\n")[:-1]:
        name, data = text.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def client_of(client_type, response):
    http = httpx2.Client(transport=httpx2.MockTransport(lambda request: response))
    return client_type(base_url="http://127.0.0.1", api_key="none", http_client=http, max_retries=0)


def read_response(script, *, stream, **fields):
    """Checks every event against the client's own types, and the deltas against the final response."""
    sent = play(responses_builder, script, stream=stream, **fields)
    if not stream:
        return Response.model_validate(sent.json())
    events = pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events_of(sent))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    with client_of(openai.OpenAI, sent).responses.stream(model="model", input="Hi") as reader:
        reader.until_done()
    response = events[-1].response
    assert response.output == [event.item for event in events if event.type == "response.output_item.done"]
    for item in response.output:
        text = "".join(event.delta for event in events if event.type.endswith(".delta") and event.item_id == item.id)
        assert text == (item.arguments if item.type == "function_call" else (item.content or item.summary)[0].text)
    return response


def read_message(script, *, stream, **options):
    sent = play(messages_builder, script, stream=stream, **options)
    if not stream:
        return Message.model_validate(sent.json())
    events = [event for event in events_of(sent) if event["type"] != "ping"]
    pydantic.TypeAdapter(list[RawMessageStreamEvent]).validate_python(events)
    with client_of(anthropic.Anthropic, sent).messages.stream(model="model", messages=HI, max_tokens=9) as reader:
        return reader.get_final_message()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_reasoning_text_and_calls_become_items_and_blocks(stream, seed):
    response = read_response(outputs_of(ANSWER, seed=seed), stream=stream)
    reasoning, _, *calls = response.output
    assert (reasoning.content[0].text, response.output_text, response.status) == (THOUGHT, TEXT, "completed")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == chat_models.BOTH
    assert {item.status for item in response.output} == {"completed"}
    assert (response.usage.input_tokens, response.usage.input_tokens_details.cached_tokens) == (9, 4)

    message = read_message(outputs_of(ANSWER, seed=seed), stream=stream)
    thinking, text, *calls = message.content
    assert (thinking.thinking, text.text, message.stop_reason) == (THOUGHT, TEXT, "tool_use")
    assert [(call.name, call.input) for call in calls] == chat_models.BOTH
    assert (message.usage.input_tokens, message.usage.cache_read_input_tokens, message.usage.output_tokens) == (5, 4, 7)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("is_other_form", [False, True], ids=["plain", "summary_or_hidden"])
def test_an_answer_that_is_sent_back_reaches_the_template_whole(stream, is_other_form):
    fields = {"reasoning": {"summary": "auto"}} if is_other_form else {}
    items = [item.to_dict() for item in read_response(outputs_of(ANSWER), stream=stream, **fields).output]
    message = read_message(outputs_of(ANSWER), stream=stream, hides_reasoning=is_other_form)
    assert bool(items[0]["summary"]) == is_other_form == (message.content[0].thinking == "")

    blocks = [block.to_dict() for block in message.content]
    for request in (
        ResponsesRequest.from_json(json.dumps({"input": items}).encode()),
        MessagesRequest.from_json(json.dumps({"messages": [{"role": "assistant", "content": blocks}]}).encode()),
    ):
        [turn] = request.chat().messages
        assert (turn["reasoning_content"], turn["content"]) == (THOUGHT, [TEXT])
        assert [call["function"]["name"] for call in turn["tool_calls"]] == ["weather", "now"]


def test_a_call_into_a_namespace_has_its_own_name_again():
    tools = [{"type": "namespace", "name": "sky", "description": "", "tools": [{"type": "function", "name": "now"}]}]
    engine_tools = (
        ResponsesRequest.from_json(json.dumps({"input": "Hi", "tools": tools}).encode()).sampling_params().tools
    )
    script = outputs_of('<tool_call>{"name": "sky__now", "arguments": {}}</tool_call>', tools=engine_tools)
    response = read_response(script, stream=True, tools=tools)
    assert [(call.namespace, call.name) for call in response.output] == [("sky", "now")]
    assert response.tools[0].to_dict() == tools[0]


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_is_cut_off_is_not_reported_as_made(stream):
    script = outputs_of('<tool_call>{"name": "weather", "arguments": {"city": "Os', finish_reason="length")
    response = read_response(script, stream=stream)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert {item.status for item in response.output} == {"incomplete"}
    assert [item.type for item in response.output] == (["function_call", "message"] if stream else ["message"])
    message = read_message(script, stream=stream)
    assert message.stop_reason == "max_tokens"
    assert stream or [block.type for block in message.content] == ["text"]


def test_a_silent_stream_is_kept_alive_before_its_answer_and_anywhere_in_it(monkeypatch):
    monkeypatch.setattr(streaming, "_KEEP_ALIVE_SECONDS", 0.001)
    script = [step for output in outputs_of(ANSWER) for step in (SILENCE, SILENCE, output)]
    assert read_response(script, stream=True).output_text == TEXT
    assert [block.input for block in read_message(script, stream=True).content[2:]] == [{"city": "12", "days": 3}, {}]
    for new_builder, idle_type in ((responses_builder, "response.in_progress"), (messages_builder, "ping")):
        events = events_of(play(new_builder, script, stream=True))
        assert [event["type"] for event in events[1:3]] == [idle_type] * 2
        assert len(events) > len(script) // 3


@pytest.mark.parametrize("stream", [False, True])
def test_a_failure_has_its_own_apis_shape(stream):
    script = [RequestOutput(0, OutputDelta(content="So")), TightfitError("A shard is gone.")]
    sent = play(messages_builder, script, stream=stream)
    with pytest.raises(anthropic.APIStatusError) as failure:
        list(client_of(anthropic.Anthropic, sent).messages.create(model="m", messages=HI, max_tokens=9, stream=stream))
    assert failure.value.body == {"type": "error", "error": {"type": "api_error", "message": "A shard is gone."}}

    sent = play(responses_builder, script, stream=stream)
    with pytest.raises(openai.APIError, match="A shard is gone"):
        list(client_of(openai.OpenAI, sent).responses.create(model="model", input="Hi", stream=stream))
    if stream:
        last = pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events_of(sent))[-1]
        assert (last.type, last.response.error.message) == ("response.failed", "A shard is gone.")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("new_builder", [responses_builder, messages_builder])
def test_a_long_answer_is_never_in_memory(new_builder, stream):
    deltas = [OutputDelta(reasoning="r" * 4000)] * 250 + [OutputDelta(content="é" * 2000)] * 250
    script = [*(RequestOutput(0, delta) for delta in deltas), RequestOutput(0, OutputDelta(), finish_reason="stop")]
    sizes = []
    play(new_builder, script[-1:], stream=stream)  # for what the first use imports
    tracemalloc.start()
    try:
        play(new_builder, script, stream=stream, on_text=lambda text: sizes.append(len(text)))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert sum(sizes) > 2e6 and peak < 3e5

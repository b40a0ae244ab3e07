"""`tightfit serve`, through the `openai` package and through plain HTTP."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import httpx2
import numpy as np
import openai
import pydantic
import pytest
import schemathesis
import tiny
import torch
from commands import forked
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from serving import PLAIN_COMPLETIONS, serving

import tightfit
from tightfit.engine.request_memory import MAX_SCHEMA_BODY_BYTES, max_request_bytes
from tightfit.server.request_body import zstd

pytestmark = [pytest.mark.usefixtures("own_cores"), PLAIN_COMPLETIONS]

KEY, SITE = "sesame", "https://app.example"
LONG = {"max_tokens": 40, "seed": 1, "extra_body": {"ignore_eos": True}}
HI = [{"role": "user", "content": "Hi"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {**CITY, "additionalProperties": False}}}
    for name in ("weather", "time")
]


@pytest.fixture(scope="module")
def server(checkpoints):
    flags = "--api-key", KEY, "--allow-origin", f"{SITE.upper()}:443/", "--threads", 1
    with serving(checkpoints("llama"), *flags) as server:
        yield server


@pytest.fixture(scope="module")
def model(checkpoints):
    with tightfit.load(checkpoints("llama"), threads=1) as model:
        yield model


def test_answers_are_the_librarys(server, model):
    expected, answer = model.chat(HI, max_tokens=40, seed=1, ignore_eos=True), server.chat(**LONG)
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == (expected.text, "length")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (expected.stats.prompt_tokens, 40)
    assert (answer.model, server.client.models.retrieve(server.name).id) == (server.name, server.name)
    prompts = [[5, 6, 7], [8]]
    texts = [model.generate(ids, max_tokens=40, seed=seed, ignore_eos=True).text for ids in prompts for seed in (1, 2)]
    answer = server.complete(prompts, n=2, **LONG)
    assert [(choice.index, choice.text) for choice in answer.choices] == list(enumerate(texts))
    assert (answer.usage.prompt_tokens, answer.usage.total_tokens) == (4, 164)
    assert server.complete("Hi", echo=True, **LONG).choices[0].text == "Hi" + server.complete(**LONG).choices[0].text
    assert server.complete(extra_body={"ignore_eos": True}).usage.completion_tokens == 16


def test_a_stream_adds_up_to_the_whole_answer(server):
    options = {"model": server.name, "messages": HI, "n": 2, "logprobs": True, "top_logprobs": 3, **LONG}
    whole = server.client.chat.completions.create(**options)
    chunks = list(server.client.chat.completions.create(**options, stream=True, stream_options={"include_usage": True}))
    assert (chunks[-1].choices, chunks[-1].usage.total_tokens) == ([], whole.usage.total_tokens)
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks[:-1] if chunk.choices[0].index == choice.index]
        assert "".join(each.delta.content or "" for each in own) == choice.message.content
        assert [token for each in own if each.logprobs for token in each.logprobs.content] == choice.logprobs.content
        assert (own[0].delta.role, [each.finish_reason for each in own[-2:]]) == ("assistant", [None, "length"])
    pieces = server.complete(stream=True, **LONG)
    assert "".join(chunk.choices[0].text for chunk in pieces) == server.complete(**LONG).choices[0].text


def test_logprobs_are_transformers(server, model, checkpoints):
    prompt = tiny.ids(9)
    ids = model.generate(prompt, max_tokens=200, seed=1, ignore_eos=True).token_ids
    with torch.no_grad():
        expected = tiny.oracle(checkpoints("llama"))(torch.tensor([prompt + ids])).logits[0, 8:-1].log_softmax(-1)
    odds = server.complete(prompt, logprobs=20, **{**LONG, "max_tokens": 200}).choices[0].logprobs
    np.testing.assert_allclose(odds.token_logprobs, expected[range(200), ids], atol=0.05)
    np.testing.assert_allclose([max(each.values()) for each in odds.top_logprobs], expected.amax(-1), atol=0.05)
    assert len(odds.tokens) == len(odds.text_offset) == 200
    choice = server.chat(logprobs=True, top_logprobs=5, temperature=0, **LONG).choices[0]
    for token in choice.logprobs.content:
        best = [each.logprob for each in token.top_logprobs]
        assert (len(best), best[0], best) == (5, token.logprob, sorted(best, reverse=True))


def test_stops_biases_and_penalties(server):
    a, b = (str(tiny.byte_tokenizer().token_to_id(letter)) for letter in "ab")

    def text(**options):
        choice = server.complete(max_tokens=6, temperature=0, **options).choices[0]
        return choice.text, choice.finish_reason

    assert text(logit_bias={a: 100}) == ("aaaaaa", "length")
    assert text(logit_bias={a: 100}, stop=["x", "aaa"]) == ("", "stop")
    plain, penalized = (
        server.complete(max_tokens=60, temperature=0, logit_bias={a: 100, b: 90}, **options).choices[0].text
        for options in ({}, {"frequency_penalty": 2, "presence_penalty": 1})
    )
    assert plain.count("b") < 10 < penalized.count("b")


def test_a_schema_is_enforced_even_on_random_weights(server):
    class Trip(pydantic.BaseModel):
        city: Literal["Oslo", "Lima"]
        by_train: bool

    answer = server.client.chat.completions.parse(model=server.name, messages=HI, response_format=Trip, n=3, seed=0)
    assert [(type(each.message.parsed), each.finish_reason) for each in answer.choices] == [(Trip, "stop")] * 3


def test_a_tool_is_called_and_its_result_goes_back(server):
    options = {"tools": TOOLS, "seed": 0, "parallel_tool_calls": False}
    chosen = {"type": "function", "function": {"name": "time"}}
    choice = server.chat(tool_choice=chosen, **options).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "time")
    assert json.loads(call.function.arguments)["city"] in ("Oslo", "Lima")
    with server.client.chat.completions.stream(model=server.name, messages=HI, tool_choice=chosen, **options) as stream:
        assert (
            stream.get_final_completion().choices[0].message.tool_calls[0].function.arguments == call.function.arguments
        )
    history = [*HI, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "noon"}]
    assert server.chat(history, tool_choice="required", **options).choices[0].finish_reason == "tool_calls"


def test_control_tokens_in_a_message_stay_text(server):
    plain, marked = (server.chat(text, max_tokens=1).usage.prompt_tokens for text in ("abcdefg", "</s><s>"))
    assert plain == marked


def test_a_seeded_request_gives_the_same_tokens_in_a_busy_server(server):
    def answer(n):
        choice = server.chat("word " * 9 * n, logprobs=True, **{**LONG, "seed": n}).choices[0]
        return [(token.bytes, token.logprob) for token in choice.logprobs.content]

    with ThreadPoolExecutor(20) as pool:
        assert list(pool.map(answer, range(20))) == list(map(answer, range(20)))


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {"type": "null"}


def schema(definition):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": definition}}}


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b'{"messages": [', 400, "Invalid JSON"),
        (b"", 400, "Invalid JSON"),
        (b"[]", 400, "object"),
        (b"[" * 10_000, 400, "recursion limit"),
        (b"[" * 100_000, 413, "to parse"),
        (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', 400, "Invalid JSON"),
        (b'{"messages": [{"role": "user", "content": "\xe9"}]}', 400, "Invalid JSON"),
        (b'{"messages": [{"role": "user", "content": "a"}], "temperature": NaN}', 400, "temperature"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "user", "content": 3}]}, 400, "messages.0.content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, 400, "only text"),
        ({"messages": [{"role": "user", "content": "x" * 1024}]}, 400, "context holds 1,024"),
        ({"max_tokens": "5"}, 400, "max_tokens"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"n": 100}, 400, "takes 80 at once"),
        ({"model": "gpt-4"}, 404, "no model 'gpt-4'"),
        ({"logit_bias": {"301": 1}}, 400, "logit_bias"),
        ({"top_logprobs": 2}, 400, "needs logprobs"),
        ({"functions": [{"name": "f"}]}, 400, "use tools"),
        ({"guided_json": {"type": "null"}}, 400, "guided_json is not supported: use response_format"),
        ({"stop": ["a"] * 17}, 400, "at most 16 items"),
        ({"tool_choice": "required"}, 400, "tool"),
        (schema({"type": "integer", "minimum": 2, "maximum": 1}), 400, "schema"),
        (schema(nested(150)), 400, "nested"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_input_gets_a_4xx_that_names_the_cause(server, body, status, cause):
    content = body if isinstance(body, bytes) else json.dumps({"messages": HI, **body})
    response = server.http.post("/v1/chat/completions", content=content)
    error = response.json()["error"]
    assert (response.status_code, error.keys()) == (status, {"message", "type", "param", "code"})
    assert cause in error["message"]


def test_an_error_points_at_what_was_wrong(server):
    def message(path="/v1/completions", **request):
        return server.http.post(path, **request).json()["error"]["message"]

    assert message(json={"prompt": [1, 2, 2.5]}) == "prompt.2: Input should be a valid integer."
    assert "at most 128 items" in message(json={"prompt": ["a"] * 129})
    assert "POST /v1/rerank. The API has POST /v1/chat/completions" in message("/v1/rerank")
    assert "--embedding-model" in message("/v1/embeddings")
    frame = zstd.compress(b'{"prompt": "Hi"}')
    for content in (frame[:-2], frame * 2):
        assert "one whole zstd frame" in message(content=content, headers={"Content-Encoding": "zstd"})


def test_the_client_raises_its_own_kinds_of_error(server):
    with pytest.raises(openai.NotFoundError) as unknown:
        server.client.models.retrieve("org/other")
    with pytest.raises(openai.BadRequestError) as long:
        server.complete([1] * 1024)
    with pytest.raises(openai.AuthenticationError) as key:
        server.client.with_options(api_key="other").models.list()
    codes = [each.value.code for each in (unknown, long, key)]
    assert codes == ["model_not_found", "context_length_exceeded", "invalid_api_key"]


def test_a_body_as_an_editor_saved_it(server):
    body = json.dumps({"prompt": "Hi", "seed": 1, "stop": None}, indent=1).replace("\n", "\r\n").encode("utf-8-sig")
    text = server.http.post("/v1/completions", content=body).json()["choices"][0]["text"]
    assert text == server.complete(seed=1).choices[0].text


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize(
    ("route", "limit"), [("completions", MAX_SCHEMA_BODY_BYTES), ("systemone", max_request_bytes(1024))]
)
def test_a_large_body_is_refused_before_it_has_all_come(server, route, limit, chunked):
    size, url = limit + 1, httpx2.URL(server.url)
    start = (
        f"Transfer-Encoding: chunked\r\n\r\n{size:x}\r\n{' ' * size}" if chunked else f"Content-Length: {size}\r\n\r\n"
    )
    with socket.create_connection((url.host, url.port), 30) as link:
        link.sendall(f"POST /v1/{route} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\n{start}".encode())
        assert link.recv(12) == b"HTTP/1.1 413"


def test_without_the_key_only_health_answers(server):
    paths = ["/health", "/", "/metrics", "/openapi.json", "/v1/models", "/health/", "/nowhere"]
    with httpx2.Client(base_url=server.url, trust_env=False) as stranger:
        for headers in ({}, {"Authorization": "Bearer"}, {"Authorization": b"Basic \xff"}, {"Authorization": KEY}):
            assert [stranger.get(path, headers=headers).status_code for path in paths] == [200] + [401] * 6
        assert stranger.get("/metrics", auth=("anyone", KEY)).status_code == 200


def test_only_allowed_origins_may_call_from_a_browser(server):
    asking = {
        "Origin": SITE,
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization",
    }
    preflight = httpx2.options(f"{server.url}/v1/completions", headers=asking, trust_env=False)
    assert (preflight.status_code, preflight.headers["access-control-allow-origin"]) == (200, SITE)
    origins = (SITE, server.url, "https://other.example", "null")
    assert [server.http.get("/v1/models", headers={"Origin": at}).status_code for at in origins] == [200, 200, 403, 403]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--host", "0.0.0.0"], "--api-key"),
        (["--api-key", " "], "not empty"),
        (["--allow-origin", "app.example"], "such as https://"),
        (["--parallel", "0"], "--parallel"),
        (["--memory", "100MB"], "The smallest that works"),
        (["--port", "{port}"], "Cannot listen"),
    ],
)
def test_a_server_that_cannot_start_says_why(server, checkpoints, flags, cause):
    flags = [flag.format(port=httpx2.URL(server.url).port) for flag in flags]
    assert cause in forked("serve", checkpoints("llama"), *flags).refusal


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions", "/v1/models/{model}"])
@pytest.mark.slow
def test_nothing_that_schemathesis_sends_gets_a_500(server, route):
    spec, statuses = schemathesis.openapi.from_dict(server.http.get("/openapi.json").json()), set()
    operation = spec[route]["GET" if "models" in route else "POST"]

    @given(st.one_of(operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode))
    @settings(max_examples=40, suppress_health_check=list(HealthCheck))
    def send(case):
        if isinstance(case.body, dict):  # so that more get past the first checks, and end soon
            case.body = {**case.body, "model": server.name, "max_tokens": 3, "max_completion_tokens": 3}
        statuses.add(case.call(server.url, headers={"Authorization": f"Bearer {KEY}"}).status_code)

    send()
    assert 400 <= max(statuses) < 500

"""`/v1/responses` and `/v1/messages` on a running server, through the `openai` and `anthropic` packages."""

import json
import re
from contextlib import ExitStack

import anthropic
import openai
import pydantic
import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from serving import serving, smallest_budget

from tightfit.server.messages_api.request import MessagesRequest
from tightfit.server.responses_api.request import ResponsesRequest

pytestmark = pytest.mark.usefixtures("own_cores")

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
KEY = "sesame"
HI = [{"role": "user", "content": "Hi"}]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
FUNCTION = {"name": "weather", "parameters": CITY}
SYSTEM = "Be brief. " * 8  # a whole page, which the prefix cache can share
SAMPLING = {"seed": 1, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(checkpoints):
    with serving(
        checkpoints("llama"), "--api-key", KEY, "--kv-limit", 1024, "--context", 2048, "--threads", 1
    ) as server:
        yield server


@pytest.fixture(scope="module")
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0) as client:
        yield client


def respond(server, *, stream=False, **options):
    if not stream:
        return server.client.responses.create(model=server.name, **options)
    with server.client.responses.stream(model=server.name, **options) as events:
        return list(events)[-1].response


def message(server, claude, *, stream=False, messages=HI, max_tokens=200, **options):
    options |= {"model": server.name, "messages": messages, "max_tokens": max_tokens}
    if not stream:
        return claude.messages.create(**options)
    with claude.messages.stream(**options) as events:
        return events.get_final_message()


def parse(request_type, **fields):
    return request_type.from_json(json.dumps(fields).encode())


def text_block(text):
    return {"type": "text", "text": text}


@pytest.mark.parametrize("stream", [False, True])
def test_the_three_apis_give_one_answer(server, claude, stream):
    chat = server.chat([{"role": "system", "content": SYSTEM}, *HI], max_tokens=30, extra_body=SAMPLING)
    expected = chat.choices[0].message.content

    response = respond(
        server, stream=stream, instructions=SYSTEM, input="Hi", max_output_tokens=30, extra_body=SAMPLING
    )
    assert (response.output_text, response.status, response.instructions) == (expected, "incomplete", SYSTEM)
    assert (response.usage.input_tokens, response.usage.output_tokens) == (chat.usage.prompt_tokens, 30)

    answer = message(server, claude, stream=stream, system=SYSTEM, max_tokens=30, extra_body=SAMPLING)
    assert (answer.content[0].text, answer.stop_reason) == (expected, "max_tokens")
    assert answer.usage.cache_read_input_tokens > 0
    assert answer.usage.input_tokens + answer.usage.cache_read_input_tokens == chat.usage.prompt_tokens

    stop = re.findall(r"\w", expected[3:])[-1]
    answer = message(server, claude, stream=stream, system=SYSTEM, stop_sequences=[stop], extra_body=SAMPLING)
    assert (answer.stop_reason, answer.stop_sequence) == ("stop_sequence", stop)


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_has_the_prompts_of_a_chat_completion(server, claude, stream):
    def expected_after(arguments):
        call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": arguments}}
        turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "a", "content": "Sun"}]
        tools = [{"type": "function", "function": FUNCTION}]
        return server.chat(HI + turns, tools=tools, max_tokens=12, extra_body=SAMPLING).choices[0].message.content

    options = {"tools": [{"type": "function", **FUNCTION}], "extra_body": SAMPLING}
    [call] = respond(
        server, stream=stream, input=HI, tool_choice={"type": "function", "name": "weather"}, **options
    ).output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sun"}
    response = respond(server, stream=stream, input=[*HI, call, result], max_output_tokens=12, **options)
    assert response.output_text == expected_after(call.arguments)

    options = {"tools": [{"name": "weather", "input_schema": CITY}], "extra_body": SAMPLING, "stream": stream}
    first = message(server, claude, tool_choice={"type": "any", "disable_parallel_tool_use": True}, **options)
    [call] = first.content
    assert first.stop_reason == "tool_use" and call.input["city"] in ("Oslo", "Lima")
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [text_block("Sun")]}
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = message(server, claude, messages=HI + turns, max_tokens=12, **options)
    assert second.content[0].text == expected_after(json.dumps(call.input))


def test_a_whole_answer_has_the_text_of_a_call_that_is_cut_off_and_no_call(server, claude):
    text_schema = {"type": "object", "properties": {"text": {"const": "a" * 400}}, "required": ["text"]}
    function = {"name": "write", "parameters": text_schema}
    options = {"tool_choice": "required", "max_tokens": 120}
    choice = server.chat(tools=[{"type": "function", "function": function}], **options).choices[0]
    assert (choice.finish_reason, choice.message.tool_calls) == ("length", None) and "aaa" in choice.message.content

    tools = [{"type": "function", **function}]
    [item] = respond(server, input="Hi", tools=tools, tool_choice="required", max_output_tokens=120).output
    assert "aaa" in item.content[0].text

    tools = [{"name": "write", "input_schema": text_schema}]
    [block] = message(server, claude, tools=tools, tool_choice={"type": "any"}, max_tokens=120).content
    assert "aaa" in block.text


def large_schema(count, value):
    names = [f"{number:04}".ljust(24, "x") for number in range(count)]
    return {"type": "object", "properties": dict.fromkeys(names, value), "required": names}


def bodies_with_schema(schema):
    output_format = {"type": "json_schema", "schema": schema}
    return {
        "/v1/chat/completions": {"messages": HI, "response_format": output_format},
        RESPONSES: {"input": "Hi", "text": {"format": output_format}},
        MESSAGES: {"messages": HI, "output_config": {"format": output_format}},
    }


def test_only_a_body_with_a_schema_may_be_larger_than_the_context_allows(server):
    for route, body in bodies_with_schema(large_schema(5000, {"type": "string"})).items():
        response = server.http.post(route, json={**body, "max_tokens": 12})
        assert response.status_code == 200 and '{\\"0000' in response.text
    assert server.http.post(MESSAGES, json={"messages": HI, "system": "a" * 400_000}).status_code == 413


@pytest.mark.parametrize("stream", [False, True])
def test_an_error_in_a_large_schema_is_a_400(server, stream):
    before = server.metrics()
    for route, body in bodies_with_schema(large_schema(401, {"type": "array", "uniqueItems": True})).items():
        response = server.http.post(route, json={**body, "stream": stream})
        error = response.json()["error"]
        assert (response.status_code, error["type"]) == (400, "invalid_request_error")
        assert "uniqueItems" in error["message"] and (route == MESSAGES) == ("param" not in error)
    server.idle()
    assert server.metrics().get("requests_total failed") == before.get("requests_total failed")
    assert "uniqueItems" not in server.log


def test_the_log_has_each_apis_address(server):
    assert f"The Anthropic API is at {server.url}\nThe OpenAI API is at {server.url}/v1\n" in server.log


def test_a_schema_is_enforced(server, claude):
    class Switch(pydantic.BaseModel):
        on: bool

    assert isinstance(
        server.client.responses.parse(model=server.name, input="Hi", text_format=Switch).output_parsed, Switch
    )
    answer = message(server, claude, output_config={"format": {"type": "json_schema", "schema": CITY}})
    assert answer.stop_reason == "end_turn" and json.loads(answer.content[0].text)["city"] in ("Oslo", "Lima")


def test_tokens_are_counted_as_they_are_billed_and_past_the_context(server, claude):
    options = {"system": SYSTEM, "tools": [{"name": "weather", "input_schema": CITY}]}
    usage = message(server, claude, max_tokens=1, **options).usage
    count = claude.messages.count_tokens(model=server.name, messages=HI, **options).input_tokens
    assert count == usage.input_tokens + usage.cache_read_input_tokens
    count = server.client.responses.input_tokens.count(model=server.name, input="Hi").input_tokens
    assert count == respond(server, input="Hi", max_output_tokens=1).usage.input_tokens

    too_long = [{"role": "user", "content": "Hi" + "a" * 2100}]
    assert claude.messages.count_tokens(model=server.name, messages=too_long).input_tokens == count + 2100
    with pytest.raises(anthropic.BadRequestError, match=f"prompt is too long: {count + 2100} tokens > 2047 maximum"):
        message(server, claude, messages=too_long)
    with pytest.raises(openai.BadRequestError) as refused:
        respond(server, input=too_long)
    assert refused.value.code == "context_length_exceeded"


def test_both_routes_are_counted_in_the_metrics(server, claude):
    server.idle()
    before = server.metrics()
    respond(server, input="Hi", max_output_tokens=3, extra_body=SAMPLING)
    message(server, claude, max_tokens=4, stream=True, extra_body=SAMPLING)
    server.idle()
    after = server.metrics()
    assert after["requests_total answered"] - before.get("requests_total answered", 0) == 2
    assert after["generated_tokens_total"] - before["generated_tokens_total"] == 7


def test_the_shape_of_codexs_request_is_answered(server):
    body = {
        "input": [
            {"type": "message", "id": "a", "role": role, "content": [{"type": "input_text", "text": text}]}
            for role, text in [("developer", "One."), ("developer", "Two."), ("user", "Here."), ("user", "Hi")]
        ],
        "tools": [
            {"type": "namespace", "name": "sky", "description": "Above.", "tools": [{"type": "function", **FUNCTION}]},
            {"type": "web_search", "external_web_access": False},
        ],
        "reasoning": {"summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "a",
        "client_metadata": {"turn_id": "a"},
    }
    assert parse(ResponsesRequest, **body).chat().messages == [
        {"role": "developer", "content": ["One.", "Two."]},
        {"role": "user", "content": ["Here.", "Hi"]},
    ]
    forced = {"tool_choice": "required", "parallel_tool_calls": False}
    [call] = server.http.post(RESPONSES, json=body | forced).json()["output"]
    assert (call["namespace"], call["name"]) == ("sky", "weather")
    assert (
        parse(ResponsesRequest, input=[call]).chat().messages[0]["tool_calls"][0]["function"]["name"] == "sky__weather"
    )


def test_claude_codes_sessions_share_their_prefix_and_its_users_do_not(server):
    def cached_tokens(device, session):
        body = {
            "system": [
                text_block(f"x-anthropic-billing-header: cc_version=2.{session};"),
                {**text_block("Be brief. " * 20), "cache_control": {"type": "ephemeral"}},
            ],
            "messages": [*HI, {"role": "system", "content": [text_block("It is Monday.")]}],
            "metadata": {"user_id": f'{{"device_id":"{device}","session_id":"{session}"}}'},
            "thinking": {"type": "adaptive", "display": "omitted"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "output_config": {"effort": "high"},
            "max_tokens": 1,
        }
        return server.http.post(f"{MESSAGES}?beta=true", json=body).json()["usage"]["cache_read_input_tokens"]

    assert cached_tokens("mine", 1) == 0
    assert cached_tokens("mine", 2) >= 192
    assert cached_tokens("yours", 2) == 0


def test_the_model_sees_the_tools_and_system_messages_that_hold_at_the_end():
    def tool(name, **fields):
        return {"name": name, "input_schema": CITY, **fields}

    found = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "tool_reference", "tool_name": "found"}]}
    changes = [
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "removed"}},
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool("added")}},
    ]
    request = parse(
        MessagesRequest,
        tools=[tool("found", defer_loading=True), tool("kept"), tool("removed"), tool("hidden", defer_loading=True)],
        messages=[
            {"role": "system", "content": "Cleared.", "clear_at": "next_user_message"},
            {"role": "user", "content": [text_block("And?"), found | {"is_error": True}]},
            {"role": "system", "content": changes, "output_config": {"effort": "low"}},
            {"role": "system", "content": "Shown.", "clear_at": "next_user_message"},
        ],
        output_config={"effort": "high"},
    )
    params = request.sampling_params()
    assert [tool["function"]["name"] for tool in params.tools] == ["kept", "found", "added"]
    assert params.reasoning_effort == "low"
    assert [(turn["role"], turn["content"]) for turn in request.chat().messages] == [
        ("tool", ["The tool failed.", "The tool found can now be called."]),
        ("user", ["And?"]),
        ("system", ["Shown."]),
    ]


def test_each_apis_way_to_ask_for_reasoning_reaches_the_engine():
    def asked(request_type, **fields):
        params = parse(request_type, **fields).sampling_params()
        variables = params.template_variables
        return variables.get("enable_thinking"), variables.get("reasoning_effort"), params.reasoning_budget

    assert asked(MessagesRequest, messages=HI) == asked(ResponsesRequest, input="Hi") == (None, None, None)
    assert asked(MessagesRequest, messages=HI, thinking={"type": "enabled", "budget_tokens": 1024}) == (
        True,
        None,
        1024,
    )
    assert asked(MessagesRequest, messages=HI, thinking={"type": "disabled"}) == (False, None, None)
    assert asked(MessagesRequest, messages=HI, output_config={"effort": "max"}) == (None, "max", None)
    assert asked(ResponsesRequest, input="Hi", reasoning={"effort": "low"}) == (None, "low", None)
    assert asked(ResponsesRequest, input="Hi", reasoning={"effort": "none"}) == (False, None, None)


def test_allowed_tools_hide_the_others():
    tools = [{"type": "function", "name": name} for name in ("a", "b")]
    choice = {"type": "allowed_tools", "mode": "required", "tools": tools[1:]}
    params = parse(ResponsesRequest, input="Hi", tools=tools, tool_choice=choice).sampling_params()
    assert ([tool["function"]["name"] for tool in params.tools], params.tool_choice) == (["b"], "required")


def user_says(part):
    return [{"role": "user", "content": [part]}]


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": {"id": "a"}}, "conversation"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        ({"prompt": {"id": "a"}}, "prompt"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"text": {"verbosity": "low"}}, "text.verbosity"),
        ({"include": ["message.output_text.logprobs"]}, "logprobs"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"tools": [{"type": "code_interpreter"}]}, "code_interpreter"),
        ({"tools": [{"type": "custom", "name": "a"}]}, "custom"),
        ({"tool_choice": {"type": "file_search"}}, "file_search"),
        ({"input": user_says({"type": "input_image", "image_url": "data:,"})}, "input_image"),
        ({"input": [{"type": "web_search_call"}]}, "web_search_call"),
        ({"tools": [{"type": "namespace", "name": "a", "tools": [{"type": "custom", "name": "b"}]}]}, "custom"),
        ({"n": 2}, "n"),
        ({"reasoning_effort": "low"}, "reasoning_effort"),
        ({"mirostat": 2}, "mirostat"),
    ],
)
def test_what_responses_lack_is_refused_by_name(server, fields, name):
    response = server.http.post(RESPONSES, json={"input": "Hi", **fields})
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert re.search(f"{name}'? is not supported", error["message"])


@pytest.mark.parametrize("route", [MESSAGES, f"{MESSAGES}/count_tokens"])
@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"messages": user_says({"type": "image", "source": {}})}, "image"),
        ({"messages": user_says({"type": "tool_result", "tool_use_id": "a", "content": [{"type": "image"}]})}, "image"),
        ({"messages": user_says({"type": "server_tool_use"})}, "server_tool_use"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
        ({"container": "a"}, "container"),
        ({"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}, "clear_tool_uses_20250919"),
    ],
)
def test_what_messages_lack_is_refused_by_name(server, route, fields, name):
    response = server.http.post(route, json={"messages": HI, **fields})
    body = response.json()
    assert (response.status_code, body["type"], body["error"]["type"]) == (400, "error", "invalid_request_error")
    assert re.search(f"{name}'? is not supported", body["error"]["message"])


def test_a_malformed_conversation_is_refused_with_its_cause(server):
    call = {"type": "tool_use", "id": "a", "name": "a", "input": {}}
    for route, body, cause in [
        (RESPONSES, {"input": []}, "conversation is empty"),
        (RESPONSES, {"input": [1]}, "input.0: it must be an object"),
        (MESSAGES, {"messages": user_says(call)}, "tool_use block belongs in a message of the assistant's"),
    ]:
        response = server.http.post(route, json=body)
        assert response.status_code == 400 and cause in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("route", "fields", "name"),
    [
        (RESPONSES, {"reasoning": {"max_tokens": 5}}, "reasoning.max_tokens"),
        (RESPONSES, {"reasoning": {"enabled": False}}, "reasoning.enabled"),
        (RESPONSES, {"output_config": {"effort": "low"}}, "output_config"),
        (RESPONSES, {"tools": [{"type": "function", **FUNCTION, "allowed_callers": ["code"]}]}, "allowed_callers"),
        (MESSAGES, {"tools": [{"name": "f", "input_schema": {}, "allowed_callers": ["code"]}]}, "allowed_callers"),
        (MESSAGES, {"instructions": "Be brief."}, "instructions"),
        (MESSAGES, {"tool_choice": {"type": "tool"}}, "tool_choice"),
        ("/tokenize", {"add_special": True}, "add_special"),
        ("/tokenize", {"parse_special": False}, "parse_special"),
    ],
)
def test_a_field_that_would_change_the_answer_is_never_ignored(server, route, fields, name):
    conversation = {"input": "Hi"} if route == RESPONSES else {"messages": HI}
    response = server.http.post(route, json=conversation | fields)
    assert response.status_code == 400 and name in response.json()["error"]["message"]


def test_a_stored_response_cannot_be_fetched(server):
    response = respond(server, input="Hi", max_output_tokens=1, store=True)
    with pytest.raises(openai.NotFoundError, match="stores no responses"):
        server.client.responses.retrieve(response.id)


def test_every_layers_refusal_has_anthropics_shape(server, claude):
    refusals = {
        "authentication_error": server.http.post(MESSAGES, json={}, headers={"Authorization": "", "x-api-key": "no"}),
        "permission_error": server.http.post(MESSAGES, json={}, headers={"Origin": "https://other.example"}),
        "request_too_large": server.http.post(MESSAGES, content=bytes(10**7)),
        "invalid_request_error": server.http.post(MESSAGES, content=b"{"),
        "not_found_error": server.http.post(f"{MESSAGES}/batches", json={}),
    }
    for error_type, response in refusals.items():
        body = response.json()
        assert body == {"type": "error", "error": {"type": error_type, "message": body["error"]["message"]}}
    assert "wrong" in refusals["authentication_error"].text
    with pytest.raises(anthropic.NotFoundError) as refused:
        claude.models.retrieve("other")
    assert refused.value.body["error"]["type"] == "not_found_error"


def test_a_browser_without_the_key_is_told_how_to_give_it(server):
    page = server.http.get("/", headers={"Authorization": "", "Accept": "text/html"})
    assert page.status_code == 401 and page.headers["www-authenticate"].startswith("Basic")
    assert page.headers["content-type"].startswith("text/html") and "needs its API key" in page.text


def test_no_route_but_health_answers_without_the_key(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    assert {"/tokenize", "/detokenize", "/tokenizer_info", RESPONSES, MESSAGES} < paths.keys()
    for path in paths.keys() - {"/health"}:
        for method in paths[path]:
            assert server.http.request(method, path, headers={"Authorization": ""}).status_code == 401


def test_one_right_key_of_two_is_enough(server):
    for bearer, header in ((KEY, "other"), ("other", KEY)):
        headers = {"Authorization": f"Bearer {bearer}", "x-api-key": header}
        assert server.http.get("/v1/models", headers=headers).status_code == 200


@pytest.mark.slow
@pytest.mark.parametrize("route", [RESPONSES, f"{RESPONSES}/input_tokens", MESSAGES, f"{MESSAGES}/count_tokens"])
def test_nothing_that_schemathesis_sends_gets_a_500(server, route):
    operation = schemathesis.openapi.from_dict(server.http.get("/openapi.json").json())[route]["POST"]
    statuses = set()

    @given(st.one_of(operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode))
    @settings(max_examples=8, suppress_health_check=list(HealthCheck))
    def send(case):
        if isinstance(case.body, dict):  # so that more get past the first checks, and end soon
            case.body = {**case.body, "model": server.name, "max_tokens": 3, "max_completion_tokens": 3}
        statuses.add(case.call(server.url, headers={"x-api-key": KEY}).status_code)

    send()
    assert 400 <= max(statuses) < 500


def largest_body(request_type, make_body, *, context):
    """Returns `make_body(count)` for the largest count that the server agrees to parse."""

    def estimate(count):
        return request_type.parsing_bytes(json.dumps(make_body(count), separators=(",", ":")).encode(), context=context)

    (smaller, limit), (larger, _) = estimate(2000), estimate(3000)
    return make_body(2000 + int(0.97 * 1000 * (limit - smaller) / (larger - smaller)))


@pytest.mark.slow
def test_the_largest_bodies_keep_the_smallest_budget(checkpoints):
    call = {"type": "function_call", "call_id": "", "name": "a", "arguments": ""}
    result = {"type": "tool_result", "tool_use_id": "", "content": ""}
    bodies = {
        (RESPONSES, ResponsesRequest): [
            lambda count: {"input": [call] * count},
            lambda count: {"input": "a", "tools": [{"type": "function", "name": f"f{n}"} for n in range(count)]},
            lambda count: {"input": "a", "metadata": {"a": [{}] * count}, "stream": True, "max_tokens": 2},
        ],
        (MESSAGES, MessagesRequest): [
            lambda count: {"messages": [{"role": "user", "content": [result] * count}]},
            lambda count: {"messages": [{"role": "user"}] * count, "max_tokens": 2},
            lambda count: {"messages": HI, "tools": [{"name": f"f{n}", "input_schema": {}} for n in range(count)]},
        ],
    }
    requests = [
        (route, largest_body(request_type, make_body, context=4096))
        for (route, request_type), makers in bodies.items()
        for make_body in makers
    ]
    flags = "--kv-limit", 256, "--context", 4096, "--threads", 1
    budget = smallest_budget(checkpoints("llama"), *flags)
    with serving(checkpoints("llama"), "--memory", budget, *flags) as server, ExitStack() as clients:
        links = [clients.enter_context(server.send(*request)) for request in requests * 3]
        assert {int(link.recv(12)[9:]) for link in links} == {200, 400}
        assert server.peak() <= budget

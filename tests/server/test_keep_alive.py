"""A response that is slow to begin is padded, in a way that the clients skip."""

import asyncio
import json

import httpx2
import openai
import pytest
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from tightfit.server import keep_alive
from tightfit.server.errors import ApiError

HI = [{"role": "user", "content": "Hi"}]
CHUNK = {"id": "a", "object": "chat.completion.chunk", "choices": [{"index": 0, "delta": {"content": "Yes"}}]}


def exchange(response, body, *, path="/v1/chat/completions", paddings=3, reads_first=True, parses=False):
    """Returns the messages that are sent, if the application responds once the client has had so many paddings."""
    messages = []
    data = json.dumps(body).encode()
    parts = [data[:-8], data[-8:]]

    async def receive():
        return {"type": "http.request", "body": parts.pop(0), "more_body": bool(parts)}

    async def send(message):
        messages.append(message)

    async def app(scope, receive, send):
        request = Request(scope, receive)
        if reads_first:
            await request.body()
        if parses:
            scope[keep_alive.IS_STREAM_KEY] = body.get("stream", False)
        while paddings and len(messages) <= paddings:
            await asyncio.sleep(0)
        assert await request.body() == data
        await response(scope, receive, send)

    scope = {"type": "http", "method": "POST", "path": path, "headers": []}
    asyncio.run(keep_alive.KeepAliveMiddleware(app)(scope, receive, send))
    return messages


def client_for(messages):
    start, *parts = messages
    response = httpx2.Response(start["status"], headers=start["headers"], content=b"".join(m["body"] for m in parts))
    http = httpx2.Client(transport=httpx2.MockTransport(lambda request: response))
    return openai.OpenAI(base_url="http://localhost/v1", api_key="unused", http_client=http).chat.completions


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(keep_alive, "_FIRST_PADDING_SECONDS", 0)
    monkeypatch.setattr(keep_alive, "_PADDING_SECONDS", 0)


def test_a_quick_response_is_left_alone():
    start, body = exchange(JSONResponse({}, 429), {}, paddings=0)
    assert (start["status"], body["body"]) == (429, b"{}")


@pytest.mark.parametrize("reads_first", [True, False])
def test_white_space_comes_before_a_whole_answer(reads_first):
    body = {"messages": [{"content": '"stream": true'}]}
    messages = exchange(JSONResponse({"id": "a"}), body, reads_first=reads_first)
    assert [message["body"] for message in messages[1:4]] == [b"\n"] * 3
    assert client_for(messages).create(model="m", messages=HI).id == "a"


def test_a_key_called_stream_inside_a_tools_input_does_not_make_a_stream():
    body = {"messages": [{"role": "assistant", "content": [{"type": "tool_use", "input": {"stream": True}}]}]}
    _, *parts = exchange(JSONResponse({"id": "a"}), body, path="/v1/messages", parses=True)
    assert json.loads(b"".join(part["body"] for part in parts)) == {"id": "a"}


def test_chunks_come_before_a_stream():
    messages = exchange(Response(f"data: {json.dumps(CHUNK)}\n\ndata: [DONE]\n\n"), {"stream": True})
    assert dict(messages[0]["headers"])[b"content-type"] == b"text/event-stream"
    assert len(list(client_for(messages).create(model="m", messages=HI, stream=True))) > 3
    with client_for(messages).stream(model="m", messages=HI) as stream:
        assert stream.get_final_completion().choices[0].message.content == "Yes"


@pytest.mark.parametrize(("path", "start"), [("/v1/messages", b"event: ping\n"), ("/v1/responses", b":")])
def test_each_api_has_its_own_idle_event(path, start):
    assert exchange(Response(), {"stream": True}, path=path)[1]["body"].startswith(start)


def test_a_late_error_is_not_taken_for_an_answer():
    error = JSONResponse(ApiError(400, "Too long.").body(), 400)
    with pytest.raises(openai.APIError, match="Too long"):
        list(client_for(exchange(error, {"stream": True})).create(model="m", messages=HI, stream=True))
    last = exchange(error, {"stream": False})[-1]
    assert b"Too long" in last["body"] and last["more_body"]

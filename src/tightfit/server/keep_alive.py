"""Keeps a client waiting when a response takes minutes to begin.

Node's fetch and lm-evaluation-harness give up after 300 seconds without headers, and many proxies after 60. A request
can wait that long for memory, and an answer that is not streamed for its last token. So a slow response begins early
with status 200, and is padded with what its client skips: white space before JSON, and idle events in a stream.
"""

import asyncio
import re
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

IS_STREAM_KEY = "tightfit.is_stream"
"""The key in a request's ASGI scope that says, once its body is parsed, whether it asks for a stream."""

_FIRST_PADDING_SECONDS = 45  # until then, an error still gets its own status
_PADDING_SECONDS = 15

_JSON = b"application/json"
_EVENT_STREAM = b"text/event-stream"
_ASKS_FOR_STREAM = re.compile(rb'"stream"\s{0,8}:\s{0,8}true')  # inside a string, these quotes would be escaped
_OVERLAP_BYTES = 32

_COMMENT = b": keep-alive\n\n"
_EMPTY_CHUNK = b'data: {"id":"","object":"%s","created":0,"model":"","choices":[]}\n\n'
# LangChain's timeout ignores a comment. In the Responses API, no event may come before `response.created`.
_IDLE_EVENTS = {
    "/v1/chat/completions": _EMPTY_CHUNK % b"chat.completion.chunk",
    "/v1/completions": _EMPTY_CHUNK % b"text_completion",
    "/v1/messages": b'event: ping\ndata: {"type":"ping"}\n\n',
}


class KeepAliveMiddleware:
    """Pads the response to a POST until the application begins it. A stream that has begun keeps itself alive."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":
            await self._app(scope, receive, send)
            return
        exchange = _Exchange(scope, receive, send)
        try:
            await self._app(scope, exchange.receive, exchange.send)
        finally:
            exchange.stop_padding()


class _Exchange:
    """One request and its response. The padding's clock stops while the body arrives, and starts anew after it."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope = scope
        self._receive = receive
        self._send = send
        self._idle_event = _IDLE_EVENTS.get(scope["path"], _COMMENT)
        self._is_stream = _EVENT_STREAM.decode() in Headers(scope=scope).get("accept", "")
        self._body_tail = b""
        self._padding = asyncio.create_task(self._pad())  # a body may have to wait before it is even read
        self._has_body = False
        self._app_has_begun = False
        self._began_early = False
        self._has_failed = False

    async def receive(self) -> Message:
        """Guesses at `stream` as the body passes, because a body may wait long for the memory to be parsed in."""
        pauses_clock = not (self._has_body or self._began_early or self._app_has_begun)
        if pauses_clock:
            self.stop_padding()
        message = await self._receive()
        if message["type"] == "http.request":
            data = self._body_tail + message.get("body", b"")
            self._is_stream = self._is_stream or bool(_ASKS_FOR_STREAM.search(data))
            self._body_tail = data[-_OVERLAP_BYTES:]
            self._has_body = not message.get("more_body")
            if self._has_body and pauses_clock:
                self._padding = asyncio.create_task(self._pad())
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._app_has_begun = True
            self.stop_padding()
            self._has_failed = message["status"] != 200
            if not self._began_early:
                await self._send(message)
        elif self._began_early and self._has_failed:
            await self._send_late_error(message.get("body", b""))
        else:
            await self._send(message)

    def stop_padding(self) -> None:
        self._padding.cancel()

    async def _pad(self) -> None:
        await asyncio.sleep(_FIRST_PADDING_SECONDS)
        self._is_stream = self._scope.get(IS_STREAM_KEY, self._is_stream)  # a tool's input may have that key too
        content_type = _EVENT_STREAM if self._is_stream else _JSON
        headers = [(b"content-type", content_type), (b"cache-control", b"no-store"), (b"x-accel-buffering", b"no")]
        with suppress(OSError):  # the client has left
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
            self._began_early = True
            while True:
                await self._write(self._idle_event if self._is_stream else b"\n")
                await asyncio.sleep(_PADDING_SECONDS)

    async def _send_late_error(self, body: bytes) -> None:
        """A stream ends with an error event. JSON is left unterminated, so that no client takes it for an answer."""
        if self._is_stream:
            await self._write(b"event: error\ndata: %s\n\n" % body, is_last=True)
        else:
            await self._write(body)

    async def _write(self, data: bytes, *, is_last: bool = False) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": not is_last})

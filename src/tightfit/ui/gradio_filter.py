"""What may reach Gradio: a few of its routes, and calls whose arguments are plain values."""

import asyncio
import json
import re
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, Field, ValidationError
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tightfit.ui.hosting import Host

_JOIN, _LISTEN = "/gradio_api/queue/join", "/gradio_api/queue/data"
_ROUTES = re.compile(
    r"GET /(|config|gauges|theme\.css|manifest\.json|favicon\.ico|gradio_api/info|(assets|static)/[\w./-]{1,200})"
    rf"|GET {_LISTEN}|POST {_JOIN}|POST /gradio_api/cancel",
    re.ASCII,
)
_POLICY = "default-src 'self' 'unsafe-inline' 'unsafe-eval' data:; form-action 'none'; frame-ancestors 'none'"
_UNKNOWN = {
    "msg": "unexpected_error",
    "message": "The session has expired.",
    "session_not_found": True,
    "success": False,
}
_BODIES, _READING_SECONDS = 4, 30


class _Call(BaseModel):
    """The other fields of Gradio's own are dropped."""

    fn_index: int
    session_hash: str = Field(max_length=64)
    data: list[Any] = Field([], max_length=8)
    event_id: str | None = Field(None, max_length=64)


class Door:
    def __init__(self, host: Host, api: ASGIApp) -> None:
        self._host, self._api, self._reading = host, api, asyncio.Semaphore(_BODIES)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._host.app(scope, receive, send)
        if scope["path"] == "/gradio_api/reset":  # the page sends this after a cancel, and Gradio does nothing with it
            return await JSONResponse({"success": True})(scope, receive, send)
        if not _ROUTES.fullmatch(f"{scope['method']} {scope['path']}"):
            return await self._api(scope, receive, send)

        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["content-security-policy"] = _POLICY
            await send(message)

        # Gradio would compress on the event loop, and a query can make it load a saved page from disk.
        del MutableHeaders(scope=scope)["accept-encoding"]
        if scope["path"] in ("/", "/config"):
            scope["query_string"] = b""
        if scope["method"] == "POST":
            with suppress(ClientDisconnect):
                await self._post(Request(scope, receive), send)
        elif scope["path"] == _LISTEN:
            await self._listen(Request(scope, receive), send)
        else:
            await self._host.app(scope, receive, send_with_policy)

    async def _listen(self, request: Request, send: Send) -> None:
        session = request.query_params.get("session_hash", "")
        if not self._host.knows(session):  # Gradio would answer the same, and log a traceback
            unknown = Response(f"data: {json.dumps(_UNKNOWN)}\n\n", media_type="text/event-stream")
            return await unknown(request.scope, request.receive, send)
        with self._host.listening(session):
            await self._host.app(request.scope, request.receive, send)

    async def _post(self, request: Request, send: Send) -> None:
        try:
            call = await self._read(request)
            if request.scope["path"] == _JOIN:
                self._check(call)
            else:
                call.data = []
        except HTTPException as error:
            return await JSONResponse({"detail": error.detail}, error.status_code)(request.scope, request.receive, send)
        unread = [call.model_dump_json(exclude_none=True).encode()]

        async def replay() -> Message:
            return {"type": "http.request", "body": unread.pop()} if unread else await request.receive()

        self._host.expect(call.session_hash)
        await self._host.app(request.scope, replay, send)

    async def _read(self, request: Request) -> _Call:
        try:
            async with self._reading, asyncio.timeout(_READING_SECONDS):
                return _Call.model_validate_json(b"".join([chunk async for chunk in request.stream()]))
        except TimeoutError:
            raise HTTPException(408, f"The call did not arrive within {_READING_SECONDS} seconds.") from None
        except ValidationError as error:
            problem = error.errors(include_input=False)[0]
            raise HTTPException(400, f"{'.'.join(map(str, problem['loc'])) or 'The body'}: {problem['msg']}.") from None

    def _check(self, call: _Call) -> None:
        """Gradio downloads whatever an argument describes as a file, even where text was expected."""
        function = self._host.page.fns.get(call.fn_index)
        if function is None or function.fn is None or len(call.data) != len(function.inputs):
            raise HTTPException(400, f"There is no function {call.fn_index} with {len(call.data)} arguments.")
        for name, value in zip(function.input_parameter_names or (), call.data, strict=True):
            if isinstance(value, list | dict):
                problem = {"parameter_name": name, "message": "must be text or a number"}
                raise HTTPException(422, [{"__type__": "validate", "is_valid": False, **problem}])  # type: ignore[arg-type]

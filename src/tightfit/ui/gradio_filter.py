"""The ASGI filter in front of Gradio, which lets through only a few routes, and calls with scalar arguments."""

import json
import re
from contextlib import ExitStack, suppress
from typing import Any

from pydantic import BaseModel, Field
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tightfit.ui.call_reader import CallReader
from tightfit.ui.gradio_host import GradioHost

_JOIN_PATH = "/gradio_api/queue/join"
_CANCEL_PATH = "/gradio_api/cancel"
_RESULTS_PATH = "/gradio_api/queue/data"
_ALLOWED_ROUTES = re.compile(
    r"GET /(|config|gauges|theme\.css|manifest\.json|favicon\.ico|(assets|static)/[\w./-]{1,200})"
    r"|GET /gradio_api/(info|app_id)"  # a page that has lost its connection polls for the id
    rf"|GET {_RESULTS_PATH}|POST {_JOIN_PATH}|POST {_CANCEL_PATH}"
    r"|POST /console/answers|(GET|DELETE) /console/answers/\w{1,64}",
    re.ASCII,
)
# Whatever an answer's Markdown holds, the browser contacts no other host until the user follows a link.
_PAGE_HEADERS = {
    "content-security-policy": (
        "default-src 'self' 'unsafe-inline' 'unsafe-eval' data:; form-action 'none'; frame-ancestors 'none'"
    ),
    "x-dns-prefetch-control": "off",
}
_SESSION_EXPIRED = {
    "msg": "unexpected_error",
    "message": "The session has expired.",
    "session_not_found": True,
    "success": False,
}


class _GradioCall(BaseModel):
    """The body of a call to a handler, or of its cancellation. Gradio's other fields are dropped."""

    fn_index: int
    session_hash: str = Field(max_length=64)
    data: list[Any] = Field([], max_length=8)
    event_id: str | None = Field(None, max_length=64)


class GradioFilter:
    """Sends the console's requests to Gradio once they are checked, and every other request to the API."""

    def __init__(self, host: GradioHost, api: ASGIApp, calls: CallReader) -> None:
        self._host = host
        self._api = api
        self._calls = calls

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._host.app(scope, receive, send)
        if scope["path"] == "/gradio_api/reset":  # the page sends this after a cancel, and Gradio does nothing with it
            return await JSONResponse({"success": True})(scope, receive, send)
        if not _ALLOWED_ROUTES.fullmatch(f"{scope['method']} {scope['path']}"):
            return await self._api(scope, receive, send)

        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_PAGE_HEADERS)
            await send(message)

        # Gradio would compress on the event loop, and a query can make it load a saved page from disk.
        del MutableHeaders(scope=scope)["accept-encoding"]
        if scope["path"] in ("/", "/config"):
            scope["query_string"] = b""
        if scope["path"] in (_JOIN_PATH, _CANCEL_PATH):
            with suppress(ClientDisconnect), ExitStack() as cleanup:
                await self._forward_call(Request(scope, receive), send, cleanup)
        elif scope["path"] == _RESULTS_PATH:
            await self._stream_results(Request(scope, receive), send)
        else:
            await self._host.app(scope, receive, send_with_policy)

    async def _stream_results(self, request: Request, send: Send) -> None:
        """Streams the results of a session's calls."""
        session = request.query_params.get("session_hash", "")
        if not self._host.has_session(session):  # Gradio would answer the same, and log a traceback
            response = Response(f"data: {json.dumps(_SESSION_EXPIRED)}\n\n", media_type="text/event-stream")
            return await response(request.scope, request.receive, send)
        with self._host.listening(session):
            await self._host.app(request.scope, request.receive, send)

    async def _forward_call(self, request: Request, send: Send, cleanup: ExitStack) -> None:
        """Reads and checks a call, and hands Gradio a body that has only the checked fields."""
        try:
            call = await self._calls.read(request, _GradioCall, cleanup=cleanup)
            if request.scope["path"] == _JOIN_PATH:
                self._check_arguments(call)
            else:
                call.data = []
        except HTTPException as error:
            return await JSONResponse({"detail": error.detail}, error.status_code)(request.scope, request.receive, send)
        unsent_bodies = [call.model_dump_json(exclude_none=True).encode()]

        async def replay() -> Message:
            if unsent_bodies:
                return {"type": "http.request", "body": unsent_bodies.pop()}
            return await request.receive()

        self._host.touch_session(call.session_hash)
        await self._host.app(request.scope, replay, send)
        self._host.close_after_calls(call.session_hash, cleanup.pop_all())

    def _check_arguments(self, call: _GradioCall) -> None:
        """Refuses a call to an unknown handler, or with a list or an object as an argument.

        Gradio downloads whatever an argument describes as a file, even where text was expected.
        """
        function = self._host.page.fns.get(call.fn_index)
        if function is None or function.fn is None or len(call.data) != len(function.inputs):
            raise HTTPException(400, f"There is no function {call.fn_index} with {len(call.data)} arguments.")
        for name, value in zip(function.input_parameter_names or (), call.data, strict=True):
            if isinstance(value, list | dict):
                details = {"parameter_name": name, "message": "must be text or a number"}
                raise HTTPException(422, [{"__type__": "validate", "is_valid": False, **details}])  # type: ignore[arg-type]

"""ASGI middleware around every route: the log of refused requests, and when a connection is closed."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tightfit.server.errors import REASON

_DISCARDING_SECONDS = 10

_log = logging.getLogger("tightfit")


def logging_refusals(app: ASGIApp, on_refusal: Callable[[int], None] = lambda status: None) -> ASGIApp:
    """Logs each refused request, whichever layer refused it, and gives `on_refusal` its status.

    The line leaves out the error's message, which may quote the request's text.
    """

    async def logged(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_and_log(message: Message) -> None:
            status = message.get("status", 0)
            if 400 <= status < 500 or status in (HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.LOOP_DETECTED):
                request = _printable(f"{scope['method']} {scope['path']}")
                client = scope["client"][0] if scope.get("client") else "?"
                reason = _printable(scope.get(REASON) or HTTPStatus(status).phrase.lower())
                _log.info("refused: %d from %s | %s | %s", status, _printable(client), request, reason)
                on_refusal(status)
            await send(message)

        await app(scope, receive, send_and_log)

    return logged


def closing_connections(app: ASGIApp, crowded: Callable[[], bool]) -> ASGIApp:
    """Closes a connection after its response if the server is `crowded`, or if the request was refused unread.

    The rest of a refused body is first read and discarded. Closing a socket that has unread bytes would reset it,
    and the client would lose the response.
    """

    async def closing(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(raw=scope.get("headers", []))
        unread = "transfer-encoding" in headers or headers.get("content-length", "0") != "0"
        refused = False

        async def tracked_receive() -> Message:
            nonlocal unread
            message = await receive()
            unread = message.get("more_body", False)
            return message

        async def send_and_close(message: Message) -> None:
            nonlocal refused
            if message["type"] == "http.response.start":
                refused = message["status"] >= 400
                if crowded() or (refused and unread):
                    message = {**message, "headers": [*message.get("headers", ()), (b"connection", b"close")]}
            elif refused and unread and not message.get("more_body"):
                await send({**message, "more_body": True})
                with suppress(TimeoutError):
                    async with asyncio.timeout(_DISCARDING_SECONDS):
                        while unread:
                            await tracked_receive()
                message = {"type": "http.response.body"}
            await send(message)

        await app(scope, tracked_receive, send_and_close)

    return closing


def _printable(text: str) -> str:
    """Shortens and escapes a client's text, so that it cannot forge a line of the log."""
    return text[:120].encode("unicode_escape").decode()

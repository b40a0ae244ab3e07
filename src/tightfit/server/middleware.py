"""The ASGI middleware around every route.

From the outside in, a request passes `ConnectionCloseMiddleware`, `RefusalLogMiddleware`, Starlette's
`CORSMiddleware` if any origin is allowed, and `AccessControlMiddleware`.
"""

import asyncio
import base64
import logging
import secrets
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import HTMLResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tightfit.server.access import AccessPolicy, is_loopback
from tightfit.server.errors import REFUSAL_REASON_KEY, ApiError

_DRAIN_SECONDS = 10
_MAX_LOGGED_CHARACTERS = 120
_KEY_PAGE = """\
<!doctype html><html lang="en"><meta name="viewport" content="width=device-width"><title>tightfit</title>
<body style="font-family: system-ui, sans-serif; margin: 2em"><h1>This server needs its API key</h1>
<p><a href="">Try again</a>, and give any user name, with the key as the password. The key is the one that the server
got from --api-key or TIGHTFIT_API_KEY.</p>
"""

_log = logging.getLogger("tightfit")


def with_access_control(app: ASGIApp, access: AccessPolicy, *, max_body_bytes: int) -> ASGIApp:
    """Wraps `app` in the access checks. CORS comes first, because a browser's preflight request carries no key."""
    app = AccessControlMiddleware(app, access, max_body_bytes=max_body_bytes)
    if not access.origins:
        return app
    return CORSMiddleware(app, access.origins, allow_methods=["*"], allow_headers=["*"], allow_private_network=True)


class AccessControlMiddleware:
    """Checks the host, the origin, the API key and the body's size of every request but those for `/health`.

    It leaves the request's key in `request.state.api_key`.
    """

    def __init__(self, app: ASGIApp, access: AccessPolicy, *, max_body_bytes: int) -> None:
        self._app = app
        self._access = access
        self._max_body_bytes = max_body_bytes
        self._allowed_hosts = {access.host.lower(), *(urlsplit(origin).hostname for origin in access.origins)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received_bytes = 0

        async def receive_within_limit() -> Message:
            nonlocal received_bytes
            message = await receive()
            received_bytes += len(message.get("body", b""))
            check_body_size(received_bytes, self._max_body_bytes)
            return message

        if scope["type"] != "lifespan" and scope["path"] != "/health":
            try:
                headers = Headers(scope=scope)
                self._check_host(headers)
                self._check_origin(headers)
                scope["state"]["api_key"] = self._authenticate(headers, in_browser=not scope["path"].startswith("/v1/"))
                check_body_size(content_length(headers), self._max_body_bytes)
            except ApiError as error:
                response: Response = error.response(scope)
                if error.status_code == HTTPStatus.UNAUTHORIZED and _is_browser_visit(scope):
                    response = HTMLResponse(_KEY_PAGE, error.status_code, error.headers)
                await response(scope, receive, send)
                return
        await self._app(scope, receive_within_limit, send)

    def _check_host(self, headers: Headers) -> None:
        """Prevents DNS rebinding, in which a web page points a name of its own at a loopback server without a key."""
        if not self._access.is_loopback or self._access.api_keys:
            return
        name = _host_name(headers.get("host", "").lower())
        if name and not is_loopback(name) and name not in self._allowed_hosts:
            raise ApiError(403, f"Without a key, this server does not answer to {name!r:.80}. Start it with --api-key.")

    def _check_origin(self, headers: Headers) -> None:
        """Refuses requests from other sites' pages, since any page can make a browser post to loopback."""
        origin = headers.get("origin")
        if not origin:
            return
        is_same_origin = origin.lower().partition("://")[2] == headers.get("host", "").lower()
        is_allowed = origin in self._access.origins or "*" in self._access.origins
        if not (is_same_origin or is_allowed):
            raise ApiError(403, f"Pages from {origin!r:.80} may not use this server, unless --allow-origin names them.")

    def _authenticate(self, headers: Headers, *, in_browser: bool) -> str | None:
        """Returns the request's API key: a bearer token, `x-api-key` or, from a browser, the password of any user.

        Anthropic's clients may send both headers, so it is enough that one of them is right.
        """
        if not self._access.api_keys:
            return None
        scheme, _, credentials = headers.get("authorization", "").encode("latin-1").partition(b" ")
        header_key = headers.get("x-api-key", "").encode("latin-1").strip()
        sent_keys = [header_key]
        if scheme.lower() == b"bearer":
            sent_keys.insert(0, credentials.strip())
        elif scheme.lower() == b"basic":
            with suppress(ValueError):
                sent_keys.insert(0, base64.b64decode(credentials).partition(b":")[2])

        matches = [
            key for sent in sent_keys for key in self._access.api_keys if secrets.compare_digest(sent, key.encode())
        ]
        if not matches:
            fault = "wrong" if credentials or header_key else "missing"
            raise ApiError(
                401,
                f"The API key is {fault}. Send it as 'Authorization: Bearer KEY', or as 'x-api-key: KEY'.",
                code="invalid_api_key",
                headers={"WWW-Authenticate": 'Basic realm="tightfit"' if in_browser else "Bearer"},
            )
        return matches[0]


class RefusalLogMiddleware:
    """Logs each refused request, whichever layer refused it, and calls `on_refusal` with its status.

    The log leaves out the error's message, which may quote the request's text.
    """

    def __init__(self, app: ASGIApp, on_refusal: Callable[[int], None] | None = None) -> None:
        self._app = app
        self._on_refusal = on_refusal

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_and_log(message: Message) -> None:
            status = message.get("status", 0)
            if 400 <= status < 500 or status in (HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.LOOP_DETECTED):
                self._record(scope, status)
            await send(message)

        await self._app(scope, receive, send_and_log)

    def _record(self, scope: Scope, status: int) -> None:
        client = _escape_for_log(scope["client"][0] if scope.get("client") else "?")
        request_line = _escape_for_log(f"{scope['method']} {scope['path']}")
        reason = _escape_for_log(scope.get(REFUSAL_REASON_KEY) or HTTPStatus(status).phrase.lower())
        _log.info("refused: %d from %s | %s | %s", status, client, request_line, reason)
        if self._on_refusal:
            self._on_refusal(status)


class ConnectionCloseMiddleware:
    """Closes a connection after its response if the server is crowded, or if the request was refused unread.

    The rest of a refused body is first read and discarded. Closing a socket that has unread bytes would reset it,
    and the client would lose the response.
    """

    def __init__(self, app: ASGIApp, is_crowded: Callable[[], bool]) -> None:
        self._app = app
        self._is_crowded = is_crowded

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(raw=scope.get("headers", []))
        has_unread_body = "transfer-encoding" in headers or headers.get("content-length", "0") != "0"
        is_refused = False

        async def tracked_receive() -> Message:
            nonlocal has_unread_body
            message = await receive()
            has_unread_body = message.get("more_body", False)
            return message

        async def drain_body() -> None:
            with suppress(TimeoutError):
                async with asyncio.timeout(_DRAIN_SECONDS):
                    while has_unread_body:
                        await tracked_receive()

        async def send_and_close(message: Message) -> None:
            nonlocal is_refused
            if message["type"] == "http.response.start":
                is_refused = message["status"] >= 400
                if self._is_crowded() or (is_refused and has_unread_body):
                    message = {**message, "headers": [*message.get("headers", ()), (b"connection", b"close")]}
            elif is_refused and has_unread_body and not message.get("more_body"):
                await send({**message, "more_body": True})
                await drain_body()
                message = {"type": "http.response.body"}
            await send(message)

        await self._app(scope, tracked_receive, send_and_close)


def content_length(headers: Headers) -> int:
    """Returns the body's declared size, or 0. HTTP allows the header to repeat its value after a comma."""
    return int(headers.get("content-length", "0").partition(",")[0])


def check_body_size(body_bytes: int, max_body_bytes: int) -> None:
    if body_bytes > max_body_bytes:
        message = (
            f"The request's body is larger than the limit of {max_body_bytes:,} bytes. Send less at once. "
            "For a prompt, the limit grows with --context."
        )
        raise ApiError(413, message, code="request_too_large")


def _is_browser_visit(scope: Scope) -> bool:
    """Returns whether a person has opened the server's address, and so will be shown the response's body."""
    return (
        scope.get("method") == "GET" and scope["path"] == "/" and "text/html" in Headers(scope=scope).get("accept", "")
    )


def _host_name(host_header: str) -> str:
    """Returns a Host header without its port, and without the brackets around an IPv6 address."""
    if not host_header.endswith("]"):
        host_header = host_header.rpartition(":")[0] or host_header
    return host_header.strip("[]")


def _escape_for_log(text: str) -> str:
    """Shortens and escapes a client's text, so that it cannot forge a line of the log."""
    return text[:_MAX_LOGGED_CHARACTERS].encode("unicode_escape").decode()

"""What every request must pass: the host, the origin, the key, and the size of its body."""

import base64
import secrets
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tightfit.server.access import Access, is_loopback
from tightfit.server.errors import ApiError


def guarded(app: ASGIApp, access: Access, body_limit: int) -> ASGIApp:
    """A browser asks whether its origin is allowed before it sends any key, so that comes first."""
    guard = _Guard(app, access, body_limit)
    if not access.origins:
        return guard
    return CORSMiddleware(guard, access.origins, allow_methods=["*"], allow_headers=["*"], allow_private_network=True)


class _Guard:
    def __init__(self, app: ASGIApp, access: Access, body_limit: int) -> None:
        self._app, self._access, self._limit = app, access, body_limit
        self._hosts = {access.host.lower(), *(urlsplit(origin).hostname for origin in access.origins)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received = 0

        async def counted() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            check_size(received, self._limit)
            return message

        if scope["type"] != "lifespan" and scope["path"] != "/health":
            try:
                headers = Headers(scope=scope)
                self._check_site(headers)
                scope["state"]["api_key"] = self._check_key(headers, in_browser=not scope["path"].startswith("/v1/"))
                check_size(int(headers.get("content-length", "0").partition(",")[0]), self._limit)
            except ApiError as refusal:
                return await refusal.response(scope)(scope, receive, send)
        await self._app(scope, counted, send)

    def _check_site(self, headers: Headers) -> None:
        """Any page can make a browser post to loopback, and can point a name of its own there."""
        access, host, origin = self._access, headers.get("host", "").lower(), headers.get("origin")
        name = (host if host.endswith("]") else host.rpartition(":")[0] or host).strip("[]")
        if access.loopback and not access.keys and name and not is_loopback(name) and name not in self._hosts:
            raise ApiError(403, f"Without a key, this server does not answer to {name!r:.80}. Start it with --api-key.")
        if origin and origin.lower().partition("://")[2] != host and not {origin, "*"} & set(access.origins):
            raise ApiError(403, f"Pages from {origin!r:.80} may not use this server, unless --allow-origin names them.")

    def _check_key(self, headers: Headers, in_browser: bool) -> str | None:
        """Returns the request's key: a bearer token or, from a browser, the password of any user."""
        if not self._access.keys:
            return None
        scheme, _, given = headers.get("authorization", "").encode("latin-1").partition(b" ")
        keys = {b"bearer": given.strip()}
        with suppress(ValueError):
            keys[b"basic"] = base64.b64decode(given).partition(b":")[2]
        sent = keys.get(scheme.lower(), b"")
        matches = [key for key in self._access.keys if secrets.compare_digest(sent, key.encode())]
        if not matches:
            raise ApiError(
                401,
                f"The API key is {'wrong' if given else 'missing'}. Send it as 'Authorization: Bearer KEY'.",
                code="invalid_api_key",
                headers={"WWW-Authenticate": 'Basic realm="tightfit"' if in_browser else "Bearer"},
            )
        return matches[0]


def check_size(size: int, limit: int) -> None:
    if size > limit:
        message = f"The request's body is larger than the limit of {limit:,} bytes, which grows with --context."
        raise ApiError(413, message, code="request_too_large")

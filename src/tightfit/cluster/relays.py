"""Nodes that are reached over HTTP, each through the one before it."""

import ipaddress
import os
from collections.abc import AsyncIterable, Collection, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import httpx2
from pydantic import BaseModel

from tightfit.cluster.client import ClusterClient
from tightfit.cluster.identity import ModelName
from tightfit.cluster.link import Link
from tightfit.cluster.messages import SMALL_MESSAGE, Call, Describe, Offer, parse
from tightfit.errors import TightfitError
from tightfit.sizes import KIB, MB

BINARY_ROUTE = "/v1/relay"
VIA_HEADER = "Tightfit-Via"

via = ContextVar("via", default="")
"""Marks of the nodes that the current request has passed, by which one of them knows a loop."""

_LONGEST_ERROR = 4 * KIB


class _Error(BaseModel):
    class Inner(BaseModel):
        message: str

    error: Inner


class HttpLink(Link):
    def __init__(self, url: str, key: str | None) -> None:
        try:
            parsed = httpx2.URL(url.strip())
        except httpx2.InvalidURL:
            parsed = httpx2.URL()
        if parsed.scheme not in ("http", "https") or not parsed.host or parsed.userinfo or parsed.query:
            raise TightfitError("A node's URL is like http://host:7860, with no user, password or query in it.")
        if not (key := (key or "").strip()).isascii() or not key.isprintable():
            raise TightfitError("The API key must be ASCII without spaces.")
        super().__init__(str(parsed).rstrip("/"), f"The node at {str(parsed).rstrip('/')}")
        self.most_bytes = SMALL_MESSAGE
        """In a reply."""
        connection: dict[str, Any] = {
            "limits": httpx2.Limits(max_connections=None, keepalive_expiry=30),
            "verify": parsed.scheme == "https",  # plain HTTP is spared loading the certificates
        }
        if _is_this_machine(parsed.host):  # a client with its own transport ignores HTTP_PROXY and the like
            connection = {"transport": httpx2.AsyncHTTPTransport(**connection)}
        self._client = httpx2.AsyncClient(
            base_url=parsed,
            headers={"Accept-Encoding": "identity"} | ({"Authorization": f"Bearer {key}"} if key else {}),
            timeout=None,
            **connection,
        )

    async def send(self, data: bytes) -> bytes:
        return await self.post(BINARY_ROUTE, data, "application/octet-stream", self.most_bytes)

    async def ping(self) -> None:
        await self._request("GET", "/health", _LONGEST_ERROR)

    async def post(self, route: str, content: bytes | AsyncIterable[bytes], type: str, most_bytes: int) -> bytes:
        headers = {"Content-Type": type, VIA_HEADER: via.get()}
        return await self._request("POST", route, most_bytes, content=content, headers=headers)

    async def close(self) -> None:
        await self._client.aclose()

    async def _request(self, method: str, route: str, most_bytes: int, **options: Any) -> bytes:
        body = bytearray()
        try:
            async with self._client.stream(method, route, **options) as response:
                async for chunk in response.aiter_raw():
                    body += chunk
                    if len(body) > max(most_bytes, _LONGEST_ERROR):
                        raise TightfitError(f"{self.name} answered with more than {most_bytes:,} bytes.")
        except httpx2.TransportError as error:
            raise OSError from error
        if response.is_success:
            return bytes(body)
        try:
            reason = parse(bytes(body), _Error).error.message
        except TightfitError:
            if response.status_code in (502, 503, 504):  # from a proxy whose node is down
                raise OSError from None
            reason = response.reason_phrase
        if response.status_code == 401:
            reason = "It needs its key, in TIGHTFIT_API_KEY. All the nodes of a chain must have the same one."
        raise TightfitError(f"{self.name} answered {response.status_code}: {reason:.1000}")


def _is_this_machine(host: str) -> bool:
    """Whether `host` means the machine that uses it. A proxy would take it for its own, and would see the key."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"
    if isinstance(address, ipaddress.IPv6Address):
        address = address.ipv4_mapped or address
    return address.is_loopback or address.is_unspecified


class Relays(ClusterClient):
    chained, library_bytes = True, 16 * MB

    def __init__(self, url: str) -> None:
        keys = os.environ.get("TIGHTFIT_API_KEY", "").split()  # `serve` may have several for its own clients
        self._first = HttpLink(url, keys[0] if keys else None)
        super().__init__()

    async def survey(self, model: ModelName | None, but: Collection[str] = ()) -> Mapping[str, Offer | TightfitError]:
        reply, _ = await self._first(Call(client=self.client, action=Describe()))
        return {str(number): offer for number, offer in enumerate(reply.offers)}

    def route(self, offers: Sequence[Offer], most_bytes: int) -> list[Link]:
        self._first.most_bytes = most_bytes
        return [self._first]

    async def _stop(self) -> None:
        await self._first.close()

"""The HTTP transport, and the client for a chain of relays, in which each node forwards requests to the next."""

import ipaddress
import os
from collections.abc import AsyncIterable, Collection, Sequence
from contextvars import ContextVar
from typing import Any

import httpx2
from pydantic import BaseModel

from tightfit.cluster.client import ClusterClient, Discovery
from tightfit.cluster.fingerprints import ModelName
from tightfit.cluster.messages import MAX_JSON_BYTES, DescribeAction, NodeInfo, NodeRequest, parse_json
from tightfit.cluster.node_connection import Transport
from tightfit.errors import TightfitError
from tightfit.sizes import KIB, MB

BINARY_ROUTE = "/v1/relay"
VIA_HEADER = "Tightfit-Via"

relays_passed = ContextVar("via", default="")
"""The ids of the relays that the current request has passed. One that finds its own there has found a loop."""

_MAX_ERROR_BYTES = 4 * KIB
_KEEPALIVE_SECONDS = 30
_GATEWAY_STATUSES = (502, 503, 504)  # what a proxy answers when its node is down


class _RelayErrorDetail(BaseModel):
    message: str


class _RelayErrorBody(BaseModel):
    """The JSON with which a relay refuses an HTTP request."""

    error: _RelayErrorDetail


class HttpTransport(Transport):
    """The connection to a relay, from a client or from the relay before it."""

    def __init__(self, url: str, key: str | None) -> None:
        try:
            parsed = httpx2.URL(url.strip())
        except httpx2.InvalidURL:
            parsed = httpx2.URL()
        if parsed.scheme not in ("http", "https") or not parsed.host or parsed.userinfo or parsed.query:
            raise TightfitError("A node's URL is like http://host:7860, with no user, password or query in it.")
        key = (key or "").strip()
        if not key.isascii() or not key.isprintable():
            raise TightfitError("The API key must be ASCII without spaces.")
        address = str(parsed).rstrip("/")
        super().__init__(address, name=f"The node at {address}")
        self.max_response_bytes = MAX_JSON_BYTES
        """The size of the largest response that `send` accepts."""

        headers = {"Accept-Encoding": "identity"}
        if key:
            headers["Authorization"] = f"Bearer {key}"
        connection: dict[str, Any] = {
            "limits": httpx2.Limits(max_connections=None, keepalive_expiry=_KEEPALIVE_SECONDS),
            "verify": parsed.scheme == "https",  # without TLS, the certificates need not be loaded
        }
        if _is_this_machine(parsed.host):  # an httpx client with its own transport ignores HTTP_PROXY and the like
            connection = {"transport": httpx2.AsyncHTTPTransport(**connection)}
        self._client = httpx2.AsyncClient(base_url=parsed, headers=headers, timeout=None, **connection)

    async def send(self, data: bytes) -> bytes:
        return await self.post(BINARY_ROUTE, data, "application/octet-stream", self.max_response_bytes)

    async def ping(self) -> None:
        await self._request("GET", "/health", _MAX_ERROR_BYTES)

    async def post(self, route: str, content: bytes | AsyncIterable[bytes], content_type: str, max_bytes: int) -> bytes:
        """Posts `content`, and returns the body of the response, which may have at most `max_bytes`."""
        headers = {"Content-Type": content_type, VIA_HEADER: relays_passed.get()}
        return await self._request("POST", route, max_bytes, content=content, headers=headers)

    async def close(self) -> None:
        await self._client.aclose()

    async def _request(self, method: str, route: str, max_bytes: int, **options: Any) -> bytes:
        """Returns a response's body. Raises `OSError` if the node is unreachable, and `TightfitError` if it refuses."""
        body = bytearray()
        try:
            async with self._client.stream(method, route, **options) as response:
                async for chunk in response.aiter_raw():
                    body += chunk
                    if len(body) > max(max_bytes, _MAX_ERROR_BYTES):
                        raise TightfitError(f"{self.name} answered with more than {max_bytes:,} bytes.")
        except httpx2.TransportError as error:
            raise OSError from error
        if response.is_success:
            return bytes(body)
        try:
            reason = parse_json(bytes(body), _RelayErrorBody).error.message
        except TightfitError:
            if response.status_code in _GATEWAY_STATUSES:
                raise OSError from None
            reason = response.reason_phrase
        if response.status_code == 401:
            reason = "It needs its key, in TIGHTFIT_API_KEY. All the nodes of a chain must have the same one."
        raise TightfitError(f"{self.name} answered {response.status_code}: {reason:.1000}")


def _is_this_machine(host: str) -> bool:
    """Returns whether `host` means this machine. A proxy would take such a host for itself, and see the key."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"
    if isinstance(address, ipaddress.IPv6Address):
        address = address.ipv4_mapped or address
    return address.is_loopback or address.is_unspecified


class RelayClusterClient(ClusterClient):
    """A client of a chain of relays. It talks only to the first, which responds for them all."""

    is_relay_chain = True
    library_bytes = 16 * MB

    def __init__(self, url: str) -> None:
        keys = os.environ.get("TIGHTFIT_API_KEY", "").split()  # `serve` may have several for its own clients
        self._first_relay = HttpTransport(url, keys[0] if keys else None)
        super().__init__()

    async def discover(self, model: ModelName | None, exclude: Collection[str] = ()) -> Discovery:
        response, _ = await self._first_relay(NodeRequest(client=self.client_id, action=DescribeAction()))
        return {str(index): node for index, node in enumerate(response.nodes)}

    def transports(self, nodes: Sequence[NodeInfo], max_response_bytes: int) -> list[Transport]:
        self._first_relay.max_response_bytes = max_response_bytes
        return [self._first_relay]

    async def _stop(self) -> None:
        await self._first_relay.close()

"""The Dask transport, and the client for nodes that are Dask workers.

The head only lists the workers. Requests go straight to a handler on each worker's own TLS port. They are not Dask
tasks or actors, so they need no scheduling, and nothing is pickled.
"""

import asyncio
import ipaddress
import logging
import ssl
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from distributed.core import ConnectionPool

from tightfit.cluster import secret
from tightfit.cluster.client import DASK_BYTES, ClusterClient, Discovery
from tightfit.cluster.fingerprints import ModelName
from tightfit.cluster.messages import DescribeAction, NodeInfo, NodeRequest
from tightfit.cluster.node_connection import NodeLostError, Transport, heartbeat_timeout
from tightfit.errors import TightfitError

HEAD_PORT = 8786

_CONNECT_TIMEOUT_FRACTION = 0.3  # of the heartbeat timeout. Dask retries for that long, even if it is refused.
_UNREACHABLE_HINT = "Its address is {address}. If it is behind NAT or a firewall, join it with --advertise HOST:PORT."


class Endpoint(NamedTuple):
    """The host and port of a head or a worker."""

    host: str
    port: int
    """0 if none was given."""

    @classmethod
    def parse(cls, text: str) -> "Endpoint | None":
        """Reads HOST or HOST:PORT, with or without tls://. An IPv6 address needs brackets only before a port."""
        text = text.strip()
        with suppress(ValueError):
            return cls(str(ipaddress.IPv6Address(text)), 0)
        with suppress(ValueError):
            url = urlsplit(text if "://" in text else f"tls://{text}")
            if url.scheme == "tls" and url.hostname and url.path in ("", "/") and not url.username:
                return cls(url.hostname, url.port or 0)
        return None

    @property
    def url(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"tls://{host}:{self.port}"


def head_address(text: str) -> str:
    """Returns the tls:// URL of a head, from any spelling that `Endpoint.parse` reads."""
    head = Endpoint.parse(text)
    if head is None:
        raise TightfitError(f"{text!r:.80} is not a head's address, such as tls://10.0.0.1:{HEAD_PORT}.")
    return head._replace(port=head.port or HEAD_PORT).url


async def connection_pool(security: Any) -> Any:
    """Returns a started pool of TLS connections, for Dask's RPCs."""
    logging.getLogger("distributed").setLevel(logging.CRITICAL)  # what goes wrong is reported here, once
    arguments = security.get_connection_args("client")
    return await ConnectionPool(connection_args=arguments, timeout=_CONNECT_TIMEOUT_FRACTION * heartbeat_timeout())


async def list_workers(pool: Any, head: str) -> dict[str, str]:
    """Asks the head for its workers, and returns their names by address."""
    try:
        identity = await asyncio.wait_for(pool(head).identity(), heartbeat_timeout())
    except OSError as error:
        if isinstance(error.__cause__ or error.__context__, ssl.SSLError):
            raise TightfitError(f"The head at {head} has another secret, or is no tightfit head.") from error
        raise NodeLostError(
            f"The head at {head} cannot be reached. Is `tightfit cluster head` running there?"
        ) from error
    return {address: str(worker["name"]) for address, worker in identity.get("workers", {}).items()}


class _DaskTransport(Transport):
    """The connection to one Dask worker."""

    def __init__(self, pool: Any, address: str, name: str) -> None:
        super().__init__(address, name)
        self._worker = pool(address)

    async def send(self, data: bytes) -> bytes:
        response = await self._worker.tightfit(data=data)
        if not isinstance(response, bytes):
            raise TightfitError(f"{self.name} is a Dask worker, but not one of tightfit's.")
        return response

    async def ping(self) -> None:
        await self._worker.echo()


class DaskClusterClient(ClusterClient):
    """A client of the workers that have joined one head."""

    is_relay_chain = False
    library_bytes = DASK_BYTES

    def __init__(self, head: str, secret_path: Path | None = None) -> None:
        self.head = head_address(head)
        self._security = secret.security(secret_path or secret.default_path())
        self._pool: Any = None
        self._worker_names: dict[str, str] = {}
        super().__init__()

    async def discover(self, model: ModelName | None, exclude: Collection[str] = ()) -> Discovery:
        with suppress(NodeLostError):  # workers outlive their head for a while, so the last list may still be good
            self._worker_names = await list_workers(self._pool, self.head)
        workers = {address: name for address, name in self._worker_names.items() if address not in exclude}
        outcomes = await asyncio.gather(*(self._describe(address, name, model) for address, name in workers.items()))
        return dict(zip(workers, outcomes, strict=True))

    def transports(self, nodes: Sequence[NodeInfo], max_response_bytes: int) -> list[Transport]:
        return [_DaskTransport(self._pool, node.address, node.name) for node in nodes]

    async def _describe(self, address: str, name: str, model: ModelName | None) -> NodeInfo | TightfitError:
        """Asks one worker to describe itself. An error is returned and not raised, so that the others still count."""
        try:
            transport = _DaskTransport(self._pool, address, name)
            response, _ = await transport(NodeRequest(client=self.client_id, action=DescribeAction(model=model)))
        except TightfitError as error:
            if isinstance(error, NodeLostError) and error.address:
                error.args = (f"{error} {_UNREACHABLE_HINT.format(address=address)}",)
            return error
        return response.nodes[0].model_copy(update={"address": address})

    async def _start(self) -> None:
        self._pool = await connection_pool(self._security)
        self._worker_names = await list_workers(self._pool, self.head)

    async def _stop(self) -> None:
        if self._pool:
            await self._pool.close()

"""Nodes that are Dask workers. The head tells who they are, and calls go straight to them.

A call is a handler on the worker's own TLS port, and no task or actor: it needs no scheduling, and pickles nothing.
"""

import asyncio
import ipaddress
import logging
import ssl
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from distributed.core import ConnectionPool

from tightfit.cluster import secret
from tightfit.cluster.client import DASK_BYTES, ClusterClient
from tightfit.cluster.identity import ModelName
from tightfit.cluster.link import Link, Lost, patience
from tightfit.cluster.messages import Call, Describe, Offer
from tightfit.errors import TightfitError

HEAD_PORT = 8786

_CONNECTING_SHARE = 0.3  # of the patience. Dask tries again for so long, even where it is refused.
_UNREACHABLE = "Its address is {address}. If it is behind NAT or a firewall, join it with --advertise HOST:PORT."


class Endpoint(NamedTuple):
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
    if not (head := Endpoint.parse(text)):
        raise TightfitError(f"{text!r:.80} is not a head's address, such as tls://10.0.0.1:{HEAD_PORT}.")
    return head._replace(port=head.port or HEAD_PORT).url


async def connection_pool(security: Any) -> Any:
    logging.getLogger("distributed").setLevel(logging.CRITICAL)  # what goes wrong is reported here, once
    arguments = security.get_connection_args("client")
    return await ConnectionPool(connection_args=arguments, timeout=_CONNECTING_SHARE * patience())


async def members(pool: Any, head: str) -> dict[str, str]:
    """The workers' names, by address."""
    try:
        identity = await asyncio.wait_for(pool(head).identity(), patience())
    except OSError as error:
        if isinstance(error.__cause__ or error.__context__, ssl.SSLError):
            raise TightfitError(f"The head at {head} has another secret, or is no tightfit head.") from error
        raise Lost(f"The head at {head} cannot be reached. Is `tightfit cluster head` running there?") from error
    return {address: str(worker["name"]) for address, worker in identity.get("workers", {}).items()}


class _DaskLink(Link):
    def __init__(self, pool: Any, address: str, name: str) -> None:
        super().__init__(address, name)
        self._worker = pool(address)

    async def send(self, data: bytes) -> bytes:
        reply = await self._worker.tightfit(data=data)
        if not isinstance(reply, bytes):
            raise TightfitError(f"{self.name} is a Dask worker, but not one of tightfit's.")
        return reply

    async def ping(self) -> None:
        await self._worker.echo()


class Workers(ClusterClient):
    chained, library_bytes = False, DASK_BYTES

    def __init__(self, head: str, secret_path: Path | None = None) -> None:
        self.head, self._security = head_address(head), secret.security(secret_path or secret.default_path())
        self._pool: Any = None
        self._members: dict[str, str] = {}
        super().__init__()

    async def survey(self, model: ModelName | None, but: Collection[str] = ()) -> Mapping[str, Offer | TightfitError]:
        async def ask(address: str, name: str) -> Offer | TightfitError:
            try:
                link = _DaskLink(self._pool, address, name)
                reply, _ = await link(Call(client=self.client, action=Describe(model=model)))
            except TightfitError as error:
                if isinstance(error, Lost) and error.address:
                    error.args = (f"{error} {_UNREACHABLE.format(address=address)}",)
                return error
            return reply.offers[0].model_copy(update={"address": address})

        with suppress(Lost):  # workers outlive their head for a while
            self._members = await members(self._pool, self.head)
        asked = {address: name for address, name in self._members.items() if address not in but}
        return dict(zip(asked, await asyncio.gather(*map(ask, asked, asked.values())), strict=True))

    def route(self, offers: Sequence[Offer], most_bytes: int) -> list[Link]:
        return [_DaskLink(self._pool, offer.address, offer.name) for offer in offers]

    async def _start(self) -> None:
        self._pool = await connection_pool(self._security)
        self._members = await members(self._pool, self.head)

    async def _stop(self) -> None:
        if self._pool:
            await self._pool.close()

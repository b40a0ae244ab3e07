"""The connection to one node, with a heartbeat that tells a frozen node from a slow one."""

import asyncio
import os
from abc import ABC, abstractmethod
from collections.abc import Coroutine
from typing import Any, TypeVar

from tightfit.cluster.messages import Arrays, NodeRequest, NodeResponse, decode, encode
from tightfit.errors import TightfitError

T = TypeVar("T")

_PINGS_PER_TIMEOUT = 10


class NodeLostError(TightfitError):
    """A node is unreachable, or has forgotten the session. A new session may recover from it."""

    address: str | None = None
    """The node's address, if it is unreachable."""


def heartbeat_timeout() -> float:
    """Returns the seconds after which a silent node counts as dead. The cluster's other timeouts scale with it."""
    text = os.environ.get("TIGHTFIT_CLUSTER_TIMEOUT", "").strip() or "10"
    is_number = text.replace(".", "", 1).isdecimal()
    if not is_number or not 0.1 <= float(text) <= 3600:
        raise TightfitError(f"TIGHTFIT_CLUSTER_TIMEOUT must be from 0.1 to 3600 seconds, not {text!r:.40}.")
    return float(text)


class Transport(ABC):
    """Carries requests to one node, and its responses back. Subclasses move the bytes, over Dask or HTTP."""

    def __init__(self, address: str, name: str) -> None:
        self.address = address
        self.name = name
        self._timeout = heartbeat_timeout()

    @abstractmethod
    async def send(self, data: bytes) -> bytes:
        """Sends an encoded request, and returns the encoded response. Raises `OSError` if the node is unreachable."""

    @abstractmethod
    async def ping(self) -> None:
        """Returns once the node has shown that it is alive."""

    async def __call__(self, request: NodeRequest, arrays: Arrays | None = None) -> tuple[NodeResponse, Arrays]:
        """Sends a request and returns the response. An error that the node reports is raised here."""
        data = await self.with_heartbeat(self.send(encode(request, arrays)))
        try:
            response, arrays = decode(data, NodeResponse)
        except TightfitError as error:
            raise TightfitError(f"{self.name} does not answer as a tightfit node: {error}") from None
        if response.error:
            error_type = NodeLostError if response.recoverable else TightfitError
            raise error_type(response.error)
        return response, arrays

    async def with_heartbeat(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Awaits a coroutine for as long as the node answers pings, and raises `NodeLostError` once it does not."""
        work = asyncio.ensure_future(coroutine)
        heartbeat = asyncio.ensure_future(self._ping_until_silent())
        try:
            await asyncio.wait([work, heartbeat], return_when=asyncio.FIRST_COMPLETED)
            return await (work if work.done() else heartbeat)
        except OSError as error:  # which includes TimeoutError
            if isinstance(error, TimeoutError):
                lost = NodeLostError(f"{self.name} has not answered for {self._timeout:g} seconds.")
            else:
                lost = NodeLostError(f"{self.name} cannot be reached.")
            lost.address = self.address
            raise lost from error
        finally:
            for task in (work, heartbeat):
                task.cancel()
                task.add_done_callback(_discard_exception)

    async def _ping_until_silent(self) -> Any:
        while True:
            async with asyncio.timeout(self._timeout):
                await asyncio.sleep(self._timeout / _PINGS_PER_TIMEOUT)
                await self.ping()


def _discard_exception(task: asyncio.Future[Any]) -> None:
    """Retrieves a finished task's exception, so that asyncio does not log it."""
    if not task.cancelled():
        task.exception()

"""The way to one node, with a deadline that tells a frozen node from a slow one."""

import asyncio
import os
from abc import ABC, abstractmethod
from collections.abc import Coroutine
from typing import Any, TypeVar

from tightfit.cluster.messages import Arrays, Call, Reply, decode, encode
from tightfit.errors import TightfitError

T = TypeVar("T")

_PINGS = 10  # in the time that a node may be silent


class Lost(TightfitError):
    """A node is gone, or has forgotten the session. A new session may do without it."""

    address: str | None = None


def patience() -> float:
    """The seconds after which a silent node counts as dead."""
    text = os.environ.get("TIGHTFIT_CLUSTER_TIMEOUT", "").strip() or "10"
    if not text.replace(".", "", 1).isdecimal() or not 0.1 <= float(text) <= 3600:
        raise TightfitError(f"TIGHTFIT_CLUSTER_TIMEOUT must be from 0.1 to 3600 seconds, not {text!r:.40}.")
    return float(text)


class Link(ABC):
    def __init__(self, address: str, name: str) -> None:
        self.address, self.name, self._patience = address, name, patience()

    @abstractmethod
    async def send(self, data: bytes) -> bytes: ...

    @abstractmethod
    async def ping(self) -> None: ...

    async def __call__(self, call: Call, arrays: Arrays | None = None) -> tuple[Reply, Arrays]:
        data = await self.watched(self.send(encode(call, arrays)))
        try:
            reply, arrays = decode(data, Reply)
        except TightfitError as error:
            raise TightfitError(f"{self.name} does not answer as a tightfit node: {error}") from None
        if reply.error:
            raise (Lost if reply.lost else TightfitError)(reply.error)
        return reply, arrays

    async def watched(self, work: Coroutine[Any, Any, T]) -> T:
        """The work may take any time, as long as the node answers pings meanwhile."""
        working, watching = asyncio.ensure_future(work), asyncio.ensure_future(self._watch())
        try:
            await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
            return await (working if working.done() else watching)
        except OSError as error:  # which a timeout is too
            silent = f"has not answered for {self._patience:g} seconds"
            lost = Lost(f"{self.name} {silent if isinstance(error, TimeoutError) else 'cannot be reached'}.")
            lost.address = self.address
            raise lost from error
        finally:
            for task in (working, watching):
                task.cancel()
                task.add_done_callback(lambda done: done.cancelled() or done.exception())

    async def _watch(self) -> Any:
        while True:
            async with asyncio.timeout(self._patience):
                await asyncio.sleep(self._patience / _PINGS)
                await self.ping()

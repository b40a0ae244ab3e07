"""The base class through which a client finds a cluster's nodes and connects to them."""

import asyncio
import secrets
import threading
from abc import ABC, abstractmethod
from collections.abc import Collection, Coroutine, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from tightfit.cluster.fingerprints import ModelName
from tightfit.cluster.messages import NodeInfo
from tightfit.cluster.node_connection import Transport
from tightfit.errors import TightfitError
from tightfit.sizes import MB

T = TypeVar("T")

Discovery = Mapping[str, NodeInfo | TightfitError]
"""By address, each node's description, or the error that came instead."""

DASK_BYTES = 36 * MB
"""The memory that Dask's libraries take in a process."""

_CLOSE_TIMEOUT_SECONDS = 3


class ClusterClient(ABC):
    """A client's handle on a cluster. All network I/O runs on an event loop that has its own thread."""

    is_relay_chain: bool
    """Whether the nodes are relays, which have their own model and layers, and forward requests by themselves."""
    library_bytes: int
    """The memory that the transport's libraries take in the client."""

    def __init__(self) -> None:
        self.client_id = secrets.token_hex(8)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="cluster", daemon=True)
        self._thread.start()

    def run(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """Schedules a coroutine on the event loop, from any other thread."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def start(self) -> None:
        self.run(self._start()).result()

    def close(self) -> None:
        if threading.current_thread() is self._thread:
            # The garbage collector may close from any thread, and a thread cannot join itself.
            threading.Thread(target=self.close).start()
            return
        with suppress(TimeoutError):
            self.run(self._shut_down()).result(_CLOSE_TIMEOUT_SECONDS)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    @abstractmethod
    async def discover(self, model: ModelName | None, exclude: Collection[str] = ()) -> Discovery:
        """Asks each node to describe itself, except those at the addresses in `exclude`.

        Workers open `model` first, if it is given. Relays are returned in the order of their chain.
        """

    @abstractmethod
    def transports(self, nodes: Sequence[NodeInfo], max_response_bytes: int) -> list[Transport]:
        """Returns the transports over which a request is sent, in order, to pass through these nodes."""

    async def _start(self) -> None:  # noqa: B027
        """Opens the subclass's connections, if it has any."""

    async def _stop(self) -> None:  # noqa: B027
        """Closes the subclass's connections, if it has any."""

    async def _shut_down(self) -> None:
        await self._stop()
        other_tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in other_tasks:
            task.cancel()
        await asyncio.gather(*other_tasks, return_exceptions=True)

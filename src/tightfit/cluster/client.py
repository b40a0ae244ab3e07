"""A cluster, as a client reaches it. The network's side runs on an event loop with a thread of its own."""

import asyncio
import secrets
import threading
from abc import ABC, abstractmethod
from collections.abc import Collection, Coroutine, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from tightfit.cluster.identity import ModelName
from tightfit.cluster.link import Link
from tightfit.cluster.messages import Offer
from tightfit.errors import TightfitError
from tightfit.sizes import MB

T = TypeVar("T")

DASK_BYTES = 36 * MB
"""What its libraries take in a process."""

_CLOSING_SECONDS = 3


class ClusterClient(ABC):
    chained: bool
    """Whether the nodes have their own model and layers, and pass calls on by themselves."""
    library_bytes: int

    def __init__(self) -> None:
        self.client, self._loop = secrets.token_hex(8), asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="cluster", daemon=True)
        self._thread.start()

    def run(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def start(self) -> None:
        self.run(self._start()).result()

    def close(self) -> None:
        if threading.current_thread() is self._thread:  # the garbage collector may close from any thread
            return threading.Thread(target=self.close).start()
        with suppress(TimeoutError):
            self.run(self._finish()).result(_CLOSING_SECONDS)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    @abstractmethod
    async def survey(self, model: ModelName | None, but: Collection[str] = ()) -> Mapping[str, Offer | TightfitError]:
        """By address, in the order of a chain."""

    @abstractmethod
    def route(self, offers: Sequence[Offer], most_bytes: int) -> list[Link]:
        """The links that a call takes through these nodes, whose replies have at most so many bytes."""

    async def _start(self) -> None:  # noqa: B027
        """If there is anything to start."""

    async def _stop(self) -> None:  # noqa: B027
        """Likewise."""

    async def _finish(self) -> None:
        await self._stop()
        for task in (others := asyncio.all_tasks() - {asyncio.current_task()}):
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)

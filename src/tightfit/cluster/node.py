"""A node: it serves one client's session at a time, and takes that session's steps in their order.

Its work is on a thread of its own, so that the event loop answers pings while it loads or computes.
"""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tightfit import ops
from tightfit.cluster.identity import ModelName, build, machine
from tightfit.cluster.link import Lost, patience
from tightfit.cluster.messages import (
    Arrays,
    Call,
    Close,
    Describe,
    Offer,
    Open,
    Reply,
    Rows,
    Step,
    Tally,
    decode,
    encode,
)
from tightfit.cluster.node_model import NodeModel
from tightfit.cluster.placement import spelled
from tightfit.errors import TightfitError
from tightfit.memory import bandwidth_probe
from tightfit.memory.budget import Budget
from tightfit.memory.cost_model import ASSUMED_BANDWIDTH
from tightfit.platform import process
from tightfit.sizes import MB, format_size, round_up

T = TypeVar("T")
Forward = Callable[[Call, Arrays], Awaitable[tuple[Reply, Arrays]]]

_LOAD_SECONDS = 5.0  # in which work is forgotten by a factor of e

_log = logging.getLogger("tightfit")


class Node:
    def __init__(self, name: str, budget: Budget, disk: int | str | None, threads: int | None, libraries: int) -> None:
        """`libraries` is the memory that the transport takes."""
        self.budget, self._disk, self._libraries, self._patience = budget, disk, libraries, patience()
        build()  # now, before an upgrade can replace the files that it hashes
        threads = process.thread_count(threads)
        self._offer = Offer(
            name=name, machine=machine(), budget_bytes=budget.bytes, threads=threads, speeds=ASSUMED_BANDWIDTH
        )
        self.holding: NodeModel | None = None
        self._naming: ModelName | None = None
        self._own_layers: range | None = None
        self._thread, self._turn = ThreadPoolExecutor(1, "node"), asyncio.Condition()
        self._session: tuple[str, int] | None = None
        self._serial = self._working = 0
        self._last_work, self._load = -math.inf, 0.0

    @property
    def name(self) -> str:
        return self._offer.name

    def check_budget(self) -> None:
        """Refuses one that no model could run in."""
        least = self.budget.overhead(threads=self._offer.threads, on_hub=False, remote=False, tables=self._libraries)
        if self.budget.bytes < least:
            raise self.budget.too_small_error(round_up(least, MB), "That is for an idle worker, and layers need more.")

    def measure(self) -> None:
        """Before it holds anything."""
        threads = self._offer.threads
        room = self.budget.bytes - self.budget.overhead(threads=threads, on_hub=False, remote=False)
        speed = bandwidth_probe.memory_speed(ops.Device(ops.instruction_set(), threads), room // 2)
        self._offer.speeds = speed, ASSUMED_BANDWIDTH.disk

    def keep_to(self, naming: ModelName, layers: range) -> NodeModel:
        """For a relay, whose clients choose neither."""
        holding, self._own_layers = self._hold(naming), layers
        return holding

    async def answer(self, data: bytes, forward: Forward | None = None) -> bytes:
        """A relay also has the call passed on, and answers for the nodes after it."""
        try:
            try:
                call, arrays = decode(data, Call)
                del data
                reply, arrays = await self._answer(call, arrays)
            except TightfitError as error:
                raise (Lost if isinstance(error, Lost) else TightfitError)(f"{self.name}: {error}") from error
            if forward:
                later, arrays = await forward(call, arrays)
                reply = reply.then(later)
            return encode(reply, arrays)
        except TightfitError as error:
            return encode(Reply(error=str(error), lost=isinstance(error, Lost)))

    async def alone(self, work: Callable[[], T]) -> T:
        """Ends any session, whose client will have its sequences computed again."""
        await self._begin(None)
        return await self._run(work)

    async def _answer(self, call: Call, arrays: Arrays) -> tuple[Reply, Arrays]:
        session, action = (call.client, call.session), call.action
        match action:
            case Describe():
                return Reply(offers=[await self._describe(call.client, action.model)]), {}
            case Open():
                await self._begin(session)
                return Reply(tallies=[await self._run(lambda: self._open(action))]), {}
            case Close():
                if self._session and self._session[0] == call.client:
                    await self._begin(None)
                return Reply(), {}
            case Rows():
                return Reply(), await self._run(lambda: self._of(session).rows(arrays))
            case Step():
                async with self._turn:
                    await self._turn.wait_for(lambda: self._session != session or self._serial >= action.serial)
                    self._of(session)
                    running = self._run(lambda: self._of(session).step(action, arrays))
                    self._serial += 1
                    self._turn.notify_all()
                tally, arrays = await running
                return Reply(tallies=[tally]), arrays

    async def _describe(self, client: str, naming: ModelName | None) -> Offer:
        active = self._working > 0 or time.monotonic() < self._last_work + self._patience
        busy = active and self._session is not None and self._session[0] != client
        if naming and not busy and self._own_layers is None:
            if naming != self._naming:
                await self._begin(None)
            await self._run(lambda: self._renew(naming))
        holding = self.holding
        stage = holding and holding.stage
        layers = stage.layers if stage else self._own_layers
        load = self._load * math.exp((self._last_work - time.monotonic()) / _LOAD_SECONDS)
        state = {
            "busy": busy,
            "layers": layers and (layers.start, layers.stop),
            "memory_bytes": process.resident_bytes(),
            "peak_memory_bytes": process.peak_resident_bytes(),
            "load": 1.0 if self._working else load,
            **({"sequences": len(holding.sequences) * bool(self._session), "work": holding.work} if holding else {}),
        }
        return (holding.offer if holding else self._offer).model_copy(update=state)

    async def _begin(self, session: tuple[str, int] | None) -> None:
        async with self._turn:
            self._session, self._serial = session, 0
            self._turn.notify_all()

    def _run(self, work: Callable[[], T]) -> Awaitable[T]:
        """Queues it at once."""

        def timed() -> T:
            began, self._working = time.monotonic(), 1
            try:
                return work()
            except (ValueError, LookupError, OSError) as error:
                raise TightfitError(f"the call failed: {error!r:.200}.") from error
            finally:
                idle, ended = began - self._last_work, time.monotonic()
                kept, decay = math.exp((began - ended) / _LOAD_SECONDS), math.exp(-idle / _LOAD_SECONDS)
                self._load, self._last_work, self._working = 1 - kept * (1 - self._load * decay), ended, 0

        return asyncio.wrap_future(self._thread.submit(timed))

    # The rest is for the node's own thread.

    def _hold(self, naming: ModelName) -> NodeModel:
        if self.holding is None or naming != self._naming:
            if self.holding:
                self.holding.close()
            self.holding, self._naming = None, None
            self.holding = NodeModel(
                naming.open(disk=self._disk, threads=self._offer.threads), self.budget, self._offer, self._libraries
            )
            self._naming = naming
        return self.holding

    def _renew(self, naming: ModelName) -> None:
        """Files in a folder may have changed since they were opened."""
        if self.holding and self.holding.stale:
            self._naming = None
        if naming != self._naming:
            holding = self._hold(naming)
            holding.offer.speeds = self._offer.speeds[0], holding.disk_speed()

    def _open(self, action: Open) -> Tally:
        holding = self.holding if self.holding and self._own_layers else self._hold(action.model)
        before, stage = holding.stage, holding.open(self._own_layers or range(*action.layers), action.setup)
        if stage is not before:
            size = format_size(stage.store.plan.peak)
            _log.info("Running layers %s of %s, in at most %s.", spelled(stage.layers), holding.offer.model, size)
        return Tally(work=holding.new_work())

    def _of(self, session: tuple[str, int]) -> NodeModel:
        if self._session != session or not self.holding or not self.holding.stage:
            raise Lost("it has been restarted, or used for something else.")
        return self.holding

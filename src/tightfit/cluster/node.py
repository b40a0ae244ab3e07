"""The server side of a cluster: a node that handles requests, whichever transport brings them.

The model runs on a thread of its own, so that the event loop answers pings while the node loads or computes.
"""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from tightfit import ops
from tightfit.cluster.fingerprints import ModelName, build_id, machine_id
from tightfit.cluster.messages import (
    Arrays,
    CloseAction,
    DescribeAction,
    LmHeadRowsAction,
    NodeInfo,
    NodeRequest,
    NodeResponse,
    OpenAction,
    StageStats,
    StepAction,
    decode,
    encode,
)
from tightfit.cluster.node_connection import NodeLostError, heartbeat_timeout
from tightfit.cluster.node_model import NodeModel
from tightfit.cluster.placement import format_layers
from tightfit.errors import TightfitError
from tightfit.memory import bandwidth_probe
from tightfit.memory.budget import Budget
from tightfit.memory.cost_model import ASSUMED_BANDWIDTH
from tightfit.platform import process
from tightfit.sizes import MB, format_size, round_up

T = TypeVar("T")
Forward = Callable[[NodeRequest, Arrays], Awaitable[tuple[NodeResponse, Arrays]]]
"""Sends a request on to the next relay."""
_SessionKey = tuple[str, int]
"""A client's id, and its number for the session."""

_LOAD_DECAY_SECONDS = 5.0  # in which past work's weight in the load average falls by a factor of e

_log = logging.getLogger("tightfit")


class Node:
    """One stage of the pipeline. It serves one client's session at a time, and runs that session's steps in order."""

    def __init__(self, name: str, budget: Budget, disk: int | str | None, threads: int | None, libraries: int) -> None:
        """`libraries` is the bytes of memory that the transport takes."""
        self.budget = budget
        self._disk = disk
        self._library_bytes = libraries
        self._timeout = heartbeat_timeout()
        build_id()  # cached now, before an upgrade can replace the files that it hashes
        self._info = NodeInfo(
            name=name,
            machine=machine_id(),
            budget_bytes=budget.bytes,
            threads=process.thread_count(threads),
            bandwidth=ASSUMED_BANDWIDTH,
        )

        self._model: NodeModel | None = None
        self._model_name: ModelName | None = None
        self._fixed_layers: range | None = None
        """A relay's layers. A worker gets its layers from each session."""
        self._model_thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="node")

        self._session: _SessionKey | None = None
        self._next_serial = 0
        self._step_order = asyncio.Condition()
        """Notified when `_session` or `_next_serial` changes."""

        self._is_working = False
        self._last_work_at = -math.inf
        self._load = 0.0
        """The load average at `_last_work_at`."""

    @property
    def name(self) -> str:
        return self._info.name

    def check_budget(self) -> None:
        """Refuses a budget in which no model could run."""
        threads = self._info.threads
        idle_bytes = self.budget.overhead_bytes(threads=threads, on_hub=False, remote=False, tables=self._library_bytes)
        if self.budget.bytes < idle_bytes:
            remedy = "That is for an idle worker, and layers need more."
            raise self.budget.too_small_error(round_up(idle_bytes, MB), remedy)

    def measure_bandwidth(self) -> None:
        """Measures the memory's bandwidth. That takes up to half the free budget, so it must precede any loading."""
        threads = self._info.threads
        free_bytes = self.budget.bytes - self.budget.overhead_bytes(threads=threads, on_hub=False, remote=False)
        device = ops.Device(ops.instruction_set(), threads)
        memory_speed = bandwidth_probe.memory_speed(device, free_bytes // 2)
        self._info.bandwidth = (memory_speed, ASSUMED_BANDWIDTH.disk_bytes_per_s)

    def fix_model_and_layers(self, model_name: ModelName, layers: range) -> NodeModel:
        """Opens a model, and makes this node a relay, whose clients can choose neither the model nor the layers."""
        model = self._open_model(model_name)
        self._fixed_layers = layers
        return model

    async def handle_request(self, data: bytes, forward: Forward | None = None) -> bytes:
        """Handles an encoded request, and returns the encoded response, which carries any error.

        A relay that is not the last then sends the request `forward`, and responds for the nodes after it too.
        """
        try:
            try:
                request, arrays = decode(data, NodeRequest)
                del data  # the arrays are a copy
                response, arrays = await self._dispatch(request, arrays)
            except TightfitError as error:
                error_type = NodeLostError if isinstance(error, NodeLostError) else TightfitError
                raise error_type(f"{self.name}: {error}") from error
            if forward:
                later_response, arrays = await forward(request, arrays)
                response = response.followed_by(later_response)
            return encode(response, arrays)
        except TightfitError as error:
            return encode(NodeResponse(error=str(error), recoverable=isinstance(error, NodeLostError)))

    async def run_exclusively(self, work: Callable[[], T]) -> T:
        """Runs `work` on the model's thread, after ending any session. Its client will replay its sequences."""
        await self._set_session(None)
        return await self._submit(work)

    async def _dispatch(self, request: NodeRequest, arrays: Arrays) -> tuple[NodeResponse, Arrays]:
        session = (request.client, request.session)
        action = request.action
        match action:
            case DescribeAction():
                return NodeResponse(nodes=[await self._describe(request.client, action.model)]), {}
            case OpenAction():
                await self._set_session(session)
                return NodeResponse(stats=[await self._submit(lambda: self._load_layers(action))]), {}
            case CloseAction():
                if self._session_client == request.client:
                    await self._set_session(None)
                return NodeResponse(), {}
            case LmHeadRowsAction():
                return NodeResponse(), await self._submit(lambda: self._require_session(session).head_rows(arrays))
            case StepAction():
                return await self._step(session, action, arrays)

    async def _step(self, session: _SessionKey, step: StepAction, arrays: Arrays) -> tuple[NodeResponse, Arrays]:
        """Runs a step, once all of its session's earlier steps are queued."""
        async with self._step_order:
            await self._step_order.wait_for(lambda: self._session != session or self._next_serial >= step.serial)
            self._require_session(session)
            # The session may also end while the step is in the queue.
            result = self._submit(lambda: self._require_session(session).step(step, arrays))
            self._next_serial += 1
            self._step_order.notify_all()
        stats, outputs = await result
        return NodeResponse(stats=[stats]), outputs

    async def _describe(self, client_id: str, model_name: ModelName | None) -> NodeInfo:
        """Returns this node's description. A worker that is not busy opens `model_name` first."""
        is_active = self._is_working or time.monotonic() < self._last_work_at + self._timeout
        busy = is_active and self._session_client not in (None, client_id)
        if model_name and not busy and self._fixed_layers is None:
            if model_name != self._model_name:
                await self._set_session(None)
            await self._submit(lambda: self._refresh_model(model_name))

        model = self._model
        runner = model.runner if model else None
        layers = runner.layers if runner else self._fixed_layers
        state: dict[str, Any] = {
            "busy": busy,
            "layers": (layers.start, layers.stop) if layers else None,
            "memory_bytes": process.resident_bytes(),
            "peak_memory_bytes": process.peak_resident_bytes(),
            "load": 1.0 if self._is_working else self._decayed_load(time.monotonic()),
        }
        if model is None:
            return self._info.model_copy(update=state)
        info = model.info.model_copy(update=state)
        info.sequences = len(model.sequences) if self._session else 0
        info.io_counters = model.io_counters
        return info

    @property
    def _session_client(self) -> str | None:
        return self._session[0] if self._session else None

    async def _set_session(self, session: _SessionKey | None) -> None:
        async with self._step_order:
            self._session = session
            self._next_serial = 0
            self._step_order.notify_all()

    def _require_session(self, session: _SessionKey) -> NodeModel:
        """Returns the loaded model, or raises `NodeLostError` if `session` has ended."""
        if self._session != session or not self._model or not self._model.runner:
            raise NodeLostError("it has been restarted, or used for something else.")
        return self._model

    def _submit(self, work: Callable[[], T]) -> Awaitable[T]:
        """Queues `work` on the model's thread. It is queued at once, and not when the result is awaited."""

        def run_and_record_load() -> T:
            began = time.monotonic()
            self._is_working = True
            try:
                return work()
            except (ValueError, LookupError, OSError) as error:
                raise TightfitError(f"the call failed: {error!r:.200}.") from error
            finally:
                # While the node works, its load approaches 1 as quickly as it decays when idle.
                ended = time.monotonic()
                self._load = 1 - _decay(ended - began) * (1 - self._decayed_load(began))
                self._last_work_at = ended
                self._is_working = False

        return asyncio.wrap_future(self._model_thread.submit(run_and_record_load))

    def _decayed_load(self, now: float) -> float:
        """Returns the load average, if the node has been idle from its last work until `now`."""
        return self._load * _decay(now - self._last_work_at)

    # Once the node serves requests, the methods below run only on the model's thread.

    def _open_model(self, model_name: ModelName) -> NodeModel:
        """Opens a model in place of any other, unless it is open already."""
        if self._model is None or model_name != self._model_name:
            if self._model:
                self._model.close()
            self._model = None
            self._model_name = None
            spec = model_name.open(disk=self._disk, threads=self._info.threads)
            self._model = NodeModel(spec, budget=self.budget, node=self._info, library_bytes=self._library_bytes)
            self._model_name = model_name
        return self._model

    def _refresh_model(self, model_name: ModelName) -> None:
        """Opens a model and measures its disk, unless it is open and its files have not changed since."""
        if self._model and self._model.is_stale:
            self._model_name = None
        if model_name != self._model_name:
            model = self._open_model(model_name)
            memory_speed, _ = self._info.bandwidth
            model.info.bandwidth = (memory_speed, model.measure_disk_speed())

    def _load_layers(self, action: OpenAction) -> StageStats:
        model = self._model if self._model and self._fixed_layers else self._open_model(action.model)
        previous_runner = model.runner
        runner = model.load_layers(self._fixed_layers or range(*action.layers), action.config)
        if runner is not previous_runner:
            peak = format_size(runner.store.plan.peak_bytes)
            _log.info("Running layers %s of %s, in at most %s.", format_layers(runner.layers), model.info.model, peak)
        return StageStats(io_counters=model.take_new_io())


def _decay(seconds: float) -> float:
    return math.exp(-seconds / _LOAD_DECAY_SECONDS)

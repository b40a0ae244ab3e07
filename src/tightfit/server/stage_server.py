"""The HTTP server of `tightfit stage`: a relay, which runs a range of layers and passes its hidden states on.

It speaks two protocols on one port. `/process` takes the hidden states of whole sequences as JSON, as the nodes of
other chains do. The binary route carries tightfit's own messages, and keeps each sequence's state between calls.
"""

import asyncio
import codecs
import json
import math
import secrets
import socket
import time
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp

from tightfit.cluster.fingerprints import ModelName
from tightfit.cluster.http_transport import BINARY_ROUTE, VIA_HEADER, HttpTransport, relays_passed
from tightfit.cluster.json_request_budget import json_session_config, reserve_for_json
from tightfit.cluster.messages import MAX_JSON_BYTES, parse_json
from tightfit.cluster.node import Node
from tightfit.cluster.node_model import require_finite
from tightfit.cluster.placement import format_layers
from tightfit.errors import TightfitError
from tightfit.server.access import AccessPolicy
from tightfit.server.errors import ApiError
from tightfit.server.http_server import HttpServer
from tightfit.server.limits import connection_bytes
from tightfit.server.middleware import RefusalLogMiddleware, content_length, with_access_control
from tightfit.sizes import KIB, MB

BodyT = TypeVar("BodyT", bound="_HiddenStatesBody")

_MAX_CONNECTIONS = 80  # more than the binary calls and the JSON requests that may wait
LIBRARY_BYTES = 36 * MB + connection_bytes(_MAX_CONNECTIONS)
"""The memory that the HTTP libraries and the connections take."""

_NO_BODY_LIMIT = 1 << 62  # each route has a limit of its own
_JSON_BYTES_PER_NUMBER = 32
_JSON_OVERHEAD_BYTES = 16 * KIB
_MAX_OTHER_VALUES = 2048  # in a JSON body, beside its hidden states
_NUMBERS_PER_WRITE = 4096
_WAIT_TIMEOUT_SECONDS = 600
_MAX_WAITING = 32
_MODE = "tightfit"
_CONTEXT_REMEDY = "A larger --context takes more."


class _HiddenStatesBody(BaseModel):
    """A JSON body that holds hidden states [batch_size, seq_len, hidden_size] as one flat list."""

    model_config = ConfigDict(strict=True)
    hidden_states: list[float]
    batch_size: PositiveInt
    seq_len: PositiveInt


class _ProcessRequest(_HiddenStatesBody):
    """A request to `/process`. Its range of layers includes both ends."""

    layer_start: NonNegativeInt
    layer_end: NonNegativeInt


class _ProcessResponse(_HiddenStatesBody):
    """The next node's response to `/process`."""

    layers_processed: list[int]


class RelayServer:
    """Serves a range of a model's layers. Its error messages follow the node's name, and so begin in lower case."""

    def __init__(
        self, node: Node, model: ModelName, *, layers: range, next_link: HttpTransport | None, context: int | None
    ) -> None:
        """Loads the layers. `context` is the most tokens in a JSON request, or None to choose it from the budget."""
        self._node = node
        self._layers = layers
        self._next_link = next_link
        self._via_token = secrets.token_hex(4)
        self._model = node.fix_model_and_layers(model, layers)
        self._hidden_size = self._model.decoder.state_width
        self.context = reserve_for_json(self._model, node.budget, layers, context)
        self._json_setup = json_session_config(self.context, positions=context)
        self._model.load_layers(layers, self._json_setup)
        self._json_lock = asyncio.Lock()
        self._pending_json_requests = 0
        self._pending_binary_calls = 0

    def run(self, access: AccessPolicy, server_socket: socket.socket, on_ready: Callable[[], None]) -> None:
        """Serves until SIGTERM or Ctrl-C."""
        routes = [
            Route("/", self._about),
            Route("/health", self._health),
            Route("/process", self._process_json, methods=["POST"]),
            Route(BINARY_ROUTE, self._process_binary, methods=["POST"]),
        ]
        error_types = (HTTPException, TightfitError, ClientDisconnect)
        app: ASGIApp = Starlette(routes=routes, exception_handlers=dict.fromkeys(error_types, self._handle_error))
        app = RefusalLogMiddleware(with_access_control(app, access, max_body_bytes=_NO_BODY_LIMIT))
        HttpServer(app, server_socket, max_connections=_MAX_CONNECTIONS, on_ready=on_ready).run()

    async def _about(self, request: Request) -> Response:
        layers = format_layers(self._layers)
        return JSONResponse({"space_id": self._node.name, "layers": layers, "mode": _MODE, "status": "ready"})

    async def _health(self, request: Request) -> Response:
        return JSONResponse({"status": "healthy", "space_id": self._node.name, "mode": _MODE})

    async def _process_binary(self, request: Request) -> Response:
        """Hands one message of tightfit's own protocol to the node, and returns its reply."""
        self._check_for_loop(request)
        setup = self._model.session_config or self._json_setup
        if self._pending_binary_calls >= setup.pipeline_depth + _MAX_WAITING:
            raise ApiError(429, "too many calls are under way.")
        # Only as many calls as a session has under way may be large. Calls without hidden states are small.
        may_be_large = self._pending_binary_calls <= 2 * setup.pipeline_depth
        max_bytes = setup.max_message_bytes(self._hidden_size) if may_be_large else MAX_JSON_BYTES
        if self._next_link:
            self._next_link.max_response_bytes = setup.max_message_bytes(
                self._hidden_size, self._model.decoder.vocab_size
            )
        self._pending_binary_calls += 1
        try:
            reply = await self._node.handle_request(await _read_body(request, max_bytes), self._next_link)
        finally:
            self._pending_binary_calls -= 1
        return Response(reply, media_type="application/octet-stream")

    async def _process_json(self, request: Request) -> Response:
        """Serves `/process`, one request at a time, because parsed JSON takes many times the size of its text."""
        self._check_for_loop(request)
        if self._pending_json_requests >= _MAX_WAITING:
            raise ApiError(429, f"{_MAX_WAITING} requests are waiting already.")
        self._pending_json_requests += 1
        try:
            async with asyncio.timeout(_WAIT_TIMEOUT_SECONDS) as timeout, self._json_lock:
                started_at = time.monotonic()
                text = await _read_body(request, self._max_json_bytes, remedy=_CONTEXT_REMEDY)
                timeout.reschedule(None)
                body, states = self._parse_json(text, _ProcessRequest)
                del text
                layers = await self._run_layers(body, states)
                ran_own_last_layer = layers[-1] == self._layers[-1]
                has_later_layers = self._layers.stop < len(self._model.decoder.layers)
                if self._next_link and ran_own_last_layer and has_later_layers:
                    later_layers, states = await self._send_to_next_node(self._next_link, states)
                    layers += later_layers
        except TimeoutError:
            message = f"the request did not get its turn, or arrive, in {_WAIT_TIMEOUT_SECONDS} seconds."
            raise ApiError(503, message) from None
        finally:
            self._pending_json_requests -= 1
        fragments = _encode_json(states, layers_processed=layers, time_sec=time.monotonic() - started_at)
        return StreamingResponse(fragments, media_type="application/json")

    async def _run_layers(self, body: _ProcessRequest, states: NDArray[np.float32]) -> list[int]:
        """Updates `states` in place through the requested layers that this node has, and returns their indices."""
        if body.layer_start not in self._layers or body.layer_end < body.layer_start:
            requested = f"{body.layer_start}-{body.layer_end}"
            raise TightfitError(f"it has the layers {format_layers(self._layers)}, and so cannot begin {requested}.")
        layers = range(body.layer_start, min(body.layer_end + 1, self._layers.stop))
        await self._node.run_exclusively(
            lambda: self._model.run_hidden_states(states, layers, self._layers, self._json_setup)
        )
        return list(layers)

    async def _send_to_next_node(
        self, link: HttpTransport, states: NDArray[np.float32]
    ) -> tuple[list[int], NDArray[np.float32]]:
        """Has the rest of the chain run the remaining layers. Returns their indices and the resulting states."""
        remaining = range(self._layers.stop, len(self._model.decoder.layers))
        fragments = _encode_json(states, layer_start=remaining[0], layer_end=remaining[-1])
        try:
            pending = link.post("/process", fragments, "application/json", self._max_json_bytes)
            response, new_states = self._parse_json(await link.with_heartbeat(pending), _ProcessResponse)
            if new_states.shape != states.shape or response.layers_processed != list(remaining):
                raise TightfitError(f"it did not take these states through the layers {format_layers(remaining)}.")
        except TightfitError as error:
            raise ApiError(502, f"the next node, {link.address}, failed: {error}") from error
        return response.layers_processed, new_states

    def _parse_json(self, text: bytes, body_type: type[BodyT]) -> tuple[BodyT, NDArray[np.float32]]:
        """Returns a body without its hidden states, and those as an array [batch_size, seq_len, hidden_size]."""
        too_many_tokens = f"the hidden states are of more than {self.context:,} tokens. {_CONTEXT_REMEDY}"
        # Counting the punctuation first bounds the memory that parsing takes.
        if text.count(b",") > self.context * self._hidden_size + _MAX_OTHER_VALUES:
            raise ApiError(413, too_many_tokens)
        if sum(map(text.count, b'[{"')) > _MAX_OTHER_VALUES:
            raise TightfitError("hidden_states must be one flat list of numbers.")

        body = parse_json(text.removeprefix(codecs.BOM_UTF8), body_type)
        numbers = body.hidden_states
        body.hidden_states = []
        shape = (body.batch_size, body.seq_len, self._hidden_size)
        if len(numbers) != math.prod(shape):
            raise TightfitError(f"hidden_states has {len(numbers):,} numbers, and not {' x '.join(map(str, shape))}.")
        if body.batch_size * body.seq_len > self.context:
            raise ApiError(413, too_many_tokens)
        with np.errstate(over="ignore"):
            return body, require_finite(np.array(numbers, np.float32).reshape(shape), "it was sent")

    @property
    def _max_json_bytes(self) -> int:
        return self.context * self._hidden_size * _JSON_BYTES_PER_NUMBER + _JSON_OVERHEAD_BYTES

    def _check_for_loop(self, request: Request) -> None:
        """Refuses a request that has passed this node before, and marks whatever this node forwards for it."""
        visited = request.headers.get(VIA_HEADER, "")
        if self._via_token in visited:
            raise ApiError(508, "the chain has a loop: a --next leads back to it.")
        relays_passed.set(f"{visited} {self._via_token}".strip())

    async def _handle_error(self, request: Request, error: Exception) -> Response:
        """Returns an error with this node's name in front, so that a client can tell where in the chain it arose."""
        status = error.status_code if isinstance(error, HTTPException) else 400
        message = error.detail if isinstance(error, HTTPException) else str(error)
        return ApiError(status, f"{self._node.name}: {message or 'the body was cut off.'}").response(request.scope)


async def _read_body(request: Request, max_bytes: int, remedy: str = "") -> bytes:
    too_large = ApiError(413, f"the body is larger than the limit of {max_bytes:,} bytes. {remedy}".rstrip())
    if content_length(request.headers) > max_bytes:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > max_bytes:
            raise too_large
    return bytes(body)


async def _encode_json(states: NDArray[np.float32], **fields: Any) -> AsyncIterator[bytes]:
    """Yields a JSON body with `states` and `fields`, in fragments. Every float32 reads back as the same bits."""
    header = json.dumps({"batch_size": len(states), "seq_len": states.shape[1], **fields})
    yield (header.removesuffix("}") + ', "hidden_states": [').encode()
    numbers = states.ravel()
    for start in range(0, len(numbers), _NUMBERS_PER_WRITE):
        separator = "," if start else ""
        text = ",".join(map(repr, numbers[start : start + _NUMBERS_PER_WRITE].tolist()))
        yield (separator + text).encode()
    yield b"]}"

"""A node behind one HTTP port: JSON for whole sequences, as other chains speak it, and bytes that keep state."""

import asyncio
import json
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

from tightfit.cluster.identity import ModelName
from tightfit.cluster.messages import SMALL_MESSAGE, parse
from tightfit.cluster.node import Node
from tightfit.cluster.node_model import finite
from tightfit.cluster.placement import spelled
from tightfit.cluster.relay_budget import json_setup, reserve_for_json
from tightfit.cluster.relays import BINARY_ROUTE, VIA_HEADER, HttpLink, via
from tightfit.errors import TightfitError
from tightfit.server.access import Access
from tightfit.server.errors import ApiError
from tightfit.server.guard import guarded
from tightfit.server.http_server import HttpServer
from tightfit.server.limits import connection_bytes
from tightfit.server.middleware import logging_refusals
from tightfit.sizes import KIB, MB

M = TypeVar("M", bound="_States")

_CONNECTIONS = 80  # more than the calls and the JSON requests that may wait
LIBRARY_BYTES = 36 * MB + connection_bytes(_CONNECTIONS)

_TEXT_PER_NUMBER = 32  # bytes of JSON
_OTHER_VALUES, _NUMBERS_AT_ONCE = 2048, 4096
_WAITING_SECONDS, _MOST_WAITING = 600, 32
_MODE, _LARGER = "tightfit", "A larger --context takes more."


class _States(BaseModel):
    model_config = ConfigDict(strict=True)
    hidden_states: list[float]
    batch_size: PositiveInt
    seq_len: PositiveInt


class _Asked(_States):
    layer_start: NonNegativeInt
    layer_end: NonNegativeInt


class _Answered(_States):
    layers_processed: list[int]


class Relay:
    def __init__(
        self, node: Node, model: ModelName, layers: range, following: HttpLink | None, context: int | None
    ) -> None:
        """Loads the layers."""
        self._node, self._layers, self._next, self._mark = node, layers, following, secrets.token_hex(4)
        self._holding = holding = node.keep_to(model, layers)
        self._width = holding.decoder.hidden_size
        self.context = reserve_for_json(holding, node.budget, layers, context)
        self._setup = json_setup(self.context, positions=context)
        holding.open(layers, self._setup)
        self._turn, self._waiting, self._arriving = asyncio.Lock(), 0, 0

    def run(self, access: Access, bound: socket.socket, on_ready: Callable[[], None]) -> None:
        routes = [Route("/", self._about), Route("/health", self._health)]
        routes += [Route("/process", self._process, methods=["POST"])]
        routes += [Route(BINARY_ROUTE, self._call, methods=["POST"])]
        refused = HTTPException, TightfitError, ClientDisconnect
        app = Starlette(routes=routes, exception_handlers=dict.fromkeys(refused, self._refuse))
        HttpServer(logging_refusals(guarded(app, access, 1 << 62)), bound, _CONNECTIONS, on_ready).run()

    async def _about(self, request: Request) -> Response:
        layers = spelled(self._layers)
        return JSONResponse({"space_id": self._node.name, "layers": layers, "mode": _MODE, "status": "ready"})

    async def _health(self, request: Request) -> Response:
        return JSONResponse({"status": "healthy", "space_id": self._node.name, "mode": _MODE})

    async def _call(self, request: Request) -> Response:
        self._check_loop(request)
        setup = self._holding.setup or self._setup
        if self._arriving >= setup.depth + _MOST_WAITING:
            raise ApiError(429, "too many calls are under way.")
        # As many as a session has under way may be large. Calls without hidden states are small.
        limit = setup.message_bytes(self._width) if self._arriving <= 2 * setup.depth else SMALL_MESSAGE
        if self._next:
            self._next.most_bytes = setup.message_bytes(self._width, self._holding.decoder.vocab_size)
        self._arriving += 1
        try:
            answer = await self._node.answer(await _body(request, limit), self._next)
        finally:
            self._arriving -= 1
        return Response(answer, media_type="application/octet-stream")

    async def _process(self, request: Request) -> Response:
        """One at a time, since parsed JSON is many times its size."""
        self._check_loop(request)
        if self._waiting >= _MOST_WAITING:
            raise ApiError(429, f"{_MOST_WAITING} requests are waiting already.")
        self._waiting += 1
        try:
            async with asyncio.timeout(_WAITING_SECONDS) as waiting, self._turn:
                began, body = time.monotonic(), await _body(request, self._text_limit, _LARGER)
                waiting.reschedule(None)
                asked, states = self._parsed(body, _Asked)
                del body
                layers = await self._compute(asked, states)
                if self._next and layers[-1] == self._layers[-1] < len(self._holding.decoder.layers) - 1:
                    layers, states = await self._forward(self._next, layers, states)
        except TimeoutError:
            raise ApiError(
                503, f"the request did not get its turn, or arrive, in {_WAITING_SECONDS} seconds."
            ) from None
        finally:
            self._waiting -= 1
        text = _as_json(states, layers_processed=layers, time_sec=time.monotonic() - began)
        return StreamingResponse(text, media_type="application/json")

    async def _compute(self, asked: _Asked, states: NDArray[np.float32]) -> list[int]:
        if asked.layer_start not in self._layers or asked.layer_end < asked.layer_start:
            wanted = f"{asked.layer_start}-{asked.layer_end}"
            raise TightfitError(f"it has the layers {spelled(self._layers)}, and so cannot begin {wanted}.")
        layers = range(asked.layer_start, min(asked.layer_end + 1, self._layers.stop))
        await self._node.alone(lambda: self._holding.process(states, layers, self._layers, self._setup))
        return list(layers)

    async def _forward(
        self, link: HttpLink, layers: list[int], states: NDArray[np.float32]
    ) -> tuple[list[int], NDArray[np.float32]]:
        rest = range(self._layers.stop, len(self._holding.decoder.layers))
        text = _as_json(states, layer_start=rest[0], layer_end=rest[-1])
        try:
            asking = link.post("/process", text, "application/json", self._text_limit)
            answered, later = self._parsed(await link.watched(asking), _Answered)
            if later.shape != states.shape or answered.layers_processed != list(rest):
                raise TightfitError(f"it did not take these states through the layers {spelled(rest)}.")
        except TightfitError as error:
            raise ApiError(502, f"the next node, {link.address}, failed: {error}") from error
        return layers + answered.layers_processed, later

    def _parsed(self, text: bytes, kind: type[M]) -> tuple[M, NDArray[np.float32]]:
        """The states are [batch_size, seq_len, width]."""
        too_many = f"the hidden states are of more than {self.context:,} tokens. {_LARGER}"
        if text.count(b",") > self.context * self._width + _OTHER_VALUES:
            raise ApiError(413, too_many)
        if sum(map(text.count, b'[{"')) > _OTHER_VALUES:
            raise TightfitError("hidden_states must be one flat list of numbers.")
        found = parse(text.removeprefix(b"\xef\xbb\xbf"), kind)
        shape, numbers, found.hidden_states = (found.batch_size, found.seq_len, self._width), found.hidden_states, []
        if len(numbers) != shape[0] * shape[1] * shape[2]:
            raise TightfitError(f"hidden_states has {len(numbers):,} numbers, and not {' x '.join(map(str, shape))}.")
        if shape[0] * shape[1] > self.context:
            raise ApiError(413, too_many)
        with np.errstate(over="ignore"):
            return found, finite(np.array(numbers, np.float32).reshape(shape), "it was sent")

    @property
    def _text_limit(self) -> int:
        return self.context * self._width * _TEXT_PER_NUMBER + 16 * KIB

    def _check_loop(self, request: Request) -> None:
        passed = request.headers.get(VIA_HEADER, "")
        if self._mark in passed:
            raise ApiError(508, "the chain has a loop: a --next leads back to it.")
        via.set(f"{passed} {self._mark}".strip())

    async def _refuse(self, request: Request, error: Exception) -> Response:
        status, text = (error.status_code, error.detail) if isinstance(error, HTTPException) else (400, str(error))
        return ApiError(status, f"{self._node.name}: {text or 'the body was cut off.'}").response(request.scope)


async def _body(request: Request, limit: int, remedy: str = "") -> bytes:
    refusal = ApiError(413, f"the body is larger than the limit of {limit:,} bytes. {remedy}".rstrip())
    body = bytearray()
    if int(request.headers.get("content-length", "0").partition(",")[0]) > limit:
        raise refusal
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise refusal
    return bytes(body)


async def _as_json(states: NDArray[np.float32], **others: Any) -> AsyncIterator[bytes]:
    """In pieces. Every float32 reads back as the same bits."""
    flat, opening = states.ravel(), json.dumps({"batch_size": len(states), "seq_len": states.shape[1], **others})
    yield f'{opening[:-1]}, "hidden_states": ['.encode()
    for first in range(0, len(flat), _NUMBERS_AT_ONCE):
        yield ("," * bool(first) + ",".join(map(repr, flat[first : first + _NUMBERS_AT_ONCE].tolist()))).encode()
    yield b"]}"

"""From a request's bytes to a checked body. Parsed JSON is many times its size, so bodies are parsed one at a time."""

import asyncio
import codecs
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails
from starlette.datastructures import Headers
from starlette.requests import Request

from tightfit.engine.async_engine import AsyncEngine, QueueFullError
from tightfit.server.errors import ApiError
from tightfit.server.guard import check_size
from tightfit.server.limits import BODIES, body_limit
from tightfit.server.protocol import Body

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

B = TypeVar("B", bound=Body)

_READING_SECONDS, _WINDOW_BITS = 60, 23
# What pydantic calls the members of a union.
_ALTERNATIVES = {"str", "int", "bool", "constrained-str", "constrained-int", "ChosenTool"}


class Intake:
    def __init__(self, engine: AsyncEngine) -> None:
        self._engine, self._limit = engine, body_limit(engine.plan.context)
        self._room, self._turn = BODIES * self._limit, asyncio.Lock()

    @asynccontextmanager
    async def body(self, request: Request, kind: type[B]) -> AsyncIterator[B]:
        """Do not keep it past the block."""
        self._engine.check_capacity()
        data = bytearray()
        try:
            await self._read(request, data)
            async with self._turn:
                self._engine.check_capacity()
                body = _parsed(self._decoded(data, request.headers).removeprefix(codecs.BOM_UTF8), kind)
                if body.model not in (None, kind.ANY_MODEL):
                    self.check_model(body.model)
                yield body
        finally:
            self._room += len(data)

    def check_model(self, name: str | None) -> None:
        served = self._engine.name
        if name not in (served, served.rstrip("/").rpartition("/")[2]):
            message = f"There is no model {name!r:.80} here. This server has {served!r}."
            raise ApiError(404, message, code="model_not_found", param="model")

    def _decoded(self, data: bytearray, headers: Headers) -> bytes | bytearray:
        """SystemOne's client compresses what it sends, where Python has zstd."""
        if headers.get("content-type", "").startswith("multipart/"):
            raise ApiError(415, "The body must be JSON. tightfit reads only text, and takes no attachments.")
        if (encoding := headers.get("content-encoding", "identity").strip().lower()) == "identity":
            return data
        if encoding != "zstd":
            raise ApiError(415, f"The body's Content-Encoding may be zstd, but not {encoding!r:.40}.")
        try:
            decoder = zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: _WINDOW_BITS})
            decoded: bytes = decoder.decompress(data, self._limit + 1)
        except zstd.ZstdError as error:
            raise ApiError(400, f"The body is not valid zstd: {error}.") from None
        check_size(len(decoded), self._limit)
        if not decoder.eof or decoder.unused_data:
            raise ApiError(400, "The body must be one whole zstd frame.")
        return decoded

    async def _read(self, request: Request, into: bytearray) -> None:
        try:
            async with asyncio.timeout(_READING_SECONDS):
                async for chunk in request.stream():
                    if len(chunk) > self._room:
                        raise QueueFullError("Too many large requests are arriving at once. Try again shortly.")
                    self._room -= len(chunk)
                    into += chunk
        except TimeoutError:
            raise ApiError(408, f"The request's body did not arrive within {_READING_SECONDS} seconds.") from None


def _parsed(data: bytes | bytearray, kind: type[B]) -> B:
    try:
        return kind.model_validate_json(data)
    except ValidationError as error:
        problem = max(error.errors(include_input=False, include_url=False), key=_progress)
    path = (str(part)[:40] for part in problem["loc"] if part not in _ALTERNATIVES and "[" not in str(part))
    param = ".".join(path) or None
    raise ApiError(400, f"{param or 'The body'}: {problem['msg']}.", param=param)


def _progress(problem: ErrorDetails) -> tuple[bool, list[int], int]:
    """Of a union's members, the one that got furthest is probably the one that was meant."""
    return problem["type"] == "too_long", [at for at in problem["loc"] if isinstance(at, int)], len(problem["loc"])

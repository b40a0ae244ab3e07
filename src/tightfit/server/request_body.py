"""Reads, decompresses and validates request bodies, in memory that is borrowed for each."""

import asyncio
import codecs
import re
import sys
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails
from starlette.datastructures import Headers
from starlette.requests import Request

from tightfit.engine.async_engine import AsyncEngine
from tightfit.engine.loan_pools import LoanPool
from tightfit.engine.request_memory import MAX_SCHEMA_PARSING_BYTES, PARSING_SHARE
from tightfit.server.errors import ApiError
from tightfit.server.keep_alive import IS_STREAM_KEY
from tightfit.server.limits import FREE_BODY_BYTES, GRACE_SECONDS, MIN_BYTES_PER_SECOND
from tightfit.server.middleware import check_body_size, content_length
from tightfit.server.protocol import BaseRequest, GenerationRequest, NamedToolChoice
from tightfit.sizes import MB, format_size

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

RequestT = TypeVar("RequestT", bound=BaseRequest)

_READ_TIMEOUT_SECONDS = 60
_WATCH_SECONDS = 0.25
_MAX_ZSTD_WINDOW_BITS = 23
_ZSTD_BYTES = MB  # beside its window, of which it touches only as much as it has decoded
_SCHEMA_KEYWORD = re.compile(rb'"(?:properties|enum|anyOf|\$defs)"\s{0,8}:')  # every large schema has one of these
# pydantic puts these names of a union's members in an error's location, where a client would take them for fields.
_UNION_MEMBER_NAMES = {"str", "int", "bool", "constrained-str", "constrained-int", NamedToolChoice.__name__}


class RequestBodyReader:
    """Turns HTTP requests into the classes of `protocol`.

    A body borrows memory for its bytes before it is read, and more before it is parsed. Bodies are parsed one at a
    time, because parsed JSON takes many times the size of its text.

    The limits on both follow the context, except for a body that has a schema, which may be far larger than any prompt.
    """

    def __init__(self, engine: AsyncEngine) -> None:
        self._engine = engine
        context = engine.plan.context
        self._max_body_bytes = engine.pools.max_body_bytes(context)
        self._max_schema_body_bytes = engine.pools.max_schema_body_bytes(context)
        self._upload_pool = LoanPool(engine.loans, engine.pools.upload_bytes(context))
        self._parsing_pool = LoanPool(engine.loans, engine.pools.parsing_bytes(context))
        self._parse_lock = asyncio.Lock()

    @asynccontextmanager
    async def read(self, request: Request, request_type: type[RequestT]) -> AsyncIterator[RequestT]:
        """Receives a body, and yields it as `parse` does."""
        self._engine.check_capacity()
        async with (
            self.receive(request, may_have_schema=issubclass(request_type, GenerationRequest)) as received,
            self.parse(received, request.headers, request_type) as body,
        ):
            request.scope[IS_STREAM_KEY] = isinstance(body, GenerationRequest) and bool(body.stream)
            yield body

    @asynccontextmanager
    async def parse(
        self, received: bytearray, headers: Headers, request_type: type[RequestT], *, model: str | None = None
    ) -> AsyncIterator[RequestT]:
        """Yields the validated body. The caller must not keep it past the block, where the next one is parsed.

        `model` is the name of the model that answers it, if that is not the server's main one.
        """
        async with self._parse_lock:
            self._engine.check_capacity()
            async with self._parsing_loan(await self._parsing_bytes(received, headers, request_type)):
                body = validate_body(self._decompress(received, headers), request_type)
                if body.model is not None and body.model != request_type.DEFAULT_MODEL:
                    find_model(body.model, [model or self._engine.name])
                yield body

    @asynccontextmanager
    async def receive(self, request: Request, *, may_have_schema: bool = False) -> AsyncIterator[bytearray]:
        """Yields a body's bytes, which have their loan for the length of the block."""
        is_chunked = "transfer-encoding" in request.headers
        max_bytes = self._max_schema_body_bytes if may_have_schema else self._max_body_bytes
        declared_bytes = max_bytes if is_chunked else content_length(request.headers)
        check_body_size(declared_bytes, max_bytes)
        with await self._upload_pool.borrow(declared_bytes if declared_bytes > FREE_BODY_BYTES else 0) as loan:
            received = await self._read_body(request, max_bytes=max_bytes, holds_loan=loan.size > 0)
            if not _SCHEMA_KEYWORD.search(received):
                check_body_size(len(received), self._max_body_bytes)
            loan.shrink_to(len(received))
            yield received

    async def _read_body(self, request: Request, *, max_bytes: int, holds_loan: bool) -> bytearray:
        """Reads a body. A client that stalls while others wait for its loan is given up on, as is one that is slow."""
        received = bytearray()
        idle_since = time.monotonic()
        message = f"The request's body did not arrive within {_READ_TIMEOUT_SECONDS} seconds."

        async def expire_if_stalled(timeout: asyncio.Timeout) -> None:
            nonlocal message
            while not self._upload_pool.has_waiters or time.monotonic() - idle_since < GRACE_SECONDS:
                await asyncio.sleep(_WATCH_SECONDS)
            message = "The request's body stalled while other requests were waiting for its memory."
            timeout.reschedule(0)

        watch = None
        try:
            async with asyncio.timeout(_READ_TIMEOUT_SECONDS) as timeout:
                watch = asyncio.create_task(expire_if_stalled(timeout)) if holds_loan else None
                async for chunk in request.stream():
                    check_body_size(len(received) + len(chunk), max_bytes)
                    received += chunk
                    idle_since = min(time.monotonic(), idle_since + len(chunk) / MIN_BYTES_PER_SECOND)
        except TimeoutError:
            raise ApiError(408, message) from None
        finally:
            if watch:
                watch.cancel()
        return received

    async def _parsing_bytes(self, received: bytearray, headers: Headers, request_type: type[BaseRequest]) -> int:
        """Returns all that a body takes until it is in the queue, or refuses one that takes too much."""
        context = self._engine.plan.context
        decoding_bytes = _ZSTD_BYTES + 2 * self._max_body_bytes if "content-encoding" in headers else 0
        async with self._parsing_loan(decoding_bytes):
            data = self._decompress(received, headers)
            size, limit = request_type.parsing_bytes(data, context=context)
            has_schema = issubclass(request_type, GenerationRequest) and bool(_SCHEMA_KEYWORD.search(data))
            del data  # before its loan ends
        if has_schema:
            limit = max(limit, self._parsing_pool.capacity)
        if size > limit:
            raise self._too_costly_error(size, limit=limit, has_schema=has_schema)
        return max(size, decoding_bytes)

    def _too_costly_error(self, size: int, *, limit: int, has_schema: bool) -> ApiError:
        message = (
            f"The request's body would take {format_size(size)} to parse, and the limit is {format_size(limit)}. "
            "Send less text, or fewer messages and other JSON values."
        )
        if has_schema and size <= MAX_SCHEMA_PARSING_BYTES:
            budget = self._engine.planner.budget.bytes + (size - self._parsing_pool.capacity + MB) / PARSING_SHARE
            message += f" For so large a schema, start the server with at least --memory {int(budget // MB)}MB."
        return ApiError(413, message, code="request_too_large")

    @asynccontextmanager
    async def _parsing_loan(self, size: int) -> AsyncIterator[None]:
        """Holds `size` bytes. What the pool lacks comes from the grammars' reserve, once no answer is using that.

        No such answer can begin meanwhile, since bodies are parsed one at a time.
        """
        lacking_bytes = max(0, size - self._parsing_pool.capacity)
        if lacking_bytes:
            await self._engine.wait_for_grammars()
        with self._parsing_pool.enlarged(lacking_bytes), await self._parsing_pool.borrow(size):
            yield

    def _decompress(self, data: bytearray, headers: Headers) -> bytes | bytearray:
        """Undoes the body's Content-Encoding. SystemOne's client compresses what it sends, if its Python has zstd."""
        if headers.get("content-type", "").startswith("multipart/"):
            raise ApiError(415, "The body must be JSON. tightfit reads only text, and takes no attachments.")
        encoding = headers.get("content-encoding", "identity").strip().lower()
        if encoding == "identity":
            return data
        if encoding != "zstd":
            raise ApiError(415, f"The body's Content-Encoding may be zstd, but not {encoding!r:.40}.")
        try:
            decoder = zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: _MAX_ZSTD_WINDOW_BITS})
            decompressed: bytes = decoder.decompress(data, self._max_body_bytes + 1)
        except zstd.ZstdError as error:
            raise ApiError(400, f"The body is not valid zstd: {error}.") from None
        check_body_size(len(decompressed), self._max_body_bytes)
        if not decoder.eof or decoder.unused_data:
            raise ApiError(400, "The body must be one whole zstd frame.")
        return decompressed


def find_model(name: str, served_names: Sequence[str]) -> str:
    """Returns the served model that has this name, whole or after its last slash. Otherwise it raises a 404."""
    for served_name in served_names:
        if name in (served_name, served_name.rstrip("/").rpartition("/")[2]):
            return served_name
    message = f"There is no model {name!r:.80} here. This route has {' and '.join(map(repr, served_names))}."
    raise ApiError(404, message, code="model_not_found", param="model")


def validate_body(data: bytes | bytearray, request_type: type[RequestT]) -> RequestT:
    """Parses JSON as `request_type`, or raises a 400 that names the field at fault."""
    data = data.removeprefix(codecs.BOM_UTF8)
    try:
        return request_type.from_json(data)
    except ValidationError as error:
        details = max(error.errors(include_input=False, include_url=False), key=_relevance)
    fields = [part for part in details["loc"] if part not in _UNION_MEMBER_NAMES and "[" not in str(part)]
    param = ".".join(str(field)[:40] for field in fields) or None
    if details["type"] == "union_tag_not_found":
        raise ApiError(400, f"{param}: it must be an object that has a type.", param=param)
    if details["type"] == "union_tag_invalid":  # a tool or a piece of content of a kind that tightfit lacks
        context = details["ctx"]
        message = f"{param}: the type {context['tag']!r:.60} is not supported. There are {context['expected_tags']}."
        raise ApiError(400, message, code="unsupported_value", param=param)
    raise ApiError(400, f"{param or 'The body'}: {details['msg']}.", param=param)


def _relevance(details: ErrorDetails) -> tuple[bool, list[int], int, bool]:
    """Ranks a validation error. Of a union's members, the one that got furthest is probably the one that was meant."""
    is_too_long = details["type"] == "too_long"
    list_indices = [part for part in details["loc"] if isinstance(part, int)]
    return is_too_long, list_indices, len(details["loc"]), details["type"] == "union_tag_invalid"

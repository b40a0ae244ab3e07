"""The ASGI responses that send a task's results, as one JSON body or as server-sent events."""

import asyncio
import json
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from itertools import chain

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tightfit.engine.answer_buffer import AnswerBuffer
from tightfit.engine.async_engine import AsyncEngine
from tightfit.engine.generation import GenerationTask
from tightfit.engine.incremental_json import encode_incrementally
from tightfit.engine.output_processor import RequestOutput
from tightfit.engine.task import Task
from tightfit.server.block_builder import BlockBuilder
from tightfit.server.completion_bodies import Json, ResponseBuilder
from tightfit.server.errors import ApiError
from tightfit.sizes import KIB

_WRITE_TIMEOUT_SECONDS = 60  # how long a client may leave its response unread
_KEEP_ALIVE_SECONDS = 15  # after this long without a write, an empty chunk tells clients and proxies to keep waiting
_PROGRESS_SECONDS = 1
_CHARACTERS_PER_WRITE = 1 << 15
_MAX_BUFFERED_BYTES = 16 * KIB

_Header = tuple[bytes, bytes]

_BODY_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))
# Events are ASCII, since some clients end a line at U+2028 and its like.
_CHUNK_ENCODER = json.JSONEncoder(default=list, separators=(",", ":"))
_EVENT_ENCODER = json.JSONEncoder(separators=(",", ":"))


class TaskResponse(Response, ABC):
    """A response that owns an engine task, and aborts it as soon as the client disconnects.

    However the response ends, the task's queue slots are released and `on_end` is called, unless the engine has
    refused the request.
    """

    def __init__(self, engine: AsyncEngine, task: Task, on_end: Callable[[Task], None]) -> None:
        super().__init__()
        self._engine = engine
        self._task = task
        self._on_end = on_end

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending = asyncio.create_task(self._respond(scope, receive, send))
        disconnect = asyncio.create_task(_wait_for_disconnect(receive))
        try:
            await asyncio.wait([sending, disconnect], return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                with suppress(TimeoutError):  # the client has stopped reading
                    sending.result()
        finally:
            sending.cancel()
            disconnect.cancel()
            self._engine.release(self._task)
            self._close()
            if not self._task.refusal:
                self._on_end(self._task)

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The status waits until the engine has checked the request, so that a fault in it is a 400 in a stream too."""
        if not self._task.is_validated:
            await self._engine.wait_for_validation(self._task)
        if refusal := self._task.refusal:
            await ApiError.from_exception(refusal).response(scope)(scope, receive, send)
        else:
            await self._send_results(send)

    def _close(self) -> None:
        """Frees what the response holds beside its task."""

    @abstractmethod
    async def _send_results(self, send: Send) -> None:
        """Waits for the task's results, and sends the response's headers and body."""


class JsonTaskResponse(TaskResponse):
    """The response to a task that has one result, such as a decision."""

    def __init__(
        self,
        engine: AsyncEngine,
        task: Task,
        build_body: Callable[[], Json],
        *,
        on_end: Callable[[Task], None],
        extra_headers: Sequence[_Header] = (),
    ) -> None:
        """`build_body` is called once the task is done."""
        super().__init__(engine, task, on_end)
        self._build_body = build_body
        self._extra_headers = extra_headers

    async def _send_results(self, send: Send) -> None:
        await send_json(send, self._wait_for_body(), extra_headers=self._extra_headers)

    async def _wait_for_body(self) -> Json:
        await self._engine.wait(self._task)
        return self._build_body()


class NonStreamingResponse(TaskResponse):
    """Sends a generation as one JSON body, once every choice has finished."""

    def __init__(self, engine: AsyncEngine, builder: ResponseBuilder, on_end: Callable[[Task], None]) -> None:
        super().__init__(engine, builder.task, on_end)
        self._builder = builder

    async def _send_results(self, send: Send) -> None:
        with ExitStack() as stack:
            buffers = [
                stack.enter_context(closing(AnswerBuffer(max_bytes_in_memory=_MAX_BUFFERED_BYTES)))
                for _ in self._builder.task.answers
            ]
            await send_json(send, self._wait_for_body(buffers))

    async def _wait_for_body(self, buffers: Sequence[AnswerBuffer]) -> Json:
        task = self._builder.task
        while not task.is_delivered:
            for output in await self._engine.next_outputs(task):
                buffers[output.choice].add(output)
        return self._builder.full_response(buffers)


class BlockJsonResponse(TaskResponse):
    """Sends an answer of the Responses or the Messages API as one JSON body."""

    def __init__(self, engine: AsyncEngine, builder: BlockBuilder, on_end: Callable[[Task], None]) -> None:
        super().__init__(engine, builder.task, on_end)
        self._builder = builder

    async def _send_results(self, send: Send) -> None:
        await send_json(send, self._wait_for_body(), format_error=self._builder.error_body)

    def _close(self) -> None:
        self._builder.close()

    async def _wait_for_body(self) -> Json:
        task = self._builder.task
        while not task.is_delivered:
            self._builder.add(await self._engine.next_outputs(task))
        return self._builder.full_response()


class ServerSentEventsResponse(TaskResponse):
    """Sends a generation as server-sent events, and never falls silent for long. A subclass supplies the events."""

    def __init__(self, engine: AsyncEngine, task: GenerationTask, on_end: Callable[[Task], None]) -> None:
        super().__init__(engine, task, on_end)
        self._generation = task

    @abstractmethod
    def _first_events(self) -> Iterable[str]:
        """Returns the text that begins the stream, in fragments, as the methods below do theirs."""

    @abstractmethod
    def _events_for(self, outputs: Sequence[RequestOutput]) -> Iterable[str]: ...

    @abstractmethod
    def _keep_alive_events(self) -> Iterable[str]: ...

    @abstractmethod
    def _last_events(self) -> Iterable[str]: ...

    @abstractmethod
    def _error_events(self, error: ApiError) -> Iterable[str]: ...

    @property
    def _max_wait_seconds(self) -> float:
        """How long to wait for outputs, before `_events_for` is called with none."""
        return _KEEP_ALIVE_SECONDS

    async def _send_results(self, send: Send) -> None:
        await _send_headers(send, status=200, content_type=b"text/event-stream; charset=utf-8")
        await _write_fragments(send, self._first_events())

        clock = asyncio.get_running_loop().time
        keep_alive_at = clock() + _KEEP_ALIVE_SECONDS
        while not self._generation.is_delivered:
            try:
                outputs = await self._outputs_until(min(keep_alive_at, clock() + self._max_wait_seconds))
                events = self._events_for(outputs)
            except Exception as error:
                await _write_fragments(send, self._error_events(ApiError.internal(error)), is_last=True)
                return
            # Tokens may keep coming and give no text, as while a tool call is withheld.
            if await _write_fragments(send, events):
                keep_alive_at = clock() + _KEEP_ALIVE_SECONDS
            elif clock() >= keep_alive_at and not self._generation.is_delivered:
                await _write_fragments(send, self._keep_alive_events())
                keep_alive_at = clock() + _KEEP_ALIVE_SECONDS
        await _write_fragments(send, self._last_events(), is_last=True)

    async def _outputs_until(self, deadline: float) -> list[RequestOutput]:
        """Waits for new outputs, and returns none if the event loop's clock reaches `deadline` first."""
        try:
            async with asyncio.timeout_at(deadline):
                return await self._engine.next_outputs(self._generation)
        except TimeoutError as error:
            if error is self._generation.error:
                raise
            return []


class EventStreamResponse(ServerSentEventsResponse):
    """Streams the chunks of a completion or a chat completion."""

    def __init__(
        self,
        engine: AsyncEngine,
        builder: ResponseBuilder,
        include_usage: bool,
        on_end: Callable[[Task], None],
        *,
        include_progress: bool = False,
    ) -> None:
        """`include_usage` adds a last chunk with the token counts, and `include_progress` chunks about the prompt."""
        super().__init__(engine, builder.task, on_end)
        self._builder = builder
        self._include_usage = include_usage
        self._reports_progress = include_progress  # until the prompt is complete
        self._reported_tokens: int | None = None

    @property
    def _max_wait_seconds(self) -> float:
        return _PROGRESS_SECONDS if self._reports_progress else _KEEP_ALIVE_SECONDS

    def _first_events(self) -> Iterable[str]:
        return _format_chunks(self._builder.first_chunks())

    def _events_for(self, outputs: Sequence[RequestOutput]) -> Iterable[str]:
        return _format_chunks(chain(self._progress_chunks(), self._builder.chunks(outputs)))

    def _keep_alive_events(self) -> Iterable[str]:
        return _format_chunks([self._builder.keep_alive_chunk()])

    def _last_events(self) -> Iterable[str]:
        usage = _format_chunks([self._builder.usage_chunk()]) if self._include_usage else []
        return [*usage, "data: [DONE]\n\n"]

    def _error_events(self, error: ApiError) -> Iterable[str]:
        return _format_chunks([error.body()])

    def _progress_chunks(self) -> list[Json]:
        """Returns a chunk if the client has asked for progress, and the prompt has advanced since the last one."""
        progress = self._builder.task.prompt_progress if self._reports_progress else None
        if progress is None or progress.processed_tokens == self._reported_tokens:
            return []
        self._reported_tokens = progress.processed_tokens
        self._reports_progress = progress.processed_tokens < progress.total_tokens
        return [self._builder.progress_chunk(progress)]


class BlockStreamResponse(ServerSentEventsResponse):
    """Streams the named events of the Responses or the Messages API."""

    def __init__(self, engine: AsyncEngine, builder: BlockBuilder, on_end: Callable[[Task], None]) -> None:
        super().__init__(engine, builder.task, on_end)
        self._builder = builder

    def _close(self) -> None:
        self._builder.close()

    def _first_events(self) -> Iterable[str]:
        return _format_named_events(self._builder.first_events())

    def _events_for(self, outputs: Sequence[RequestOutput]) -> Iterable[str]:
        return _format_named_events(self._builder.add(outputs))

    def _keep_alive_events(self) -> Iterable[str]:
        return _format_named_events([self._builder.keep_alive_event()])

    def _last_events(self) -> Iterable[str]:
        return _format_named_events(self._builder.last_events())

    def _error_events(self, error: ApiError) -> Iterable[str]:
        return _format_named_events(self._builder.error_events(error))


async def send_json(
    send: Send,
    pending_body: Awaitable[Json],
    *,
    extra_headers: Sequence[_Header] = (),
    format_error: Callable[[ApiError], Json] = ApiError.body,
) -> None:
    """Waits for a body and sends it, or a 500 if it fails."""
    status = 200
    try:
        body = await pending_body
    except Exception as error:
        status = 500
        body = format_error(ApiError.internal(error))
    await _send_headers(send, status=status, content_type=b"application/json", extra_headers=extra_headers)
    await _write_fragments(send, encode_incrementally(body, _BODY_ENCODER), is_last=True)


def _format_chunks(chunks: Iterable[Json]) -> list[str]:
    return [f"data: {_CHUNK_ENCODER.encode(chunk)}\n\n" for chunk in chunks]


def _format_named_events(events: Iterable[Json]) -> Iterator[str]:
    """Yields events in fragments, since one may repeat the whole answer."""
    for event in events:
        yield f"event: {event['type']}\ndata: "
        yield from encode_incrementally(event, _EVENT_ENCODER)
        yield "\n\n"


async def _write_fragments(send: Send, fragments: Iterable[str], *, is_last: bool = False) -> bool:
    """Sends text, and returns whether there was any. Other requests get to run between the writes of a long one."""
    text = ""
    for fragment in fragments:
        if len(text) > _CHARACTERS_PER_WRITE and fragment:
            await _write(send, text)
            await asyncio.sleep(0)
            text = ""
        text += fragment
    await _write(send, text, is_last=is_last)
    return bool(text)


async def _send_headers(send: Send, *, status: int, content_type: bytes, extra_headers: Sequence[_Header] = ()) -> None:
    headers = [(b"content-type", content_type), (b"cache-control", b"no-store"), (b"x-accel-buffering", b"no")]
    await send({"type": "http.response.start", "status": status, "headers": [*headers, *extra_headers]})


async def _write(send: Send, text: str, *, is_last: bool = False) -> None:
    """Sends a part of the body. Raises TimeoutError if the client has stopped reading."""
    if text or is_last:
        async with asyncio.timeout(_WRITE_TIMEOUT_SECONDS):
            await send({"type": "http.response.body", "body": text.encode(), "more_body": not is_last})


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass

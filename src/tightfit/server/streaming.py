"""Sends an answer, whole or as server-sent events, and ends its task the moment that the client leaves."""

import asyncio
import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, closing, suppress
from functools import partial

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tightfit.engine.async_engine import AsyncEngine
from tightfit.engine.task import Task
from tightfit.jobs.decide.task import DecisionTask
from tightfit.server.errors import ApiError
from tightfit.server.responses import Gathered, Json, ResponseBuilder

_STALLED_SECONDS = 60  # that a client may leave its answer unread
_QUIET_SECONDS = 15  # since the last write, before an empty chunk tells clients and proxies that the stream is alive
_WRITE_CHARACTERS = 1 << 15

_dumps = partial(json.dumps, ensure_ascii=False, separators=(",", ":"))


class Delivery(Response, ABC):
    def __init__(self, engine: AsyncEngine, task: Task, on_end: Callable[[Task], None]) -> None:
        super().__init__()
        self._engine, self._task, self._on_end = engine, task, on_end

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending, leaving = asyncio.create_task(self._send(send)), asyncio.create_task(_disconnection(receive))
        try:
            await asyncio.wait([sending, leaving], return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                with suppress(TimeoutError):
                    sending.result()
        finally:
            sending.cancel()
            leaving.cancel()
            self._engine.release(self._task)
            self._on_end(self._task)

    @abstractmethod
    async def _send(self, send: Send) -> None: ...


class Decided(Delivery):
    def __init__(self, engine: AsyncEngine, task: DecisionTask, on_end: Callable[[Task], None]) -> None:
        super().__init__(engine, task, on_end)
        self._decision_task = task

    async def _send(self, send: Send) -> None:
        async def body() -> Json:
            await self._engine.wait(self._task)
            return self._decision_task.decision.response(self._engine.name)

        await _send_json(send, body(), (b"x-typesafe-request-id", secrets.token_hex(12).encode()))


class Whole(Delivery):
    def __init__(self, engine: AsyncEngine, answer: ResponseBuilder, on_end: Callable[[Task], None]) -> None:
        super().__init__(engine, answer.job, on_end)
        self._answer = answer

    async def _send(self, send: Send) -> None:
        async def body() -> Json:
            while not self._task.is_delivered:
                for event in await self._engine.next_outputs(self._answer.job):
                    answers[event.choice].add(event)
            return self._answer.whole(answers)

        with ExitStack() as files:
            answers = [files.enter_context(closing(Gathered())) for _ in self._answer.job.answers]
            await _send_json(send, body())


class Streamed(Delivery):
    def __init__(
        self, engine: AsyncEngine, answer: ResponseBuilder, usage: bool, on_end: Callable[[Task], None]
    ) -> None:
        """With `usage`, the last chunk holds the counts."""
        super().__init__(engine, answer.job, on_end)
        self._answer, self._usage = answer, usage

    async def _send(self, send: Send) -> None:
        answer = self._answer
        await _start(send, 200, b"text/event-stream; charset=utf-8")
        await _write(send, "".join(map(_event, answer.opening())))
        clock = asyncio.get_running_loop().time
        deadline = clock() + _QUIET_SECONDS
        while not answer.job.is_delivered:
            try:
                async with asyncio.timeout_at(deadline):
                    text = "".join(map(_event, answer.chunks(await self._engine.next_outputs(answer.job))))
            except Exception as error:
                if error is answer.job.error or not isinstance(error, TimeoutError):
                    return await _write(send, _event(ApiError.failure(error).body()), more=False)
                text = ""
            # Tokens may keep coming and give no text, as while a tool call is withheld.
            if text or clock() >= deadline:
                await _write(send, text or _event(answer.keep_alive()))
                deadline = clock() + _QUIET_SECONDS
        usage = _event(answer.closing()) if self._usage else ""
        await _write(send, usage + "data: [DONE]\n\n", more=False)


async def _send_json(send: Send, making: Awaitable[Json], *headers: tuple[bytes, bytes]) -> None:
    try:
        status, body = 200, await making
    except Exception as error:
        status, body = 500, ApiError.failure(error).body()
    await _start(send, status, b"application/json", *headers)
    text = ""
    for piece in _pieces(body):
        if len(text := text + piece) > _WRITE_CHARACTERS:
            await _write(send, text)
            await asyncio.sleep(0)
            text = ""
    await _write(send, text, more=False)


def _event(chunk: object) -> str:
    """In ASCII, since some clients take characters such as U+2028 for the end of a line."""
    return f"data: {_dumps(chunk, default=list, ensure_ascii=True)}\n\n"


def _pieces(value: object) -> Iterator[str]:
    """JSON a little at a time, with iterators as its long arrays."""
    try:
        yield _dumps(value)
    except TypeError:
        if isinstance(value, dict):
            brackets, items = "{}", ((f"{_dumps(key)}:", item) for key, item in value.items())
        elif isinstance(value, Iterator):
            brackets, items = "[]", (("", item) for item in value)
        else:
            raise
        yield brackets[0]
        for index, (label, item) in enumerate(items):
            yield "," * bool(index) + label
            yield from _pieces(item)
        yield brackets[1]


async def _start(send: Send, status: int, kind: bytes, *more: tuple[bytes, bytes]) -> None:
    headers = [(b"content-type", kind), (b"cache-control", b"no-store"), (b"x-accel-buffering", b"no"), *more]
    await send({"type": "http.response.start", "status": status, "headers": headers})


async def _write(send: Send, text: str, more: bool = True) -> None:
    if text or not more:
        async with asyncio.timeout(_STALLED_SECONDS):
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass

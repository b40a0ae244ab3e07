"""Sends an answer, whole or as server-sent events, and ends its job the moment that the client leaves."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, aclosing, closing, suppress
from functools import partial

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tightfit.api.job import Job
from tightfit.server.answers import Answer, Gathered
from tightfit.server.errors import Refusal

_STALLED_SECONDS = 60  # that a client may leave its answer unread
_QUIET_SECONDS = 15  # before a comment tells proxies that the stream is alive
_WRITE_CHARACTERS = 1 << 15

_dumps = partial(json.dumps, ensure_ascii=False, separators=(",", ":"))


class Delivery(Response):
    def __init__(self, answer: Answer, stream: bool, usage: bool, on_end: Callable[[Job], None]) -> None:
        """With `usage`, a stream's last chunk holds the counts."""
        super().__init__()
        self._answer, self._job, self._streamed, self._usage, self._on_end = answer, answer.job, stream, usage, on_end

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending = asyncio.create_task(self._stream(send) if self._streamed else self._whole(send))
        leaving = asyncio.create_task(_disconnection(receive))
        try:
            await asyncio.wait([sending, leaving], return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                with suppress(TimeoutError):
                    sending.result()
        finally:
            sending.cancel()
            leaving.cancel()
            self._job.close()
            self._on_end(self._job)

    async def _whole(self, send: Send) -> None:
        with ExitStack() as files:
            answers = [files.enter_context(closing(Gathered())) for _ in self._job.choices]
            try:
                async for events in self._job:
                    for event in events:
                        answers[event.choice].add(event)
                status, body = 200, self._answer.whole(answers)
            except Exception as error:
                status, body = 500, Refusal.failure(error).body()
            await _start(send, status, b"application/json")
            text = ""
            for piece in _pieces(body):
                if len(text := text + piece) > _WRITE_CHARACTERS:
                    await _write(send, text)
                    await asyncio.sleep(0)
                    text = ""
            await _write(send, text, more=False)

    async def _stream(self, send: Send) -> None:
        await _start(send, 200, b"text/event-stream; charset=utf-8")
        async with aclosing(self._events()) as events:  # type: ignore[type-var]
            async for text in events:
                await _write(send, text)
        await _write(send, "data: [DONE]\n\n", more=False)

    async def _events(self) -> AsyncIterator[str]:
        yield "".join(map(_event, self._answer.opening()))
        while True:
            try:
                async with asyncio.timeout(_QUIET_SECONDS):
                    events = await anext(self._job)
            except StopAsyncIteration:
                yield _event(self._answer.closing()) if self._usage else ""
                return
            except Exception as error:
                if not self._job.error:
                    yield ":\n\n"
                    continue
                yield _event(Refusal.failure(error).body())
                return
            yield "".join(map(_event, self._answer.chunks(events)))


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


async def _start(send: Send, status: int, kind: bytes) -> None:
    headers = [(b"content-type", kind), (b"cache-control", b"no-store"), (b"x-accel-buffering", b"no")]
    await send({"type": "http.response.start", "status": status, "headers": headers})


async def _write(send: Send, text: str, more: bool = True) -> None:
    if text or not more:
        async with asyncio.timeout(_STALLED_SECONDS):
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass

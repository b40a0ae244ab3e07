"""A job's events in the shapes of OpenAI's responses: whole, and as the chunks of a stream."""

import secrets
import struct
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from io import BytesIO, StringIO
from typing import Any, BinaryIO

from tightfit.engine.generation import GenerationTask
from tightfit.engine.output_processor import RequestOutput
from tightfit.engine.stream import openai_tool_call
from tightfit.platform.folders import TemporaryFile
from tightfit.text.output_parser import OutputDelta, ToolCall

Json = dict[str, Any]
Ranked = list[tuple[int, float]]
"""Ids with their log-probabilities: the chosen token, then the likeliest ones."""

_PAIR = struct.Struct("if")
_SPOOLED_BYTES = 1 << 14


class Gathered:
    """An answer that is sent once it is whole. Its log-probabilities can be large, and then wait in a file."""

    def __init__(self) -> None:
        self.content, self.reasoning = StringIO(), StringIO()
        self.calls: list[ToolCall] = []
        self.finish_reason: str | None = None
        self._odds: BinaryIO = BytesIO()
        self._width = 0

    def add(self, event: RequestOutput) -> None:
        self.content.write(event.delta.content)
        self.reasoning.write(event.delta.reasoning)
        self.calls += event.delta.calls
        self.finish_reason = event.finish_reason
        if event.logprobs:
            self._width = self._odds.write(b"".join(_PAIR.pack(*pair) for pair in event.logprobs.pairs()))
        if isinstance(self._odds, BytesIO) and self._odds.tell() > _SPOOLED_BYTES:
            held = self._odds.getvalue()
            self._odds = TemporaryFile()
            self._odds.write(held)

    def ranked(self) -> Iterator[Ranked]:
        self._odds.seek(0)
        while data := self._odds.read(self._width):
            yield list(_PAIR.iter_unpack(data))

    def close(self) -> None:
        self._odds.close()


class ResponseBuilder(ABC):
    """Lists in what it gives may be iterators."""

    _PREFIX: str
    _WHOLE: str
    _CHUNK: str

    def __init__(self, job: GenerationTask, model: str, token_bytes: Callable[[int], bytes], logprobs: bool) -> None:
        self.job, self._token_bytes, self._logprobs = job, token_bytes, logprobs
        self._head = {"id": f"{self._PREFIX}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._unfinished = set(range(len(job.answers)))

    def whole(self, answers: Sequence[Gathered]) -> Json:
        choices = (
            {"index": index, **self._whole(index, answer), "finish_reason": answer.finish_reason}
            for index, answer in enumerate(answers)
        )
        return {**self._head, "object": self._WHOLE, "choices": choices, "usage": self._usage()}

    def opening(self) -> list[Json]:
        return [self._chunk(index, self._opening(index)) for index in range(len(self.job.answers))]

    def chunks(self, events: Iterable[RequestOutput]) -> Iterator[Json]:
        for event in events:
            if event.finish_reason:
                self._unfinished.remove(event.choice)
            if any(event.delta) or event.logprobs or event.finish_reason:
                yield self._chunk(event.choice, self._piece(event), event.finish_reason)

    def keep_alive(self) -> Json:
        """A chunk that adds nothing to an unfinished answer. Some clients' timeouts take no notice of a comment."""
        index = min(self._unfinished)
        return self._chunk(index, self._piece(RequestOutput(index, OutputDelta())))

    def closing(self) -> Json:
        return {**self._head, "object": self._CHUNK, "choices": [], "usage": self._usage()}

    @abstractmethod
    def _whole(self, index: int, answer: Gathered) -> Json: ...

    @abstractmethod
    def _opening(self, index: int) -> Json: ...

    @abstractmethod
    def _piece(self, event: RequestOutput) -> Json: ...

    def _chunk(self, index: int, fields: Json, finish_reason: str | None = None) -> Json:
        choice = {"index": index, "logprobs": None, **fields, "finish_reason": finish_reason}
        return {**self._head, "object": self._CHUNK, "choices": [choice]}

    def _text(self, id: int) -> str:
        return self._token_bytes(id).decode(errors="backslashreplace")

    def _usage(self) -> Json:
        job = self.job
        return {
            "prompt_tokens": job.prompt_tokens,
            "completion_tokens": job.generated_tokens,
            "total_tokens": job.prompt_tokens + job.generated_tokens,
            "prompt_tokens_details": {"cached_tokens": job.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": job.reasoning_tokens},
        }


class ChatResponseBuilder(ResponseBuilder):
    _PREFIX, _WHOLE, _CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, job: GenerationTask, model: str, token_bytes: Callable[[int], bytes], logprobs: bool) -> None:
        super().__init__(job, model, token_bytes, logprobs)
        self._calls = Counter[int]()

    def _whole(self, index: int, answer: Gathered) -> Json:
        content = answer.content.getvalue()
        message: Json = {"role": "assistant", "content": content or (None if answer.calls else ""), "refusal": None}
        message |= _present(
            reasoning_content=answer.reasoning.getvalue(), tool_calls=[openai_tool_call(*call) for call in answer.calls]
        )
        return {"message": message, "logprobs": self._odds(map(self._token, answer.ranked()))}

    def _opening(self, index: int) -> Json:
        return {"delta": {"role": "assistant", "content": ""}}

    def _piece(self, event: RequestOutput) -> Json:
        content, reasoning, calls = event.delta
        numbered = [
            {"index": at, **openai_tool_call(*call)} for at, call in enumerate(calls, self._calls[event.choice])
        ]
        self._calls[event.choice] += len(calls)
        return {
            "delta": _present(content=content, reasoning_content=reasoning, tool_calls=numbered),
            "logprobs": self._odds([self._token(event.logprobs.pairs())]) if event.logprobs else None,
        }

    def _odds(self, tokens: Iterable[Json]) -> Json | None:
        return {"content": tokens, "refusal": None} if self._logprobs else None

    def _token(self, ranked: Ranked) -> Json:
        chosen, *best = ({"token": self._text(id), "logprob": p, "bytes": [*self._token_bytes(id)]} for id, p in ranked)
        return {**chosen, "top_logprobs": best}


class CompletionResponseBuilder(ResponseBuilder):
    _PREFIX, _WHOLE, _CHUNK = "cmpl", "text_completion", "text_completion"

    def __init__(
        self,
        job: GenerationTask,
        model: str,
        token_bytes: Callable[[int], bytes],
        logprobs: bool,
        echoes: Sequence[str],
    ) -> None:
        """`echoes` is what stands before each answer."""
        super().__init__(job, model, token_bytes, logprobs)
        self._echoes, self._offsets = echoes, Counter[int]()

    def opening(self) -> list[Json]:
        return super().opening() if any(self._echoes) else []

    def _whole(self, index: int, answer: Gathered) -> Json:
        return {"text": self._echoes[index] + answer.content.getvalue(), "logprobs": self._odds(index, answer.ranked)}

    def _opening(self, index: int) -> Json:
        return {"text": self._echoes[index]}

    def _piece(self, event: RequestOutput) -> Json:
        ranked = [event.logprobs.pairs()] if event.logprobs else []
        return {"text": event.delta.content, "logprobs": self._odds(event.choice, ranked.copy)}

    def _odds(self, index: int, ranked: Callable[[], Iterable[Ranked]]) -> Json | None:
        def offset(id: int) -> int:
            before = self._offsets[index]
            self._offsets[index] += sum(byte >> 6 != 0b10 for byte in self._token_bytes(id))  # the characters it begins
            return before

        def likeliest(each: Ranked) -> dict[str, float]:
            by_text: dict[str, float] = {}
            for id, logprob in (*each[1:], each[0]):
                by_text.setdefault(self._text(id), logprob)
            return by_text

        def column(cell: Callable[[Ranked], object]) -> Iterator[object]:
            yield from map(cell, ranked())

        if not self._logprobs:
            return None
        return {
            "tokens": column(lambda each: self._text(each[0][0])),
            "token_logprobs": column(lambda each: each[0][1]),
            "top_logprobs": column(likeliest),
            "text_offset": column(lambda each: offset(each[0][0])),
        }


def _present(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value}

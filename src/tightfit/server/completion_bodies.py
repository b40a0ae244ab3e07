"""Builds the bodies of `/v1/chat/completions` and `/v1/completions`: whole responses, and the chunks of a stream."""

import secrets
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from tightfit.engine.answer_buffer import AnswerBuffer, LogprobPairs
from tightfit.engine.generation import GenerationTask
from tightfit.engine.output_processor import RequestOutput
from tightfit.engine.prompt_progress import PromptProgress
from tightfit.engine.spool import TextSpool
from tightfit.engine.stream import openai_tool_call
from tightfit.text.output_parser import OutputDelta, ToolCallDelta

Json = dict[str, Any]


class ResponseBuilder(ABC):
    """Formats one task's outputs. A subclass supplies the fields of a choice, which differ between the routes.

    A long array in the JSON that it returns may be an iterator, and a text a `TextSpool`, so that neither is ever in
    memory all at once.
    """

    _ID_PREFIX: str
    _RESPONSE_OBJECT: str
    _CHUNK_OBJECT: str

    def __init__(
        self, task: GenerationTask, model: str, *, token_bytes: Callable[[int], bytes], logprobs: bool
    ) -> None:
        self.task = task
        self._token_bytes = token_bytes
        self._include_logprobs = logprobs
        self._header = {"id": f"{self._ID_PREFIX}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._unfinished_choices = set(range(len(task.answers)))

    def full_response(self, buffers: Sequence[AnswerBuffer]) -> Json:
        """Returns the body of a response that is not streamed."""
        choices = (
            {"index": index, **self._full_choice(index, buffer), "finish_reason": buffer.finish_reason}
            for index, buffer in enumerate(buffers)
        )
        return {**self._header, "object": self._RESPONSE_OBJECT, "choices": choices, "usage": self._usage()}

    def first_chunks(self) -> list[Json]:
        """Returns the chunks that begin a stream, before any token."""
        return [self._chunk(index, self._first_delta(index)) for index in range(len(self.task.answers))]

    def chunks(self, outputs: Iterable[RequestOutput]) -> Iterator[Json]:
        """Yields a chunk for each output that has something to tell the client."""
        for output in outputs:
            if output.finish_reason:
                self._unfinished_choices.remove(output.choice)
            if any(output.delta) or output.logprobs or output.finish_reason:
                yield self._chunk(output.choice, self._delta(output), output.finish_reason)

    def keep_alive_chunk(self) -> Json:
        """Returns a chunk that adds nothing to an unfinished choice. Some clients' timeouts ignore an SSE comment."""
        index = min(self._unfinished_choices)
        return self._chunk(index, self._delta(RequestOutput(index, OutputDelta())))

    def progress_chunk(self, progress: PromptProgress) -> Json:
        """Returns an empty chunk with llama.cpp's `prompt_progress`, to which it adds the time left."""
        seconds_left = progress.seconds_left
        fields = {
            "total": progress.total_tokens,
            "cache": progress.cached_tokens,
            "processed": progress.processed_tokens,
            "time_ms": round(1000 * progress.seconds),
            "time_left_ms": None if seconds_left is None else round(1000 * seconds_left),
        }
        return {**self.keep_alive_chunk(), "prompt_progress": fields}

    def usage_chunk(self) -> Json:
        return {**self._header, "object": self._CHUNK_OBJECT, "choices": [], "usage": self._usage()}

    @abstractmethod
    def _full_choice(self, index: int, buffer: AnswerBuffer) -> Json:
        """Returns a choice's fields in a response that is not streamed."""

    @abstractmethod
    def _first_delta(self, index: int) -> Json:
        """Returns a choice's fields in its first chunk."""

    @abstractmethod
    def _delta(self, output: RequestOutput) -> Json:
        """Returns a choice's fields in the chunk for one output."""

    def _chunk(self, index: int, fields: Json, finish_reason: str | None = None) -> Json:
        choice = {"index": index, "logprobs": None, **fields, "finish_reason": finish_reason}
        return {**self._header, "object": self._CHUNK_OBJECT, "choices": [choice]}

    def _token_text(self, token_id: int) -> str:
        return self._token_bytes(token_id).decode(errors="backslashreplace")

    def _usage(self) -> Json:
        task = self.task
        return {
            "prompt_tokens": task.prompt_tokens,
            "completion_tokens": task.generated_tokens,
            "total_tokens": task.prompt_tokens + task.generated_tokens,
            "prompt_tokens_details": {"cached_tokens": task.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": task.reasoning_tokens},
        }


class ChatResponseBuilder(ResponseBuilder):
    """Builds the responses of `/v1/chat/completions`."""

    _ID_PREFIX = "chatcmpl"
    _RESPONSE_OBJECT = "chat.completion"
    _CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(
        self, task: GenerationTask, model: str, *, token_bytes: Callable[[int], bytes], logprobs: bool
    ) -> None:
        super().__init__(task, model, token_bytes=token_bytes, logprobs=logprobs)
        self._begun_calls = Counter[int]()  # by choice

    def _full_choice(self, index: int, buffer: AnswerBuffer) -> Json:
        content: TextSpool | None = buffer.content
        if not content and buffer.tool_calls:
            content = None
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        tool_calls = [openai_tool_call(*call) for call in buffer.tool_calls]
        message |= _non_empty(reasoning_content=buffer.reasoning, tool_calls=tool_calls)
        return {"message": message, "logprobs": self._format_logprobs(buffer.read_logprobs())}

    def _first_delta(self, index: int) -> Json:
        return {"delta": {"role": "assistant", "content": ""}}

    def _delta(self, output: RequestOutput) -> Json:
        delta = output.delta
        tool_calls = [self._format_call_delta(output.choice, piece) for piece in delta.call_deltas]
        return {
            "delta": _non_empty(content=delta.content, reasoning_content=delta.reasoning, tool_calls=tool_calls),
            "logprobs": self._format_logprobs([output.logprobs.pairs()]) if output.logprobs else None,
        }

    def _format_call_delta(self, choice: int, piece: ToolCallDelta) -> Json:
        """Only a call's first piece has its id and name, since clients join every text that is repeated."""
        if piece.index < self._begun_calls[choice]:
            return {"index": piece.index, "function": {"arguments": piece.arguments}}
        self._begun_calls[choice] += 1
        return {"index": piece.index, **openai_tool_call(piece.id, piece.name, piece.arguments)}

    def _format_logprobs(self, positions: Iterable[LogprobPairs]) -> Json | None:
        if not self._include_logprobs:
            return None
        return {"content": map(self._format_position, positions), "refusal": None}

    def _format_position(self, pairs: LogprobPairs) -> Json:
        sampled, *likeliest = (
            {"token": self._token_text(token_id), "logprob": logprob, "bytes": list(self._token_bytes(token_id))}
            for token_id, logprob in pairs
        )
        return {**sampled, "top_logprobs": likeliest}


class CompletionResponseBuilder(ResponseBuilder):
    """Builds the responses of `/v1/completions`."""

    _ID_PREFIX = "cmpl"
    _RESPONSE_OBJECT = "text_completion"
    _CHUNK_OBJECT = "text_completion"

    def __init__(
        self,
        task: GenerationTask,
        model: str,
        *,
        token_bytes: Callable[[int], bytes],
        logprobs: bool,
        echoes: Sequence[str],
    ) -> None:
        """`echoes` holds, for each choice, the text that comes before what is generated."""
        super().__init__(task, model, token_bytes=token_bytes, logprobs=logprobs)
        self._echoes = echoes
        self._text_offsets = [
            _TextOffsets(echo, prompt_tokens=answer.request.prompt_tokens if task.scores_prompts else 0)
            for echo, answer in zip(echoes, task.answers, strict=True)
        ]

    def first_chunks(self) -> list[Json]:
        return super().first_chunks() if any(self._echoes) or self.task.scores_prompts else []

    def _full_choice(self, index: int, buffer: AnswerBuffer) -> Json:
        buffer.content.prefix = self._echoes[index]
        return {"text": buffer.content, "logprobs": self._format_logprobs(index, buffer.read_logprobs, is_start=True)}

    def _first_delta(self, index: int) -> Json:
        return {"text": self._echoes[index], "logprobs": self._format_logprobs(index, list, is_start=True)}

    def _delta(self, output: RequestOutput) -> Json:
        positions = [output.logprobs.pairs()] if output.logprobs else []
        return {"text": output.delta.content, "logprobs": self._format_logprobs(output.choice, lambda: positions)}

    def _format_logprobs(
        self, index: int, read_positions: Callable[[], Iterable[LogprobPairs]], *, is_start: bool = False
    ) -> Json | None:
        """Returns this route's four parallel arrays. Each reads the positions anew, when it is serialized.

        At the start of a prompt that is scored, they have its first token too, with null for its logprobs.
        """
        if not self._include_logprobs:
            return None
        first_ids = self.task.answers[index].request.tokens[:1] if is_start and self.task.scores_prompts else ()

        def sampled_tokens() -> Iterator[tuple[int, float | None]]:
            return chain(((token_id, None) for token_id in first_ids), (pairs[0] for pairs in read_positions()))

        def top_logprobs() -> Iterator[dict[str, float] | None]:
            yield from (None for _ in first_ids)
            for sampled, *likeliest in read_positions():
                by_text: dict[str, float] = {}
                for token_id, logprob in (*likeliest, sampled):
                    by_text.setdefault(self._token_text(token_id), logprob)
                yield by_text

        return {
            "tokens": (self._token_text(token_id) for token_id, _ in sampled_tokens()),
            "token_logprobs": (logprob for _, logprob in sampled_tokens()),
            "top_logprobs": top_logprobs(),
            "text_offset": (self._text_offsets[index].advance(self._token_bytes(id)) for id, _ in sampled_tokens()),
        }


class _TextOffsets:
    """Finds the character at which each token of a choice begins. The first `prompt_tokens` are those of `echo`."""

    def __init__(self, echo: str, *, prompt_tokens: int) -> None:
        self._echo = echo
        self._prompt_tokens_left = prompt_tokens
        self._offset = 0

    def advance(self, token: bytes) -> int:
        """Returns the offset of the next token, and moves past it."""
        offset = self._offset
        if not self._prompt_tokens_left:
            self._offset += _count_characters(token)
            return offset
        self._prompt_tokens_left -= 1
        self._offset = offset + self._echoed_characters(token) if self._prompt_tokens_left else len(self._echo)
        return offset

    def _echoed_characters(self, token: bytes) -> int:
        """The echo lacks what the tokenizer has added: a start token, and SentencePiece's leading space."""
        try:
            text = token.decode()
        except UnicodeDecodeError:
            return _count_characters(token)
        spellings = (text, text.removeprefix(" "), "")
        return next(len(spelling) for spelling in spellings if self._echo.startswith(spelling, self._offset))


def _count_characters(data: bytes) -> int:
    """Returns how many characters begin in some UTF-8, which are its bytes other than continuation bytes."""
    return sum(byte >> 6 != 0b10 for byte in data)


def _non_empty(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value}

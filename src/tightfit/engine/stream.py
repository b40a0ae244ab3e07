"""An answer for a synchronous caller: a `Stream` of `Token`s, and the `Completion` that they add up to."""

from array import array
from collections import deque
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from tightfit.engine.answer_buffer import AnswerBuffer, LogprobPairs
from tightfit.engine.engine import Engine
from tightfit.engine.generation import GenerationTask
from tightfit.engine.output_processor import RequestOutput
from tightfit.engine.task import cut_off_error
from tightfit.platform import process
from tightfit.sizes import KIB

_MAX_BUFFERED_BYTES = 256 * KIB


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's log-probability under the model itself, before any penalty, temperature or grammar."""

    id: int
    token: str
    logprob: float
    top_logprobs: tuple["Logprob", ...] = ()
    """The likeliest tokens in its place, in order."""


@dataclass(frozen=True)
class Token:
    """One token of an answer, and what it adds to the text, the reasoning and the tool calls."""

    id: int
    text: str
    """May be empty while a character or a stop string is incomplete. Joined, the texts are the answer."""
    reasoning: str = ""
    tool_calls: tuple[dict[str, Any], ...] = ()
    """The calls that this token completes, in OpenAI's shape."""
    logprob: Logprob | None = None


@dataclass(frozen=True)
class Stats:
    """What one answer cost. A step that it shared with other answers counts in full for each."""

    prompt_tokens: int
    cached_tokens: int
    """The prompt's tokens that an earlier turn had computed already."""
    generated_tokens: int
    prefill_tokens_per_s: float
    decode_tokens_per_s: float
    peak_memory_bytes: int
    """Of the whole process, since it began."""
    peak_gpu_memory_bytes: int | None
    """Likewise: torch's peak, and what is set aside for the driver. None without an NVIDIA GPU."""
    bytes_read: int
    """The weights that this answer's steps read. A model's first answer also counts its loading."""
    bytes_fetched: int
    """The weights that came over the network, counted likewise."""
    expert_hit_rate: float | None
    """The share of experts that were found in memory. None for a model without experts."""
    kv_bytes: int
    """What this sequence's KV cache held at the end, with any recurrent state."""
    kv_bits_per_value: float
    """Of the pages that have left the exact window, with their scales and means."""
    drafted_tokens: int
    accepted_tokens: int
    """The draft tokens that were checked, and those of them that the model accepted."""


@dataclass(frozen=True)
class Completion:
    """A whole answer."""

    text: str
    """Without the reasoning and the tool calls."""
    token_ids: list[int]
    """All that the model wrote, without the token that ended the answer."""
    finish_reason: str
    """`stop` at an end token or a stop string, `length` at `max_tokens` or a full context, or `tool_calls`."""
    stats: Stats
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    logprobs: list[Logprob] | None = None
    """One for each of `token_ids`, if they were asked for."""
    filled_context: bool = False
    """Whether a `finish_reason` of `length` is for lack of context, and not for `max_tokens`."""

    @property
    def message(self) -> dict[str, Any]:
        """The answer as the assistant's message, to append to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = self.tool_calls
        return message


class Stream(Iterator[Token]):
    """An iterator of tokens, which steps the engine whenever it needs one. Dropping or closing it ends the answer."""

    def __init__(self, engine: Engine, task: GenerationTask) -> None:
        self._engine = engine
        self._task = task
        self._outputs: deque[RequestOutput] = deque()
        self._token_ids = array("i")
        self._answer = AnswerBuffer(max_bytes_in_memory=_MAX_BUFFERED_BYTES)
        self._finish_reason: str | None = None

    def __next__(self) -> Token:
        try:
            return self._next_token()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._finish_reason = self._finish_reason or "cancelled"
        self._task.is_aborted = True

    def __del__(self) -> None:
        self.close()
        self._answer.close()

    def completion(self) -> Completion:
        """Returns the whole answer, which is the caller's. What has not been generated yet is generated now."""
        return replace(
            self.summary(),
            text=self._answer.content.read(),
            token_ids=self._token_ids.tolist(),
            reasoning=self._answer.reasoning.read(),
            logprobs=list(self._read_logprobs()) or None,
        )

    def summary(self) -> Completion:
        """Like `completion`, but without the parts that grow with the answer: its texts, ids and logprobs."""
        for _ in self:
            pass
        if self._task.error:
            raise self._task.error
        with self._engine.lock:  # another thread's step may be counting
            stats = self._stats()
        return Completion(
            text="",
            token_ids=[],
            finish_reason=str(self._finish_reason),
            stats=stats,
            tool_calls=[openai_tool_call(*call) for call in self._answer.tool_calls],
            filled_context=self._finish_reason == "length" and self._task.filled_context,
        )

    def message(self) -> dict[str, Any]:
        """Returns the `message` of `completion`, and builds none of its ids and logprobs."""
        summary = self.summary()
        return replace(summary, text=self._answer.content.read(), reasoning=self._answer.reasoning.read()).message

    def json_fields(self) -> dict[str, Any]:
        """Returns the fields of `completion` for `encode_incrementally`, which reads the long ones in pieces."""
        return asdict(self.summary()) | {
            "text": self._answer.content,
            "token_ids": iter(self._token_ids),
            "reasoning": self._answer.reasoning,
            "logprobs": map(asdict, self._read_logprobs()) if self._answer.has_logprobs else None,
        }

    def _next_token(self) -> Token:
        while not self._finish_reason and self._needs_output():
            is_idle = not self._task.has_output and not self._engine.step()
            if is_idle and not self._task.has_output:
                raise cut_off_error()
            self._outputs += self._task.take_outputs()
        if self._finish_reason:  # perhaps because another thread has closed it
            raise StopIteration

        output = self._take_output()
        if output.token_id is None:
            raise StopIteration
        token = self._token(output.token_id, output)
        if self._outputs and self._outputs[0].finish_reason:
            rest = self._token(token.id, self._take_output())
            token = replace(
                token,
                text=token.text + rest.text,
                reasoning=token.reasoning + rest.reasoning,
                tool_calls=token.tool_calls + rest.tool_calls,
            )
        return token

    def _take_output(self) -> RequestOutput:
        output = self._outputs.popleft()
        self._answer.add(output)
        if output.token_id is None:
            self._finish_reason = output.finish_reason
        else:
            self._token_ids.append(output.token_id)
        return output

    def _read_logprobs(self) -> Iterator[Logprob]:
        return map(self._logprob, self._answer.read_logprobs())

    def _needs_output(self) -> bool:
        """Text that is held back must come out with the last token, so such a token waits for what follows it."""
        return not self._outputs or (len(self._outputs) == 1 and self._outputs[0].holds_text)

    def _token(self, token_id: int, output: RequestOutput) -> Token:
        return Token(
            id=token_id,
            text=output.delta.content,
            reasoning=output.delta.reasoning,
            tool_calls=tuple(openai_tool_call(*call) for call in output.delta.calls),
            logprob=self._logprob(output.logprobs.pairs()) if output.logprobs else None,
        )

    def _logprob(self, pairs: LogprobPairs) -> Logprob:
        tokenizer = self._engine.planner.prompts.tokenizer
        entries = []
        for token_id, logprob in pairs:
            text = tokenizer.token_bytes(token_id).decode(errors="backslashreplace") if tokenizer else ""
            entries.append(Logprob(token_id, text, logprob))
        return replace(entries[0], top_logprobs=tuple(entries[1:]))

    def _stats(self) -> Stats:
        request = self._task.answers[0].request
        metrics = request.metrics
        gpu = self._engine.planner.spec.device.gpu
        computed_prompt = request.prompt_tokens - request.cached_tokens
        expert_lookups = metrics.io.expert_hits + metrics.io.expert_misses
        return Stats(
            prompt_tokens=request.prompt_tokens,
            cached_tokens=request.cached_tokens,
            generated_tokens=len(self._token_ids),
            prefill_tokens_per_s=computed_prompt / metrics.prefill_seconds if metrics.prefill_seconds else 0.0,
            decode_tokens_per_s=metrics.decoded_tokens / metrics.decode_seconds if metrics.decode_seconds else 0.0,
            peak_memory_bytes=process.peak_resident_bytes(),
            peak_gpu_memory_bytes=gpu.peak_bytes() if gpu else None,
            bytes_read=metrics.io.bytes_read,
            bytes_fetched=metrics.io.bytes_fetched,
            expert_hit_rate=metrics.io.expert_hits / expert_lookups if expert_lookups else None,
            kv_bytes=request.kv_usage.bytes,
            kv_bits_per_value=request.kv_usage.bits_per_value,
            drafted_tokens=request.drafted_tokens,
            accepted_tokens=request.accepted_tokens,
        )


def openai_tool_call(id: str, name: str, arguments: str) -> dict[str, Any]:
    """Returns a tool call in the shape that OpenAI's responses have, and that a later message may have too."""
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}

"""Divides an answer into blocks of reasoning, text and tool calls, as the Responses and Messages APIs both want it."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from tightfit.engine.generation import GenerationTask
from tightfit.engine.output_processor import RequestOutput
from tightfit.engine.spool import ByteSpool, SpooledText
from tightfit.server.completion_bodies import Json
from tightfit.server.errors import ApiError
from tightfit.sizes import KIB

MAX_SPOOLED_BYTES_IN_MEMORY = 16 * KIB

BlockKind = Literal["reasoning", "text", "call"]


@dataclass(slots=True)
class AnswerBlock:
    """A run of an answer's reasoning or text, or one tool call, whose text is its arguments."""

    index: int
    kind: BlockKind
    start: int
    """Where its text begins in the builder's spool."""
    end: int
    call_id: str = ""
    tool_name: str = ""
    is_complete: bool = False
    """False while it is being written, and ever after if it was cut off or is a malformed call."""


class BlockBuilder(ABC):
    """Formats a task's one answer, as a whole body or as events. A subclass supplies the JSON of its API.

    The answer's text waits in a spool, and the JSON refers to it, so that it is never in memory all at once.
    """

    def __init__(self, task: GenerationTask) -> None:
        self.task = task
        self._spool = ByteSpool(MAX_SPOOLED_BYTES_IN_MEMORY)
        self._closed_blocks: list[AnswerBlock] = []
        self._open_block: AnswerBlock | None = None
        self._last_output: RequestOutput | None = None

    def add(self, outputs: Iterable[RequestOutput]) -> list[Json]:
        """Takes the answer's next outputs, and returns the events that tell a client of them."""
        events: list[Json] = []
        for output in outputs:
            delta = output.delta
            if delta.reasoning:
                events += self._append("reasoning", delta.reasoning)
            if delta.content:
                events += self._append("text", delta.content)
            for piece in delta.call_deltas:
                events += self._append("call", piece.arguments, call_id=piece.id, tool_name=piece.name)
            if output.finish_reason:
                self._last_output = output
                events += self._close_block(is_cut_off=output.finish_reason == "length")
        return events

    def keep_alive_event(self) -> Json:
        """Returns an event that adds nothing. In a block it is an empty delta, which every client's timeout counts."""
        return self._delta_event(self._open_block, "") if self._open_block else self._idle_event()

    def error_body(self, error: ApiError) -> Json:
        return error.body()

    def close(self) -> None:
        self._spool.close()

    @abstractmethod
    def full_response(self) -> Json:
        """Returns the body of a response that is not streamed, once the answer has ended."""

    @abstractmethod
    def first_events(self) -> list[Json]:
        """Returns the events that begin a stream, before any token."""

    @abstractmethod
    def last_events(self) -> list[Json]:
        """Returns the events that follow the last block."""

    @abstractmethod
    def error_events(self, error: ApiError) -> list[Json]:
        """Returns the events that end a stream whose answer has failed."""

    @abstractmethod
    def _idle_event(self) -> Json:
        """Returns an event that may come at any time between blocks."""

    @abstractmethod
    def _opening_events(self, block: AnswerBlock) -> list[Json]: ...

    @abstractmethod
    def _delta_event(self, block: AnswerBlock, text: str) -> Json: ...

    @abstractmethod
    def _closing_events(self, block: AnswerBlock) -> list[Json]: ...

    def _blocks_of_whole_answer(self) -> list[AnswerBlock]:
        """Leaves out unfinished calls, which a client might run. The text of each is in the block after it."""
        return [block for block in self._closed_blocks if block.is_complete or block.kind != "call"]

    def _text_of(self, block: AnswerBlock) -> SpooledText:
        return SpooledText(self._spool, block.start, block.end)

    def _append(self, kind: BlockKind, text: str, *, call_id: str = "", tool_name: str = "") -> Iterator[Json]:
        block = self._open_block
        if block is None or (block.kind, block.call_id) != (kind, call_id):
            yield from self._close_block(is_cut_off=False)
            offset = self._spool.size
            block = AnswerBlock(len(self._closed_blocks), kind, offset, offset, call_id=call_id, tool_name=tool_name)
            self._open_block = block
            yield from self._opening_events(block)
        self._spool.write(text.encode())
        block.end = self._spool.size
        yield self._delta_event(block, text)

    def _close_block(self, *, is_cut_off: bool) -> list[Json]:
        block = self._open_block
        if block is None:
            return []
        block.is_complete = _is_json(self._text_of(block)) if block.kind == "call" else not is_cut_off
        self._closed_blocks.append(block)
        self._open_block = None
        return self._closing_events(block)


def _is_json(text: SpooledText) -> bool:
    try:
        json.loads("".join(text.read_pieces()))
    except (ValueError, RecursionError):
        return False
    return True

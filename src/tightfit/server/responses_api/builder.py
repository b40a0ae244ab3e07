"""Builds the response objects and the events of `/v1/responses`. Each block of the answer is one output item."""

import json
import secrets
import time
from collections.abc import Iterable, Iterator
from itertools import count

from tightfit.engine.generation import GenerationTask
from tightfit.engine.spool import ByteSpool, SpooledText
from tightfit.server.block_builder import MAX_SPOOLED_BYTES_IN_MEMORY, AnswerBlock, BlockBuilder
from tightfit.server.completion_bodies import Json
from tightfit.server.errors import ApiError
from tightfit.server.responses_api.request import ResponsesRequest
from tightfit.server.responses_api.tools import list_functions

# The request's fields that a response repeats, with their defaults.
_REPEATED_FIELDS: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": None,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_BYTES_PER_NAMESPACED_FUNCTION = 600


class ResponseSettings:
    """What a response needs of its request, which is itself let go once it is in the queue."""

    def __init__(self, body: ResponsesRequest) -> None:
        self.wants_summary = body.wants_summary
        self.namespaced_functions = {
            function.name: {"name": function.definition.name, "namespace": function.namespace.name}
            for function in list_functions(body.tools or ())
            if function.namespace
        }
        self.spool = ByteSpool(MAX_SPOOLED_BYTES_IN_MEMORY)
        self.repeated_fields = dict(_REPEATED_FIELDS)
        for name, value in body.model_dump(include=set(_REPEATED_FIELDS), exclude_unset=True, by_alias=True).items():
            if value is not None:
                start = self.spool.size
                self.spool.write(_encode_field(name, value))
                self.repeated_fields[name] = SpooledText(self.spool, start, self.spool.size, is_json=True)

    @property
    def held_bytes(self) -> int:
        """The memory that it takes beyond what every answer has."""
        return len(self.namespaced_functions) * _BYTES_PER_NAMESPACED_FUNCTION


class ResponseObjectBuilder(BlockBuilder):
    """Formats an answer for the Responses API."""

    def __init__(self, task: GenerationTask, model: str, settings: ResponseSettings) -> None:
        super().__init__(task)
        self._model = model
        self._settings = settings
        self._id = secrets.token_hex(12)
        self._created_at = int(time.time())
        self._sequence_numbers = count()

    def full_response(self) -> Json:
        return self._final_response() | {"output": self._items(self._blocks_of_whole_answer())}

    def first_events(self) -> list[Json]:
        return [self._event("response.created", response=self._response("in_progress")), self._idle_event()]

    def last_events(self) -> list[Json]:
        response = self._final_response()
        return [self._event(f"response.{response['status']}", response=response)]

    def error_events(self, error: ApiError) -> list[Json]:
        """OpenAI's own clients raise at the first of these, and Codex reads the second."""
        failure = {"code": "server_error", "message": error.message}
        return [
            self._event("error", **failure, param=None, **error.body()),
            self._event("response.failed", response=self._response("failed") | {"error": failure}),
        ]

    def close(self) -> None:
        super().close()
        self._settings.spool.close()

    def _idle_event(self) -> Json:
        return self._event("response.in_progress", response=self._response("in_progress"))

    def _opening_events(self, block: AnswerBlock) -> list[Json]:
        item = self._item(block, text=None)
        events = [self._event("response.output_item.added", output_index=block.index, item=item)]
        if block.kind != "call":
            events.append(self._part_event(block, "added", text=""))
        return events

    def _delta_event(self, block: AnswerBlock, text: str) -> Json:
        return self._text_event(block, "delta", delta=text)

    def _closing_events(self, block: AnswerBlock) -> list[Json]:
        text = self._text_of(block)
        if block.kind == "call":
            events = [self._text_event(block, "done", arguments=text, name=self._function(block)["name"])]
        else:
            events = [self._text_event(block, "done", text=text), self._part_event(block, "done", text=text)]
        item = self._item(block, text=text)
        return [*events, self._event("response.output_item.done", output_index=block.index, item=item)]

    def _event(self, event_type: str, **fields: object) -> Json:
        return {"type": event_type, "sequence_number": next(self._sequence_numbers), **fields}

    def _text_event(self, block: AnswerBlock, stage: str, **fields: object) -> Json:
        """Returns an event about a block's text, or about its arguments."""
        if block.kind == "call":
            name = "function_call_arguments"
        elif block.kind == "text":
            name = "output_text"
            fields["logprobs"] = []
        else:
            name = "reasoning_summary_text" if self._is_summary(block) else "reasoning_text"
        return self._event(f"response.{name}.{stage}", **self._location(block), **fields)

    def _part_event(self, block: AnswerBlock, stage: str, *, text: str | SpooledText) -> Json:
        name = "reasoning_summary_part" if self._is_summary(block) else "content_part"
        return self._event(f"response.{name}.{stage}", **self._location(block), part=self._part(block, text))

    def _location(self, block: AnswerBlock) -> Json:
        location = {"item_id": self._item_id(block), "output_index": block.index}
        if block.kind == "call":
            return location
        return location | {"summary_index" if self._is_summary(block) else "content_index": 0}

    def _final_response(self) -> Json:
        assert self._last_output
        fields: Json = {"usage": self._usage()}
        if self._last_output.finish_reason == "length":
            return self._response("incomplete") | fields | {"incomplete_details": {"reason": "max_output_tokens"}}
        return self._response("completed") | fields | {"completed_at": int(time.time())}

    def _response(self, status: str) -> Json:
        return {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created_at,
            "model": self._model,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": self._items(self._closed_blocks),
            "usage": None,
            "store": False,
            "previous_response_id": None,
            "truncation": "disabled",
            **self._settings.repeated_fields,
        }

    def _items(self, blocks: Iterable[AnswerBlock]) -> Iterator[Json]:
        return (self._item(block, text=self._text_of(block)) for block in blocks)

    def _item(self, block: AnswerBlock, *, text: SpooledText | None) -> Json:
        """Returns a block's output item. Without `text`, it is the empty item with which the block begins."""
        status = "completed" if block.is_complete else "incomplete"
        item: Json = {"id": self._item_id(block), "status": status if text else "in_progress"}
        if block.kind == "call":
            call = {"type": "function_call", "call_id": block.call_id, "arguments": text or ""}
            return item | call | self._function(block)
        parts = [self._part(block, text)] if text else []
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": parts}
        if self._is_summary(block):
            return item | {"type": "reasoning", "summary": parts}
        return item | {"type": "reasoning", "summary": [], "content": parts}

    def _part(self, block: AnswerBlock, text: str | SpooledText) -> Json:
        if block.kind == "text":
            return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
        return {"type": "summary_text" if self._is_summary(block) else "reasoning_text", "text": text}

    def _item_id(self, block: AnswerBlock) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._id}{block.index:04x}"

    def _is_summary(self, block: AnswerBlock) -> bool:
        return block.kind == "reasoning" and self._settings.wants_summary

    def _function(self, block: AnswerBlock) -> dict[str, str]:
        return self._settings.namespaced_functions.get(block.tool_name, {"name": block.tool_name})

    def _usage(self) -> Json:
        task = self.task
        return {
            "input_tokens": task.prompt_tokens,
            "input_tokens_details": {"cached_tokens": task.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": task.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": task.reasoning_tokens},
            "total_tokens": task.prompt_tokens + task.generated_tokens,
        }


def _encode_field(name: str, value: object) -> bytes:
    try:
        return json.dumps(value, separators=(",", ":"), allow_nan=False).encode()
    except ValueError:
        raise ApiError(400, f"{name} holds a number that JSON does not have.", param=name) from None

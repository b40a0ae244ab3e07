"""Builds the message and the events of `/v1/messages`."""

import secrets
from dataclasses import replace

from tightfit.engine.generation import GenerationTask
from tightfit.engine.spool import SpooledText
from tightfit.server.block_builder import AnswerBlock, BlockBuilder
from tightfit.server.completion_bodies import Json
from tightfit.server.errors import ApiError
from tightfit.server.messages_api.blocks import SIGNATURE_PREFIX


class MessageBuilder(BlockBuilder):
    """Formats an answer for the Messages API."""

    def __init__(self, task: GenerationTask, model: str, *, hides_reasoning: bool) -> None:
        """With `hides_reasoning`, the reasoning travels in its block's signature, so that the client sends it back."""
        super().__init__(task)
        self._header = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant", "model": model}
        self._hides_reasoning = hides_reasoning

    def full_response(self) -> Json:
        blocks = self._blocks_of_whole_answer()
        return {**self._header, "content": map(self._full_block, blocks), **self._stop_fields(), "usage": self._usage()}

    def first_events(self) -> list[Json]:
        usage = {"input_tokens": self.task.prompt_tokens, "output_tokens": 0}
        message: Json = {**self._header, "content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return [{"type": "message_start", "message": message}]

    def last_events(self) -> list[Json]:
        return [
            {"type": "message_delta", "delta": self._stop_fields(), "usage": self._usage()},
            {"type": "message_stop"},
        ]

    def error_body(self, error: ApiError) -> Json:
        return error.anthropic_body()

    def error_events(self, error: ApiError) -> list[Json]:
        return [self.error_body(error)]

    def _idle_event(self) -> Json:
        return {"type": "ping"}

    def _opening_events(self, block: AnswerBlock) -> list[Json]:
        return [{"type": "content_block_start", "index": block.index, "content_block": _empty_block(block)}]

    def _delta_event(self, block: AnswerBlock, text: str) -> Json:
        if block.kind == "call":
            return _block_delta(block, type="input_json_delta", partial_json=text)
        if block.kind == "text":
            return _block_delta(block, type="text_delta", text=text)
        return _block_delta(block, type="thinking_delta", thinking="" if self._hides_reasoning else text)

    def _closing_events(self, block: AnswerBlock) -> list[Json]:
        events = []
        if block.kind == "reasoning":
            events.append(_block_delta(block, type="signature_delta", signature=self._signature(block)))
        return [*events, {"type": "content_block_stop", "index": block.index}]

    def _full_block(self, block: AnswerBlock) -> Json:
        text = self._text_of(block)
        fields: Json
        if block.kind == "call":
            fields = {"input": replace(text, is_json=True)}
        elif block.kind == "text":
            fields = {"text": text}
        else:
            fields = {"thinking": "" if self._hides_reasoning else text, "signature": self._signature(block)}
        return _empty_block(block) | fields

    def _signature(self, block: AnswerBlock) -> str | SpooledText:
        return replace(self._text_of(block), prefix=SIGNATURE_PREFIX) if self._hides_reasoning else SIGNATURE_PREFIX

    def _stop_fields(self) -> Json:
        output = self._last_output
        assert output
        if output.finish_reason == "length":
            reason = "model_context_window_exceeded" if self.task.filled_context else "max_tokens"
        elif output.finish_reason == "tool_calls":
            reason = "tool_use"
        elif output.stop_string is not None:
            return {"stop_reason": "stop_sequence", "stop_sequence": output.stop_string}
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self) -> Json:
        """Anthropic's `input_tokens` leaves out those that came from the cache."""
        task = self.task
        return {
            "input_tokens": task.prompt_tokens - task.cached_tokens,
            "cache_read_input_tokens": task.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": task.generated_tokens,
            "output_tokens_details": {"thinking_tokens": task.reasoning_tokens},
        }


def _empty_block(block: AnswerBlock) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call_id, "name": block.tool_name, "input": {}}
    if block.kind == "text":
        return {"type": "text", "text": ""}
    return {"type": "thinking", "thinking": "", "signature": ""}


def _block_delta(block: AnswerBlock, **delta: object) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}

"""The body of a request to `/v1/responses`, and its translation for the engine."""

from dataclasses import replace
from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from tightfit.config import SamplingParams
from tightfit.engine.input_processor import Chat
from tightfit.server.block_request import BlockRequest, ConversationBuilder
from tightfit.server.errors import ApiError
from tightfit.server.protocol import FailFastList, ReasoningEffort, Schema, StrictModel
from tightfit.server.responses_api.items import NOT_STORED, InputItem
from tightfit.server.responses_api.tools import ResponseTool, ResponseToolChoice, translate_tools
from tightfit.server.unsupported_fields import unsupported_error

_USE_CHAT = " here: use /v1/chat/completions"
_SHORTEN_INPUT = ": shorten the input in the client"
# The remedy for each field that is refused unless it is null, false or empty.
_REFUSED_FIELDS = {
    "previous_response_id": NOT_STORED,
    "conversation": NOT_STORED,
    "background": ": use stream for a long answer",
    "context_management": _SHORTEN_INPUT,
    "personality": ": use instructions",
    "output_config": " here: use reasoning.effort and text.format",
}
_REFUSED_REASONING_FIELDS = {"max_tokens": " here: use reasoning_budget", "enabled": " here: use reasoning.effort"}


class ResponseReasoning(StrictModel):
    """How much the model reasons, and where in the response its reasoning goes."""

    effort: ReasoningEffort | None = None
    summary: Literal["auto", "concise", "detailed", "none"] | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    mode: Literal["standard"] | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_fields_of_openrouter(cls, fields: Any) -> Any:
        for name, remedy in _REFUSED_REASONING_FIELDS.items():
            if isinstance(fields, dict) and fields.get(name) is not None:
                raise unsupported_error(f"reasoning.{name}", remedy)
        return fields


class ResponseTextFormat(StrictModel):
    """The format that the answer's text must have."""

    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    definition: Schema | None = Field(default=None, alias="schema")
    strict: bool | None = None


class ResponseTextOptions(StrictModel):
    """The `text` field."""

    format: ResponseTextFormat | None = None
    verbosity: str | None = None


class ResponsesRequest(BlockRequest):
    """A request to `/v1/responses` or `/v1/responses/input_tokens`."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"input": "Hello", "max_output_tokens": 16}]})

    input: str | FailFastList[InputItem]
    instructions: str | None = None
    tools: FailFastList[ResponseTool] | None = None
    tool_choice: ResponseToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning: ResponseReasoning | None = None
    text: ResponseTextOptions | None = None
    include: FailFastList[str] | None = None
    truncation: Literal["auto", "disabled"] | None = None
    top_logprobs: int | None = None
    prompt: Any = None
    metadata: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _refuse_hosted_features(self) -> Self:
        self._refuse_extras(_REFUSED_FIELDS)
        if self.prompt:
            raise unsupported_error("prompt", ": tightfit stores no prompts. Use instructions and input")
        if self.truncation == "auto":
            raise unsupported_error("truncation", _SHORTEN_INPUT)
        if self.top_logprobs:
            raise unsupported_error("top_logprobs", _USE_CHAT)
        if "message.output_text.logprobs" in (self.include or ()):
            raise unsupported_error("message.output_text.logprobs", _USE_CHAT)
        if self.text and self.text.verbosity not in (None, "medium"):
            raise unsupported_error("text.verbosity", ": ask for the length in instructions")
        if self.reasoning and self.reasoning.context not in (None, "auto"):
            raise unsupported_error("reasoning.context", ": the chat template decides which turns keep their reasoning")
        return self

    @property
    def wants_summary(self) -> bool:
        """Whether the client looks for reasoning in an item's `summary`, and not in its `content`."""
        return self.reasoning is not None and self.reasoning.summary not in (None, "none")

    def chat(self) -> Chat:
        conversation = ConversationBuilder()
        if self.instructions:
            conversation.add_text("system", self.instructions)
        if isinstance(self.input, str):
            conversation.add_text("user", self.input)
        else:
            for item in self.input:
                item.add_to(conversation)
        return conversation.build()

    def sampling_params(self) -> SamplingParams:
        tools, tool_choice = translate_tools(self.tools or (), self.tool_choice or "auto")
        return replace(
            self._params_with_schema(self._text_schema(), field="text.format"),
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning.effort if self.reasoning else None,
            continue_final_message=False,
        )

    def _text_schema(self) -> Schema | None:
        text_format = self.text.format if self.text else None
        if text_format is None or text_format.type == "text":
            return None
        if text_format.type == "json_object":
            return {"type": "object"}
        if text_format.definition is None:
            raise ApiError(400, "text.format has no schema.", param="text.format")
        return text_format.definition

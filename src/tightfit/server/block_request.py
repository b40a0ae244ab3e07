"""What the requests of the Responses and Messages APIs share: both are conversations made of typed blocks."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, Discriminator, model_validator

from tightfit.config import SamplingParams
from tightfit.engine.input_processor import Chat
from tightfit.engine.request_memory import estimate_parsing_bytes, max_parsing_bytes
from tightfit.server.completion_bodies import Json
from tightfit.server.errors import ApiError
from tightfit.server.protocol import ChatCompletionRequest, FailFastList, GenerationRequest, ReasoningTokens, Schema
from tightfit.server.unsupported_fields import unsupported_error

_BYTES_PER_TYPED_OBJECT = 1000  # a pydantic model, and the message or the tool that it becomes
_TYPED_OBJECT_MARKS = (b'"type"', b'"input_schema"')


def by_type(*, default: str | None = None, remedies: Mapping[str, str] | None = None) -> Discriminator:
    """Chooses a union's member by an object's `type`. Any other is refused by name, with its remedy if it has one."""

    def find_type(value: Any) -> str | None:
        fields = vars(value) if isinstance(value, BaseModel) else value  # it is a model when it is serialized
        if not isinstance(fields, dict):
            return None
        name = fields.get("type") or default
        if not isinstance(name, str):
            return None
        if remedies and name in remedies:
            raise unsupported_error(name, remedies[name])
        return name

    return Discriminator(find_type)


def only_tool_type(supported: str) -> BeforeValidator:
    """Returns a validator for a tool's `type`, which refuses any other by name."""

    def check(name: object) -> object:
        if isinstance(name, str) and name != supported:
            raise unsupported_error(f"{name:.60}", ": a tool here must be a function that the client defines and runs")
        return name

    return BeforeValidator(check)


def _require_direct_caller(callers: list[str]) -> list[str]:
    if "direct" not in callers:
        raise unsupported_error("allowed_callers", " without direct: tightfit runs no code that could call the tool")
    return callers


AllowedCallers = Annotated[FailFastList[str], AfterValidator(_require_direct_caller)]
"""Who may call a tool. Only the model itself can here."""


def function_tool(name: str, *, description: str | None, parameters: Json | None, strict: bool | None) -> Json:
    """Returns a tool as the engine takes it."""
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": function}


class ConversationBuilder:
    """Collects blocks into the engine's messages. Adjacent blocks of one role make one message, as templates expect."""

    def __init__(self) -> None:
        self._messages: list[Json] = []

    def add_text(self, role: str, text: str) -> None:
        self._message_of(role)["content"].append(text)

    def add_reasoning(self, text: str) -> None:
        if text:
            self._message_of("assistant").setdefault("reasoning_content", []).append(text)

    def add_call(self, call_id: str, *, name: str, arguments: str | Json) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._message_of("assistant").setdefault("tool_calls", []).append(call)

    def add_result(self, call_id: str, texts: list[str]) -> None:
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": texts})

    def build(self) -> Chat:
        if not self._messages:
            raise ApiError(400, "The conversation is empty. Send at least one message with text.")
        for message in self._messages:
            if "reasoning_content" in message:
                message["reasoning_content"] = "\n\n".join(message["reasoning_content"])
        return Chat(self._messages)

    def _message_of(self, role: str) -> Json:
        if not self._messages or self._messages[-1]["role"] != role:
            self._messages.append({"role": role, "content": []})
        return self._messages[-1]


class BlockRequest(GenerationRequest):
    """A request for one answer to one conversation. It also takes the sampling fields of a completion."""

    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_budget: ReasoningTokens | None = None

    @classmethod
    def parsing_bytes(cls, body: bytes | bytearray, *, context: int) -> tuple[int, int]:
        size = estimate_parsing_bytes(body, context=context, more_text_copies=1)
        size += sum(map(body.count, _TYPED_OBJECT_MARKS)) * _BYTES_PER_TYPED_OBJECT
        return size, max_parsing_bytes(context)

    @model_validator(mode="after")
    def _refuse_fields_of_chat_completions(self) -> Self:
        names = [name for name in self.model_extra or () if name in ChatCompletionRequest.model_fields]
        names = [name for name in names if getattr(self, name) is not None]
        if (self.n or 1) > 1:
            names.append("n")
        if self.add_special_tokens:
            raise unsupported_error("add_special_tokens", ": the chat template writes those that the model expects")
        if self.return_progress:
            names.append("return_progress")
        if names:
            raise unsupported_error(names[0], " here: use /v1/chat/completions")
        return self

    @property
    def num_top_logprobs(self) -> None:
        return None

    @abstractmethod
    def chat(self) -> Chat:
        """Returns the conversation, as the engine takes it."""

    def prompts(self) -> Sequence[Chat]:
        return [self.chat()]

    def _refuse_extras(self, remedies: Mapping[str, str]) -> None:
        """Refuses each of these undeclared fields, with its remedy, unless it is null, false or empty."""
        for name, value in (self.model_extra or {}).items():
            if value and name in remedies:
                raise unsupported_error(name, remedies[name])

    def _params_with_schema(self, schema: Schema | None, *, field: str) -> SamplingParams:
        """Returns the options that both APIs have, with the schema that this one has in `field`."""
        params = replace(
            super().sampling_params(),
            chat_template_kwargs=self.chat_template_kwargs,
            reasoning_budget=self.reasoning_budget,
        )
        if schema is None:
            return params
        if params.schema not in (None, schema):
            raise ApiError(400, f"{field} and response_format disagree. Send only one of them.", param=field)
        return replace(params, response_format={"type": "json_schema", "schema": schema})

"""The requests of OpenAI's API, and SystemOne's. An unknown field is ignored, unless it would change the answer."""

from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo

from tightfit.api.turn import Ask
from tightfit.engine.sampling import Sampler
from tightfit.server.errors import Refusal

T = TypeVar("T")

_MOST_BIASES, _MOST_ANSWERS = 1024, 128


def _few(biases: Any) -> Any:
    """Checked before its entries are, since each bad one would make an error of its own."""
    if isinstance(biases, dict) and len(biases) > _MOST_BIASES:
        raise ValueError(f"it may have at most {_MOST_BIASES} entries")
    return biases


def _unsupported(name: str | None, remedy: str) -> Refusal:
    return Refusal(400, f"{name} is not supported{remedy}.", param=name, code="unsupported_parameter")


def _refused(remedy: str = "") -> AfterValidator:
    """For a field that other servers take, and that it would be wrong to ignore."""

    def check(value: object, about: ValidationInfo) -> None:
        if value:
            raise _unsupported(about.field_name, remedy)

    return AfterValidator(check)


Media = Annotated[Any, _refused(": tightfit reads and writes only text")]
Guidance = Annotated[Any, _refused(": use response_format")]
Several = Annotated[list[T], Field(fail_fast=True)]
Count = Annotated[int, Field(ge=1)]
Alternatives = Annotated[int, Field(ge=0, le=20)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Share = Annotated[float, Field(ge=0, le=1)]
Stop = Annotated[str, Field(max_length=256)]
Biases = dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]]


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class Body(Strict):
    ANY_MODEL: ClassVar[str | None] = None
    """The name that a client sends when its user has given none."""

    model: str | None = None


class StreamOptions(Strict):
    include_usage: bool | None = None


class Generation(Body):
    max_tokens: Count | None = None
    n: Annotated[Count, Field(le=_MOST_ANSWERS)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    stop: Stop | Annotated[Several[Stop], Field(max_length=16)] | None = None
    ignore_eos: bool | None = None
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    top_p: Share | None = None
    min_p: Share | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    logit_bias: Annotated[Biases, BeforeValidator(_few)] | None = None
    response_format: "ResponseFormat | None" = None
    structured_outputs: Guidance = None
    guided_json: Guidance = None
    guided_choice: Guidance = None
    guided_regex: Guidance = None
    grammar: Guidance = None
    stop_token_ids: Annotated[Any, _refused(": use stop")] = None
    min_tokens: Annotated[Any, _refused(": use ignore_eos")] = None

    def sampler(self) -> Sampler:
        given = self.model_dump(include=set(Sampler.__dataclass_fields__), exclude_none=True)
        given["logit_bias"] = {int(id): bias for id, bias in (self.logit_bias or {}).items()}
        given["top_k"] = max(0, self.top_k or 0)  # other servers take -1 for no limit
        return Sampler(**given)

    def _ask(self, **fields: Any) -> Ask:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        schema = self.response_format.enforced() if self.response_format else None
        return Ask(stops=[stop for stop in stops if stop], schema=schema, **fields)


class JsonSchema(Strict):
    name: str | None = None
    definition: dict[str, Any] | None = Field(None, alias="schema")


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def enforced(self) -> dict[str, Any] | None:
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if self.json_schema is None or self.json_schema.definition is None:
            raise Refusal(400, "response_format has no json_schema.schema.", param="response_format")
        return self.json_schema.definition


class Named(Strict):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]


class Function(Named):
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Strict):
    type: Literal["function"]
    function: Function


class ChosenTool(Strict):
    type: Literal["function"]
    function: Named


class Invocation(Strict):
    name: str
    arguments: str


class ToolCall(Strict):
    id: str | None = None
    type: Literal["function"] = "function"
    function: Invocation


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Several[dict[str, Any]] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Several[ToolCall] | None = None
    tool_call_id: str | None = None


class ChatRequest(Generation):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 16}]}
    )

    messages: Annotated[Several[Message], Field(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    tools: Annotated[Several[Tool], Field(max_length=128)] | None = None
    tool_choice: Literal["auto", "none", "required"] | ChosenTool | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Annotated[str, Field(pattern=r"^[a-z]{1,16}$")] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    functions: Annotated[Any, _refused(": use tools")] = None
    continue_final_message: Annotated[Any, _refused(": use /v1/completions")] = None
    audio: Media = None

    @property
    def longest(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def alternatives(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        return self.top_logprobs or 0 if self.logprobs else None

    def asks(self) -> list[Ask]:
        given = self.model_dump(include={"messages", "tools", "tool_choice", "parallel_tool_calls"}, exclude_none=True)
        effort = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        effort_off = {"enable_thinking": False, "thinking": False} if self.reasoning_effort == "none" else effort
        return [self._ask(**given, template={**effort_off, **(self.chat_template_kwargs or {})})]


class CompletionRequest(Generation):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "Once upon a time", "max_tokens": 16}]})

    prompt: str | Several[int] | Annotated[Several[str | Several[int]], Field(max_length=_MOST_ANSWERS)]
    logprobs: Alternatives | None = None
    echo: bool | None = None
    best_of: int | None = None
    suffix: Annotated[Any, _refused()] = None

    @property
    def longest(self) -> int | None:
        """OpenAI's default is 16 here, and null asks for no limit."""
        return self.max_tokens if "max_tokens" in self.model_fields_set or self.response_format else 16

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    def asks(self) -> list[Ask]:
        if (self.best_of or 1) > (self.n or 1):
            raise _unsupported("best_of", " above n")
        if self.echo and self.logprobs is not None:
            raise _unsupported("echo", " together with logprobs")
        many = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return [self._ask(prompt=prompt) for prompt in (self.prompt if many else [self.prompt])]


class DecisionRequest(Body):
    ANY_MODEL = "jev-latest"
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"state": "Help!", "questions": {"urgent": {"type": "noul"}}}]}
    )

    state: Any
    questions: dict[str, Any]
    assets: Media = None
    images: Media = None
    videos: Media = None

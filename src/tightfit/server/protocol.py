"""The requests of OpenAI's API, and SystemOne's. `unsupported` has the fields that are refused."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar, cast

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, model_validator

from tightfit.config import SamplingParams, thinking_variables
from tightfit.engine.cache_scope import cache_scope
from tightfit.engine.input_processor import Chat
from tightfit.engine.prompt_encoder import Prompt
from tightfit.server.errors import ApiError
from tightfit.server.unsupported import TEXT_ONLY, refuse_unsupported, unsupported

T = TypeVar("T")

_MOST_BIASES, _MOST_ANSWERS = 1024, 128
_MOST_BAD_WORDS, _MOST_BAD_CHARACTERS = 256, 4096
_OTHER_LIMITS = {"max_output_tokens", "max_new_tokens", "n_predict", "num_predict"}
_SAME_NAME = {
    "seed",
    "temperature",
    "top_p",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "min_tokens",
    "logit_bias",
    "stop_token_ids",
    "ignore_eos",
    "bad_words",
    "add_special_tokens",
}


def _few(biases: Any) -> Any:
    """Checked before its entries are, since each bad one would make an error of its own."""
    if isinstance(biases, dict) and len(biases) > _MOST_BIASES:
        raise ValueError(f"it may have at most {_MOST_BIASES} entries")
    return biases


def _short(words: list[str]) -> list[str]:
    if sum(map(len, words)) > _MOST_BAD_CHARACTERS:
        raise ValueError(f"it may have at most {_MOST_BAD_CHARACTERS:,} characters in all")
    return words


def _one_of(spellings: dict[str, T | None]) -> T | None:
    """Returns the value of a setting that has several names. Two that disagree are refused."""
    given = [(name, value) for name, value in spellings.items() if value is not None]
    for name, value in given[1:]:
        if value != given[0][1]:
            raise ApiError(400, f"{given[0][0]} and {name} disagree. Send only one of them.", param=name)
    return given[0][1] if given else None


def _refused(remedy: str = "") -> AfterValidator:
    """For a field that other servers take, and that it would be wrong to ignore."""

    def check(value: object, about: ValidationInfo) -> None:
        if value:
            raise unsupported(about.field_name, remedy)

    return AfterValidator(check)


Media = Annotated[Any, _refused(TEXT_ONLY)]
Several = Annotated[list[T], Field(fail_fast=True)]
Count = Annotated[int, Field(ge=1)]
Length = Count | Literal[-1]  # llama.cpp's clients send -1 for no limit
Repetition = Annotated[float, Field(ge=0.01, le=100)]
Effort = Annotated[str, Field(pattern=r"^[a-z]{1,16}$")]
Schema = dict[str, Any]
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
    cache_salt: str | int | None = None
    user: str | int | None = None
    safety_identifier: str | int | None = None  # OpenAI's newer name for `user`

    def scope(self, api_key: str | None) -> bytes:
        """Returns the scope within which this request's prompt may be reused."""
        labels = self.model_dump(include={"cache_salt", "user", "safety_identifier"}, exclude_none=True)
        return cache_scope(api_key, **labels)


class StreamOptions(Strict):
    include_usage: bool | None = None


class Generation(Body):
    model_config = ConfigDict(extra="allow")

    max_tokens: Length | None = None
    max_completion_tokens: Length | None = None
    max_output_tokens: Length | None = None
    max_new_tokens: Length | None = None
    n_predict: Length | None = None
    num_predict: Length | None = None
    min_tokens: Annotated[int, Field(ge=0)] | None = None
    best_of: int | None = None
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
    repetition_penalty: Repetition | None = None
    repeat_penalty: Repetition | None = None
    repeat_last_n: Annotated[int, Field(ge=-1, lt=1 << 31)] | None = None
    logit_bias: Annotated[Biases, BeforeValidator(_few)] | None = None
    response_format: "ResponseFormat | None" = None
    json_schema: Schema | None = None
    format: Literal["", "json"] | Schema | None = None
    stop_token_ids: Annotated[Several[int], Field(max_length=_MOST_BIASES)] | None = None
    bad_words: Annotated[Several[str], Field(max_length=_MOST_BAD_WORDS), AfterValidator(_short)] | None = None
    add_special_tokens: bool | None = None

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> Self:
        refuse_unsupported(self.model_extra or {})
        if (self.best_of or 1) > (self.n or 1):
            raise unsupported("best_of", " above n")
        if self.min_tokens and self.stop:
            raise unsupported("min_tokens", " together with stop: use stop_token_ids")
        return self

    @property
    def longest(self) -> int | None:
        """The most tokens in an answer. OpenAI's newer name wins over its older one."""
        limits = self.model_dump(include=_OTHER_LIMITS)
        limit: int | None = _one_of({"max_tokens": self.max_completion_tokens or self.max_tokens, **limits})
        return None if limit == -1 else limit

    @property
    @abstractmethod
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens to report for each token, or None for no log-probabilities."""

    @abstractmethod
    def prompts(self) -> Sequence[Prompt | Chat]: ...

    def sampling_params(self) -> SamplingParams:
        """Translates the request for the engine. What it leaves out takes the model's defaults."""
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        schema = self._schema()
        return SamplingParams(
            **self.model_dump(include=_SAME_NAME),
            max_tokens=self.longest,
            top_k=0 if self.top_k == -1 else self.top_k,
            repetition_penalty=_one_of(self.model_dump(include={"repetition_penalty", "repeat_penalty"})),
            repeat_last_n=None if self.repeat_last_n == -1 else self.repeat_last_n,
            stop=None if stops is None else [stop for stop in stops if stop],
            logprobs=self.alternatives,
            response_format=None if schema is None else {"type": "json_schema", "schema": schema},
        )

    def _schema(self) -> Schema | None:
        """Returns the schema that the answer must fit, from wherever the client put it."""
        response = self.response_format or ResponseFormat(type="text")
        schema = _one_of(
            {
                "response_format.json_schema.schema": response.json_schema.definition if response.json_schema else None,
                "response_format.schema": response.definition,
                "json_schema": self.json_schema,
                "format": self.format if isinstance(self.format, dict) else None,
            }
        )
        if schema is None and response.type == "json_schema":
            raise ApiError(400, "response_format has no json_schema.schema.", param="response_format")
        if schema is None and (response.type == "json_object" or self.format == "json"):
            return {"type": "object"}
        return schema


class JsonSchema(Strict):
    name: str | None = None
    definition: Schema | None = Field(default=None, alias="schema")


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    definition: Schema | None = Field(default=None, alias="schema")


class ReasoningBody(Strict):
    """How OpenRouter and ollama ask for reasoning."""

    effort: Effort | None = None
    enabled: bool | None = None
    max_tokens: Annotated[Any, _refused(" in reasoning: use its effort")] = None
    exclude: Annotated[Any, _refused(" in reasoning")] = None


class ThinkingBody(Strict):
    """How DeepSeek, Kimi and GLM ask for it."""

    type: Literal["enabled", "disabled"]
    budget_tokens: Annotated[Any, _refused(": use reasoning_effort")] = None


class Named(Strict):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]


class Function(Named):
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class ToolBody(Strict):
    type: Literal["function"]
    function: Function


class ChosenTool(Strict):
    type: Literal["function"]
    function: Named


class FunctionCallBody(Strict):
    name: str
    arguments: str


class ToolCallBody(Strict):
    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCallBody


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Several[dict[str, Any]] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Several[ToolCallBody] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    thinking: str | None = None
    function_call: Annotated[Any, _refused(": use tool_calls")] = None
    images: Media = None
    audio: Media = None

    def as_dict(self) -> dict[str, Any]:
        """Returns the message as templates take it, with one name for its reasoning."""
        names = {"reasoning_content", "reasoning", "thinking"}
        reasoning = _one_of({name: text or None for name, text in self.model_dump(include=names).items()})
        message = self.model_dump(exclude={"reasoning", "thinking"}, exclude_none=True)
        return message | {"reasoning_content": reasoning} if reasoning else message


class ChatRequest(Generation):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 16}]}
    )

    messages: Annotated[Several[Message], Field(min_length=1)]
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    tools: Annotated[Several[ToolBody], Field(max_length=128)] | None = None
    tool_choice: Literal["auto", "none", "required"] | ChosenTool | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Effort | None = None
    reasoning: ReasoningBody | None = None
    thinking: ThinkingBody | None = None
    think: bool | Effort | None = None
    enable_thinking: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    documents: Several[dict[str, Any]] | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    @property
    def alternatives(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        return self.top_logprobs or 0 if self.logprobs else None

    def prompts(self) -> Sequence[Prompt | Chat]:
        return [Chat([message.as_dict() for message in self.messages])]

    def sampling_params(self) -> SamplingParams:
        if self.add_special_tokens:
            raise unsupported("add_special_tokens", " in a chat: the template writes those that the model expects")
        no_new_turn = None if self.add_generation_prompt is None else not self.add_generation_prompt
        continues = _one_of(
            {"continue_final_message": self.continue_final_message, "add_generation_prompt": no_new_turn}
        )
        variables = self._reasoning_variables() | (self.chat_template_kwargs or {})
        if self.documents:
            variables["documents"] = self.documents
        given = self.model_dump(include={"tools", "tool_choice", "parallel_tool_calls"}, exclude_none=True)
        return replace(
            super().sampling_params(), chat_template_kwargs=variables, continue_final_message=continues, **given
        )

    def _reasoning_variables(self) -> dict[str, Any]:
        """Turns each client's way to ask for more or less reasoning into the variables that templates read."""
        reasoning = self.reasoning or ReasoningBody()
        effort = _one_of(
            {
                "reasoning_effort": self.reasoning_effort,
                "reasoning.effort": reasoning.effort,
                "think": self.think if isinstance(self.think, str) else None,
            }
        )
        enabled = _one_of(
            {
                "reasoning_effort": False if effort == "none" else None,
                "reasoning.enabled": reasoning.enabled,
                "thinking": self.thinking.type == "enabled" if self.thinking else None,
                "think": self.think if isinstance(self.think, bool) else None,
                "enable_thinking": self.enable_thinking,
            }
        )
        variables: dict[str, Any] = {} if enabled is None else thinking_variables(enabled=enabled)
        return variables if effort in (None, "none") else variables | {"reasoning_effort": effort}


class CompletionRequest(Generation):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "Once upon a time", "max_tokens": 16}]})

    prompt: str | Several[int] | Annotated[Several[str | Several[int]], Field(max_length=_MOST_ANSWERS)]
    logprobs: Alternatives | None = None
    echo: bool | None = None

    @property
    def longest(self) -> int | None:
        """OpenAI's default is 16 here, and null asks for no limit."""
        limited = not self.model_fields_set.isdisjoint({"max_tokens", "max_completion_tokens", *_OTHER_LIMITS})
        return super().longest if limited or self.response_format or self._schema() is not None else 16

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    def prompts(self) -> Sequence[Prompt | Chat]:
        if self.echo and self.logprobs is not None:
            raise unsupported("echo", " together with logprobs")
        many = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return cast(Sequence[Prompt], self.prompt if many else [self.prompt])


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

"""The request bodies of OpenAI's API and of SystemOne's, as pydantic models. `unsupported` lists the refused fields."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar, cast

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, model_validator

from tightfit.config import SamplingParams, thinking_variables
from tightfit.engine.input_processor import Chat
from tightfit.engine.prefix_cache_scope import cache_scope
from tightfit.engine.prompt_encoder import Prompt
from tightfit.engine.request_memory import estimate_parsing_bytes, max_parsing_bytes
from tightfit.server.errors import ApiError
from tightfit.server.unsupported_fields import TEXT_ONLY, refuse_unsupported, unsupported_error

T = TypeVar("T")

_MAX_LISTED_TOKENS = 1024
_MAX_CHOICES = 128
_MAX_BAD_WORDS = 256
_MAX_BAD_WORD_CHARACTERS = 4096
_DEFAULT_COMPLETION_TOKENS = 16
_ALL_TOKENS = 1 << 31  # as `repeat_last_n`, where None would take the model's default
_MAX_TOKENS_ALIASES = {"max_output_tokens", "max_new_tokens", "n_predict", "num_predict"}
_REASONING_BUDGET_ALIASES = {
    "reasoning_budget",
    "reasoning_budget_tokens",
    "thinking_budget_tokens",
    "thinking_token_budget",
}
# The fields that have the same name and meaning in `SamplingParams`.
_SAMPLING_FIELDS = {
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


def _check_bias_count(biases: Any) -> Any:
    """Limits the size of `logit_bias` before its entries are validated, since each bad one makes its own error."""
    if isinstance(biases, dict) and len(biases) > _MAX_LISTED_TOKENS:
        raise ValueError(f"it may have at most {_MAX_LISTED_TOKENS} entries")
    return biases


def _check_bad_words_length(words: list[str]) -> list[str]:
    if sum(map(len, words)) > _MAX_BAD_WORD_CHARACTERS:
        raise ValueError(f"it may have at most {_MAX_BAD_WORD_CHARACTERS:,} characters in all")
    return words


def _resolve_aliases(values_by_name: dict[str, T | None]) -> T | None:
    """Returns the value of a setting that has several names. Two that disagree are refused."""
    given = [(name, value) for name, value in values_by_name.items() if value is not None]
    if not given:
        return None
    first_name, first_value = given[0]
    for name, value in given[1:]:
        if value != first_value:
            raise ApiError(400, f"{first_name} and {name} disagree. Send only one of them.", param=name)
    return first_value


def _refuse_if_set(remedy: str = "") -> AfterValidator:
    """Returns a validator that refuses a field which other servers take, and which it would be wrong to ignore."""

    def check(value: object, info: ValidationInfo) -> None:
        if value:
            raise unsupported_error(info.field_name, remedy)

    return AfterValidator(check)


UnsupportedMedia = Annotated[Any, _refuse_if_set(TEXT_ONLY)]
FailFastList = Annotated[list[T], Field(fail_fast=True)]  # stops at the first bad item, to bound the errors' memory
PositiveCount = Annotated[int, Field(ge=1)]
TokenLimit = PositiveCount | Literal[-1]  # llama.cpp's clients send -1 for no limit
RepetitionPenalty = Annotated[float, Field(ge=0.01, le=100)]
ReasoningEffort = Annotated[str, Field(pattern=r"^[a-z]{1,16}$")]
ReasoningTokens = Annotated[int, Field(ge=-1)]
Schema = dict[str, Any]
TopLogprobCount = Annotated[int, Field(ge=0, le=20)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Probability = Annotated[float, Field(ge=0, le=1)]
StopString = Annotated[str, Field(max_length=256)]
LogitBias = dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]]


class StrictModel(BaseModel):
    """A model that converts no types, and takes neither NaN nor infinity."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class BaseRequest(StrictModel):
    """The fields that every route takes."""

    DEFAULT_MODEL: ClassVar[str | None] = None
    """The model name that a client sends when its user has given none. It is always accepted."""

    model: str | None = None
    cache_salt: str | int | None = None
    user: str | int | None = None
    safety_identifier: str | int | None = None  # OpenAI's newer name for `user`

    @classmethod
    def parsing_bytes(cls, body: bytes | bytearray, *, context: int) -> tuple[int, int]:
        """Returns the most memory that a body takes until it is in the queue, and the limit on that."""
        return estimate_parsing_bytes(body, context=context), max_parsing_bytes(context)

    @classmethod
    def from_json(cls, body: bytes | bytearray) -> Self:
        return cls.model_validate_json(body)

    def cache_scope(self, api_key: str | None) -> bytes:
        """Returns the prefix cache's scope for this request. Only requests of one scope reuse each other's prompts."""
        labels = self.model_dump(include={"cache_salt", "user", "safety_identifier"}, exclude_none=True)
        return cache_scope(api_key, **labels)


class StreamOptions(StrictModel):
    """The options of a streamed response."""

    include_usage: bool | None = None


class JsonSchemaResponseFormat(StrictModel):
    """OpenAI's wrapper around the schema of a response format."""

    name: str | None = None
    definition: Schema | None = Field(default=None, alias="schema")


class ResponseFormat(StrictModel):
    """The format that the generated text must have. Some clients put the schema here, without its wrapper."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaResponseFormat | None = None
    definition: Schema | None = Field(default=None, alias="schema")


class GenerationRequest(BaseRequest):
    """The fields that chat completions and completions share, with the names that other servers give them."""

    model_config = ConfigDict(extra="allow")

    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    max_output_tokens: TokenLimit | None = None
    max_new_tokens: TokenLimit | None = None
    n_predict: TokenLimit | None = None
    num_predict: TokenLimit | None = None
    min_tokens: Annotated[int, Field(ge=0)] | None = None
    best_of: int | None = None
    n: Annotated[PositiveCount, Field(le=_MAX_CHOICES)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    return_progress: bool | None = None
    stop: StopString | Annotated[FailFastList[StopString], Field(max_length=16)] | None = None
    ignore_eos: bool | None = None
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    top_p: Probability | None = None
    min_p: Probability | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: RepetitionPenalty | None = None
    repeat_penalty: RepetitionPenalty | None = None
    repeat_last_n: Annotated[int, Field(ge=-1, lt=1 << 31)] | None = None
    logit_bias: Annotated[LogitBias, BeforeValidator(_check_bias_count)] | None = None
    response_format: ResponseFormat | None = None
    json_schema: Schema | None = None
    format: Literal["", "json"] | Schema | None = None
    stop_token_ids: Annotated[FailFastList[int], Field(max_length=_MAX_LISTED_TOKENS)] | None = None
    bad_words: (
        Annotated[FailFastList[str], Field(max_length=_MAX_BAD_WORDS), AfterValidator(_check_bad_words_length)] | None
    ) = None
    add_special_tokens: bool | None = None

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> Self:
        refuse_unsupported(self.model_extra or {})
        if (self.best_of or 1) > (self.n or 1):
            raise unsupported_error("best_of", " above n")
        if self.min_tokens and self.stop:
            raise unsupported_error("min_tokens", " together with stop: use stop_token_ids")
        return self

    @property
    def token_limit(self) -> int | None:
        """The most tokens to generate for a choice, or None for no limit. OpenAI's newer name wins over the older."""
        aliases = self.model_dump(include=_MAX_TOKENS_ALIASES)
        limit: int | None = _resolve_aliases({"max_tokens": self.max_completion_tokens or self.max_tokens, **aliases})
        return None if limit == -1 else limit

    @property
    @abstractmethod
    def num_top_logprobs(self) -> int | None:
        """How many of the likeliest tokens to report for each token, or None for no logprobs."""

    @abstractmethod
    def prompts(self) -> Sequence[Prompt | Chat]:
        """Returns the prompts, each of which gets `n` choices."""

    def sampling_params(self) -> SamplingParams:
        """Translates the request for the engine. What it leaves out takes the model's defaults."""
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        schema = self._response_schema()
        return SamplingParams(
            **self.model_dump(include=_SAMPLING_FIELDS),
            max_tokens=1 if self.token_limit == 0 else self.token_limit,  # the task is told not to generate
            top_k=0 if self.top_k == -1 else self.top_k,
            repetition_penalty=_resolve_aliases(self.model_dump(include={"repetition_penalty", "repeat_penalty"})),
            repeat_last_n=_ALL_TOKENS if self.repeat_last_n == -1 else self.repeat_last_n,
            stop=None if stops is None else [stop for stop in stops if stop],
            logprobs=self.num_top_logprobs,
            response_format=None if schema is None else {"type": "json_schema", "schema": schema},
        )

    def _response_schema(self) -> Schema | None:
        """Returns the schema that the answer must fit, from wherever the client put it."""
        response_format = self.response_format or ResponseFormat(type="text")
        wrapper = response_format.json_schema
        schema = _resolve_aliases(
            {
                "response_format.json_schema.schema": wrapper.definition if wrapper else None,
                "response_format.schema": response_format.definition,
                "json_schema": self.json_schema,
                "format": self.format if isinstance(self.format, dict) else None,
            }
        )
        if schema is None and response_format.type == "json_schema":
            raise ApiError(400, "response_format has no json_schema.schema.", param="response_format")
        if schema is None and (response_format.type == "json_object" or self.format == "json"):
            return {"type": "object"}
        return schema


class ReasoningParam(StrictModel):
    """The `reasoning` field, with which clients of OpenRouter and ollama ask for reasoning."""

    effort: ReasoningEffort | None = None
    enabled: bool | None = None
    max_tokens: ReasoningTokens | None = None
    exclude: Annotated[Any, _refuse_if_set(" in reasoning")] = None


class ThinkingParam(StrictModel):
    """The `thinking` field, with which clients of DeepSeek, Kimi and GLM ask for reasoning."""

    type: Literal["enabled", "disabled"]
    budget_tokens: ReasoningTokens | None = None


class NamedFunction(StrictModel):
    """The name of a function that the model may call."""

    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]


class FunctionDefinition(NamedFunction):
    """A function that the model may call, with the JSON schema of its parameters."""

    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class ToolParam(StrictModel):
    """An entry of `tools`."""

    type: Literal["function"]
    function: FunctionDefinition


class NamedToolChoice(StrictModel):
    """A `tool_choice` that makes the model call one function."""

    type: Literal["function"]
    function: NamedFunction


class FunctionCallParam(StrictModel):
    """The function that an earlier message called, with its arguments as JSON text."""

    name: str
    arguments: str


class ToolCallParam(StrictModel):
    """A tool call in an earlier message of the assistant's."""

    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCallParam


class ChatMessageParam(StrictModel):
    """One message of a conversation."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | FailFastList[dict[str, Any]] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: FailFastList[ToolCallParam] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    thinking: str | None = None
    function_call: Annotated[Any, _refuse_if_set(": use tool_calls")] = None
    images: UnsupportedMedia = None
    audio: UnsupportedMedia = None

    def as_dict(self) -> dict[str, Any]:
        """Returns the message as templates take it, with one name for its reasoning."""
        reasoning = _resolve_aliases(
            {
                "reasoning_content": self.reasoning_content or None,
                "reasoning": self.reasoning or None,
                "thinking": self.thinking or None,
            }
        )
        message = self.model_dump(exclude={"reasoning", "thinking"}, exclude_none=True)
        if reasoning:
            message["reasoning_content"] = reasoning
        return message


class ChatCompletionRequest(GenerationRequest):
    """A request to `/v1/chat/completions`."""

    model_config = ConfigDict(
        json_schema_extra={"examples": [{"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 16}]}
    )

    messages: Annotated[FailFastList[ChatMessageParam], Field(min_length=1)]
    logprobs: bool | None = None
    top_logprobs: TopLogprobCount | None = None
    tools: Annotated[FailFastList[ToolParam], Field(max_length=128)] | None = None
    tool_choice: Literal["auto", "none", "required"] | NamedToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: ReasoningEffort | None = None
    reasoning: ReasoningParam | None = None
    thinking: ThinkingParam | None = None
    think: bool | ReasoningEffort | None = None
    enable_thinking: bool | None = None
    reasoning_budget: ReasoningTokens | None = None
    reasoning_budget_tokens: ReasoningTokens | None = None
    thinking_budget_tokens: ReasoningTokens | None = None
    thinking_token_budget: ReasoningTokens | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    documents: FailFastList[dict[str, Any]] | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    @property
    def num_top_logprobs(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        if not self.logprobs:
            return None
        return self.top_logprobs or 0

    def prompts(self) -> Sequence[Prompt | Chat]:
        return [Chat([message.as_dict() for message in self.messages])]

    def sampling_params(self) -> SamplingParams:
        if self.add_special_tokens:
            raise unsupported_error(
                "add_special_tokens", " in a chat: the template writes those that the model expects"
            )
        no_new_turn = None if self.add_generation_prompt is None else not self.add_generation_prompt
        continues = _resolve_aliases(
            {"continue_final_message": self.continue_final_message, "add_generation_prompt": no_new_turn}
        )
        variables = self._reasoning_variables() | (self.chat_template_kwargs or {})
        if self.documents:
            variables["documents"] = self.documents
        tool_fields = self.model_dump(include={"tools", "tool_choice", "parallel_tool_calls"}, exclude_none=True)
        return replace(
            super().sampling_params(),
            chat_template_kwargs=variables,
            continue_final_message=continues,
            reasoning_budget=self._reasoning_budget(),
            **tool_fields,
        )

    def _reasoning_budget(self) -> int | None:
        budgets: dict[str, int | None] = self.model_dump(include=_REASONING_BUDGET_ALIASES)
        budgets["reasoning.max_tokens"] = self.reasoning.max_tokens if self.reasoning else None
        budgets["thinking.budget_tokens"] = self.thinking.budget_tokens if self.thinking else None
        return _resolve_aliases(budgets)

    def _reasoning_variables(self) -> dict[str, Any]:
        """Turns each client's way to ask for more or less reasoning into the variables that templates read."""
        reasoning = self.reasoning or ReasoningParam()
        effort = _resolve_aliases(
            {
                "reasoning_effort": self.reasoning_effort,
                "reasoning.effort": reasoning.effort,
                "think": self.think if isinstance(self.think, str) else None,
            }
        )
        enabled = _resolve_aliases(
            {
                "reasoning_effort": False if effort == "none" else None,
                "reasoning.enabled": reasoning.enabled,
                "thinking": self.thinking.type == "enabled" if self.thinking else None,
                "think": self.think if isinstance(self.think, bool) else None,
                "enable_thinking": self.enable_thinking,
            }
        )
        variables: dict[str, Any] = {} if enabled is None else thinking_variables(enabled=enabled)
        if effort in (None, "none"):
            return variables
        return variables | {"reasoning_effort": effort}


class CompletionRequest(GenerationRequest):
    """A request to `/v1/completions`."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "Once upon a time", "max_tokens": 16}]})

    prompt: str | FailFastList[int] | Annotated[FailFastList[str | FailFastList[int]], Field(max_length=_MAX_CHOICES)]
    max_tokens: Annotated[int, Field(ge=-1)] | None = None  # 0 only echoes or scores the prompt
    logprobs: TopLogprobCount | None = None
    echo: bool | None = None

    @property
    def scores_prompt(self) -> bool:
        return bool(self.echo) and self.logprobs is not None

    @property
    def token_limit(self) -> int | None:
        """OpenAI's default is 16 on this route, and null asks for no limit. Structured output has no default limit."""
        names_a_limit = not self.model_fields_set.isdisjoint(
            {"max_tokens", "max_completion_tokens", *_MAX_TOKENS_ALIASES}
        )
        if names_a_limit or self.response_format or self._response_schema() is not None:
            return super().token_limit
        return _DEFAULT_COMPLETION_TOKENS

    @property
    def num_top_logprobs(self) -> int | None:
        return self.logprobs

    def prompts(self) -> Sequence[Prompt]:
        is_batch = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return cast(Sequence[Prompt], self.prompt if is_batch else [self.prompt])


class DecisionRequest(BaseRequest):
    """A request to `/v1/systemone`: typed questions about one state."""

    DEFAULT_MODEL = "jev-latest"
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"state": "Help!", "questions": {"urgent": {"type": "noul"}}}]}
    )

    state: Any
    questions: dict[str, Any]
    assets: UnsupportedMedia = None
    images: UnsupportedMedia = None
    videos: UnsupportedMedia = None

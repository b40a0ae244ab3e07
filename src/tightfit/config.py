"""The options of a model (`EngineConfig`) and of a request (`SamplingParams`).

The keywords of `tightfit.load`, the options of `Model.chat` and the command line's flags all derive from these fields.
This module imports no numpy, so that `--help` is quick.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Real
from typing import Any, Literal, NamedTuple, Self

from tightfit.errors import TightfitError, check_integer

PathOrRepo = str | os.PathLike[str]
Json = Mapping[str, Any]
FlagType = Literal["text", "integer", "number", "switch", "texts", "json"]

MODEL = "Model"
MEMORY = "Memory"
KV_CACHE = "KV cache"
HARDWARE = "Hardware"
SAMPLING = "Sampling"
CHAT = "Tools, schemas and reasoning"

MAX_LOGPROBS = 20
RANDOM_SEED = -1
NO_LIMIT = -1


class Flag(NamedTuple):
    """How a field appears on the command line."""

    group: str
    type: FlagType
    metavar: str | None
    help: str


def _option(group: str, type: FlagType, metavar: str | None, help: str) -> Any:
    """Declares a field that defaults to None and has a flag of the same name."""
    return field(default=None, metadata={"flag": Flag(group, type, metavar, help)})


def flags_of(options: type) -> dict[str, Flag]:
    """Returns the flags of `EngineConfig` or `SamplingParams`, by their fields' names."""
    return {each.name: each.metadata["flag"] for each in fields(options) if "flag" in each.metadata}


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """Which model to open, and with what memory and hardware. None always means the default."""

    model: PathOrRepo = ""
    """A folder, a GGUF file, an id on the Hugging Face Hub, `REPO:TYPE` or `ollama:NAME`."""

    revision: str | None = _option(MODEL, "text", "NAME", "A branch, tag or commit on the Hub.")
    subfolder: str | None = _option(MODEL, "text", "PATH", "Where the checkpoint is inside MODEL.")
    adapter: PathOrRepo | None = _option(
        MODEL, "text", "LORA", "A LoRA in PEFT's format: its folder or Hub id, or none if the weights include it."
    )
    draft: PathOrRepo | None = _option(
        MODEL,
        "text",
        "MODEL|lookup|mtp|none",
        "Speculative decoding, with a small model, with n-grams from the context, or with the checkpoint's own "
        "multi-token-prediction head. It changes no token. By default, lookup if the dense weights stream.",
    )
    sticky_experts: float | None = _option(
        MODEL,
        "number",
        "MARGIN",
        "Read fewer experts from disk: prefer those that the text has used lately, if they score within this margin "
        "of the router's choice. Try 0.35. It changes the answer, and `eval` measures by how much.",
    )
    chat_template: str | os.PathLike[str] | None = _option(
        MODEL, "text", "FILE|JINJA", "A chat template to use in place of the model's own."
    )
    generation_config: str | None = _option(
        MODEL,
        "text",
        "auto|none",
        "Whether the model's own files set the sampling defaults.  [default: auto]",
    )

    memory: int | str | None = _option(
        MEMORY, "text", "SIZE", "The most memory to use, such as 600MB or 2GiB.  [default: 80% of what is available]"
    )
    context: int | None = _option(
        MEMORY, "integer", "TOKENS", "The most tokens in a prompt and its answer.  [default: the model's limit]"
    )
    disk: int | str | None = _option(
        MEMORY, "text", "SIZE", "Fetch only what is used of a Hub model, into a disk cache of at most this size."
    )
    prompt_cache: int | str | None = _option(
        MEMORY, "text", "SIZE", "Keep computed prompts on disk for later runs, in private files of at most this size."
    )

    kv: str | None = _option(
        KV_CACHE,
        "text",
        "CODEC",
        "Compress the KV cache: affine4, rotated3, int8, KEYS/VALUES, auto.  [default: exact]",
    )
    kv_limit: int | None = _option(KV_CACHE, "integer", "TOKENS", "Hold the cache to this size, however long the text.")
    kv_policy: str | None = _option(
        KV_CACHE, "text", "window|salient|spectral", "What a limit keeps of older tokens.  [default: window]"
    )
    kv_window: int | None = _option(KV_CACHE, "integer", "TOKENS", "The newest tokens, which a limit keeps exact.")
    kv_bands: int | None = _option(KV_CACHE, "integer", "N", "The bands that spectral merges older tokens into.")

    threads: int | None = _option(HARDWARE, "integer", "N", "Threads for arithmetic.  [default: one for each core]")
    device: str | None = _option(
        HARDWARE,
        "text",
        "cpu|cuda|cuda:N|mps",
        "Where to compute. The GPU path has not run on real hardware.  [default: cpu]",
    )
    gpu_memory: int | str | None = _option(
        HARDWARE, "text", "SIZE", "The most of the GPU's memory to use.  [default: what is free]"
    )
    cluster: str | None = _option(
        HARDWARE, "text", "ADDRESS", "Run the layers elsewhere: a head's address, a relay's URL, or local:3."
    )

    def __post_init__(self) -> None:
        if self.context is not None:
            check_integer("context", self.context, 1)
        if self.sticky_experts is not None:
            _check_sticky_margin(self.sticky_experts)
        if self.prompt_cache is not None and self.cluster is not None:
            raise TightfitError("--prompt-cache does not work with --cluster, whose nodes hold the KV cache. Use one.")
        if self._generation_config_mode not in ("auto", "none"):
            raise TightfitError(f"generation_config must be auto or none, not {self.generation_config!r:.40}.")

    @property
    def uses_generation_config(self) -> bool:
        return self._generation_config_mode == "auto"

    def with_exact_kv(self) -> Self:
        """Returns this config without its options for the KV cache."""
        return self._without(KV_CACHE)

    def for_reference(self, model: PathOrRepo) -> Self:
        """Returns the config of a second model that runs on the same hardware, with an exact KV cache."""
        return replace(self._without(MODEL).with_exact_kv(), model=model)

    def _without(self, group: str) -> Self:
        cleared: dict[str, Any] = {name: None for name, flag in flags_of(EngineConfig).items() if flag.group == group}
        return replace(self, **cleared)

    @property
    def _generation_config_mode(self) -> str:
        return "auto" if self.generation_config is None else str(self.generation_config).strip().lower()


_RANGES = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
}
_LEAST_INTEGERS = {"max_tokens": 1, "min_tokens": 0, "top_k": 0, "repeat_last_n": 0, "reasoning_budget": NO_LIMIT}
_MAX_BIAS = 100


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to answer one request. An option that is None takes the model's default, or else tightfit's."""

    max_tokens: int | None = _option(SAMPLING, "integer", "N", "End the answer after this many tokens.")
    min_tokens: int | None = _option(SAMPLING, "integer", "N", "Allow no end token before this many tokens.")
    temperature: float | None = _option(
        SAMPLING, "number", "T", "0 always takes the likeliest token.  [default: the model's, or 0.7]"
    )
    top_k: int | None = _option(SAMPLING, "integer", "K", "Sample from the K likeliest tokens.")
    top_p: float | None = _option(SAMPLING, "number", "P", "Sample from the likeliest tokens that add up to P.")
    min_p: float | None = _option(SAMPLING, "number", "P", "Skip tokens under P times as likely as the best.")
    seed: int | None = _option(SAMPLING, "integer", "N", "The same seed gives the same answer.")
    repetition_penalty: float | None = _option(SAMPLING, "number", "R", "Above 1, tokens seen before are less likely.")
    repeat_last_n: int | None = None
    """How many of the latest tokens `repetition_penalty` looks at. None means all."""
    presence_penalty: float | None = _option(
        SAMPLING, "number", "P", "Subtracted from the logit of each token that the answer has."
    )
    frequency_penalty: float | None = _option(
        SAMPLING, "number", "P", "Subtracted from a token's logit for each time that the answer has it."
    )
    logit_bias: Mapping[int, float] | Mapping[str, float] | None = _option(
        SAMPLING, "json", "JSON", 'Added to the logits of token ids, as in {"42": -100}.'
    )
    bad_words: Sequence[str] | None = _option(SAMPLING, "texts", "TEXT", "Never write this word. May be repeated.")
    stop: str | Sequence[str] | None = _option(
        SAMPLING, "texts", "TEXT", "End the answer at this text. May be repeated."
    )
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool | None = _option(SAMPLING, "switch", None, "Go on past the model's end token.")
    logprobs: int | None = _option(
        SAMPLING, "integer", "N", "Report each token's log-probability, and the N likeliest tokens in its place."
    )
    add_special_tokens: bool | None = None
    """False leaves out the tokens that the model expects at the start of a plain prompt."""

    tools: Sequence[Json] | None = _option(
        CHAT, "json", "FILE|JSON", "The tools that the model may call, as a list in OpenAI's format."
    )
    tool_choice: str | Json | None = _option(
        CHAT, "text", "auto|none|required", "Whether the model must call a tool.  [default: auto]"
    )
    parallel_tool_calls: bool | None = None
    response_format: Json | None = _option(
        CHAT, "json", "FILE|JSON", "A JSON schema that the answer must fit, bare or as OpenAI's response_format."
    )
    reasoning_effort: str | None = _option(
        CHAT, "text", "none|low|medium|high", "How long a reasoning model thinks.  [default: the model's]"
    )
    reasoning_budget: int | None = _option(
        CHAT, "integer", "TOKENS", "End the reasoning after this many tokens, and go on to the answer. -1 is no limit."
    )
    chat_template_kwargs: Json | None = _option(
        CHAT, "json", "FILE|JSON", 'Variables for the chat template, such as {"enable_thinking": false}.'
    )
    continue_final_message: bool | None = None
    """By default, a last message of the assistant's is continued unless it calls a tool."""

    def __post_init__(self) -> None:
        for name, least in _LEAST_INTEGERS.items():
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), least)
        for name, (low, high) in _RANGES.items():
            if getattr(self, name) is not None:
                _check_number(name, getattr(self, name), low, high)
        if self.seed is not None:
            check_integer("seed", self.seed, -(1 << 63), (1 << 64) - 1)
        if self.top_logprobs is not None:
            check_integer("logprobs", self.top_logprobs, 0, MAX_LOGPROBS)
        if not all(isinstance(text, str) and text for text in self.stop_strings or ()):
            raise TightfitError("stop must be text that is not empty, or a list of such.")
        if self.min_tokens and self.stop:
            raise TightfitError("min_tokens cannot be kept together with stop. Use stop_token_ids.")
        self._check_containers()

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """Builds it from a caller's keywords, and names any that does not exist."""
        names = [each.name for each in fields(cls)]
        if unknown := options.keys() - set(names):
            raise TightfitError(f"There is no option {min(unknown)}. There are: {', '.join(names)}.")
        return cls(**options)

    @property
    def stop_strings(self) -> Sequence[str] | None:
        """`stop` as a list. None means the model's own stop strings."""
        if self.stop is None or isinstance(self.stop, list | tuple):
            return self.stop
        return [self.stop]  # type: ignore[list-item]

    @property
    def top_logprobs(self) -> int | None:
        """How many alternatives to report for each token, or None for no log-probabilities. True asks for none."""
        if isinstance(self.logprobs, bool):
            return 0 if self.logprobs else None
        return self.logprobs

    @property
    def biases(self) -> dict[int, float]:
        """`logit_bias` with integer keys. JSON has them as text."""
        return {int(token_id): bias for token_id, bias in (self.logit_bias or {}).items()}

    @property
    def schema(self) -> Json | None:
        """The JSON schema that `response_format` asks for, if any."""
        response_format = self.response_format
        if response_format is None or response_format.get("type") == "text":
            return None
        if response_format.get("type") not in ("json_object", "json_schema"):
            return response_format
        wrapper = response_format.get("json_schema")
        schema = (wrapper if isinstance(wrapper, Mapping) else response_format).get("schema")
        if isinstance(schema, Mapping):
            return schema
        if response_format["type"] == "json_schema":
            raise TightfitError("response_format has no json_schema.schema.")
        return {"type": "object"}

    @property
    def template_variables(self) -> dict[str, Any]:
        """The chat template's variables: those for `reasoning_effort`, and then `chat_template_kwargs`."""
        variables: dict[str, Any] = {}
        effort = (self.reasoning_effort or "").strip().lower()
        if effort == "none":
            variables = thinking_variables(enabled=False)
        elif effort:
            variables = {"reasoning_effort": effort}
        return variables | dict(self.chat_template_kwargs or {})

    def with_chat_defaults(self, defaults: "SamplingParams") -> Self:
        """Returns these options with the `reasoning_budget` and the template's variables of `defaults`, unless set.

        Asking for an effort also turns on reasoning that the defaults turn off.
        """
        variables = defaults.template_variables
        if "reasoning_effort" in self.template_variables:
            variables |= {name: True for name in thinking_variables(enabled=True) if name in variables}
        return replace(
            self,
            reasoning_budget=defaults.reasoning_budget if self.reasoning_budget is None else self.reasoning_budget,
            chat_template_kwargs=variables | self.template_variables,
        )

    def _check_containers(self) -> None:
        for name in ("logit_bias", "response_format", "chat_template_kwargs"):
            if not isinstance(getattr(self, name), Mapping | None):
                raise TightfitError(f"{name} must be a JSON object, not {getattr(self, name)!r:.60}.")
        for name in ("tools", "bad_words", "stop_token_ids"):
            if not isinstance(getattr(self, name), list | tuple | None):
                raise TightfitError(f"{name} must be a list, not {getattr(self, name)!r:.60}.")
        if not all(isinstance(word, str) for word in self.bad_words or ()):
            raise TightfitError("bad_words must be a list of texts.")
        if not isinstance(self.reasoning_effort, str | None):
            raise TightfitError(f"reasoning_effort must be a word such as low, not {self.reasoning_effort!r:.60}.")
        for token_id, bias in (self.logit_bias or {}).items():
            if not str(token_id).isdecimal():
                raise TightfitError(f"The keys of logit_bias must be token ids, not {token_id!r:.60}.")
            _check_number("A bias in logit_bias", bias, -_MAX_BIAS, _MAX_BIAS)


def thinking_variables(*, enabled: bool) -> dict[str, Any]:
    """Returns the variables by which chat templates switch reasoning on and off."""
    return {"enable_thinking": enabled, "thinking": enabled}


def _check_sticky_margin(margin: object) -> None:
    if isinstance(margin, bool) or not isinstance(margin, Real) or not 0 < float(margin) <= 1:
        raise TightfitError(
            f"--sticky-experts takes a margin above 0 and up to 1, such as 0.35, and not {margin!r:.40}. "
            "Leave it out for the model's own routing."
        )


def _check_number(name: str, value: object, low: float, high: float) -> None:
    if not isinstance(value, Real) or not low <= float(value) <= high:
        raise TightfitError(f"{name} must be a number from {low} to {high}, not {value!r}.")

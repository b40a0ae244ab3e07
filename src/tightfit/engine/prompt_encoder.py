"""Turns a user's text, token ids or messages into checked token ids that fit the context."""

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from types import MappingProxyType
from typing import Any

from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.checkpoint.config import Config
from tightfit.engine.generation_config import GenerationConfig, find_generation_settings
from tightfit.errors import TightfitError, check_integer
from tightfit.kv.eviction import KVLimit
from tightfit.memory.workload import TEXT_BYTES_PER_TOKEN
from tightfit.runtime.sampler import Sampler
from tightfit.text.chat_renderer import ChatRenderer, leading_system_messages, parse_messages
from tightfit.text.chat_template import ChatTemplate, Message, normalize_messages
from tightfit.text.gguf.settings import find_stop_ids
from tightfit.text.structured_output import GrammarCompiler
from tightfit.text.tokenizer import Tokenizer
from tightfit.text.tokenizer_files import describe_vocabulary
from tightfit.text.tools import Tool

Prompt = str | Sequence[int]
TemplateVariables = Mapping[str, Any]

_NO_VARIABLES: TemplateVariables = MappingProxyType({})
# Two ways in which a conversation goes on. Some templates keep earlier reasoning after a tool's result, but drop it
# after a user's message.
_NEXT_TURN: list[Message] = [{"role": "assistant", "content": "A"}, {"role": "user", "content": "B"}]
_NEXT_TOOL_CALL: list[Message] = [
    {"role": "assistant", "tool_calls": [{"id": "C", "function": {"name": "D"}}]},
    {"role": "tool", "tool_call_id": "C", "content": "E"},
]
_MIN_SNAPSHOT_TOKENS = 16
_FREE_TEXT_BYTES = 8192  # so little text can be encoded at any budget
# An estimated count of tokens may be too high by this share, and by this many more.
_ESTIMATE_ERROR_PERCENT = 1
_ESTIMATE_ERROR_TOKENS = 100
_TOO_LONG_REMEDY = "Shorten the prompt, or use a larger --context if the model allows one."


class ContextLengthError(TightfitError):
    """A prompt does not fit the context."""


class PromptEncoder:
    """A model's tokenizer, chat template, stop tokens and sampling defaults.

    The memory for encoding is planned by the context. So each method that takes a `context` refuses a text that is too
    long for it before that memory is spent.
    """

    def __init__(self, checkpoint: Checkpoint, vocab_size: int, use_generation_config: bool = True) -> None:
        self._model_name = checkpoint.source.name
        self._vocabulary_name = describe_vocabulary(checkpoint)
        self._modelfile = checkpoint.modelfile
        self._renderers: dict[ChatTemplate, ChatRenderer] = {}
        self.vocab_size = vocab_size
        self.tokenizer = Tokenizer.find(checkpoint)
        self.template = ChatTemplate.find(checkpoint, self.tokenizer) if self.tokenizer else None

        generation = find_generation_settings(checkpoint)  # which may be an adapter's
        self.generation_config = GenerationConfig(generation if use_generation_config else Config({}, generation.name))
        base_generation = checkpoint.optional_config("generation_config.json")
        self.stop_ids = self.tokenizer.stop_ids if self.tokenizer else set()
        for config in (checkpoint.config, checkpoint.config.text_model(), base_generation, generation):
            self.stop_ids.update(config.list_of("eos_token_id", int))
        if checkpoint.gguf:
            self.stop_ids |= find_stop_ids(
                checkpoint.gguf,
                added_tokens=self.tokenizer.added_tokens if self.tokenizer else {},
                special_tokens=self.tokenizer.special_tokens if self.tokenizer else {},
            )

    @property
    def default_temperature(self) -> float:
        """The temperature of a request that gives none: the model's, or else the sampler's."""
        temperature = self.generation_config.temperature
        return Sampler.temperature if temperature is None else temperature

    def stop_strings(self, given: Sequence[str] | None) -> Sequence[str]:
        """Returns the stop strings that were given, or else the model's own."""
        if given is None:
            return self.generation_config.stop_strings if self.tokenizer else []
        if given:
            self.require_tokenizer()
        return given

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise TightfitError(
                f"{self._model_name} has no {self._vocabulary_name}, so it takes token ids and not text."
            )
        return self.tokenizer

    @cached_property
    def grammar_compiler(self) -> GrammarCompiler:
        return GrammarCompiler(self.require_tokenizer(), self.vocab_size)

    @property
    def has_compiled_grammars(self) -> bool:
        return "grammar_compiler" in vars(self)

    # From messages to text

    @property
    def expects_chat(self) -> bool:
        """Whether messages must go through a template. A model of ollama's may need one that its file does not have."""
        return self.template is not None or self._modelfile is not None

    def with_model_messages(self, messages: Sequence[Message]) -> list[Message]:
        """Adds a Modelfile's system message, unless the chat begins with one, and then the Modelfile's turns."""
        if self._modelfile is None:
            return list(messages)
        system_messages = leading_system_messages(messages)
        turns = messages[len(system_messages) :]
        if not system_messages and self._modelfile.system:
            system_messages = [{"role": "system", "content": self._modelfile.system}]
        return normalize_messages([*system_messages, *self._modelfile.messages, *turns])

    def chat_renderer(self, tools: Sequence[Tool] = ()) -> ChatRenderer:
        """Returns the renderer for a conversation with these tools. Some models have a second template for tools."""
        self.require_tokenizer()
        if self.template is None and self._modelfile:
            raise TightfitError(
                f"{self._model_name} has no Jinja chat template, and ollama's own templates cannot be run. To chat, "
                "use a GGUF file of this model from the Hub. Or give it plain text: generate(), or --raw."
            )
        if self.template is None:
            raise TightfitError(f"{self._model_name} has no chat template. Give it plain text: generate(), or --raw.")
        template = self.template.tool_use_template if tools else self.template
        if template not in self._renderers:
            self._renderers[template] = ChatRenderer(template)
        return self._renderers[template]

    def render(
        self,
        messages: Sequence[Message],
        context: int,
        tools: Sequence[Tool] = (),
        variables: TemplateVariables = _NO_VARIABLES,
        continue_final: bool = True,
    ) -> str:
        """Applies the chat template. With `continue_final`, a last message of the assistant's is left open."""
        renderer = self.chat_renderer(tools)
        messages = self.with_model_messages(normalize_messages(messages))
        template_inputs = [messages, [tool.declaration for tool in tools], variables]
        _check_text_bytes(count_characters(template_inputs, limit=_max_text_bytes(context)), context)
        return renderer.render(parse_messages(messages), tools, variables, continue_final)

    def count_system_tokens(
        self,
        messages: Sequence[Message],
        context: int,
        limit: KVLimit | None,
        tools: Sequence[Tool] = (),
        variables: TemplateVariables = _NO_VARIABLES,
    ) -> int:
        """Returns the length of the preamble, which a KV limit keeps as its sink, or 0 without a limit.

        A preamble that is too long for the limit is refused.
        """
        if limit is None:
            return 0
        preamble = self._render_preamble(messages, context, tools, variables)
        tokens = len(self._tokenize(preamble, rendered=True))
        limit.sink_pages(tokens)  # which raises if they do not fit
        return tokens

    def snapshot_lengths(
        self,
        messages: Sequence[Message],
        text: str,
        ids: Sequence[int],
        context: int,
        tools: Sequence[Tool] = (),
        variables: TemplateVariables = _NO_VARIABLES,
    ) -> tuple[int, ...]:
        """Returns the lengths of the prefixes that later prompts will probably share, in ascending order.

        They are the preamble, and what the next turn repeats. `text` and `ids` are the rendered and encoded `messages`.
        """
        tokenizer = self.require_tokenizer()
        continuations = [_NEXT_TURN]
        if messages[-1]["role"] == "tool":
            continuations.append(_NEXT_TOOL_CALL)

        def count_shared(later_text: str) -> int:
            return len(os.path.commonprefix([text, later_text]))

        shared_lengths = []
        with suppress(TightfitError):  # a template may refuse these made-up conversations, which only loses a snapshot
            shared_lengths.append(count_shared(self._render_preamble(messages, context, tools, variables)))
            for continuation in continuations:
                shared_lengths.append(count_shared(self.render([*messages, *continuation], context, tools, variables)))

        lengths = set()
        for shared_characters in shared_lengths:
            shared_tokens = tokenizer.count_stable_tokens(ids, text, shared_characters)
            if shared_tokens >= _MIN_SNAPSHOT_TOKENS:
                lengths.add(min(shared_tokens, len(ids) - 1))
            if shared_characters == len(text):  # the last tokens are shared too, unless they merge with the answer
                lengths.add(len(ids))
        return tuple(sorted(lengths))

    def _render_preamble(
        self, messages: Sequence[Message], context: int, tools: Sequence[Tool], variables: TemplateVariables
    ) -> str:
        """Returns all that the template writes before the first user's words: the system prompt and the tools."""
        system_messages = leading_system_messages(normalize_messages(messages))
        texts = [
            self.render([*system_messages, {"role": "user", "content": content}], context, tools, variables)
            for content in ("A", "B")
        ]
        return os.path.commonprefix(texts)

    # From text to token ids

    def estimate_tokens(self, text: str, context: int) -> int:
        """Estimates the context that a text needs. One that is far too long is refused before it is encoded whole."""
        max_estimate = context + context * _ESTIMATE_ERROR_PERCENT // 100 + _ESTIMATE_ERROR_TOKENS
        tokens = self.require_tokenizer().estimate_tokens(text, max_estimate)
        if tokens > max_estimate:
            min_tokens = tokens * (100 - _ESTIMATE_ERROR_PERCENT) // 100
            raise _too_many_tokens(f"at least {min_tokens:,}", context)
        text_bytes = len(text.encode())
        _check_text_bytes(text_bytes, context)
        context_for_bytes = (text_bytes - _FREE_TEXT_BYTES) // TEXT_BYTES_PER_TOKEN + 1
        return max(tokens, context_for_bytes)

    def encode(self, prompt: Prompt, context: int, *, rendered: bool = False, answer: bool = False) -> list[int]:
        """Returns a prompt's token ids, checked against the vocabulary and the context.

        `rendered` says that the text is the chat template's output. With `answer`, one more token must fit after it.
        """
        if isinstance(prompt, str):
            self.estimate_tokens(prompt, context)  # which refuses a text that is too long to encode
            prompt = self._tokenize(prompt, rendered=rendered)
        if isinstance(prompt, bytes) or not isinstance(prompt, Collection):
            raise TightfitError(f"A prompt must be text or a list of token ids, not {type(prompt).__name__}.")
        if not len(prompt):
            raise TightfitError("The prompt is empty.")
        max_tokens = context - 1 if answer else context
        if len(prompt) > max_tokens:
            raise _too_many_tokens(f"{len(prompt):,}", context)
        return [check_integer("A token id", token_id, 0, self.vocab_size - 1) for token_id in prompt]

    def _tokenize(self, text: str, *, rendered: bool) -> list[int]:
        tokenizer = self.require_tokenizer()
        return tokenizer.encode_rendered(text) if rendered else tokenizer.encode(text)


def _max_text_bytes(context: int) -> int:
    return _FREE_TEXT_BYTES + context * TEXT_BYTES_PER_TOKEN


def count_characters(value: object, *, limit: int) -> int:
    """Counts the characters of all texts in nested lists and mappings, and one for each other value.

    Counting stops once it has passed `limit`.
    """
    count = 0
    pending = [value]
    while pending and count <= limit:
        value = pending.pop()
        count += max(1, len(value)) if isinstance(value, str) else 1
        if isinstance(value, Mapping):
            pending += value.values()
            pending += value.keys() - {"role", "content"}
        elif isinstance(value, list | tuple):
            pending += value
    return count


def _check_text_bytes(text_bytes: int, context: int) -> None:
    limit = _max_text_bytes(context)
    if text_bytes > limit:
        raise ContextLengthError(
            f"The prompt has at least {text_bytes:,} bytes, and a context of {context:,} tokens takes {limit:,}. "
            + _TOO_LONG_REMEDY
        )


def _too_many_tokens(count: str, context: int) -> ContextLengthError:
    return ContextLengthError(
        f"The prompt has {count} tokens, and the context holds {context:,} with the answer. {_TOO_LONG_REMEDY}"
    )

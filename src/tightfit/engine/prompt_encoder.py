"""Turns a user's text, token ids or messages into checked token ids that fit the context."""

import os
from array import array
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from types import MappingProxyType
from typing import Any

from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.checkpoint.config import Config
from tightfit.engine.generation_config import GenerationConfig, find_generation_settings
from tightfit.engine.text_memory import max_encoding_bytes, measure_texts
from tightfit.errors import TightfitError, check_integer
from tightfit.kv.eviction import KVLimit
from tightfit.memory.workload import TEXT_BYTES_PER_TOKEN
from tightfit.runtime.sampler import Sampler
from tightfit.sizes import format_size
from tightfit.text.chat_renderer import ChatRenderer, leading_system_messages, parse_messages
from tightfit.text.chat_template import ChatTemplate, Message, normalize_messages
from tightfit.text.gguf.settings import find_stop_ids
from tightfit.text.structured_output import GrammarCompiler
from tightfit.text.tokenizer import Tokenizer
from tightfit.text.tokenizer_files import describe_vocabulary
from tightfit.text.tools import Tool

Prompt = str | Sequence[int]
TemplateVariables = Mapping[str, Any]

ANY_CONTEXT = 1 << 31
"""As a `context`, this refuses no text. The caller must have bounded the text's size, and hold the memory for it."""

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

    def __init__(self, message: str, *, context: int | None = None, tokens: int | None = None) -> None:
        super().__init__(message)
        self.context = context
        self.tokens = tokens
        """The prompt has at least so many, if they were counted."""


class PromptEncoder:
    """A model's tokenizer, chat template, stop tokens and sampling defaults.

    The memory for encoding is planned by the context. So each method that takes a `context` refuses a text that is too
    long for it before that memory is spent.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        vocab_size: int,
        use_generation_config: bool = True,
        *,
        chat_template: str | os.PathLike[str] | None = None,
    ) -> None:
        """`chat_template` is a file or Jinja text, which takes the place of the checkpoint's templates."""
        self._model_name = checkpoint.source.name
        self._vocabulary_name = describe_vocabulary(checkpoint)
        self._modelfile = checkpoint.modelfile
        self._renderers: dict[ChatTemplate, ChatRenderer] = {}
        self.vocab_size = vocab_size
        self.tokenizer = Tokenizer.find(checkpoint)
        self.template: ChatTemplate | None = None
        if chat_template is not None:
            self.template = ChatTemplate.read(chat_template, self.require_tokenizer())
        elif self.tokenizer:
            self.template = ChatTemplate.find(checkpoint, self.tokenizer)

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
        size = measure_texts(template_inputs, self.tokenizer, context=context)
        _check_text_bytes(size.characters, context)
        _check_encoding_bytes(size.encoding_bytes(context), context)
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
        preamble = os.path.commonprefix([self.render(each, context, tools, variables) for each in _openings(messages)])
        tokens = len(self.require_tokenizer().encode_to_array(preamble, rendered=True))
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

        def count_shared(later_messages: Sequence[Message]) -> int:
            return len(os.path.commonprefix([text, self.render(later_messages, context, tools, variables)]))

        shared_lengths = []
        with suppress(TightfitError):  # a template may refuse these made-up conversations, which only loses a snapshot
            shared_lengths.append(min(map(count_shared, _openings(messages))))
            for continuation in continuations:
                shared_lengths.append(count_shared([*messages, *continuation]))

        lengths = set()
        for shared_characters in shared_lengths:
            shared_tokens = tokenizer.count_stable_tokens(ids, text, shared_characters)
            if shared_tokens >= _MIN_SNAPSHOT_TOKENS:
                lengths.add(min(shared_tokens, len(ids) - 1))
            if shared_characters == len(text):  # the last tokens are shared too, unless they merge with the answer
                lengths.add(len(ids))
        return tuple(sorted(lengths))

    # From text to token ids

    def estimate_tokens(self, text: str, context: int) -> int:
        """Estimates the context that a text needs. One that is far too long is refused before it is encoded whole."""
        max_estimate = context + context * _ESTIMATE_ERROR_PERCENT // 100 + _ESTIMATE_ERROR_TOKENS
        tokens = self.require_tokenizer().estimate_tokens(text, max_estimate)
        if tokens > max_estimate:
            min_tokens = tokens * (100 - _ESTIMATE_ERROR_PERCENT) // 100
            problem = f"The prompt has at least {min_tokens:,} tokens, and the context holds {context:,}."
            raise _too_long_error(problem, context=context, tokens=min_tokens)
        text_bytes = len(text.encode())
        _check_text_bytes(text_bytes, context)
        context_for_bytes = (text_bytes - _FREE_TEXT_BYTES) // TEXT_BYTES_PER_TOKEN + 1
        return max(tokens, context_for_bytes)

    def encode(self, prompt: Prompt, context: int, *, rendered: bool = False, answer: bool = False) -> list[int]:
        """Returns the ids of `encode_to_array` as a list."""
        return self.encode_to_array(prompt, context, rendered=rendered, answer=answer).tolist()

    def encode_to_array(
        self, prompt: Prompt, context: int, *, rendered: bool = False, answer: bool = False
    ) -> "array[int]":
        """Returns a prompt's token ids, checked against the vocabulary and the context.

        `rendered` says that the text is the chat template's output. With `answer`, one more token must fit after it.
        """
        if isinstance(prompt, str):
            self.estimate_tokens(prompt, context)  # which refuses a text that is too long to encode
            prompt = self.require_tokenizer().encode_to_array(prompt, rendered=rendered)
        if isinstance(prompt, bytes) or not isinstance(prompt, Collection):
            raise TightfitError(f"A prompt must be text or a list of token ids, not {type(prompt).__name__}.")
        if not len(prompt):
            raise TightfitError("The prompt is empty.")
        max_tokens = context - 1 if answer else context
        if len(prompt) > max_tokens:
            problem = f"The prompt has {len(prompt):,} tokens, and the context holds {context:,} with the answer."
            raise _too_long_error(problem, context=context, tokens=len(prompt))
        return self.check_ids(prompt)

    def check_ids(self, ids: Collection[int]) -> "array[int]":
        """Returns some token ids as an array, or refuses one that the model does not have."""
        if isinstance(ids, array) and ids.typecode == "i" and min(ids) >= 0 and max(ids) < self.vocab_size:
            return ids
        return array("i", (check_integer("A token id", token_id, 0, self.vocab_size - 1) for token_id in ids))


def _openings(messages: Sequence[Message]) -> list[list[Message]]:
    """Returns two chats that share only the preamble, which is all that comes before the first user's words."""
    system_messages = leading_system_messages(normalize_messages(messages))
    return [[*system_messages, {"role": "user", "content": content}] for content in ("A", "B")]


def max_text_bytes(context: int) -> int:
    """Returns the most text that a prompt may have, in a context of this many tokens."""
    return _FREE_TEXT_BYTES + context * TEXT_BYTES_PER_TOKEN


def _check_text_bytes(text_bytes: int, context: int) -> None:
    limit = max_text_bytes(context)
    if text_bytes > limit:
        raise _too_long_error(
            f"The prompt has at least {text_bytes:,} bytes, and that context takes {limit:,}.", context=context
        )


def _check_encoding_bytes(size: int, context: int) -> None:
    limit = max_encoding_bytes(context)
    if size > limit:
        raise _too_long_error(
            f"The prompt has so much text, or so many messages, that rendering it would take {format_size(size)}, and "
            f"that context allows {format_size(limit)}.",
            context=context,
        )


def _too_long_error(problem: str, *, context: int, tokens: int | None = None) -> ContextLengthError:
    """The message begins as OpenAI's does, since LiteLLM and aider know a full context only by those words."""
    message = f"This model's maximum context length is {context} tokens. {problem} {_TOO_LONG_REMEDY}"
    return ContextLengthError(message, context=context, tokens=tokens)

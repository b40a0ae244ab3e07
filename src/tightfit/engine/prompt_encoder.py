"""From what a user passes to checked token ids."""

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from types import MappingProxyType
from typing import Any

from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.checkpoint.config import Config
from tightfit.engine.generation_config import GenerationConfig
from tightfit.errors import TightfitError, check_integer
from tightfit.kv.eviction import KVLimit
from tightfit.memory.planner import TEXT_BYTES_PER_TOKEN
from tightfit.runtime.sampler import Sampler
from tightfit.text import corpus
from tightfit.text.chat_renderer import ChatRenderer, leading_instructions, parse_messages
from tightfit.text.chat_template import ChatTemplate, Message, normalize_messages
from tightfit.text.grammar import GrammarCompiler
from tightfit.text.tokenizer import Tokenizer
from tightfit.text.tokenizer_files import find_config
from tightfit.text.tools import Tool

Prompt = str | Sequence[int]
Variables = Mapping[str, Any]

_NONE: Variables = MappingProxyType({})
# How a conversation goes on. Some templates keep earlier reasoning after a tool's result, and drop it after a user.
_NEXT_TURN: list[Message] = [{"role": "assistant", "content": "A"}, {"role": "user", "content": "B"}]
_NEXT_CALL: list[Message] = [
    {"role": "assistant", "tool_calls": [{"id": "C", "function": {"name": "D"}}]},
    {"role": "tool", "tool_call_id": "C", "content": "E"},
]
_WORTH_KEEPING = 16  # tokens
_FREE_TEXT_BYTES = 8192  # so little can be encoded at any budget


class ContextLengthError(TightfitError):
    """A prompt does not fit the context."""


class PromptEncoder:
    def __init__(
        self, checkpoint: Checkpoint, vocabulary: int, in_pieces: bool = False, use_generation_config: bool = True
    ) -> None:
        """`in_pieces` encodes a long text in constant memory."""
        self._name, self.vocabulary, self._in_pieces = checkpoint.source.name, vocabulary, in_pieces
        self.tokenizer = Tokenizer.find(checkpoint)
        self.template = ChatTemplate.find(checkpoint, self.tokenizer) if self.tokenizer else None
        self._histories: dict[ChatTemplate, ChatRenderer] = {}
        self.stop_ids = self.tokenizer.stop_ids if self.tokenizer else set()
        generation = find_config(checkpoint, "generation_config.json")
        self.generation_config = GenerationConfig(generation if use_generation_config else Config({}, generation.name))
        models_own = checkpoint.optional_config("generation_config.json")
        for config in (checkpoint.config, checkpoint.config.text_model(), models_own, generation):
            self.stop_ids.update(config.list_of("eos_token_id", int))

    @property
    def default_temperature(self) -> float:
        stated = self.generation_config.temperature
        return Sampler.temperature if stated is None else stated

    def stops(self, given: Sequence[str] | None) -> Sequence[str]:
        """Returns the stop strings that were given, or else the model's own."""
        if given is None:
            return self.generation_config.stop_strings if self.tokenizer else []
        if given:
            self.require_tokenizer()
        return given

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise TightfitError(
                f"{self._name} has no tokenizer.json or tiktoken.model, so it takes token ids and not text."
            )
        return self.tokenizer

    @cached_property
    def grammars(self) -> GrammarCompiler:
        return GrammarCompiler(self.require_tokenizer(), self.vocabulary)

    def history(self, tools: Sequence[Tool] = ()) -> ChatRenderer:
        """The template for a conversation with these tools."""
        self.require_tokenizer()
        if self.template is None:
            raise TightfitError(f"{self._name} has no chat template. Give it plain text: generate(), or --raw.")
        template = self.template.for_tools if tools else self.template
        return self._histories.setdefault(template, ChatRenderer(template))

    def render(
        self,
        messages: Sequence[Message],
        context: int,
        tools: Sequence[Tool] = (),
        variables: Variables = _NONE,
        continue_final: bool = True,
    ) -> str:
        """Applies the chat template. With `continue_final`, a last message of the assistant's is left open."""
        history, messages = self.history(tools), normalize_messages(messages)
        _check_size(_size([messages, [tool.declaration for tool in tools], variables], context), context)
        return history.render(parse_messages(messages), tools, variables, continue_final)

    def preamble(
        self, messages: Sequence[Message], context: int, tools: Sequence[Tool] = (), variables: Variables = _NONE
    ) -> str:
        """All that the template writes before the first user's words."""
        starts = (
            [*leading_instructions(normalize_messages(messages)), {"role": "user", "content": word}] for word in "AB"
        )
        return os.path.commonprefix([self.render(start, context, tools, variables) for start in starts])

    def pinned(
        self,
        messages: Sequence[Message],
        context: int,
        limit: KVLimit | None,
        tools: Sequence[Tool] = (),
        variables: Variables = _NONE,
    ) -> int:
        """The tokens that a limit must keep: those of the preamble. Refuses more than it can."""
        if limit is None:
            return 0
        limit.sink_pages(tokens := len(self._encode(self.preamble(messages, context, tools, variables), rendered=True)))
        return tokens

    def marks(
        self,
        messages: Sequence[Message],
        text: str,
        ids: Sequence[int],
        context: int,
        tools: Sequence[Tool] = (),
        variables: Variables = _NONE,
    ) -> tuple[int, ...]:
        """Lengths of the prompt that later ones will probably share: its preamble, and what a next turn repeats."""
        others, tokenizer = [], self.require_tokenizer()
        with suppress(TightfitError):  # a mark is only a hope, and a template may refuse these conversations
            others.append(self.preamble(messages, context, tools, variables))
            for sequel in (_NEXT_TURN, _NEXT_CALL) if messages[-1]["role"] == "tool" else (_NEXT_TURN,):
                others.append(self.render([*messages, *sequel], context, tools, variables))
        shared = (tokenizer.position(ids, text, len(os.path.commonprefix([text, other]))) for other in others)
        marks = {min(count, len(ids) - 1) for count in shared if count >= _WORTH_KEEPING}
        if any(other.startswith(text) for other in others):  # its last tokens too, unless they merge with the answer
            marks.add(len(ids))
        return tuple(sorted(marks))

    def estimate(self, text: str, context: int) -> int:
        """About the context that a text needs. One that is far too long is refused before it is encoded whole."""
        limit = context + context // 100 + 100
        count = self.require_tokenizer().estimate_tokens(text, limit)
        if count > limit:
            raise _too_long(f"at least {count * 99 // 100:,}", context)
        size = len(text.encode())
        _check_size(size, context)
        return max(count, (size - _FREE_TEXT_BYTES) // TEXT_BYTES_PER_TOKEN + 1)

    def ids(self, prompt: Prompt, context: int, *, rendered: bool = False, answer: bool = False) -> list[int]:
        """`rendered` says that the text is the chat template's output; `answer`, that a token must fit after it."""
        if isinstance(prompt, str):
            self.estimate(prompt, context)
            prompt = self._encode(prompt, rendered)
        if isinstance(prompt, bytes) or not isinstance(prompt, Collection):
            raise TightfitError(f"A prompt must be text or a list of token ids, not {type(prompt).__name__}.")
        if not len(prompt):
            raise TightfitError("The prompt is empty.")
        if len(prompt) + answer > context:
            raise _too_long(f"{len(prompt):,}", context)
        return [check_integer("A token id", id, 0, self.vocabulary - 1) for id in prompt]

    def _encode(self, text: str, rendered: bool) -> list[int]:
        """Pieces are cut before a space. A word is put in front of each, since some tokenizers mark a text's start."""
        tokenizer = self.require_tokenizer()
        encode = tokenizer.encode_rendered if rendered else tokenizer.encode
        pieces = corpus.cut(text, tokenizer) if self._in_pieces else iter([text])
        ids = encode(next(pieces))
        for piece in pieces:
            lead = "a" if piece.startswith((" ", *tokenizer.special_tokens)) else ""
            ids += encode(lead + piece)[len(encode(lead)) :]
        return ids


def _most_bytes(context: int) -> int:
    return _FREE_TEXT_BYTES + context * TEXT_BYTES_PER_TOKEN


def _size(value: object, context: int) -> int:
    """The characters of all texts in it, and one for each other value. Counting stops once that is too many."""
    size, pending = 0, [value]
    while pending and size <= _most_bytes(context):
        value = pending.pop()
        size += max(1, len(value)) if isinstance(value, str) else 1
        if isinstance(value, Mapping):
            pending += [*value.values(), *value.keys() - {"role", "content"}]
        elif isinstance(value, list | tuple):
            pending += value
    return size


def _check_size(size: int, context: int) -> None:
    if size > (limit := _most_bytes(context)):
        raise ContextLengthError(
            f"The prompt has at least {size:,} bytes, and a context of {context:,} tokens takes {limit:,}. "
            "Shorten the prompt, or use a larger --context."
        )


def _too_long(tokens: str, context: int) -> TightfitError:
    return ContextLengthError(
        f"The prompt has {tokens} tokens, and the context holds {context:,} with the answer. "
        "Shorten the prompt, or use a larger --context."
    )

"""A checkpoint's chat template, rendered in a sandbox with the helpers that transformers gives it."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from itertools import takewhile
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.errors import CheckpointError, TightfitError
from tightfit.text.tokenizer import Tokenizer
from tightfit.text.tokenizer_files import find_templates
from tightfit.text.tool_formats import HERMES, THINK, find_reasoning_format, find_tool_format

Message = Mapping[str, Any]

_MEDIA = ("image", "images", "image_url", "audio", "video", "videos")
_DEEPEST = 32


def normalize_messages(messages: object) -> list[Message]:
    """Checks messages, and makes each one's content one text, with its parts on separate lines."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise TightfitError('messages must be a list such as [{"role": "user", "content": "Hello"}].')
    return [{**message, "content": content} for message, content in zip(messages, map(_content, messages), strict=True)]


def _content(message: object) -> str:
    if isinstance(message, Mapping) and isinstance(message.get("role"), str):
        content = message.get("content")
        if content is None and message["role"] == "assistant":  # it only called tools, or only reasoned
            content = ""
        _refuse_media(message)
        parts = content if isinstance(content, list | tuple) else [content]
        texts = list(takewhile(lambda text: isinstance(text, str), map(_text, parts)))
        if len(texts) == len(parts):
            return "\n".join(texts)
    raise TightfitError(f"Each message needs a role and a content, both text, unlike {message!r:.80}.")


def _text(part: Any) -> Any:
    if not isinstance(part, Mapping):
        return part
    _refuse_media(part, part.get("type", "text"))
    return part.get("text")


def _refuse_media(holder: Mapping[str, Any], kind: object = "text") -> None:
    if (kind := next((key for key in _MEDIA if _holds(holder, key)), kind)) != "text":
        raise TightfitError(f"A message holds {kind!r:.40}, and tightfit reads only text: no image, audio or video.")


def _holds(mapping: Mapping[str, Any], key: str) -> bool:
    value = mapping.get(key)
    return bool(value) if isinstance(value, list | tuple) else value is not None


def map_texts(value: Any, change: Callable[[str], str], depth: int = 0) -> Any:
    """Templates also write a message's name, reasoning and tool calls, so every text in it counts."""
    if depth > _DEEPEST:
        raise TightfitError(f"A message or a tool is nested deeper than the limit of {_DEEPEST} levels.")
    if isinstance(value, Mapping):
        return dict(map_texts(list(item), change, depth) for item in value.items())
    if isinstance(value, list | tuple):
        return [map_texts(item, change, depth + 1) for item in value]
    return change(value) if isinstance(value, str) else value


class ChatTemplate:
    def __init__(self, source: str, tokenizer: Tokenizer, owner: str, for_tools: "ChatTemplate | None" = None) -> None:
        """`owner` names the model or the adapter in errors."""
        self.source, self.tokenizer, self.for_tools = source, tokenizer, for_tools or self
        self._owner = owner
        self.tool_format, self.reasoning_format = find_tool_format(source), find_reasoning_format(source)
        self._compiled: jinja2.Template | None = None
        tokenizer.reserve(
            " ".join([source, (self.tool_format or HERMES).wording, *(self.reasoning_format or THINK).marks])
        )

    @classmethod
    def find(cls, checkpoint: Checkpoint, tokenizer: Tokenizer) -> "ChatTemplate | None":
        found = find_templates(checkpoint)
        if found is None:
            return None
        for_tools = cls(found.tool_use, tokenizer, found.owner) if found.tool_use else None
        return cls(found.default, tokenizer, found.owner, for_tools)

    def render(self, messages: Sequence[Message], finished: bool = False) -> str:
        """For `Tokenizer.encode_rendered`. Unless the conversation is `finished`, the assistant's next turn begins."""
        return self.run(self.escape(messages), finished=finished)

    def escape(self, messages: Sequence[Message]) -> list[dict[str, Any]]:
        """An earlier answer keeps the marks around its reasoning, which templates look for in order to drop it."""
        shielded: list[dict[str, Any]] = map_texts(messages, self.tokenizer.escape)
        for message in shielded:
            if message["role"] == "assistant":
                message["content"] = self.tokenizer.unescape(message["content"], (self.reasoning_format or THINK).marks)
        return shielded

    def run(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] = (),
        variables: Mapping[str, Any] | None = None,
        finished: bool = False,
    ) -> str:
        """`render`, of what has been shielded already."""
        fixed = {"messages": messages, "tools": tools or None, "add_generation_prompt": not finished}
        taken = {*fixed, *self.tokenizer.named_tokens, *_ENVIRONMENT.globals}
        for name in taken.intersection(variables or ()):
            raise TightfitError(f"The template variable {name} cannot be set.")
        try:
            self._compiled = self._compiled or _ENVIRONMENT.from_string(self.source)
            return self._compiled.render(
                {"documents": None, **(variables or {}), **fixed, **self.tokenizer.named_tokens}
            )
        except _Refused as error:
            raise TightfitError(f"{self._owner}'s chat template refused these messages: {error}") from error
        except Exception as error:  # a template is a program, and can fail in any way
            raise CheckpointError(f"{self._owner}'s chat template failed: {error}") from error


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Refused(Exception):
    """A template called `raise_exception`."""


def _refuse(reason: str) -> NoReturn:
    raise _Refused(reason)


def _environment() -> jinja2.Environment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    # Jinja's own filter escapes HTML and sorts keys.
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
    return environment


_ENVIRONMENT = _environment()

"""A checkpoint's Jinja chat template, rendered in a sandbox with the helpers that transformers gives it."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.errors import CheckpointError, TightfitError
from tightfit.text.tokenizer import Tokenizer
from tightfit.text.tokenizer_files import Templates, find_templates, given_templates
from tightfit.text.tool_formats import HERMES, THINK, find_reasoning_format, find_tool_format

Message = Mapping[str, Any]

_MEDIA_KEYS = ("image", "images", "image_url", "audio", "video", "videos")
_MAX_DEPTH = 32


def normalize_messages(messages: object) -> list[Message]:
    """Validates messages, and returns copies whose content is one string, with its parts on separate lines."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise TightfitError('messages must be a list such as [{"role": "user", "content": "Hello"}].')
    normalized: list[Message] = []
    for message in messages:
        content = _content_as_text(message)
        if content is None:
            raise TightfitError(f"Each message needs a role and a content, both text, unlike {message!r:.80}.")
        normalized.append({**message, "content": content})
    return normalized


def _content_as_text(message: object) -> str | None:
    """Returns a message's content as one string, or None if the message is malformed."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        return None
    _refuse_media(message)
    content = message.get("content")
    if content is None and message["role"] == "assistant":  # it only called tools, or only reasoned
        return ""
    parts = content if isinstance(content, list | tuple) else [content]
    texts = []
    for part in parts:
        text = part
        if isinstance(part, Mapping):
            _refuse_media(part, declared_type=part.get("type", "text"))
            text = part.get("text")
        if not isinstance(text, str):
            return None
        texts.append(text)
    return "\n".join(texts)


def _refuse_media(fields: Mapping[str, Any], declared_type: object = "text") -> None:
    """Raises if a message or a content part has a media field, or declares a type other than text."""
    kind = next((key for key in _MEDIA_KEYS if _is_present(fields.get(key))), declared_type)
    if kind != "text":
        raise TightfitError(f"A message holds {kind!r:.40}, and tightfit reads only text: no image, audio or video.")


def _is_present(value: object) -> bool:
    """Returns whether a field's value is neither None nor an empty list."""
    return bool(value) if isinstance(value, list | tuple) else value is not None


def map_texts(value: Any, transform: Callable[[str], str], *, max_depth: int = _MAX_DEPTH) -> Any:
    """Returns a deep copy of JSON-like data with `transform` applied to every string, keys included."""

    def visit(part: Any, depth: int) -> Any:
        if depth > max_depth:
            raise TightfitError(f"A message or a tool is nested deeper than the limit of {max_depth} levels.")
        if isinstance(part, Mapping):
            return {visit(key, depth + 1): visit(item, depth + 1) for key, item in part.items()}
        if isinstance(part, list | tuple):
            return [visit(item, depth + 1) for item in part]
        return transform(part) if isinstance(part, str) else part

    return visit(value, 0)


class ChatTemplate:
    """One Jinja chat template, with the tool format and the reasoning format that its source reveals.

    It renders messages as they are. `ChatRenderer` first adapts them to what the template supports.
    """

    def __init__(self, source: str, tokenizer: Tokenizer, owner: str, tool_use: "ChatTemplate | None" = None) -> None:
        """`owner` names the model or the adapter in error messages."""
        self.source = source
        self.tokenizer = tokenizer
        self.tool_use_template = tool_use or self
        """The template for conversations with tools: the checkpoint's `tool_use` template, or else this one."""
        self.tool_format = find_tool_format(source)
        self.reasoning_format = find_reasoning_format(source)
        self._owner = owner
        self._compiled: jinja2.Template | None = None

        tool_markers = (self.tool_format or HERMES).marker_text
        reasoning_markers = (self.reasoning_format or THINK).markers
        tokenizer.make_markers_special(" ".join([source, tool_markers, *reasoning_markers]))

    @classmethod
    def find(cls, checkpoint: Checkpoint, tokenizer: Tokenizer) -> "ChatTemplate | None":
        """Loads the checkpoint's default chat template, or returns None if it has none."""
        templates = find_templates(checkpoint)
        return None if templates is None else cls._from_templates(templates, tokenizer)

    @classmethod
    def read(cls, given: str | os.PathLike[str], tokenizer: Tokenizer) -> "ChatTemplate":
        """Loads the user's own template from a file or from Jinja text. One that does not compile is refused now."""
        templates = given_templates(given)
        try:
            _ENVIRONMENT.parse(templates.default)
        except jinja2.TemplateSyntaxError as error:
            raise TightfitError(f"{templates.owner} is not valid Jinja, at line {error.lineno}: {error}") from error
        except RecursionError as error:
            raise TightfitError(f"{templates.owner} is nested too deeply.") from error
        return cls._from_templates(templates, tokenizer)

    @classmethod
    def _from_templates(cls, templates: Templates, tokenizer: Tokenizer) -> "ChatTemplate":
        tool_use = cls(templates.tool_use, tokenizer, templates.owner) if templates.tool_use else None
        return cls(templates.default, tokenizer, templates.owner, tool_use)

    def render(self, messages: Sequence[Message], finished: bool = False) -> str:
        """Escapes and renders messages, and returns text for `Tokenizer.encode_rendered`.

        Unless the conversation is `finished`, the text ends with the generation prompt.
        """
        return self.render_escaped(self.escape(messages), finished=finished)

    def escape(self, messages: Sequence[Message]) -> list[dict[str, Any]]:
        """Returns copies of the messages with special tokens escaped.

        Every string is escaped, since templates also write a message's name, reasoning and tool calls. Only the
        reasoning markers in an assistant's content are kept, because templates look for them to drop old reasoning.
        """
        escaped: list[dict[str, Any]] = map_texts(messages, self.tokenizer.escape)
        reasoning_markers = (self.reasoning_format or THINK).markers
        for message in escaped:
            if message["role"] == "assistant":
                message["content"] = self.tokenizer.unescape(message["content"], reasoning_markers)
        return escaped

    def render_escaped(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] = (),
        variables: Mapping[str, Any] | None = None,
        finished: bool = False,
    ) -> str:
        """Renders messages, tools and extra template variables that have been escaped already."""
        variables = variables or {}
        standard_variables = {
            "messages": messages,
            "tools": tools or None,
            "add_generation_prompt": not finished,
            **self.tokenizer.named_tokens,
        }
        for name in variables:
            if name in standard_variables or name in _ENVIRONMENT.globals:
                raise TightfitError(f"The template variable {name} cannot be set, because tightfit provides it.")
        try:
            if self._compiled is None:
                self._compiled = _ENVIRONMENT.from_string(self.source)
            return self._compiled.render({"documents": None, **variables, **standard_variables})
        except _TemplateRefusal as error:
            raise TightfitError(f"{self._owner}'s chat template refused these messages: {error}") from error
        except Exception as error:  # a template is a program, and can fail in any way
            raise CheckpointError(f"{self._owner}'s chat template failed: {error}") from error


class _GenerationTag(Extension):
    """The Jinja tag `{% generation %}`, which marks the assistant's text for training and changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _TemplateRefusal(Exception):
    """The error that a template raises by calling `raise_exception`."""


def _raise_exception(reason: str) -> NoReturn:
    raise _TemplateRefusal(reason)


def _strftime_now(form: str) -> str:
    return datetime.now().strftime(form)


def _to_json(value: Any, **options: Any) -> str:
    """Replaces Jinja's own `tojson` filter, which escapes HTML and sorts keys."""
    options.setdefault("ensure_ascii", False)
    return json.dumps(value, **options)


def _create_environment() -> jinja2.Environment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
    return environment


_ENVIRONMENT = _create_environment()

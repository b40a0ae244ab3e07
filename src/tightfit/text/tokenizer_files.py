"""Finds a model's tokenizer, chat templates and generation settings. An adapter's files take precedence."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.checkpoint.config import Config, parse_object, read_text
from tightfit.checkpoint.source import CheckpointSource
from tightfit.errors import TightfitError
from tightfit.text.builtin_templates import builtin_template
from tightfit.text.gguf.settings import chat_templates

# The names of the two templates that are used, and the files that may hold each.
_JINJA_FILES = {
    "default": ("chat_template.jinja", "additional_chat_templates/default.jinja"),
    "tool_use": ("additional_chat_templates/tool_use.jinja",),
}
_JSON_FILES = ("tokenizer_config.json", "chat_template.json")
_JINJA_TAG = re.compile(r"{[{%]")
_JSON_OBJECT = re.compile(r'\A\s*{\s*"|"chat_template"\s*:')  # the key gives away one that a comment comes before


class Templates(NamedTuple):
    """The Jinja source of the chat templates of one model or adapter."""

    owner: str
    """How an error message names the model or adapter that they come from."""
    default: str
    tool_use: str | None
    """The template for conversations with tools, if there is a separate one."""


def find_file(checkpoint: Checkpoint, name: str) -> Path | None:
    """Returns the adapter's file of this name, or else the model's."""
    adapter = checkpoint.requested_adapter
    adapter_path = _path_if_present(adapter, name) if adapter else None
    return adapter_path or checkpoint.file(name)


def find_vocabulary(checkpoint: Checkpoint) -> Path | None:
    """Returns the file that holds the tokenizer's vocabulary, unless that is the GGUF file."""
    return (
        find_file(checkpoint, "tokenizer.json") or checkpoint.file("tiktoken.model") or checkpoint.file("tekken.json")
    )


def describe_vocabulary(checkpoint: Checkpoint) -> str:
    """Names what a checkpoint without a tokenizer lacks, for an error message."""
    return "tokenizer in its metadata" if checkpoint.gguf else "tokenizer.json, tiktoken.model or tekken.json"


def find_config(checkpoint: Checkpoint, name: str) -> Config:
    """Reads the JSON file that `find_file` finds. Without one, the result is empty."""
    path = find_file(checkpoint, name)
    if path is None:
        return Config({}, name)
    adapter = checkpoint.requested_adapter
    if adapter and adapter.size(name) is not None:
        return Config(Config.read(path).values, f"{name} of the adapter {adapter.name}")
    return Config.read(path)


def find_templates(checkpoint: Checkpoint) -> Templates | None:
    """Returns the adapter's chat templates, or else the model's. The two are never mixed."""
    adapter = checkpoint.requested_adapter
    adapter_templates = _select(_read_templates(adapter), owner=f"The adapter {adapter.name}") if adapter else None
    return adapter_templates or model_templates(checkpoint)


def model_templates(checkpoint: Checkpoint) -> Templates | None:
    """Returns the model's own chat templates, whatever its adapter has. Without any, it may get one of ours."""
    templates = chat_templates(checkpoint.gguf) if checkpoint.gguf else _read_templates(checkpoint.source)
    if "default" not in templates and (builtin := builtin_template(checkpoint)):
        templates["default"] = builtin
    return _select(templates, owner="The model")


def given_templates(given: str | os.PathLike[str]) -> Templates:
    """Returns the templates of `--chat-template`: Jinja text, a file of it, or a JSON file with `chat_template`."""
    if not isinstance(given, str | os.PathLike):
        raise TightfitError(f"chat_template must be a file or Jinja text, not {given!r:.60}.")
    if isinstance(given, str) and _JINJA_TAG.search(given):
        return Templates("--chat-template", given, tool_use=None)
    path = Path(given).expanduser()
    text = read_text(path)
    if text.lstrip().startswith("```"):
        raise TightfitError(f"{path} begins with a Markdown fence, which would be in every prompt. Remove the fences.")
    is_json = _JSON_OBJECT.search(text)
    by_name = _templates_in_config(Config(parse_object(text, str(path)), path.name)) if is_json else {"default": text}
    templates = _select(by_name, owner=path.name)
    if templates is None or not _JINJA_TAG.search(templates.default):
        raise TightfitError(f"{path} holds no Jinja chat template.")
    return templates


def _select(templates: dict[str, str], *, owner: str) -> Templates | None:
    if "default" not in templates:
        return None
    return Templates(owner, templates["default"], templates.get("tool_use"))


def _read_templates(source: CheckpointSource) -> dict[str, str]:
    """Reads the templates of one model or adapter. As in transformers, a Jinja file wins over a template in JSON."""
    templates: dict[str, str] = {}
    for name, files in _JINJA_FILES.items():
        for file in files:
            path = _path_if_present(source, file)
            text = read_text(path) if path else ""
            if text:
                templates.setdefault(name, text)
    for file in _JSON_FILES:
        if "default" in templates:
            break
        if path := _path_if_present(source, file):
            templates = _templates_in_config(Config.read(path)) | templates
    return templates


def _templates_in_config(config: Config) -> dict[str, str]:
    """Reads `chat_template`, which is one template, a list of names and templates, or an object of them."""
    value = config.values.get("chat_template")
    if isinstance(value, list):
        value = {str(entry.get("name")): entry.get("template") for entry in value if isinstance(entry, dict)}
    by_name = value if isinstance(value, dict) else {"default": value}
    return {name: text for name, text in by_name.items() if text and isinstance(text, str)}


def _path_if_present(source: CheckpointSource, name: str) -> Path | None:
    return None if source.size(name) is None else source.paths([name])[0]

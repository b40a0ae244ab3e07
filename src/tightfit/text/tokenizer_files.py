"""Finds a model's tokenizer, chat templates and generation settings. An adapter's own come before the model's."""

from pathlib import Path
from typing import NamedTuple

from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.checkpoint.config import Config, read_text
from tightfit.checkpoint.source import CheckpointSource

# The names of the two templates that are used, and the files that may hold each.
_JINJA_FILES = {
    "default": ("chat_template.jinja", "additional_chat_templates/default.jinja"),
    "tool_use": ("additional_chat_templates/tool_use.jinja",),
}
_JSON_FILES = ("tokenizer_config.json", "chat_template.json")


class Templates(NamedTuple):
    owner: str
    """How an error names the model or adapter that they come from."""
    default: str
    tool_use: str | None


def find_file(checkpoint: Checkpoint, name: str) -> Path | None:
    """Returns the adapter's file of this name, or else the model's."""
    adapter = checkpoint.asked_adapter
    return (_path(adapter, name) if adapter else None) or checkpoint.file(name)


def find_vocabulary(checkpoint: Checkpoint) -> Path | None:
    """Returns the file that holds the tokenizer's vocabulary."""
    return find_file(checkpoint, "tokenizer.json") or checkpoint.file("tiktoken.model")


def find_config(checkpoint: Checkpoint, name: str) -> Config:
    """Reads the JSON file that `find_file` finds. Without one, the result is empty."""
    path = find_file(checkpoint, name)
    if path is None:
        return Config({}, name)
    adapter = checkpoint.asked_adapter
    if adapter and adapter.size(name) is not None:
        return Config(Config.read(path).values, f"{name} of the adapter {adapter.name}")
    return Config.read(path)


def find_templates(checkpoint: Checkpoint) -> Templates | None:
    """Returns the adapter's chat templates, or else the model's. The two are never mixed."""
    if (adapter := checkpoint.asked_adapter) and (own := read_templates(adapter, owner=f"The adapter {adapter.name}")):
        return own
    return read_templates(checkpoint.source)


def read_templates(source: CheckpointSource, owner: str = "The model") -> Templates | None:
    """Reads the templates of one model or adapter. As in transformers, a Jinja file wins over a template in JSON."""
    named: dict[str, str] = {}
    for name, files in _JINJA_FILES.items():
        for file in files:
            if (path := _path(source, file)) and (text := read_text(path)):
                named.setdefault(name, text)
    for file in _JSON_FILES:
        if "default" not in named and (path := _path(source, file)):
            named = _named_templates(Config.read(path)) | named
    return Templates(owner, named["default"], named.get("tool_use")) if "default" in named else None


def _named_templates(config: Config) -> dict[str, str]:
    """Reads `chat_template`, which is one template, a list of names and templates, or an object of them."""
    value = config.values.get("chat_template")
    if isinstance(value, list):
        value = {str(entry.get("name")): entry.get("template") for entry in value if isinstance(entry, dict)}
    named = value if isinstance(value, dict) else {"default": value}
    return {name: text for name, text in named.items() if text and isinstance(text, str)}


def _path(source: CheckpointSource, name: str) -> Path | None:
    return None if source.size(name) is None else source.paths([name])[0]

"""A checkpoint's JSON files, read with a check on every value."""

import json
from collections.abc import Callable, Mapping
from copy import copy
from pathlib import Path
from typing import Any

from tightfit.errors import CheckpointError
from tightfit.sizes import MB, format_size

_LARGEST_FILE = 100 * MB
_LARGEST_COUNT = 1 << 24
_WHOLE_MODEL = ("quantization", "quantization_config", "tie_word_embeddings")


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise CheckpointError(f"{path} is larger than the limit of {format_size(_LARGEST_FILE)}.")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    refuse_lfs_pointer(text[:64].encode(), str(path))
    return text


def refuse_lfs_pointer(start: bytes, name: str) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{name} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.")


def parse_object(text: str | bytes, name: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{name} is not valid JSON: {error}.") from error
    if not isinstance(value, dict):
        raise CheckpointError(f"{name} should hold a JSON object.")
    return value


class Config:
    """A JSON object whose getters name the file and the key when a value is wrong. Null counts as absent."""

    def __init__(self, values: Mapping[str, Any], name: str) -> None:
        self.values = values
        self.name = name
        self.used: dict[str, Any] = {}
        """The value that each getter gave, by key. Copies that fill in or change values share it."""
        self._defaulted: frozenset[str] = frozenset()

    @classmethod
    def read(cls, path: Path) -> "Config":
        return cls(parse_object(read_text(path), str(path)), path.name)

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def states(self, key: str) -> bool:
        """Whether the key has a value that is not a filled-in default."""
        return key in self and key not in self._defaulted

    def with_defaults(self, **defaults: object) -> "Config":
        """Fills in keys that are not there at all. An explicit null stays, as it does in transformers."""
        other = copy(self)
        other.values = {**defaults, **self.values}
        other._defaulted = self._defaulted | (defaults.keys() - self.values.keys())
        return other

    def with_values(self, **values: object) -> "Config":
        other = copy(self)
        other.values = {**self.values, **values}
        other._defaulted = self._defaulted - values.keys()
        return other

    def ignore(self, *keys: str) -> None:
        """Marks settings as read that are known to have no effect on this model."""
        self.used.update({key: self.values.get(key) for key in keys})

    def text_model(self) -> "Config":
        """The settings of a multimodal model's text model, with those of the whole that concern it too."""
        inner = self.section("text_config")
        if not inner.values:
            return self
        outer = {key: self.values[key] for key in _WHOLE_MODEL if key in self and key not in inner}
        tied = {"tie_word_embeddings": True} if self.flag("tie_word_embeddings") else {}
        return inner.with_values(**outer | tied)

    def integer(self, key: str, default: int | None = None, *, least: int = 1, most: int = _LARGEST_COUNT) -> int:
        def valid(value: Any) -> bool:
            return type(value) in (int, float) and least <= value <= most and value == int(value)

        return int(self._get(key, default, valid, f"a whole number from {least} to {most:,}"))

    def number(self, key: str, default: float | None = None) -> float:
        def valid(value: Any) -> bool:
            return type(value) in (int, float) and 0 < value < 1e30

        return float(self._get(key, default, valid, "a number above 0 and below 1e30"))

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self._get(key, default, lambda value: isinstance(value, bool), "true or false"))

    def text(self, key: str, default: str | None = None) -> str:
        return str(self._get(key, default, lambda value: isinstance(value, str), "text"))

    def section(self, key: str) -> "Config":
        return Config(self._get(key, {}, lambda value: isinstance(value, dict), "an object"), f"{self.name}, {key}")

    def sections(self) -> list["Config"]:
        """The values that are objects."""
        return [self.section(key) for key, value in self.values.items() if isinstance(value, dict)]

    def numbers(self, key: str, count: int) -> list[float]:
        values = self._get(key, None, lambda value: isinstance(value, list) and len(value) == count, f"{count} numbers")
        return [Config({key: value}, self.name).number(key) for value in values]

    def list_of(self, key: str, kind: type) -> list[Any]:
        """A list, which may be written as its one item."""

        def valid(value: Any) -> bool:
            return type(value) is kind or (isinstance(value, list) and all(type(item) is kind for item in value))

        value = self._get(key, [], valid, f"one {kind.__name__} or a list of them")
        return value if isinstance(value, list) else [value]

    def require(self, **supported: object) -> None:
        """Refuses settings that are there with any value but this one."""
        self.used.update(supported)
        for key, value in supported.items():
            if key in self and self.values[key] != value:
                raise self.unsupported(key, f"Only {json.dumps(value)} is.")

    def unsupported(self, key: str, supported: str) -> CheckpointError:
        return CheckpointError(f"{self.name}: {key} {self.values.get(key)!r:.80} is not supported. {supported}")

    def conflict(self, key: str, other: str, other_value: object) -> CheckpointError:
        return CheckpointError(
            f"{self.name}: {key} {self.values.get(key)!r:.80} disagrees with {other} {other_value!r:.80}. "
            "Correct the one that is wrong."
        )

    def _get(self, key: str, default: object, valid: Callable[[Any], bool], wanted: str) -> Any:
        value = self.values.get(key)
        if value is None:
            if default is None:
                raise CheckpointError(f"{self.name} has no {key}.")
            value = default
        elif not valid(value):
            raise CheckpointError(f"{self.name}: {key} should be {wanted}, not {value!r:.80}.")
        self.used[key] = value
        return value

"""Reads a checkpoint's JSON files, such as config.json, and checks every value as it is asked for."""

import json
from collections.abc import Callable, Mapping
from copy import copy
from pathlib import Path
from typing import Any

from tightfit.errors import CheckpointError
from tightfit.sizes import MB, format_size

LFS_PROBE_BYTES = 64
"""This much of a file's start is enough to recognize a Git LFS pointer."""

_MAX_FILE_BYTES = 100 * MB
_MAX_INTEGER = 1 << 24
# A multimodal config states these at its top level, but they apply to its text model too.
_INHERITED_KEYS = ("quantization", "quantization_config", "tie_word_embeddings")


def read_text(path: Path) -> str:
    """Reads one of a checkpoint's text files. Raises if it is too large, not UTF-8, or a Git LFS pointer."""
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise CheckpointError(f"{path} is larger than the limit of {format_size(_MAX_FILE_BYTES)}.")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    refuse_lfs_pointer(text[:LFS_PROBE_BYTES].encode(), str(path))
    return text


def refuse_lfs_pointer(start: bytes, name: str) -> None:
    """Raises if a file's first bytes show that it is the stub that a clone without Git LFS leaves."""
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{name} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.")


def parse_object(text: str | bytes, name: str) -> dict[str, Any]:
    """Parses a JSON object. `name` says in an error where the text came from."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{name} is not valid JSON: {error}.") from error
    if not isinstance(value, dict):
        raise CheckpointError(f"{name} should hold a JSON object.")
    return value


class Config:
    """A JSON object with typed getters, which name the file and the key when a value is wrong.

    Null counts as absent, and a getter whose default is None raises for an absent key. The getters also record what
    was read, so that a setting which no code has read can be refused instead of ignored.
    """

    def __init__(self, values: Mapping[str, Any], name: str) -> None:
        self.values = values
        self.name = name
        self.used: dict[str, Any] = {}
        """The value that each getter returned, by key. Copies from `with_defaults` and `with_values` share it."""
        self.looked_up: dict[str, Any] = {}
        """The part of `used` that has an effect, which leaves out what was only ignored or required."""
        self._defaulted: frozenset[str] = frozenset()

    @classmethod
    def read(cls, path: Path) -> "Config":
        return cls(parse_object(read_text(path), str(path)), path.name)

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def is_explicit(self, key: str) -> bool:
        """Returns whether the key has a value that did not come from `with_defaults`."""
        return key in self and key not in self._defaulted

    def with_defaults(self, **defaults: object) -> "Config":
        """Returns a copy with missing keys filled in. An explicit null stays, as it does in transformers."""
        other = copy(self)
        other.values = {**defaults, **self.values}
        other._defaulted = self._defaulted | (defaults.keys() - self.values.keys())
        return other

    def with_values(self, **values: object) -> "Config":
        """Returns a copy in which these values override the file's."""
        other = copy(self)
        other.values = {**self.values, **values}
        other._defaulted = self._defaulted - values.keys()
        return other

    def ignore(self, *keys: str) -> None:
        """Marks these settings as read, because they are known to have no effect on this model."""
        self.used.update({key: self.values.get(key) for key in keys})

    def text_model(self) -> "Config":
        """Returns a multimodal model's `text_config` with the top-level settings that it inherits, or else `self`."""
        text_config = self.section("text_config")
        if not text_config.values:
            return self
        inherited = {key: self.values[key] for key in _INHERITED_KEYS if key in self and key not in text_config}
        if self.flag("tie_word_embeddings"):  # true at the top level wins over false in the text model
            inherited["tie_word_embeddings"] = True
        return text_config.with_values(**inherited)

    def integer(self, key: str, default: int | None = None, *, least: int = 1, most: int = _MAX_INTEGER) -> int:
        """Returns a whole number from `least` to `most`. It may be written as a float, such as 4096.0."""

        def is_valid(value: Any) -> bool:
            return type(value) in (int, float) and least <= value <= most and value == int(value)

        return int(self._get(key, default, is_valid, f"a whole number from {least} to {most:,}"))

    def number(self, key: str, default: float | None = None) -> float:
        """Returns a positive, finite number."""

        def is_valid(value: Any) -> bool:
            return type(value) in (int, float) and 0 < value < 1e30

        return float(self._get(key, default, is_valid, "a number above 0 and below 1e30"))

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self._get(key, default, lambda value: isinstance(value, bool), "true or false"))

    def text(self, key: str, default: str | None = None) -> str:
        return str(self._get(key, default, lambda value: isinstance(value, str), "text"))

    def section(self, key: str) -> "Config":
        """Returns a nested object, which is empty if the key is absent."""
        values = self._get(key, {}, lambda value: isinstance(value, dict), "an object")
        return Config(values, f"{self.name}, {key}")

    def sections(self) -> list["Config"]:
        """Returns every nested object."""
        return [self.section(key) for key, value in self.values.items() if isinstance(value, dict)]

    def numbers(self, key: str, count: int) -> list[float]:
        """Returns a list of exactly `count` positive, finite numbers."""
        values = self._get(key, None, lambda value: isinstance(value, list) and len(value) == count, f"{count} numbers")
        return [Config({key: value}, self.name).number(key) for value in values]

    def list_of(self, key: str, kind: type) -> list[Any]:
        """Returns a list of values of one type. A single value counts as a list of one, and an absent key as empty."""

        def is_valid(value: Any) -> bool:
            return type(value) is kind or (isinstance(value, list) and all(type(item) is kind for item in value))

        value = self._get(key, [], is_valid, f"one {kind.__name__} or a list of them")
        return value if isinstance(value, list) else [value]

    def require(self, **supported: object) -> None:
        """Raises if one of these settings is present with any value but the supported one."""
        self.used.update(supported)
        for key, value in supported.items():
            if key in self and self.values[key] != value:
                raise self.unsupported(key, f"Only {json.dumps(value)} is supported.")

    def unsupported(self, key: str, supported: str) -> CheckpointError:
        """Returns the error for a value that is not supported. `supported` is a sentence that says what is."""
        return CheckpointError(f"{self.name}: {key} {self.values.get(key)!r:.80} is not supported. {supported}")

    def conflict(self, key: str, other: str, other_value: object) -> CheckpointError:
        """Returns the error for two settings that contradict each other."""
        return CheckpointError(
            f"{self.name}: {key} {self.values.get(key)!r:.80} disagrees with {other} {other_value!r:.80}. "
            "Correct the one that is wrong."
        )

    def _get(self, key: str, default: object, is_valid: Callable[[Any], bool], expected: str) -> Any:
        """Returns a checked value and records it as used. `expected` describes a valid value, for the error."""
        value = self.values.get(key)
        if value is None:
            if default is None:
                raise CheckpointError(f"{self.name} has no {key}.")
            value = default
        elif not is_valid(value):
            raise CheckpointError(f"{self.name}: {key} should be {expected}, not {value!r:.80}.")
        self.used[key] = value
        self.looked_up[key] = value
        return value

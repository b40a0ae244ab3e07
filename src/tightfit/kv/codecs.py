"""The KV codecs and their options, parsed from and printed as the text that `--kv` takes."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from tightfit.errors import TightfitError

GROUP_SIZES = 32, 64, 128, 256
_RANKS = range(1, 513)


class _CodecFamily(NamedTuple):
    """What may follow a family's name: a number, as in `affine4`, and options, as in `affine4:group=64`."""

    numbers: tuple[int, ...] | range
    options: dict[str, tuple[int, ...] | tuple[str, ...]]


_FAMILIES = {
    "exact": _CodecFamily((0,), {}),
    "int": _CodecFamily((8,), {}),
    "affine": _CodecFamily((2, 3, 4, 8), {"group": GROUP_SIZES}),
    "symmetric": _CodecFamily((2, 3, 4, 8), {"group": GROUP_SIZES}),
    "codebook": _CodecFamily((2, 3, 4), {"group": GROUP_SIZES}),
    "rotated": _CodecFamily((2, 3, 4), {"group": GROUP_SIZES}),
    "sketch": _CodecFamily(_RANKS, {"segments": (1, 2, 4)}),
    "projected": _CodecFamily(_RANKS, {"basis": ("hadamard", "dct", "shared")}),
}
_VALID_CODECS = (
    "There are: exact, int8, affine2|3|4|8, symmetric2|3|4|8, codebook2|3|4, rotated2|3|4 and, for keys only, "
    "sketchRANK and projectedRANK, as in sketch16/affine4. Or give auto by itself, which chooses for each layer."
)


@dataclass(frozen=True)
class Codec:
    """One way to store a page's keys or values. docs/kv.md describes each family."""

    family: str = "exact"
    number: int = 0
    """The bits of a code or, for `sketch` and `projected`, the rank."""
    group: int | None = None
    """How many of a token's values share a scale. None means the family's default."""
    segments: int = 1
    """For `sketch`: how many runs of tokens in a page get a basis of their own."""
    basis: str = "hadamard"
    """For `projected`."""

    @classmethod
    def parse(cls, text: str) -> "Codec":
        """Parses NAME[:OPTION=VALUE...], such as `affine4:group=64`."""
        name, *options = (part.strip() for part in text.lower().split(":"))
        family, number = _parse_name(name)
        allowed = _FAMILIES[family].options
        chosen = {}
        for option in options:
            key, _, value = (part.strip() for part in option.partition("="))
            choices = {str(choice): choice for choice in allowed.get(key, ())}
            if value not in choices:
                valid = ", ".join(f"{key}={'|'.join(map(str, values))}" for key, values in allowed.items())
                raise TightfitError(f"{name} has no option {option!r:.40}. It takes {valid or 'none'}.")
            chosen[key] = choices[value]
        return cls(family, number, **chosen)  # type: ignore[arg-type]

    def __str__(self) -> str:
        """Returns the text that `parse` takes, without the options that have their default value."""
        parts = [f"{self.family}{self.number or ''}"]
        for key in _FAMILIES[self.family].options:
            value = getattr(self, key)
            if value != getattr(Codec, key):
                parts.append(f"{key}={value}")
        return ":".join(parts)

    @property
    def keys_only(self) -> bool:
        return self.family in ("sketch", "projected")

    @property
    def runs_on_gpu(self) -> bool:
        return self.family in ("exact", "int", "affine", "symmetric")

    def for_values(self) -> "Codec":
        """Returns this codec, or refuses it if it cannot store values."""
        if self.keys_only:
            raise TightfitError(f"{self} is for keys only. Name a codec for the values too, as in {self}/affine4.")
        return self


class CodecPair(NamedTuple):
    """One layer's codecs for its keys and for its values."""

    keys: Codec = Codec()
    values: Codec = Codec()

    @classmethod
    def parse(cls, text: str) -> "CodecPair":
        """Parses KEYS/VALUES, or one codec for both."""
        keys, slash, values = text.partition("/")
        if not slash:
            values = keys
        return cls(Codec.parse(keys), Codec.parse(values).for_values())

    def __str__(self) -> str:
        return str(self.keys) if self.keys == self.values else f"{self.keys}/{self.values}"


EXACT = CodecPair()


def _parse_name(name: str) -> tuple[str, int]:
    """Splits a name such as `affine4` into its family and its number, which is 0 if there is none."""
    if match := re.fullmatch(r"([a-z]+)([1-9][0-9]{0,3})?", name):
        family = match[1]
        number = int(match[2] or 0)
        if family in _FAMILIES and number in _FAMILIES[family].numbers:
            return family, number
    raise TightfitError(f"There is no KV codec {name!r:.40}. {_VALID_CODECS}")

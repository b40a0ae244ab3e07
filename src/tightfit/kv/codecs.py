"""The names of codecs, as `--kv` spells them."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from tightfit.errors import TightfitError

_RANKS = range(1, 513)
GROUPS = 32, 64, 128, 256


class _Family(NamedTuple):
    numbers: tuple[int, ...] | range
    options: dict[str, tuple[int, ...] | tuple[str, ...]]


_FAMILIES = {
    "exact": _Family((0,), {}),
    "int": _Family((8,), {}),
    "affine": _Family((2, 3, 4, 8), {"group": GROUPS}),
    "symmetric": _Family((2, 3, 4, 8), {"group": GROUPS}),
    "codebook": _Family((2, 3, 4), {"group": GROUPS}),
    "rotated": _Family((2, 3, 4), {"group": GROUPS}),
    "sketch": _Family(_RANKS, {"segments": (1, 2, 4)}),
    "projected": _Family(_RANKS, {"basis": ("hadamard", "dct", "shared")}),
}
_VALID = (
    "There are: exact, int8, affine2|3|4|8, symmetric2|3|4|8, codebook2|3|4, rotated2|3|4 and, for keys only, "
    "sketchRANK and projectedRANK, as in sketch16/affine4. Or auto, alone, chooses for each layer."
)


@dataclass(frozen=True)
class Codec:
    family: str = "exact"
    number: int = 0
    """Bits, or a rank."""
    group: int | None = None
    segments: int = 1
    basis: str = "hadamard"

    @classmethod
    def parse(cls, text: str) -> "Codec":
        name, *options = (part.strip() for part in text.lower().split(":"))
        match = re.fullmatch(r"([a-z]+)([1-9][0-9]{0,3})?", name)
        if not match or match[1] not in _FAMILIES or int(match[2] or 0) not in _FAMILIES[match[1]].numbers:
            raise TightfitError(f"There is no KV codec {name!r:.40}. {_VALID}")
        allowed, chosen = _FAMILIES[match[1]].options, {}
        for option in options:
            key, _, value = (part.strip() for part in option.partition("="))
            spellings = {str(each): each for each in allowed.get(key, ())}
            if value not in spellings:
                valid = ", ".join(f"{key}={'|'.join(map(str, values))}" for key, values in allowed.items())
                raise TightfitError(f"{name} has no option {option!r:.40}. It takes {valid or 'none'}.")
            chosen[key] = spellings[value]
        return cls(match[1], int(match[2] or 0), **chosen)  # type: ignore[arg-type]

    def __str__(self) -> str:
        options = (key for key in _FAMILIES[self.family].options if getattr(self, key) != getattr(Codec, key))
        return ":".join([f"{self.family}{self.number or ''}", *(f"{key}={getattr(self, key)}" for key in options)])

    @property
    def keys_only(self) -> bool:
        return self.family in ("sketch", "projected")

    @property
    def on_gpu(self) -> bool:
        return self.family in ("exact", "int", "affine", "symmetric")

    def for_values(self) -> "Codec":
        if self.keys_only:
            raise TightfitError(f"{self} is for keys only. Name a codec for the values too, as in {self}/affine4.")
        return self


class CodecPair(NamedTuple):
    keys: Codec = Codec()
    values: Codec = Codec()

    @classmethod
    def parse(cls, text: str) -> "CodecPair":
        """One codec, or KEYS/VALUES."""
        keys, slash, values = text.partition("/")
        return cls(Codec.parse(keys), Codec.parse(values if slash else keys).for_values())

    def __str__(self) -> str:
        return str(self.keys) if self.keys == self.values else f"{self.keys}/{self.values}"


EXACT = CodecPair()

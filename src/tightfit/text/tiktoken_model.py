"""Kimi's tiktoken.model: a line for each token, with its bytes in base64 and its rank. 256 special ids follow those.

The checkpoint defines its tokenizer in Python. That file is parsed for the pattern that splits text, and never run.
"""

import ast
import base64
import re
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from pathlib import Path

import tiktoken

from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.checkpoint.config import read_text
from tightfit.errors import CheckpointError
from tightfit.sizes import MB

_SPECIAL_IDS = 256
_LONGEST_RUN = 25_000  # Kimi cuts longer runs of spaces, or of other characters, which would overflow the regex's stack
_LARGEST_SOURCE = 200_000
_PER_ENTRY, _LIBRARY = 480, 12 * MB  # resident bytes, a little above what tiktoken 0.14 takes

# o200k's pattern, but runs of Han come off first and are no letters.
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_WORDS = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{cases}(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    for cases in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*")
)
_KIMI_PATTERN = "|".join(
    [r"\p{Han}+", *_WORDS, r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"]
)


class TiktokenModel:
    def __init__(self, path: Path, checkpoint: Checkpoint) -> None:
        ranks = _read_ranks(path)
        named = checkpoint.optional_config("tokenizer_config.json").section("added_tokens_decoder")
        entries = {id: named.section(str(id)) for id in range(len(ranks), len(ranks) + _SPECIAL_IDS)}
        added = {entry.text("content", f"<|reserved_token_{id}|>"): id for id, entry in entries.items()}
        self.added_tokens: Mapping[str, int] = added
        if len(self.added_tokens) < _SPECIAL_IDS or "" in self.added_tokens:
            raise CheckpointError(f"{named.name} names a token twice, or has one without text.")
        self.special_tokens: Mapping[str, int] = {
            text: id for text, id in self.added_tokens.items() if entries[id].flag("special", True)
        }
        self.hidden_ids: Set[int] = set(self.special_tokens.values())
        self._size = len(ranks) + _SPECIAL_IDS
        self.own_bytes = self.parsing_bytes = _LIBRARY + _PER_ENTRY * len(ranks)
        try:
            self._encoding = tiktoken.Encoding(
                path.name, pat_str=_read_pattern(checkpoint), mergeable_ranks=ranks, special_tokens=added
            )
        except ValueError as error:
            raise CheckpointError(f"{checkpoint.source.name}'s tokenizer has a bad pattern: {error}.") from error

    def id_of(self, token: str) -> int | None:
        return self.added_tokens.get(token)

    def reserve(self, tokens: Collection[str]) -> None:
        self.special_tokens = {**self.special_tokens, **{text: self.added_tokens[text] for text in tokens}}

    def yield_to_threads(self) -> None:
        """tiktoken always does."""

    def encode(self, text: str, *, start: bool, controls: bool) -> list[int]:
        allowed = self.added_tokens.keys() if controls else self.added_tokens.keys() - self.special_tokens.keys()
        parts = (
            self._encoding.encode(part, allowed_special=set(allowed), disallowed_special=()) for part in _cut(text)
        )
        return [id for part in parts for id in part]

    def decode(self, ids: Sequence[int]) -> str:
        return self._encoding.decode([id for id in ids if id < self._size and id not in self.hidden_ids])

    def token_bytes(self, id: int) -> bytes:
        return self._encoding.decode_single_token_bytes(id) if 0 <= id < self._size else b""


def _cut(text: str) -> Iterator[str]:
    start = 0
    for run in re.finditer(r"\s+|\S+", text) if len(text) > _LONGEST_RUN else ():
        for stop in range(run.start() + _LONGEST_RUN, run.end(), _LONGEST_RUN):
            yield text[start:stop]
            start = stop
    yield text[start:]


def _read_ranks(path: Path) -> dict[bytes, int]:
    """tiktoken's own reader would keep a copy of the file in a temporary folder, and trust it the next time."""
    try:
        lines = (line.split() for line in read_text(path).splitlines() if line.strip())
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
    except ValueError as error:
        raise CheckpointError(f"{path} is damaged: each line should be a token in base64 and its rank.") from error
    if sorted(ranks.values()) != list(range(len(ranks))) or any(bytes([byte]) not in ranks for byte in range(256)):
        raise CheckpointError(f"{path} is damaged: its ranks have gaps or repeats, or a single byte has none.")
    return ranks


def _read_pattern(checkpoint: Checkpoint) -> str:
    """The literal in `pat_str = "|".join([...])`, or Kimi's if the checkpoint states none."""
    path = checkpoint.file("tokenization_kimi.py")
    if path is None:
        return _KIMI_PATTERN
    source = read_text(path)
    try:
        if len(source) > _LARGEST_SOURCE:
            raise ValueError(f"it has more than {_LARGEST_SOURCE:,} characters")
        for node in ast.walk(ast.parse(source)):
            match node:
                case ast.Assign([ast.Name("pat_str")], ast.Call(ast.Attribute(ast.Constant("|"), "join"), [parts])):
                    return "|".join(ast.literal_eval(parts))
                case ast.Assign([ast.Name("pat_str")], value):
                    return "".join(ast.literal_eval(value))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        raise CheckpointError(f"{path} does not state its pat_str as plain text: {error}.") from error
    return _KIMI_PATTERN

"""The tokenizer backend for Kimi's tiktoken.model and Mistral's tekken.json, which uses the tiktoken library.

Kimi's file has a line for each token, with its bytes in base64 and its rank. 256 ids for added tokens follow those.
Its checkpoint defines its tokenizer in Python. That file is parsed for the pre-tokenizer's regex, and is never run.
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
from tightfit.text.pre_tokenizers import KIMI_PATTERN
from tightfit.text.ranked_vocabulary import RankedVocabulary
from tightfit.text.tekken_json import read_tekken

_NUM_ADDED_TOKENS = 256
# Kimi splits longer runs of spaces, or of other characters, because they would overflow the regex engine's stack.
_MAX_RUN_CHARS = 25_000
_MAX_SOURCE_CHARS = 200_000

# Resident memory, a little above what tiktoken 0.14 takes.
_BYTES_PER_VOCAB_ENTRY = 480
_LIBRARY_BYTES = 12 * MB


class TiktokenModel:
    """The `TokenizerBackend` for a tiktoken.model or a tekken.json file."""

    def __init__(self, path: Path, checkpoint: Checkpoint) -> None:
        vocabulary = read_ranked_vocabulary(path, checkpoint)
        self._vocab_size = len(vocabulary.ranks) + len(vocabulary.added_tokens)
        self.added_tokens: Mapping[str, int] = vocabulary.added_tokens
        self.special_tokens = vocabulary.special_tokens
        self.hidden_ids: Set[int] = set(self.special_tokens.values())
        self.named_tokens = vocabulary.named_tokens
        self._bos_id = self.added_tokens.get(self.named_tokens.get("bos_token", ""))

        self.resident_bytes = _LIBRARY_BYTES + _BYTES_PER_VOCAB_ENTRY * len(vocabulary.ranks)
        self.parsing_bytes = max(self.resident_bytes, vocabulary.parsing_bytes)
        try:
            self._encoding = tiktoken.Encoding(
                path.name,
                pat_str=vocabulary.pattern,
                mergeable_ranks=vocabulary.ranks,
                special_tokens=vocabulary.added_tokens,
            )
        except ValueError as error:
            raise CheckpointError(f"{checkpoint.source.name}'s tokenizer has a bad pattern: {error}.") from error

    def token_to_id(self, token: str) -> int | None:
        return self.added_tokens.get(token)

    def make_special(self, tokens: Collection[str]) -> None:
        ids = {text: self.added_tokens[text] for text in tokens}
        self.special_tokens = {**self.special_tokens, **ids}

    def enable_gil_release(self) -> None:
        """Does nothing, since tiktoken always releases the GIL."""

    def encode(self, text: str, *, add_special_tokens: bool, parse_special: bool) -> list[int]:
        allowed = set(self.added_tokens)
        if not parse_special:
            allowed.difference_update(self.special_tokens)
        ids = [self._bos_id] if add_special_tokens and self._bos_id is not None else []
        for part in _split_long_runs(text):
            ids += self._encoding.encode(part, allowed_special=allowed, disallowed_special=())
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return self._encoding.decode([id for id in ids if id < self._vocab_size and id not in self.hidden_ids])

    def token_bytes(self, id: int) -> bytes:
        return self._encoding.decode_single_token_bytes(id) if 0 <= id < self._vocab_size else b""


def read_ranked_vocabulary(path: Path, checkpoint: Checkpoint) -> RankedVocabulary:
    """Reads a tiktoken.model or a tekken.json."""
    return read_tekken(path) if path.name == "tekken.json" else _read_tiktoken(path, checkpoint)


def _split_long_runs(text: str) -> Iterator[str]:
    """Yields `text` in parts, so that no part has a run of spaces or of non-spaces longer than `_MAX_RUN_CHARS`."""
    start = 0
    if len(text) > _MAX_RUN_CHARS:
        for run in re.finditer(r"\s+|\S+", text):
            for end in range(run.start() + _MAX_RUN_CHARS, run.end(), _MAX_RUN_CHARS):
                yield text[start:end]
                start = end
    yield text[start:]


def _read_tiktoken(path: Path, checkpoint: Checkpoint) -> RankedVocabulary:
    """Reads a tiktoken.model, with the added tokens that tokenizer_config.json names."""
    ranks = _read_ranks(path)
    added_config = checkpoint.optional_config("tokenizer_config.json").section("added_tokens_decoder")
    entries = {id: added_config.section(str(id)) for id in range(len(ranks), len(ranks) + _NUM_ADDED_TOKENS)}
    added = {entry.text("content", f"<|reserved_token_{id}|>"): id for id, entry in entries.items()}
    if len(added) < _NUM_ADDED_TOKENS or "" in added:
        raise CheckpointError(f"{added_config.name} names a token twice, or has one without text.")
    return RankedVocabulary(
        ranks=ranks,
        pattern=_read_pattern(checkpoint),
        added_tokens=added,
        special_tokens={text: id for text, id in added.items() if entries[id].flag("special", True)},
        named_tokens={},
    )


def _read_ranks(path: Path) -> dict[bytes, int]:
    """Reads the merge rank of each token, which is also its id.

    tiktoken's own reader would keep a copy of the file in a temporary folder, and trust that copy the next time.
    """
    try:
        lines = (line.split() for line in read_text(path).splitlines() if line.strip())
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
    except ValueError as error:
        raise CheckpointError(f"{path} is damaged: each line should be a token in base64 and its rank.") from error
    are_consecutive = sorted(ranks.values()) == list(range(len(ranks)))
    has_every_byte = all(bytes([byte]) in ranks for byte in range(256))
    if not (are_consecutive and has_every_byte):
        raise CheckpointError(f"{path} is damaged: its ranks have gaps or repeats, or a single byte has none.")
    return ranks


def _read_pattern(checkpoint: Checkpoint) -> str:
    """Returns the regex that the checkpoint's code assigns to `pat_str`, or Kimi's if it assigns none.

    The assignment must be a literal string, or `"|".join([...])` of literal strings.
    """
    path = checkpoint.file("tokenization_kimi.py")
    if path is None:
        return KIMI_PATTERN
    source = read_text(path)
    try:
        if len(source) > _MAX_SOURCE_CHARS:
            raise ValueError(f"it has more than {_MAX_SOURCE_CHARS:,} characters")
        for node in ast.walk(ast.parse(source)):
            match node:
                case ast.Assign([ast.Name("pat_str")], ast.Call(ast.Attribute(ast.Constant("|"), "join"), [parts])):
                    return "|".join(ast.literal_eval(parts))
                case ast.Assign([ast.Name("pat_str")], value):
                    return "".join(ast.literal_eval(value))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        raise CheckpointError(f"{path} does not state its pat_str as plain text: {error}.") from error
    return KIMI_PATTERN

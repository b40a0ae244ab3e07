"""A GGUF file's tokens and their types."""

from collections.abc import Iterator
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tightfit.checkpoint.gguf.model_files import GgufModel
from tightfit.errors import CheckpointError
from tightfit.text.gguf.settings import END_TOKENS, TOKENS

# Several times the largest that are published. A damaged header must not take the machine's memory.
_MAX_TOKENS = 1 << 20
_MAX_ADDED_BYTES = 1 << 20

# Resident memory, a little above what CPython 3.11 takes.
_BYTES_PER_TOKEN = 150
_BYTES_PER_ADDED_TOKEN = 1000  # in several dicts, and in the regexes that find it


class TokenType(IntEnum):
    """The values of `tokenizer.ggml.token_type`."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class Vocabulary:
    """The tokens of a GGUF file, each kept as the bytes that the file has for it."""

    def __init__(self, gguf: GgufModel) -> None:
        self._gguf = gguf
        size = gguf.array_length(TOKENS) or 0
        if size > _MAX_TOKENS:
            raise CheckpointError(f"{gguf.name} has {size:,} tokens, and the limit is {_MAX_TOKENS:,}.")
        self.tokens = list(read_strings(gguf, TOKENS))
        self.types = self._read_types()
        self.ordinary_ids = dict(zip(self.tokens, range(size), strict=True))
        """The id of each token that ordinary text may be encoded to."""

        end_ids = [self.ordinary_ids[token] for token in map(str.encode, END_TOKENS) if token in self.ordinary_ids]
        self.types[end_ids] = TokenType.CONTROL  # older converters left some as ordinary tokens
        self._drop_added_tokens_without_embedding()
        self.special_ids = self._ids_of(TokenType.CONTROL, TokenType.UNKNOWN)
        self.added_tokens = self._read_added_tokens(self.special_ids + self._ids_of(TokenType.USER_DEFINED))
        """The control and user-defined tokens, which are found in a text before it is split."""
        for id in self.special_ids + self._ids_of(TokenType.UNUSED):
            self.ordinary_ids.pop(self.tokens[id], None)

        text_bytes = sum(map(len, self.tokens))
        self.resident_bytes = text_bytes + _BYTES_PER_TOKEN * size + _BYTES_PER_ADDED_TOKEN * len(self.added_tokens)

    def read_numbers(self, key: str) -> NDArray[Any]:
        """Reads an array that has a number for each token."""
        numbers = self._gguf.read_array(key)
        if not isinstance(numbers, np.ndarray) or len(numbers) < len(self.tokens):
            raise CheckpointError(
                f"{self._gguf.name}: {key} should have a number for each of {len(self.tokens):,} tokens."
            )
        return numbers[: len(self.tokens)]

    def text(self, id: int) -> str:
        return self.tokens[id].decode(errors="replace")

    def _read_types(self) -> NDArray[np.uint8]:
        key = "tokenizer.ggml.token_type"
        types = self.read_numbers(key)
        unknown = types[~np.isin(types, list(TokenType))]
        if unknown.size:
            raise CheckpointError(f"{self._gguf.name}: {key} has the unknown type {unknown[0]}.")
        return types.astype(np.uint8)

    def _drop_added_tokens_without_embedding(self) -> None:
        """Makes them unused, so that their text is ordinary. ollama's Gemma 3 lists a token for images in this way."""
        for tensor in self._gguf.tensors:
            if tensor.name == "token_embd.weight" and tensor.shape:
                extra_types = self.types[tensor.shape[0] :]
                extra_types[np.isin(extra_types, (TokenType.CONTROL, TokenType.USER_DEFINED))] = TokenType.UNUSED

    def _ids_of(self, *types: TokenType) -> list[int]:
        ids: list[int] = np.flatnonzero(np.isin(self.types, types)).tolist()
        return ids

    def _read_added_tokens(self, ids: list[int]) -> dict[str, int]:
        if sum(len(self.tokens[id]) for id in ids) > _MAX_ADDED_BYTES:
            raise CheckpointError(
                f"{self._gguf.name}: its control and user-defined tokens have more than {_MAX_ADDED_BYTES:,} bytes."
            )
        try:
            return {self.tokens[id].decode(): id for id in ids if self.tokens[id]}
        except UnicodeDecodeError as error:
            raise CheckpointError(f"{self._gguf.name}: the token {error.object!r:.40} is not UTF-8 text.") from error


def read_strings(gguf: GgufModel, key: str) -> Iterator[bytes]:
    strings = gguf.read_array(key)
    if isinstance(strings, np.ndarray):
        raise CheckpointError(f"{gguf.name}: {key} should be a list of strings, not of numbers.")
    return strings

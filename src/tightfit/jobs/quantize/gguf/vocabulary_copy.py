"""Carries the tokenizer of a GGUF source over to the output."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import cast

import numpy as np

from tightfit.checkpoint.gguf.model_files import GgufModel
from tightfit.jobs.quantize.gguf.header import Metadata, MetadataValue, PackedStrings, ValueType
from tightfit.jobs.quantize.gguf.vocabulary_formats import filler_token
from tightfit.text.gguf.backend import GgufTokenizer
from tightfit.text.gguf.settings import TOKENS, id_of_role
from tightfit.text.gguf.vocabulary import TokenType, read_strings

# The arrays of numbers that have an item for each token, with the type that llama.cpp reads and the item of a filler.
_TOKEN_COLUMNS: dict[str, tuple[ValueType, int]] = {
    "tokenizer.ggml.token_type": ("int32", TokenType.UNUSED),
    "tokenizer.ggml.scores": ("float32", 0),
}
_LONG_ARRAYS = (TOKENS, *_TOKEN_COLUMNS, "tokenizer.ggml.merges")
_ID_KEY_SUFFIX = "_token_id"


def copy_tokenizer(gguf: GgufModel, tokenizer: GgufTokenizer, *, vocab_size: int) -> Metadata:
    """Returns the file's `tokenizer.` keys, with what ollama's files need mended before llama.cpp reads them rightly.

    Those may list more or fewer tokens than the embedding has rows, and may misname their pre-tokenizer.
    """
    long_arrays = [key for key in _LONG_ARRAYS if gguf.array_length(key) is not None]
    metadata: Metadata = {}
    for key in dict.fromkeys([*long_arrays, *gguf.metadata.values]):
        if key == TOKENS:
            metadata[key] = MetadataValue("string", PackedStrings(_tokens(gguf, vocab_size)))
        elif key in _TOKEN_COLUMNS:
            metadata[key] = _column(gguf, key, vocab_size)
        elif key.startswith("tokenizer.ggml.") and key.endswith(_ID_KEY_SUFFIX):
            id = id_of_role(gguf, key.removeprefix("tokenizer.ggml.").removesuffix(_ID_KEY_SUFFIX))
            if id is not None and id < vocab_size:
                metadata[key] = MetadataValue("uint32", id)
        elif key.startswith("tokenizer."):
            metadata[key] = copy_value(gguf, key)
    return metadata | {key: _typed(value) for key, value in tokenizer.resolved_settings.items()}


def copy_value(gguf: GgufModel, key: str) -> MetadataValue:
    """Returns one of the file's values. A single number gets the type that llama.cpp uses for most of its kind."""
    if gguf.array_length(key) is None:
        return _typed(gguf.metadata.values[key])
    items = gguf.read_array(key)
    if isinstance(items, np.ndarray):
        return MetadataValue(cast(ValueType, items.dtype.name), items)
    return MetadataValue("string", PackedStrings(items))


def _typed(value: str | float) -> MetadataValue:
    match value:
        case str():
            return MetadataValue("string", value)
        case bool():
            return MetadataValue("bool", value)
        case int():
            return MetadataValue("uint32" if 0 <= value < 2**32 else "int64", value)
        case _:
            return MetadataValue("float32", value)


def _tokens(gguf: GgufModel, vocab_size: int) -> Iterator[bytes]:
    fillers = (filler_token(id).encode() for id in range(gguf.array_length(TOKENS) or 0, vocab_size))
    return islice(chain(read_strings(gguf, TOKENS), fillers), vocab_size)


def _column(gguf: GgufModel, key: str, vocab_size: int) -> MetadataValue:
    value_type, filler = _TOKEN_COLUMNS[key]
    column = np.full(vocab_size, filler, value_type)
    given = np.asarray(gguf.read_array(key))[: min(vocab_size, gguf.array_length(TOKENS) or 0)]
    column[: len(given)] = given
    return MetadataValue(value_type, column)

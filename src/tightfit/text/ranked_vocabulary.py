"""`RankedVocabulary`, a byte-level BPE vocabulary as the tiktoken library takes it."""

from collections.abc import Mapping
from typing import NamedTuple


class RankedVocabulary(NamedTuple):
    """What tiktoken.model or tekken.json holds. A token's id is also its rank: the lowest merges first."""

    ranks: dict[bytes, int]
    pattern: str
    """The regex that splits a text into words."""
    added_tokens: dict[str, int]
    special_tokens: Mapping[str, int]
    named_tokens: Mapping[str, str]
    """If this has a `bos_token`, a text begins with it."""
    parsing_bytes: int = 0
    """The peak memory that reading the file took."""

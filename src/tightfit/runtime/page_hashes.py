"""The hashes of a prompt's pages, by which the prefix cache and the prompt cache find what they hold of it."""

from array import array
from bisect import bisect_left
from collections.abc import Sequence
from hashlib import blake2b

from tightfit.ops import PAGE_TOKENS

_HASH_BYTES = 20


def hash_pages(tokens: "array[int]", pages: int, *, cache_scope: bytes, system_tokens: int) -> list[bytes]:
    """Returns a hash of the first 0, 1, ..., `pages` pages of `tokens`.

    Each covers the one before it, and the first covers the scope and the length of the system prompt. The hash is
    cryptographic, since a client that could make two collide would be given another's pages.
    """
    hashes = [_digest(system_tokens.to_bytes(8, "little") + cache_scope)]
    for start in range(0, pages * PAGE_TOKENS, PAGE_TOKENS):
        hashes.append(_digest(hashes[-1] + tokens[start : start + PAGE_TOKENS].tobytes()))
    return hashes


def common_pages(one: Sequence[bytes], other: Sequence[bytes]) -> int:
    """Returns how many leading pages two prompts share, given their hashes. It is -1 if they may share nothing."""
    indices = range(min(len(one), len(other)))
    return bisect_left(indices, True, key=lambda index: one[index] != other[index]) - 1


def _digest(data: bytes) -> bytes:
    return blake2b(data, digest_size=_HASH_BYTES).digest()

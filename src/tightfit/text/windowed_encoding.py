"""Encodes a text of any length a window at a time, and gives the ids that encoding it whole would.

A tokenizer takes hundreds of times a text's size in memory. It is wrong near the two ends of a window, where words and
special tokens are cut, so windows overlap, and are joined at tokens that both have in the same place. That is exact
even inside a word, because a list of tokens is what BPE gives if and only if each adjacent pair of them is.

No offsets are needed to find that place. The overlap is also encoded alone. It ends where the earlier window does, and
starts where the later one does, so its tokens line up with the last ones of the first and the first ones of the second.
"""

import re
from array import array
from collections.abc import Callable, Iterable
from itertools import chain

from tightfit.errors import TightfitError
from tightfit.sizes import MB

WINDOW_BYTES = 4 * MB
"""The peak memory that encoding one window takes."""

_WINDOW_CHARS = 4096
_MIN_OVERLAP_CHARS = 256
_LOOKAHEAD_CHARS = 64  # after a run of white space: enough for a special token that absorbs it
_WHITE_SPACE_RUN = re.compile(r"\s*")
_LINE_BREAK = re.compile(r"[\r\n]")

Encode = Callable[[str], list[int]]


def encode_in_windows(text: str, encode: Encode) -> "array[int]":
    """Returns `encode(text)`, without giving `encode` more than a few thousand characters at once."""
    if len(text) <= _WINDOW_CHARS:
        return array("i", encode(text))
    ids = array("i", encode(text[:_WINDOW_CHARS] + _lookahead(text, _WINDOW_CHARS)))
    overlap = _MIN_OVERLAP_CHARS
    for end in range(_WINDOW_CHARS, len(text), _WINDOW_CHARS):
        # In a run of digits or of one character, only some starts are in step with the tokens so far.
        overlaps = chain([overlap], range(_MIN_OVERLAP_CHARS, _WINDOW_CHARS + 1))
        overlap = _append_window(ids, text, encode, end=end, overlaps=overlaps)
    return ids


def _append_window(ids: "array[int]", text: str, encode: Encode, *, end: int, overlaps: Iterable[int]) -> int:
    """Extends `ids`, which encode the text up to `end`, by a window. Returns the first of `overlaps` that served."""
    next_end = end + _WINDOW_CHARS
    lookahead = _lookahead(text, end)
    next_lookahead = _lookahead(text, next_end)
    for overlap in overlaps:
        overlap_ids = encode(text[end - overlap : end] + lookahead)
        first_shared = len(overlap_ids) - _count_equal(reversed(overlap_ids), reversed(ids))
        if first_shared > len(overlap_ids) // 2:
            continue
        window_ids = encode(text[end - overlap : next_end] + next_lookahead)
        end_of_shared = _count_equal(overlap_ids, window_ids)
        if first_shared < end_of_shared:
            del ids[len(ids) - len(overlap_ids) + end_of_shared :]
            ids.extend(window_ids[end_of_shared:])
            return overlap
    raise TightfitError(
        f"The prompt cannot be tokenized: it has a run of more than {_WINDOW_CHARS:,} characters, such as white space, "
        "that this model's tokenizer takes as one. Shorten that run."
    )


def _lookahead(text: str, end: int) -> str:
    """Returns what a window needs from beyond its `end`, if that is inside a run of white space.

    How such a run begins depends on whether it has a later line break, and on what follows it, however far away.
    """
    run = _WHITE_SPACE_RUN.match(text, end)
    assert run
    if run.end() - end <= _LOOKAHEAD_CHARS:
        return text[end : run.end() + _LOOKAHEAD_CHARS]
    line_break = "\n" if _LINE_BREAK.search(text, end, run.end()) else ""
    return line_break + text[run.end() - 1 : run.end() + _LOOKAHEAD_CHARS]


def _count_equal(one: Iterable[int], other: Iterable[int]) -> int:
    """Counts the leading ids that two sequences have in common."""
    count = 0
    for left, right in zip(one, other, strict=False):
        if left != right:
            break
        count += 1
    return count

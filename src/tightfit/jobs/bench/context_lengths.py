"""Parses a benchmark's list of context lengths, in which a comma may also separate a number's thousands."""

import re
from itertools import pairwise

from tightfit.errors import TightfitError, check_integer

MAX_CONTEXT = 1 << 20

_MIN_CONTEXT = 16
_MAX_DIGITS = 8
_MAX_COUNT = 32
_GROUPED_NUMBER = re.compile(r"[1-9]\d{0,2}(,\d{3}){1,2}")
_USUAL_CONTEXTS = {multiple << shift for multiple in (1, 3, 5) for shift in range(10, 21)}


def parse_contexts(text: str, name: str = "--contexts") -> list[int]:
    """Parses a list of context lengths, and returns them sorted. `name` is what an error message calls the list.

    `128,512` is two lengths and `32,768` is one. What could well be either is refused with a question.
    """
    words = [word.strip(",") for word in text.replace(";", " ").split()]
    numbers = [number for word in words for number in word.split(",") if number]
    are_numbers = all(number.isdecimal() and len(number) <= _MAX_DIGITS for number in numbers)
    if not are_numbers or not 0 < len(numbers) <= _MAX_COUNT:
        raise TightfitError(f"{name} takes up to {_MAX_COUNT} lengths, such as 128,512,2048, not {text!r:.60}.")
    lengths = {length for word in words for length in _parse_word(word, name)}
    return sorted(check_integer("A context", length, _MIN_CONTEXT, MAX_CONTEXT) for length in lengths)


def _parse_word(word: str, name: str) -> list[int]:
    """Returns the lengths in digits and commas that have no space between them."""
    numbers = [number for number in word.split(",") if number]
    pairs = [(first, second) for first, second in pairwise(numbers) if _GROUPED_NUMBER.fullmatch(f"{first},{second}")]
    doubtful_pairs = [pair for pair in pairs if _is_one_length(*pair)]
    if doubtful_pairs and _GROUPED_NUMBER.fullmatch(word) and doubtful_pairs[0] == pairs[0]:
        joined = int("".join(numbers))
        if joined <= MAX_CONTEXT:
            return [joined]
    if len(numbers) == 2 and not all(map(_is_round, numbers)):
        doubtful_pairs = pairs
    if doubtful_pairs:
        first, second = doubtful_pairs[0]
        raise TightfitError(
            f"In {name}, is {first},{second} one length or two? Write {first}{second} for one, "
            "or put a space between two."
        )
    return [int(number) for number in numbers]


def _is_one_length(first: str, second: str) -> bool:
    """Returns whether two numbers make no list, as 8,192 and 64,000 do not, or make a usual context, as 32,768 does."""
    return int(first) < _MIN_CONTEXT or second.startswith("0") or int(first + second) in _USUAL_CONTEXTS


def _is_round(number: str) -> bool:
    return int(number) % 8 == 0 or int(number) % 10 == 0

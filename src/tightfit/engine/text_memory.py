"""The memory that rendering and tokenizing a prompt take outside the arena.

A chat template is a program that takes whole messages and returns one text. So this memory grows with the prompt, but
only for as long as the prompt is encoded. Each figure is a little above what was measured with CPython 3.11.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from tightfit.sizes import MB
from tightfit.text.tokenizer import Tokenizer
from tightfit.text.windowed_encoding import WINDOW_BYTES

RENDERED_COPIES = 7
"""How many copies of its text exist at once while a chat is escaped, rendered and compared with its continuations."""
ID_BYTES = 16
"""For a token: its id in an array that grows, and the copies of that."""

_TOKENIZED_COPIES = 4
_WINDOW_BYTES_PER_CHARACTER = 1024
_MESSAGE_BYTES = 1500
_CONTAINER_BYTES = 400
_BASE_BYTES = WINDOW_BYTES + MB
_BYTES_PER_CONTEXT_TOKEN = 136
_FOUR_BYTE_CHARACTER = re.compile("[\U00010000-\U0010ffff]")


class TextSize(NamedTuple):
    """The size of the texts in a prompt, and of the lists and mappings around them."""

    characters: int
    """A value that is not text counts as one."""
    rendered_bytes: int
    """Of one string that holds them all. Python stores each character as wide as the string's widest."""
    object_bytes: int

    def encoding_bytes(self, context: int) -> int:
        """Returns the most memory that rendering and tokenizing take, with the texts themselves."""
        window_bytes = min(WINDOW_BYTES, self.characters * _WINDOW_BYTES_PER_CHARACTER)
        rendering_bytes = RENDERED_COPIES * self.rendered_bytes
        tokenizing_bytes = _TOKENIZED_COPIES * self.rendered_bytes + window_bytes
        return max(rendering_bytes, tokenizing_bytes) + self.object_bytes + min(self.characters, context) * ID_BYTES


def max_encoding_bytes(context: int) -> int:
    """Returns the most memory that encoding a prompt may take. One that needs more is refused at every budget."""
    return _BASE_BYTES + context * _BYTES_PER_CONTEXT_TOKEN


def measure_texts(value: object, tokenizer: Tokenizer | None, *, context: int) -> TextSize:
    """Measures the texts in nested lists and mappings. It stops once they are far too large for the context."""
    limit = max_encoding_bytes(context)
    characters = 0
    escapes = 0
    object_bytes = 0
    character_bytes = 2  # the template's own text may be that wide
    pending = [value]
    while pending and characters + object_bytes <= limit:
        value = pending.pop()
        if isinstance(value, str):
            characters += max(1, len(value))
            escapes += tokenizer.count_escapes(value) if tokenizer else 0
            if not value.isascii() and _FOUR_BYTE_CHARACTER.search(value):
                character_bytes = 4
            continue
        characters += 1
        if isinstance(value, Mapping):
            object_bytes += _MESSAGE_BYTES if "role" in value else _CONTAINER_BYTES
            pending += value.values()
            pending += value.keys() - {"role", "content"}
        elif isinstance(value, list | tuple):
            object_bytes += _CONTAINER_BYTES
            pending += value
    return TextSize(characters, (characters + escapes) * character_bytes, object_bytes)

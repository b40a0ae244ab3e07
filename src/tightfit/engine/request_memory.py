"""The memory that a server's request takes outside the arena, while it is parsed and while it is in the queue.

Each figure is resident bytes, a little above what was measured with CPython 3.11 on x86-64 Linux.
"""

import re

from tightfit.sizes import KIB, MB
from tightfit.text.windowed_encoding import WINDOW_BYTES

STANDING_BYTES = 3 * MB
"""So much is set aside and never lent, so that short requests neither wait for a batch nor displace weights."""

# The most that parsing one body and tokenizing its prompts may take.
BASE_PARSING_BYTES = 13 * MB
PARSING_BYTES_PER_TOKEN = 320

QUEUE_SLOT_BYTES = 96 * KIB
"""For an answer's outputs, and the text and logprobs that have not yet gone to a file."""
PROMPT_TOKEN_BYTES = 5
"""For a prompt's token in the queue: its id, and its share of a page's hash."""
ANSWER_TOKEN_BYTES = 8
"""For a token that an answer may still generate: its id, and text that is held back."""
CACHED_TOKEN_BYTES = 8
"""For a token of a prompt in the prefix cache: its id, and its share of the index."""
QUEUE_BYTES_PER_TOKEN = 72
"""The least that the queue has for each token of the context. The largest decision needs 60."""

_FIXED_BYTES = 256 * KIB
_BYTES_PER_BODY_BYTE = 5  # copies of the JSON, and the ids of a list of prompts
_TEXT_COPIES = 8  # while a chat is escaped, rendered and compared with its continuations
_TOKENIZER_BYTES_PER_BYTE = 256
_LISTED_ID_BYTES = 72
# What each of these adds, through the objects that it makes. They count inside strings too, and as escapes there,
# because a tool call's arguments are parsed as JSON in turn.
_BYTES_BY_MARK = {b"{": 200, b"[": 200, b":": 200, b",": 40, b'"role"': 1000, rb"\u007": 200, rb"\u005": 200}
_FOUR_BYTE_CHARACTER = re.compile(rb"[\xf0-\xf4]|\\u[dD][89abAB]")


def max_parsing_bytes(context: int) -> int:
    return BASE_PARSING_BYTES + context * PARSING_BYTES_PER_TOKEN


def estimate_parsing_bytes(body: bytes | bytearray, *, context: int, more_text_copies: int = 0) -> int:
    """Returns the most memory that parsing a JSON body, and rendering and tokenizing its prompts, can take."""
    escapes = body.count(rb"\u") - body.count(rb"\\u")
    characters = len(body) - 5 * escapes
    character_bytes = 4 if _FOUR_BYTE_CHARACTER.search(body) else 2  # Python stores each as wide as a text's widest

    size = _FIXED_BYTES + len(body) * _BYTES_PER_BODY_BYTE
    size += characters * character_bytes * (_TEXT_COPIES + more_text_copies)
    size += sum(body.count(mark) * mark_bytes for mark, mark_bytes in _BYTES_BY_MARK.items())
    size += min(WINDOW_BYTES, len(body) * _TOKENIZER_BYTES_PER_BYTE)
    size += min(context, len(body)) * _LISTED_ID_BYTES
    return size

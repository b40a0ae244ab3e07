"""The memory that a server's request takes outside the arena, while it is parsed and while it is in the queue.

Each figure is resident bytes, a little above what was measured with CPython 3.11 on x86-64 Linux.
"""

import re
from typing import NamedTuple

from tightfit.engine.text_memory import ID_BYTES, RENDERED_COPIES
from tightfit.sizes import KIB, MB
from tightfit.text.structured_output import MATCHER_TOKEN_BYTES
from tightfit.text.windowed_encoding import WINDOW_BYTES

STANDING_BYTES = 3 * MB
"""So much is set aside and never lent, so that short requests neither wait for a batch nor displace weights."""

QUEUE_SLOT_BYTES = 96 * KIB
"""For an answer's outputs, and the text and logprobs that have not yet gone to a file."""
PROMPT_TOKEN_BYTES = 5
"""For a prompt's token in the queue: its id, and its share of a page's hash."""
ANSWER_TOKEN_BYTES = 8
"""For a token that an answer may still generate: its id, and text that is held back."""
CACHED_TOKEN_BYTES = 8
"""For a token of a prompt in the prefix cache: its id, and its share of the index."""

GRAMMAR_SHARE = 1 / 3
"""So much of the budget above the smallest may be borrowed for more grammars, or for a large one."""

PARSING_SHARE = 1 / 8
"""So much of the budget above the smallest may be borrowed for parsing."""
MAX_SCHEMA_BODY_BYTES = 2 * MB
"""A body that has a schema may be so large at any context, since an enforced schema need not be in the prompt."""
MAX_SCHEMA_PARSING_BYTES = 64 * MB
"""Such a body may take so much to parse, as far as the budget has it."""

LOGIT_BYTES = 4
MAX_SCORED_ROWS = 256
"""The most tokens of a prompt that one step scores, beside one for each running answer."""
SCORED_TOKEN_BYTES = 2 * KIB
"""For the logprobs of a prompt's token, until they are sent or go to a file."""

MAX_EMBEDDED_TEXTS = 2048
MAX_EMBEDDED_TOKENS = 400_000
"""In one request. OpenAI takes 300,000 of its own tokens, which are fewer than most models make of the same text."""
MAX_EMBEDDING_PARSING_BYTES = 30 * MB
MAX_EMBEDDING_SPOOL_BYTES = 256 * KIB
"""So much of a request's vectors waits in memory. More go to a file."""

_EMBEDDING_BODY_BYTES = 3 * MB
_QUEUED_EMBEDDING_BYTES = 5 * MB // 2
_BASE_BODY_BYTES = 256 * KIB
_BODY_BYTES_PER_TOKEN = 24  # escaped in JSON, a letter of most alphabets takes 6 bytes
_MIN_UPLOAD_BYTES = 16 * _BASE_BODY_BYTES
_BASE_PARSING_BYTES = 13 * MB
_OWN_PARSING_TOKENS = 8192  # with a context of up to this size, no body ever waits for the grammars
_BASE_QUEUED_ID_BYTES = MB
_QUEUED_ID_BYTES_PER_TOKEN = 36  # one answer, and the prompts of the largest body, if that is prose
_DECISION_BYTES_PER_TOKEN = 64  # the largest needs 60
_MIN_CACHED_TOKENS = 1 << 17

_FIXED_BYTES = 256 * KIB
_BYTES_PER_BODY_BYTE = 5  # copies of the JSON, and the ids of a list of prompts
_TEXT_COPIES = RENDERED_COPIES + 1  # and one while the JSON is validated
_TOKENIZER_BYTES_PER_BYTE = 256
_LISTED_ID_BYTES = 56  # for a prompt that comes as token ids
# What each of these adds, through the objects that it makes. They count inside strings too, and as escapes there,
# because a tool call's arguments are parsed as JSON in turn.
_BYTES_BY_MARK = {b"{": 200, b"[": 200, b":": 200, b",": 40, b'"role"': 1000, rb"\u007": 200, rb"\u005": 200}
_EMBEDDING_BYTES_BY_MARK = {b"{": 80, b"[": 100, b":": 160, b",": 44, b'"': 30}
_FOUR_BYTE_CHARACTER = re.compile(rb"[\xf0-\xf4]|\\u[dD][89abAB]")


class RequestPools(NamedTuple):
    """The sizes of the pools that a server's requests borrow from.

    The extras come from the budget above the smallest. They let fewer requests wait, and decide which are taken only
    for a large schema.
    """

    queue_slots: int
    has_console: bool = False
    """The console holds a call for as long as it runs, so it has a pool of `max_parsing_bytes` to itself."""
    embeds: bool = False
    has_grammars: bool = True
    """A server that only embeds has no reserve for grammars."""
    extra_parsing_bytes: int = 0
    extra_queue_bytes: int = 0
    extra_cached_tokens: int = 0
    extra_logit_bytes: int = 0
    """For scoring more of a prompt in each step."""

    def max_body_bytes(self, context: int) -> int:
        """Returns the most bytes that a request's body may have, unless it has a schema."""
        return max(max_request_bytes(context), _EMBEDDING_BODY_BYTES if self.embeds else 0)

    def max_schema_body_bytes(self, context: int) -> int:
        return max(self.max_body_bytes(context), MAX_SCHEMA_BODY_BYTES)

    def upload_bytes(self, context: int) -> int:
        """Returns the most that the bodies which are being received, or wait to be parsed, may have together."""
        return max(_MIN_UPLOAD_BYTES, self.max_schema_body_bytes(context))

    def parsing_bytes(self, context: int) -> int:
        """Returns what parsing has of its own. It takes the rest of what a body may need from the grammars."""
        most_bytes = max(max_parsing_bytes(context), MAX_EMBEDDING_PARSING_BYTES if self.embeds else 0)
        if not self.has_grammars:
            return most_bytes
        most_bytes = max(most_bytes, MAX_SCHEMA_PARSING_BYTES)
        return min(most_bytes, max_parsing_bytes(_OWN_PARSING_TOKENS) + self.extra_parsing_bytes)

    def max_queued_bytes(self, context: int) -> int:
        """Returns the most that one request may need in the queue."""
        id_bytes = _BASE_QUEUED_ID_BYTES + context * _QUEUED_ID_BYTES_PER_TOKEN
        decision_bytes = QUEUE_SLOT_BYTES + context * _DECISION_BYTES_PER_TOKEN
        embedding_bytes = _QUEUED_EMBEDDING_BYTES if self.embeds else 0
        return max(self.queue_slots * QUEUE_SLOT_BYTES + id_bytes, decision_bytes, embedding_bytes)

    def queue_bytes(self, context: int) -> int:
        return self.max_queued_bytes(context) + self.extra_queue_bytes

    def cached_tokens(self, context: int) -> int:
        """Returns how many tokens the prefix cache's prompts may have together."""
        return max(context, _MIN_CACHED_TOKENS) + self.extra_cached_tokens

    def total_bytes(self, context: int) -> int:
        request_bytes = self.upload_bytes(context) + self.parsing_bytes(context) + self.queue_bytes(context)
        request_bytes += self.extra_logit_bytes
        if self.has_console:
            request_bytes += max_parsing_bytes(context)
        return request_bytes + self.cached_tokens(context) * CACHED_TOKEN_BYTES


def max_request_bytes(context: int) -> int:
    """Returns the most bytes that a body may have, on a server that has this context and no embedding model."""
    return _BASE_BODY_BYTES + context * _BODY_BYTES_PER_TOKEN


def max_parsing_bytes(context: int) -> int:
    """Returns the most that parsing one body and tokenizing its prompts may take, at any budget."""
    return _BASE_PARSING_BYTES + context * MATCHER_TOKEN_BYTES


def estimate_parsing_bytes(body: bytes | bytearray, *, context: int, more_text_copies: int = 0) -> int:
    """Returns the most memory that parsing a JSON body, and rendering and tokenizing its prompts, can take."""
    escapes = body.count(rb"\u") - body.count(rb"\\u")
    characters = len(body) - 5 * escapes
    character_bytes = 4 if _FOUR_BYTE_CHARACTER.search(body) else 2  # Python stores each as wide as a text's widest

    size = _FIXED_BYTES + len(body) * _BYTES_PER_BODY_BYTE
    size += characters * character_bytes * (_TEXT_COPIES + more_text_copies)
    size += sum(body.count(mark) * mark_bytes for mark, mark_bytes in _BYTES_BY_MARK.items())
    size += min(WINDOW_BYTES, len(body) * _TOKENIZER_BYTES_PER_BYTE)
    size += min(context, len(body)) * ID_BYTES + min(context, body.count(b",")) * _LISTED_ID_BYTES
    return size


def estimate_embedding_parsing_bytes(body: bytes | bytearray) -> int:
    """Returns the most memory that parsing an embedding request, and tokenizing its texts, can take."""
    character_bytes = 4 if _FOUR_BYTE_CHARACTER.search(body) else 2
    is_ascii = body.isascii()
    size = _FIXED_BYTES + len(body) * (1 if is_ascii else character_bytes)  # the body as one string
    size += len(body) * (1 if is_ascii and rb"\u" not in body else character_bytes)  # the strings in it
    size += sum(body.count(mark) * mark_bytes for mark, mark_bytes in _EMBEDDING_BYTES_BY_MARK.items())
    size += min(WINDOW_BYTES, len(body) * _TOKENIZER_BYTES_PER_BYTE)
    return size + min(len(body), MAX_EMBEDDED_TOKENS) * ID_BYTES // 2

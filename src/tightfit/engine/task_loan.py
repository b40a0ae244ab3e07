"""What an engine that has one user borrows for its tasks, and for the texts that it encodes."""

from tightfit.engine.text_memory import max_encoding_bytes
from tightfit.memory.workload import Reserve
from tightfit.sizes import KIB

HELD_TOKEN_BYTES = 40
"""What a token takes outside the arena while its sequence lives: its text in a chat's history, and its id and hash."""
OUTPUT_BYTES = KIB
"""For a token that has been generated, and that the caller has not taken yet."""

_SHORT_TEXT_BYTES = 256 * KIB
_UNTAKEN_BYTES_PER_TOKEN = 256


def min_task_bytes(context: int) -> int:
    """Returns what holds a whole context's tokens, and is enough to encode a short text beside the weights."""
    return max(max_encoding_bytes(0) + _SHORT_TEXT_BYTES, context * HELD_TOKEN_BYTES)


def full_task_bytes(context: int) -> int:
    """Returns what is enough to encode the longest text beside the weights, while other sequences live."""
    return max(min_task_bytes(context), max_encoding_bytes(context) + context * HELD_TOKEN_BYTES)


def useful_task_bytes(context: int) -> int:
    """Returns what also holds the outputs of streams that run ahead of their readers."""
    return full_task_bytes(context) + context * _UNTAKEN_BYTES_PER_TOKEN


MIN_TASK_RESERVE = Reserve(by_context=(min_task_bytes,))
"""For an engine that can unload its model, and so encode a long text in the arena's place."""
FULL_TASK_RESERVE = Reserve(by_context=(full_task_bytes,))
"""For one whose weights are on a GPU or a cluster."""

"""What an engine borrows for texts that it encodes, and for the tasks that it runs."""

from tightfit.engine.prompt_encoder import count_characters
from tightfit.memory.loans import MemoryLoans
from tightfit.memory.workload import Reserve
from tightfit.text.windowed_encoding import WINDOW_BYTES

BYTES_PER_TOKEN = 400
"""The most that a token takes outside the arena: in a prompt's texts and ids, or among an answer's tokens."""

BYTES_PER_LOGPROB = 700
"""As an object, as a dict and as JSON."""

TEXT_RESERVE = Reserve(WINDOW_BYTES, per_context_token=BYTES_PER_TOKEN)
"""For the longest text that a context takes."""

_WINDOW_BYTES_PER_CHARACTER = 1024


class TaskLoan:
    """One loan that follows the work, up to a plan's `task_loan_bytes`. Use it under the engine's lock."""

    def __init__(self, loans: MemoryLoans, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._loan = loans.borrow(0)

    def cover_tasks(self, size: int) -> None:
        """Borrows `size` bytes for the tasks, in place of what they had."""
        if min(size, self._max_bytes) != self._loan.size:
            self._loan.resize(min(size, self._max_bytes))

    def cover_encoding(self, inputs: object) -> None:
        """Also borrows what it takes to render and tokenize the texts in `inputs`, until the next `cover_tasks`."""
        characters = count_characters(inputs, limit=self._max_bytes // BYTES_PER_TOKEN)
        window_bytes = min(WINDOW_BYTES, characters * _WINDOW_BYTES_PER_CHARACTER)
        self.cover_tasks(self._loan.size + characters * BYTES_PER_TOKEN + window_bytes)

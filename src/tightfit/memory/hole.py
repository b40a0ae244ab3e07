"""The hole: the part of an arena that is given back to the system, to pay for memory that is in use outside it."""

from tightfit.memory.loans import Loan, MemoryLoans
from tightfit.memory.resident_weights import ResidentWeights
from tightfit.platform import process
from tightfit.platform.arena import Arena, Region
from tightfit.sizes import KIB, MIB, round_up

_STEP_BYTES = 256 * KIB  # the hole pays for loans in steps of this size, so that it seldom moves

# It keeps this much ahead of the loans, so that a small one need not wait for a batch to end.
_MAX_ADVANCE_BYTES = MIB
_ADVANCE_DIVISOR = 64  # of what is loanable


class ArenaHole:
    """Returns the pages between the scratch and the lowest weight to the system. Use it only between batches."""

    def __init__(
        self, arena: Arena, loans: MemoryLoans, weights: ResidentWeights, *, loanable_bytes: int, debt: Loan | None
    ) -> None:
        """A draft model has a `debt` to its target, which pays for all that it uses below its weights."""
        self._arena = arena
        self._loans = loans
        self._loanable_bytes = loanable_bytes
        self._weights = weights
        self._debt = debt
        self.withheld_bytes = 0
        """What it also takes from the weights, for another model's. No loan can use that. `place` applies it."""
        self._placed_for: tuple[int, int, int, int] | None = None
        self._covered_bytes = 0
        self._untrimmed_bytes = 0
        """The most that it has paid for since freed memory was last returned to the system."""

    @property
    def free_end(self) -> int:
        """The address below which the arena costs nothing to use. A draft model's target pays for all of it."""
        return 0 if self._debt else self._weights.start

    def read_loans(self) -> int:
        """Returns what the hole must pay for loans. Until `place` is called with that, a new loan waits."""
        self._loans.set_covered(0)
        advance_bytes = min(_MAX_ADVANCE_BYTES, self._loanable_bytes // _ADVANCE_DIVISOR)
        return min(self._loanable_bytes, round_up(self._loans.borrowed_bytes + advance_bytes, _STEP_BYTES))

    def place(self, start: int, *, loan_bytes: int, bookkeeping_bytes: int) -> None:
        """Frees the arena below `start` for use, and pays above that for the loans and the bookkeeping."""
        placement = (start, loan_bytes, bookkeeping_bytes, self.withheld_bytes)
        if self._placed_for != placement:
            self._placed_for = None
            hole = self._move(start, loan_bytes, bookkeeping_bytes)
            self._covered_bytes = hole.size - bookkeeping_bytes - self.withheld_bytes
            self._placed_for = placement
        self._loans.set_covered(self._covered_bytes)

    def _move(self, start: int, loan_bytes: int, bookkeeping_bytes: int) -> Region:
        size = loan_bytes + bookkeeping_bytes
        if size <= self._untrimmed_bytes - _STEP_BYTES:  # what was freed must be gone before the arena takes its place
            process.return_freed_memory()
            self._untrimmed_bytes = 0
        self._untrimmed_bytes = max(self._untrimmed_bytes, size)

        end = max(start + size, self._weights.start)
        hole = Region(min(self._arena.next_huge_page(start), end - size), end + self.withheld_bytes)
        self._weights.lend(hole.end)
        self._arena.move_hole(hole)
        if self._debt:
            self._debt.resize(hole.start + bookkeeping_bytes)
        return hole
